//! Matches each rank's collectives, sends and receives with those of its peers.
//!
//! A collective may hold every rank until all have arrived, and a send may wait for its receive,
//! so both can deadlock. But a collective is sure to order only the ranks between which data flows.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::mem;
use std::rc::Rc;

use super::{Builder, Call, DeviceKey, TraceLine};
use crate::report::{FindingKind, Findings};
use crate::trace::dag::{Edge, Node};
use crate::trace::record::{Action, Member, Peers};

/// An operation whose counterpart is not in the trace.
pub(in crate::trace) struct UnmatchedCall {
    /// The node that cannot be reached.
    pub node: Node,
    pub start: Node,
    pub call: Rc<Call>,
    /// The first rank that is missing, in the operation's communicator.
    pub peer: u32,
    /// That rank's device, if its process was traced.
    pub device_key: Option<DeviceKey>,
    /// How the trace shows that the counterpart would not have come later.
    pub proof: Option<&'static str>,
}

/// One rank's part in a collective or a message.
#[derive(Clone)]
struct Participant {
    member: Member,
    call: Rc<Call>,
    start: Node,
    end: Node,
}

impl Participant {
    /// The arguments on which all ranks of a collective must agree, and the ranks whose data this
    /// one receives, unless those are all.
    fn collective(&self) -> (&str, Option<&[u32]>) {
        match &self.call.record.action {
            Action::Work {
                peers: Some(Peers::Collective { terms, from }),
                ..
            } => (terms, from.as_deref()),
            _ => unreachable!("only collectives are listed as such"),
        }
    }
}

/// A collective that some ranks have not called yet.
struct Collective {
    /// A node after the start of every rank's part.
    all: Node,
    by_rank: BTreeMap<u32, Participant>,
}

/// Sends or receives that have no counterpart yet, each with a description of its data.
type Unpaired = VecDeque<(Participant, String)>;

/// A message, and the two calls that disagree.
type Mismatch = (String, [Rc<Call>; 2]);

#[derive(Default)]
pub(super) struct PeerOps {
    device_keys: HashMap<Member, DeviceKey>,
    left: HashSet<Member>,
    /// Where each rank's latest operation ends. A communicator runs one at a time.
    latest: HashMap<Member, Node>,
    /// How many collectives each rank has called.
    counts: HashMap<Member, u64>,
    /// By communicator, its size and position.
    collectives: BTreeMap<(u64, u32, u64), Collective>,
    /// By communicator, sender and receiver: the sends and the receives.
    messages: BTreeMap<(u64, u32, u32), [Unpaired; 2]>,
    /// After a mismatch the later calls of those ranks are out of step. So only the first is kept,
    /// for each communicator's collectives and for each sender and receiver in it.
    mismatches: BTreeMap<(Option<(u32, u32)>, u64), Mismatch>,
    /// By communicator and rank, the process and line of a put or get whose peer had not joined.
    untraced_targets: BTreeMap<(u64, u32), (u32, usize)>,
}

impl PeerOps {
    pub fn device_of(&self, member: Member) -> Option<DeviceKey> {
        self.device_keys.get(&member).copied()
    }

    pub fn add_untraced_target(&mut self, peer: Member, line: TraceLine) {
        let target = self.untraced_targets.entry((peer.comm, peer.rank));
        target.or_insert((line.process, line.record.line));
    }

    fn compare_terms(&mut self, number: u64, collective: &Collective) {
        let mut parts = collective.by_rank.values();
        let first = parts.next().expect("a collective has a part");
        let terms = first.collective().0;
        if let Some(other) = parts.find(|other| other.collective().0 != terms) {
            let mismatch = self.mismatches.entry((None, first.member.comm));
            mismatch.or_insert_with(|| {
                let message = format!(
                    "collective {number} of a communicator is {terms} on its rank {}, but {} on \
                     its rank {}",
                    first.member.rank,
                    other.collective().0,
                    other.member.rank
                );
                (message, [first.call.clone(), other.call.clone()])
            });
        }
    }
}

