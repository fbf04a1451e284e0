//! Settings that change nothing on a CPU.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use cann_sys::*;

use crate::{
    context::Context,
    entry::{Bind, Out},
    error::{Fail, Result},
    platform::Release,
    settings::settings,
};

/// The process's options. They choose among kernels, and each of the mock's is deterministic.
static OPTIONS: [AtomicI64; 4] = [const { AtomicI64::new(0) }; _];

pub(super) fn install(api: &mut Api) {
    api.aclrtGetSysParamOpt(|option, value: Out<_>| value.put(slot(option)?.load(Relaxed)));
    api.aclrtSetSysParamOpt(|option, value| {
        check(option, value).map(|slot| slot.store(value, Relaxed))
    });
    api.aclrtCtxSetSysParamOpt(|option, value| {
        check(option, value).and(Context::current()).map(drop)
    });
    // These limit the device's time, of which a CPU's says nothing.
    api.aclrtSetOpExecuteTimeOut(|_seconds: u32| Ok(()));
    api.aclrtSetOpWaitTimeout(|_seconds: u32| Ok(()));
}

fn slot(option: aclSysParamOpt) -> Result<&'static AtomicI64> {
    OPTIONS.get(option.0 as usize).ok_or_else(|| {
        let message = format!("opt is {}; use 0 to {}", option.0, OPTIONS.len() - 1);
        Fail::new(ACL_ERROR_INVALID_PARAM, message)
    })
}

fn check(option: aclSysParamOpt, value: i64) -> Result<&'static AtomicI64> {
    let slot = slot(option)?;
    let has_levels =
        option == aclSysParamOpt::ACL_OPT_DETERMINISTIC && settings().release >= Release::Master;
    let (most, range) = if has_levels {
        (3, "0 to 3")
    } else {
        (1, "0 or 1")
    };
    if (0..=most).contains(&value) {
        return Ok(slot);
    }
    Err(Fail::invalid(format!("value is {value}; use {range}")))
}
