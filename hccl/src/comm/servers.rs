//! Which ranks share a server.
//!
//! HCCL's algorithms take each server's ranks to be consecutive, and no init checks that. In any
//! other group an all-gather succeeds with its parts in the wrong places, or missing. The same holds
//! for the two meshes of an Atlas A2 server with 16 cards, and there the lower must also come first.

use std::{ptr, slice};

use acl::{
    call,
    internal::{RawHandle, log_failure, prelude::*},
};

use super::rules::major_minor;
use crate::{Chip, Device, Error, ErrorKind, Result, Runtime, internal::RankInfo};

/// Layer 0 of the network is the server, except on Ascend 950.
const SERVER: u32 = 0;

/// How many servers a group is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Servers {
    Unknown,
    /// One server, within which HCCS joins all the group's cards.
    OneMesh,
    /// One server of another kind.
    One,
    Several,
}

impl Servers {
    /// Asks HCCL, and fails if the ranks on this rank's server are in an order that it mistakes.
    ///
    /// # Safety
    /// `comm` must be the valid communicator that `info` describes.
    pub(super) unsafe fn of(comm: RawHandle, info: RankInfo) -> Result<Self> {
        let api = info.device.api();
        if info.size == 1 {
            return Ok(Self::OneMesh);
        }
        if api.HcclRankGraphGetRanksByLayer.is_none()
            || !matches!(info.device.chip(), Some(Chip::A2 | Chip::A3))
        {
            return Ok(Self::Unknown);
        }
        let mut ranks = ptr::null_mut();
        let mut count = 0;
        // SAFETY: the caller vouches for the handle, and both outputs are valid for writes.
        let asked = unsafe {
            call!(
                api,
                HcclRankGraphGetRanksByLayer(comm.raw(), SERVER, &mut ranks, &mut count)
            )
        };
        if asked.is_err() || count == 0 {
            log_failure("asking HCCL for the ranks on this server", asked);
            return Ok(Self::Unknown);
        }
        // SAFETY: the communicator owns the list, and does not change it after its init.
        let mut ranks = unsafe { slice::from_raw_parts(ranks, count as usize) }.to_vec();
        ranks.sort_unstable();
        if ranks.windows(2).any(|pair| pair[0] + 1 != pair[1]) {
            return Err(Error::invalid(format!(
                "this server has the ranks {ranks:?}, and HCCL gives wrong results unless each \
                 server's are consecutive; list a sub-group's members server by server, and have \
                 a launcher fill one server first, as `srun --distribution=block` and \
                 `mpirun --map-by slot` do"
            )));
        }
        if info.device.chip() == Some(Chip::A2) {
            // SAFETY: the caller vouches for the handle.
            match unsafe { upper_mesh_by_rank(comm, info, &ranks) } {
                Ok(is_upper) => check_meshes(&ranks, &is_upper)?,
                asked => log_failure("asking HCCL for the links on this server", asked.map(drop)),
            }
        }
        // SAFETY: the caller vouches for the handle.
        let is_hccs =
            |&rank: &u32| unsafe { link(comm, info, rank - 1, rank) }.ok() == Some(Link::Hccs);
        Ok(if ranks.len() < info.size {
            Self::Several
        } else if info.device.chip() == Some(Chip::A3) || ranks[1..].iter().all(is_hccs) {
            Self::OneMesh
        } else {
            Self::One
        })
    }
}

/// The cards in one mesh of an Atlas A2 server.
const MESH: u32 = 8;
const MESH_ORDER: &str = "and on Atlas A2 HCCL gives wrong results unless cards 0 to 7 come before \
                          cards 8 to 15; number the ranks in the order of their cards";

/// What joins two cards of one server.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    None,
    Hccs,
    Other,
}

