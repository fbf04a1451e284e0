//! A second process, for the cases that link two devices.
//!
//! CANN 8.5 links only one device of a process. So these cases use device 0 in the worker, and
//! device 1 in a peer process that the worker starts. Servers use links in the same way.

use std::{
    env, io,
    io::{Read, Write},
    net::SocketAddr,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use hccl::{Error, Result, Runtime, Secret};

use super::{messaging, one_sided, worker::exit_with_parent};
use crate::{errors, exit};

/// Marks the peer's error, since the vendor's libraries also print to standard output.
const ERROR_PREFIX: &str = "hccl-rs-selftest-peer ";
/// How long the peer may take to print its own error, after the worker's half has failed.
const ERROR_TIMEOUT: Duration = Duration::from_secs(1);

/// The half of a case that the peer process runs.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PeerRole {
    OneSided,
    Messaging,
}

/// The text of a new secret, for [`with_peer`].
pub fn random_secret() -> Result<String> {
    let random = || getrandom::u64().map_err(|error| Error::other(error.to_string()));
    Ok(format!("{:016x}{:016x}", random()?, random()?))
}

/// Runs `body` while a peer process in `role` connects to `address`. Both must succeed.
pub fn with_peer(
    role: PeerRole,
    address: SocketAddr,
    secret: &str,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let timeout = Runtime::get()?.timeout();
    let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
    let role = clap::ValueEnum::to_possible_value(&role).expect("no role is skipped");
    let mut child = Command::new(program)
        .args(["doctor", "--peer-role", role.get_name()])
        .args(["--peer-address", &address.to_string()])
        .env("HCCL_RS_SECRET", secret)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| errors::starting("the peer process", error))?;
    let mut stdout = child.stdout.take().expect("it is piped");
    let (sender, printed) = mpsc::channel();
    let read_output = move || {
        let mut bytes = Vec::new();
        let _ = stdout.read_to_end(&mut bytes);
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    };
    thread::Builder::new()
        .spawn(read_output)
        .map_err(|error| errors::starting("a thread", error))?;

    let ours = body();
    let printed = printed.recv_timeout(if ours.is_ok() { timeout } else { ERROR_TIMEOUT });
    if printed.is_err() {
        let _ = child.kill();
    }
    let status = child.wait();
    let status = status.map_err(|error| errors::io("waiting for the peer process", error))?;
    let printed = printed.unwrap_or_default();
    let theirs = printed
        .lines()
        .find_map(|line| line.strip_prefix(ERROR_PREFIX))
        .map(|error| format!("on device 1: {error}"));
    match (ours, theirs) {
        (Err(ours), Some(theirs)) => Err(errors::with_hint(&ours, &theirs)),
        (Ok(()), Some(theirs)) => Err(Error::other(theirs)),
        (Ok(()), None) if !status.success() => {
            Err(Error::other(format!("the peer process ended ({status})")))
        }
        (ours, None) => ours,
    }
}

/// Runs the peer's half of a case. If that fails, it prints the error and ends the process.
pub fn run_peer(role: PeerRole, address: SocketAddr) -> Result<()> {
    exit_with_parent()?;
    let secret = Secret::from_env()?;
    let outcome = match role {
        PeerRole::OneSided => one_sided::peer(address, &secret),
        PeerRole::Messaging => messaging::device_peer(address, &secret),
    };
    if let Err(error) = outcome {
        let error = error.to_string().replace('\n', " ");
        let _ = writeln!(io::stdout(), "\n{ERROR_PREFIX}{error}");
        exit::immediately(1);
    }
    Ok(())
}
