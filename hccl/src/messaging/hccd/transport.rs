//! What the endpoint's requests become in libhccd's terms.

use std::time::{Duration, Instant};

use bytemuck::bytes_of;

use super::{CLOSED, Hccd, LEAVING, Purpose, comm::Comm, queues::c_tag};
use crate::{
    Error, ErrorKind, Result,
    messaging::{
        Envelope,
        payload::{AnyBuffer, WireEnvelope},
        transport::{Id, Notice, Registration, Route, Teardown, Transport},
    },
    net::Heartbeat,
};
use acl::internal::Deadline;

/// Polling goes on without a pause for this long after anything has happened.
const SPIN: Duration = Duration::from_micros(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Transport for Hccd {
    fn check_buffer(&self, _: usize, buffer: &AnyBuffer) -> Result<()> {
        let message = "libhccd carries host memory only; use the TCP transport with a device pool";
        match buffer.on_device() {
            Some(_) => Err(Error::new(ErrorKind::Unsupported, message)),
            None => Ok(()),
        }
    }

    fn send(&mut self, Route { peer, tag }: Route, envelope: Envelope, buffer: AnyBuffer) {
        let wire_envelope = bytes_of(&WireEnvelope::new(tag, envelope)).to_vec();
        self.post(
            peer,
            c_tag(tag),
            Box::new(wire_envelope),
            Purpose::EnvelopeOut,
        );
        self.post(peer, c_tag(tag), buffer, Purpose::Request(envelope.id));
    }

    fn watch(&mut self, route: Route) {
        if let Some(peer) = self.peers.get_mut(&route.peer) {
            peer.by_tag.entry(c_tag(route.tag)).or_default();
        }
    }

    fn recv(&mut self, id: Id, route: Route, envelope: Envelope, buffer: AnyBuffer) {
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

    unsafe fn register(&mut self, address: usize, size: usize) -> Result<Registration> {
        let comm = self.comm.as_ref().expect("it is not called after `close`");
        // SAFETY: the caller keeps the range allocated.
        unsafe { comm.register(address, size) }
    }

    fn flush(&mut self) {}

    fn poll_interval(&self) -> Duration {
        (self.last_activity.elapsed().saturating_sub(SPIN) / 4).min(MAX_POLL_INTERVAL)
    }

    fn progress(&mut self, _: &[usize], since: Instant) {
        self.poll(since);
        if !self.failed.is_empty() {
            self.collect_finished();
        }
        while let Some((rank, error)) = self.failed.pop_first() {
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
        while self.comm.as_ref().is_some_and(is_discarding) && deadline.pause(self.poll_interval())
        {
            self.collect_finished();
        }
        // The library does not tell an idle peer that a communicator has ended, so a final
        // heartbeat does.
        self.beat.stage = CLOSED;
        Vec::from_iter(self.peers.keys().copied())
            .into_iter()
            .for_each(|rank| self.send_heartbeat(rank));
        let deadline = Deadline::after(Heartbeat::INTERVAL);
        while self.has_undelivered_heartbeat() && deadline.pause(self.poll_interval()) {
            self.poll(Instant::now());
        }
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            self.fail_requests(rank, error);
        }
        let comm = self.comm.take();
        Box::new(|| drop(comm))
    }
}
