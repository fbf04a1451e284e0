//! What HCCL does differently when a communicator's ranks are on several servers.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

use cann_sys::*;

use super::{Communicator, invalid, unsupported, variables};
use crate::{
    engine::Kind,
    entry::{Bind, Out},
    error::{Fail, Result},
    faults,
    platform::{Chip, Release, Topology},
    settings::settings,
};

const STRICT: u64 = 2;
/// The cards in one mesh of an A2 server.
const MESH: u32 = 8;
/// A header of four words, and the protocol.
static HCCS_LINK: [u32; 5] = [0; 5];
static PCIE_LINK: [u32; 5] = [0, 0, 0, 0, 2];

pub(super) fn install(api: &mut Api) {
    api.HcclRankGraphGetLinks(links);
    api.HcclRankGraphGetRanksByLayer(ranks_by_layer);
}

/// How a communicator's ranks are divided among servers.
pub(super) struct Layout {
    /// The ranks on this rank's server.
    own_server: Vec<u32>,
    /// By rank, the physical id.
    pub(super) cards: Vec<u32>,
    /// Whether some server's ranks are not consecutive, or on A2 its upper 8 cards are not last.
    is_interleaved: bool,
    /// Whether all meshes, which are a server's groups of 8 cards, have equally many ranks.
    has_even_meshes: bool,
    /// Whether this rank is the only one on its mesh.
    is_alone: bool,
}

impl Layout {
    pub(super) fn of(topology: &Topology, cards: Vec<u32>, rank: u32) -> Self {
        let runs = || topology.servers.chunk_by(|a, b| a == b);
        let servers: HashSet<_> = topology.servers.iter().collect();
        let own_server = topology.beside(rank);
        let returns_to_lower_mesh = |next: usize| {
            topology.servers[next - 1] == topology.servers[next]
                && cards[next - 1] / MESH > cards[next] / MESH
        };
        let is_on_own_mesh =
            |&&peer: &&u32| cards[peer as usize] / MESH == cards[rank as usize] / MESH;
        let meshes = topology
            .servers
            .iter()
            .zip(cards.iter().map(|card| card / MESH));
        Self {
            has_even_meshes: are_equally_common(meshes),
            is_interleaved: runs().count() > servers.len()
                || (settings().chip == Chip::A2 && (1..cards.len()).any(returns_to_lower_mesh)),
            is_alone: own_server.iter().filter(is_on_own_mesh).count() == 1,
            own_server,
            cards,
        }
    }

    /// Whether a send or a batch of `rank` reaches `peer` over RoCE.
    pub(super) fn uses_roce(&self, topology: &Topology, rank: usize, peer: usize) -> bool {
        let pods = &topology.super_pods;
        if !pods.is_empty() {
            return pods[peer] != pods[rank];
        }
        let crosses_meshes =
            settings().chip == Chip::A2 && self.cards[peer] / MESH != self.cards[rank] / MESH;
        topology.servers[peer] != topology.servers[rank]
            || (crosses_meshes && (!self.has_even_meshes || forces_roce()))
    }
}

fn forces_roce() -> bool {
    variables::at_init().is_ok_and(|variables| variables.forces_roce)
}

/// Within one A2 server, PCIe joins only card `i` and card `i + 8`. HCCL does not check a pair, which
/// it takes for two cards without HCCS.
pub(super) fn require_paired_cards(topology: &Topology, cards: &[u32]) -> Result {
    let (lower, upper): (Vec<u32>, Vec<u32>) = cards.iter().partition(|&&card| card < MESH);
    let is_paired =
        lower.len() == upper.len() && lower.iter().all(|card| upper.contains(&(card + MESH)));
    // More than 16 cards stand for several servers.
    let is_one_server = topology.is_one_server() && upper.iter().all(|&card| card < 2 * MESH);
    let spans_meshes = !lower.is_empty() && !upper.is_empty() && cards.len() > 2;
    if settings().chip == Chip::A2 && is_one_server && spans_meshes && !is_paired && !forces_roce()
    {
        return Err(unsupported(format!(
            "EI0010: the cards {lower:?} and {upper:?} of one server are not in pairs 8 apart"
        )));
    }
    Ok(())
}

/// Whether each value occurs equally often.
fn are_equally_common<T: Eq + Hash>(values: impl IntoIterator<Item = T>) -> bool {
    let mut counts = HashMap::<_, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts.values().min() == counts.values().max()
}

fn ranks_by_layer(comm: HcclComm, layer: u32, ranks: Out<*mut u32>, count: Out<u32>) -> Result {
    let communicator = Communicator::get(comm)?;
    if layer != 0 {
        return Err(unsupported("the mock has only layer 0, the server"));
    }
    let own_server = &communicator.layout.own_server;
    ranks.put(own_server.as_ptr().cast_mut())?;
    count.put(own_server.len() as u32)
}

/// Gives only the start of a link, up to its protocol. Between the meshes of an A2 server, HCCL
/// goes by the ranks where it means the cards.
fn links(
    comm: HcclComm,
    layer: u32,
    from: u32,
    to: u32,
    links: Out<*mut CommLink>,
    count: Out<u32>,
) -> Result {
    let communicator = Communicator::get(comm)?;
    if layer != 0 {
        return Err(unsupported("the mock has only layer 0, the server"));
    }
    let place = |rank: u32| -> Result<_> {
        let card = communicator.layout.cards.get(rank as usize);
        let card = card.ok_or_else(|| invalid(format!("there is no rank {rank}")))?;
        Ok((communicator.topology.servers[rank as usize], *card >= MESH))
    };
    let (server, mesh) = place(from)?;
    let (other_server, other_mesh) = place(to)?;
    let is_near = settings().chip != Chip::A2 || mesh == other_mesh || from % MESH == to % MESH;
    let link = if mesh == other_mesh && !faults::links_are_pcie() {
        &HCCS_LINK
    } else {
        &PCIE_LINK
    };
    links.put(link.as_ptr().cast_mut().cast())?;
    count.put((server == other_server && is_near).into())
}

