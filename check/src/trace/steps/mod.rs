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

use std::{collections::HashMap, rc::Rc};

use rangemap::RangeMap;

pub(super) use memory::{Allocation, Effect, Region};
pub(super) use names::{Call, Lane};
pub(super) use peers::UnmatchedCall;

use super::{
    Process, Trace,
    dag::{Dag, Drawing, Node},
    hazards::RaceDetector,
    merge::Merge,
    record::{Action, Record},
};
use crate::{
    clock::Epoch,
    error::{Result, bail},
    report::Findings,
    trace::record::Ranges,
};

/// A call takes up to two ticks of a chain, which are 32-bit numbers.
const MAX_CALLS: usize = 1 << 30;

/// A process, and one of its devices.
pub(super) type DeviceKey = (u32, Option<u32>);

/// What happens at a node.
#[derive(Default)]
pub(super) struct Step {
    /// The call, if it starts here.
    pub starts: Option<Rc<Call>>,
    /// The call, if it ends here.
    pub ends: Option<Rc<Call>>,
    /// If an operation with peers ends here, the node at which it starts.
    pub peer_op_start: Option<Node>,
    /// Whether the trace shows that the stream ran this call to its end, with no failure.
    pub has_succeeded: bool,
    /// The point on a chain that later nodes have seen.
    pub epoch: Option<Epoch>,
    /// The memory that the call may use from the moment this node is reached until the epoch.
    pub uses: Option<(Epoch, Rc<[Region]>)>,
}

impl Step {
    /// Drops what a node no longer needs once it is reached.
    pub fn forget(&mut self, keeps_calls: bool) {
        self.peer_op_start = None;
        self.uses = None;
        if !keeps_calls {
            self.starts = None;
            self.ends = None;
        }
    }
}

/// What is left when all records have been added and walked.
#[derive(Default)]
pub(super) struct Steps<'a> {
    pub processes: &'a [Process],
    pub dag: Dag,
    pub races: RaceDetector,
    pub lanes: Vec<Lane>,
    pub call_count: usize,
    /// Every call, if the graph is kept to be drawn.
    pub calls: Vec<Rc<Call>>,
    /// The `ran` records and their processes, if the graph is kept to be drawn.
    pub task_runs: Vec<(u32, Record)>,
    /// The rank that each device has in its first communicator.
    pub ranks: HashMap<DeviceKey, u32>,
    pub unmatched_calls: Vec<UnmatchedCall>,
    pub first_failure: Option<Rc<Call>>,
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
struct ProcessState {
    /// Freed device memory stays until its addresses are used again.
    addresses: RangeMap<u64, Rc<Allocation>>,
    threads: HashMap<u32, host::Thread>,
    devices: HashMap<Option<u32>, host::Device>,
    /// A node after every host call of the process so far.
    after_host_calls: Option<Node>,
    /// A node after all that a library in the process has waited for, unknown to the program.
    after_internal_waits: Option<Node>,
    streams: HashMap<u32, usize>,
    events: HashMap<u64, streams::Event>,
    graphs: HashMap<u64, Rc<[streams::Captured]>>,
    /// By stream and kernel, the ranges of a `Touched` record whose call has yet to come.
    touched: HashMap<(u32, Option<u64>), Ranges>,
    /// The waits that have begun and not ended, by line number. Each has its device, the node that
    /// it awaits, and its stream, if it waits for one.
    waits: HashMap<usize, (DeviceKey, Node, Option<usize>)>,
}

#[derive(Default)]
struct Builder<'a> {
    out: Steps<'a>,
    processes: Vec<ProcessState>,
    streams: Vec<streams::Stream>,
    captures: Vec<streams::Capture>,
    allocation_count: usize,
    /// Each chain's last tick.
    ticks: Vec<u32>,
    /// Each lane's number, and how many calls it has.
    lane_numbers: HashMap<Lane, (u32, u32)>,
    /// For each token, a node after all of its signals so far.
    tokens: HashMap<String, Option<Node>>,
    peers: peers::PeerOps,
    /// How many nodes and allocations there were when the free memory was last looked at.
    size_at_memory_check: usize,
}

impl Builder<'_> {
    fn process(&mut self, process: u32) -> &mut ProcessState {
        &mut self.processes[process as usize]
    }

    fn new_chain(&mut self) -> u32 {
        self.ticks.push(0);
        self.ticks.len() as u32 - 1
    }

    fn next_epoch(&mut self, chain: u32) -> Epoch {
        let tick = &mut self.ticks[chain as usize];
        *tick += 1;
        Epoch { chain, tick: *tick }
    }

    /// Checks all that has been added, as far as it does not wait for calls still to come.
    fn walk(&mut self) -> Result<()> {
        let Steps { dag, races, .. } = &mut self.out;
        dag.walk(|node| races.visit(node));
        races.merge_histories(dag);
        let size = dag.len() + self.allocation_count;
        if size - self.size_at_memory_check >= crate::memory::INTERVAL {
            self.size_at_memory_check = size;
            let entries = dag.live_count() + races.hazard_count() + self.streams.len();
            crate::memory::require_margin(entries)?;
        }
        if self.out.call_count > MAX_CALLS {
            bail!("the trace is past the limit of {MAX_CALLS} calls; record a shorter run");
        }
        Ok(())
    }

    fn add_record(&mut self, line: TraceLine) -> Result<()> {
        match &line.record.action {
            &Action::Alloc {
                span,
                memory,
                torch,
            } => self.allocate(line, span, memory, torch),
            &Action::Free { address } => self.free(line, address),
            Action::Copy(ranges) => self.copy(line, ranges)?,
            &Action::Work { stream, .. }
            | &Action::Record { stream, .. }
            | &Action::Wait { stream, .. } => self.enqueue(line, stream)?,
            &Action::Touched {
                stream,
                kernel,
                ref ranges,
            } => {
                let touched = &mut self.process(line.process).touched;
                touched.insert((stream, kernel), ranges.clone());
            }
            Action::Sync { .. } | Action::EndStream { .. } => self.end_wait(line),
            Action::Failure => self.failure(line),
            &Action::Join { member } => self.join(line, member),
            &Action::Leave { member } => self.leave(line, member),
            Action::Signal { token, stream } => self.signal(line, token, *stream),
            Action::Await { token } => self.awaited(line, token),
            &Action::Capture { stream } => self.begin_capture(line, stream),
            &Action::Graph { stream, graph } => self.end_capture(line, stream, graph),
            &Action::Replay { stream, graph } => self.replay(line, stream, graph)?,
            &Action::Ran { stream } => self.ran(line, stream),
            Action::Exit => {}
        }
        Ok(())
    }
}

impl<'a> Steps<'a> {
    /// Adds to `findings` where ranks disagree on a call, and which ranks' calls are missing.
    pub fn new(trace: &'a Trace, keeps_graph: bool, findings: &mut Findings) -> Result<Self> {
        let mut builder = Builder::default();
        builder.out.processes = &trace.processes;
        builder.out.dag.drawing = keeps_graph.then(Drawing::default);
        builder
            .processes
            .resize_with(trace.processes.len(), ProcessState::default);
        let mut entries = Merge::new(&trace.processes);
        while let Some(entry) = entries.next()? {
            let line = TraceLine {
                process: entry.process,
                record: &entry.record,
            };
            // A wait is handled twice: its beginning fixes the work that it covers, and its end
            // orders the host after that work.
            if entry.begins_wait {
                builder.begin_wait(line);
            } else {
                builder.add_record(line)?;
            }
            builder.walk()?;
        }
        builder.finish_peer_ops(findings);
        Ok(builder.out)
    }
}