impl Builder<'_> {
    pub(super) fn join(&mut self, line: TraceLine, member: Member) {
        self.peers.device_keys.insert(member, line.device_key());
        self.peers.left.remove(&member);
        self.out
            .ranks
            .entry(line.device_key())
            .or_insert(member.rank);
    }

    pub(super) fn leave(&mut self, line: TraceLine, member: Member) {
        self.peers.left.insert(member);
        // Closing a communicator waits for its work, unless the library knows that to be over.
        if !line.record.internal
            && self.process(line.process).after_internal_waits.is_some()
            && let Some(device_key) = self.peers.device_of(member)
            && let Some(latest) = self.peers.latest.get(&member).cloned()
            && latest.is_reached()
        {
            let node = self.host_node(line, &[device_key], &[]);
            self.add_internal_edge(line.process, &node);
            self.out.dag.add_edge(&latest, &node, Edge::Previous);
        }
    }

    /// Adds a collective or a batch of messages. Returns the node at which the call ends.
    pub(super) fn add_peer_op(
        &mut self,
        process: u32,
        member: Member,
        peers: &Peers,
        call: &Rc<Call>,
        start: &Node,
    ) -> Node {
        let end = self.out.dag.add([start]);
        end.step().peer_op_start = Some(start.clone());
        if let Some(earlier) = self.peers.latest.insert(member, end.clone()) {
            let edge = if self.add_internal_edge(process, start) {
                Edge::Previous
            } else {
                Edge::MayWait
            };
            self.out.dag.add_edge(&earlier, start, edge);
        }
        let part = Participant {
            member,
            call: call.clone(),
            start: start.clone(),
            end: end.clone(),
        };
        if let Peers::Messages { sends, recvs } = peers {
            for (peer, data) in sends {
                self.add_message((member.rank, *peer), 0, &part, data);
            }
            for (peer, data) in recvs {
                self.add_message((*peer, member.rank), 1, &part, data);
            }
        } else {
            self.add_collective(part);
        }
        end
    }

    fn add_collective(&mut self, part: Participant) {
        let dag = &mut self.out.dag;
        let Member { comm, rank, ranks } = part.member;
        let count = self.peers.counts.entry(part.member).or_default();
        *count += 1;
        let key = (comm, ranks, *count);
        let collective = self.peers.collectives.entry(key).or_insert_with(|| {
            let all = dag.add([]);
            dag.hold(&all);
            let by_rank = BTreeMap::new();
            Collective { all, by_rank }
        });
        let edge = part.collective().1.map_or(Edge::Order, |_| Edge::MayWait);
        dag.add_edge(&part.start, &collective.all, Edge::Order);
        dag.add_edge(&collective.all, &part.end, edge);
        collective.by_rank.insert(rank, part);
        if collective.by_rank.len() < ranks as usize {
            return;
        }
        let collective = self.peers.collectives.remove(&key).expect("it is listed");
        for part in collective.by_rank.values() {
            for source in part.collective().1.unwrap_or_default() {
                dag.add_edge(&collective.by_rank[source].start, &part.end, Edge::Order);
            }
        }
        dag.release(&collective.all);
        self.peers.compare_terms(key.2, &collective);
    }

    /// Adds a send (`side` 0) or a receive (`side` 1).
    fn add_message(&mut self, (from, to): (u32, u32), side: usize, part: &Participant, data: &str) {
        let dag = &mut self.out.dag;
        let comm = part.member.comm;
        let sides = self.peers.messages.entry((comm, from, to)).or_default();
        dag.hold(&part.end);
        sides[side].push_back((part.clone(), data.to_owned()));
        if sides[1 - side].is_empty() {
            return;
        }
        let oldest = |side: &mut Unpaired| side.pop_front().expect("neither is empty");
        let [(send, sent), (recv, received)] = sides.each_mut().map(oldest);
        dag.add_edge(&send.start, &recv.end, Edge::Order);
        dag.add_edge(&recv.start, &send.end, Edge::Order);
        dag.release(&send.end);
        dag.release(&recv.end);
        if sent != received {
            let message = format!("rank {from} sends {sent}, but rank {to} receives {received}");
            let mismatch = self.peers.mismatches.entry((Some((from, to)), comm));
            mismatch.or_insert((message, [send.call, recv.call]));
        }
    }

    fn add_unmatched(&mut self, participant: &Participant, peer: u32, node: &Node) {
        let member = Member {
            rank: peer,
            ..participant.member
        };
        let device_key = self.peers.device_of(member);
        let call = participant.call.clone();
        let failed_at = self.device(self.out.lane_of(&call).device_key).failed_at;
        let proof = if self.peers.left.contains(&member) {
            Some("it destroyed the communicator instead")
        } else {
            (device_key.is_some() && failed_at >= Some(call.record.t))
                .then_some("the wait for it failed")
        };
        self.out.unmatched_calls.push(UnmatchedCall {
            node: node.clone(),
            start: participant.start.clone(),
            call,
            peer,
            device_key,
            proof,
        });
    }

    /// Lists the calls that have no counterpart, and reports mismatches and missing records.
    pub(super) fn finish_peer_ops(&mut self, findings: &mut Findings) {
        // By communicator and rank, the calls that got that rank's data though it shows no call.
        let mut received = BTreeMap::<(u64, u32), Vec<Participant>>::new();
        let mut note_if_received = |part: &Participant, peer| {
            if part.end.step().has_succeeded {
                let parts = received.entry((part.member.comm, peer)).or_default();
                parts.push(part.clone());
            }
        };
        for ((_, ranks, number), collective) in mem::take(&mut self.peers.collectives) {
            self.peers.compare_terms(number, &collective);
            let Collective { all, by_rank } = collective;
            let peer = (0..ranks).find(|rank| !by_rank.contains_key(rank));
            let peer = peer.expect("a complete collective is not listed");
            let first = by_rank.values().next().expect("a collective has a part");
            self.add_unmatched(first, peer, &all);
            let needs_peer = |part: &&Participant| {
                let sources = part.collective().1;
                sources.is_none_or(|sources| sources.contains(&peer))
            };
            if let Some(part) = by_rank.values().find(needs_peer) {
                note_if_received(part, peer);
            }
        }
        for ((_, from, to), [sends, recvs]) in mem::take(&mut self.peers.messages) {
            for (send, _) in sends {
                self.add_unmatched(&send, to, &send.end);
            }
            for (recv, _) in recvs {
                self.add_unmatched(&recv, from, &recv.end);
                note_if_received(&recv, from);
            }
        }
        for (message, calls) in mem::take(&mut self.peers.mismatches).into_values() {
            let witness = calls.iter().map(|call| self.out.site(call)).collect();
            findings.add(FindingKind::CallMismatch, || (message, witness, None));
        }
        self.report_missing_records(received, findings);
    }

    fn report_missing_records(
        &self,
        received: BTreeMap<(u64, u32), Vec<Participant>>,
        findings: &mut Findings,
    ) {
        const REMEDY: &str = "trace every rank, and check all of their files together";
        for ((_, rank), parts) in received {
            let first = &parts[0];
            let peer = Member {
                rank,
                ..first.member
            };
            // A call is recorded just after it is queued, so a crash can lose the last one.
            let is_other_call = |part: &Participant| {
                part.member == first.member && part.call.number != first.call.number
            };
            if self.peers.device_of(peer).is_none() || parts.iter().any(is_other_call) {
                let message = format!(
                    "{} got data from rank {rank} of its communicator, whose calls are missing; \
                     {REMEDY}",
                    first.call.record.call
                );
                let witness = vec![self.out.site(&first.call)];
                findings.add(FindingKind::Incomplete, || (message, witness, None));
            }
        }
        for (&(_, rank), &(process, line)) in &self.peers.untraced_targets {
            findings.add_gaps(&[format!(
                "line {line} of {} uses the memory of rank {rank} of its link, whose calls are \
                 missing; {REMEDY}",
                self.out.processes[process as usize].name
            )]);
        }
    }
}
