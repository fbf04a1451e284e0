//! What the mock needs of a rank table: each rank's server and device.

use cann_sys::HcclResult;
use serde_json::Value;

use crate::error::{Fail, Result};

pub(crate) struct RankTable {
    /// By rank, the index of its server and the physical id of its device.
    pub(crate) ranks: Vec<(u32, u32)>,
    /// The table without its spacing.
    pub(crate) text: String,
}

impl RankTable {
    pub(crate) fn parse(text: &[u8]) -> Result<Self> {
        let read = || {
            let table: Value =
                serde_json::from_slice(text).map_err(|error| format!("it is not JSON: {error}"))?;
            Ok(Self {
                ranks: ranks(&table)?,
                text: table.to_string(),
            })
        };
        read().map_err(|problem: String| {
            Fail::hccl(
                HcclResult::HCCL_E_INTERNAL,
                format!("bad rank table: {problem}"),
            )
        })
    }
}

fn list<'a>(object: &'a Value, key: &str) -> Result<&'a [Value], String> {
    object[key]
        .as_array()
        .map(Vec::as_slice)
        .ok_or_else(|| format!("{key} must be a list"))
}

/// Before version 2.0, HCCL takes a number only as a string.
fn quoted(object: &Value, key: &str) -> Result<u32, String> {
    let number = object[key].as_str().and_then(|text| text.parse().ok());
    number.ok_or_else(|| format!("{key} must be a number in quotes, not {}", object[key]))
}

fn bare(object: &Value, key: &str) -> Result<u32, String> {
    let number = object[key]
        .as_u64()
        .and_then(|number| number.try_into().ok());
    number.ok_or_else(|| format!("{key} must be a number, not {}", object[key]))
}

fn ranks(table: &Value) -> Result<Vec<(u32, u32)>, String> {
    let modern = table["version"] == "2.0";
    if table["status"] != "completed" && !(modern && table["status"].is_null()) {
        return Err(format!("status is {}, not \"completed\"", table["status"]));
    }
    // Each rank's id, server name and device.
    let mut found: Vec<(u32, &Value, u32)> = Vec::new();
    if modern {
        for rank in list(table, "rank_list")? {
            found.push((
                bare(rank, "rank_id")?,
                &rank["level_list"][0]["net_instance_id"],
                bare(rank, "device_id")?,
            ));
        }
    } else if table["group_list"].is_array() && table["server_list"].is_null() {
        for instance in list(&table["group_list"][0], "instance_list")? {
            for device in list(instance, "devices")? {
                let rank = quoted(instance, "rank_id").unwrap_or(found.len() as u32);
                found.push((rank, &instance["server_id"], quoted(device, "device_id")?));
            }
        }
    } else {
        for server in list(table, "server_list")? {
            for device in list(server, "device")? {
                found.push((
                    quoted(device, "rank_id")?,
                    &server["server_id"],
                    quoted(device, "device_id")?,
                ));
            }
        }
    }
    found.sort_by_key(|&(rank, ..)| rank);
    if found.is_empty()
        || !found
            .iter()
            .zip(0..)
            .all(|(&(rank, ..), expected)| rank == expected)
    {
        return Err("the ranks must be 0, 1, 2 and so on, each once".into());
    }
    let mut servers = std::collections::HashMap::new();
    let location = |(_, server, device): (u32, &Value, u32)| {
        let next = servers.len() as u32;
        (*servers.entry(server.to_string()).or_insert(next), device)
    };
    Ok(found.into_iter().map(location).collect())
}
