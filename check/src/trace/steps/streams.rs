//! Work on streams, events, and the capture and replay of graphs.

use std::collections::HashMap;

use super::memory::Region;
use super::{Builder, DeviceKey, Lane, TraceLine};
use crate::clock::Epoch;
use crate::error::Result;
use crate::trace::dag::Node;
use crate::trace::record::{Action, Member, Peers, Record};

pub(super) struct Stream {
    pub device_key: DeviceKey,
    pub chain: u32,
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
    Recorded(DeviceKey, Node),
    /// Recorded in this capture. A stream that waits for it joins the capture.
    Captured(usize),
}

pub(super) struct Captured<'a> {
    line: TraceLine<'a>,
    branch: usize,
    regions: Vec<Region>,
}

#[derive(Default)]
pub(super) struct Capture<'a> {
    /// The stream of each branch. It is empty once the capture has ended.
    streams: Vec<usize>,
    calls: Vec<Captured<'a>>,
}

impl<'a> Builder<'a> {
    fn add_stream(&mut self, device_key: DeviceKey, name: (u32, u32), chain: u32) -> usize {
        self.streams.push(Stream {
            device_key,
            chain,
            last: None,
            is_one_sided: false,
            tasks: HashMap::new(),
            name,
            capture: None,
            branches: Vec::new(),
        });
        self.streams.len() - 1
    }

    /// The index of the stream `id`, which is created at its first use.
    pub(super) fn stream(&mut self, line: TraceLine, id: u32) -> usize {
        if let Some(&stream) = self.process(line.process).streams.get(&id) {
            return stream;
        }
        let spare = self.device(line.device_key()).spare_chains.pop();
        let chain = spare.unwrap_or_else(|| self.new_chain());
        let stream = self.add_stream(line.device_key(), (id, 0), chain);
        self.device(line.device_key()).streams.insert(stream);
        self.process(line.process).streams.insert(id, stream);
        stream
    }

    fn work_regions(&self, line: TraceLine) -> Result<Vec<Region>> {
        let Action::Work {
            ranges,
            member,
            peers,
            ..
        } = &line.record.action
        else {
            return Ok(Vec::new());
        };
        let mut regions = self.regions(line.process, ranges, false)?;
        if let (Some(member), Some(Peers::Remote { peer, ranges })) = (member, peers)
            && let Some((process, _)) = self.peers.device_of(Member {
                rank: *peer,
                ..*member
            })
        {
            regions.extend(self.regions(process, ranges, true)?);
        }
        Ok(regions)
    }

    pub(super) fn enqueue(&mut self, line: TraceLine<'a>, id: u32) -> Result<()> {
        let stream = self.stream(line, id);
        let regions = self.work_regions(line)?;
        let device_key = self.streams[stream].device_key;
        let mut earlier = vec![self.host_node(line, &[device_key], &[])];
        if let Action::Wait { event, .. } = line.record.action {
            match self.process(line.process).events.get(&event).copied() {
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
                    regions,
                });
                Event::Captured(capture)
            }
            None => Event::Recorded(
                device_key,
                self.add_stream_call(stream, line, None, &earlier, &regions),
            ),
        };
        if let Action::Record { event, .. } = line.record.action {
            self.process(line.process).events.insert(event, state);
        }
        Ok(())
    }

    /// Puts a call on a stream, after `earlier`. Returns the node at which it ends.
    fn add_stream_call(
        &mut self,
        stream: usize,
        line: TraceLine<'a>,
        replay: Option<&'a Record>,
        earlier: &[Node],
        regions: &[Region],
    ) -> Node {
        let Stream {
            device_key,
            chain,
            last,
            name,
            ..
        } = self.streams[stream];
        let call = self.call(
            Lane {
                device_key,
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
            } => self.add_peer_op(*member, peers, call, start),
            _ => (start, start),
        };
        self.step(start).starts = Some(call);
        self.step(end).ends = Some(call);
        let epoch = |node: Node| Epoch {
            chain,
            tick: node + 1,
        };
        self.step(start).epoch = Some(epoch(start));
        self.step(end).epoch = Some(epoch(end));
        self.add_uses(line.process, start, call, epoch(over), regions);
        if let (Action::Work { peers: None, .. }, Some(task)) =
            (&line.record.action, line.record.task)
        {
            self.streams[stream].tasks.insert(task, end);
        }
        self.streams[stream].is_one_sided |= regions.iter().any(|region| region.remote);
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

    pub(super) fn begin_capture(&mut self, line: TraceLine, id: u32) {
        let stream = self.stream(line, id);
        self.captures.push(Capture::default());
        self.enter_capture(stream, self.captures.len() - 1);
    }

    pub(super) fn end_capture(&mut self, line: TraceLine, id: u32, graph: u64) {
        let stream = self.stream(line, id);
        if let Some((capture, _)) = self.streams[stream].capture {
            let Capture { streams, calls } = std::mem::take(&mut self.captures[capture]);
            streams
                .iter()
                .for_each(|&it| self.streams[it].capture = None);
            self.process(line.process)
                .graphs
                .insert(graph, calls.into());
        }
    }

    /// The stream that runs a branch of the graphs which `stream` replays.
    fn branch(&mut self, stream: usize, branch: usize) -> usize {
        while self.streams[stream].branches.len() < branch {
            let Stream {
                device_key,
                name,
                ref branches,
                ..
            } = self.streams[stream];
            let name = (name.0, branches.len() as u32 + 1);
            let chain = self.new_chain();
            let side = self.add_stream(device_key, name, chain);
            self.streams[stream].branches.push(side);
        }
        branch
            .checked_sub(1)
            .map_or(stream, |it| self.streams[stream].branches[it])
    }

    pub(super) fn replay(&mut self, line: TraceLine<'a>, id: u32, graph: u64) -> Result<()> {
        let stream = self.stream(line, id);
        let issued = self.host_node(line, &[self.streams[stream].device_key], &[]);
        let start = self.add_stream_call(stream, line, None, &[issued], &[]);
        let calls = self.process(line.process).graphs.get(&graph).cloned();
        let mut events = HashMap::new();
        let mut ends = vec![start];
        for captured in calls.iter().flat_map(|calls| calls.iter()) {
            let mut earlier = vec![start];
            if let Action::Wait { event, .. } = captured.line.record.action {
                let outside = match self.process(line.process).events.get(&event) {
                    Some(&Event::Recorded(_, node)) => Some(node),
                    _ => None,
                };
                earlier.extend(events.get(&event).copied().or(outside));
            }
            let branch = self.branch(stream, captured.branch);
            let end = self.add_stream_call(
                branch,
                captured.line,
                Some(line.record),
                &earlier,
                &captured.regions,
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
