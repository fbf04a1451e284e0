//! The libraries that this process runs on.

use std::{ffi::CStr, fmt, path::PathBuf, ptr, time::Duration};

use cann_sys::{ACL_ERROR_REPEAT_INITIALIZE, Api, Loaded, load::Operators};
use once_cell::sync::OnceCell;

use crate::{
    Backend, Chip, Device, Error, Result, RuntimeConfig,
    backend::unavailable,
    default_timeout::DefaultTimeout,
    device::DeviceState,
    internal::prelude::*,
    status::{Status, missing},
    visible::with_visible_devices,
};

static RUNTIME: OnceCell<Runtime> = OnceCell::new();

/// Something that only some installs can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Graph capture and replay.
    Graphs,
    /// Aborting a stream.
    StreamAbort,
    /// Asking a communicator for a failure of its queued work.
    AsyncErrors,
    /// Converting between logical and physical device ids.
    PhysicalIds,
    /// One-sided put and get.
    OneSided,
    /// Tagged messaging through `libhccd.so`. Messaging over TCP needs no feature.
    Hccd,
    /// LCCL, through `liblcal.so`.
    Lccl,
}

impl Feature {
    /// Every feature that this version knows.
    pub const ALL: &[Self] = &[
        Self::Graphs,
        Self::StreamAbort,
        Self::AsyncErrors,
        Self::PhysicalIds,
        Self::OneSided,
        Self::Hccd,
        Self::Lccl,
    ];
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Graphs => "graphs",
            Self::StreamAbort => "stream-abort",
            Self::AsyncErrors => "async-errors",
            Self::PhysicalIds => "physical-ids",
            Self::OneSided => "one-sided",
            Self::Hccd => "hccd",
            Self::Lccl => "lccl",
        })
    }
}

/// The libraries that this process runs on: loaded on first use, and never unloaded or finalised.
///
/// Most programs never name it. An ACL that another library has initialised is accepted.
pub struct Runtime {
    config: RuntimeConfig,
    api: &'static Api,
    /// `None` for the built-in mock.
    cann: Option<Loaded>,
    release: Option<String>,
    soc_name: Option<String>,
    chip: Option<Chip>,
    timeout: &'static DefaultTimeout,
    devices: Result<Vec<DeviceState>>,
    hccd: OnceCell<Loaded>,
    lcal: OnceCell<Loaded>,
    operators: OnceCell<Operators>,
}

impl Runtime {
    /// The runtime, which the first call loads as the environment says.
    ///
    /// `HCCL_RS_BACKEND` is `real`, `mock` or `auto`. `auto`, the default, takes the built-in mock
    /// only on a machine with no sign of CANN or of an NPU, and says so on standard error.
    ///
    /// # Errors
    /// - `Unavailable`: CANN cannot be loaded, or the mock was chosen and is not built in.
    /// - `InvalidInput`: one of our variables, or of the mock's, has a bad value.
    /// - Any other kind: CANN's own start failed.
    #[doc(alias = "aclInit")]
    pub fn get() -> Result<&'static Self> {
        RUNTIME.get_or_try_init(|| Self::load(RuntimeConfig::new()))
    }

    /// Loads the runtime as `config` says. Fails if it was already loaded with another config.
    pub fn init(config: &RuntimeConfig) -> Result<&'static Self> {
        let runtime = RUNTIME.get_or_try_init(|| Self::load(config.clone()))?;
        if runtime.config != *config {
            return Err(Error::invalid(
                "the runtime is already loaded with another config; call `Runtime::init` before \
                 anything that uses a device",
            ));
        }
        Ok(runtime)
    }

    pub(crate) fn loaded() -> Option<&'static Self> {
        RUNTIME.get()
    }

    /// What has set the default deadline. It loads nothing.
    pub(crate) fn timeout_setting() -> &'static str {
        match Self::loaded() {
            Some(runtime) => runtime.timeout.setting(),
            None => DefaultTimeout::new(None).map_or("HCCL_RS_TIMEOUT_MS", |it| it.setting()),
        }
    }

    fn load(config: RuntimeConfig) -> Result<Self> {
        let _span = tracing::info_span!(target: "hccl::acl", "load").entered();
        let timeout = DefaultTimeout::new(config.timeout)?;
        let (api, cann) = config.load()?;
        let api: &'static Api = Box::leak(Box::new(api));
        init_acl(api)?;
        let timeout = &*Box::leak(Box::new(timeout));
        let mut count = 0;
        // SAFETY: `count` is valid for a write.
        let counted = unsafe { call!(api, aclrtGetDeviceCount(&mut count)) };
        let state = |index| DeviceState::new(api, index, timeout);
        let soc_name = soc_name(api);
        let runtime = Self {
            config,
            api,
            release: cann.as_ref().map_or_else(|| api.release(), Loaded::release),
            cann,
            chip: soc_name.as_deref().and_then(Chip::of_soc),
            soc_name,
            timeout,
            devices: counted
                .map(|()| (0..count as usize).map(state).collect())
                .map_err(with_visible_devices),
            hccd: OnceCell::new(),
            lcal: OnceCell::new(),
            operators: OnceCell::new(),
        };
        tracing::info!(target: "hccl::acl", ?runtime, "loaded");
        Ok(runtime)
    }

    /// What answers the calls. The mock's `.so` files count as the mock.
    pub fn backend(&self) -> Backend {
        match self.api.hcclMockVersion {
            Some(_) => Backend::Mock,
            None => Backend::Real,
        }
    }

    /// The CANN release, such as `8.1.RC1` or `9.0.0`, if it can be told.
    pub fn release(&self) -> Option<&str> {
        self.release.as_deref()
    }

    /// The ACL and HCCL libraries that were opened. The built-in mock has none.
    pub fn paths(&self) -> &[PathBuf] {
        self.cann.as_ref().map_or(&[], |cann| &cann.paths)
    }

    /// The chip's exact name, such as `Ascend910B3`.
    #[doc(alias = "aclrtGetSocName")]
    pub fn soc_name(&self) -> Option<&str> {
        self.soc_name.as_deref()
    }

    /// The chip's family, if it is one that this version knows.
    #[inline]
    pub fn chip(&self) -> Option<Chip> {
        self.chip
    }

    /// The deadline of a wait for which no other has been set.
    ///
    /// It is [`RuntimeConfig::with_timeout`] or `HCCL_RS_TIMEOUT_MS`. Without those it is 10
    /// minutes, or 90 seconds more than the longest timeout that you have given HCCL:
    /// `HCCL_CONNECT_TIMEOUT`, `HCCL_EXEC_TIMEOUT`, or a communicator's execution timeout.
    pub fn timeout(&self) -> Duration {
        self.timeout.get()
    }

    /// The devices that this process can see. Listing them opens none.
    #[doc(alias = "aclrtGetDeviceCount")]
    pub fn devices(&'static self) -> Result<Vec<Device>> {
        Ok(self.device_states()?.iter().map(Device).collect())
    }

    pub(crate) fn device_states(&self) -> Result<&[DeviceState]> {
        self.devices.as_deref().map_err(Error::clone)
    }

    /// Whether the install has the calls for `feature`. A chip may still refuse them.
    pub fn supports(&self, feature: Feature) -> bool {
        let api = self.api;
        match feature {
            Feature::Graphs => api.aclmdlRICaptureBegin.is_some(),
            Feature::StreamAbort => {
                api.aclrtStreamAbort.is_some() && self.chip() != Some(Chip::Ascend310P)
            }
            Feature::AsyncErrors => api.HcclGetCommAsyncError.is_some(),
            Feature::PhysicalIds => api.aclrtGetPhyDevIdByLogicDevId.is_some(),
            Feature::OneSided => {
                // On Ascend 950 the calls that bind memory exist, but have no back end.
                api.HcclCommPrepare.is_some() && self.chip() != Some(Chip::Ascend950)
            }
            Feature::Hccd => self.hccd_api().is_ok_and(|api| api.HcclIsend.is_some()),
            Feature::Lccl => self.lcal_api().is_ok_and(|api| api.LcclAllReduce.is_some()),
        }
    }

    /// The libraries of operators, which the first call loads. The built-in mock has none.
    pub(crate) fn operators(&self) -> Result<Option<&Operators>> {
        let load = |cann| {
            self.operators
                .get_or_try_init(|| cann_sys::load::operators(cann))
        };
        self.cann
            .as_ref()
            .map(load)
            .transpose()
            .map_err(unavailable)
    }

    /// The table of C functions that is in use, for vendor calls of your own. A function that the
    /// install lacks is `None`. The calls go to the mock when the library's do.
    /// [`Error::check_acl`] and [`Error::check_hccl`] take their results.
    pub fn api(&self) -> &'static Api {
        self.api
    }
}

