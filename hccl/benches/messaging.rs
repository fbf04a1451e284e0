//! Messaging over loopback TCP, beside a bare socket: `cargo bench -p hccl --bench messaging`.
//!
//! The two alternate, so that both run under the same load. Each figure is the median of its
//! rounds.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Secret,
    messaging::{Config, Endpoint, Listener, RequestSet},
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const WAIT: Duration = Duration::from_secs(60);
const ROUNDS: usize = 21;
const SMALL: usize = 64;
const TRIPS: u32 = 2000;
const LARGE: usize = 4 << 20;
const MESSAGES: u32 = 50;

/// One end of both kinds of connection. Both ends run the same steps.
struct End {
    socket: TcpStream,
    endpoint: Endpoint,
    is_first: bool,
    small: Vec<u8>,
    large: Vec<u8>,
}

impl End {
    fn bare_trip(&mut self) -> Result {
        for is_ours in [self.is_first, !self.is_first] {
            if is_ours {
                self.socket.write_all(&self.small)?
            } else {
                self.socket.read_exact(&mut self.small)?
            }
        }
        Ok(())
    }

    fn trip(&mut self) -> Result {
        if self.is_first {
            let mut send = self.endpoint.isend(std::mem::take(&mut self.small), 1, 0)?;
            self.small = self.endpoint.recv(1, 0, WAIT)?;
            assert_eq!(send.wait(WAIT)?, self.small);
        } else {
            let echo = self.endpoint.recv::<u8>(0, 0, WAIT)?;
            drop(self.endpoint.isend(echo, 0, 0)?);
        }
        Ok(())
    }

    fn bare_large(&mut self) -> Result {
        if self.is_first {
            Ok(self.socket.write_all(&self.large)?)
        } else {
            Ok(self.socket.read_exact(&mut self.large)?)
        }
    }

    fn large(&mut self) -> Result {
        let buffer = std::mem::take(&mut self.large);
        self.large = if self.is_first {
            self.endpoint.send(buffer, 1, 1, WAIT)?
        } else {
            self.endpoint.probe(0, 1, WAIT)?.recv(buffer)?.wait(WAIT)?
        };
        Ok(())
    }

    /// All `count` sends start before the first is received.
    fn outstanding(&mut self, count: u32) -> Result {
        let mut set = RequestSet::new(&self.endpoint);
        if self.is_first {
            for index in 0..count {
                set.push(self.endpoint.isend(vec![index], 1, 2)?, index)?;
            }
        }
        self.bare_trip()?;
        if !self.is_first {
            for index in 0..count {
                set.push(self.endpoint.probe(0, 2, WAIT)?.recv(vec![0])?, index)?;
            }
        }
        while !set.is_empty() {
            for done in set.wait_some(WAIT)? {
                assert_eq!(done.result?, [done.user]);
            }
        }
        Ok(())
    }

    /// Seconds for one step of each kind.
    fn time<const N: usize>(
        &mut self,
        repeats: u32,
        steps: [fn(&mut Self) -> Result; N],
    ) -> Result<[f64; N]> {
        let mut samples = [(); N].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            for (step, samples) in steps.iter().zip(&mut samples) {
                if !self.is_first {
                    self.large.fill(0);
                }
                self.bare_trip()?;
                let start = Instant::now();
                (0..repeats).try_for_each(|_| step(self))?;
                self.bare_trip()?;
                samples.push(start.elapsed() / repeats);
                assert!(repeats != MESSAGES || self.large == large_pattern());
            }
        }
        Ok(samples.map(|mut samples| samples.select_nth_unstable(ROUNDS / 2).1.as_secs_f64()))
    }
}

fn large_pattern() -> Vec<u8> {
    (0..LARGE).map(|index| (index % 251) as u8).collect()
}

fn run(socket: TcpStream, endpoint: Endpoint) -> Result<String> {
    socket.set_nodelay(true)?;
    let mut end = End {
        socket,
        is_first: endpoint.rank() == 0,
        endpoint,
        small: vec![7; SMALL],
        large: large_pattern(),
    };
    let [bare_trip, trip] = end
        .time(TRIPS, [End::bare_trip, End::trip])?
        .map(|it| it * 1e6);
    let rate = |seconds| LARGE as f64 / seconds / 1e9;
    let [bare_rate, rate] = end.time(MESSAGES, [End::bare_large, End::large])?.map(rate);
    let [few, many] = end.time(
        1,
        [|end| end.outstanding(1_000), |end| end.outstanding(10_000)],
    )?;
    Ok(format!(
        "round trip of {SMALL} B: {trip:.1} us, bare socket {bare_trip:.1} us ({:.2}x)\n\
         messages of 4 MiB: {rate:.2} GB/s, bare socket {bare_rate:.2} GB/s ({:.0}%)\n\
         each of 10,000 outstanding requests: {:.2} us, of 1,000: {:.2} us",
        trip / bare_trip,
        rate / bare_rate * 100.0,
        many * 1e2,
        few * 1e3,
    ))
}

fn main() -> Result {
    let secret = Secret::waived();
    let config = Config::new();
    let bare = TcpListener::bind("127.0.0.1:0")?;
    let mut listener = Listener::bind("127.0.0.1:0", &secret)?;
    let socket = TcpStream::connect(bare.local_addr()?)?;
    let address = listener.local_addr();
    thread::scope(|scope| {
        let other = scope.spawn(|| run(socket, Endpoint::connect(address, &secret, &config)?));
        println!(
            "{}",
            run(bare.accept()?.0, listener.accept(&config, WAIT)?)?
        );
        other.join().expect("the other end panicked").map(drop)
    })
}
