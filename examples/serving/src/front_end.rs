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

/// What a worker was told to do, and the connection to it.
struct Worker {
    assignment: Assignment,
    connection: Connection,
}

/// `groups` has the role and the size of one group, or of the prefill and then the decode group.
pub fn generate(
    files: &Files,
    groups: &[(Role, usize)],
    library: Library,
    request: &Request,
) -> Result<Vec<u32>> {
    let assignments = assign(files, groups, library)?;
    let count = assignments.len();
    Device::new(count - 1).with_context(|| format!("this needs {count} devices"))?;

    let secret = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
    let mut listener = Listener::bind("127.0.0.1:0", &Secret::new(&secret)?)?;
    let mut workers = Vec::new();
    let mut processes = Vec::new();
    for assignment in assignments {
        let process = Command::new(env::current_exe()?)
            .args(["--work-for", &listener.local_addr().to_string()])
            .env("HCCL_RS_SECRET", &secret)
            .spawn()?;
        processes.push(Process(process));
        let connection =
            Connection(listener.accept(&Config::new(), hccl::Runtime::get()?.timeout())?);
        connection.send(&assignment)?;
        workers.push(Worker {
            assignment,
            connection,
        });
    }

    let tokens = serve(&workers, request).context("a worker failed")?;
    for process in &mut processes {
        let status = process.0.wait()?;
        ensure!(status.success(), "a worker ended with {status}");
    }
    Ok(tokens)
}

fn assign(files: &Files, groups: &[(Role, usize)], library: Library) -> Result<Vec<Assignment>> {
    let shape = files.shape()?;
    let mut assignments = Vec::new();
    for &(role, size) in groups {
        let other = groups.iter().find(|(other, _)| *other != role);
        let other_size = other.map_or(0, |&(_, size)| size);
        for rank in 0..size {
            let ours = shape.heads_of(rank, size);
            let shares_a_head = |&peer: &usize| {
                let theirs = shape.heads_of(peer, other_size);
                ours.start < theirs.end && theirs.start < ours.end
            };
            assignments.push(Assignment {
                files: files.clone(),
                library,
                role,
                rank,
                size,
                device: assignments.len(),
                peers: (0..other_size).filter(shares_a_head).collect(),
            });
        }
    }
    Ok(assignments)
}

fn serve(workers: &[Worker], request: &Request) -> Result<Vec<u32>> {
    for group in workers.chunk_by(|a, b| a.assignment.role == b.assignment.role) {
        let root: Root = group[0].connection.recv()?;
        for worker in group {
            worker.connection.send(&root)?;
        }
    }
    let in_role = |role| workers.iter().filter(move |it| it.assignment.role == role);
    let addresses = in_role(Role::Prefill).map(|prefill| prefill.connection.recv());
    let addresses: Vec<CacheAddress> = addresses.collect::<Result<_>>()?;
    for decode in in_role(Role::Decode) {
        for &peer in &decode.assignment.peers {
            decode.connection.send(&addresses[peer])?;
        }
    }
    for worker in workers {
        worker.connection.send(request)?;
    }
    workers.iter().try_fold(Vec::new(), |_, worker| {
        Ok(worker.connection.recv::<Reply>()?.0)
    })
}
