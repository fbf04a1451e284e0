//! Work on streams, events, and the capture and replay of graphs.

use std::collections::HashMap;

use super::memory::Touch;
use super::{Builder, Lane, Line, Seat};
use crate::clock::Epoch;
use crate::error::Result;
use crate::trace::dag::Node;
use crate::trace::record::{Action, Member, Peers, Record};

pub(super) struct Stream {
    pub seat: Seat,
    pub clock_lane: u32,
    pub last: Option<Node>,
    /// Whether it has been given a put or get.
    pub is_one_sided: bool,
    /// Where each local task ends, for a signal that it gives.
    pub tasks: HashMap<u64, Node>,
    /// As in [`Lane::stream`].
    name: (u32, u32),
    /// The capture that it is in, and its branch there.
    capture: Option<(usize, usize)>,
    /// The streams that run the other branches of the graphs that it replays.
    branches: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Recorded(Seat, Node),
    /// Recorded in this capture. A stream that waits for it joins the capture.
    Captured(usize),
}

pub(super) struct Captured<'a> {
    line: Line<'a>,
    branch: usize,
    touches: Vec<Touch>,
}

#[derive(Default)]
pub(super) struct Capture<'a> {
    /// By branch. None is left once the capture has ended.
    streams: Vec<usize>,
    calls: Vec<Captured<'a>>,
}

impl<'a> Builder<'a> {
    fn add_stream(&mut self, seat: Seat, name: (u32, u32), clock_lane: u32) -> usize {
        let (last, tasks, capture, branches) = Default::default();
        self.streams.push(Stream {
            seat,
            clock_lane,
            last,
            is_one_sided: false,
            tasks,
            name,
            capture,
            branches,
        });
        self.streams.len() - 1
    }

    /// A stream comes into being when it is first named.
    pub(super) fn stream(&mut self, line: Line, id: u32) -> usize {
        if let Some(&stream) = self.world(line.process).streams.get(&id) {
            return stream;
        }
        let spare = self.device(line.seat()).spare_clock_lanes.pop();
        let clock_lane = spare.unwrap_or_else(|| self.new_clock_lane());
        let stream = self.add_stream(line.seat(), (id, 0), clock_lane);
        self.device(line.seat()).streams.insert(stream);
        self.world(line.process).streams.insert(id, stream);
        stream
    }

    fn work_touches(&self, line: Line) -> Result<Vec<Touch>> {
        let Action::Work {
            ranges,
            member,
            peers,
            ..
        } = &line.record.action
        else {
            return Ok(Vec::new());
        };
        let mut touches = self.touches(line.process, ranges, false)?;
        if let (Some(member), Some(Peers::Remote { peer, ranges })) = (member, peers)
            && let Some((process, _)) = self.peers.seat_of(Member {
                rank: *peer,
                ..*member
            })
        {
            touches.extend(self.touches(process, ranges, true)?);
        }
        Ok(touches)
    }

    pub(super) fn enqueue(&mut self, line: Line<'a>, id: u32) -> Result<()> {
        let (stream, touches) = (self.stream(line, id), self.work_touches(line)?);
        let seat = self.streams[stream].seat;
        let mut earlier = vec![self.host_node(line, &[seat], &[])];
        if let Action::Wait { event, .. } = line.record.action {
            match self.world(line.process).events.get(&event).copied() {
                Some(Event::Recorded(_, node)) => earlier.push(node),
                Some(Event::Captured(capture)) if !self.captures[capture].streams.is_empty() => {
                    self.enter_capture(stream, capture);
                }
                _ => {}
            }
        }
        let state = match self.streams[stream].capture {
            Some((capture, branch)) => {
                self.captures[capture].calls.push(Captured {
                    line,
                    branch,
                    touches,
                });
                Event::Captured(capture)
            }
            None => Event::Recorded(seat, self.run(stream, line, None, &earlier, &touches)),
        };
        if let Action::Record { event, .. } = line.record.action {
            self.world(line.process).events.insert(event, state);
        }
        Ok(())
    }

