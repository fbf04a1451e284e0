//! A one-sided link between ranks 0 and 1 of a communicator. Both ranks must call these functions.

use std::net::Ipv4Addr;

use hccl::{
    Comm, Error, ErrorKind, Result, Runtime, Secret,
    link::{Link, LinkBuilder},
};

/// Links the two over loopback, so they must share a host.
pub fn link(comm: &Comm, builder: &LinkBuilder) -> Result<Link> {
    let host = rustix::system::uname().nodename().to_bytes().to_vec();
    if exchange(comm, &host, 64)?.trim_ascii() != host {
        let message = "ranks 0 and 1 are on different hosts";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let secret = Secret::new(shared_random_hex(comm)?)?;
    if comm.rank() == 1 {
        let port = exchange(comm, &[], 2)?;
        let port = u16::from_le_bytes([port[0], port[1]]);
        return builder.connect((Ipv4Addr::LOCALHOST, port), &secret);
    }
    let listener = builder.listen((Ipv4Addr::LOCALHOST, 0), &secret)?;
    exchange(comm, &listener.local_addr().port().to_le_bytes(), 2)?;
    listener.accept(Runtime::get()?.timeout())
}

/// The same 128 random bits on both, in hexadecimal.
pub fn shared_random_hex(comm: &Comm) -> Result<String> {
    let mut ours = [0; 16];
    getrandom::fill(&mut ours).map_err(|error| Error::other(error.to_string()))?;
    let theirs = exchange(comm, &ours, ours.len())?;
    let mixed = ours
        .iter()
        .zip(theirs)
        .map(|(a, b)| format!("{:02x}", a ^ b));
    Ok(mixed.collect())
}

/// Gives the other rank's bytes. Each side's are padded with spaces to `len`.
fn exchange(comm: &Comm, ours: &[u8], len: usize) -> Result<Vec<u8>> {
    let stream = comm.device().new_stream()?;
    let peer = 1 - comm.rank();
    let mut padded = ours.to_vec();
    padded.resize(len, b' ');
    let ours = stream.upload(&padded)?;
    let mut theirs = stream.zeros::<u8>(len)?;
    for sender in 0..2 {
        if sender == peer {
            comm.recv(&stream, &mut theirs, peer)?
        } else {
            comm.send(&stream, &ours, peer)?
        }
    }
    stream.download(&theirs)
}
