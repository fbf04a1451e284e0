//! What must hold between the entries of a table.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    ops::RangeInclusive,
};

use super::{Entry, Format};

/// HCCL keeps the highest value to mean "none".
pub(super) const ANY_ID: RangeInclusive<u32> = 0..=u32::MAX - 1;
/// The lengths of a list that may not be empty.
pub(super) const NON_EMPTY: RangeInclusive<usize> = 1..=65536;

const DEFAULT_DEVICE_PORT: u16 = 16666;

/// Checks entries that are sorted by rank, and returns the first problem in words.
pub(super) fn check(format: Format, entries: &[Entry]) -> Result<(), String> {
    check_ranks(entries)?;
    if format == Format::V2_0 {
        return Ok(());
    }
    let socket = |entry: &Entry| entry.device_port.unwrap_or(DEFAULT_DEVICE_PORT);
    if let Some((_, twice)) = repeated(entries, |e| (e.server_id(), e.physical_id, socket(e))) {
        return Err(format!(
            "{}: this device_id is listed twice; ranks that share a device each need their own \
             device_port",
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
    // Within one super pod, HCCL reaches other servers without their network ports.
    let pods: HashSet<_> = entries.iter().map(Entry::super_pod_id).collect();
    check_addresses(
        entries,
        servers.len() > 1 && (format != Format::V1_2 || pods.len() > 1),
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

fn check_addresses(entries: &[Entry], needed: bool) -> Result<(), String> {
    if let Some(entry) = entries
        .iter()
        .find(|entry| needed && entry.device_ips.is_empty())
    {
        return Err(format!(
            "{}: device_ip is missing, but ranks on several servers need it; \
             `hccn_tool -i {} -ip -g` on that server shows it",
            entry.location(),
            entry.physical_id
        ));
    }
    let mut owners = HashMap::new();
    let mut first = None;
    for entry in entries {
        for ip in &entry.device_ips {
            if let Some(owner) = owners.insert(ip, entry) {
                return Err(duplicate("device_ip", ip, owner, entry));
            }
            let first = *first.get_or_insert(ip);
            if first.is_ipv4() != ip.is_ipv4() {
                let location = entry.location();
                return Err(format!(
                    "{location}: device_ip {ip} and {first} mix IPv4 and IPv6"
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
fn repeated<'a, K: Hash + Eq>(
    entries: impl IntoIterator<Item = &'a Entry>,
    key: impl Fn(&'a Entry) -> K,
) -> Option<(&'a Entry, &'a Entry)> {
    let mut seen = HashMap::new();
    entries
        .into_iter()
        .find_map(|entry| Some((seen.insert(key(entry), entry)?, entry)))
}
