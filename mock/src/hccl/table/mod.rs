//! Rank tables, read by the rules of HCCL's three parsers and with their codes.
//!
//! The rules are those of hcomm 9.0.0, and 8.5.0 has the same for the formats that it knows. They
//! share no code with the `hccl` crate's, so that each can be tested against the other.

mod fields;
mod group_list;
mod rank_list;
mod server_list;

use std::{
    collections::{HashMap, HashSet},
    fs,
    net::IpAddr,
};

use cann_sys::HcclResult;
use serde_json::Value;

use super::refresh_device;
use crate::{
    error::{Fail, Result},
    platform::Chip,
    settings::{settings, variable},
};
use fields::{bad, bad_with, require};

/// The longest table, without its spacing, that chips other than the 950 take.
const MAX_TEXT: usize = 40 << 20;

/// What the rules depend on besides the table.
#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    pub(crate) chip: Chip,
    pub(crate) forces_roce: bool,
    /// Whether the AI CPU retries operations between super pods.
    pub(crate) retries: bool,
}

impl Conditions {
    fn of_process() -> Self {
        let roce = variable("HCCL_INTRA_ROCE_ENABLE").unwrap_or_default();
        let levels = variable("HCCL_OP_RETRY_ENABLE").unwrap_or_default();
        Self {
            chip: settings().chip,
            forces_roce: roce.parse() == Ok(1u32),
            retries: levels.replace(' ', "").split(',').any(|it| it == "L2:1")
                && variable("HCCL_OP_EXPANSION_MODE").as_deref() != Some("HOST"),
        }
    }

    /// Whether the table goes to the parser of format 2.0. A future chip may take any format.
    fn wants_rank_list(self, table: &Value) -> bool {
        self.chip == Chip::A950 || (self.chip == Chip::Unknown && table["version"] == "2.0")
    }
}

/// One rank, as a parser found it.
#[derive(Default)]
struct Row {
    rank: u32,
    server: String,
    device: u32,
    host_ip: Option<IpAddr>,
    device_ips: Vec<IpAddr>,
    /// Only a group list of pods has it.
    pod_name: Option<String>,
    super_pod: Option<String>,
}

pub(crate) struct RankTable {
    /// By rank, the index of its server and the physical id of its device.
    pub(crate) ranks: Vec<(u32, u32)>,
    /// By rank. It is empty unless the table has super pods.
    pub(crate) super_pods: Vec<String>,
    /// The table without its spacing.
    pub(crate) text: String,
    /// By rank. It is empty unless the table is a group list of pods.
    pod_names: Vec<String>,
}

impl RankTable {
    /// Reads a file, which has rules of its own.
    pub(crate) fn load(path: &str) -> Result<Self> {
        let conditions = Conditions::of_process();
        let unreadable = |error| {
            let code = match conditions.chip {
                Chip::A950 => HcclResult::HCCL_E_PARA,
                _ => HcclResult::HCCL_E_INTERNAL,
            };
            Fail::hccl(code, format!("cannot read the rank table {path}: {error}"))
        };
        let real = fs::canonicalize(path).map_err(unreadable)?;
        let bytes = fs::read(&real).map_err(unreadable)?;
        let real = real.to_string_lossy();
        let after_first = real.split_once(".json").map(|(_, rest)| rest);
        if conditions.chip != Chip::A950 && after_first != Some("") {
            let problem = format!("the path {real} must have .json at its end, and only there");
            return Err(bad_with(HcclResult::HCCL_E_INTERNAL, problem));
        }
        Self::from_file_contents(&bytes, conditions)
    }

    pub(crate) fn from_file_contents(bytes: &[u8], conditions: Conditions) -> Result<Self> {
        let table = json(bytes)?;
        // HCCL reads the file again for 30 minutes, and then gives this code.
        if !conditions.wants_rank_list(&table) && table["status"] != "completed" {
            let problem = format!("status is {}, not \"completed\"", table["status"]);
            return Err(bad_with(HcclResult::HCCL_E_INTERNAL, problem));
        }
        Self::read(&table, conditions)
    }

    /// Reads a table that is passed in memory.
    pub(crate) fn parse(text: &[u8]) -> Result<Self> {
        Self::read(&json(text)?, Conditions::of_process())
    }

