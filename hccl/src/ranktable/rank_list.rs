//! Format 2.0, as hcomm 9.0.0 reads it in legacy/framework/topo/new_topo_builder/rank_table_info.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::{
    Entry, Object,
    rules::{ANY_ID, NON_EMPTY},
};
use crate::{PhysicalId, Result};

/// The `local_id` of a spare card, which must say which card it replaces.
const SPARE: u32 = 64;

pub(super) fn read(root: &mut Object<'_>) -> Result<Vec<Entry>> {
    root.bare_numbers = true;
    if !matches!(
        root.text("detour")?.as_deref(),
        None | Some("true" | "false")
    ) {
        return Err(root.wrong("detour", "\"true\" or \"false\""));
    }
    let mut entries = Vec::new();
    root.each("rank_list", NON_EMPTY, |rank| {
        entries.push(read_rank(rank)?);
        Ok(())
    })?;
    root.number("rank_count", ANY_ID)?;
    root.count("rank_count", entries.len(), "ranks")?;
    Ok(entries)
}

fn read_rank(rank: &mut Object<'_>) -> Result<Entry> {
    let id = rank.number("rank_id", ANY_ID)?;
    rank.rename(format!("rank {id}"));
    let mut entry = Entry::new(id as usize, PhysicalId(rank.number("device_id", 0..=64)?));
    rank.rename(entry.location());
    if rank.number("local_id", 0..=SPARE)? == SPARE {
        rank.number("replaced_local_id", 0..=SPARE - 1)?;
    }
    entry.device_port = rank.port("device_port")?;
    entry.host_port = rank.port("host_port")?;
    let mut below = None;
    rank.each("level_list", 0..=8, |level| {
        let layer = Some(level.number("net_layer", 0..=7)?);
        if std::mem::replace(&mut below, layer) >= layer {
            return Err(level.wrong("net_layer", "above that of the level before it"));
        }
        read_level(level)
    })?;
    Ok(entry)
}

fn read_level(level: &mut Object<'_>) -> Result<()> {
    const NET_TYPES: [&str; 6] = [
        "TOPO_FILE_DESC",
        "CLOS",
        "1DMESH",
        "2DMESH",
        "A3_SERVER",
        "A2_AX_SERVER",
    ];
    level.id("net_instance_id", 1024)?;
    level.text("net_attr")?;
    level.drop_blank("net_type")?;
    if level
        .text("net_type")?
        .is_some_and(|kind| !NET_TYPES.contains(&kind.as_str()))
    {
        return Err(level.wrong("net_type", format!("one of {}", NET_TYPES.join(", "))));
    }
    level.each("rank_addr_list", 0..=24, read_address)?;
    Ok(())
}

fn read_address(address: &mut Object<'_>) -> Result<()> {
    let text = address.text("addr")?.unwrap_or_default();
    let is_eid = text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    let (valid, expected) = match address.text("addr_type")?.as_deref() {
        Some("IPV4") => (text.parse::<Ipv4Addr>().is_ok(), "an IPv4 address"),
        Some("IPV6") => (text.parse::<Ipv6Addr>().is_ok(), "an IPv6 address"),
        Some("EID") => (is_eid, "32 hexadecimal digits"),
        _ => return Err(address.wrong("addr_type", "EID, IPV4 or IPV6")),
    };
    if !valid {
        return Err(address.wrong("addr", expected));
    }
    address.text("plane_id")?;
    let is_port = |port: &serde_json::Value| {
        port.as_str()
            .is_some_and(|port| (1..=32).contains(&port.len()))
    };
    if address.list("ports", 1..=16)?.iter().all(is_port) {
        Ok(())
    } else {
        Err(address.wrong("ports", "a list of strings such as \"0/1\""))
    }
}
