//! A client's established link: it turns the link's control messages into HIXL's, and back.
//!
//! | Ours | HIXL's |
//! |---|---|
//! | `Notification` | A note |
//! | `Read`, from the server | The acknowledgement of a note |
//! | `Goodbye` | A disconnect, on a new connection |
//! | `Goodbye`, from the server | The status of that, or a request to disconnect |

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use acl::internal::{Deadline, log_failure, prelude::*, spawn_named, trace_hooks::signal};
use parking_lot::{Condvar, Mutex};
use rustix::net::sockopt;
use serde::Serialize;

use super::{
    end::{CommName, Token, to_millis},
    frame::{Dialect, Frame, Framing, Reader},
    message::{
        Answer, DISCONNECT, Disconnect, HEARTBEAT, Heartbeat, NOTE, NOTE_ACK, Note, NoteAck,
        PLEASE_DISCONNECT,
    },
};
use crate::{
    Error, ErrorKind, Result,
    link::{control::Message, outbox::size_of_notification, trace::MessageId},
    net::{self, Socket, Transport},
};

/// The server needs one in 120 s. More of them let TCP notice sooner that the server is cut off.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const RECEIVE_INTERVAL: Duration = net::Heartbeat::INTERVAL.checked_div(2).unwrap();
/// As for our own protocol, a shorter silence means nothing.
const MIN_TIMEOUT: Duration = net::Heartbeat::MIN_TIMEOUT;

/// How to reach the server again, and who we are there.
#[derive(Clone, Debug)]
pub(super) struct Route {
    pub(super) address: SocketAddr,
    pub(super) dialect: Dialect,
    pub(super) name: String,
}

impl Route {
    /// Has the server destroy its end. Merely closing `first`, the link's socket, would leave that
    /// for 120 s, and meanwhile the server could not deregister its memory.
    fn disconnect(&self, first: Option<&Socket>, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        let socket = net::dial(&self.address.into(), deadline)?;
        let framing = Framing::Setup(self.dialect);
        let channel_id = self.name.clone();
        framing.send(&socket, DISCONNECT, &Disconnect { channel_id }, deadline)?;
        if let Some(first) = first {
            first.stop_writing();
        }
        let frame = Reader::default().recv(&socket, framing, deadline)?;
        match Answer::parse(&frame).map_err(|why| socket.refuse(why))? {
            Answer::Status(status) => status.check("disconnect"),
            Answer::Connect(_) => Err(socket.refuse("answered a disconnect with a connect")),
        }
    }
}

#[derive(Debug)]
pub(super) struct ClientTransport {
    socket: Socket,
    route: Route,
    server_name: String,
    comm_name: CommName,
    timeout: Duration,
    /// The reader, and when the next heartbeat is due.
    reading: Mutex<(Reader, Deadline)>,
    /// Held while a frame is written.
    writing: Mutex<()>,
    /// Held from the sending of a note until its acknowledgement.
    notifying: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
    /// Whether the server has been told to free its end, or has done so.
    is_released: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    last_id: u64,
    /// The size of the note with `last_id`, until that is acknowledged.
    unacknowledged: Option<u64>,
    acknowledged_total: u64,
    has_read_failed: bool,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Linked,
    /// The server closes the link's socket before it answers, so that now means nothing.
    Disconnecting,
    /// The server has answered, and `receive` has yet to say so.
    Disconnected,
    Ended,
}

impl ClientTransport {
    pub(super) fn new(
        socket: Socket,
        route: Route,
        server_name: &str,
        comm_name: &CommName,
        timeout: Duration,
    ) -> Self {
        let timeout = timeout.max(MIN_TIMEOUT);
        // Without this option, a server that is cut off is noticed only after TCP's own retries.
        let _ = sockopt::set_tcp_user_timeout(&socket, to_millis(timeout) as u32);
        Self {
            socket,
            route,
            server_name: server_name.into(),
            comm_name: comm_name.clone(),
            timeout,
            reading: Mutex::new((Reader::default(), Deadline::after(Duration::ZERO))),
            writing: Mutex::new(()),
            notifying: Mutex::new(()),
            state: Mutex::default(),
            changed: Condvar::new(),
            is_released: AtomicBool::new(false),
        }
    }

    fn write(&self, kind: i32, message: &impl Serialize) -> Result<()> {
        let _writing = self.writing.lock();
        let deadline = Deadline::after(self.timeout);
        let written = Framing::Established.send(&self.socket, kind, message, deadline);
        written.map_err(|error| error.with_kind(ErrorKind::Disconnected))
    }

