//! What the host's threads know, and their waits.

use std::collections::BTreeSet;

use super::streams::Event;
use super::{Builder, Lane, Line, Seat};
use crate::trace::dag::Node;
use crate::trace::record::Action;

/// A signal whose token starts with this passes on only what its own thread has waited for, and the
/// puts and gets that any thread of its device has.
const OWN: &str = "own:";

#[derive(Default)]
pub(super) struct Thread {
    last: Option<Node>,
    /// After all the work of streams that it has itself waited for.
    waited: Option<Node>,
    devices: BTreeSet<Option<u32>>,
}

#[derive(Default)]
pub(super) struct Device {
    last: Option<Node>,
    /// For the host's own use of memory.
    pub clock_lane: Option<u32>,
    pub streams: BTreeSet<usize>,
    /// Those of destroyed streams. A new stream comes after them, so it can carry one on.
    pub spare_clock_lanes: Vec<u32>,
    /// After the streams with puts or gets that have been waited for.
    transfers: Option<Node>,
    /// When a wait last failed.
    pub failed_at: Option<u64>,
}

impl<'a> Builder<'a> {
    pub(super) fn device(&mut self, (process, device): Seat) -> &mut Device {
        self.world(process).devices.entry(device).or_default()
    }

    fn thread(&mut self, line: Line) -> &mut Thread {
        let threads = &mut self.world(line.process).threads;
        threads.entry(line.record.thread).or_default()
    }

    /// The thread's next node, which is also the next of each device in `seats`.
    pub(super) fn host_node(&mut self, line: Line, seats: &[Seat], awaited: &[Node]) -> Node {
        let node = self.out.dag.len() as Node;
        let thread = self.thread(line);
        thread.devices.extend(seats.iter().map(|seat| seat.1));
        let mut earlier = awaited.to_vec();
        earlier.extend(thread.last.replace(node));
        for &seat in seats {
            let last = self.device(seat).last.replace(node);
            earlier.extend(last.filter(|last| *last != node && earlier.last() != Some(last)));
        }
        self.node(earlier)
    }

    /// Shows `node` as a call of its thread, and adds what it has learnt to its process's knowledge.
    pub(super) fn host_call(&mut self, line: Line<'a>, seat: Seat, node: Node) -> u32 {
        let (stream, thread) = (None, Some(line.record.thread));
        let call = self.call(
            Lane {
                seat,
                stream,
                thread,
            },
            line,
            None,
        );
        let step = self.step(node);
        (step.starts, step.ends) = (Some(call), Some(call));
        let known = self.world(line.process).knowledge;
        self.world(line.process).knowledge = Some(self.node(known.into_iter().chain([node])));
        call
    }

    /// The device that a wait is for, and the streams' nodes that it covers as of now.
    fn covered(&mut self, line: Line) -> (Seat, Vec<Node>) {
        match line.record.action {
            Action::EndStream { stream }
            | Action::Sync {
                stream: Some(stream),
                ..
            } => {
                let stream = self.stream(line, stream);
                let stream = &self.streams[stream];
                (stream.seat, stream.last.into_iter().collect())
            }
            Action::Sync {
                event: Some(event), ..
            } => match self.world(line.process).events.get(&event) {
                Some(&Event::Recorded(seat, node)) => (seat, vec![node]),
                _ => (line.seat(), Vec::new()),
            },
            _ => {
                let streams = self.device(line.seat()).streams.clone();
                let ends = streams.iter().filter_map(|&it| self.streams[it].last);
                (line.seat(), ends.collect())
            }
        }
    }

    pub(super) fn begin_wait(&mut self, line: Line) {
        let (seat, nodes) = self.covered(line);
        let end = self.node(nodes);
        let stream = match line.record.action {
            Action::Sync {
                stream: Some(id), ..
            } => Some(self.stream(line, id)),
            Action::EndStream { stream } => self.world(line.process).streams.remove(&stream),
            _ => None,
        };
        let waits = &mut self.world(line.process).waits;
        waits.insert(line.record.line, (seat, end, stream));
    }

    pub(super) fn end_wait(&mut self, line: Line<'a>) {
        let waits = &mut self.world(line.process).waits;
        let (seat, end, stream) = waits
            .remove(&line.record.line)
            .expect("a wait begins first");
        let node = self.host_node(line, &[seat], &[end]);
        self.host_call(line, seat, node);
        let waited = self.thread(line).waited;
        self.thread(line).waited = Some(self.node(waited.into_iter().chain([end])));
        if stream.is_some_and(|it| self.streams[it].is_one_sided) {
            let earlier = self.device(seat).transfers;
            self.device(seat).transfers = Some(self.node(earlier.into_iter().chain([end])));
        }
        if let (Some(stream), Action::EndStream { .. }) = (stream, &line.record.action) {
            let lane = self.streams[stream].clock_lane;
            let device = self.device(seat);
            device.streams.remove(&stream);
            device.spare_clock_lanes.push(lane);
        }
    }

    pub(super) fn failure(&mut self, line: Line<'a>) {
        self.device(line.seat()).failed_at = Some(line.record.t);
        let node = self.host_node(line, &[line.seat()], &[]);
        self.host_call(line, line.seat(), node);
    }

    /// The devices that a thread speaks for: those that it has used, or else all of its process's.
    fn devices_of(&mut self, line: Line) -> Vec<Seat> {
        let used = self.thread(line).devices.iter().copied();
        let mut devices: BTreeSet<_> = used.flatten().chain(line.record.device).map(Some).collect();
        if devices.is_empty() {
            devices.extend(self.world(line.process).devices.keys());
        }
        devices.into_iter().map(|it| (line.process, it)).collect()
    }

    pub(super) fn signal(&mut self, line: Line<'a>, token: &'a str, stream: Option<u32>) {
        let devices = self.devices_of(line).into_iter();
        let mut known: Vec<_> = devices.filter_map(|seat| self.device(seat).last).collect();
        if let Some((id, task)) = stream.zip(line.record.task) {
            let stream = self.stream(line, id);
            known.extend(self.streams[stream].tasks.get(&task));
        }
        let node = self.host_node(line, &[], &known);
        self.host_call(line, line.seat(), node);
        let earlier = self.tokens.get(token).copied();
        let news = match token.starts_with(OWN) {
            true => [self.thread(line).waited, self.device(line.seat()).transfers],
            false => [Some(node), None],
        };
        let all = self.node(earlier.into_iter().chain(news.into_iter().flatten()));
        self.tokens.insert(token, all);
    }

    pub(super) fn awaited(&mut self, line: Line<'a>, token: &str) {
        let signals = self.tokens.get(token).copied();
        let node = self.host_node(line, &[], signals.as_slice());
        self.host_call(line, line.seat(), node);
        for seat in self.devices_of(line) {
            let last = self.device(seat).last;
            self.device(seat).last = Some(self.node(last.into_iter().chain([node])));
        }
    }
}
