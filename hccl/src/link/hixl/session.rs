//! A server's work for one connection, from its request until its link has ended.
//!
//! A HIXL client destroys its communicator before it closes its socket. So a closed socket, and
//! nothing else, shows that its transfers have stopped.

use std::{
    convert::Infallible,
    mem,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use acl::internal::{Deadline, prelude::*, quietly, trace_hooks};

use super::{
    clients::{Claim, Client},
    end::{CommName, Token, to_millis},
    frame::{Dialect, Frame, Framing, Reader},
    message::{
        CONNECT, Connect, DECLINE, NOTE, NOTE_ACK, Note, NoteAck, PLEASE_DISCONNECT,
        PleaseDisconnect, Request, STAGED_TRANSFER, STATUS, Status,
    },
    server::{Engine, Unread},
    service::{Handler, POLL_INTERVAL},
    table::Description,
};
use crate::{
    Error, ErrorKind, Result,
    link::raw::RawComm,
    net::{Heartbeat, Socket},
};

/// HIXL's own limit. Its clients send a heartbeat only every 10 s.
const MIN_SILENCE: Duration = Duration::from_secs(120);
/// The most that a client gets for connecting, unless the user has set a timeout.
const DEFAULT_TIMEOUT_CAP: Duration = Duration::from_secs(30);
/// The most unread notifications of one client, as in HIXL, and of all clients.
const MAX_UNREAD_OF_ONE: usize = 4096;
const MAX_UNREAD: usize = 1 << 16;

impl Handler for Engine {
    type Request = (Dialect, Frame);

    fn read(&self, socket: &Socket, reader: &mut Reader) -> Result<Option<Self::Request>> {
        reader.read_request(socket)
    }

    fn serve(&self, socket: Socket, (dialect, frame): Self::Request) {
        match Request::parse(&frame) {
            Ok(Request::Connect(request)) => {
                let client = Client::new(request.channel_id.clone(), socket);
                let session = Session {
                    engine: self,
                    client: &client,
                    dialect,
                };
                trace_hooks::internal(|| quietly(|| session.run(request)));
            }
            Ok(Request::Disconnect(request)) => {
                let deadline = Deadline::after(self.timeout_cap());
                let outcome = self
                    .clients
                    .disconnect(&request.channel_id, &socket, deadline);
                self.report(&socket, dialect, outcome.err().as_ref());
            }
            Err(why) => self.report(&socket, dialect, Some(&socket.refuse(why))),
        }
    }

    fn tick(&self) {
        self.inbox.wake_overdue();
        let mut regions = self.end.offer.regions.iter();
        if self.closing.get().is_none()
            && let Err(error) = regions.try_for_each(|region| region.registration().check())
        {
            self.start_closing(error);
        }
    }

    fn note_refusal(&self, error: &Error) {
        tracing::warn!(server = self.name, "turned a HIXL client away: {error}");
        *self.last_refusal.lock() = Some(error.clone());
    }
}

impl Engine {
    fn timeout_cap(&self) -> Duration {
        let options = &self.end.options;
        if options.timeout == options.device.default_timeout() {
            options.timeout.min(DEFAULT_TIMEOUT_CAP)
        } else {
            options.timeout
        }
    }

    fn peer_deadline(&self) -> Deadline {
        Deadline::after(self.end.options.peer_timeout.max(Heartbeat::MIN_TIMEOUT))
    }

    /// Tells a caller how its request went. One that has left shows in the next read, if any.
    fn report(&self, socket: &Socket, dialect: Dialect, failure: Option<&Error>) {
        failure.inspect(|error| self.note_refusal(error));
        let status = failure.map(Status::failure).unwrap_or_default();
        let _ = Framing::Setup(dialect).send(socket, STATUS, &status, self.peer_deadline());
    }
}

struct Session<'a> {
    engine: &'a Engine,
    client: &'a Arc<Client>,
    dialect: Dialect,
}

/// A client's link. Its fields drop in this order, so the name outlasts the communicator.
struct Linked<'a> {
    _comm: RawComm,
    comm_name: CommName,
    _claim: Claim<'a>,
}

impl<'a> Session<'a> {
    fn socket(&self) -> &Socket {
        &self.client.socket
    }

    fn run(&self, request: Connect) {
        let engine = self.engine;
        let linked = self.link(request);
        self.client.is_linked.store(linked.is_ok(), SeqCst);
        engine.report(self.socket(), self.dialect, linked.as_ref().err());
        let Ok(linked) = linked else {
            return;
        };
        let client = &self.client.name;
        tracing::debug!(server = engine.name, client, "linked a HIXL client");
        let Err(cause) = self.attend(&linked.comm_name);
        trace_hooks::awaited(Token::Goodbye(&engine.name));
        drop(linked);
        self.socket().stop_writing();
        // A client that disconnects closes its socket a moment later.
        if self.client.end.get().is_some() {
            self.socket().skip_to_end(engine.peer_deadline());
        }
        if self.socket().is_closed_by_peer() && cause.kind() != ErrorKind::Refused {
            tracing::debug!(
                server = engine.name,
                client,
                "a HIXL client has left: {cause}"
            );
            return;
        }
        tracing::warn!(
            server = engine.name,
            client,
            "dropped a HIXL client: {cause}"
        );
        self.note_if_unfenced(&cause);
    }

