//! A one-sided link between ranks 0 and 1 of a communicator, which both call what is here.

use std::net::Ipv4Addr;

use hccl::{
    Comm, Error, ErrorKind, Result, Runtime, Secret,
    link::{Link, LinkBuilder},
};

/// Links the two over loopback, so they must share a host.
pub fn link(comm: &Comm, builder: &LinkBuilder) -> Result<Link> {
    let host = rustix::system::uname().nodename().to_bytes().to_vec();
    if swap(comm, &host, 64)?.trim_ascii() != host {
        let message = "ranks 0 and 1 are on different hosts";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let secret = Secret::new(random_word(comm)?)?;
    if comm.rank() == 1 {
        let port = swap(comm, &[], 2)?;
        let port = u16::from_le_bytes([port[0], port[1]]);
        return builder.connect((Ipv4Addr::LOCALHOST, port), &secret);
    }
    let listener = builder.listen((Ipv4Addr::LOCALHOST, 0), &secret)?;
    swap(comm, &listener.local_addr().port().to_le_bytes(), 2)?;
    listener.accept(Runtime::get()?.timeout())
}

/// The same 128 random bits on both, in hexadecimal.
pub fn random_word(comm: &Comm) -> Result<String> {
    let mut ours = [0; 16];
    getrandom::fill(&mut ours).map_err(|error| Error::other(error.to_string()))?;
    let theirs = swap(comm, &ours, ours.len())?;
    let mixed = ours
        .iter()
        .zip(theirs)
        .map(|(a, b)| format!("{:02x}", a ^ b));
    Ok(mixed.collect())
}

/// Gives the other rank's bytes. Each side's are padded with spaces to `len`.
fn swap(comm: &Comm, ours: &[u8], len: usize) -> Result<Vec<u8>> {
    let (stream, peer) = (comm.device().new_stream()?, 1 - comm.rank());
    let mut padded = ours.to_vec();
    padded.resize(len, b' ');
    let (ours, mut theirs) = (stream.upload(&padded)?, stream.zeros::<u8>(len)?);
    for sender in 0..2 {
        match sender == peer {
            true => comm.recv(&stream, &mut theirs, peer)?,
            false => comm.send(&stream, &ours, peer)?,
        }
    }
    stream.download(&theirs)
}
