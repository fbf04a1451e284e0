//! Groups of endpoints in one process, over either transport.

use std::{
    net::Ipv4Addr,
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Error, ErrorKind, PhysicalId, Secret,
    messaging::{Config, Endpoint, Listener},
    ranktable::{Entry, Format, RankTable},
};

pub const LONG: Duration = Duration::from_secs(60);
pub const SHORT: Duration = Duration::from_millis(20);

/// A way to connect ranks. libhccd holds one table per process, so its tests take turns.
pub enum Transport {
    Tcp,
    Hccd { _turn: MutexGuard<'static, ()> },
}

/// Makes two tests of each function that takes a [`Transport`].
macro_rules! on_both_transports {
    ($($test:ident),* $(,)?) => {
        mod tcp {$(
            #[test]
            fn $test() -> hccl::Result<()> {
                super::$test(&$crate::fixture::Transport::Tcp)
            }
        )*}
        mod hccd {$(
            #[test]
            fn $test() -> hccl::Result<()> {
                super::$test(&$crate::fixture::Transport::hccd())
            }
        )*}
    };
}
pub(crate) use on_both_transports;

impl Transport {
    pub fn hccd() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Self::Hccd { _turn }
    }

    pub fn pair(&self) -> [Endpoint; 2] {
        self.group(&Config::new())
    }

    pub fn group<const N: usize>(&self, config: &Config) -> [Endpoint; N] {
        self.group_of([(); N].map(|()| config.clone()))
    }

    /// Each rank has config of its own.
    pub fn group_of<const N: usize>(&self, config: [Config; N]) -> [Endpoint; N] {
        let listeners = [(); N].map(|()| listen());
        let addresses = listeners.each_ref().map(Listener::local_addr);
        let is_tcp = matches!(self, Self::Tcp);
        let table = table(N);
        let connect = |rank: usize, listener: Listener| {
            if is_tcp {
                listener.join(&addresses, rank, &config[rank])
            } else {
                Endpoint::over_hccd(&table, rank, &config[rank])
            }
        };
        let endpoints = thread::scope(|scope| {
            let start = |(rank, listener)| scope.spawn(move || connect(rank, listener));
            let threads = Vec::from_iter(listeners.into_iter().enumerate().map(start));
            Vec::from_iter(threads.into_iter().map(|it| it.join().unwrap().unwrap()))
        });
        endpoints.try_into().unwrap()
    }
}

pub fn secret() -> Secret {
    Secret::new("open sesame").unwrap()
}

pub fn listen() -> Listener {
    Listener::bind((Ipv4Addr::LOCALHOST, 0), &secret()).unwrap()
}

/// Its loopback address is this process's own, so that test runs do not meet.
pub fn table(size: usize) -> RankTable {
    let address = Ipv4Addr::from(127 << 24 | std::process::id());
    let entry =
        |rank| Entry::new(rank, PhysicalId(rank as u32)).with_server_id(address.to_string());
    RankTable::build(Format::V1_0, (0..size).map(entry)).unwrap()
}

/// Bytes that differ with `seed` and with their place.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|index| (seed * 7 + index * (1 + seed % 5)) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_error(error: impl Into<Error>, kind: ErrorKind, words: &str) {
    test_support::assert_fails(Err::<(), _>(error.into()), kind, words);
}

/// Repeats `attempt` until it gives something, for up to [`LONG`].
#[track_caller]
pub fn eventually<R>(mut attempt: impl FnMut() -> Option<R>) -> R {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed() < LONG, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Polls a future up to `polls` times and drops it, as a `select!` does with a branch that loses.
pub fn cancel_after<F: Future>(polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    for poll in 0..polls {
        if poll > 0 {
            thread::sleep(Duration::from_micros(200));
        }
        if let Poll::Ready(output) = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            return Some(output);
        }
    }
    None
}

/// Waits until a message of bytes is known to `endpoint`, without asking for it.
pub fn wait_for_announcement(endpoint: &Endpoint, peer: usize, tag: u32) {
    let mistyped = endpoint.recv::<f64>(peer, tag, LONG).unwrap_err();
    assert_error(mistyped, ErrorKind::InvalidInput, "x u8");
}
