//! A peer of vllm-ascend's `MooncakeConnector`, as of its release 0.23.
//!
//! `pull` is a decode worker, and `serve` a prefill worker. Each handles one request, and prints a
//! checksum of its blocks. The HTTP proxy between them passes on `kv_transfer_params`, so
//! `serve | pull` works too. Nothing in these protocols is authenticated.

mod cache;
mod protocol;
mod pull;
mod serve;

use std::{io, net::SocketAddr};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use hccl::Device;

/// A peer of vllm-ascend's MooncakeConnector. Nothing in its protocols is authenticated.
#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    role: Role,
    #[command(flatten)]
    model: cache::Model,
    /// The device that holds this end's cache.
    #[arg(long, global = true, default_value_t = 0)]
    device: usize,
}

#[derive(Subcommand)]
enum Role {
    /// Read a line of kv_transfer_params, and pull that request from all of its prefill workers.
    Pull,
    /// Print the kv_transfer_params of a made-up request, and serve it until decode has it.
    Serve {
        /// The side channel. Port 0 takes a free port.
        #[arg(value_name = "IP:PORT")]
        address: SocketAddr,
    },
}

#[tokio::main(worker_threads = 1)]
async fn main() {
    if let Err(error) = run(Options::parse()).await {
        eprintln!("Error: {error:#}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

async fn run(
    Options {
        role,
        model,
        device,
    }: Options,
) -> Result<()> {
    let device = Device::new(device)?;
    match role {
        Role::Pull => {
            let line = io::stdin().lines().next().context("the input is empty")??;
            let params = serde_json::from_str(&line).context("reading kv_transfer_params")?;
            println!("{}", pull::pull(device, &model, &params).await?);
        }
        Role::Serve { address } => eprintln!("{}", serve::serve(device, &model, address).await?),
    }
    Ok(())
}
