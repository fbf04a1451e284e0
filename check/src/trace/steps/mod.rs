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

pub(super) use memory::{Allocation, Effect, Use};
pub(super) use names::{Call, Lane};
pub(super) use peers::Absence;

use super::dag::{Dag, Node};
use super::record::{Action, Record};
use super::{Process, Trace};
use crate::clock::Epoch;
use crate::error::{Result, refuse};
use crate::report::Findings;

/// Nodes, pairs of edges and uses of memory each stay below this. Replays of a graph multiply its steps.
const MAX_STEPS: usize = 1 << 25;

/// A process, and one of its devices.
pub(super) type Seat = (u32, Option<u32>);

/// What happens at a node.
#[derive(Clone, Default)]
pub(super) struct Step {
    /// The call, if it starts here.
    pub starts: Option<u32>,
    /// The call, if it ends here.
    pub ends: Option<u32>,
    /// The point on a clock's lane that later nodes have seen.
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
    pub uses: Vec<Use>,
    pub clock_lanes: u32,
    /// The rank that each device has in its first communicator.
    pub ranks: HashMap<Seat, u32>,
    /// For each operation with peers, the nodes at which it starts and ends.
    pub meetings: Vec<(Node, Node)>,
    pub absences: Vec<Absence>,
}

/// A record and its process.
#[derive(Clone, Copy)]
struct Line<'a> {
    process: u32,
    record: &'a Record,
}

impl Line<'_> {
    fn seat(self) -> Seat {
        (self.process, self.record.device)
    }
}

/// What a process has made so far.
#[derive(Default)]
struct World<'a> {
    /// Freed device memory stays until its addresses are used again.
    addresses: RangeMap<u64, u32>,
    threads: HashMap<u32, host::Thread>,
    devices: HashMap<Option<u32>, host::Device>,
    /// After all that any of its threads has waited for.
    knowledge: Option<Node>,
    streams: HashMap<u32, usize>,
    events: HashMap<u64, streams::Event>,
    graphs: HashMap<u64, std::rc::Rc<[streams::Captured<'a>]>>,
    /// By line, the waits that have begun: the device, the node awaited, and the stream, if it is one.
    waits: HashMap<usize, (Seat, Node, Option<usize>)>,
}

#[derive(Default)]
struct Builder<'a> {
    out: Steps<'a>,
    worlds: Vec<World<'a>>,
    streams: Vec<streams::Stream>,
    captures: Vec<streams::Capture<'a>>,
    /// Each lane's number, and how many calls it has.
    lane_numbers: HashMap<Lane, (u32, u32)>,
    /// After every signal of the token so far.
    tokens: HashMap<&'a str, Node>,
    peers: peers::Peers<'a>,
}

impl<'a> Builder<'a> {
    fn world(&mut self, process: u32) -> &mut World<'a> {
        &mut self.worlds[process as usize]
    }

    fn node(&mut self, earlier: impl IntoIterator<Item = Node>) -> Node {
        self.out.steps.push(Step::default());
        self.out.dag.add(earlier)
    }

    fn step(&mut self, node: Node) -> &mut Step {
        &mut self.out.steps[node as usize]
    }

    fn new_clock_lane(&mut self) -> u32 {
        self.out.clock_lanes += 1;
        self.out.clock_lanes - 1
    }

    fn check_limit(&self, more: usize) -> Result<()> {
        let Steps { dag, uses, .. } = &self.out;
        if dag
            .len()
            .max((dag.edge_count() + self.peers.edges_due) / 2)
            .max(uses.len() + more)
            > MAX_STEPS
        {
            refuse!("the trace is past the limit of {MAX_STEPS} steps; record a shorter run");
        }
        Ok(())
    }

    fn take(&mut self, line: Line<'a>) -> Result<()> {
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
            .worlds
            .resize_with(trace.processes.len(), World::default);
        // A wait has two moments: what it covers is fixed when it begins.
        let mut moments = Vec::with_capacity(trace.record_count);
        for (process, file) in (0..).zip(&trace.processes) {
            for record in &file.records {
                let line = Line { process, record };
                if matches!(
                    record.action,
                    Action::Sync { .. } | Action::EndStream { .. }
                ) {
                    moments.push((record.began(), true, line));
                }
                moments.push((record.t, false, line));
            }
        }
        moments.sort_by_key(|&(time, ..)| time);
        for (_, begins, line) in moments {
            match begins {
                true => builder.begin_wait(line),
                false => builder.take(line)?,
            }
            builder.check_limit(0)?;
        }
        builder.close_meetings(findings);
        Ok(builder.out)
    }
}
