//! Matches each rank's collectives, sends and receives with those of its peers.
//!
//! A collective may hold every rank until all have arrived, and a send may wait for its receive,
//! so both can deadlock. But a collective is sure to order only the ranks between which data flows.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Builder, DeviceKey, Steps, TraceLine};
use crate::report::{FindingKind, Findings};
use crate::trace::dag::{Edge, Node};
use crate::trace::record::{self, Member};

/// An operation whose counterpart is not in the trace.
pub(in crate::trace) struct UnmatchedCall {
    /// The node that cannot be reached.
    pub node: Node,
    pub start: Node,
    pub call: u32,
    /// The first rank that is missing, in the operation's communicator.
    pub peer: u32,
    /// That rank's device, if its process was traced.
    pub device_key: Option<DeviceKey>,
    /// How the trace shows that the counterpart would not have come later.
    pub proof: Option<&'static str>,
}

/// One rank's part in a collective or a message.
#[derive(Clone, Copy)]
struct Participant<'a> {
    member: Member,
    call: u32,
    start: Node,
    end: Node,
    terms: &'a str,
    from: Option<&'a [u32]>,
}

#[derive(Default)]
pub(super) struct PeerOps<'a> {
    device_keys: HashMap<Member, DeviceKey>,
    left: HashSet<Member>,
    /// The number of edges that `match_peer_ops` will add, beyond one for each operation.
    pub pending_edges: usize,
    /// Where each rank's latest operation ends. A communicator runs one at a time.
    latest: HashMap<Member, Node>,
    /// How many collectives each rank has called.
    counts: HashMap<Member, u64>,
    /// By communicator, its size and position, and then by rank.
    collectives: BTreeMap<(u64, u32, u64), BTreeMap<u32, Participant<'a>>>,
    /// By communicator, sender and receiver: the sends and the receives.
    messages: BTreeMap<(u64, u32, u32), [Vec<Participant<'a>>; 2]>,
}

impl PeerOps<'_> {
    pub fn device_of(&self, member: Member) -> Option<DeviceKey> {
        self.device_keys.get(&member).copied()
    }
}

fn mismatch(steps: &Steps, participants: [&Participant; 2], what: String, findings: &mut Findings) {
    findings.add(FindingKind::CallMismatch, || {
        (
            what,
            participants
                .iter()
                .map(|participant| steps.site(participant.call))
                .collect(),
            None,
        )
    });
}

impl<'a> Builder<'a> {
    pub(super) fn join(&mut self, line: TraceLine, member: Member) {
        self.peers.device_keys.insert(member, line.device_key());
        self.peers.left.remove(&member);
        self.out
            .ranks
            .entry(line.device_key())
            .or_insert(member.rank);
    }

    pub(super) fn leave(&mut self, member: Member) {
        self.peers.left.insert(member);
    }

    /// Adds a collective or a batch of messages. Returns the node at which the call ends, and the
    /// node after which its buffers are no longer in use.
    pub(super) fn add_peer_op(
        &mut self,
        member: Member,
        peers: &'a record::Peers,
        call: u32,
        start: Node,
    ) -> (Node, Node) {
        if let record::Peers::Remote { .. } = peers {
            return (start, start);
        }
        let end = self.node([start]);
        self.out.peer_ops.push((start, end));
        if let Some(earlier) = self.peers.latest.insert(member, end) {
            self.out.dag.add_edge(earlier, start, Edge::MayWait);
        }
        let participant = |terms, from| Participant {
            member,
            call,
            start,
            end,
            terms,
            from,
        };
        let Member { comm, rank, ranks } = member;
        match peers {
            record::Peers::Collective { terms, from } => {
                let count = self.peers.counts.entry(member).or_default();
                *count += 1;
                self.peers.pending_edges += from.as_ref().map_or(0, Vec::len);
                let participants = self.peers.collectives.entry((comm, ranks, *count));
                participants
                    .or_default()
                    .insert(rank, participant(terms, from.as_deref()));
            }
            record::Peers::Messages { sends, recvs } => {
                let all = &mut self.peers.messages;
                for (peer, terms) in sends {
                    all.entry((comm, rank, *peer)).or_default()[0].push(participant(terms, None));
                }
                for (peer, terms) in recvs {
                    all.entry((comm, *peer, rank)).or_default()[1].push(participant(terms, None));
                }
                self.peers.pending_edges += sends.len() + recvs.len();
                // Once a single send has been received, the receiver knows that its buffer was
                // read.
                if sends.len() == 1 && recvs.is_empty() {
                    return (end, start);
                }
            }
            record::Peers::Remote { .. } => {}
        }
        (end, end)
    }