/// What `hccl` and `lccl` need of the runtime.
pub trait RuntimeExt {
    /// What [`Runtime::timeout`] gives or would give, without loading anything.
    fn expected_timeout() -> Result<Duration>;

    /// Makes the default deadline outlast a timeout of HCCL's, which `setting` has set.
    fn follow_timeout(&self, hccl_timeout: Duration, setting: &'static str);

    /// The table with libhccd's functions, which the first call loads.
    fn hccd_api(&self) -> Result<&Api>;

    /// The table with LCCL's functions, which the first call loads.
    fn lcal_api(&self) -> Result<&Api>;
}

impl RuntimeExt for Runtime {
    fn expected_timeout() -> Result<Duration> {
        match Self::loaded() {
            Some(runtime) => Ok(runtime.timeout()),
            None => Ok(DefaultTimeout::new(None)?.get()),
        }
    }

    fn follow_timeout(&self, hccl_timeout: Duration, setting: &'static str) {
        self.timeout.follow(hccl_timeout, setting);
    }

    fn hccd_api(&self) -> Result<&Api> {
        let Some(cann) = &self.cann else {
            return Ok(self.api);
        };
        let loaded = self.hccd.get_or_try_init(|| cann_sys::load::hccd(cann));
        Ok(&loaded.map_err(unavailable)?.api)
    }

    fn lcal_api(&self) -> Result<&Api> {
        if self.cann.is_none() {
            return Ok(self.api);
        }
        let dir = self.config.lccl_dir.as_deref();
        let loaded = self.lcal.get_or_try_init(|| cann_sys::load::lcal(dir));
        Ok(&loaded.map_err(unavailable)?.api)
    }
}

/// Accepts an ACL that another library has initialised. That is no failure, so its message is not
/// fetched: CANN would log an error for the fetch, since the thread may have no context.
fn init_acl(api: &Api) -> Result<()> {
    let init = api.aclInit.ok_or_else(|| missing("aclInit"))?;
    // SAFETY: a null path stands for no configuration file.
    match unsafe { init(ptr::null()) } {
        ACL_ERROR_REPEAT_INITIALIZE => Ok(()),
        // SAFETY: `api` is the table that was just loaded.
        code => unsafe { code.check(api, "aclInit") },
    }
}

fn soc_name(api: &Api) -> Option<String> {
    // SAFETY: the call takes no arguments.
    let name = unsafe { api.aclrtGetSocName?() };
    // SAFETY: the vendor returns null or a C string that is never freed.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy().into())
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("backend", &self.backend())
            .field("release", &self.release)
            .field("soc_name", &self.soc_name)
            .field("paths", &self.paths())
            .finish_non_exhaustive()
    }
}
