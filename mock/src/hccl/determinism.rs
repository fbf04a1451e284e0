//! The process's level of determinism. The mock's results repeat at every level.

use cann_sys::*;
use parking_lot::Mutex;

use super::{invalid, unsupported, variables};
use crate::{
    entry::{Bind, Out},
    error::Result,
    platform::Chip,
    settings::{raw_variable, settings},
};

static LEVEL: Mutex<Option<i32>> = Mutex::new(None);

pub(super) fn install(api: &mut Api) {
    api.HcclSetConfig(set);
    api.HcclGetConfig(get);
}

/// HCCL ignores other options. The 950 ignores this one too, and the variable overrides it.
fn set(option: HcclConfig, value: HcclConfigValue) -> Result {
    let chip = settings().chip;
    let is_fixed = chip == Chip::A950 || raw_variable("HCCL_DETERMINISTIC").is_some();
    if option != HcclConfig::HCCL_DETERMINISTIC || is_fixed {
        return Ok(());
    }
    // SAFETY: the union has one member.
    let level = unsafe { value.value };
    if !(0..=2).contains(&level) {
        return Err(invalid(format!("the level is {level}; use 0, 1 or 2")));
    }
    if level == 2 && !matches!(chip, Chip::A2 | Chip::Unknown) {
        return Err(unsupported("only Atlas A2 takes the level 2 here; use 1"));
    }
    *LEVEL.lock() = Some(level);
    Ok(())
}

fn get(option: HcclConfig, out: Out<HcclConfigValue>) -> Result {
    if option != HcclConfig::HCCL_DETERMINISTIC {
        return Ok(());
    }
    let value = match (settings().chip, *LEVEL.lock()) {
        (Chip::A950, _) => 1,
        (_, Some(level)) => level,
        (_, None) => variables::at_init()?.determinism as i32,
    };
    out.put(HcclConfigValue { value })
}
