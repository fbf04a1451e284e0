//! Matches each rank's collectives, sends and receives with those of its peers.
//!
//! A collective may hold every rank until all have arrived, and a send may wait for its receive,
//! so both can deadlock. But a collective is sure to order only the ranks between which data flows.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Builder, Line, Seat, Steps};
use crate::report::{FindingKind, Findings};
use crate::trace::dag::{Node, Tie};
use crate::trace::record::{self, Member};

/// An operation whose counterpart is not in the trace.
pub(in crate::trace) struct Absence {
    /// The node that cannot be reached.
    pub node: Node,
    pub start: Node,
    pub call: u32,
    /// The first rank that is missing, in the operation's communicator.
    pub peer: u32,
    /// That rank's device, if its process was traced.
    pub seat: Option<Seat>,
    /// How the trace shows that the counterpart would not have come later.
    pub proof: Option<&'static str>,
}

/// One rank's part in a collective or a message.
#[derive(Clone, Copy)]
struct Part<'a> {
    member: Member,
    call: u32,
    start: Node,
    end: Node,
    terms: &'a str,
    from: Option<&'a [u32]>,
}

#[derive(Default)]
pub(super) struct Peers<'a> {
    seats: HashMap<Member, Seat>,
    left: HashSet<Member>,
    /// The edges that closing the meetings will add, beyond one for each.
    pub edges_due: usize,
    /// Where each rank's latest operation ends. A communicator runs one at a time.
    latest: HashMap<Member, Node>,
    /// How many collectives each rank has called.
    counts: HashMap<Member, u64>,
    /// By communicator, its size and position, and then by rank.
    collectives: BTreeMap<(u64, u32, u64), BTreeMap<u32, Part<'a>>>,
    /// By communicator, sender and receiver: the sends and the receives.
    messages: BTreeMap<(u64, u32, u32), [Vec<Part<'a>>; 2]>,
}

impl Peers<'_> {
    pub fn seat_of(&self, member: Member) -> Option<Seat> {
        self.seats.get(&member).copied()
    }
}

fn mismatch(steps: &Steps, parts: [&Part; 2], what: String, findings: &mut Findings) {
    findings.add(FindingKind::CallMismatch, || {
        (
            what,
            parts.iter().map(|part| steps.site(part.call)).collect(),
            None,
        )
    });
}

impl<'a> Builder<'a> {
    pub(super) fn join(&mut self, line: Line, member: Member) {
        self.peers.seats.insert(member, line.seat());
        self.peers.left.remove(&member);
        self.out.ranks.entry(line.seat()).or_insert(member.rank);
    }

    pub(super) fn leave(&mut self, member: Member) {
        self.peers.left.insert(member);
    }

    /// Returns the node at which the call ends, and the one whose tick ends its use of memory.
    pub(super) fn meet(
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
        self.out.meetings.push((start, end));
        if let Some(earlier) = self.peers.latest.insert(member, end) {
            self.out.dag.tie(earlier, start, Tie::Delay);
        }
        let part = |terms, from| Part {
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
                self.peers.edges_due += from.as_ref().map_or(0, Vec::len);
                let parts = self.peers.collectives.entry((comm, ranks, *count));
                parts
                    .or_default()
                    .insert(rank, part(terms, from.as_deref()));
            }
            record::Peers::Messages { sends, recvs } => {
                let all = &mut self.peers.messages;
                for (peer, terms) in sends {
                    all.entry((comm, rank, *peer)).or_default()[0].push(part(terms, None));
                }
                for (peer, terms) in recvs {
                    all.entry((comm, *peer, rank)).or_default()[1].push(part(terms, None));
                }
                self.peers.edges_due += sends.len() + recvs.len();
                // Whoever has received a lone message knows that its source has been read.
                if sends.len() == 1 && recvs.is_empty() {
                    return (end, start);
                }
            }
            record::Peers::Remote { .. } => {}
        }
        (end, end)
    }

    fn absent(&mut self, part: &Part, peer: u32, node: Node) {
        let member = Member {
            rank: peer,
            ..part.member
        };
        let (seat, call) = (
            self.peers.seat_of(member),
            self.out.calls[part.call as usize],
        );
        let failed_at = self.device(self.out.lane_of(part.call).seat).failed_at;
        let proof = if self.peers.left.contains(&member) {
            Some("it destroyed the communicator instead")
        } else {
            (seat.is_some() && failed_at >= Some(call.record.t)).then_some("the wait for it failed")
        };
        self.out.dag.starve(node);
        let Part { start, call, .. } = *part;
        self.out.absences.push(Absence {
            node,
            start,
            call,
            peer,
            seat,
            proof,
        });
    }

    /// Ties the ranks' parts together. After a first disagreement the later calls of those ranks
    /// are out of step, so only that one is reported.
    pub(super) fn close_meetings(&mut self, findings: &mut Findings) {
        let mut at_odds = HashSet::new();
        for ((comm, ranks, number), parts) in std::mem::take(&mut self.peers.collectives) {
            let all = self.node(parts.values().map(|part| part.start));
            let first = parts.values().next().expect("a collective has a part");
            if let Some(other) = parts.values().find(|part| part.terms != first.terms)
                && at_odds.insert(comm)
            {
                let what = format!(
                    "collective {number} of a communicator is {} on its rank {}, but {} on its rank {}",
                    first.terms, first.member.rank, other.terms, other.member.rank
                );
                mismatch(&self.out, [first, other], what, findings);
            }
            if let Some(peer) = (0..ranks).find(|rank| !parts.contains_key(rank)) {
                self.absent(first, peer, all);
            }
            for part in parts.values() {
                self.out
                    .dag
                    .tie(all, part.end, part.from.map_or(Tie::Order, |_| Tie::Delay));
                for source in part
                    .from
                    .into_iter()
                    .flatten()
                    .filter_map(|rank| parts.get(rank))
                {
                    self.out.dag.tie(source.start, part.end, Tie::Order);
                }
            }
        }
        for ((_, from, to), [sends, recvs]) in std::mem::take(&mut self.peers.messages) {
            let pairs = || sends.iter().zip(&recvs);
            for (send, recv) in pairs() {
                self.out.dag.tie(send.start, recv.end, Tie::Order);
                self.out.dag.tie(recv.start, send.end, Tie::Order);
            }
            if let Some((send, recv)) = pairs().find(|(send, recv)| send.terms != recv.terms) {
                let what = format!(
                    "rank {from} sends {}, but rank {to} receives {}",
                    send.terms, recv.terms
                );
                mismatch(&self.out, [send, recv], what, findings);
            }
            for (parts, matched, peer) in [(&sends, recvs.len(), to), (&recvs, sends.len(), from)] {
                parts
                    .iter()
                    .skip(matched)
                    .for_each(|part| self.absent(part, peer, part.end));
            }
        }
    }
}
