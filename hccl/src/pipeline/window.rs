//! The memory that peers write, and the links by which they may do so one-sidedly.

use std::sync::Arc;

use super::{require_device, require_rank};
use crate::{
    Comm, Error, ErrorKind, Event, Result, SharedBuffer, Stream,
    link::{Extent, Link, LinkBuilder, Region, RemoteRegion},
};
use acl::internal::prelude::*;

const IN: &str = "pipeline window in";
const OUT: &str = "pipeline window out";

/// A rank's two windows: writes go from its out window to a peer's in window.
///
/// A peer's window is named by a rank and an offset, as in a [`Write`](super::Write). Clones share
/// the memory.
#[derive(Clone, Debug)]
pub struct Windows {
    inbound: SharedBuffer<u8>,
    outbound: SharedBuffer<u8>,
}

impl Windows {
    /// Allocates two windows of `byte_len` zeros each. It blocks until `stream` has cleared them.
    #[doc(alias = "winSize")]
    pub fn new(stream: &Stream, byte_len: usize) -> Result<Self> {
        if byte_len == 0 {
            return Err(Error::invalid("a window needs at least one byte"));
        }
        let window = || {
            let mut window = stream.device().alloc_aligned(byte_len)?;
            stream.fill_bytes(&mut window, 0).map(|()| window)
        };
        let inbound = window()?;
        let outbound = window()?;
        stream.synchronize()?;
        Ok(Self { inbound, outbound })
    }

    /// The in window, which peers write.
    #[doc(alias = "GetWindowsInAddr")]
    pub fn inbound(&self) -> &SharedBuffer<u8> {
        &self.inbound
    }

    /// The out window, which this rank fills for [`batch_write`](super::Pipeline::batch_write).
    #[doc(alias = "GetWindowsOutAddr")]
    pub fn outbound(&self) -> &SharedBuffer<u8> {
        &self.outbound
    }

    /// The number of bytes in each.
    pub fn byte_len(&self) -> usize {
        self.inbound.len()
    }

    /// Registers both windows, and adds them to the links that `builder` makes, for
    /// [`Builder::with_link`](super::Builder::with_link). A link takes one pair of windows.
    pub fn expose(&self, builder: LinkBuilder) -> Result<LinkBuilder> {
        Ok(builder
            .with_region(&Region::register(IN, &self.inbound)?)
            .with_region(&Region::register(OUT, &self.outbound)?))
    }
}

/// A link that writes from this rank's out window to a peer's in window.
#[derive(Debug)]
pub(super) struct WindowLink {
    link: Arc<Link>,
    source: SharedBuffer<u8>,
    target: RemoteRegion,
}

impl WindowLink {
    pub(super) fn new(
        comm: &Comm,
        windows: Option<&Windows>,
        peer: usize,
        link: Arc<Link>,
    ) -> Result<Self> {
        let windows = windows.ok_or_else(no_windows_error)?;
        require_rank(peer, comm.size())?;
        if peer == comm.rank() {
            let message = "a rank writes its own window by a copy; give links to the others only";
            return Err(Error::invalid(message));
        }
        require_device("the link", link.device(), comm.device())?;
        let unexposed = |error: Error| match error.kind() {
            ErrorKind::InvalidInput => {
                error.with_hint("make both ends of the link from `Windows::expose`")
            }
            _ => error,
        };
        let target = link.remote_region(IN).map_err(unexposed)?;
        if target.byte_len() != windows.byte_len() {
            return Err(window_size_error(
                peer,
                target.byte_len(),
                windows.byte_len(),
            ));
        }
        // An empty put makes all of its checks, so a wrong link is refused now and not in a turn.
        let source = windows.outbound.clone();
        drop(link.put(&source, &target, []).map_err(unexposed)?);
        Ok(Self {
            link,
            source,
            target,
        })
    }

    /// Queues a put behind `start`, and makes `stream` wait for it.
    pub(super) fn put(&self, extents: &[Extent], start: &Event, stream: &Stream) -> Result<()> {
        self.link.wait_event(start)?;
        let transfer = self
            .link
            .put(&self.source, &self.target, extents.iter().copied())?;
        stream.wait_event(transfer.event())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.link.check()
    }
}

pub(super) fn no_windows_error() -> Error {
    Error::invalid("the pipeline has no windows; build it `with_windows`")
}

pub(super) fn window_size_error(peer: usize, theirs: usize, ours: usize) -> Error {
    Error::invalid(format!(
        "rank {peer}'s windows hold {theirs} bytes, but this rank's {ours}; give all ranks the \
         same size"
    ))
}
