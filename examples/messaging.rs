//! A client process sends prompts of unknown length to a server, which streams tokens back.
//!
//! The prompts use the request style, and the tokens a named channel with credits. A last message
//! goes from device to device. With no arguments this is the server, and starts its own client:
//! `cargo run --example messaging`.

use std::{env, process::Command, time::Duration};

use hccl::{
    Device, Error, ErrorKind, Result, Secret, SharedBuffer,
    link::{Link, Region},
    messaging::{Channel, Config, Endpoint, EventKind, Listener, RequestSet},
};

const WAIT: Duration = Duration::from_secs(60);
const SERVER: usize = 0;
const CLIENT: usize = 1;
const PROMPT_TAG: u32 = 1;
const STATE_TAG: u32 = 2;
const STATE: [f32; 4] = [0.5, -1.0, 2.0, 8.0];
const PROMPT_LENGTHS: [u32; 5] = [3, 0, 100_000, 17, 4096];
const TOKENS_PER_PROMPT: u32 = 20;

fn main() {
    if let Err(error) = run() {
        eprintln!("Error: {error}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn run() -> Result<()> {
    if let Some(address) = env::args().nth(1) {
        let (pool, config) = pool(CLIENT)?;
        return client(
            Endpoint::connect(address, &Secret::from_env()?, &config)?,
            pool,
        );
    }
    let (pool, config) = pool(SERVER)?;
    let secret = format!(
        "{:x}",
        getrandom::u64().map_err(|error| Error::other(error.to_string()))?
    );
    let mut listener = Listener::bind("127.0.0.1:0", &Secret::new(&secret)?)?;
    let mut child = Command::new(env::current_exe().map_err(Error::other)?)
        .arg(listener.local_addr().to_string())
        .env("HCCL_RS_SECRET", secret)
        .spawn()
        .map_err(Error::other)?;
    let served = listener
        .accept(&config, WAIT)
        .and_then(|endpoint| server(endpoint, pool));
    match child.wait().map_err(Error::other)? {
        status if status.success() => served,
        status => served.and(Err(Error::other(format!("the client ended with {status}")))),
    }
}

/// Device memory that messages can use. Without any, `Config::new()` is all that it takes.
fn pool(device: usize) -> Result<(SharedBuffer<f32>, Config)> {
    let device = Device::new(device)?;
    let pool = device.alloc_aligned(1024)?;
    let link = Link::builder(device).with_region(&Region::register("pool", &pool)?);
    Ok((pool, Config::new().with_device_pools(link)))
}

/// Stands in for a model: token `n` is the prompt's sum plus `n`.
fn server(endpoint: Endpoint, pool: SharedBuffer<f32>) -> Result<()> {
    let mut tokens: Channel<Vec<u64>> = endpoint.channel(CLIENT, "tokens", 4)?;
    for _ in PROMPT_LENGTHS {
        let message = endpoint.probe(CLIENT, PROMPT_TAG, WAIT)?;
        println!("server: a prompt of {} tokens", message.len());
        let buffer = vec![0u32; message.len()];
        let prompt = message.recv(buffer)?.wait(WAIT)?;
        let sum: u64 = prompt.into_iter().map(u64::from).sum();
        for n in 0..TOKENS_PER_PROMPT {
            send_with_credit(&endpoint, &mut tokens, vec![sum + u64::from(n)])?;
        }
    }

    let stream = pool.device().new_stream()?;
    let state = pool.share(..STATE.len())?;
    stream.copy(&stream.upload(&STATE)?, &mut state.view_mut())?;
    stream.synchronize()?;
    endpoint.send(state, CLIENT, STATE_TAG, WAIT)?;
    endpoint.close()
}

/// Blocks while the client is slow, so that no more than four tokens are in flight.
fn send_with_credit(
    endpoint: &Endpoint,
    channel: &mut Channel<Vec<u64>>,
    mut token: Vec<u64>,
) -> Result<()> {
    while let Err(refused) = channel.send(token, ()) {
        if refused.error.kind() != ErrorKind::NotReady {
            return Err(refused.error);
        }
        (token, ()) = refused.value;
        let event = endpoint.next_event(WAIT)?;
        while let Some(completion) = channel.finished_send() {
            completion.result?;
        }
        channel.rearm(event.kind);
    }
    Ok(())
}

fn client(endpoint: Endpoint, pool: SharedBuffer<f32>) -> Result<()> {
    let mut prompts = RequestSet::new(&endpoint);
    for len in PROMPT_LENGTHS {
        prompts.push(
            endpoint.isend(Vec::from_iter(1..=len), SERVER, PROMPT_TAG)?,
            (),
        )?;
    }

    let sums = PROMPT_LENGTHS.map(u64::from).map(|len| len * (len + 1) / 2);
    let expected = Vec::from_iter(
        sums.iter()
            .flat_map(|&sum| (sum..).take(TOKENS_PER_PROMPT as usize)),
    );
    let mut channel: Channel<Vec<u64>> = endpoint.channel(SERVER, "tokens", 1)?;
    let mut tokens = Vec::new();
    while tokens.len() < expected.len() {
        let kind = endpoint.next_event(WAIT)?.kind;
        match kind {
            EventKind::MessageWaiting => channel.recv(vec![0], ())?,
            EventKind::RecvDone => {
                while let Some(completion) = channel.finished_recv() {
                    tokens.extend(completion.result?);
                }
            }
            _ => {}
        }
        channel.rearm(kind);
    }
    assert_eq!(tokens, expected);

    while !prompts.is_empty() {
        for completion in prompts.wait_some(WAIT)? {
            completion.result?;
        }
    }

    let message = endpoint.probe(SERVER, STATE_TAG, WAIT)?;
    let state = pool.share(..message.len())?;
    let state = message.recv(state)?.wait(WAIT)?;
    assert_eq!(pool.device().new_stream()?.download(&state)?, STATE);
    println!(
        "client: all {} tokens and the state are right",
        tokens.len()
    );
    Ok(())
}
