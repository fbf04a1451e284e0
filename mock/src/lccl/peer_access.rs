//! Which peers' memory a rank's kernels can reach.
//!
//! LCCL's init enables access to each peer's logical id, which the runtime reads in the caller's
//! own numbering. It skips an id that equals the caller's, whichever card that peer is on.

use super::internal;
use crate::{engine::Comm, error::Result, settings::settings};

/// The first peer whose card the init leaves without access. It fails, as the init does, if a
/// peer's id is no device of this process.
pub(super) fn unreachable_peer(comm: &Comm) -> Result<Option<u32>> {
    let settings = settings();
    let skips =
        |a: u32, b: u32| settings.soc == "Ascend910B2C" && a / 8 != b / 8 && a.abs_diff(b) != 8;
    let (own_device, own_card) = comm.device_and_card(comm.rank);
    let mut reachable = vec![own_card];
    for peer in 0..comm.size {
        let (device, _) = comm.device_and_card(peer);
        if device == own_device || skips(device, own_device) {
            continue;
        }
        let Some(&card) = settings.visible.get(device as usize) else {
            return Err(internal(format!(
                "rank {} cannot enable access to rank {peer}'s device {device}, which it does not \
                 see",
                comm.rank
            )));
        };
        reachable.push(card);
    }
    let mut used_peers = (0..comm.size).filter(|&peer| !skips(comm.rank, peer));
    Ok(used_peers.find(|&peer| !reachable.contains(&comm.device_and_card(peer).1)))
}