    fn add_unmatched(&mut self, participant: &Participant, peer: u32, node: Node) {
        let member = Member {
            rank: peer,
            ..participant.member
        };
        let device_key = self.peers.device_of(member);
        let call = self.out.calls[participant.call as usize];
        let failed_at = self
            .device(self.out.lane_of(participant.call).device_key)
            .failed_at;
        let proof = if self.peers.left.contains(&member) {
            Some("it destroyed the communicator instead")
        } else {
            (device_key.is_some() && failed_at >= Some(call.record.t))
                .then_some("the wait for it failed")
        };
        self.out.dag.mark_blocked(node);
        let Participant { start, call, .. } = *participant;
        self.out.unmatched_calls.push(UnmatchedCall {
            node,
            start,
            call,
            peer,
            device_key,
            proof,
        });
    }

    /// Adds the edges between the matching calls of all ranks. After a first mismatch the later
    /// calls of those ranks are out of step, so only the first is reported.
    pub(super) fn match_peer_ops(&mut self, findings: &mut Findings) {
        let mut mismatched = HashSet::new();
        for ((comm, ranks, number), participants) in std::mem::take(&mut self.peers.collectives) {
            let all = self.node(participants.values().map(|participant| participant.start));
            let first = participants
                .values()
                .next()
                .expect("a collective has a part");
            if let Some(other) = participants
                .values()
                .find(|participant| participant.terms != first.terms)
                && mismatched.insert(comm)
            {
                let what = format!(
                    "collective {number} of a communicator is {} on its rank {}, but {} on its rank {}",
                    first.terms, first.member.rank, other.terms, other.member.rank
                );
                mismatch(&self.out, [first, other], what, findings);
            }
            if let Some(peer) = (0..ranks).find(|rank| !participants.contains_key(rank)) {
                self.add_unmatched(first, peer, all);
            }
            for participant in participants.values() {
                self.out.dag.add_edge(
                    all,
                    participant.end,
                    participant.from.map_or(Edge::Order, |_| Edge::MayWait),
                );
                for source in participant
                    .from
                    .into_iter()
                    .flatten()
                    .filter_map(|rank| participants.get(rank))
                {
                    self.out
                        .dag
                        .add_edge(source.start, participant.end, Edge::Order);
                }
            }
        }
        for ((_, from, to), [sends, recvs]) in std::mem::take(&mut self.peers.messages) {
            let pairs = || sends.iter().zip(&recvs);
            for (send, recv) in pairs() {
                self.out.dag.add_edge(send.start, recv.end, Edge::Order);
                self.out.dag.add_edge(recv.start, send.end, Edge::Order);
            }
            if let Some((send, recv)) = pairs().find(|(send, recv)| send.terms != recv.terms) {
                let what = format!(
                    "rank {from} sends {}, but rank {to} receives {}",
                    send.terms, recv.terms
                );
                mismatch(&self.out, [send, recv], what, findings);
            }
            for (participants, matched, peer) in
                [(&sends, recvs.len(), to), (&recvs, sends.len(), from)]
            {
                participants
                    .iter()
                    .skip(matched)
                    .for_each(|participant| self.add_unmatched(participant, peer, participant.end));
            }
        }
    }
}