    /// Waits for the acknowledgement, because a server that has no room drops a note in silence.
    fn notify(&self, bytes: &[u8]) -> Result<()> {
        let _notifying = self.notifying.lock();
        let mut state = self.state.lock();
        let note = Note::from_bytes(bytes, state.last_id + 1)?;
        state.last_id = note.req_id;
        state.unacknowledged = Some(size_of_notification(bytes)?);
        drop(state);
        signal(Token::Note(&self.comm_name, &note));
        self.write(NOTE, &note)?;
        let is_open = |state: &mut State| state.unacknowledged.is_some() && !state.has_read_failed;
        let mut state = self.state.lock();
        self.changed
            .wait_while_for(&mut state, is_open, self.timeout);
        match state.unacknowledged {
            None => Ok(()),
            Some(_) if state.has_read_failed => {
                Err(self.socket.lost("it did not acknowledge a notification"))
            }
            Some(_) => Err(self.socket.lost(format!(
                "it did not acknowledge a notification within {:?}, so it is frozen, or its \
                 program has left 4096 of them unread",
                self.timeout
            ))),
        }
    }

    fn say_goodbye(&self) -> Result<()> {
        signal(Token::Goodbye(&self.server_name));
        self.state.lock().stage = Stage::Disconnecting;
        self.is_released.store(true, SeqCst);
        let outcome = self.route.disconnect(Some(&self.socket), self.timeout);
        self.state.lock().stage = match outcome {
            Ok(()) => Stage::Disconnected,
            Err(_) => Stage::Ended,
        };
        self.changed.notify_all();
        outcome
    }

    /// A failed link does not wait for its peer, so another thread tells the server.
    fn release_in_background(&self) {
        if self.is_released.swap(true, SeqCst) {
            return;
        }
        let route = self.route.clone();
        let timeout = self.timeout;
        let release = move || {
            if let Err(error) = route.disconnect(None, timeout) {
                tracing::debug!("disconnecting a failed link from HIXL: {error}");
            }
        };
        let started = spawn_named("hccl-hixl", release).map(drop);
        log_failure("disconnecting a failed link from HIXL", started);
    }

    fn read(&self) -> Result<Option<Message>> {
        let (reader, next_heartbeat) = &mut *self.reading.lock();
        if next_heartbeat.passed() && self.socket.has_room() && !self.writing.is_locked() {
            *next_heartbeat = Deadline::after(HEARTBEAT_INTERVAL);
            // What the server sent before it left must still be read, and a read finds the failure.
            let _ = self.write(HEARTBEAT, &Heartbeat { msg: b'H' });
        }
        match reader.recv_established(&self.socket, Deadline::after(RECEIVE_INTERVAL))? {
            Some(frame) if frame.kind == NOTE_ACK => self.acknowledge(&frame),
            Some(frame) if frame.kind == PLEASE_DISCONNECT => goodbye(),
            // As in HIXL, other types are ignored. No frame makes us touch memory.
            _ => Ok(None),
        }
    }

    fn acknowledge(&self, frame: &Frame) -> Result<Option<Message>> {
        let NoteAck { req_id } = frame.json().map_err(|why| self.socket.refuse(why))?;
        let mut state = self.state.lock();
        let is_awaited = req_id == state.last_id;
        let Some(size) = state.unacknowledged.take_if(|_| is_awaited) else {
            return Ok(None);
        };
        state.acknowledged_total += size;
        self.changed.notify_all();
        Ok(Some(Message::Read {
            total: state.acknowledged_total,
        }))
    }
}

/// The server starts no transfers, so the token of its goodbye orders nothing.
fn goodbye() -> Result<Option<Message>> {
    MessageId::new().map(|token| Some(Message::Goodbye { token }))
}

impl Transport<Message> for ClientTransport {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn validate(&self, message: &Message) -> Result<()> {
        match message {
            // The trace orders the server's program only after a signal from ours.
            Message::Notification { bytes, .. } => {
                signal(Token::Note(&self.comm_name, &Note::from_bytes(bytes, 0)?))
            }
            Message::Delegation(_) => return Err(Error::invalid("a HIXL server pulls nothing")),
            Message::Goodbye { .. } | Message::Read { .. } => {}
        }
        Ok(())
    }

    fn send(&self, message: &Message) -> Result<()> {
        match message {
            Message::Notification { bytes, .. } => self.notify(bytes),
            Message::Goodbye { .. } => self.say_goodbye(),
            Message::Read { .. } | Message::Delegation(_) => self.validate(message),
        }
    }

    /// Only the reading of a notification is posted, and the server sends none.
    fn post(&self, _: &mut dyn FnMut() -> Message) {}

    /// HIXL takes no notice of a closed socket, but closes its own after a disconnect.
    fn stop_sending(&self) {
        self.socket.stop_writing();
        self.release_in_background();
    }

    fn receive(&self) -> Result<Option<Message>> {
        let mut state = self.state.lock();
        match state.stage {
            Stage::Linked => drop(state),
            Stage::Disconnected => {
                state.stage = Stage::Ended;
                return goodbye();
            }
            Stage::Disconnecting | Stage::Ended => {
                self.changed.wait_for(&mut state, RECEIVE_INTERVAL);
                return Ok(None);
            }
        }
        self.read().or_else(|error| {
            let mut state = self.state.lock();
            if state.stage != Stage::Linked {
                return Ok(None);
            }
            state.has_read_failed = true;
            self.changed.notify_all();
            Err(error)
        })
    }
}

impl Drop for ClientTransport {
    fn drop(&mut self) {
        self.release_in_background();
    }
}
