//! The bytes by which ranks find each other.

use std::{collections::BTreeMap, fmt, time::Duration};

use acl::{call, internal::prelude::*};
use cann_sys::{HCCL_ROOT_INFO_BYTES, HcclRootInfo};
use parking_lot::Mutex;

use super::remedy::with_remedy;
use crate::{Device, Error, Result, internal::digest};

/// What this process has done with each root info, by its digest.
static USES: Mutex<BTreeMap<u64, Uses>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Uses {
    /// How often HCCL has given these bytes. If more than once, they do not identify a listener.
    made: u32,
    has_formed_group: bool,
}

/// What the ranks of one new group need to find each other.
///
/// One rank makes it, and sends its [bytes](Self::as_bytes) to the others over any channel. Then
/// all call [`Comm::from_root_info`](crate::Comm::from_root_info). It serves one group, once.
#[derive(Clone, PartialEq, Eq)]
#[doc(alias = "HcclRootInfo", alias = "ncclUniqueId")]
pub struct RootInfo(Box<[u8; Self::LEN]>);

impl RootInfo {
    /// The number of its bytes.
    pub const LEN: usize = HCCL_ROOT_INFO_BYTES as usize;

    /// Starts HCCL's listener in this process, which must live until the group has formed.
    ///
    /// The listener waits for `HCCL_CONNECT_TIMEOUT` from now. HCCL's manual expects this process
    /// to join the group on `device`. One that only starts the ranks works too, unless
    /// `HCCL_OP_RETRY_ENABLE` is on.
    ///
    /// # Errors
    /// HCCL's error, as for a bad `HCCL_*` variable or a port that is taken, or `Timeout`.
    #[doc(alias = "HcclGetRootInfo")]
    pub fn new(device: Device) -> Result<Self> {
        Self::within(device, device.default_timeout())
    }

    pub(crate) fn within(device: Device, timeout: Duration) -> Result<Self> {
        let _span = tracing::info_span!("root_info").entered();
        let make = move || {
            let mut bytes = Box::new([0u8; Self::LEN]);
            // SAFETY: an `HcclRootInfo` is this many bytes, at any alignment.
            unsafe { call!(device.api(), HcclGetRootInfo(bytes.as_mut_ptr().cast())) }?;
            USES.lock().entry(digest(*bytes)).or_default().made += 1;
            Ok(Self(bytes))
        };
        device
            .detached("HcclGetRootInfo", timeout, make)
            .map_err(with_remedy)
    }

    /// Takes the bytes that another rank sent. They are HCCL's own, so that rank need not use Rust.
    ///
    /// # Errors
    /// `InvalidInput` unless there are exactly [`LEN`](Self::LEN) bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes = Box::<[u8]>::from(bytes).try_into();
        bytes.map(Self).map_err(|bytes: Box<[u8]>| {
            Error::invalid(format!(
                "root info is {} bytes, not {}; send all of `RootInfo::as_bytes`, unchanged",
                Self::LEN,
                bytes.len()
            ))
        })
    }

    /// The bytes to send. Whoever has them can join the group.
    pub fn as_bytes(&self) -> &[u8] {
        &*self.0
    }

    /// Fails if it has formed a group already. Its listener has then ended, and HCCL would hang.
    pub(super) fn require_unspent(&self) -> Result<()> {
        let is_spent = |uses: &Uses| uses.has_formed_group && uses.made <= 1;
        if USES
            .lock()
            .get(&digest(self.as_bytes()))
            .is_some_and(is_spent)
        {
            return Err(Error::invalid(
                "this root info has already formed a group; make a new one for each group",
            ));
        }
        Ok(())
    }

    /// Notes that the root info with this digest has formed its group.
    pub(super) fn mark_spent(digest: u64) {
        USES.lock().entry(digest).or_default().has_formed_group = true;
    }

    pub(super) fn as_c(&self) -> *const HcclRootInfo {
        self.0.as_ptr().cast()
    }
}

impl fmt::Debug for RootInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RootInfo").finish_non_exhaustive()
    }
}
