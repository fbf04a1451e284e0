//! Whether LCCL will give each rank access to its peers' cards.
//!
//! Its ranks exchange their logical device ids, and each then enables peer access to those ids in
//! its own process. If an id means another card there, or the rank's own, the init can succeed with
//! no access to the peer, whose memory the kernels then read.

use acl::internal::{env, prelude::*};
use hccl::{Device, Error, ErrorKind, Result, Runtime};
use serde::{Deserialize, Serialize};

/// The cards on each of the two boards of an Ascend 910B2C server.
const BOARD_CARDS: usize = 8;

/// A rank's device, and how its process numbers the cards.
#[derive(Serialize, Deserialize)]
pub(super) struct Placement {
    /// The logical id.
    device: usize,
    /// The card behind each logical id.
    cards: Vec<u32>,
}

impl Placement {
    pub(super) fn of(device: Device) -> Result<Self> {
        Ok(Self {
            device: device.logical_id().0,
            cards: Device::all()?.into_iter().map(card_of).collect(),
        })
    }

    fn card(&self) -> Option<u32> {
        self.cards.get(self.device).copied()
    }
}

/// CANN 8.1 cannot give a physical id. There, the list of visible devices is the best evidence.
fn card_of(device: Device) -> u32 {
    if let Ok(card) = device.physical_id() {
        return card.0;
    }
    let index = device.logical_id().0;
    let listed = env::variable("ASCEND_RT_VISIBLE_DEVICES")
        .and_then(|list| list.split([',', ' ']).nth(index)?.parse().ok());
    listed.unwrap_or(index as u32)
}

/// Checks every pair of `ranks`, which are in rank order. All ranks get the same result.
pub(super) fn check<'a>(ranks: impl IntoIterator<Item = &'a Placement>) -> Result<()> {
    let ranks = Vec::from_iter(ranks);
    let has_two_boards = Runtime::get()?.soc_name() == Some("Ascend910B2C");
    for (a, own) in ranks.iter().enumerate() {
        for (b, peer) in ranks.iter().enumerate().filter(|&(b, _)| b != a) {
            check_numbering((a, own), (b, peer))?;
            // LCCL chooses the pairs that exchange data by rank, but enables access by device id.
            if has_two_boards && are_linked(a, b) && !are_linked(own.device, peer.device) {
                return Err(unsupported(format!(
                    "ranks {a} and {b} are on devices {} and {}, which LCCL does not connect on \
                     Ascend 910B2C; keep up to 8 ranks within devices 0 to 7 or 8 to 15, put 16 \
                     ranks on the devices in order",
                    own.device, peer.device
                )));
            }
        }
    }
    Ok(())
}

/// Requires that the logical id of rank `b` means `b`'s card in the process of rank `a` too.
fn check_numbering((a, own): (usize, &Placement), (b, peer): (usize, &Placement)) -> Result<()> {
    let device = peer.device;
    let is_same_id = own.device == device;
    let is_numbered_alike = own.cards.get(device).copied() == peer.card();
    if is_numbered_alike && !is_same_id {
        return Ok(());
    }
    // On CANN 8.1, two containers with one card each also seem to have the same card.
    if is_numbered_alike && own.cards.len() > 1 {
        return Err(Error::invalid(format!(
            "ranks {a} and {b} are both on device {device}; give each its own"
        )));
    }
    Err(unsupported(format!(
        "rank {b} is on its device {device}, but in the process of rank {a} that id does not mean \
         rank {b}'s card, so LCCL would not enable access to it; let every process see all the \
         group's cards, with the same ASCEND_RT_VISIBLE_DEVICES and the same devices in its \
         container"
    )))
}

/// Each card is linked to those of its own board, and to the one in its position on the other.
fn are_linked(a: usize, b: usize) -> bool {
    a / BOARD_CARDS == b / BOARD_CARDS || a.abs_diff(b) == BOARD_CARDS
}

fn unsupported(why: String) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{why}, or use HCCL"))
}
