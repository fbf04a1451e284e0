//! What the endpoint's requests become in libhccd's terms.

use std::time::{Duration, Instant};

use bytemuck::bytes_of;

use super::{CLOSED, Hccd, LEAVING, Purpose, comm::Comm, line::c_tag};
use crate::{
    Error, ErrorKind, Result,
    messaging::{
        Envelope,
        payload::{Held, Label},
        transport::{Id, Notice, Registration, Route, Teardown, Transport},
    },
    net::Heartbeat,
};
use acl::internal::Deadline;

/// Polling goes on without a pause for this long after anything has happened.
const SPIN: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(1);

impl Transport for Hccd {
    fn admit(&self, _: usize, buffer: &Held) -> Result<()> {
        let message = "libhccd carries host memory only; use the TCP transport with a device pool";
        match buffer.on_device() {
            Some(_) => Err(Error::new(ErrorKind::Unsupported, message)),
            None => Ok(()),
        }
    }

    fn send(&mut self, Route { peer, tag }: Route, envelope: Envelope, buffer: Held) {
        let label = bytes_of(&Label::new(tag, envelope)).to_vec();
        self.post(peer, c_tag(tag), Box::new(label), Purpose::LabelOut);
        self.post(peer, c_tag(tag), buffer, Purpose::Request(envelope.id));
    }

    fn watch(&mut self, route: Route) {
        if let Some(peer) = self.peers.get_mut(&route.peer) {
            peer.lines.entry(c_tag(route.tag)).or_default();
        }
    }

    fn recv(&mut self, id: Id, route: Route, envelope: Envelope, buffer: Held) {
        let probed = self.take_message(route, envelope);
        self.fetch(probed, buffer, Purpose::Request(id));
    }

    fn discard(&mut self, route: Route, envelope: Envelope) {
        // The library has no way to decline a message.
        let probed = self.take_message(route, envelope);
        self.fetch(
            probed,
            Box::new(vec![0u8; envelope.byte_len()]),
            Purpose::Discard,
        );
    }

    fn register(&mut self, address: usize, size: usize) -> Result<Registration> {
        let comm = self.comm.as_ref().expect("it is not called after `close`");
        comm.register(address, size)
    }

    fn flush(&mut self) {}

    fn nap(&self) -> Duration {
        (self.last_activity.elapsed().saturating_sub(SPIN) / 4).min(LONGEST_NAP)
    }

    fn progress(&mut self, _: &[usize], since: Instant) {
        self.poll(since);
        if !self.doomed.is_empty() {
            self.reap();
        }
        while let Some((rank, error)) = self.doomed.pop_first() {
            self.fail_requests(rank, &error);
            self.notices.push_back(Notice::Lost(rank, error));
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn leave(&mut self) {
        self.beat.stage = LEAVING;
    }

    fn close(&mut self, error: &Error) -> Teardown {
        let deadline = Deadline::after(Heartbeat::INTERVAL);
        let is_discarding =
            |comm: &Comm<_>| comm.purposes().any(|it| matches!(it, Purpose::Discard));
        while self.comm.as_ref().is_some_and(is_discarding) && deadline.pause(self.nap()) {
            self.reap();
        }
        // The library tells an idle peer nothing when a communicator ends.
        self.beat.stage = CLOSED;
        Vec::from_iter(self.peers.keys().copied())
            .into_iter()
            .for_each(|rank| self.send_beat(rank));
        let deadline = Deadline::after(Heartbeat::INTERVAL);
        while self.is_unheard() && deadline.pause(self.nap()) {
            self.poll(Instant::now());
        }
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            self.fail_requests(rank, error);
        }
        let comm = self.comm.take();
        Box::new(|| drop(comm))
    }
}
