//! Work on streams, events, and the capture and replay of graphs.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use super::{Builder, DeviceKey, Lane, TraceLine, memory::Region};
use crate::{
    error::Result,
    trace::{
        dag::Node,
        record::{Action, Member, Peers, Record},
    },
};

pub(super) struct Stream {
    pub device_key: DeviceKey,
    pub chain: u32,
    pub last: Option<Node>,
    /// Whether it has been given a put or get.
    pub is_one_sided: bool,
    /// Where each task that has yet to run ends.
    pub tasks: BTreeMap<u64, Node>,
    /// As in [`Lane::stream`].
    name: (u32, u32),
    /// The capture that it is in, and its branch there.
    capture: Option<(usize, usize)>,
    /// The streams that run the other branches of the graphs that it replays.
    branches: Vec<usize>,
}

#[derive(Clone)]
pub(super) enum Event {
    Recorded(DeviceKey, Node),
    /// Recorded in this capture. A stream that waits for it joins the capture.
    Captured(usize),
}

pub(super) struct Captured {
    record: Record,
    branch: usize,
    regions: Rc<[Region]>,
}

#[derive(Default)]
pub(super) struct Capture {
    /// The stream of each branch. It is empty once the capture has ended.
    streams: Vec<usize>,
    calls: Vec<Captured>,
}

impl Builder<'_> {
    fn add_stream(&mut self, device_key: DeviceKey, name: (u32, u32), chain: u32) -> usize {
        self.streams.push(Stream {
            device_key,
            chain,
            last: None,
            is_one_sided: false,
            tasks: BTreeMap::new(),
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

    fn work_regions(&mut self, line: TraceLine) -> Result<Vec<Region>> {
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
        if let (Some(member), Some(Peers::Remote { peer, ranges })) = (member, peers) {
            let peer = Member {
                rank: *peer,
                ..*member
            };
            match self.peers.device_of(peer) {
                Some((process, _)) => regions.extend(self.regions(process, ranges, true)?),
                None => self.peers.add_untraced_target(peer, line),
            }
        }
        Ok(regions)
    }

    /// What a kernel on the stream `id` has used, if that is not what it declared.
    fn touched_regions(&mut self, line: TraceLine, id: u32) -> Result<Option<Rc<[Region]>>> {
        let kernel = match line.record.action {
            Action::Work { kernel, .. } if line.record.is_kernel() => kernel,
            _ => return Ok(None),
        };
        let Some(ranges) = self.process(line.process).touched.remove(&(id, kernel)) else {
            return Ok(None);
        };
        Ok(Some(self.regions(line.process, &ranges, false)?.into()))
    }

    pub(super) fn enqueue(&mut self, line: TraceLine, id: u32) -> Result<()> {
        let stream = self.stream(line, id);
        let regions = match self.touched_regions(line, id)? {
            Some(regions) => regions,
            None => self.work_regions(line)?.into(),
        };
        let device_key = self.streams[stream].device_key;
        let mut earlier = vec![self.host_node(line, &[device_key], &[])];
        earlier.extend(self.queried(line));
        earlier.extend(self.waited_internally(line));
        if let Action::Wait { event, .. } = line.record.action {
            match self.process(line.process).events.get(&event).cloned() {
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
                    record: line.record.clone(),
                    branch,
                    regions,
                });
                Event::Captured(capture)
            }
            None => Event::Recorded(
                device_key,
                self.add_stream_call(stream, line, None, &earlier, regions),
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
        line: TraceLine,
        replay: Option<usize>,
        earlier: &[Node],
        regions: Rc<[Region]>,
    ) -> Node {
        let Stream {
            device_key,
            chain,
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
        let last = self.streams[stream].last.take();
        let start = self.out.dag.add(earlier.iter().chain(&last));
        let mut over = self.next_epoch(chain);
        start.step().epoch = Some(over);
        let mut end = start.clone();
        if let Action::Work {
            member: Some(member),
            peers: Some(peers @ (Peers::Collective { .. } | Peers::Messages { .. })),
            ..
        } = &line.record.action
        {
            end = self.add_peer_op(line.process, *member, peers, &call, &start);
            let epoch = self.next_epoch(chain);
            end.step().epoch = Some(epoch);
            // Once a single send has been received, the receiver knows that its buffer was read.
            if !peers.is_single_send() {
                over = epoch;
            }
        }
        start.step().starts = Some(call.clone());
        end.step().ends = Some(call);
        let stream = &mut self.streams[stream];
        if let (Action::Work { .. }, Some(task), None) =
            (&line.record.action, line.record.task, replay)
        {
            stream.tasks.insert(task, end.clone());
        }
        stream.is_one_sided |= regions.iter().any(|region| region.remote);
        stream.last = Some(end.clone());
        self.add_uses(line.process, &start, over, regions);
        end
    }

    /// The stream `id` has run its tasks up to that of `line`.
    pub(super) fn ran(&mut self, line: TraceLine, id: u32) {
        if self.out.dag.drawing.is_some() {
            self.out.task_runs.push((line.process, line.record.clone()));
        }
        let stream = self.process(line.process).streams.get(&id).copied();
        let Some((stream, task)) = stream.zip(line.record.task) else {
            return;
        };
        let device_key = self.streams[stream].device_key;
        let has_failed = self.device(device_key).failed_at.is_some();
        let tasks = &mut self.streams[stream].tasks;
        while let Some(first) = tasks.first_entry().filter(|first| *first.key() <= task) {
            let (number, end) = first.remove_entry();
            end.step().has_succeeded = number == task && !has_failed;
        }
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

    pub(super) fn replay(&mut self, line: TraceLine, id: u32, graph: u64) -> Result<()> {
        let stream = self.stream(line, id);
        let issued = self.host_node(line, &[self.streams[stream].device_key], &[]);
        let earlier = Vec::from_iter(self.queried(line).into_iter().chain([issued]));
        let start = self.add_stream_call(stream, line, None, &earlier, Rc::default());
        let calls = self.process(line.process).graphs.get(&graph).cloned();
        let mut events = HashMap::new();
        let mut ends = vec![start.clone()];
        for captured in calls.iter().flat_map(|calls| calls.iter()) {
            let mut earlier = vec![start.clone()];
            if let Action::Wait { event, .. } = captured.record.action {
                let outside = match self.process(line.process).events.get(&event) {
                    Some(Event::Recorded(_, node)) => Some(node),
                    _ => None,
                };
                earlier.extend(events.get(&event).or(outside).cloned());
            }
            let branch = self.branch(stream, captured.branch);
            let captured_line = TraceLine {
                record: &captured.record,
                ..line
            };
            let touched = self.touched_regions(captured_line, id)?;
            let end = self.add_stream_call(
                branch,
                captured_line,
                Some(line.record.line),
                &earlier,
                touched.unwrap_or_else(|| captured.regions.clone()),
            );
            if let Action::Record { event, .. } = captured.record.action {
                events.insert(event, end.clone());
            }
            ends.push(end);
            self.walk()?;
        }
        self.streams[stream].last = Some(self.out.dag.add(&ends));
        Ok(())
    }
}
