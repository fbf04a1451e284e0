//! Valid tables of each shape, and edits to them.

use serde_json::{Value, json};

pub(super) const NAMES: [&str; 6] = ["one", "two", "super", "pods", "bare", "v2"];

pub(super) fn named(name: &str) -> Value {
    match name {
        "one" => servers(1),
        "two" => servers(2),
        "super" => super_pods(),
        "pods" => pods(),
        "bare" => bare_servers(),
        "v2" => rank_list(),
        _ => panic!("there is no table {name}"),
    }
}

fn ip(rank: usize) -> String {
    format!("192.0.2.{rank}")
}

/// Each has cards 0 and 1.
fn servers(count: usize) -> Value {
    let device = |rank: usize| {
        json!({
            "rank_id": rank.to_string(),
            "device_id": (rank % 2).to_string(),
            "device_ip": ip(rank),
        })
    };
    let server = |id: usize| {
        json!({
            "server_id": id.to_string(),
            "device": [device(2 * id), device(2 * id + 1)],
        })
    };
    json!({
        "status": "completed",
        "version": "1.0",
        "server_count": count.to_string(),
        "server_list": Value::from_iter((0..count).map(server)),
    })
}

fn super_pods() -> Value {
    let mut table = servers(2);
    for rank in 0..4 {
        let device = &mut table["server_list"][rank / 2]["device"][rank % 2];
        device["super_device_id"] = rank.to_string().into();
        device["device_port"] = "16666".into();
        device["backup_device_ip"] = ip(rank ^ 1).into();
        device["backup_device_port"] = "16667".into();
    }
    let pod = |id| json!({ "super_pod_id": id, "server_list": [{ "server_id": id }] });
    table["version"] = "1.2".into();
    table["super_pod_list"] = json!([pod("0"), pod("1")]);
    table
}

fn pods() -> Value {
    let pod = |id: usize| {
        json!({
            "pod_name": format!("pod{id}"),
            "server_id": id.to_string(),
            "devices": [{ "device_id": "0", "device_ip": ip(id) }],
        })
    };
    json!({
        "status": "completed",
        "group_count": "1",
        "group_list": [{
            "group_name": "world",
            "instance_count": "2",
            "device_count": "2",
            "instance_list": [pod(0), pod(1)],
        }],
    })
}

fn bare_servers() -> Value {
    let instance = |rank: usize| {
        json!({
            "rank_id": rank.to_string(),
            "server_id": (rank / 2).to_string(),
            "devices": [{ "device_id": rank.to_string(), "device_ip": ip(rank) }],
        })
    };
    json!({
        "status": "completed",
        "deploy_mode": "lab",
        "para_plane_nic_location": "device",
        "group_count": "1",
        "group_list": [{
            "group_name": "",
            "instance_count": "4",
            "device_num": "4",
            "server_num": "2",
            "instance_list": Value::from_iter((0..4).map(instance)),
        }],
    })
}

fn rank_list() -> Value {
    let level = |layer: usize, kind, rank| {
        json!({
            "net_layer": layer,
            "net_instance_id": "rack",
            "net_type": kind,
            "net_attr": "",
            "rank_addr_list": [
                { "addr_type": "IPV4", "addr": ip(rank), "ports": ["0/1"], "plane_id": "0" },
            ],
        })
    };
    let rank = |rank: usize| {
        json!({
            "rank_id": rank,
            "device_id": rank,
            "local_id": rank,
            "device_port": 16666,
            "level_list": [level(0, "TOPO_FILE_DESC", rank), level(1, "CLOS", rank)],
            "control_plane": { "addr_type": "IPV4", "addr": ip(rank), "listen_port": 8000 },
        })
    };
    json!({
        "status": "completed",
        "version": "2.0",
        "rank_count": 2,
        "rank_list": [rank(0), rank(1)],
    })
}

/// What happens to the value at a path.
#[derive(Clone, Debug)]
pub(super) enum Change {
    Set(Value),
    Remove,
    /// Repeats the items of a list.
    Repeat(usize),
}

/// Reads an edit in the notation of `rules.txt`.
pub(super) fn parse_edit(edit: &str) -> (Vec<String>, Change) {
    let (path, change) = match edit.split_once('=') {
        Some((path, "-")) => (path, Change::Remove),
        Some((path, value)) => (path, Change::Set(parse_value(value))),
        None => {
            let (path, times) = edit.rsplit_once('*').unwrap();
            (path, Change::Repeat(times.parse().unwrap()))
        }
    };
    (path.split('/').flat_map(expand).collect(), change)
}

fn parse_value(text: &str) -> Value {
    match text.rsplit_once('*') {
        Some((text, times)) => text.trim_matches('"').repeat(times.parse().unwrap()).into(),
        None => serde_json::from_str(text).unwrap(),
    }
}

fn expand(step: &str) -> Vec<String> {
    let list = match step.as_bytes() {
        [b's', _] => "server_list",
        [b'd', _] => "device",
        [b'p', _] => "super_pod_list",
        [b'g', _] => "group_list",
        [b'i', _] => "instance_list",
        [b'e', _] => "devices",
        [b'r', _] => "rank_list",
        [b'l', _] => "level_list",
        [b'a', _] => "rank_addr_list",
        _ => return vec![step.into()],
    };
    vec![list.into(), step[1..].into()]
}

/// Returns whether the path leads anywhere.
pub(super) fn apply(value: &mut Value, path: &[String], change: &Change) -> bool {
    let Some((step, rest)) = path.split_first() else {
        match (change, value) {
            (Change::Set(new), value) => *value = new.clone(),
            (Change::Repeat(times), Value::Array(items)) => {
                *items = vec![items.clone(); *times].concat();
            }
            _ => return false,
        }
        return true;
    };
    let removes = rest.is_empty() && matches!(change, Change::Remove);
    match value {
        Value::Object(fields) if removes => fields.remove(step).is_some(),
        Value::Object(fields) if rest.is_empty() => {
            apply(fields.entry(step).or_insert(Value::Null), rest, change)
        }
        Value::Object(fields) => fields
            .get_mut(step)
            .is_some_and(|it| apply(it, rest, change)),
        Value::Array(items) if step == "*" => items.iter_mut().all(|it| apply(it, rest, change)),
        Value::Array(items) => match step.parse().ok().filter(|&at: &usize| at < items.len()) {
            Some(at) if removes => {
                items.remove(at);
                true
            }
            Some(at) => apply(&mut items[at], rest, change),
            None => false,
        },
        _ => false,
    }
}
