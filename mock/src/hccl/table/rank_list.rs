//! Format 2.0, after new_topo_builder/rank_table_info. Here numbers are JSON numbers.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv6Addr},
    ops::RangeInclusive,
};

use serde_json::Value;

use super::{
    Row,
    fields::{bad, require},
};
use crate::error::Result;

const SPARE_LOCAL_ID: u32 = 64;
const NET_TYPES: [&str; 6] = [
    "1DMESH",
    "2DMESH",
    "A3_SERVER",
    "A2_AX_SERVER",
    "TOPO_FILE_DESC",
    "CLOS",
];

/// The number of addresses that each rank has in a network, by its layer and name.
type Networks<'a> = HashMap<(u32, &'a str), usize>;

pub(super) fn read(table: &Value) -> Result<Vec<Row>> {
    require(table["version"] == "2.0", || {
        "this chip takes only version \"2.0\"".into()
    })?;
    let detour = optional_text(table, "detour")?;
    require(["", "true", "false"].contains(&detour), || {
        "detour must be \"true\" or \"false\"".into()
    })?;
    let count = number(table, "rank_count", 1..=65536)? as usize;
    let ranks = list(table, "rank_list", usize::MAX)?;
    require(count == ranks.len(), || {
        format!("rank_count must be {}", ranks.len())
    })?;
    let mut networks = Networks::new();
    let rows = ranks.iter().map(|rank| read_rank(rank, &mut networks));
    let rows = rows.collect::<Result<_>>()?;
    check_local_ids(ranks)?;
    Ok(rows)
}

fn check_local_ids(ranks: &[Value]) -> Result {
    let mut used = HashSet::new();
    let mut replaced = Vec::new();
    for rank in ranks {
        match number(rank, "local_id", 0..=SPARE_LOCAL_ID)? {
            SPARE_LOCAL_ID => replaced.push(number(rank, "replaced_local_id", 0..=63)?),
            id => used.extend([id]),
        }
    }
    require(replaced.len() <= 1, || {
        "only one rank can have local_id 64".into()
    })?;
    require(replaced.iter().all(|id| !used.contains(id)), || {
        "replaced_local_id is the local_id of another rank".into()
    })
}

fn read_rank<'a>(rank: &'a Value, networks: &mut Networks<'a>) -> Result<Row> {
    if rank.get("device_port").is_some() {
        number(rank, "device_port", 1..=65535)?;
    }
    let mut lowest_layer = 0;
    for level in list(rank, "level_list", 8)? {
        let layer = number(level, "net_layer", lowest_layer..=7)?;
        lowest_layer = layer + 1;
        let name = text(level, "net_instance_id", 1..=1024)?;
        let addresses = read_level(level)?;
        require(
            *networks.entry((layer, name)).or_insert(addresses) == addresses,
            || format!("the ranks of {name:?} differ in the length of rank_addr_list"),
        )?;
    }
    if let Some(plane) = rank.get("control_plane") {
        address(plane)?;
        number(plane, "listen_port", 1..=65536)?;
    }
    Ok(Row {
        rank: number(rank, "rank_id", 0..=u32::MAX)?,
        server: rank["level_list"][0]["net_instance_id"].to_string(),
        device: number(rank, "device_id", 0..=64)?,
        ..Row::default()
    })
}

/// Returns the number of addresses.
fn read_level(level: &Value) -> Result<usize> {
    optional_text(level, "net_attr")?;
    let is_known = |kind: &Value| NET_TYPES.iter().any(|known| kind == known);
    require(level.get("net_type").is_none_or(is_known), || {
        format!("net_type must be one of {NET_TYPES:?}")
    })?;
    let entries = list(level, "rank_addr_list", 24)?;
    let mut address_of = HashMap::new();
    for entry in entries {
        let address = address(entry)?;
        require(optional_text(entry, "plane_id")?.len() <= 1024, || {
            "plane_id is above 1024 bytes".into()
        })?;
        let mut ports = HashSet::new();
        for port in list(entry, "ports", usize::MAX)? {
            let port = port.as_str().filter(|port| (1..=32).contains(&port.len()));
            let port = port.ok_or_else(|| bad("ports must hold strings of 1 to 32 bytes"))?;
            require(
                *address_of.entry(port).or_insert(address) == address,
                || format!("{port:?} is in the ports of two addresses"),
            )?;
            ports.insert(port);
        }
        require((1..=16).contains(&ports.len()), || {
            "ports must name 1 to 16".into()
        })?;
    }
    Ok(entries.len())
}

/// HCCL holds an endpoint id as an IPv6 address.
fn address(object: &Value) -> Result<IpAddr> {
    let kind = text(object, "addr_type", 3..=4)?;
    let text = text(object, "addr", 1..=256)?;
    let address = match kind {
        "IPV4" => text.parse().ok().map(IpAddr::V4),
        "IPV6" if matches_ipv6_pattern(text) => text.parse().ok().map(IpAddr::V6),
        "EID" if text.len() == 32 && !text.starts_with('+') => {
            let bits = u128::from_str_radix(text, 16).ok();
            bits.map(|bits| Ipv6Addr::from_bits(bits).into())
        }
        _ => None,
    };
    address.ok_or_else(|| bad(format!("addr {text:?} is not of addr_type {kind:?}")))
}

/// In HCCL's regular expression, `::` stands for at least two groups.
fn matches_ipv6_pattern(text: &str) -> bool {
    let parts = text.split(':').filter(|part| !part.is_empty()).count();
    let groups = parts + usize::from(text.contains('.'));
    !text.contains("::") || groups <= 6
}

/// A fraction is cut off.
fn number(object: &Value, key: &str, range: RangeInclusive<u32>) -> Result<u32> {
    let number = object[key].as_f64().map(|number| number as i64);
    let number = number.and_then(|number| u32::try_from(number).ok());
    number
        .filter(|number| range.contains(number))
        .ok_or_else(|| {
            bad(format!(
                "{key} must be a number in {range:?}, not {}",
                object[key]
            ))
        })
}

fn text<'a>(object: &'a Value, key: &str, lengths: RangeInclusive<usize>) -> Result<&'a str> {
    let text = object[key]
        .as_str()
        .filter(|text| lengths.contains(&text.len()));
    text.ok_or_else(|| {
        bad(format!(
            "{key} must be a string with a length in {lengths:?}"
        ))
    })
}

fn optional_text<'a>(object: &'a Value, key: &str) -> Result<&'a str> {
    Ok(super::fields::optional_text(object, key)?.unwrap_or_default())
}

fn list<'a>(object: &'a Value, key: &str, longest: usize) -> Result<&'a [Value]> {
    let items = object[key].as_array();
    let items = items.ok_or_else(|| bad(format!("{key} must be a list")))?;
    require(items.len() <= longest, || {
        format!("{key} has more than {longest} items")
    })?;
    Ok(items)
}
