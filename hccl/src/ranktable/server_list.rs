//! Formats 1.0 and 1.2, as hcomm 9.0.0 reads them in topoinfo_ranktableConcise.cc.

use std::collections::{HashMap, HashSet};

use super::{
    Address, Entry, Format, Object,
    rules::{ANY_ID, MAX_NAME, NON_EMPTY},
};
use crate::{PhysicalId, Result};

const MAX_SERVER_ID: usize = 64;

pub(super) fn read(root: &mut Object<'_>, format: Format) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut servers = HashSet::new();
    root.each("server_list", NON_EMPTY, |server| {
        let id = server_id(server)?;
        if !servers.insert(id.clone()) {
            return Err(server.problem("server_id is used by two servers"));
        }
        let host_ip = host_ip(server)?;
        server.each("device", NON_EMPTY, |device| {
            let mut entry = read_device(device, &id)?;
            entry.rank = device.number("rank_id", ANY_ID)? as usize;
            entry.host_ip = host_ip.clone();
            // HCCL reads these only if it retries operations, so `backup::check` judges them then.
            entry.backup_device_ips = device.addresses("backup_device_ip").unwrap_or_default();
            entry.backup_device_port = device.port("backup_device_port").unwrap_or_default();
            if format == Format::V1_2 {
                let id = device.optional_number("super_device_id", 0..=u32::MAX)?;
                entry.super_device_id = id.filter(|id| ANY_ID.contains(id));
            }
            entries.push(entry);
            Ok(())
        })?;
        Ok(())
    })?;
    root.count("server_count", servers.len(), "servers")?;
    check_host_network(&entries).map_err(|problem| root.problem(problem))?;
    if format == Format::V1_2 && root.has_container("super_pod_list") {
        let pods = read_super_pods(root, &servers)?;
        for entry in &mut entries {
            let pod = entry.server_id().and_then(|server| pods.get(server));
            let missing = || {
                root.problem(format!(
                    "{}: no pod of super_pod_list has this server",
                    entry.location()
                ))
            };
            entry.super_pod_id = Some(pod.ok_or_else(missing)?.clone());
        }
    }
    Ok(entries)
}

pub(super) fn server_id(server: &mut Object<'_>) -> Result<String> {
    let id = server.id("server_id", MAX_SERVER_ID)?;
    server.rename(format!("server {id:?}"));
    Ok(id)
}

/// What every format with servers says about a device. The caller sets the rank.
pub(super) fn read_device(device: &mut Object<'_>, server: &str) -> Result<Entry> {
    let id = PhysicalId(device.number("device_id", ANY_ID)?);
    device.rename(format!("device {id}"));
    let device_port = device.port("device_port")?;
    if device_port.is_some() {
        device.port("device_vnic_port")?;
    }
    Ok(Entry {
        device_ips: device.addresses("device_ip")?,
        device_port,
        host_port: device.port("host_port")?,
        ..Entry::new(0, id).with_server_id(server)
    })
}

fn host_ip(server: &mut Object<'_>) -> Result<Option<Address>> {
    server.drop_blank("host_ip")?;
    let Some(text) = server.text("host_ip")? else {
        return Ok(None);
    };
    let address =
        Address::parse(&text).ok_or_else(|| server.wrong("host_ip", Address::EXPECTED))?;
    Ok(Some(address).filter(|address| !address.is_placeholder()))
}

/// HCCL chooses between the hosts' and the cards' networks by the first device in the file.
fn check_host_network(entries: &[Entry]) -> Result<(), String> {
    let first = &entries[0];
    match entries.iter().find(|entry| entry.host_ip.is_none()) {
        Some(entry) if first.host_ip.is_some() && first.device_ips.is_empty() => Err(format!(
            "{}: host_ip is missing, but HCCL uses the hosts' network because the first device \
             has no device_ip; give every server a host_ip, or every device a device_ip",
            entry.location()
        )),
        _ => Ok(()),
    }
}

/// The super pod of each server.
fn read_super_pods(
    root: &mut Object<'_>,
    servers: &HashSet<String>,
) -> Result<HashMap<String, String>> {
    let mut pods = HashSet::new();
    let mut pod_of = HashMap::new();
    root.each("super_pod_list", NON_EMPTY, |pod| {
        let id = pod.id("super_pod_id", MAX_NAME)?;
        pod.rename(format!("super pod {id:?}"));
        if !pods.insert(id.clone()) {
            return Err(pod.problem("super_pod_id is used by two pods"));
        }
        pod.each("server_list", NON_EMPTY, |member| {
            let server = server_id(member)?;
            if !servers.contains(&server) {
                return Err(member.problem("this server_id is not in the table's server_list"));
            }
            match pod_of.insert(server, id.clone()) {
                Some(other) => {
                    Err(member.problem(format!("this server_id is already in super pod {other:?}")))
                }
                None => Ok(()),
            }
        })?;
        Ok(())
    })?;
    Ok(pod_of)
}
