//! Moves data in HIXL's protocol. The other end may be this program, HIXL itself, or Mooncake's
//! engine.
//!
//! `hixl serve IP:PORT` offers 1 MiB on device 1, in which byte i is i mod 251. It prints `ready`,
//! and runs until its input closes.
//!
//! `hixl pull IP:PORT` reads the peer's first region on device 0, and prints the sum of its bytes.
//!
//! The protocol has no authentication: whoever reaches IP:PORT can read and write the 1 MiB.

use std::{io, net::SocketAddr, time::Duration};

use clap::Parser;
use hccl::{
    Device, Error, Result, Secret,
    link::{Extent, Link, Region},
};

const LEN: usize = 1 << 20;

/// Moves data in HIXL's protocol, which has no authentication.
#[derive(Parser)]
#[command(name = "hixl")]
enum Command {
    /// Offer 1 MiB on device 1, until the input closes.
    Serve {
        #[arg(value_name = "IP:PORT")]
        address: SocketAddr,
    },
    /// Read the peer's first region on device 0, and print the sum of its bytes.
    Pull {
        #[arg(value_name = "IP:PORT")]
        address: SocketAddr,
    },
}

fn main() {
    // The server logs why it turns a client away.
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(io::stderr)
        .init();
    let outcome = match Command::parse() {
        Command::Serve { address } => serve(address),
        Command::Pull { address } => pull(address),
    };
    if let Err(error) = outcome {
        eprintln!("Error: {error}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn serve(address: SocketAddr) -> Result<()> {
    let device = Device::new(1)?;
    let stream = device.new_stream()?;
    let memory = device.alloc_aligned::<u8>(LEN)?;
    let bytes = Vec::from_iter((0..LEN).map(|i| (i % 251) as u8));
    stream.upload_into(&bytes, &mut memory.view_mut())?;
    stream.synchronize()?;

    let server = Link::builder(device)
        .with_region(&Region::register("bytes", &memory)?)
        // How long its clients get to leave, at the end.
        .with_peer_timeout(Duration::from_secs(2))
        .serve_hixl(address, &Secret::waived())?;
    println!("ready");
    io::copy(&mut io::stdin(), &mut io::sink()).map_err(Error::other)?;
    // `close` would fail if a client stayed, which matters only if the memory is used again.
    drop(server);
    Ok(())
}

fn pull(address: SocketAddr) -> Result<()> {
    let device = Device::new(0)?;
    let stream = device.new_stream()?;
    // Memory is registered before connecting, when the size of the peer's region is still unknown.
    let memory = device.alloc_aligned::<u8>(LEN)?;
    let link = Link::builder(device)
        .with_region(&Region::register("bytes", &memory)?)
        .with_timeout(Duration::from_secs(20))
        .connect_hixl(address, &Secret::waived())?;
    let remote = link.remote_regions().next();
    let remote = remote.ok_or_else(|| Error::other("the peer has registered no memory"))?;

    let mut sum = 0;
    for offset in (0..remote.byte_len()).step_by(LEN) {
        let len = LEN.min(remote.byte_len() - offset);
        let piece = [Extent::new(0, offset, len)];
        link.get(&mut memory.view_mut(), &remote, piece)?.wait()?;
        let bytes = stream.download(&memory)?;
        sum += bytes[..len]
            .iter()
            .map(|&byte| u64::from(byte))
            .sum::<u64>();
    }
    // The data has arrived, so a server that is slow to let go costs only a warning.
    drop(link);
    println!("{sum}");
    Ok(())
}
