//! What must hold between the entries of a table, on any chip.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    ops::RangeInclusive,
};

use super::{Address, Entry, Format};

/// HCCL keeps the highest value to mean "none".
pub(super) const ANY_ID: RangeInclusive<u32> = 0..=u32::MAX - 1;
/// The lengths of a list that may not be empty.
pub(super) const NON_EMPTY: RangeInclusive<usize> = 1..=65536;
/// The most bytes in the name of a super pod, a group or a pod.
pub(super) const MAX_NAME: usize = 127;

const DEFAULT_DEVICE_PORT: u16 = 16666;

/// Checks entries that are sorted by rank, and returns the first problem in words.
pub(super) fn check(format: Format, entries: &[Entry]) -> Result<(), String> {
    check_ranks(entries)?;
    if format == Format::V2_0 {
        return Ok(());
    }
    // libhccd lets ranks share a card by their ports. `Target` refuses that for HCCL.
    let socket = |entry: &Entry| entry.device_port.unwrap_or(DEFAULT_DEVICE_PORT);
    if let Some((_, twice)) = repeated(entries, |e| (e.server_id(), e.physical_id, socket(e))) {
        return Err(format!(
            "{}: this device_id is listed twice; give each rank its own card",
            twice.location()
        ));
    }
    let servers: Vec<_> = entries
        .chunk_by(|a, b| a.server_id == b.server_id)
        .map(|run| &run[0])
        .collect();
    if let Some((_, stray)) = repeated(servers.iter().copied(), |entry| entry.server_id()) {
        return Err(format!(
            "{}: rank_id {} is apart from the server's other ranks; number them consecutively",
            stray.location(),
            stray.rank
        ));
    }
    check_super_pods(entries)?;
    check_device_addresses(entries)?;
    if servers.len() == 1 {
        return Ok(());
    }
    check_one_family(entries, "host_ip", |entry| entry.host_ip.as_slice())?;
    check_one_family(entries, "device_ip", |entry| &entry.device_ips)?;
    // Within one super pod, HCCL reaches other servers without their network ports.
    let pods: HashSet<_> = entries.iter().map(Entry::super_pod_id).collect();
    let is_one_pod = format == Format::V1_2 && pods.len() == 1;
    let has_host_network = entries.iter().all(|entry| entry.host_ip.is_some());
    match entries.iter().find(|entry| entry.device_ips.is_empty()) {
        Some(entry) if !is_one_pod && !has_host_network => {
            Err(missing_device_ip(entry, "ranks on several servers need it"))
        }
        _ => Ok(()),
    }
}

pub(super) fn missing_device_ip(entry: &Entry, reason: &str) -> String {
    format!(
        "{}: device_ip is missing, but {reason}; `hccn_tool -i {} -ip -g` on that server shows it",
        entry.location(),
        entry.physical_id
    )
}

fn check_ranks(entries: &[Entry]) -> Result<(), String> {
    if let Some((first, second)) = repeated(entries, |entry| entry.rank) {
        return Err(duplicate("rank_id", second.rank, first, second));
    }
    match entries
        .iter()
        .enumerate()
        .find(|(rank, entry)| entry.rank != *rank)
    {
        Some((missing, entry)) => Err(format!(
            "{}: rank_id is {}, but no device has rank {missing}; number the ranks from 0 to {}",
            entry.location(),
            entry.rank,
            entries.len() - 1
        )),
        None => Ok(()),
    }
}

fn check_super_pods(entries: &[Entry]) -> Result<(), String> {
    let members = || entries.iter().filter(|entry| entry.super_pod_id.is_some());
    if let Some(entry) = members().find(|entry| entry.super_device_id.is_none()) {
        return Err(format!(
            "{}: super_device_id is missing, but a super pod needs it",
            entry.location()
        ));
    }
    match repeated(members(), |entry| {
        (entry.super_pod_id(), entry.super_device_id)
    }) {
        Some((first, second)) => {
            let id = second.super_device_id.unwrap_or_default();
            Err(duplicate("super_device_id", id, first, second))
        }
        None => Ok(()),
    }
}

fn check_device_addresses(entries: &[Entry]) -> Result<(), String> {
    // HCCL gives a card without addresses one placeholder.
    let count = |entry: &Entry| entry.device_ips.len().max(1);
    let first = &entries[0];
    let mut owners = HashMap::new();
    for entry in entries {
        if count(entry) != count(first) {
            return Err(format!(
                "{}: device_ip has {} address(es), but {} has {}; give all cards the same number",
                entry.location(),
                entry.device_ips.len(),
                first.location(),
                first.device_ips.len()
            ));
        }
        for address in &entry.device_ips {
            if let Some(owner) = owners.insert(address, entry) {
                return Err(duplicate("device_ip", address, owner, entry));
            }
        }
    }
    Ok(())
}

fn check_one_family(
    entries: &[Entry],
    field: &str,
    addresses: fn(&Entry) -> &[Address],
) -> Result<(), String> {
    let mut first = None;
    for entry in entries {
        for address in addresses(entry) {
            let first = *first.get_or_insert(address);
            if first.ip.is_ipv4() != address.ip.is_ipv4() {
                return Err(format!(
                    "{}: {field} {address} and {first} mix IPv4 and IPv6; use one family",
                    entry.location()
                ));
            }
        }
    }
    Ok(())
}

fn duplicate(field: &str, value: impl std::fmt::Display, first: &Entry, second: &Entry) -> String {
    format!(
        "{}: {field} {value} is also that of {}",
        second.location(),
        first.location()
    )
}

/// The first two entries that have the same key.
pub(super) fn repeated<'a, K: Hash + Eq>(
    entries: impl IntoIterator<Item = &'a Entry>,
    key: impl Fn(&'a Entry) -> K,
) -> Option<(&'a Entry, &'a Entry)> {
    let mut seen = HashMap::new();
    entries
        .into_iter()
        .find_map(|entry| Some((seen.insert(key(entry), entry)?, entry)))
}
