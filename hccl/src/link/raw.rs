//! The two-rank communicator under a link, with its regions bound.

use std::{ffi::CString, mem, ptr, sync::Arc, time::Duration};

use acl::{
    Device, call,
    internal::{
        Context, Deadline, InitGuard, RawHandle, VendorComm, log_failure, prelude::*, run_detached,
    },
};
use cann_sys::HcclPrepareConfig;
use parking_lot::Mutex;

use super::{LinkBuilder, Region, staging::Staging};
use crate::{
    Config, Error, Result,
    comm::{
        names::{Name, Request, Source},
        remedy::with_remedy,
    },
    ranktable::RankTable,
};

/// How much longer than a call's own timeout we wait for it, because its error says more than ours.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(2);

/// Makes `calls` under one lock for the whole process, because HCCL keeps its one-sided state in
/// global tables that it does not lock.
pub(super) fn with_global_lock<R: Send + 'static>(
    device: Device,
    what: &'static str,
    calls: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    with_global_lock_in(Context::default_of(device)?, what, calls)
}

/// Like [`with_global_lock`], with `context` current.
fn with_global_lock_in<R: Send + 'static>(
    context: &Arc<Context>,
    what: &'static str,
    calls: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    static GLOBAL_LOCK: Mutex<()> = Mutex::new(());
    context.detached(what, context.device().default_timeout(), move || {
        let _guard = GLOBAL_LOCK.lock();
        calls()
    })
}

fn config_of(options: &LinkBuilder, name: &str) -> Config {
    let mut config = Config::new().with_name(name);
    if let Some(class) = options.traffic_class {
        config = config.with_rdma_traffic_class(class);
    }
    if let Some(level) = options.service_level {
        config = config.with_rdma_service_level(level);
    }
    config
}

/// A communicator from `HcclCommInitClusterInfoMemConfig`. It takes no collective.
pub(super) struct RawComm {
    device: Device,
    /// The context in which it is made, prepared and destroyed.
    context: Arc<Context>,
    handle: RawHandle,
    /// `None` once it is destroyed.
    bound: Option<Vec<Region>>,
    name: Option<Name>,
    staging: Option<Staging>,
}

impl RawComm {
    /// Binds `regions`, which are distinct, and new staging. It does not contact the peer, who
    /// must use the same name.
    pub(super) fn new(
        options: &LinkBuilder,
        table: &RankTable,
        rank: usize,
        name: &str,
        regions: &[Region],
    ) -> Result<Self> {
        let table = table.for_hccl(rank, options.device)?;
        Self::from_text(options, &table, rank, name, regions)
    }

    /// Like [`new`](Self::new), with the text of a table that has been checked for this device.
    pub(super) fn from_text(
        options: &LinkBuilder,
        table: &str,
        rank: usize,
        name: &str,
        regions: &[Region],
    ) -> Result<Self> {
        let device = options.device;
        let api = options.device.api();
        let table = CString::new(table).map_err(Error::other)?;
        let mut config = config_of(options, name).to_c()?;
        let staging = Staging::new(device, options.staging_len())?;
        let init_guard = InitGuard::acquire(device, options.timeout)?;
        let request = Request::new(name.into(), Source::Local);
        let timeout = options.timeout;
        let context = Context::for_links(device)?;
        let mut comm = with_global_lock_in(
            &context.clone(),
            "HcclCommInitClusterInfoMemConfig",
            move || {
                let name = Name::claim(device, request, timeout)?;
                let _init_guard = init_guard;
                let mut comm = ptr::null_mut();
                // SAFETY: the table and the name end in NUL, and `comm` is valid for a write.
                unsafe {
                    call!(
                        api,
                        HcclCommInitClusterInfoMemConfig(
                            table.as_ptr(),
                            rank as u32,
                            &mut config,
                            &mut comm
                        )
                    )
                }
                .map_err(with_remedy)?;
                Ok(Self {
                    device,
                    context,
                    handle: RawHandle::new(comm),
                    bound: Some(Vec::new()),
                    name: Some(name.made()),
                    staging: None,
                })
            },
        )?;
        let regions = regions.iter().chain(staging.iter().map(|it| &it.region));
        let regions = regions.cloned().collect();
        comm.staging = staging;
        comm.bind(regions)
    }

