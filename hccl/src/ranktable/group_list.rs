//! The old form, as hcomm 9.0.0 reads it in topoinfo_ranktableStandard.cc.

use super::{
    Entry, Object,
    rules::{ANY_ID, NON_EMPTY},
    server_list::{read_device, server_id},
};
use crate::Result;

pub(super) fn read(root: &mut Object<'_>) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut numbered = 0;
    let groups = root.each("group_list", NON_EMPTY, |group| {
        group.text("group_name")?;
        let before = entries.len();
        let instances = group.each("instance_list", NON_EMPTY, |instance| {
            let server = server_id(instance)?;
            instance.text("pod_name")?;
            // Only the variant for bare servers gives ranks, with one instance for each device.
            let rank = instance.optional_number("rank_id", ANY_ID)?;
            instance.each("devices", NON_EMPTY, |device| {
                let mut entry = read_device(device, &server)?;
                entry.rank = rank.unwrap_or_default() as usize;
                numbered += usize::from(rank.is_some());
                entries.push(entry);
                Ok(())
            })?;
            Ok(())
        })?;
        group.count("instance_count", instances, "instances")?;
        group.count("device_count", entries.len() - before, "devices")?;
        group.count("device_num", entries.len() - before, "devices")
    })?;
    root.count("group_count", groups, "groups")?;
    if numbered == 0 {
        entries.sort_by(|a, b| (&a.server_id, a.physical_id).cmp(&(&b.server_id, b.physical_id)));
        for (rank, entry) in entries.iter_mut().enumerate() {
            entry.rank = rank;
        }
    } else if numbered < entries.len() {
        return Err(root.problem("rank_id must be given for every instance, or for none"));
    }
    Ok(entries)
}