impl Communicator {
    /// HCCL takes such a group, and then places each rank's part by its server and its position
    /// there.
    #[inline]
    pub(super) fn require_consecutive_ranks(&self) -> Result {
        if !self.layout.is_interleaved || settings().chip == Chip::A950 {
            return Ok(());
        }
        Err(invalid(format!(
            "the ranks of {} are on the servers {:?} and the cards {:?}, and HCCL would give wrong \
             results with no error; give each server consecutive ranks, on A2 from its lower 8 \
             cards first",
            self.comm, self.topology.servers, self.layout.cards
        )))
    }

    #[inline]
    pub(super) fn require_determinism_is_possible(&self, kind: Kind) -> Result {
        let is_alone = self.layout.is_alone && self.comm.size > 1;
        let lacks_mesh = is_alone && settings().release == Release::V8_5;
        let is_refused = (!self.layout.has_even_meshes || lacks_mesh)
            && !self.layout.is_interleaved
            && self
                .comm
                .options
                .connect
                .as_ref()
                .is_some_and(|it| it.determinism == STRICT)
            && settings().chip == Chip::A2
            && matches!(kind, Kind::AllReduce | Kind::ReduceScatter);
        if is_refused {
            return Err(unsupported(
                "strict determinism needs equally many ranks on each server, and on each half of \
                 one with 16 cards, and on CANN 8.5 more than one",
            ));
        }
        Ok(())
    }

    /// Between the meshes of an A2 server, HCCL enables peer access only for cards that are 8 apart,
    /// or that are the group's only two there.
    #[inline]
    pub(super) fn require_peer_access(&self, peer: u32) -> Result {
        let layout = &self.layout;
        let rank = self.comm.rank as usize;
        let cards = [layout.cards[rank], layout.cards[peer as usize]];
        let is_unreachable = cards[0] / MESH + cards[1] / MESH == 1
            && cards[0] % MESH != cards[1] % MESH
            && settings().chip == Chip::A2
            && layout.own_server.len() > 2
            && !layout.uses_roce(&self.topology, rank, peer as usize);
        if is_unreachable {
            let message = format!("the cards {cards:?} of one server have no peer access");
            return Err(Fail::hccl(HcclResult::HCCL_E_INTERNAL, message));
        }
        Ok(())
    }

    /// On A2, HCCL's only algorithms for these take all meshes of 8 cards to have equally many ranks.
    #[inline]
    pub(super) fn require_even_meshes(&self, kind: Kind) -> Result {
        let is_uneven = matches!(kind, Kind::AllGatherV | Kind::ReduceScatterV);
        if !is_uneven || self.layout.has_even_meshes || settings().chip != Chip::A2 {
            return Ok(());
        }
        Err(Fail::hccl(
            HcclResult::HCCL_E_INTERNAL,
            "the meshes of 8 cards have unequal numbers of ranks",
        ))
    }

    /// CANN 8.5 and 9.0 give all members of a rank table's sub-group the first one's super pod. This
    /// is the code of 9.0 for pods of unequal size. With others, it is a later call that fails.
    pub(super) fn require_one_super_pod(&self, members: &[u32]) -> Result {
        let pod = |member: &u32| self.topology.super_pods.get(*member as usize);
        if members.iter().all(|member| pod(member) == pod(&members[0]))
            || !matches!(settings().release, Release::V8_5 | Release::V9_0)
        {
            return Ok(());
        }
        let message = format!(
            "the ranks {members:?} are in several super pods, which HCCL would take for one"
        );
        Err(Fail::hccl(HcclResult::HCCL_E_INTERNAL, message))
    }

    /// Unless HCCS joins all cards of an A2 group, the host first gathers the counts of an uneven
    /// all-to-all. That blocks as a first call does. A capture cannot wait, and avoids it only in a
    /// small group whose ranks all reach each other.
    pub(super) fn gather_counts(&self, is_captured: bool) -> Result {
        let is_pcie = settings().chip == Chip::A2 && faults::links_are_pcie();
        if !(self.copies_whole_buffers() || is_pcie) || self.comm.options.on_ai_cpu {
            return Ok(());
        }
        if !is_captured {
            self.comm.disconnect(Kind::AlltoAllV);
            return Ok(());
        }
        let size = self.comm.size;
        let servers = HashSet::<&u32>::from_iter(&self.topology.servers).len();
        if size > 64 || servers > 8 || (servers == 1 && size > 2 && !forces_roce()) {
            let message = "HCCL would wait for the ranks' counts, which a capture does not allow";
            return Err(Fail::hccl(HcclResult::HCCL_E_RUNTIME, message));
        }
        Ok(())
    }

    /// Whether an uneven all-to-all may move its buffers through the staging buffer as a whole,
    /// with the gaps between their parts. Only a full mesh of HCCS links avoids that.
    pub(super) fn copies_whole_buffers(&self) -> bool {
        let mut meshes = self.layout.cards.iter().map(|card| card / MESH);
        let first = meshes.next();
        settings().chip == Chip::A2
            && (!self.topology.is_one_server() || meshes.any(|mesh| Some(mesh) != first))
    }
}
