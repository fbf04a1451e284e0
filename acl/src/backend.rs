//! Choosing between an installed CANN and the built-in mock.

use std::{
    fmt,
    io::{self, Write},
    path::PathBuf,
    sync::Once,
    time::Duration,
};

use cann_sys::{Api, Loaded};

use crate::{
    Error, ErrorKind, Result,
    internal::{env::variable, prelude::*},
};

/// What answers the C calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Huawei's CANN libraries.
    Real,
    /// The CPU mock.
    Mock,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Real => "real",
            Self::Mock => "mock",
        })
    }
}

/// A program's own choices for [`Runtime::init`](crate::Runtime::init). What it leaves unset, the
/// environment decides.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeConfig {
    backend: Option<Backend>,
    cann_dir: Option<PathBuf>,
    pub(crate) lccl_dir: Option<PathBuf>,
    pub(crate) timeout: Option<Duration>,
}

impl RuntimeConfig {
    /// A config with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads installed libraries, or takes the mock, whatever `HCCL_RS_BACKEND` says.
    #[must_use]
    pub fn with_backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Loads CANN from this toolkit root or library folder, and from nowhere else.
    #[must_use]
    pub fn with_cann_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.cann_dir = Some(dir.into());
        self
    }

    /// Loads LCCL from this ATB install or library folder, and from nowhere else.
    #[must_use]
    pub fn with_lccl_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.lccl_dir = Some(dir.into());
        self
    }

    /// Sets the default deadline of every wait, in place of `HCCL_RS_TIMEOUT_MS`.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// `None` stands for `auto`.
    fn backend(&self) -> Result<Option<Backend>> {
        if self.backend.is_some() || self.cann_dir.is_some() {
            return Ok(self.backend.or(Some(Backend::Real)));
        }
        let text = variable("HCCL_RS_BACKEND").map(|text| text.to_lowercase());
        match text.as_deref() {
            None | Some("auto") => Ok(None),
            Some("real") => Ok(Some(Backend::Real)),
            Some("mock") => Ok(Some(Backend::Mock)),
            Some(other) => Err(Error::invalid(format!(
                "HCCL_RS_BACKEND is {other:?}; set it to real, mock or auto"
            ))),
        }
    }

    /// The function table, and the libraries behind it unless it is built in.
    pub(crate) fn load(&self) -> Result<(Api, Option<Loaded>)> {
        let backend = self.backend()?;
        if backend == Some(Backend::Mock) {
            // A second mock would not know the memory and streams of the libraries that use this.
            if cann_sys::load::is_mock_loaded() {
                let loaded = cann_sys::load::cann(None).map_err(unavailable)?;
                if loaded.api.hcclMockVersion.is_some() {
                    return Ok((loaded.api.clone(), Some(loaded)));
                }
            }
            return Ok((built_in()?, None));
        }
        match cann_sys::load::cann(self.cann_dir.as_deref()) {
            Ok(loaded) => {
                if let (Some(_), Some(path)) = (loaded.api.hcclMockVersion, loaded.paths.first()) {
                    announce_mock(format_args!(
                        "the library {} is the mock's, not CANN's",
                        path.display()
                    ));
                }
                Ok((loaded.api.clone(), Some(loaded)))
            }
            Err(error) if backend.is_none() && error.nothing_installed() => {
                if !cfg!(feature = "mock") {
                    let hint = "to run without an NPU, enable the `mock` feature";
                    return Err(unavailable(error).with_hint(hint));
                }
                let api = built_in()?;
                announce_mock(
                    "no CANN install and no Ascend driver were found (HCCL_RS_BACKEND=mock \
                     silences this)",
                );
                Ok((api, None))
            }
            Err(error) if backend.is_none() && cfg!(feature = "mock") => {
                let hint = "to run on the mock instead, set HCCL_RS_BACKEND=mock";
                Err(unavailable(error).with_hint(hint))
            }
            Err(error) => Err(unavailable(error)),
        }
    }
}

/// Says once that the mock runs although it was not asked for. This is not a `tracing` event,
/// because a program with no subscriber must show it too.
fn announce_mock(reason: impl fmt::Display) {
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| {
        let line = format!("hccl-rs: running on the CPU mock: {reason}\n");
        let _ = io::stderr().write_all(line.as_bytes());
    });
}

pub(crate) fn unavailable(error: cann_sys::LoadError) -> Error {
    Error::new(ErrorKind::Unavailable, error.to_string())
}

#[cfg(feature = "mock")]
fn built_in() -> Result<Api> {
    hccl_mock::api().map_err(Error::invalid)
}

#[cfg(not(feature = "mock"))]
fn built_in() -> Result<Api> {
    Err(Error::new(
        ErrorKind::Unavailable,
        "the mock was chosen, but is not part of this program; enable the `mock` feature",
    ))
}
