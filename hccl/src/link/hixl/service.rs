//! A port that is served in the background: one thread reads the requests, and each whole request
//! gets a thread of its own. So a caller that is slow, at any point, delays no other.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use acl::internal::{Deadline, ThreadState, log_failure, prelude::*, spawn_named};

use super::frame::Reader;
use crate::{
    Error, ErrorKind, Result,
    bootstrap::resolve,
    net::{Acceptor, Socket},
};

/// How often a server's threads look for a change that no socket announces.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most requests that are served at once. It leaves room beside the most clients.
const MAX_THREADS: usize = 1024;

pub(super) trait Handler: Send + Sync + 'static {
    type Request: Send;

    /// The caller's request, if all of it has arrived. It must not block.
    fn read(&self, socket: &Socket, reader: &mut Reader) -> Result<Option<Self::Request>>;

    fn serve(&self, socket: Socket, request: Self::Request);

    /// Runs about every [`POLL_INTERVAL`].
    fn tick(&self) {}

    /// Learns why a caller was turned away.
    fn note_refusal(&self, error: &Error);
}

/// A port that is bound, and not yet served.
pub(super) struct Port {
    acceptor: Acceptor<Reader>,
    pub(super) address: SocketAddr,
}

/// Dropping it closes the port, and waits for the requests that are being served.
#[derive(Debug)]
pub(super) struct Service {
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Port {
    pub(super) fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        let address = resolve(address)?[0];
        if address.ip().to_canonical().is_unspecified() {
            return Err(Error::invalid(format!(
                "{address} is every address of this host, but the protocol has no authentication, \
                 and peers must dial a server by its exact name; give the one address that they use"
            )));
        }
        let acceptor = Acceptor::bind(&address.into())?;
        let address = acceptor.address().as_tcp().unwrap_or(address);
        Ok(Self { acceptor, address })
    }

    pub(super) fn serve(self, handler: Arc<impl Handler>) -> Result<Service> {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let stop = is_stopping.clone();
        let thread_state = ThreadState::current();
        let run = move || {
            log_failure("starting a server's thread", thread_state.adopt());
            thread::scope(|scope| self.run(scope, &*handler, &stop));
        };
        Ok(Service {
            is_stopping,
            thread: Some(spawn_named("hccl-hixl", run)?),
        })
    }

    fn run<'scope>(
        mut self,
        scope: &'scope thread::Scope<'scope, '_>,
        handler: &'scope impl Handler,
        is_stopping: &AtomicBool,
    ) {
        let read = |socket: &Socket, reader: &mut Reader| {
            handler.read(socket, reader).inspect_err(|error| {
                if error.kind() == ErrorKind::Refused {
                    handler.note_refusal(error);
                }
            })
        };
        let mut threads: Vec<thread::ScopedJoinHandle<'_, ()>> = Vec::new();
        let mut next_tick = Deadline::after(POLL_INTERVAL);
        while !is_stopping.load(SeqCst) {
            if next_tick.passed() {
                handler.tick();
                next_tick = Deadline::after(POLL_INTERVAL);
            }
            let (socket, request) = match self.acceptor.next_request(next_tick, read) {
                Ok(caller) => caller,
                Err(error) if error.kind() == ErrorKind::Timeout => continue,
                // No file descriptor is left, until a client leaves.
                Err(error) => {
                    handler.note_refusal(&error);
                    thread::sleep(POLL_INTERVAL);
                    continue;
                }
            };
            threads.retain(|thread| !thread.is_finished());
            if threads.len() >= MAX_THREADS {
                handler.note_refusal(
                    &socket.refuse(format!("came while {MAX_THREADS} others were served")),
                );
                continue;
            }
            let thread_state = ThreadState::current();
            let serve = move || {
                log_failure("starting a server's thread", thread_state.adopt());
                handler.serve(socket, request);
            };
            match thread::Builder::new()
                .name("hccl-hixl-client".into())
                .spawn_scoped(scope, serve)
            {
                Ok(thread) => threads.push(thread),
                Err(error) => handler.note_refusal(&Error::io("starting a thread", error)),
            }
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.is_stopping.store(true, SeqCst);
        if let Some(Err(_)) = self.thread.take().map(JoinHandle::join) {
            tracing::error!("a thread of a HIXL server panicked");
        }
    }
}
