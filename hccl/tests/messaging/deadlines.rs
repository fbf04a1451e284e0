//! Each call keeps its own deadline, whatever a frozen peer does.
//!
//! Every other timeout is far longer than the test allows, so a call that waits for one fails it.

use std::{
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Device, ErrorKind, Result,
    link::{Link, Region},
    messaging::{Config, Endpoint, Listener},
    testing,
};
use rustix::process::Signal;

use crate::{fixture::*, victim::Victim};

on_both_transports!(
    receives_give_up_on_a_frozen_sender_and_lose_nothing,
    closing_does_not_wait_for_a_message_that_no_call_wants,
);

const LEN: usize = 3 << 20;
const FOREVER: Duration = Duration::from_secs(300);

fn long_timeouts() -> Config {
    Config::new()
        .with_timeout(FOREVER)
        .with_peer_timeout(FOREVER)
}

#[track_caller]
fn promptly<R>(call: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let outcome = call();
    assert!(start.elapsed() < LONG / 2, "it took {:?}", start.elapsed());
    outcome
}

/// The victim has announced two messages, and sent the bytes of neither.
fn meet_frozen_sender(transport: &Transport) -> Result<(Endpoint, Victim)> {
    let (endpoint, victim) = Victim::meet(transport, &long_timeouts(), |endpoint| {
        let _first = endpoint.isend(pattern(1, LEN), 0, 0)?;
        Ok(endpoint.send(pattern(2, LEN), 0, 0, LONG).map(drop)?)
    })?;
    wait_for_announcement(&endpoint, 1, 0);
    victim.freeze();
    Ok((endpoint, victim))
}

fn receives_give_up_on_a_frozen_sender_and_lose_nothing(transport: &Transport) -> Result<()> {
    let (endpoint, victim) = meet_frozen_sender(transport)?;
    assert_eq!(promptly(|| endpoint.try_recv::<u8>(1, 0))?, None);
    let blocking = promptly(|| endpoint.recv::<u8>(1, 0, SHORT));
    let awaited = promptly(|| pollster::block_on(endpoint.recv_async::<u8>(1, 0, SHORT)));
    for late in [blocking, awaited] {
        assert_error(late.unwrap_err(), ErrorKind::Timeout, "still on their way");
    }
    victim.signal(Signal::CONT);
    assert!(eventually(|| endpoint.try_recv::<u8>(1, 0).transpose())? == pattern(1, LEN));
    assert!(endpoint.recv::<u8>(1, 0, LONG)? == pattern(2, LEN));
    endpoint.close()
}

fn closing_does_not_wait_for_a_message_that_no_call_wants(transport: &Transport) -> Result<()> {
    let (endpoint, _victim) = meet_frozen_sender(transport)?;
    assert_eq!(endpoint.try_recv::<u8>(1, 0)?, None);
    let error = promptly(|| endpoint.close()).unwrap_err();
    assert_error(error, ErrorKind::Disconnected, "no call took");
    Ok(())
}

fn with_pool(device: usize) -> Result<Config> {
    let device = Device::new(device)?;
    let pool = Region::register("pool", &device.alloc_aligned::<u8>(4)?)?;
    let pools = Link::builder(device)
        .with_timeout(FOREVER)
        .with_region(&pool);
    Ok(long_timeouts().with_device_pools(pools))
}

/// One `accept` with a short timeout. `None` if that passed.
fn accept_briefly(listener: &mut Listener, config: &Config) -> Option<Result<Endpoint>> {
    match promptly(|| listener.accept(config, SHORT)) {
        Err(error) if error.kind() == ErrorKind::Timeout => None,
        accepted => Some(accepted),
    }
}

/// Accepts briefly until a client has been answered, and is not yet ready.
fn answer_a_slow_client(listener: &mut Listener, config: &Config) {
    eventually(|| {
        let error = promptly(|| listener.accept(config, Duration::ZERO)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        error.to_string().contains("are halfway").then_some(())
    });
}

#[test]
fn a_client_that_freezes_while_linking_holds_up_neither_accept_nor_others() -> Result<()> {
    if let Some(address) = Victim::place() {
        let _faults = testing::inject_faults("delay call=HcclCommPrepare ms=60000")?;
        return Endpoint::connect(address, &secret(), &with_pool(1)?).map(drop);
    }
    let config = with_pool(0)?;
    let mut listener = listen();
    let address = listener.local_addr();
    let victim = Victim::start(&address.to_string());
    answer_a_slow_client(&mut listener, &config);
    victim.freeze();
    assert!(accept_briefly(&mut listener, &config).is_none());

    let client = thread::spawn(move || -> Result<()> {
        let endpoint = Endpoint::connect(address, &secret(), &with_pool(2)?.with_timeout(LONG))?;
        Ok(endpoint.send(vec![2u8], 0, 0, LONG).map(drop)?)
    });
    let endpoint = eventually(|| accept_briefly(&mut listener, &config))?;
    assert_eq!(endpoint.recv::<u8>(1, 0, LONG)?, [2]);
    promptly(|| drop(listener));
    client.join().unwrap()
}

#[test]
fn a_slow_client_is_accepted_under_the_config_of_the_call_that_returns_it() -> Result<()> {
    let config = with_pool(3)?;
    let mut listener = listen();
    let address = listener.local_addr();
    let client = thread::spawn(move || -> Result<()> {
        let _faults = testing::inject_faults("delay call=HcclCommPrepare ms=300")?;
        let endpoint = Endpoint::connect(address, &secret(), &with_pool(4)?.with_timeout(LONG))?;
        let refused = endpoint.isend(vec![0u8; 11], 0, 0).unwrap_err();
        assert_error(refused, ErrorKind::InvalidInput, "limit of 10");
        Ok(endpoint.send(vec![4u8], 0, 0, LONG).map(drop)?)
    });
    answer_a_slow_client(&mut listener, &config);
    let config = config.with_max_message(10);
    let endpoint = eventually(|| accept_briefly(&mut listener, &config))?;
    assert_eq!(endpoint.recv::<u8>(1, 0, LONG)?, [4]);
    client.join().unwrap()
}

#[test]
fn connect_gives_up_on_a_server_that_stalls_while_linking() -> Result<()> {
    let config = with_pool(5)?;
    let mut listener = listen();
    let address = listener.local_addr();
    let hasty = with_pool(6)?.with_timeout(Duration::from_secs(1));
    let client = thread::spawn(move || promptly(|| Endpoint::connect(address, &secret(), &hasty)));
    let _faults = testing::inject_faults("delay call=HcclCommPrepare ms=5000")?;
    while !client.is_finished() {
        assert!(accept_briefly(&mut listener, &config).is_none());
    }
    let error = client.join().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    Ok(())
}