/// # Safety
/// `comm` must be the valid communicator that `info` describes.
unsafe fn link(comm: RawHandle, info: RankInfo, from: u32, to: u32) -> Result<Link> {
    /// A `CommLink` starts with a header of four words, and then its source's protocol.
    const PROTOCOL: usize = 4;
    const HCCS: u32 = 0;
    let mut links = ptr::null_mut();
    let mut count = 0;
    // SAFETY: the caller vouches for the handle, and both outputs are valid for writes.
    unsafe {
        call!(
            info.device.api(),
            HcclRankGraphGetLinks(comm.raw(), SERVER, from, to, &mut links, &mut count)
        )
    }?;
    if count == 0 {
        return Ok(Link::None);
    }
    // SAFETY: the communicator owns the list, which has a link, and that part of it is fixed.
    let protocol = unsafe { links.cast::<u32>().add(PROTOCOL).read() };
    Ok(if protocol == HCCS {
        Link::Hccs
    } else {
        Link::Other
    })
}

/// For each of `ranks`, which are those of this server and consecutive, whether it is on the upper
/// mesh. It is empty if the server is not made of meshes.
///
/// HCCL lists no link between the meshes, except for ranks that are a multiple of 8 apart.
///
/// # Safety
/// `comm` must be the valid communicator that `info` describes.
unsafe fn upper_mesh_by_rank(comm: RawHandle, info: RankInfo, ranks: &[u32]) -> Result<Vec<bool>> {
    // SAFETY: the caller vouches for the handle.
    let are_apart = |from, to| unsafe { link(comm, info, from, to) }.map(|it| it == Link::None);
    let mut differs_from_first = vec![false];
    for (index, &rank) in ranks.iter().enumerate().skip(1) {
        let differs = differs_from_first[index - 1] ^ are_apart(rank - 1, rank)?;
        // Cards that have only PCIe are all apart, which two meshes cannot explain.
        if index >= 2 && differs == differs_from_first[index - 2] && are_apart(rank - 2, rank)? {
            return Ok(Vec::new());
        }
        differs_from_first.push(differs);
    }
    let own = ranks.iter().position(|&rank| rank as usize == info.rank);
    let own = own.ok_or_else(|| Error::other("this rank is not on its own server"))?;
    let first_is_upper = (info.device.physical_id()?.0 >= MESH) ^ differs_from_first[own];
    let is_upper = |differs| first_is_upper ^ differs;
    Ok(differs_from_first.into_iter().map(is_upper).collect())
}

/// [`check_mesh_order`] for ranks of one server whose cards are not known.
fn check_meshes(ranks: &[u32], is_upper: &[bool]) -> Result<()> {
    match is_upper.windows(2).position(|pair| pair[0] && !pair[1]) {
        None => Ok(()),
        Some(index) => Err(Error::invalid(format!(
            "rank {} is on one of this server's cards 8 to 15 and the next is not, {MESH_ORDER}",
            ranks[index]
        ))),
    }
}

/// Fails if a rank on a server's lower mesh follows one on its upper. `cards` has each rank's server
/// and physical id, in rank order. `device` is any of the group's.
pub(crate) fn check_mesh_order<S: PartialEq>(
    device: Device,
    cards: impl IntoIterator<Item = (S, u32)>,
) -> Result<()> {
    if device.chip() != Some(Chip::A2) {
        return Ok(());
    }
    let cards = Vec::from_iter(cards);
    let descends =
        |pair: &[(S, u32)]| pair[0].0 == pair[1].0 && pair[0].1 / MESH > pair[1].1 / MESH;
    match cards.windows(2).position(descends) {
        None => Ok(()),
        Some(rank) => Err(Error::invalid(format!(
            "rank {rank} is on card {} and the next on card {} of one server, {MESH_ORDER}",
            cards[rank].1,
            cards[rank + 1].1
        ))),
    }
}

/// CANN 8.5 and 9.0 give all members of a rank table's sub-group the first one's super pod. The init
/// or a later call then fails on some of them. `pods` is by the parent's ranks.
pub(super) fn check_super_pods(pods: &[String], members: &[usize]) -> Result<()> {
    let runtime = Runtime::get()?;
    let release = runtime.release().and_then(major_minor);
    let pod = |member: &usize| pods.get(*member);
    if members.iter().all(|member| pod(member) == pod(&members[0]))
        || runtime.chip() != Some(Chip::A3)
        || !matches!(release, Some((8, 5) | (9, 0)))
    {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Unsupported,
        "the members are in several super pods, and HCCL takes a sub-group of a rank table's group \
         to be in one; give these ranks a rank table or a root info of their own",
    ))
}
