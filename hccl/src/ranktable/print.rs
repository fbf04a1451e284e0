//! Prints a table's document with its fields in a fixed order.
//!
//! The order of a `Value`'s fields depends on a feature of serde_json, which is the user's choice.

use serde::{Serialize, Serializer};
use serde_json::Value;

/// In every object, these come first and in this order. Other fields follow, sorted by name.
const FIELD_ORDER: &[&str] = &[
    "status",
    "version",
    "server_count",
    "rank_count",
    "group_count",
    "group_list",
    "group_name",
    "instance_count",
    "device_count",
    "instance_list",
    "super_pod_id",
    "pod_name",
    "server_id",
    "server_list",
    "super_pod_list",
    "host_ip",
    "device",
    "devices",
    "rank_list",
    "rank_id",
    "device_id",
    "local_id",
    "device_ip",
    "device_port",
    "host_port",
    "super_device_id",
    "backup_device_ip",
    "backup_device_port",
    "level_list",
    "net_layer",
    "net_instance_id",
    "net_type",
    "rank_addr_list",
    "addr_type",
    "addr",
    "ports",
];

pub(super) fn pretty(document: &Value) -> String {
    serde_json::to_string_pretty(&Ordered(document)).expect("JSON has only string keys") + "\n"
}

pub(super) fn compact(document: &Value) -> String {
    serde_json::to_string(&Ordered(document)).expect("JSON has only string keys")
}

struct Ordered<'a>(&'a Value);

impl Serialize for Ordered<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Ordered)),
            Value::Object(object) => {
                let mut fields = Vec::from_iter(object);
                fields.sort_by_cached_key(|&(name, _)| {
                    let known = FIELD_ORDER.iter().position(|known| known == name);
                    (known.unwrap_or(usize::MAX), name)
                });
                serializer.collect_map(fields.iter().map(|(name, value)| (name, Ordered(value))))
            }
            scalar => scalar.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn known_fields_come_first_at_every_depth() {
        let document = serde_json::json!({
            "b": 1,
            "a": 2,
            "server_list": [{"device": [], "server_id": "x"}],
            "version": "1.0",
        });
        assert_eq!(
            super::compact(&document),
            r#"{"version":"1.0","server_list":[{"server_id":"x","device":[]}],"a":2,"b":1}"#
        );
    }
}
