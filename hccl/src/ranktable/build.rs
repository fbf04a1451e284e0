//! The JSON document for a list of entries.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Address, Entry, Format, Level};

/// `entries` are in rank order. The result is not checked.
pub(super) fn document(format: Format, entries: &[Entry]) -> Value {
    let servers: Vec<_> = entries
        .chunk_by(|a, b| a.server_id == b.server_id)
        .collect();
    match format {
        Format::V1_0 | Format::V1_2 => server_list(format, &servers),
        Format::V2_0 => json!({
            "status": "completed",
            "version": format.to_string(),
            "rank_count": entries.len(),
            "rank_list": Value::from_iter(entries.iter().map(rank)),
        }),
        Format::GroupList => json!({
            "status": "completed",
            "group_count": "1",
            "group_list": [{
                "group_name": "hccl_world_group",
                "instance_count": servers.len().to_string(),
                "device_count": entries.len().to_string(),
                "instance_list": Value::from_iter(servers.iter().map(|server| json!({
                    "pod_name": server[0].server_id,
                    "server_id": server[0].server_id,
                    "devices": Value::from_iter(server.iter().map(|entry| device(format, entry))),
                }))),
            }],
        }),
    }
}

fn server_list(format: Format, servers: &[&[Entry]]) -> Value {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for first in servers.iter().map(|server| &server[0]) {
        if let (Format::V1_2, Some(pod)) = (format, first.super_pod_id()) {
            pods.entry(pod)
                .or_default()
                .push(json!({ "server_id": first.server_id }));
        }
    }
    let pod = |(id, servers)| json!({ "super_pod_id": id, "server_list": servers });
    let server = |server: &&[Entry]| {
        without_nulls(json!({
            "server_id": server[0].server_id,
            "host_ip": server[0].host_ip.as_ref().map(Address::to_string),
            "device": Value::from_iter(server.iter().map(|entry| device(format, entry))),
        }))
    };
    without_nulls(json!({
        "status": "completed",
        "version": format.to_string(),
        "server_count": servers.len().to_string(),
        "server_list": Value::from_iter(servers.iter().map(server)),
        "super_pod_list": (!pods.is_empty()).then(|| Value::from_iter(pods.into_iter().map(pod))),
    }))
}

fn device(format: Format, entry: &Entry) -> Value {
    let port = |port: Option<u16>| port.map(|port| port.to_string());
    let ips = |ips: &[Address]| {
        ips.iter()
            .map(Address::to_string)
            .reduce(|a, b| format!("{a},{b}"))
    };
    let in_super_pod = |value: Option<String>| value.filter(|_| format == Format::V1_2);
    without_nulls(json!({
        "rank_id": (format != Format::GroupList).then(|| entry.rank.to_string()),
        "device_id": entry.physical_id.to_string(),
        "device_ip": ips(&entry.device_ips),
        "device_port": port(entry.device_port),
        "host_port": port(entry.host_port),
        "super_device_id": in_super_pod(entry.super_device_id.map(|id| id.to_string())),
        "backup_device_ip": in_super_pod(ips(&entry.backup_device_ips)),
        "backup_device_port": in_super_pod(port(entry.backup_device_port)),
    }))
}

fn rank(entry: &Entry) -> Value {
    without_nulls(json!({
        "rank_id": entry.rank,
        "device_id": entry.physical_id.0,
        "local_id": entry.local_id.unwrap_or(entry.physical_id.0),
        "device_port": entry.device_port,
        "host_port": entry.host_port,
        "level_list": Value::from_iter(entry.levels.iter().map(level)),
    }))
}

fn level(level: &Level) -> Value {
    let addresses = level
        .addresses
        .iter()
        .map(|at| json!({ "addr_type": at.kind, "addr": at.address, "ports": at.ports }));
    json!({
        "net_layer": level.layer,
        "net_instance_id": level.instance_id,
        "net_type": if level.layer == 0 { "TOPO_FILE_DESC" } else { "CLOS" },
        "rank_addr_list": Value::from_iter(addresses),
    })
}

fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