    fn note_if_unfenced(&self, cause: &Error) {
        if self.socket().is_closed_by_peer() {
            return;
        }
        let message = format!(
            "the client {:?} did not disconnect ({cause})",
            self.client.name
        );
        self.engine
            .unfenced
            .set(&Error::new(ErrorKind::Timeout, message));
    }

    /// Checks the whole request before it tells the client any address.
    fn link(&self, request: Connect) -> Result<Linked<'a>> {
        let Engine {
            end,
            clients,
            name,
            inbox,
            ..
        } = self.engine;
        let socket = self.socket();
        let refuse = |why| socket.refuse(why);
        let comm_name = CommName::new(self.dialect, &request.channel_id, name).map_err(refuse)?;
        let theirs = Description::parse(&request.comm_res).map_err(refuse)?;
        let merged = self.engine.description.merge(&theirs).map_err(refuse)?;
        let cap = self.engine.timeout_cap();
        let timeout = match u64::try_from(request.timeout) {
            Ok(millis @ 1..) => Duration::from_millis(millis).min(cap),
            _ => cap,
        };
        inbox.check()?;
        let _waiting = clients.start_waiting(socket)?;
        let claim = clients.claim(self.client, Deadline::after(timeout))?;
        inbox.check()?;
        let comm = end.bind(&merged, &comm_name)?;
        let deadline = self.engine.peer_deadline();
        Framing::Setup(self.dialect).send(socket, CONNECT, &self.engine.answer, deadline)?;
        // A client that leaves does not end the wait, since its name stays taken until HCCL returns.
        let watch = || {
            inbox
                .check()
                .inspect_err(|cause| self.note_if_unfenced(cause))
        };
        let comm = end.prepare(comm, &merged, Deadline::after(timeout), watch)?;
        trace_hooks::awaited(Token::Bound(&comm_name, 1 - merged.rank));
        for region in comm.regions() {
            region.registration().attach_without_queue(comm.handle());
        }
        Ok(Linked {
            _comm: comm,
            comm_name,
            _claim: claim,
        })
    }

    /// Reads the client's frames until the link ends, and gives the cause.
    fn attend(&self, comm_name: &CommName) -> Result<Infallible> {
        let socket = self.socket();
        let silence = self.engine.end.options.peer_timeout.max(MIN_SILENCE);
        let mut silent_by = Deadline::after(silence);
        let mut reader = Reader::default();
        let mut has_asked_to_leave = false;
        let mut has_warned = false;
        let mut warn_once = |what: &str| {
            if !mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    server = self.engine.name,
                    client = self.client.name,
                    "{what}"
                );
            }
        };
        let unread = Arc::new(());
        loop {
            self.client.end.check()?;
            if let Some(&deadline) = self.engine.closing.get() {
                self.ask_to_leave(deadline, &mut has_asked_to_leave)?;
            }
            let is_overdue = silent_by.passed();
            let Some(frame) = reader.recv_established(socket, Deadline::after(POLL_INTERVAL))?
            else {
                if is_overdue {
                    return Err(socket.lost(format!("it has been silent for {silence:?}")));
                }
                continue;
            };
            silent_by = Deadline::after(silence);
            match frame.kind {
                NOTE if self.queue_note(&frame, comm_name, &unread)? => {}
                NOTE => warn_once(
                    "too many notifications are unread, so a HIXL client's are refused; read them \
                     with `Server::notification`",
                ),
                // It names addresses for us to copy. No frame may make us touch memory.
                STAGED_TRANSFER => warn_once(
                    "a HIXL client asked for a transfer through its buffer pool, which will time \
                     out; have it register its memory, and stay within the server's regions",
                ),
                DECLINE if has_asked_to_leave => {
                    return Err(Error::intended(
                        "it declined to, as HIXL does without a channel pool",
                    ));
                }
                // A heartbeat has done its work. As in HIXL, other types are ignored.
                _ => {}
            }
        }
    }

    fn ask_to_leave(&self, deadline: Deadline, has_asked: &mut bool) -> Result<()> {
        if !mem::replace(has_asked, true) {
            let request = PleaseDisconnect {
                channel_id: &self.engine.name,
                req_id: 1,
                timeout: to_millis(deadline.remaining()),
            };
            Framing::Established.send(self.socket(), PLEASE_DISCONNECT, &request, deadline)?;
        }
        if deadline.passed() {
            return Err(Error::intended(format!(
                "it had {:?} to do so",
                deadline.timeout()
            )));
        }
        Ok(())
    }

    /// Returns whether there was room. If not, the missing acknowledgement tells the client.
    fn queue_note(&self, frame: &Frame, comm_name: &CommName, unread: &Arc<()>) -> Result<bool> {
        let engine = self.engine;
        let note = Note::parse(frame).map_err(|why| self.socket().refuse(why))?;
        if Arc::strong_count(unread) > MAX_UNREAD_OF_ONE
            || Arc::strong_count(&engine.unread) > MAX_UNREAD
        {
            return Ok(false);
        }
        let ack = NoteAck {
            req_id: note.req_id,
        };
        engine.inbox.push(Unread {
            client: self.client.name.clone(),
            comm_name: comm_name.clone(),
            note,
            _counted_in: [unread.clone(), engine.unread.clone()],
        });
        Framing::Established.send(self.socket(), NOTE_ACK, &ack, engine.peer_deadline())?;
        Ok(true)
    }
}
