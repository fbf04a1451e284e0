//! What the `.so` files, their installer and our tests need of the mock. It is no stable API.

use cann_sys::*;

use crate::{
    acl,
    error::Fail,
    hccl::table::{Conditions, RankTable},
    last_error,
    platform::{Chip, Release},
    settings::{self, INSTALLED_AS},
};

/// A release as an install shows it.
#[derive(Clone, Copy, Debug)]
pub struct InstalledRelease(Release);

impl InstalledRelease {
    /// Takes the names that `HCCL_MOCK_RELEASE` takes. The error is the remedy.
    pub fn parse(name: &str) -> Result<Self, String> {
        Release::parse(name).map(Self)
    }

    /// The name that [`Self::parse`] takes.
    pub fn name(self) -> String {
        self.0.to_string()
    }

    /// The version of the runtime package.
    pub fn version(self) -> String {
        self.0.numbers().map(|part| part.to_string()).join(".")
    }

    /// Whether `libacl_rt.so` and `libhcomm.so` have been split off.
    pub fn is_split(self) -> bool {
        self.0 >= Release::V8_5
    }

    /// Whether `libhccl.so` has an `HcclBarrier`, beside that of `libhcomm.so`.
    pub fn has_two_barriers(self) -> bool {
        self.0 >= Release::V9_1
    }

    /// Whether a host program finds `call`.
    pub fn exports(self, library: Library, call: &str) -> bool {
        self.0.exports(library, call)
    }

    /// Makes the mock behave as this release. Call it before [`api`].
    pub fn select(self) {
        let _ = INSTALLED_AS.set(self.0);
    }
}

/// The table behind the exports. With invalid settings it holds only the calls that report errors.
pub fn api() -> Api {
    crate::api().unwrap_or_else(|problem| {
        // Most C programs print only the code.
        eprintln!("hccl-rs mock: {problem}");
        let mut api = Api::default();
        acl::install_messages(&mut api);
        api
    })
}

/// The code of a call that the table lacks. The reason becomes the thread's message.
#[cold]
pub fn refuse(library: Library, call: &str) -> i32 {
    let (unsupported, invalid) = match library {
        Library::Hccl | Library::Hcomm | Library::Hccd => (
            HcclResult::HCCL_E_NOT_SUPPORT.0 as i32,
            HcclResult::HCCL_E_PARA.0 as i32,
        ),
        // LCCL has no code for an unsupported call.
        Library::Lcal => (LCAL_ERROR_NOT_FOUND, LCAL_ERROR_PARA_CHECK_FAIL),
        Library::Profiler => (ACL_ERROR_FEATURE_UNSUPPORTED, ACL_ERROR_INVALID_PARAM),
        _ => (ACL_ERROR_RT_FEATURE_NOT_SUPPORT, ACL_ERROR_INVALID_PARAM),
    };
    let fail = match settings::load() {
        Err(problem) => Fail::new(invalid, problem),
        Ok(settings) if !settings.exports(library, call) => Fail::new(
            unsupported,
            format!("CANN {} has no such call", settings.release),
        ),
        Ok(_) => Fail::new(unsupported, "the mock does not model this call"),
    };
    fail.report(call);
    last_error::mark_unmodelled(&fail);
    fail.code()
}

/// The code of a call of the old operator interface. The thread's message names the operator.
#[cold]
pub fn refuse_operator(call: &str, operator: &str) -> i32 {
    let remedy = match operator {
        "Identity" | "TransData" => "it has no private formats such as NZ, so keep tensors in ND",
        _ => "compute this on the host, as hccl_mock.enable_host_fallback() does for PyTorch",
    };
    let message = format!("the mock has no operator {operator}; {remedy}");
    let fail = Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message);
    fail.report(call);
    last_error::mark_unmodelled(&fail);
    fail.code()
}

/// Reads the contents of a rank table's file as the chip `soc` would, whatever this process's
/// settings are. It gives each rank's physical device, or the reason for a refusal.
///
/// `forces_roce` stands for `HCCL_INTRA_ROCE_ENABLE=1`, and `retries` for
/// `HCCL_OP_RETRY_ENABLE=L2:1`.
pub fn read_rank_table(
    text: &str,
    soc: &str,
    forces_roce: bool,
    retries: bool,
) -> Result<Vec<u32>, String> {
    let conditions = Conditions {
        chip: Chip::parse(soc)?,
        forces_roce,
        retries,
    };
    match RankTable::from_file_contents(text.as_bytes(), conditions) {
        Ok(table) => Ok(table.ranks.iter().map(|&(_, device)| device).collect()),
        Err(fail) => Err(fail.message().to_owned()),
    }
}
