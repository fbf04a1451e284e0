//! A rank table in libhccd's own format, 1.1.

use serde_json::{Value, json};

use crate::{
    Error, Result,
    internal::digest,
    ranktable::{Entry, RankTable},
};
use acl::internal::prelude::*;

/// Peers compare a checksum of the text, so it depends on nothing but the entries.
pub(super) fn text(table: &RankTable) -> Result<String> {
    let servers = table
        .ranks()
        .chunk_by(|a, b| a.server_id() == b.server_id());
    let nodes = Value::Array(servers.map(node).collect::<Result<_>>()?);
    let id = format!("hccl-rs-{:016x}", digest(nodes.to_string()));
    Ok(json!({ "version": "1.1", "collective_id": id, "node_list": nodes }).to_string())
}

fn node(server: &[Entry]) -> Result<Value> {
    let first = &server[0];
    let address = first
        .host_ip()
        .or_else(|| first.server_id()?.parse().ok())
        .or(first.device_ip())
        .ok_or_else(|| {
            Error::invalid(format!(
                "libhccd needs an IP address for the server of rank {}; give it a host_ip, or its \
                 devices a device_ip, in a table of format 1.0 or 1.2",
                first.rank()
            ))
        })?;
    let rank = |entry: &Entry| {
        let mut rank = json!({
            "rank_id": entry.rank().to_string(),
            "device_id": entry.physical_id().to_string(),
            "rank_ip": entry.device_ip().unwrap_or(address),
        });
        if let Some(port) = entry.device_port() {
            rank["port"] = port.to_string().into();
        }
        rank
    };
    Ok(json!({ "node_addr": address, "ranks": Value::from_iter(server.iter().map(rank)) }))
}
