//! The rules that depend on the chip and on HCCL's variables, and the copy that HCCL is handed.
//!
//! They are checked when a communicator or link is made, since a table may be read anywhere.

use std::{borrow::Cow, collections::HashSet};

use acl::{
    Chip,
    internal::{env::variable, prelude::*},
};
use serde_json::Value;

use super::{Format, Object, RankTable, backup, build, print, rules};
use crate::{Device, Error, Result};

/// The longest text that HCCL takes in the formats with servers.
const MAX_TEXT: usize = 40 << 20;
const NAME: &str = "rank table";

/// The HCCL that will read a table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    /// The rules of a chip that we do not know are left to HCCL.
    pub(super) chip: Option<Chip>,
    pub(super) forces_roce: bool,
    /// Whether the AI CPU retries operations between super pods.
    pub(super) retries: bool,
}

impl Target {
    fn of(device: Device) -> Self {
        let roce = variable("HCCL_INTRA_ROCE_ENABLE");
        let retry = variable("HCCL_OP_RETRY_ENABLE").unwrap_or_default();
        let is_on_host = variable("HCCL_OP_EXPANSION_MODE").is_some_and(|mode| mode == "HOST");
        Self {
            chip: device.chip(),
            forces_roce: roce.is_some_and(|value| value.trim_start_matches('0') == "1"),
            retries: retry.replace(' ', "").contains("L2:1") && !is_on_host,
        }
    }
}

impl RankTable {
    /// The text to hand to HCCL for `rank` on `device`, unless HCCL would refuse it there.
    pub(crate) fn for_hccl(&self, rank: usize, device: Device) -> Result<String> {
        let text = self.text_for(Target::of(device));
        let text = text.map_err(|error| error.on_rank(rank))?;
        let listed = self.entries[rank].physical_id;
        // CANN 8.1 cannot tell a device's physical id.
        match device.physical_id() {
            Ok(card) if card != listed => Err(Error::invalid(format!(
                "the rank table's device_id for this rank is {listed}, but device {} is card \
                 {card}; choose the device with `Device::from_physical_id`",
                device.logical_id()
            ))
            .on_rank(rank)),
            _ => Ok(text),
        }
    }

    pub(super) fn text_for(&self, target: Target) -> Result<String> {
        let refuse = |problem: String| Error::invalid(format!("{NAME}: {problem}"));
        self.check_format(target).map_err(refuse)?;
        // HCCL finds a process in a group list by its pod's name, and our init call can only give
        // it a rank. So that form becomes 1.0.
        let mut document = match self.format {
            Format::V2_0 => return Ok(print::compact(&self.document)),
            Format::GroupList => Cow::Owned(build::document(Format::V1_0, &self.entries)),
            Format::V1_0 | Format::V1_2 => Cow::Borrowed(&self.document),
        };
        self.check_cards(target).map_err(refuse)?;
        self.check_device_ips(target, &document).map_err(refuse)?;
        if target.chip == Some(Chip::A3) && target.retries {
            let hint = "HCCL reads backups because HCCL_OP_RETRY_ENABLE has L2:1";
            backup::check(&mut Object::new(document.to_mut(), NAME.into())?)
                .map_err(|error| error.with_hint(hint))?;
        }
        let text = print::compact(&document);
        if text.len() > MAX_TEXT {
            return Err(refuse(format!(
                "it is above HCCL's limit of {} MiB without its spacing; remove unused fields",
                MAX_TEXT >> 20
            )));
        }
        Ok(text)
    }

    fn check_format(&self, target: Target) -> Result<(), String> {
        match (target.chip, self.format) {
            (None, _) | (Some(Chip::Ascend950), Format::V2_0) => Ok(()),
            (Some(Chip::Ascend950), format) => Err(format!(
                "its format is {format}, but Ascend 950 takes only version 2.0; write such a \
                 table, or start without one"
            )),
            (Some(_), Format::V2_0) => {
                Err("version 2.0 is only for Ascend 950; use 1.0, or 1.2 for super pods".into())
            }
            _ => Ok(()),
        }
    }

    fn check_cards(&self, target: Target) -> Result<(), String> {
        let entries = &self.entries;
        let twice = rules::repeated(entries, |entry| (entry.server_id(), entry.physical_id));
        if let Some((_, entry)) = twice {
            return Err(format!(
                "{}: this device_id is listed twice, which only libhccd allows; give each rank \
                 its own card",
                entry.location()
            ));
        }
        let highest = match target.chip {
            Some(Chip::A2 | Chip::A3) => 15,
            Some(Chip::Ascend310P) => 31,
            _ => return Ok(()),
        };
        if let Some(entry) = entries.iter().find(|entry| entry.physical_id.0 > highest) {
            return Err(format!(
                "{}: device_id can be at most {highest} on this chip; use the card's number in \
                 its own server",
                entry.location()
            ));
        }
        if target.chip != Some(Chip::Ascend310P) {
            return Ok(());
        }
        let mut servers = entries.chunk_by(|a, b| a.server_id == b.server_id);
        let expected = servers.next().map_or(0, <[_]>::len);
        match servers.find(|server| server.len() != expected) {
            Some(server) => Err(format!(
                "{}: this server's device list has {} cards, and the first has {expected}; on \
                 Ascend 310P, give all servers the same number",
                server[0].location(),
                server.len()
            )),
            None => Ok(()),
        }
    }

    fn check_device_ips(&self, target: Target, document: &Value) -> Result<(), String> {
        let reason = if target.forces_roce {
            "HCCL_INTRA_ROCE_ENABLE=1 needs it"
        } else if self.server_count() > Some(1) && target.chip != Some(Chip::A3) {
            "on this chip, ranks on several servers need it"
        } else {
            return Ok(());
        };
        let mut without = self
            .entries
            .iter()
            .filter(|entry| entry.device_ips.is_empty());
        let refused = match target.chip {
            None => None,
            Some(Chip::A2) => without.next(),
            // The other chips make do with a host_ip, or with a device_ip that is empty.
            Some(_) => {
                let blank = ranks_with_blank_device_ip(document);
                without.find(|entry| entry.host_ip.is_none() && !blank.contains(&entry.rank))
            }
        };
        refused.map_or(Ok(()), |entry| Err(rules::missing_device_ip(entry, reason)))
    }
}

fn ranks_with_blank_device_ip(document: &Value) -> HashSet<usize> {
    let servers = document["server_list"].as_array().into_iter().flatten();
    servers
        .filter_map(|server| server["device"].as_array())
        .flatten()
        .filter(|device| device["device_ip"] == "")
        .filter_map(|device| device["rank_id"].as_str()?.parse().ok())
        .collect()
}
