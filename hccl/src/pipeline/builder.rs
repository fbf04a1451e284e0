//! Setting a pipeline up.

use std::{borrow::BorrowMut, collections::BTreeMap, sync::Arc, time::Duration};

use super::{Pipeline, Windows, queue::CoreGuard, require_device, window::WindowLink};
use crate::{Comm, Error, Result, Stream, link::Link};
use acl::internal::prelude::*;

/// The options of a [`Pipeline`]. It stands in for the kernel's `Init` and tilings.
///
/// All ranks need the same step size, the same size of windows, and a link on all or none.
#[derive(Debug, Default)]
#[must_use]
#[doc(alias = "InitV2", alias = "SetCcTilingV2")]
pub struct Builder {
    settings: Settings,
    links: Vec<(usize, Arc<Link>)>,
    stream: Option<Stream>,
    timeout: Option<Duration>,
}

#[derive(Debug, Default)]
pub(super) struct Settings {
    pub(super) step_size: Option<usize>,
    pub(super) skips_own_block: bool,
    pub(super) queues: usize,
    pub(super) windows: Option<Windows>,
    /// By the peer's rank.
    pub(super) links: BTreeMap<usize, Arc<WindowLink>>,
}

impl Builder {
    /// Splits each turn of an [`all_to_all_v`](Pipeline::all_to_all_v) into steps of this many
    /// peers, which must divide the number of ranks. Commits, waits and queries then count steps.
    #[doc(alias = "stepSize")]
    pub fn with_step_size(mut self, peers: usize) -> Self {
        self.settings.step_size = Some(peers);
        self
    }

    /// Whether [`all_gather`](Pipeline::all_gather) and [`all_to_all`](Pipeline::all_to_all) write
    /// this rank's own block of `recv`. By default they do.
    #[doc(alias = "skipLocalRankCopy")]
    pub fn with_own_block(mut self, written: bool) -> Self {
        self.settings.skips_own_block = !written;
        self
    }

    /// Gives it the windows that [`batch_write`](Pipeline::batch_write) and
    /// [`all_to_all_v_write`](Pipeline::all_to_all_v_write) need.
    pub fn with_windows(mut self, windows: Windows) -> Self {
        self.settings.windows = Some(windows);
        self
    }

    /// Makes [`batch_write`](Pipeline::batch_write) one-sided. Add a link for each `peer` that it
    /// writes to, with both ends made from [`Windows::expose`].
    pub fn with_link(mut self, peer: usize, link: impl Into<Arc<Link>>) -> Self {
        self.links.push((peer, link.into()));
        self
    }

    /// Gives [`batch_write`](Pipeline::batch_write) this many queues. With 0, the default, there is
    /// only queue 0, and no barrier.
    #[doc(alias = "queueNum")]
    pub fn with_queues(mut self, count: usize) -> Self {
        self.settings.queues = count;
        self
    }

    /// Communicates on this stream, in place of a new one.
    pub fn with_stream(mut self, stream: Stream) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Sets the deadline of every wait on the host, in place of the stream's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Makes the pipeline, on a [`Comm`] or a `&mut Comm`. It contacts no peer.
    ///
    /// # Errors
    /// `InvalidInput` if the step size does not divide the number of ranks, if the stream, the
    /// windows or a link are of another device, or if a link does not expose windows of this size.
    pub fn build<C: BorrowMut<Comm>>(self, comm: C) -> Result<Pipeline<C>> {
        let lent: &Comm = comm.borrow();
        let core = self
            .start(lent)
            .map_err(|e| lent.state().tag_error(e.in_call("build")))?;
        Ok(Pipeline { core, comm })
    }

    fn start(mut self, comm: &Comm) -> Result<CoreGuard> {
        comm.state().check()?;
        let size = comm.size();
        if let Some(step) = self.settings.step_size
            && !size.is_multiple_of(step)
        {
            return Err(Error::invalid(format!(
                "a step size of {step} does not divide {size} ranks; use one that does, such as 1"
            )));
        }
        if let Some(windows) = &self.settings.windows {
            require_device(
                "the windows' memory",
                windows.inbound().device(),
                comm.device(),
            )?;
        }
        for (peer, link) in self.links {
            let link = WindowLink::new(comm, self.settings.windows.as_ref(), peer, link)?;
            if self.settings.links.insert(peer, link.into()).is_some() {
                return Err(Error::invalid(format!(
                    "rank {peer} has two links; give one"
                )));
            }
        }
        let stream = self.stream.map_or_else(|| comm.device().new_stream(), Ok)?;
        require_device("the stream", stream.device(), comm.device())?;
        if let Some(timeout) = self.timeout {
            stream.set_timeout_from(timeout, "`pipeline::Builder::with_timeout`");
        }
        Ok(CoreGuard::new(comm.alias(), stream, self.settings))
    }
}
