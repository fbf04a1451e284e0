//! libhccd's rank table, format 1.1.

use std::{collections::BTreeMap, net::IpAddr};

use serde_json::Value;

const DEFAULT_PORT: u16 = 16666;

/// Where each rank listens, in rank order: an address, a card and a port.
pub(super) fn ports(text: &str) -> Result<Vec<String>, String> {
    let table: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if table["version"] != "1.1" {
        return Err(format!("its version is {}, not \"1.1\"", table["version"]));
    }
    required::<String>(&table, "collective_id")?;
    let mut ports = BTreeMap::new();
    for node in list(&table, "node_list")? {
        let address: IpAddr = required(node, "node_addr")?;
        for entry in list(node, "ranks")? {
            let rank: usize = required(entry, "rank_id")?;
            let address = optional(entry, "rank_ip")?.unwrap_or(address);
            let device: i32 = optional(entry, "device_id")?.unwrap_or(-1);
            let port = optional(entry, "port")?.unwrap_or(DEFAULT_PORT);
            if ports
                .insert(rank, format!("{address}/{device}/{port}"))
                .is_some()
            {
                return Err(format!("rank_id {rank} is listed twice"));
            }
        }
    }
    match (0..ports.len()).find(|rank| !ports.contains_key(rank)) {
        Some(rank) => Err(format!("rank_id {rank} is missing")),
        None => Ok(ports.into_values().collect()),
    }
}

fn list<'a>(object: &'a Value, key: &str) -> Result<&'a Vec<Value>, String> {
    let list = object[key].as_array().filter(|list| !list.is_empty());
    list.ok_or_else(|| format!("{key} must be a list that is not empty"))
}

fn optional<T: std::str::FromStr>(object: &Value, key: &str) -> Result<Option<T>, String> {
    let parse = |value: &Value| {
        let parsed = value.as_str().and_then(|text| text.parse().ok());
        parsed.ok_or_else(|| format!("{value} is no {key}; every value must be a string"))
    };
    object.get(key).map(parse).transpose()
}

fn required<T: std::str::FromStr>(object: &Value, key: &str) -> Result<T, String> {
    optional(object, key)?.ok_or_else(|| format!("{key} is missing"))
}
