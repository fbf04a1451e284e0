//! The format with no version, after topoinfo_ranktableStandard.cc.
//!
//! With a `deploy_mode`, each instance is one rank on a bare server. Without, each is a pod.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    Row,
    fields::{self, Unique, require},
};
use crate::{error::Result, platform::Chip};

pub(super) fn read(table: &Value, chip: Chip) -> Result<Vec<Row>> {
    let has_pods = table.get("deploy_mode").is_none();
    if !has_pods {
        require(
            fields::text(table, "para_plane_nic_location")? == "device",
            || "para_plane_nic_location must be \"device\"".into(),
        )?;
    }
    let mut unique = Unique::default();
    let mut rows = Vec::new();
    let mut server_total = 0;
    for group in counted_list(table, "group_count", "group_list")? {
        unique.add_name("group_name", fields::text(group, "group_name")?)?;
        let instances = counted_list(group, "instance_count", "instance_list")?;
        let before = rows.len();
        for instance in instances {
            if has_pods {
                rows.extend(read_pod(instance, instances.len() == 1, &mut unique)?);
            } else {
                rows.push(read_rank(instance, chip, &mut unique)?);
            }
        }
        let devices = rows.len() - before;
        if has_pods {
            check_count(group, "device_count", devices)?;
        } else {
            check_count(group, "device_num", devices)?;
            server_total += server_num(group, devices, chip)?;
        }
    }
    if has_pods {
        rows.sort_by_key(|row| (row.server.clone(), row.device));
        rows.iter_mut()
            .zip(0..)
            .for_each(|(row, rank)| row.rank = rank);
    } else {
        let servers: HashSet<_> = rows.iter().map(|row| &row.server).collect();
        require(server_total == servers.len(), || {
            format!("server_num must add up to {}", servers.len())
        })?;
    }
    Ok(rows)
}

fn check_count(object: &Value, key: &str, actual: usize) -> Result {
    require(fields::number(object, key)? as usize == actual, || {
        format!("{key} must be {actual}")
    })
}

fn counted_list<'a>(object: &'a Value, count_key: &str, key: &str) -> Result<&'a [Value]> {
    let items = fields::list(object, key)?;
    check_count(object, count_key, items.len())?;
    Ok(items)
}

fn server_num(group: &Value, devices: usize, chip: Chip) -> Result<usize> {
    let servers = fields::number(group, "server_num")? as usize;
    let is_regular = [1, 2, 4, 8, 16]
        .iter()
        .any(|each| each * servers == devices);
    require(servers > 0 && (is_regular || chip == Chip::P310), || {
        "server_num must give each server 1, 2, 4, 8 or 16 devices".into()
    })?;
    Ok(servers)
}

/// HCCL reads no `device_ip` in a group's only pod.
fn read_pod<'a>(pod: &'a Value, is_only: bool, unique: &mut Unique<'a>) -> Result<Vec<Row>> {
    let server = fields::server_id(pod)?;
    let name = fields::text(pod, "pod_name")?;
    unique.add_name("pod_name", name)?;
    let mut rows = Vec::new();
    for device in fields::list(pod, "devices")? {
        let mut row = Row {
            server: server.into(),
            device: fields::device_id(device, 7)?,
            pod_name: Some(name.into()),
            ..Row::default()
        };
        if !is_only {
            read_device_ip(device, &mut row, unique)?;
        }
        rows.push(row);
    }
    Ok(rows)
}

fn read_rank<'a>(instance: &'a Value, chip: Chip, unique: &mut Unique<'a>) -> Result<Row> {
    let devices = fields::list(instance, "devices")?;
    require(devices.len() == 1, || {
        "with a deploy_mode, the devices of an instance must be one".into()
    })?;
    let highest = if chip == Chip::A1 { 7 } else { u32::MAX };
    let mut row = Row {
        rank: fields::number(instance, "rank_id")?,
        server: fields::server_id(instance)?.into(),
        device: fields::device_id(&devices[0], highest)?,
        ..Row::default()
    };
    read_device_ip(&devices[0], &mut row, unique)?;
    Ok(row)
}

/// The key must be there, with one address or none.
fn read_device_ip<'a>(device: &'a Value, row: &mut Row, unique: &mut Unique<'a>) -> Result {
    let text = fields::text(device, "device_ip")?;
    if !text.is_empty() {
        row.device_ips.push(unique.add_address("device_ip", text)?);
    }
    Ok(())
}
