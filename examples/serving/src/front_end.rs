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
    protocol::{Assignment, CacheAddress, Library, Line, Reply, Request, Role, Root},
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
    let roles: &[Role] = match disaggregate {
        true => &[Role::Prefill, Role::Decode],
        false => &[Role::Both],
    };
    let count = roles.len() * size;
    Device::new(count - 1).with_context(|| format!("this needs {count} devices"))?;

    let secret = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
    let mut listener = Listener::bind("127.0.0.1:0", &Secret::new(&secret)?)?;
    let (mut lines, mut processes) = (Vec::new(), Vec::new());
    for device in 0..count {
        let process = Command::new(env::current_exe()?)
            .args(["--work-for", &listener.local_addr().to_string()])
            .env("HCCL_RS_SECRET", &secret)
            .spawn()?;
        processes.push(Process(process));
        let line = Line(listener.accept(&Config::new(), hccl::Runtime::get()?.timeout())?);
        let (files, role, rank) = (files.clone(), roles[device / size], device % size);
        line.tell(&Assignment {
            files,
            library,
            role,
            rank,
            size,
            device,
        })?;
        lines.push(line);
    }

    let tokens = serve(&lines, size, request).context("a worker failed")?;
    for process in &mut processes {
        let status = process.0.wait()?;
        ensure!(status.success(), "a worker ended with {status}");
    }
    Ok(tokens)
}

/// `lines` holds one group of `size`, or the prefill group and then the decode group.
fn serve(lines: &[Line], size: usize, request: &Request) -> Result<Vec<u32>> {
    for group in lines.chunks(size) {
        let root: Root = group[0].hear()?;
        group.iter().try_for_each(|line| line.tell(&root))?;
    }
    for (prefill, decode) in lines.iter().zip(&lines[size..]) {
        decode.tell(&prefill.hear::<CacheAddress>()?)?;
    }
    lines.iter().try_for_each(|line| line.tell(request))?;
    lines
        .iter()
        .try_fold(Vec::new(), |_, line| Ok(line.hear::<Reply>()?.0))
}
