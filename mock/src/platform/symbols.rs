//! Which release has which C function.

use cann_sys::{Api, Library};

use super::Release;

impl Release {
    /// Whether a host program finds `call` in this release.
    pub(crate) fn exports(self, library: Library, call: &str) -> bool {
        match library {
            // Later releases build it for the device only.
            Library::Hccd => self == Self::V8_1,
            _ => self >= first_release(call),
        }
    }

    /// Takes out of the table what this release lacks.
    pub(crate) fn omit_absent(self, api: &mut Api) {
        macro_rules! omit {
            ($([$library:ident] $name:ident = $symbol:literal $params:tt -> $ret:ty;)*) => {
                $(if !self.exports(Library::$library, stringify!($name)) {
                    api.$name = None;
                })*
            };
        }
        cann_sys::for_each_function!(omit);
    }
}

fn first_release(call: &str) -> Release {
    match call {
        "aclFinalizeReference"
        | "aclrtCtxGetCurrentDefaultStream"
        | "aclrtGetDeviceInfo"
        | "aclrtGetLogicDevIdByPhyDevId"
        | "aclrtGetLogicDevIdByUserDevId"
        | "aclrtGetPhyDevIdByLogicDevId"
        | "aclrtGetPrimaryCtxState"
        | "aclrtGetStreamAvailableNum"
        | "aclrtLaunchHostFunc"
        | "aclrtSetStreamAttribute"
        | "aclrtValueWait"
        | "aclrtValueWrite"
        | "aclsysGetVersionNum"
        | "aclsysGetVersionStr"
        | "DestroyDispatcherCtx"
        | "FindDispatcherByCommId"
        | "HcclAlltoAllVC"
        | "HcclBatchGet"
        | "HcclBatchPut"
        | "HcclCommBindMem"
        | "HcclCommInitClusterInfoMemConfig"
        | "HcclCommPrepare"
        | "HcclCommUnbindMem"
        | "HcclCommWorkingDevNicSet"
        | "HcclDeregisterGlobalMem"
        | "HcclDeregisterMem"
        | "HcclDisableMemAccess"
        | "HcclEnableMemAccess"
        | "HcclExchangeMemDesc"
        | "HcclRankGraphGetLinks"
        | "HcclRankGraphGetRanksByLayer"
        | "HcclRegisterGlobalMem"
        | "HcclRegisterMem"
        | "HcclRemapRegistedMemory"
        | "LcalCommInitRankWithCustDomainSize" => Release::V8_5,
        "HcclCommGetHandleWithName"
        | "HcclCommSymWinDeregister"
        | "HcclCommSymWinGet"
        | "HcclCommSymWinRegister"
        | "HcclGroupEnd"
        | "HcclGroupStart" => Release::V9_0,
        "HcclCommGetStatus" | "HcclConfigGetInfo" => Release::V9_1,
        _ => Release::V8_1,
    }
}
