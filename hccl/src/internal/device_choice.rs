//! Which device a rank runs on, when the program does not say.

use std::time::Duration;

use acl::internal::prelude::*;

use crate::{
    Device, Error, ErrorKind, Launch, Result,
    ranktable::{Entry, RankTable},
};

/// The job's rank table, if it has one, once the file is complete.
pub fn table_of_launch(launch: &Launch, timeout: Duration) -> Result<Option<RankTable>> {
    let Some(path) = launch.rank_table() else {
        return Ok(None);
    };
    let table = RankTable::wait_for(path, timeout)?;
    if table.len() != launch.size() {
        return Err(Error::invalid(format!(
            "{} started {} ranks, but the rank table {} has {}; make them agree",
            launch.launcher(),
            launch.size(),
            path.display(),
            table.len()
        )));
    }
    launch.check_cards_of(&table, path)?;
    Ok(Some(table))
}

/// The device of a launched rank: the card that `table` names, or else the only visible device, or
/// else that of the local rank. `table` is what [`table_of_launch`] gave.
pub fn device_of_launch(launch: &Launch, table: Option<&RankTable>) -> Result<Device> {
    if let Some(table) = table {
        return device_of_entry(table, &table.ranks()[launch.rank()]);
    }
    match Device::all()?[..] {
        [only] => Ok(only),
        _ => Device::new(launch.local_rank()),
    }
}

/// The device that is the card of `entry`.
pub(crate) fn device_of_entry(table: &RankTable, entry: &Entry) -> Result<Device> {
    let card = entry.physical_id();
    match Device::from_physical_id(card) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {}
        found => return found,
    }
    // CANN 8.1 cannot convert ids. Visible cards are numbered in ascending order. So if the process
    // sees as many as the table has on this server, their order gives the index. HCCL checks the
    // choice against the table.
    let is_on_same_server = |other: &&Entry| other.server_id() == entry.server_id();
    let cards = table.ranks().iter().filter(is_on_same_server);
    Device::new(match Device::all()?.len() {
        1 => 0,
        visible if visible == cards.clone().count() => {
            cards.filter(|other| other.physical_id() < card).count()
        }
        _ => card.0 as usize,
    })
}
