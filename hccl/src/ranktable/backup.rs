//! The rules for backup addresses, which HCCL reads only if it retries between super pods.

use std::collections::{HashMap, HashSet};

use super::{
    Object,
    rules::NON_EMPTY,
    server_list::{read_device, server_id},
};
use crate::Result;

/// Checks a table of format 1.0 or 1.2 that is otherwise valid.
pub(super) fn check(root: &mut Object<'_>) -> Result<()> {
    // In the order of the file.
    let mut entries = Vec::new();
    // For each device address, the position of its device in its server's list.
    let mut positions = HashMap::new();
    let mut backups = HashSet::new();
    root.each("server_list", NON_EMPTY, |server| {
        let id = server_id(server)?;
        let first = entries.len();
        server.each("device", NON_EMPTY, |device| {
            let mut entry = read_device(device, &id)?;
            for address in &entry.device_ips {
                positions.entry(address.ip).or_insert(entries.len() - first);
            }
            entry.backup_device_ips = device.addresses("backup_device_ip")?;
            for address in &entry.backup_device_ips {
                if !backups.insert(address.clone()) {
                    return Err(device.wrong("backup_device_ip", "the backup of only one device"));
                }
                entry.backup_device_port = device.port("backup_device_port")?;
            }
            entries.push(entry);
            Ok(())
        })?;
        Ok(())
    })?;
    for entry in &entries {
        let location = entry.location();
        for address in &entry.backup_device_ips {
            // HCCL looks the position up from the start of the table, whichever server it is of.
            let Some(backup) = positions.get(&address.ip).map(|&at| &entries[at]) else {
                continue;
            };
            let sibling = entry.physical_id.0 ^ 1;
            if backup.physical_id.0 != sibling {
                return Err(root.problem(format!(
                    "{location}: HCCL takes backup_device_ip {address} for device {}, but it must \
                     be that of device {sibling}, the card's other die; give that address, and \
                     list the devices of all servers in the same order",
                    backup.physical_id
                )));
            }
            if let Some(port) = backup.device_port
                && entry.backup_device_port == Some(port)
            {
                return Err(root.problem(format!(
                    "{location}: backup_device_port {port} is the device_port of device \
                     {sibling}; choose another"
                )));
            }
        }
    }
    Ok(())
}
