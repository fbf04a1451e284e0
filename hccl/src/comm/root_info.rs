//! The bytes by which ranks find each other.

use std::{fmt, time::Duration};

use acl::{call, internal::prelude::*};
use cann_sys::{HCCL_ROOT_INFO_BYTES, HcclRootInfo};

use super::remedy::with_remedy;
use crate::{Device, Error, Result};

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

    /// Starts HCCL's listener in this process, which must go on to join the group on `device`.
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
            Ok(Self(bytes))
        };
        device
            .detached("HcclGetRootInfo", timeout, make)
            .map_err(with_remedy)
    }

    /// Takes the bytes that another rank sent. They are HCCL's own, so that rank need not use Rust.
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

    pub(super) fn as_c(&self) -> *const HcclRootInfo {
        self.0.as_ptr().cast()
    }
}

impl fmt::Debug for RootInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RootInfo").finish_non_exhaustive()
    }
}
