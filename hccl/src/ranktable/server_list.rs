//! Formats 1.0 and 1.2, as hcomm 9.0.0 reads them in topoinfo_ranktableConcise.cc.

use std::collections::{HashMap, HashSet};

use super::{
    Entry, Format, Object,
    rules::{ANY_ID, NON_EMPTY},
};
use crate::{PhysicalId, Result};

const MAX_SERVER_ID: usize = 64;
const MAX_POD_ID: usize = 1024;

pub(super) fn read(root: &mut Object<'_>, format: Format) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut servers = HashSet::new();
    root.each("server_list", NON_EMPTY, |server| {
        let id = server_id(server)?;
        if !servers.insert(id.clone()) {
            return Err(server.problem("server_id is used by two servers"));
        }
        server.drop_blank("host_ip")?;
        let host_ip = match server.ips("host_ip")?[..] {
            [] => None,
            [ip] => Some(ip),
            _ => return Err(server.wrong("host_ip", "one address")),
        };
        server.each("device", NON_EMPTY, |device| {
            let mut entry = read_device(device, &id)?;
            entry.rank = device.number("rank_id", ANY_ID)? as usize;
            entry.host_ip = host_ip;
            if format == Format::V1_2 {
                entry.super_device_id = device.optional_number("super_device_id", ANY_ID)?;
            }
            entries.push(entry);
            Ok(())
        })?;
        Ok(())
    })?;
    root.count("server_count", servers.len(), "servers")?;
    if format == Format::V1_2 && root.has("super_pod_list") {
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
    device.port("device_vnic_port")?;
    Ok(Entry {
        device_ips: device.ips("device_ip")?,
        device_port: device.port("device_port")?,
        host_port: device.port("host_port")?,
        backup_device_ips: device.ips("backup_device_ip")?,
        backup_device_port: device.port("backup_device_port")?,
        ..Entry::new(0, id).with_server_id(server)
    })
}

/// The super pod of each server.
fn read_super_pods(
    root: &mut Object<'_>,
    servers: &HashSet<String>,
) -> Result<HashMap<String, String>> {
    let mut pods = HashSet::new();
    let mut pod_of = HashMap::new();
    root.each("super_pod_list", NON_EMPTY, |pod| {
        let id = pod.id("super_pod_id", MAX_POD_ID)?;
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
