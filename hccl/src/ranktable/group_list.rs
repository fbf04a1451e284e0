//! The old form, as hcomm 9.0.0 reads it in topoinfo_ranktableStandard.cc.
//!
//! It has two variants. With a `deploy_mode`, each instance is one device of a bare server, and has
//! a `rank_id`. Without one, each instance is a pod, and the ranks follow from sorting.

use std::collections::HashSet;

use super::{
    Entry, Object,
    rules::{ANY_ID, MAX_NAME, NON_EMPTY},
    server_list::{read_device, server_id},
};
use crate::Result;

const MAX_DEVICE_IN_POD: u32 = 7;

pub(super) fn read(root: &mut Object<'_>) -> Result<Vec<Entry>> {
    root.drop_blank("version")?;
    let has_pods = !root.has_key("deploy_mode");
    if !has_pods && root.text("para_plane_nic_location")?.as_deref() != Some("device") {
        return Err(root.wrong("para_plane_nic_location", "\"device\""));
    }
    let mut entries = Vec::new();
    let mut group_names = HashSet::new();
    let mut pod_names = HashSet::new();
    let mut servers = HashSet::new();
    let groups = root.each("group_list", NON_EMPTY, |group| {
        unique_name(group, "group_name", &mut group_names)?;
        let devices_before = entries.len();
        let servers_before = servers.len();
        let is_only_instance = group.list("instance_list", NON_EMPTY)?.len() == 1;
        let instances = group.each("instance_list", NON_EMPTY, |instance| {
            let server = server_id(instance)?;
            if has_pods {
                unique_name(instance, "pod_name", &mut pod_names)?;
                read_pod(instance, &server, is_only_instance, &mut entries)?;
            } else {
                read_rank(instance, &server, &mut entries)?;
            }
            servers.insert(server);
            Ok(())
        })?;
        group.fill_count("instance_count", instances, "instances")?;
        let devices = entries.len() - devices_before;
        if has_pods {
            return group.fill_count("device_count", devices, "devices");
        }
        group.fill_count("device_num", devices, "devices")?;
        if servers.len() == servers_before {
            return Err(group.problem("an earlier group has the same server_id; merge the groups"));
        }
        group.fill_count("server_num", servers.len() - servers_before, "servers")
    })?;
    root.fill_count("group_count", groups, "groups")?;
    if has_pods {
        entries.sort_by(|a, b| (&a.server_id, a.physical_id).cmp(&(&b.server_id, b.physical_id)));
        for (rank, entry) in entries.iter_mut().enumerate() {
            entry.rank = rank;
        }
    }
    Ok(entries)
}

/// The name may be empty, and is made so if it is missing.
fn unique_name(object: &mut Object<'_>, field: &str, seen: &mut HashSet<String>) -> Result<()> {
    let name = object.text(field)?.unwrap_or_default();
    if name.len() > MAX_NAME || !seen.insert(name.clone()) {
        return Err(object.wrong(
            field,
            format!("a name of its own, of up to {MAX_NAME} bytes"),
        ));
    }
    object.set(field, name);
    Ok(())
}

fn read_pod(
    pod: &mut Object<'_>,
    server: &str,
    is_only: bool,
    entries: &mut Vec<Entry>,
) -> Result<()> {
    pod.each("devices", NON_EMPTY, |device| {
        // HCCL does not read the addresses of a group's only pod, so they may be placeholders.
        if is_only && device.addresses("device_ip").is_err() {
            device.set("device_ip", "");
        }
        let entry = read_device_with_one_address(device, server)?;
        if entry.physical_id.0 > MAX_DEVICE_IN_POD {
            let expected = format!("at most {MAX_DEVICE_IN_POD} in a group_list; use format 1.0");
            return Err(device.wrong("device_id", expected));
        }
        entries.push(entry);
        Ok(())
    })?;
    Ok(())
}

fn read_rank(instance: &mut Object<'_>, server: &str, entries: &mut Vec<Entry>) -> Result<()> {
    let rank = instance.number("rank_id", ANY_ID)? as usize;
    instance.each("devices", 1..=1, |device| {
        let entry = read_device_with_one_address(device, server)?;
        entries.push(Entry { rank, ..entry });
        Ok(())
    })?;
    Ok(())
}

fn read_device_with_one_address(device: &mut Object<'_>, server: &str) -> Result<Entry> {
    let entry = read_device(device, server)?;
    match entry.device_ips.len() {
        // HCCL needs the key, even with no address.
        0 => device.set("device_ip", ""),
        1 => {}
        _ => return Err(device.wrong("device_ip", "one address in a group_list; use format 1.0")),
    }
    Ok(entry)
}
