//! Calls of the host: synchronizations, and the signals that a program declares.

use std::collections::BTreeSet;

use super::streams::Event;
use super::{Builder, DeviceKey, Lane, TraceLine};
use crate::trace::dag::Node;
use crate::trace::record::Action;

/// A signal whose token starts with this orders less than others do: only what its own thread has
/// waited for, and the puts and gets that any thread of its device has waited for.
const OWN_PREFIX: &str = "own:";

#[derive(Default)]
pub(super) struct Thread {
    last: Option<Node>,
    /// A node after all stream work that this thread has waited for.
    waited: Option<Node>,
    devices: BTreeSet<Option<u32>>,
}

#[derive(Default)]
pub(super) struct Device {
    last: Option<Node>,
    /// The vector clock's chain for the host's own accesses to this device's memory.
    pub chain: Option<u32>,
    pub streams: BTreeSet<usize>,
    /// The chains of destroyed streams. A new stream happens after them, so it can reuse one, which
    /// keeps the clocks small.
    pub spare_chains: Vec<u32>,
    /// A node after all puts and gets that have been waited for.
    transfers: Option<Node>,
    /// When a wait last failed.
    pub failed_at: Option<u64>,
}

impl<'a> Builder<'a> {
    pub(super) fn device(&mut self, (process, device): DeviceKey) -> &mut Device {
        self.process(process).devices.entry(device).or_default()
    }

    fn thread(&mut self, line: TraceLine) -> &mut Thread {
        let threads = &mut self.process(line.process).threads;
        threads.entry(line.record.thread).or_default()
    }

    /// Adds a node after `awaited`, the thread's last call, and the last call for each device in
    /// `device_keys`.
    pub(super) fn host_node(
        &mut self,
        line: TraceLine,
        device_keys: &[DeviceKey],
        awaited: &[Node],
    ) -> Node {
        let node = self.out.dag.len() as Node;
        let thread = self.thread(line);
        thread
            .devices
            .extend(device_keys.iter().map(|device_key| device_key.1));
        let mut earlier = awaited.to_vec();
        earlier.extend(thread.last.replace(node));
        for &device_key in device_keys {
            let last = self.device(device_key).last.replace(node);
            earlier.extend(last.filter(|last| *last != node && earlier.last() != Some(last)));
        }
        self.node(earlier)
    }

    /// Records `node` as a call of its thread, and moves the process's `after_host_calls` behind
    /// it.
    pub(super) fn host_call(
        &mut self,
        line: TraceLine<'a>,
        device_key: DeviceKey,
        node: Node,
    ) -> u32 {
        let stream = None;
        let thread = Some(line.record.thread);
        let call = self.call(
            Lane {
                device_key,
                stream,
                thread,
            },
            line,
            None,
        );
        let step = self.step(node);
        step.starts = Some(call);
        step.ends = Some(call);
        let known = self.process(line.process).after_host_calls;
        self.process(line.process).after_host_calls =
            Some(self.node(known.into_iter().chain([node])));
        call
    }

    /// The device that a wait is for, and the streams' nodes that it covers as of now.
    fn covered(&mut self, line: TraceLine) -> (DeviceKey, Vec<Node>) {
        match line.record.action {
            Action::EndStream { stream }
            | Action::Sync {
                stream: Some(stream),
                ..
            } => {
                let stream = self.stream(line, stream);
                let stream = &self.streams[stream];
                (stream.device_key, stream.last.into_iter().collect())
            }
            Action::Sync {
                event: Some(event), ..
            } => match self.process(line.process).events.get(&event) {
                Some(&Event::Recorded(device_key, node)) => (device_key, vec![node]),
                _ => (line.device_key(), Vec::new()),
            },
            _ => {
                let streams = self.device(line.device_key()).streams.clone();
                let ends = streams.iter().filter_map(|&it| self.streams[it].last);
                (line.device_key(), ends.collect())
            }
        }
    }

    pub(super) fn begin_wait(&mut self, line: TraceLine) {
        let (device_key, nodes) = self.covered(line);
        let end = self.node(nodes);
        let stream = match line.record.action {
            Action::Sync {
                stream: Some(id), ..
            } => Some(self.stream(line, id)),
            Action::EndStream { stream } => self.process(line.process).streams.remove(&stream),
            _ => None,
        };
        let waits = &mut self.process(line.process).waits;
        waits.insert(line.record.line, (device_key, end, stream));
    }

    pub(super) fn end_wait(&mut self, line: TraceLine<'a>) {
        let waits = &mut self.process(line.process).waits;
        let (device_key, end, stream) = waits
            .remove(&line.record.line)
            .expect("a wait begins first");
        let node = self.host_node(line, &[device_key], &[end]);
        self.host_call(line, device_key, node);
        let waited = self.thread(line).waited;
        self.thread(line).waited = Some(self.node(waited.into_iter().chain([end])));
        if stream.is_some_and(|it| self.streams[it].is_one_sided) {
            let earlier = self.device(device_key).transfers;
            self.device(device_key).transfers = Some(self.node(earlier.into_iter().chain([end])));
        }
        if let (Some(stream), Action::EndStream { .. }) = (stream, &line.record.action) {
            let chain = self.streams[stream].chain;
            let device = self.device(device_key);
            device.streams.remove(&stream);
            device.spare_chains.push(chain);
        }
    }

    pub(super) fn failure(&mut self, line: TraceLine<'a>) {
        self.device(line.device_key()).failed_at = Some(line.record.t);
        let node = self.host_node(line, &[line.device_key()], &[]);
        self.host_call(line, line.device_key(), node);
    }

    /// The devices that a thread's signals and awaits apply to: those that it has used, or else all
    /// of its process's.
    fn devices_of(&mut self, line: TraceLine) -> Vec<DeviceKey> {
        let used = self.thread(line).devices.iter().copied();
        let mut devices: BTreeSet<_> = used.flatten().chain(line.record.device).map(Some).collect();
        if devices.is_empty() {
            devices.extend(self.process(line.process).devices.keys());
        }
        devices.into_iter().map(|it| (line.process, it)).collect()
    }

    pub(super) fn signal(&mut self, line: TraceLine<'a>, token: &'a str, stream: Option<u32>) {
        let devices = self.devices_of(line).into_iter();
        let mut known: Vec<_> = devices
            .filter_map(|device_key| self.device(device_key).last)
            .collect();
        if let Some((id, task)) = stream.zip(line.record.task) {
            let stream = self.stream(line, id);
            known.extend(self.streams[stream].tasks.get(&task));
        }
        let node = self.host_node(line, &[], &known);
        self.host_call(line, line.device_key(), node);
        let earlier = self.tokens.get(token).copied();
        let sources = if token.starts_with(OWN_PREFIX) {
            [
                self.thread(line).waited,
                self.device(line.device_key()).transfers,
            ]
        } else {
            [Some(node), None]
        };
        let all = self.node(earlier.into_iter().chain(sources.into_iter().flatten()));
        self.tokens.insert(token, all);
    }

    pub(super) fn awaited(&mut self, line: TraceLine<'a>, token: &str) {
        let signals = self.tokens.get(token).copied();
        let node = self.host_node(line, &[], signals.as_slice());
        self.host_call(line, line.device_key(), node);
        for device_key in self.devices_of(line) {
            let last = self.device(device_key).last;
            self.device(device_key).last = Some(self.node(last.into_iter().chain([node])));
        }
    }
}
