//! One rank of a prefill group, a decode group, or a group that does both.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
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

/// The notification from a prefill rank to its decode ranks, once the prompt is in its cache.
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
    let heads = model.shape().heads_of(assignment.rank, assignment.size);
    let mut cache = Cache::new(device, model.shape(), heads, sequences)?;
    let builder = Link::builder(device).with_cache(cache.paged());

    Ok(match assignment.role {
        Role::Both => {
            let request: Request = connection.recv()?;
            let first = model.next_token(&request.prompt_ids, &mut cache)?;
            model.decode(first, request.tokens, &mut cache)?
        }
        Role::Prefill => {
            // Only the end that pulls rearranges blocks.
            let listener = builder.with_staging(0).listen("127.0.0.1:0", secret)?;
            connection.send(&CacheAddress(listener.local_addr()))?;
            let links = assignment.peers.iter().map(|_| listener.accept(timeout));
            let links = links.collect::<Result<Vec<_>, _>>()?;
            let request: Request = connection.recv()?;
            let first_token = model.next_token(&request.prompt_ids, &mut cache)?;
            let blocks = cache.blocks().to_vec();
            let prefilled = serde_json::to_vec(&Prefilled {
                first_token,
                blocks,
            })?;
            links.iter().try_for_each(|link| link.notify(&prefilled))?;
            // The blocks must stay as they are until every peer has pulled them.
            for link in &links {
                link.notification(timeout)?;
            }
            vec![first_token]
        }
        Role::Decode => {
            let connect = |_| Ok(builder.connect(connection.recv::<CacheAddress>()?.0, secret)?);
            let links = assignment
                .peers
                .iter()
                .map(connect)
                .collect::<Result<Vec<_>>>()?;
            let request: Request = connection.recv()?;
            let first_token = pull(&links, &mut cache, request.prompt_ids.len(), timeout)?;
            model.decode(first_token, request.tokens, &mut cache)?
        }
    })
}

/// Fills `cache` with a prompt of `tokens`, from the prefill ranks that have its heads. Gives the
/// token after the prompt.
fn pull(links: &[Link], cache: &mut Cache, tokens: usize, timeout: Duration) -> Result<u32> {
    cache.grow(tokens)?;
    let ours = cache.paged();
    let theirs = links.iter().map(|link| link.remote_cache(ours.name()));
    let mut first_token = None;
    let mut requests = Vec::new();
    for (index, source) in ours.choose_sources(&theirs.collect::<Result<Vec<_>, _>>()?)? {
        let link = &links[index];
        let prefilled: Prefilled = serde_json::from_slice(&link.notification(timeout)?)?;
        first_token = Some(prefilled.first_token);
        let request = link
            .request()
            .with_tokens(0..tokens)
            .with_notification(b"pulled");
        requests.push(request.pull(ours, cache.blocks(), &source, &prefilled.blocks)?);
    }
    // An error ends this worker. To reuse the blocks, it would first wait for each `drained()`.
    requests.iter().try_for_each(|request| request.wait())?;
    first_token.context("no prefill rank has this rank's heads")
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
