//! Forming endpoints by address and from a rank table.

use std::{env, io::Write, net::TcpStream, thread};

use hccl::{
    Device, ErrorKind, Result, Secret,
    messaging::{Config, Endpoint, Listener},
};

use crate::fixture::*;

#[test]
fn a_listener_serves_one_client_after_another_and_refuses_a_wrong_secret() -> Result<()> {
    let mut listener = listen();
    let config = Config::new();
    let address = listener.local_addr();
    let hasty = config.clone().with_timeout(SHORT);
    assert_eq!(
        listener.accept(&hasty, SHORT).unwrap_err().kind(),
        ErrorKind::Timeout
    );
    let mut stray = TcpStream::connect(address).unwrap();
    stray.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let guessed = Endpoint::connect(address, &Secret::new("guess").unwrap(), &config);
            assert_error(guessed.unwrap_err(), ErrorKind::Refused, "secret");
            for client in 0..3u8 {
                let endpoint = Endpoint::connect(address, &secret(), &config).unwrap();
                endpoint.send(vec![client], 0, 0, LONG).unwrap();
            }
        });
        for client in 0..3u8 {
            assert_eq!(
                listener.accept(&config, LONG)?.recv::<u8>(1, 0, LONG)?,
                [client]
            );
        }
        Ok(())
    })
}

#[test]
fn a_client_that_gave_up_does_not_spoil_the_next_accept() -> Result<()> {
    let mut listener = listen();
    let config = Config::new();
    let address = listener.local_addr();
    let hasty = config.clone().with_timeout(SHORT);
    thread::scope(|scope| {
        // These call together, so some are greeted and then kept waiting until they give up.
        let callers =
            [(); 4].map(|()| scope.spawn(|| Endpoint::connect(address, &secret(), &hasty)));
        drop(listener.accept(&hasty, SHORT));
        callers
            .into_iter()
            .for_each(|caller| drop(caller.join().unwrap()));
        scope.spawn(|| {
            let endpoint = Endpoint::connect(address, &secret(), &config).unwrap();
            endpoint.send(vec![1u8], 0, 0, LONG).unwrap();
        });
        assert_eq!(listener.accept(&config, LONG)?.recv::<u8>(1, 0, LONG)?, [1]);
        Ok(())
    })
}

#[test]
fn bad_settings_are_named() {
    let listener = listen();
    let config = Config::new().with_timeout(SHORT);
    let addresses = [listener.local_addr(); 3];
    let taken = Listener::bind(addresses[0], &secret()).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::Unavailable);
    let error = listen().join(&addresses, 3, &config).unwrap_err();
    assert_error(error, ErrorKind::InvalidInput, "no rank 3 among 3");
    let error = listen()
        .accept(&config.clone().with_max_message(1 << 31), LONG)
        .unwrap_err();
    assert_error(error, ErrorKind::InvalidInput, "max_message");
    let error = listen()
        .accept(&config.clone().with_max_pending(0), LONG)
        .unwrap_err();
    assert_error(error, ErrorKind::InvalidInput, "max_pending");
    let error = listener.join(&addresses, 0, &config).unwrap_err();
    assert_error(error, ErrorKind::Timeout, "ranks [1, 2]");
}

#[test]
fn ranks_that_disagree_on_the_size_are_both_told() {
    let mut first = listen();
    let config = Config::new();
    let addresses = [first.local_addr(); 3];
    thread::scope(|scope| {
        let other = scope.spawn(|| listen().join(&addresses, 1, &config));
        assert_error(
            first.accept(&config, LONG).unwrap_err(),
            ErrorKind::InvalidInput,
            "rank 1 of 3",
        );
        assert_error(
            other.join().unwrap().unwrap_err(),
            ErrorKind::InvalidInput,
            "rank 0 of 2",
        );
    });
}

#[test]
fn libhccd_names_absent_ranks_and_refuses_a_second_table() {
    let transport = Transport::hccd();
    let hasty = Config::new().with_timeout(SHORT);
    let error = Endpoint::over_hccd(&table(3), 1, &hasty).unwrap_err();
    assert_error(error, ErrorKind::Timeout, "ranks [0, 2]");
    let _pair = transport.pair();
    let error = Endpoint::over_hccd(&table(3), 2, &hasty).unwrap_err();
    assert_error(error, ErrorKind::Unavailable, "one rank table per process");
}

/// Runs the calling test again on the mock of `release`, and says whether this is that run.
fn on_release(release: &str) -> bool {
    if env::var("HCCL_MOCK_RELEASE").is_ok_and(|ours| ours == release) {
        return true;
    }
    let mut command = test_support::this_program();
    command.args(["--exact", thread::current().name().unwrap()]);
    command.envs([("HCCL_RS_BACKEND", "mock"), ("HCCL_MOCK_RELEASE", release)]);
    let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

#[test]
fn a_release_without_libhccd_points_to_tcp() {
    if on_release("9.0.0") {
        let error = Endpoint::over_hccd(&table(2), 0, &Config::new()).unwrap_err();
        assert_error(error, ErrorKind::Unsupported, "TCP");
    }
}

#[test]
fn a_release_without_one_sided_calls_refuses_device_memory() -> Result<()> {
    if on_release("8.1.RC1") {
        let [a, _b] = Transport::Tcp.pair();
        let refused = a.isend(Device::new(0)?.alloc::<u8>(4)?.into_shared(), 1, 0);
        assert_error(
            refused.unwrap_err(),
            ErrorKind::Unsupported,
            "one-sided calls",
        );
    }
    Ok(())
}
