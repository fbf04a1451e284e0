//! HCCL's choice of a host address, for a group that starts from a root info.
//!
//! The mock uses no such address. It only fails where HCCL would find none.

use std::{fs, net::IpAddr};

use cann_sys::HcclResult;
use serde_json::Value;

use super::{Reader, at_init, read, refusal, syntax, without_id};
use crate::{
    error::{Fail, Result},
    hccl::runtime,
    os::{Interface, interfaces},
    platform::Chip,
    settings::settings,
};

const ENV: Reader = Reader::EmptyIsUnset;
const WHITELIST: &str = "HCCL_WHITELIST_FILE";

/// For the process that makes the root info. Its address must also be on the whitelist.
pub(in crate::hccl) fn check_root_address() -> Result {
    check_address(read()?.uses_whitelist)
}

pub(in crate::hccl) fn check_member_address() -> Result {
    check_address(at_init()?.uses_whitelist && settings().chip == Chip::A950)
}

fn check_address(uses_whitelist: bool) -> Result {
    let is_chosen = ENV.get("HCCL_IF_IP").is_some() || ENV.get("HCCL_SOCKET_IFNAME").is_some();
    let outcome = if uses_whitelist {
        listed_interfaces().and_then(|interfaces| choose(&interfaces))
    } else if is_chosen {
        choose(&interfaces().map_err(runtime)?)
    } else {
        Ok(())
    };
    outcome.map_err(|fail| match settings().chip {
        Chip::A950 => without_id(fail).into_hccl(HcclResult::HCCL_E_INTERNAL),
        _ => fail,
    })
}

fn listed_interfaces() -> Result<Vec<Interface>> {
    let allowed = whitelist()?;
    let mut interfaces = interfaces().map_err(runtime)?;
    interfaces.retain(|interface| allowed.contains(&interface.address));
    if !interfaces.is_empty() {
        return Ok(interfaces);
    }
    let code = if allowed.is_empty() {
        HcclResult::HCCL_E_UNAVAIL
    } else {
        HcclResult::HCCL_E_NOT_FOUND
    };
    let message = format!("{WHITELIST} lists no address of this host; add one to its host_ip");
    Err(Fail::hccl(code, message))
}

fn choose(interfaces: &[Interface]) -> Result {
    let not_found = |name: &str, value: &str| {
        let present = interfaces
            .iter()
            .map(|interface| format!("{} ({})", interface.name, interface.address));
        let expected = format!("match one of {}", Vec::from_iter(present).join(", "));
        Err(refusal(name, value, expected).into_hccl(HcclResult::HCCL_E_NOT_FOUND))
    };
    if let Some(value) = ENV.get("HCCL_IF_IP") {
        let is_chosen = |interface: &Interface| {
            syntax::address(&value).is_some_and(|(ip, name)| {
                ip == interface.address
                    && (ip.is_ipv4() || name.is_none_or(|name| name == interface.name))
            })
        };
        if !interfaces.iter().any(is_chosen) {
            return not_found("HCCL_IF_IP", &value);
        }
    } else if let Some(value) = ENV.get("HCCL_SOCKET_IFNAME") {
        let filter = syntax::InterfaceFilter::of(&value);
        if !interfaces.iter().any(|found| filter.takes(&found.name)) {
            return not_found("HCCL_SOCKET_IFNAME", &value);
        }
    }
    Ok(())
}

fn whitelist() -> Result<Vec<IpAddr>> {
    let path = ENV.get(WHITELIST).unwrap_or_default();
    let refuse = || {
        let expected = r#"a JSON file such as {"host_ip": ["192.0.2.1"]}"#;
        refusal(WHITELIST, &path, expected)
    };
    let text = fs::read(&path).map_err(|_| refuse())?;
    let document: Value = serde_json::from_slice(&text)
        .map_err(|_| refuse().into_hccl(HcclResult::HCCL_E_INTERNAL))?;
    let hosts = document["host_ip"].as_array().ok_or_else(refuse)?;
    let address = |host: &Value| Some(syntax::address(host.as_str()?)?.0);
    hosts
        .iter()
        .map(|host| address(host).ok_or_else(refuse))
        .collect()
}