    pub(super) fn staging(&self) -> Option<&Staging> {
        self.staging.as_ref()
    }

    fn bind(mut self, regions: Vec<Region>) -> Result<Self> {
        // Dropping a communicator or a region takes the global lock. So the closure returns both,
        // and they are dropped after it has released that lock.
        let (comm, _regions, outcome) =
            with_global_lock_in(&self.context.clone(), "HcclCommBindMem", move || {
                let outcome = regions.iter().try_for_each(|region| {
                    // SAFETY: the communicator is destroyed only after all of `bound` is unbound.
                    unsafe { region.registration().bind(self.handle) }?;
                    self.bound.get_or_insert_default().push(region.clone());
                    Ok(())
                });
                Ok((self, regions, outcome))
            })?;
        outcome.map(|()| comm)
    }

    pub(super) fn handle(&self) -> RawHandle {
        self.handle
    }

    pub(super) fn comm_context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(super) fn regions(&self) -> &[Region] {
        self.bound.as_deref().unwrap_or_default()
    }

    /// Connects to the peer, which calls this too, and exposes the bound regions to it.
    pub(super) fn prepare(
        self,
        deadline: Deadline,
        watch: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let api = self.device.api();
        let prepare = move |comm: RawHandle, seconds| {
            let full_mesh = HcclPrepareConfig::default();
            // SAFETY: the communicator is live, and the config is read only during the call.
            unsafe { call!(api, HcclCommPrepare(comm.raw(), &full_mesh, seconds)) }
        };
        let (comm, ()) = self.blocking("HcclCommPrepare", deadline, watch, prepare)?;
        Ok(comm)
    }

    /// Makes a call that waits for the peer, and takes a timeout in seconds. CANN cannot interrupt
    /// it, so when `watch` fails its thread is left behind, and destroys the communicator
    /// afterwards.
    pub(super) fn blocking<R: Send + 'static>(
        self,
        what: &'static str,
        deadline: Deadline,
        watch: impl Fn() -> Result<()>,
        call: impl FnOnce(RawHandle, i32) -> Result<R> + Send + 'static,
    ) -> Result<(Self, R)> {
        let seconds = (deadline.remaining().as_secs_f64().ceil() as i32).max(1);
        let deadline = Deadline::after(Duration::from_secs(seconds as u64) + TIMEOUT_MARGIN);
        // The communicator comes back even after a failure, so that the caller's thread destroys
        // it.
        let run = move || {
            let outcome = self.context.enter(|| call(self.handle, seconds));
            Ok((self, outcome))
        };
        let (comm, outcome) = run_detached(what, deadline, watch, run)?;
        outcome.map(|result| (comm, result))
    }
}

impl VendorComm for RawComm {
    fn is_one_sided(&self) -> bool {
        true
    }

    /// A transfer's event reports everything.
    fn async_error(&self) -> Result<()> {
        Ok(())
    }

    fn destroy(&mut self) -> Result<()> {
        let Some((bound, name)) = self.bound.take().zip(self.name.take()) else {
            return Ok(());
        };
        let api = self.device.api();
        let comm = self.handle;
        // The peer can write the regions until the communicator is destroyed. If that fails, they
        // are leaked.
        let kept = mem::ManuallyDrop::new(bound);
        let destroyed = with_global_lock_in(&self.context, "HcclCommDestroy", move || {
            for region in kept.iter() {
                region.registration().unbind(comm)?;
            }
            let hccl_name = |name: &str| CString::new(name).map_err(Error::other);
            // SAFETY: no work is queued, nothing is bound, and nothing uses `comm` again.
            name.destroy(hccl_name, || unsafe {
                call!(api, HcclCommDestroy(comm.raw()))
            })?;
            Ok(mem::ManuallyDrop::into_inner(kept))
        });
        destroyed.map(drop)
    }
}

impl Drop for RawComm {
    fn drop(&mut self) {
        log_failure("dropping a link that was being set up", self.destroy());
    }
}
