//! Starts the workers, introduces them to each other, and hands them the request.

use std::{
    env,
    process::{Child, Command},
};

use anyhow::{Context, Result, ensure};
use hccl::{
    Device, Secret,
    messaging::{Config, Listener},
};

use crate::{
    protocol::{Assignment, CacheAddress, Connection, Library, Reply, Request, Role, Root},
    weights::Files,
};

/// Ends a worker that is still running when the front end gives up.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn generate(
    files: &Files,
    size: usize,
    library: Library,
    disaggregate: bool,
    request: &Request,
) -> Result<Vec<u32>> {
    let roles: &[Role] = if disaggregate {
        &[Role::Prefill, Role::Decode]
    } else {
        &[Role::Both]
    };
    let count = roles.len() * size;
    Device::new(count - 1).with_context(|| format!("this needs {count} devices"))?;

    let secret = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
    let mut listener = Listener::bind("127.0.0.1:0", &Secret::new(&secret)?)?;
    let mut connections = Vec::new();
    let mut processes = Vec::new();
    for device in 0..count {
        let process = Command::new(env::current_exe()?)
            .args(["--work-for", &listener.local_addr().to_string()])
            .env("HCCL_RS_SECRET", &secret)
            .spawn()?;
        processes.push(Process(process));
        let connection =
            Connection(listener.accept(&Config::new(), hccl::Runtime::get()?.timeout())?);
        let files = files.clone();
        let role = roles[device / size];
        let rank = device % size;
        connection.send(&Assignment {
            files,
            library,
            role,
            rank,
            size,
            device,
        })?;
        connections.push(connection);
    }

    let tokens = serve(&connections, size, request).context("a worker failed")?;
    for process in &mut processes {
        let status = process.0.wait()?;
        ensure!(status.success(), "a worker ended with {status}");
    }
    Ok(tokens)
}

/// `connections` holds one group of `size`, or the prefill group and then the decode group.
fn serve(connections: &[Connection], size: usize, request: &Request) -> Result<Vec<u32>> {
    for group in connections.chunks(size) {
        let root: Root = group[0].recv()?;
        group
            .iter()
            .try_for_each(|connection| connection.send(&root))?;
    }
    for (prefill, decode) in connections.iter().zip(&connections[size..]) {
        decode.send(&prefill.recv::<CacheAddress>()?)?;
    }
    connections
        .iter()
        .try_for_each(|connection| connection.send(request))?;
    connections.iter().try_fold(Vec::new(), |_, connection| {
        Ok(connection.recv::<Reply>()?.0)
    })
}
