//! Turns the records of all processes into one graph of steps.
//!
//! The mock cannot see locks and channels. So the calls of a thread are in order, and so are a
//! process's calls for one device, since threads that share a device have to take turns. Threads
//! on different devices are different ranks, and only what the trace shows orders them.

mod host;
mod memory;
mod names;
mod peers;
mod streams;

use std::collections::HashMap;
use std::ops::Range;

use rangemap::RangeMap;

pub(super) use memory::{Allocation, Effect, MemoryUse};
pub(super) use names::{Call, Lane};
pub(super) use peers::UnmatchedCall;

use super::dag::{Dag, Node};
use super::record::{Action, Record};
use super::{Process, Trace};
use crate::clock::Epoch;
use crate::error::{Result, bail};
use crate::report::Findings;

/// The limit on nodes, on pairs of edges, and on uses of memory. It is needed because each replay
/// of a captured graph adds all of its steps again.
const MAX_STEPS: usize = 1 << 25;

/// A process, and one of its devices.
pub(super) type DeviceKey = (u32, Option<u32>);

/// What happens at a node.
#[derive(Clone, Default)]
pub(super) struct Step {
    /// The call, if it starts here.
    pub starts: Option<u32>,
    /// The call, if it ends here.
    pub ends: Option<u32>,
    /// The point on a chain that later nodes have seen.
    pub epoch: Option<Epoch>,
    /// Positions in [`Steps::uses`]. They may begin as soon as the node is reached.
    pub uses: Range<u32>,
}

#[derive(Default)]
pub(super) struct Steps<'a> {
    pub processes: &'a [Process],
    pub dag: Dag,
    /// By node.
    pub steps: Vec<Step>,
    pub calls: Vec<Call<'a>>,
    pub lanes: Vec<Lane>,
    pub allocations: Vec<Allocation>,
    pub uses: Vec<MemoryUse>,
    pub chain_count: u32,
    /// The rank that each device has in its first communicator.
    pub ranks: HashMap<DeviceKey, u32>,
    /// For each operation with peers, the nodes at which it starts and ends.
    pub peer_ops: Vec<(Node, Node)>,
    pub unmatched_calls: Vec<UnmatchedCall>,
}

/// A record and its process.
#[derive(Clone, Copy)]
struct TraceLine<'a> {
    process: u32,
    record: &'a Record,
}

impl TraceLine<'_> {
    fn device_key(self) -> DeviceKey {
        (self.process, self.record.device)
    }
}

/// The objects of one process, as of the record that is being added.
#[derive(Default)]
struct ProcessState<'a> {
    /// Freed device memory stays until its addresses are used again.
    addresses: RangeMap<u64, u32>,
    threads: HashMap<u32, host::Thread>,
    devices: HashMap<Option<u32>, host::Device>,
    /// A node after every host call of the process so far.
    after_host_calls: Option<Node>,
    streams: HashMap<u32, usize>,
    events: HashMap<u64, streams::Event>,
    graphs: HashMap<u64, std::rc::Rc<[streams::Captured<'a>]>>,
    /// The waits that have begun and not ended, by line number. Each has its device, the node that
    /// it awaits, and its stream, if it waits for one.
    waits: HashMap<usize, (DeviceKey, Node, Option<usize>)>,
}

#[derive(Default)]
struct Builder<'a> {
    out: Steps<'a>,
    processes: Vec<ProcessState<'a>>,
    streams: Vec<streams::Stream>,
    captures: Vec<streams::Capture<'a>>,
    /// Each lane's number, and how many calls it has.
    lane_numbers: HashMap<Lane, (u32, u32)>,
    /// For each token, a node after all of its signals so far.
    tokens: HashMap<&'a str, Node>,
    peers: peers::PeerOps<'a>,
}

impl<'a> Builder<'a> {
    fn process(&mut self, process: u32) -> &mut ProcessState<'a> {
        &mut self.processes[process as usize]
    }

    fn node(&mut self, earlier: impl IntoIterator<Item = Node>) -> Node {
        self.out.steps.push(Step::default());
        self.out.dag.add(earlier)
    }

    fn step(&mut self, node: Node) -> &mut Step {
        &mut self.out.steps[node as usize]
    }

    fn new_chain(&mut self) -> u32 {
        self.out.chain_count += 1;
        self.out.chain_count - 1
    }

    fn check_limit(&self, more: usize) -> Result<()> {
        let Steps { dag, uses, .. } = &self.out;
        let nodes = dag.len();
        let edge_pairs = (dag.edge_count() + self.peers.pending_edges) / 2;
        if nodes.max(edge_pairs).max(uses.len() + more) > MAX_STEPS {
            bail!("the trace is past the limit of {MAX_STEPS} steps; record a shorter run");
        }
        Ok(())
    }

    fn add_record(&mut self, line: TraceLine<'a>) -> Result<()> {
        match &line.record.action {
            &Action::Alloc { span, memory } => self.allocate(line, span, memory),
            &Action::Free { address } => self.free(line, address),
            Action::Copy(ranges) => self.copy(line, ranges)?,
            &Action::Work { stream, .. }
            | &Action::Record { stream, .. }
            | &Action::Wait { stream, .. } => self.enqueue(line, stream)?,
            Action::Sync { .. } | Action::EndStream { .. } => self.end_wait(line),
            Action::Failure => self.failure(line),
            &Action::Join { member } => self.join(line, member),
            &Action::Leave { member } => self.leave(member),
            Action::Signal { token, stream } => self.signal(line, token, *stream),
            Action::Await { token } => self.awaited(line, token),
            &Action::Capture { stream } => self.begin_capture(line, stream),
            &Action::Graph { stream, graph } => self.end_capture(line, stream, graph),
            &Action::Replay { stream, graph } => self.replay(line, stream, graph)?,
            Action::Ran { .. } => {}
        }
        Ok(())
    }
}

impl<'a> Steps<'a> {
    /// Adds to `findings` where ranks disagree on a call.
    pub fn new(trace: &'a Trace, findings: &mut Findings) -> Result<Self> {
        let mut builder = Builder::default();
        builder.out.processes = &trace.processes;
        builder
            .processes
            .resize_with(trace.processes.len(), ProcessState::default);
        // A wait is handled twice: its beginning fixes the work that it covers, and its end orders
        // the host after that work.
        let mut by_time = Vec::with_capacity(trace.record_count);
        for (process, file) in (0..).zip(&trace.processes) {
            for record in &file.records {
                let line = TraceLine { process, record };
                if matches!(
                    record.action,
                    Action::Sync { .. } | Action::EndStream { .. }
                ) {
                    by_time.push((record.began(), true, line));
                }
                by_time.push((record.t, false, line));
            }
        }
        by_time.sort_by_key(|&(time, ..)| time);
        for (_, begins, line) in by_time {
            if begins {
                builder.begin_wait(line);
            } else {
                builder.add_record(line)?;
            }
            builder.check_limit(0)?;
        }
        builder.match_peer_ops(findings);
        Ok(builder.out)
    }
}
