//! One rank of a prefill group, a decode group, or a group that does both.

use std::{net::SocketAddr, process, time::Duration};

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
    protocol::{Assignment, CacheAddress, Library, Line, Reply, Request, Role, Root},
};

/// What a prefill rank notifies its decode rank of, once the prompt is in its cache.
#[derive(Serialize, Deserialize)]
struct Prefilled {
    first_token: u32,
    blocks: Vec<usize>,
}

pub fn serve(front_end: SocketAddr) -> Result<()> {
    let (secret, timeout) = (Secret::from_env()?, Runtime::get()?.timeout());
    let line = Line(Endpoint::connect(front_end, &secret, &Config::new())?);
    match work(&line, &secret, timeout) {
        Ok(tokens) => line.tell(&Reply(tokens))?,
        // Reported while the line is open: once that closes, the front end ends every worker.
        Err(error) => {
            eprintln!("Error in a worker: {error:#}");
            process::exit(1)
        }
    }
    Ok(line.0.close()?)
}

fn work(line: &Line, secret: &Secret, timeout: Duration) -> Result<Vec<u32>> {
    let place: Assignment = line.hear()?;
    let device = Device::new(place.device)?;
    let model = Model::load(&place.files, join(line, &place, device)?)?;
    // A decode server holds many sequences, so its cache is the larger.
    let sequences = if place.role == Role::Decode { 2 } else { 1 };
    let mut cache = Cache::new(device, model.shape(), place.size, sequences)?;
    let links = Link::builder(device).with_cache(cache.paged());

    Ok(match place.role {
        Role::Both => {
            let request: Request = line.hear()?;
            let first = model.next_token(&request.prompt_ids, &mut cache)?;
            model.decode(first, request.tokens, &mut cache)?
        }
        Role::Prefill => {
            let listener = links.listen("127.0.0.1:0", secret)?;
            line.tell(&CacheAddress(listener.local_addr()))?;
            let link = listener.accept(timeout)?;
            let request: Request = line.hear()?;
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
            let link = links.connect(line.hear::<CacheAddress>()?.0, secret)?;
            let request: Request = line.hear()?;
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

fn join(line: &Line, place: &Assignment, device: Device) -> Result<Box<dyn Collectives>> {
    if place.rank == 0 {
        line.tell(&Root(RootInfo::new(device)?.as_bytes().to_vec()))?;
    }
    let root = RootInfo::from_bytes(&line.hear::<Root>()?.0)?;
    let comm = Comm::from_root_info(&root, place.rank, place.size, device, &hccl::Config::new())?;
    Ok(match place.library {
        Library::Hccl => Box::new(comm),
        Library::Lccl => Box::new(Lccl::from_comm(&comm, &lccl::Config::new())?),
    })
}
