//! What a link's rank table says about how its ranks reach each other.

use serde_json::Value;

use crate::{engine::digest, hccl::variables, platform::Chip, settings::settings};

const DEFAULT_PORT: &str = "16666";

/// One rank's entry in a table of version 1.0 or 1.2.
#[derive(Clone, Default)]
pub(super) struct RankEntry {
    server: String,
    card: String,
    ip: Option<String>,
    port: String,
    pub(super) super_device_id: Option<u32>,
    /// The index of its super pod, if the table lists one.
    pub(super) super_pod: Option<usize>,
}

/// The entries of a valid table of `size` ranks, by rank.
pub(super) fn entries(table: &[u8], size: usize) -> Vec<RankEntry> {
    fn list<'a>(object: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        object[key].as_array().into_iter().flatten()
    }
    let document: Value = serde_json::from_slice(table).unwrap_or_default();
    let mut entries = vec![RankEntry::default(); size];
    for server in list(&document, "server_list") {
        let is_this = |member: &Value| member["server_id"] == server["server_id"];
        let super_pod =
            list(&document, "super_pod_list").position(|pod| list(pod, "server_list").any(is_this));
        for device in list(server, "device") {
            let text = |key| device[key].as_str().filter(|text| !text.is_empty());
            let rank = text("rank_id").and_then(|rank| rank.parse::<usize>().ok());
            if let Some(entry) = rank.and_then(|rank| entries.get_mut(rank)) {
                *entry = RankEntry {
                    server: server["server_id"].to_string(),
                    card: text("device_id").unwrap_or_default().into(),
                    ip: text("device_ip").map(String::from),
                    port: text("device_port").unwrap_or(DEFAULT_PORT).into(),
                    super_device_id: text("super_device_id")
                        .filter(|_| document["version"] == "1.2")
                        .and_then(|id| id.parse().ok())
                        .filter(|&id| id != u32::MAX),
                    super_pod,
                };
            }
        }
    }
    entries
}

/// The id under which the ranks of a link meet.
///
/// HCCL does not compare the ranks' tables. It tags a connection with the communicator's name and
/// each end's address and port. Over RoCE the address is `device_ip`. Over HCCS it follows from the
/// card, on A3 from its `super_device_id`. The server id stands for the machine, since the mock plays
/// all servers on one.
pub(super) fn link_id(name: &str, entries: &[RankEntry], uses_roce: bool) -> u64 {
    let address = |entry: &RankEntry| match &entry.ip {
        Some(ip) if uses_roce => format!("{ip} {}", entry.port),
        _ if settings().chip == Chip::A3 => {
            format!(
                "{} {:?} {}",
                entry.server, entry.super_device_id, entry.port
            )
        }
        _ => format!("{} {} {}", entry.server, entry.card, entry.port),
    };
    let addresses = Vec::from_iter(entries.iter().map(address));
    digest(format!("{name} {addresses:?}").into_bytes())
}

/// By rank, whether `rank` reaches it over RoCE. HCCS spans an A2 server or an A3 super pod.
pub(super) fn needs_roce(rank: u32, servers: &[u32], pods: &[Option<usize>]) -> Vec<bool> {
    let is_forced = variables::at_init().is_ok_and(|variables| variables.forces_roce);
    let uses_roce = |peer: usize| match settings().chip {
        Chip::A2 => servers[peer] != servers[rank as usize],
        Chip::A3 => pods.get(peer) != pods.get(rank as usize),
        _ => true,
    };
    (0..servers.len())
        .map(|peer| is_forced || uses_roce(peer))
        .collect()
}
