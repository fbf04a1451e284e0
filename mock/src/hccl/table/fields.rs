//! Single values of the formats with servers, in which every value is a string.

use std::{
    collections::HashSet,
    fmt::Display,
    net::{IpAddr, Ipv4Addr},
};

use cann_sys::HcclResult;
use serde_json::Value;

use crate::error::{Fail, Result};

pub(super) fn bad_with(code: HcclResult, problem: impl Display) -> Fail {
    Fail::hccl(code, format!("bad rank table: {problem}"))
}

pub(super) fn bad(problem: impl Display) -> Fail {
    bad_with(HcclResult::HCCL_E_PARA, problem)
}

pub(super) fn require(holds: bool, problem: impl FnOnce() -> String) -> Result {
    if holds { Ok(()) } else { Err(bad(problem())) }
}

fn missing(key: &str) -> Fail {
    bad_with(HcclResult::HCCL_E_NOT_FOUND, format!("{key} is missing"))
}

/// A null does not count as absent.
pub(super) fn optional_text<'a>(object: &'a Value, key: &str) -> Result<Option<&'a str>> {
    match object.get(key) {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(other) => Err(bad(format!("{key} must be in quotes, not {other}"))),
    }
}

pub(super) fn text<'a>(object: &'a Value, key: &str) -> Result<&'a str> {
    optional_text(object, key)?.ok_or_else(|| missing(key))
}

pub(super) fn list<'a>(object: &'a Value, key: &str) -> Result<&'a [Value]> {
    match object.get(key).ok_or_else(|| missing(key))? {
        Value::Array(items) if !items.is_empty() => Ok(items),
        _ => Err(bad(format!("{key} must be a list that is not empty"))),
    }
}

/// Reads as `std::stoull` does: spaces, a sign and digits. Whatever follows is ignored.
pub(super) fn number(object: &Value, key: &str) -> Result<u32> {
    let whole = text(object, key)?;
    let signed = whole.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let digits = unsigned.bytes().take_while(u8::is_ascii_digit).count();
    let mut value = unsigned[..digits].parse::<u64>().ok();
    if signed.starts_with('-') {
        value = value.map(u64::wrapping_neg);
    }
    let value = value.and_then(|value| value.try_into().ok());
    value.ok_or_else(|| bad(format!("{key} is {whole:?}, which is no 32-bit number")))
}

pub(super) fn optional_number(object: &Value, key: &str) -> Result<Option<u32>> {
    object.get(key).map(|_| number(object, key)).transpose()
}

pub(super) fn port(object: &Value, key: &str) -> Result<Option<u32>> {
    let port = optional_number(object, key)?;
    require(matches!(port, None | Some(1..=65535)), || {
        format!("{key} must be from 1 to 65535")
    })?;
    Ok(port)
}

pub(super) fn device_id(device: &Value, highest: u32) -> Result<u32> {
    let id = number(device, "device_id")?;
    require(id <= highest, || {
        format!("device_id {id} is above {highest}")
    })?;
    Ok(id)
}

pub(super) fn server_id(object: &Value) -> Result<&str> {
    let id = text(object, "server_id")?;
    require((1..=64).contains(&id.len()), || {
        "server_id must have 1 to 64 bytes".into()
    })?;
    Ok(id)
}

/// An address, perhaps with `%` and an interface. `0.0.0.0` stands for none.
pub(super) fn address(key: &str, text: &str) -> Result<Option<IpAddr>> {
    let ip = match text.split_once('%') {
        Some((_, "")) => "",
        Some((ip, _)) => ip,
        None => text,
    };
    match ip.parse() {
        Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ok(None),
        Ok(ip) => Ok(Some(ip)),
        Err(_) => Err(bad(format!("{key} {text:?} is no IP address"))),
    }
}

/// The values that may occur once in a table, by their keys. They are compared as text.
#[derive(Default)]
pub(super) struct Unique<'a>(HashSet<(&'static str, &'a str)>);

impl<'a> Unique<'a> {
    pub(super) fn add_name(&mut self, key: &'static str, name: &'a str) -> Result {
        require(name.len() <= 127, || format!("{key} is above 127 bytes"))?;
        self.add(key, name)
    }

    pub(super) fn add_address(&mut self, key: &'static str, text: &'a str) -> Result<IpAddr> {
        self.add(key, text)?;
        address(key, text)?.ok_or_else(|| bad(format!("{key} cannot be 0.0.0.0")))
    }

    /// Addresses that are separated by commas. One more comma may follow the last.
    pub(super) fn add_addresses(
        &mut self,
        key: &'static str,
        text: &'a str,
    ) -> Result<Vec<IpAddr>> {
        let parts = text.split_terminator(',');
        parts.map(|part| self.add_address(key, part)).collect()
    }

    fn add(&mut self, key: &'static str, value: &'a str) -> Result {
        require(self.0.insert((key, value)), || {
            format!("{key} {value:?} occurs twice")
        })
    }
}
