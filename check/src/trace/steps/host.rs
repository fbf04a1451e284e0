//! Calls of the host: synchronizations, and the signals that a program declares.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::streams::Event;
use super::{Builder, Call, DeviceKey, Lane, TraceLine};
use crate::trace::dag::{Edge, Node};
use crate::trace::record::Action;

/// A signal whose token starts with this orders less than others do: only what its own thread has
/// waited for, and the puts and gets that any thread of its device has waited for.
const OWN_PREFIX: &str = "own:";

#[derive(Default)]
pub(super) struct Thread {
    last: Option<Node>,
    /// A node after all stream work that this thread has waited for.
    waited: Option<Node>,
    /// A node after all work that its queries have found finished. It is kept apart from `last`,
    /// which other threads of the device are ordered after.
    queried: Option<Node>,
    /// A node after all that a library has waited for on this thread, unknown to the program.
    waited_internally: Option<Node>,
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

impl Builder<'_> {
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
        let node = self.out.dag.add(awaited);
        let thread = self.thread(line);
        thread
            .devices
            .extend(device_keys.iter().map(|device_key| device_key.1));
        let own_last = thread.last.replace(node.clone());
        let known = [Some(node.number()), own_last.as_ref().map(Node::number)];
        if let Some(last) = &own_last {
            self.out.dag.add_edge(last, &node, Edge::Order);
        }
        for &device_key in device_keys {
            let last = self.device(device_key).last.replace(node.clone());
            if let Some(last) = last.filter(|last| !known.contains(&Some(last.number()))) {
                self.out.dag.add_edge(&last, &node, Edge::Order);
            }
        }
        node
    }

    /// A node after all work that the queries of the line's thread have found finished.
    pub(super) fn queried(&mut self, line: TraceLine) -> Option<Node> {
        self.thread(line).queried.clone()
    }

    /// If the line is a library's own, a node after all that the library has waited for on its
    /// thread.
    pub(super) fn waited_internally(&mut self, line: TraceLine) -> Option<Node> {
        let waited = self.thread(line).waited_internally.as_ref();
        waited.filter(|_| line.record.internal).cloned()
    }

    /// Tells `node` what libraries in the process have waited for, and says whether there is any.
    pub(super) fn add_internal_edge(&mut self, process: u32, node: &Node) -> bool {
        let waits = &self.processes[process as usize].after_internal_waits;
        if let Some(waits) = waits {
            self.out.dag.add_edge(waits, node, Edge::Internal);
        }
        waits.is_some()
    }

    /// Records `node` as a call of its thread, and moves the process's `after_host_calls` behind
    /// it.
    pub(super) fn host_call(
        &mut self,
        line: TraceLine,
        device_key: DeviceKey,
        node: &Node,
    ) -> Rc<Call> {
        let lane = Lane {
            device_key,
            stream: None,
            thread: Some(line.record.thread),
        };
        let call = self.call(lane, line, None);
        node.step().starts = Some(call.clone());
        node.step().ends = Some(call.clone());
        let process = &mut self.processes[line.process as usize];
        self.out.dag.extend(&mut process.after_host_calls, node);
        call
    }

    /// Notes that a library has waited for `awaited`. The program's calls are not ordered by it.
    fn add_internal_wait(&mut self, line: TraceLine, awaited: &Node) {
        let process = &mut self.processes[line.process as usize];
        let thread = process.threads.entry(line.record.thread).or_default();
        let dag = &mut self.out.dag;
        dag.extend(&mut thread.waited_internally, awaited);
        dag.extend(&mut process.after_internal_waits, awaited);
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
                (stream.device_key, stream.last.iter().cloned().collect())
            }
            Action::Sync {
                event: Some(event), ..
            } => match self.process(line.process).events.get(&event) {
                Some(Event::Recorded(device_key, node)) => (*device_key, vec![node.clone()]),
                _ => (line.device_key(), Vec::new()),
            },
            _ => {
                let streams = self.device(line.device_key()).streams.clone();
                let ends = streams
                    .iter()
                    .filter_map(|&it| self.streams[it].last.clone());
                (line.device_key(), ends.collect())
            }
        }
    }

    pub(super) fn begin_wait(&mut self, line: TraceLine) {
        let (device_key, nodes) = self.covered(line);
        let end = self.out.dag.add(&nodes);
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

    pub(super) fn end_wait(&mut self, line: TraceLine) {
        let waits = &mut self.process(line.process).waits;
        let (device_key, end, stream) = waits
            .remove(&line.record.line)
            .expect("a wait begins first");
        if line.record.internal {
            self.add_internal_wait(line, &end);
        } else {
            self.add_program_wait(line, device_key, &end, stream);
        }
        if let (Some(stream), Action::EndStream { .. }) = (stream, &line.record.action) {
            self.streams[stream].last = None;
            self.streams[stream].tasks.clear();
            let chain = self.streams[stream].chain;
            let device = self.device(device_key);
            device.streams.remove(&stream);
            // Later streams are not ordered after an internal wait, so they need another chain.
            device
                .spare_chains
                .extend((!line.record.internal).then_some(chain));
        }
    }

    fn add_program_wait(
        &mut self,
        line: TraceLine,
        device_key: DeviceKey,
        end: &Node,
        stream: Option<usize>,
    ) {
        let node = self.host_node(line, &[device_key], &[]);
        self.host_call(line, device_key, &node);
        let process = &mut self.processes[line.process as usize];
        let thread = process.threads.entry(line.record.thread).or_default();
        let dag = &mut self.out.dag;
        if line.record.is_query() {
            dag.add_edge(end, &node, Edge::Queried);
            dag.extend(&mut thread.queried, end);
        } else {
            dag.add_edge(end, &node, Edge::Order);
        }
        dag.extend(&mut thread.waited, end);
        if stream.is_some_and(|it| self.streams[it].is_one_sided) {
            let device = process.devices.entry(device_key.1).or_default();
            dag.extend(&mut device.transfers, end);
        }
    }

    pub(super) fn failure(&mut self, line: TraceLine) {
        self.device(line.device_key()).failed_at = Some(line.record.t);
        let node = self.host_node(line, &[line.device_key()], &[]);
        let call = self.host_call(line, line.device_key(), &node);
        self.out.first_failure.get_or_insert(call);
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

    /// What a signal of the program passes on.
    fn signalled(&mut self, line: TraceLine, token: &str, stream: Option<u32>) -> Vec<Node> {
        let devices = self.devices_of(line).into_iter();
        let mut known: Vec<_> = devices
            .filter_map(|device_key| self.device(device_key).last.clone())
            .collect();
        if let Some((id, task)) = stream.zip(line.record.task) {
            let stream = self.stream(line, id);
            known.extend(self.streams[stream].tasks.get(&task).cloned());
        }
        let node = self.host_node(line, &[], &known);
        self.host_call(line, line.device_key(), &node);
        let sources = if token.starts_with(OWN_PREFIX) {
            [
                self.thread(line).waited.clone(),
                self.device(line.device_key()).transfers.clone(),
            ]
        } else {
            [Some(node), self.queried(line)]
        };
        sources.into_iter().flatten().collect()
    }

    pub(super) fn signal(&mut self, line: TraceLine, token: &str, stream: Option<u32>) {
        let sources = if line.record.internal {
            Vec::from_iter(self.waited_internally(line))
        } else {
            self.signalled(line, token, stream)
        };
        let signals = self.tokens.entry(token.to_owned()).or_default();
        *signals = Some(self.out.dag.add(signals.iter().chain(&sources)));
    }

    pub(super) fn awaited(&mut self, line: TraceLine, token: &str) {
        let signals = self.tokens.get(token).cloned().flatten();
        if line.record.internal {
            if let Some(signals) = signals {
                self.add_internal_wait(line, &signals);
            }
            return;
        }
        let node = self.host_node(line, &[], signals.as_slice());
        self.host_call(line, line.device_key(), &node);
        for (process, device) in self.devices_of(line) {
            let devices = &mut self.processes[process as usize].devices;
            let device = devices.entry(device).or_default();
            self.out.dag.extend(&mut device.last, &node);
        }
    }
}
