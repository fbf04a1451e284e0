//! Format 2.0, as hcomm 9.0.0 reads it in legacy/framework/topo/new_topo_builder/rank_table_info.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv6Addr},
};

use super::{
    Entry, Object,
    rules::{ANY_ID, NON_EMPTY},
};
use crate::{PhysicalId, Result};

/// The `local_id` of a spare card, which must say which card it replaces.
const SPARE: u32 = 64;

const MAX_ID_LEN: usize = 1024;

/// What the rules between ranks need to know of those that have been read.
#[derive(Default)]
struct Seen {
    local_ids: HashSet<u32>,
    replaced_local_id: Option<u32>,
    /// The number of addresses that each rank has in a network, by its layer and name.
    address_counts: HashMap<(u32, String), usize>,
}

pub(super) fn read(root: &mut Object<'_>) -> Result<Vec<Entry>> {
    root.bare_numbers = true;
    if !matches!(
        root.text("detour")?.as_deref(),
        None | Some("true" | "false")
    ) {
        return Err(root.wrong("detour", "\"true\" or \"false\""));
    }
    let mut entries = Vec::new();
    let mut seen = Seen::default();
    root.each("rank_list", NON_EMPTY, |rank| {
        entries.push(read_rank(rank, &mut seen)?);
        Ok(())
    })?;
    if let Some(id) = seen
        .replaced_local_id
        .filter(|id| seen.local_ids.contains(id))
    {
        return Err(root.problem(format!(
            "replaced_local_id {id} is still the local_id of a rank; remove the replaced card"
        )));
    }
    root.number("rank_count", ANY_ID)?;
    root.count("rank_count", entries.len(), "ranks")?;
    Ok(entries)
}

fn read_rank(rank: &mut Object<'_>, seen: &mut Seen) -> Result<Entry> {
    let id = rank.number("rank_id", ANY_ID)?;
    rank.rename(format!("rank {id}"));
    let mut entry = Entry::new(id as usize, PhysicalId(rank.number("device_id", 0..=64)?));
    rank.rename(entry.location());
    let local_id = rank.number("local_id", 0..=SPARE)?;
    seen.local_ids.insert(local_id);
    if local_id == SPARE {
        let replaced = rank.number("replaced_local_id", 0..=SPARE - 1)?;
        if seen.replaced_local_id.replace(replaced).is_some() {
            return Err(rank.wrong(
                "local_id",
                "below 64, since the table already has a spare card",
            ));
        }
    }
    entry.device_port = rank.port("device_port")?;
    // HCCL does not read it in this format, so a wrong one does no harm.
    entry.host_port = rank.port("host_port").unwrap_or_default();
    let mut below = None;
    rank.each("level_list", 0..=8, |level| {
        let layer = level.number("net_layer", 0..=7)?;
        if below.replace(layer) >= Some(layer) {
            return Err(level.wrong("net_layer", "above that of the level before it"));
        }
        let network = level.id("net_instance_id", MAX_ID_LEN)?;
        let count = read_level(level)?;
        let expected = *seen.address_counts.entry((layer, network)).or_insert(count);
        if count != expected {
            return Err(level.problem(format!(
                "rank_addr_list has {count} addresses, but an earlier rank of this \
                 net_instance_id has {expected}; give them all the same number"
            )));
        }
        Ok(())
    })?;
    if let Some(mut plane) = rank.child("control_plane")? {
        read_address(&mut plane)?;
        plane.number("listen_port", 1..=65536)?;
    }
    Ok(entry)
}

/// Returns the number of addresses.
fn read_level(level: &mut Object<'_>) -> Result<usize> {
    const NET_TYPES: [&str; 6] = [
        "TOPO_FILE_DESC",
        "CLOS",
        "1DMESH",
        "2DMESH",
        "A3_SERVER",
        "A2_AX_SERVER",
    ];
    level.text("net_attr")?;
    level.drop_blank("net_type")?;
    if level
        .text("net_type")?
        .is_some_and(|kind| !NET_TYPES.contains(&kind.as_str()))
    {
        return Err(level.wrong("net_type", format!("one of {}", NET_TYPES.join(", "))));
    }
    let mut owners = HashMap::new();
    level.each("rank_addr_list", 0..=24, |item| {
        let address = read_address(item)?;
        if item
            .text("plane_id")?
            .is_some_and(|id| id.len() > MAX_ID_LEN)
        {
            return Err(item.wrong("plane_id", format!("at most {MAX_ID_LEN} bytes long")));
        }
        for port in read_ports(item)? {
            if *owners.entry(port.clone()).or_insert(address) != address {
                return Err(item.problem(format!(
                    "ports has {port:?}, which another address has too; list each port once"
                )));
            }
        }
        Ok(())
    })
}

/// An endpoint id is returned as the IPv6 address of the same bits, which is how HCCL compares it.
fn read_address(object: &mut Object<'_>) -> Result<IpAddr> {
    let text = object.text("addr")?.unwrap_or_default();
    match object.text("addr_type")?.as_deref() {
        Some("IPV4") => text
            .parse()
            .map(IpAddr::V4)
            .map_err(|_| object.wrong("addr", "an IPv4 address")),
        Some("IPV6") => {
            let ip: Ipv6Addr = text
                .parse()
                .map_err(|_| object.wrong("addr", "an IPv6 address"))?;
            // HCCL refuses `::` for a single group of zeros, which the canonical form never has.
            object.set("addr", ip.to_string());
            Ok(ip.into())
        }
        Some("EID") => {
            let is_eid = text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
            match u128::from_str_radix(&text, 16) {
                Ok(bits) if is_eid => Ok(Ipv6Addr::from_bits(bits).into()),
                _ => Err(object.wrong("addr", "32 hexadecimal digits")),
            }
        }
        _ => Err(object.wrong("addr_type", "EID, IPV4 or IPV6")),
    }
}

fn read_ports(item: &mut Object<'_>) -> Result<HashSet<String>> {
    let name = |port: &serde_json::Value| {
        let name = port.as_str().filter(|name| (1..=32).contains(&name.len()));
        name.map(str::to_owned)
    };
    let ports: Option<HashSet<_>> = item.list("ports", NON_EMPTY)?.iter().map(name).collect();
    ports.filter(|ports| ports.len() <= 16).ok_or_else(|| {
        item.wrong(
            "ports",
            "1 to 16 strings such as \"0/1\", each of up to 32 bytes",
        )
    })
}