    fn read(table: &Value, conditions: Conditions) -> Result<Self> {
        let text = table.to_string();
        let rows = if conditions.wants_rank_list(table) {
            in_rank_order(rank_list::read(table)?)?
        } else {
            require(text.len() <= MAX_TEXT, || "it is above 40 MiB".into())?;
            let rows = in_rank_order(read_with_servers(table, conditions)?)?;
            check_servers(&rows, conditions.chip)?;
            rows
        };
        let mut servers = HashMap::new();
        let mut ranks = Vec::new();
        for row in &rows {
            let next = servers.len() as u32;
            ranks.push((*servers.entry(&row.server).or_insert(next), row.device));
        }
        let super_pods = rows
            .iter()
            .filter_map(|row| row.super_pod.clone())
            .collect();
        let pod_names = rows.into_iter().filter_map(|row| row.pod_name).collect();
        Ok(Self {
            ranks,
            super_pods,
            text,
            pod_names,
        })
    }

    /// The rank that this thread gets when it passes `given`.
    ///
    /// In a group list of pods, HCCL takes the number for a pod's name, and finds the rank by that
    /// name and the current device.
    pub(crate) fn own_rank(&self, given: u32) -> Result<u32> {
        if self.pod_names.is_empty() {
            return Ok(given);
        }
        let physical = settings().visible[refresh_device()? as usize];
        let name = given.to_string();
        let mut rows = self.pod_names.iter().zip(&self.ranks);
        match rows.position(|(pod, &(_, device))| *pod == name && device == physical) {
            Some(rank) => Ok(rank as u32),
            None => Err(bad(format!(
                "HCCL takes the rank for a pod_name, and no pod {name:?} has physical device \
                 {physical}; use format 1.0"
            ))),
        }
    }
}

/// The failure of a thread whose logical `device` is not the `listed` card.
pub(crate) fn wrong_device(rank: u32, listed: u32, device: u32) -> Fail {
    let physical = settings().visible[device as usize];
    let code = match settings().chip {
        Chip::A950 => HcclResult::HCCL_E_PARA,
        _ => HcclResult::HCCL_E_UNAVAIL,
    };
    let message = format!(
        "the rank table puts rank {rank} on physical device {listed}, but this thread is on \
         physical device {physical} (logical device {device})"
    );
    Fail::hccl(code, message)
}

fn json(bytes: &[u8]) -> Result<Value> {
    // HCCL's JSON library skips the byte order mark of UTF-8, and knows no other encoding.
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    serde_json::from_slice(bytes).map_err(|error| {
        bad_with(
            HcclResult::HCCL_E_INTERNAL,
            format!("it is not JSON: {error}"),
        )
    })
}

fn read_with_servers(table: &Value, conditions: Conditions) -> Result<Vec<Row>> {
    fields::text(table, "status")?;
    let problem = match fields::optional_text(table, "version")? {
        Some("1.0" | "1.2") => return server_list::read(table, conditions),
        None | Some("Standard") => return group_list::read(table, conditions.chip),
        Some("1.1") => "the mock reads version 1.1 only in libhccd".into(),
        Some(other) => format!("this chip does not take version {other:?}"),
    };
    Err(bad_with(HcclResult::HCCL_E_NOT_SUPPORT, problem))
}

fn in_rank_order(mut rows: Vec<Row>) -> Result<Vec<Row>> {
    rows.sort_by_key(|row| row.rank);
    require(
        rows.iter().zip(0..).all(|(row, rank)| row.rank == rank),
        || "rank_id must be 0, 1, 2 and so on, each once".into(),
    )?;
    Ok(rows)
}

/// What HCCL checks after either parser of the formats with servers.
fn check_servers(rows: &[Row], chip: Chip) -> Result {
    let mut servers = HashMap::<_, HashSet<_>>::new();
    for row in rows {
        let Row { server, device, .. } = row;
        require(servers.entry(server).or_default().insert(device), || {
            format!("server {server:?} lists device_id {device} twice")
        })?;
    }
    if servers.len() > 1 {
        check_one_family("host_ip", rows.iter().flat_map(|row| &row.host_ip))?;
        check_one_family("device_ip", rows.iter().flat_map(|row| &row.device_ips))?;
    }
    let average = rows.len() / servers.len();
    let is_even = servers.values().all(|devices| devices.len() == average);
    require(is_even || !matches!(chip, Chip::A1 | Chip::P310), || {
        "on this chip, every server must have the same number of devices".into()
    })
}

fn check_one_family<'a>(key: &str, addresses: impl Iterator<Item = &'a IpAddr>) -> Result {
    let families: HashSet<_> = addresses.map(IpAddr::is_ipv4).collect();
    require(families.len() <= 1, || format!("{key} mixes IPv4 and IPv6"))
}
