//! One rank of a prefill group, a decode group, or a group that does both.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use hccl::{
    Collectives, Comm, Device, RootInfo, Runtime, Secret,
    link::Link,
    messaging::{Config, Endpoint},
};
use lccl::Lccl;
use serde::{Deserialize, Serialize};

use crate::{
    cache::Cache,
    model::Model,
    protocol::{Assignment, CacheAddress, Connection, Library, Reply, Request, Role, Root},
};

/// The notification from a prefill rank to its decode rank, once the prompt is in its cache.
#[derive(Serialize, Deserialize)]
struct Prefilled {
    first_token: u32,
    blocks: Vec<usize>,
}

pub fn serve(front_end: SocketAddr) -> Result<()> {
    let secret = Secret::from_env()?;
    let timeout = Runtime::get()?.timeout();
    let connection = Connection(Endpoint::connect(front_end, &secret, &Config::new())?);
    match work(&connection, &secret, timeout) {
        Ok(tokens) => connection.send(&Reply(tokens))?,
        // Print it while the connection is open: once that closes, the front end kills every
        // worker.
        Err(error) => {
            eprintln!("Error in a worker: {error:#}");
            signal_hook::low_level::exit(1)
        }
    }
    Ok(connection.0.close()?)
}

fn work(connection: &Connection, secret: &Secret, timeout: Duration) -> Result<Vec<u32>> {
    let assignment: Assignment = connection.recv()?;
    let device = Device::new(assignment.device)?;
    let model = Model::load(&assignment.files, join(connection, &assignment, device)?)?;
    // A decode server holds many sequences, so its cache is the larger.
    let sequences = if assignment.role == Role::Decode {
        2
    } else {
        1
    };
    let mut cache = Cache::new(device, model.shape(), assignment.size, sequences)?;
    let links = Link::builder(device).with_cache(cache.paged());

    Ok(match assignment.role {
        Role::Both => {
            let request: Request = connection.recv()?;
            let first = model.next_token(&request.prompt_ids, &mut cache)?;
            model.decode(first, request.tokens, &mut cache)?
        }
        Role::Prefill => {
            let listener = links.listen("127.0.0.1:0", secret)?;
            connection.send(&CacheAddress(listener.local_addr()))?;
            let link = listener.accept(timeout)?;
            let request: Request = connection.recv()?;
            let first_token = model.next_token(&request.prompt_ids, &mut cache)?;
            let blocks = cache.blocks().to_vec();
            link.notify(&serde_json::to_vec(&Prefilled {
                first_token,
                blocks,
            })?)?;
            // The blocks must stay as they are until the peer has pulled them.
            link.notification(timeout)?;
            vec![first_token]
        }
        Role::Decode => {
            let link = links.connect(connection.recv::<CacheAddress>()?.0, secret)?;
            let request: Request = connection.recv()?;
            cache.grow(request.prompt_ids.len())?;
            let prefilled: Prefilled = serde_json::from_slice(&link.notification(timeout)?)?;
            let remote = link.remote_cache(cache.paged().name())?;
            link.pull(cache.paged(), cache.blocks(), &remote, &prefilled.blocks)?
                .wait()?;
            link.notify(b"pulled")?;
            model.decode(prefilled.first_token, request.tokens, &mut cache)?
        }
    })
}

fn join(
    connection: &Connection,
    assignment: &Assignment,
    device: Device,
) -> Result<Box<dyn Collectives>> {
    if assignment.rank == 0 {
        connection.send(&Root(RootInfo::new(device)?.as_bytes().to_vec()))?;
    }
    let root = RootInfo::from_bytes(&connection.recv::<Root>()?.0)?;
    let comm = Comm::from_root_info(
        &root,
        assignment.rank,
        assignment.size,
        device,
        &hccl::Config::new(),
    )?;
    Ok(match assignment.library {
        Library::Hccl => Box::new(comm),
        Library::Lccl => Box::new(Lccl::from_comm(&comm, &lccl::Config::new())?),
    })
}
