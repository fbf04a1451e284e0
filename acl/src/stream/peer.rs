//! Copies between two devices of a process: enabling access, or else going through the host.

use cann_sys::aclrtMemcpyKind as Direction;
use parking_lot::Mutex;

use super::copy::Plan;
use crate::{
    Chip, Device, Error, ErrorKind, Result, Stream,
    internal::{Deadline, prelude::*},
};

/// The most that a copy through the host holds there.
const CHUNK_BYTES: usize = 4 << 20;

/// The devices that one device has asked about, and whether it has access to their memory.
#[derive(Default)]
pub(crate) struct Peers(Mutex<Vec<(Device, bool)>>);

impl Peers {
    pub(super) fn connected(&self) -> Vec<Device> {
        let peers = self.0.lock();
        let connected = peers.iter().filter(|(_, has_access)| *has_access);
        connected.map(|(peer, _)| *peer).collect()
    }
}

impl Device {
    /// Whether streams of this device can copy from and to `peer`. Access is never disabled again,
    /// since a graph may rely on it.
    pub(super) fn connect(self, peer: Device) -> Result<bool> {
        // CANN has a separate kind of memory for peers, which our buffers are not. We assume that
        // only a 310P needs it, since its cards meet over PCIe alone.
        if self.chip() == Some(Chip::Ascend310P) {
            return Ok(false);
        }
        Ok(self.enable_access(peer)? && peer.enable_access(self)?)
    }

    fn enable_access(self, peer: Device) -> Result<bool> {
        let known = |peers: &[(Device, bool)]| peers.iter().copied().find(|it| it.0 == peer);
        if let Some((_, has_access)) = known(&self.0.peers.0.lock()) {
            return Ok(has_access);
        }
        let api = self.api();
        let own = self.c_id();
        let other = peer.c_id();
        let mut can_access = 0;
        // SAFETY: both are ids of devices, and `can_access` is valid for a write.
        let enabled = self.with_default_context(|| unsafe {
            call!(api, aclrtDeviceCanAccessPeer(&mut can_access, own, other))?;
            if can_access != 0 {
                call!(api, aclrtDeviceEnablePeerAccess(other, 0))?;
            }
            Ok(can_access != 0)
        });
        let has_access = match enabled {
            Err(error) if error.kind() == ErrorKind::Unsupported => false,
            outcome => outcome?,
        };
        let mut peers = self.0.peers.0.lock();
        if known(&peers).is_none() {
            peers.push((peer, has_access));
        }
        Ok(has_access)
    }
}

impl Stream {
    /// No stream can wait for another device's, so the host waits, and then copies.
    pub(super) fn copy_through_host(&self, plan: &Plan<'_>) -> Result<()> {
        let Plan { from, to, .. } = plan;
        let deadline = Deadline::after(self.timeout());
        if self.capture_id()?.is_some() {
            return Err(Error::invalid(format!(
                "devices {} and {} cannot reach each other's memory, so the copy goes through the \
                 host, which a graph cannot hold; do it before or after the capture",
                from.device().logical_id(),
                to.device().logical_id()
            )));
        }
        // The ends join the stream first, so that the wait covers all that a queued copy would
        // follow.
        self.enqueue_plan(plan, || Ok(()))?;
        self.synchronize()?;
        let size = to.data_type().size();
        let chunk = CHUNK_BYTES / size;
        let mut staging = vec![0u8; CHUNK_BYTES.min(to.byte_len())];
        let host = staging.as_mut_ptr().cast();
        for piece in (0..plan.pieces.count()).map(|index| plan.pieces.get(index)) {
            for start in (0..piece.len).step_by(chunk) {
                if deadline.passed() {
                    let timeout = deadline.timeout();
                    let message = format!("the copy through the host took over {timeout:?}");
                    return Err(Error::new(ErrorKind::Timeout, message)
                        .with_timeout_setting(self.core.timeout_setting(timeout)));
                }
                let bytes = chunk.min(piece.len - start) * size;
                let source = from.ptr_at(piece.from + start);
                let destination = to.ptr_at(piece.to + start);
                let down = Direction::ACL_MEMCPY_DEVICE_TO_HOST;
                let up = Direction::ACL_MEMCPY_HOST_TO_DEVICE;
                // SAFETY: a piece lies within both ends, and `staging` holds a chunk of any piece.
                unsafe {
                    from.device().copy_now(host, source, bytes, down)?;
                    to.device().copy_now(destination, host, bytes, up)?;
                }
            }
        }
        Ok(())
    }
}