    /// Puts a call on a stream, after `earlier`. Returns the node at which it ends.
    fn run(
        &mut self,
        stream: usize,
        line: Line<'a>,
        replay: Option<&'a Record>,
        earlier: &[Node],
        touches: &[Touch],
    ) -> Node {
        let Stream {
            seat,
            clock_lane: lane,
            last,
            name,
            ..
        } = self.streams[stream];
        let call = self.call(
            Lane {
                seat,
                stream: Some(name),
                thread: None,
            },
            line,
            replay,
        );
        let start = self.node(earlier.iter().copied().chain(last));
        let (end, over) = match &line.record.action {
            Action::Work {
                member: Some(member),
                peers: Some(peers),
                ..
            } => self.meet(*member, peers, call, start),
            _ => (start, start),
        };
        self.step(start).starts = Some(call);
        self.step(end).ends = Some(call);
        let epoch = |node: Node| Epoch {
            lane,
            tick: node + 1,
        };
        self.step(start).epoch = Some(epoch(start));
        self.step(end).epoch = Some(epoch(end));
        self.add_uses(line.process, start, call, epoch(over), touches);
        if let (Action::Work { peers: None, .. }, Some(task)) =
            (&line.record.action, line.record.task)
        {
            self.streams[stream].tasks.insert(task, end);
        }
        self.streams[stream].is_one_sided |= touches.iter().any(|touch| touch.remote);
        self.streams[stream].last = Some(end);
        end
    }

    fn enter_capture(&mut self, stream: usize, capture: usize) {
        if self.streams[stream].capture.is_none() {
            let streams = &mut self.captures[capture].streams;
            self.streams[stream].capture = Some((capture, streams.len()));
            streams.push(stream);
        }
    }

    pub(super) fn begin_capture(&mut self, line: Line, id: u32) {
        let stream = self.stream(line, id);
        self.captures.push(Capture::default());
        self.enter_capture(stream, self.captures.len() - 1);
    }

    pub(super) fn end_capture(&mut self, line: Line, id: u32, graph: u64) {
        let stream = self.stream(line, id);
        if let Some((capture, _)) = self.streams[stream].capture {
            let Capture { streams, calls } = std::mem::take(&mut self.captures[capture]);
            streams
                .iter()
                .for_each(|&it| self.streams[it].capture = None);
            self.world(line.process).graphs.insert(graph, calls.into());
        }
    }

    /// The stream that runs a branch of the graphs which `stream` replays.
    fn branch(&mut self, stream: usize, branch: usize) -> usize {
        while self.streams[stream].branches.len() < branch {
            let Stream {
                seat,
                name,
                ref branches,
                ..
            } = self.streams[stream];
            let name = (name.0, branches.len() as u32 + 1);
            let clock_lane = self.new_clock_lane();
            let side = self.add_stream(seat, name, clock_lane);
            self.streams[stream].branches.push(side);
        }
        branch
            .checked_sub(1)
            .map_or(stream, |it| self.streams[stream].branches[it])
    }

    pub(super) fn replay(&mut self, line: Line<'a>, id: u32, graph: u64) -> Result<()> {
        let stream = self.stream(line, id);
        let issued = self.host_node(line, &[self.streams[stream].seat], &[]);
        let start = self.run(stream, line, None, &[issued], &[]);
        let calls = self.world(line.process).graphs.get(&graph).cloned();
        let (mut events, mut ends) = (HashMap::new(), vec![start]);
        for captured in calls.iter().flat_map(|calls| calls.iter()) {
            let mut earlier = vec![start];
            if let Action::Wait { event, .. } = captured.line.record.action {
                let outside = match self.world(line.process).events.get(&event) {
                    Some(&Event::Recorded(_, node)) => Some(node),
                    _ => None,
                };
                earlier.extend(events.get(&event).copied().or(outside));
            }
            let branch = self.branch(stream, captured.branch);
            let end = self.run(
                branch,
                captured.line,
                Some(line.record),
                &earlier,
                &captured.touches,
            );
            if let Action::Record { event, .. } = captured.line.record.action {
                events.insert(event, end);
            }
            ends.push(end);
            self.check_limit(0)?;
        }
        self.streams[stream].last = Some(self.node(ends));
        Ok(())
    }
}
