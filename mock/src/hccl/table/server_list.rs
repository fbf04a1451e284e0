//! Formats 1.0 and 1.2, after topoinfo_ranktableConcise.cc.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use serde_json::Value;

use super::{
    Conditions, Row,
    fields::{self, Unique, bad, require},
};
use crate::{error::Result, platform::Chip};

/// A device, with the fields that only this parser needs.
struct Device {
    row: Row,
    /// Its position in its server's list.
    index: usize,
    port: Option<u32>,
    super_device_id: Option<u32>,
    backup_ips: Vec<IpAddr>,
    backup_port: Option<u32>,
}

struct Parser<'a> {
    conditions: Conditions,
    is_version_1_2: bool,
    server_count: usize,
    unique: Unique<'a>,
    /// In the order of the file.
    devices: Vec<Device>,
}

pub(super) fn read(table: &Value, conditions: Conditions) -> Result<Vec<Row>> {
    let servers = fields::list(table, "server_list")?;
    let count = fields::optional_number(table, "server_count")?;
    require(
        count.is_none_or(|count| count as usize == servers.len()),
        || format!("server_count must be {}", servers.len()),
    )?;
    let mut parser = Parser {
        conditions,
        is_version_1_2: table["version"] == "1.2",
        server_count: servers.len(),
        unique: Unique::default(),
        devices: Vec::new(),
    };
    for server in servers {
        parser.read_server(server)?;
    }
    parser.check_backups()?;
    if parser.is_version_1_2 && conditions.chip == Chip::A3 && table.get("super_pod_list").is_some()
    {
        parser.read_super_pods(fields::list(table, "super_pod_list")?)?;
    }
    let rows = Vec::from_iter(parser.devices.into_iter().map(|device| device.row));
    // A device without an address counts as having one.
    let ip_count = |row: &Row| row.device_ips.len().max(1);
    require(
        rows.iter().all(|row| ip_count(row) == ip_count(&rows[0])),
        || "every device_ip must list the same number of addresses".into(),
    )?;
    let uses_host_network = rows[0].host_ip.is_some() && rows[0].device_ips.is_empty();
    require(
        !uses_host_network || rows.iter().all(|row| row.host_ip.is_some()),
        || "the first device has only a host_ip, so every server needs one".into(),
    )?;
    Ok(rows)
}

impl<'a> Parser<'a> {
    fn read_server(&mut self, server: &'a Value) -> Result {
        let id = fields::server_id(server)?;
        self.unique.add_name("server_id", id)?;
        let host_ip = match fields::optional_text(server, "host_ip")? {
            Some(text) => fields::address("host_ip", text)?,
            None => None,
        };
        let highest = match self.conditions.chip {
            Chip::A1 => 7,
            Chip::A2 | Chip::A3 => 15,
            Chip::P310 => 31,
            Chip::A950 | Chip::Unknown => u32::MAX,
        };
        for (index, device) in fields::list(server, "device")?.iter().enumerate() {
            let row = Row {
                rank: fields::number(device, "rank_id")?,
                server: id.into(),
                device: fields::device_id(device, highest)?,
                host_ip,
                device_ips: self.read_device_ips(device, host_ip.is_some())?,
                pod_name: None,
                super_pod: None,
            };
            self.read_device(device, row, index)?;
        }
        Ok(())
    }

    fn read_device_ips(&mut self, device: &'a Value, has_host_ip: bool) -> Result<Vec<IpAddr>> {
        let Conditions {
            chip, forces_roce, ..
        } = self.conditions;
        let text = device["device_ip"].as_str();
        if self.server_count > 1 || forces_roce {
            let is_enough = match chip {
                Chip::A2 => text.is_some_and(|text| !text.is_empty()),
                // HCCL asks for one super pod here, but has not yet counted them.
                Chip::A3 if !forces_roce => true,
                _ => text.is_some() || has_host_ip,
            };
            require(is_enough, || {
                "device_ip is needed with several servers or HCCL_INTRA_ROCE_ENABLE=1".into()
            })?;
        } else if !has_host_ip {
            fields::optional_text(device, "device_ip")?;
        }
        self.unique
            .add_addresses("device_ip", text.unwrap_or_default())
    }

    fn read_device(&mut self, fields: &'a Value, row: Row, index: usize) -> Result {
        fields::port(fields, "host_port")?;
        let mut device = Device {
            row,
            index,
            port: fields::port(fields, "device_port")?,
            super_device_id: None,
            backup_ips: Vec::new(),
            backup_port: None,
        };
        if device.port.is_some() {
            fields::port(fields, "device_vnic_port")?;
        }
        if self.conditions.chip == Chip::A3 && self.conditions.retries {
            let text = fields::optional_text(fields, "backup_device_ip")?.unwrap_or_default();
            device.backup_ips = self.unique.add_addresses("backup_device_ip", text)?;
            if !text.is_empty() {
                device.backup_port = fields::port(fields, "backup_device_port")?;
            }
        }
        if self.is_version_1_2 {
            let id = fields::optional_number(fields, "super_device_id")?;
            device.super_device_id = id.filter(|&id| id != u32::MAX);
        }
        self.devices.push(device);
        Ok(())
    }

    fn check_backups(&self) -> Result {
        let mut index_of = HashMap::new();
        for device in &self.devices {
            for ip in &device.row.device_ips {
                index_of.entry(ip).or_insert(device.index);
            }
        }
        for device in &self.devices {
            for &index in device.backup_ips.iter().filter_map(|ip| index_of.get(ip)) {
                // HCCL uses the position within a server as one within the whole table.
                let backup = &self.devices[index];
                require(backup.row.device == device.row.device ^ 1, || {
                    "backup_device_ip must be that of the other die of the same card".into()
                })?;
                require(
                    backup.port.is_none() || backup.port != device.backup_port,
                    || "backup_device_port is the device_port of the backup device".into(),
                )?;
            }
        }
        Ok(())
    }

    fn read_super_pods(&mut self, pods: &'a [Value]) -> Result {
        let servers = self
            .devices
            .iter()
            .map(|device| (&*device.row.server, None));
        let mut pod_of: HashMap<_, _> = servers.collect();
        for pod in pods {
            let id = fields::text(pod, "super_pod_id")?;
            if id.is_empty() {
                continue;
            }
            self.unique.add_name("super_pod_id", id)?;
            for member in fields::list(pod, "server_list")? {
                let server = fields::text(member, "server_id")?;
                let unknown = || {
                    let problem = format!("super pod {id:?} has the unknown server_id {server:?}");
                    fields::bad_with(cann_sys::HcclResult::HCCL_E_NOT_FOUND, problem)
                };
                // A later pod takes the server from an earlier one.
                *pod_of.get_mut(server).ok_or_else(unknown)? = Some(id);
            }
        }
        let mut seen = HashSet::new();
        let mut found = Vec::new();
        for device in &self.devices {
            let Some((pod, id)) = pod_of[&*device.row.server].zip(device.super_device_id) else {
                return Err(bad(
                    "every device needs a pod in super_pod_list, and a super_device_id",
                ));
            };
            require(seen.insert((pod, id)), || {
                format!("super pod {pod:?} has super_device_id {id} twice")
            })?;
            found.push(pod);
        }
        for (device, pod) in self.devices.iter_mut().zip(found) {
            device.row.super_pod = Some(pod.into());
        }
        Ok(())
    }
}
