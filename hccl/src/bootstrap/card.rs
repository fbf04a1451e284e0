//! Refusing two ranks of a group on one card.
//!
//! HCCL refuses them too, with EI0015. But it may first fail on the card's port, with an error that
//! does not name the cause, and it cannot say which variable led there.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    sync::{Arc, Weak},
};

use acl::internal::{FirstError, env, prelude::*};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Launch;
use crate::{
    Device, Error, Result, RootInfo,
    internal::{RankInfo, device_of_launch, digest},
    ranktable::RankTable,
};

/// The variables that limit and renumber a process's devices: the runtime's, and the container's.
const VISIBILITY: [&str; 2] = ["ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES"];

/// The card of a launched rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    /// Where `number` is unique: a host or, on CANN 8.1, a container.
    scope: String,
    number: u32,
    /// What made the rank take it, such as "LOCAL_RANK=0".
    chosen_by: String,
}

impl Card {
    /// Its host and its number there.
    pub(super) fn place(&self) -> (&str, u32) {
        (&self.scope, self.number)
    }

    /// `None` if the host cannot be identified. HCCL's own check then applies.
    pub(super) fn of(launch: &Launch, device: Device) -> Option<Self> {
        let mut scope = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let number = match device.physical_id() {
            Ok(card) => card.0,
            // CANN 8.1 has no physical ids. Each container numbers its own cards from 0.
            Err(_) => {
                scope.push_str(fs::read_link("/proc/self/ns/mnt").ok()?.to_str()?);
                let index = device.logical_id().0;
                match env::variable(VISIBILITY[0]) {
                    Some(list) => list.split(',').nth(index)?.parse().ok()?,
                    None => u32::try_from(index).ok()?,
                }
            }
        };
        let chosen_by = chosen_by(launch, device);
        Some(Self {
            scope,
            number,
            chosen_by,
        })
    }
}

fn chosen_by(launch: &Launch, device: Device) -> String {
    let mut causes = vec![if launch.rank_table.is_some() {
        launch.table_variable.to_owned()
    } else if device_of_launch(launch, None).ok() != Some(device) {
        format!("the program's choice of device {}", device.logical_id())
    } else if Device::all().is_ok_and(|all| all.len() == 1) {
        "seeing only one device".to_owned()
    } else {
        launch.local_rank.to_string()
    }];
    let setting = |name: &&str| Some(format!("{name}={}", env::variable(name)?));
    causes.extend(VISIBILITY.iter().filter_map(setting));
    causes.join(" with ")
}

/// Checks the cards of a launched job, which are in rank order.
pub(super) fn check_cards(cards: &[Option<Card>]) -> Result<()> {
    let mut owners = HashMap::new();
    for (rank, card) in cards.iter().enumerate() {
        if let Some(card) = card
            && let Some((first, other)) = owners.insert((&card.scope, card.number), (rank, card))
        {
            return Err(Error::invalid(format!(
                "ranks {first} and {rank} are both on card {} of one host: rank {first} by {}, \
                 and rank {rank} by {}; give each its own card",
                card.number, other.chosen_by, card.chosen_by
            )));
        }
    }
    Ok(())
}

/// Checks a table from which one group is to form. A table may list a card twice, with two ports,
/// for links. Format 2.0 names no servers, so it passes.
pub(crate) fn check_table(table: &RankTable) -> Result<()> {
    let mut owners = HashMap::new();
    for entry in table.ranks() {
        let card = entry.physical_id();
        if let Some(server) = entry.server_id()
            && let Some(first) = owners.insert((server, card), entry.rank())
        {
            return Err(Error::invalid(format!(
                "ranks {first} and {} are both on card {card} of the server {server:?} in the rank \
                 table; give each its own device_id",
                entry.rank()
            )));
        }
    }
    Ok(())
}

/// The threads of this process that are joining the group of one root info.
#[derive(Default)]
struct LocalRanks {
    ranks: Mutex<Vec<RankInfo>>,
    failure: FirstError,
}

/// A thread's entry among those that join by one root info. HCCL never sees two of them on one
/// device, because a device runs one init at a time.
pub(crate) struct RootInfoMember {
    group: Arc<LocalRanks>,
    rank: usize,
}

impl RootInfoMember {
    pub(crate) fn register(root: &RootInfo, info: RankInfo) -> Self {
        static GROUPS: Mutex<BTreeMap<u64, Weak<LocalRanks>>> = Mutex::new(BTreeMap::new());
        /// Failed groups are kept, so that a rank that comes later fails at once too.
        static FAILED: Mutex<Vec<Arc<LocalRanks>>> = Mutex::new(Vec::new());
        let mut groups = GROUPS.lock();
        groups.retain(|_, group| group.strong_count() > 0);
        let entry = groups.entry(digest(root.as_bytes())).or_default();
        let group = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&group);

        let mut ranks = group.ranks.lock();
        if let Some(other) = ranks
            .iter()
            .find(|other| other.device == info.device && other.rank != info.rank)
            && group.failure.get().is_none()
        {
            group.failure.set(&Error::invalid(format!(
                "ranks {} and {} are both on device {}; give each its own, and a new root info",
                other.rank.min(info.rank),
                other.rank.max(info.rank),
                info.device.logical_id()
            )));
            FAILED.lock().push(group.clone());
        }
        ranks.push(info);
        drop(ranks);
        Self {
            group,
            rank: info.rank,
        }
    }

    /// Fails once two of the threads have named the same device.
    pub(crate) fn check(&self) -> Result<()> {
        self.group.failure.check()
    }
}

impl Drop for RootInfoMember {
    fn drop(&mut self) {
        self.group
            .ranks
            .lock()
            .retain(|info| info.rank != self.rank);
    }
}
