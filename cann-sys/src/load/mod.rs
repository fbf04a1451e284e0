//! Finds CANN's libraries and fills an [`Api`] from them.
//!
//! Libraries are opened by absolute path with `RTLD_NOW`, made global and never closed, so the
//! pointers stay valid for the life of the process. Opening one runs its initialisers: the
//! folders that you or the environment name are trusted as far as `LD_LIBRARY_PATH` is. The
//! link-time dummies in `devlib` and `stub` folders are refused.

mod error;
mod layout;
mod open;
mod operators;
mod search;

use std::path::{Path, PathBuf};

pub use error::LoadError;
pub use operators::{Operators, operators};

use crate::{Api, Library};
use layout::{ACL, CANN, HCCD, HCCL, HCOMM, LCAL, LCCL, MKI};
use open::Opened;
use search::Host;

/// Libraries that are loaded for good, and their functions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The functions found.
    pub api: Api,
    /// The files opened, in order.
    pub paths: Vec<PathBuf>,
    /// The install that they belong to, if their folder is part of one.
    pub root: Option<PathBuf>,
}

impl Loaded {
    fn folder(&self) -> &Path {
        let last = self.paths.last();
        last.and_then(|path| path.parent())
            .unwrap_or(Path::new("/"))
    }

    /// The CANN release, such as `8.1.RC1` or `9.0.0`: from the install's `version.info`, or else
    /// from [`Api::release`].
    pub fn release(&self) -> Option<String> {
        self.root
            .as_deref()
            .and_then(layout::release)
            .or_else(|| self.api.release())
    }
}

/// Loads ACL and HCCL, and the mock's extensions if the libraries are the mock's.
///
/// `dir` is a toolkit's root or its library folder. Without it, the first of these is taken: a
/// CANN that the process has already loaded, `ASCEND_HOME_PATH`, `ASCEND_TOOLKIT_HOME`,
/// `LD_LIBRARY_PATH`, the default install roots.
///
/// # Errors
/// If no install is found, if the first one found is broken, or if the process already holds
/// another CANN than `dir`'s. Few symbols are required; others that are absent are `None`.
pub fn cann(dir: Option<&Path>) -> Result<Loaded, LoadError> {
    let host = Host::current();
    let folder = host.find(&CANN, dir)?;
    let mut opened = Opened::new(&CANN, &folder);
    let acl = opened.open(&host.require(&CANN, &folder, ACL)?)?;
    let hccl_path = host.require(&CANN, &folder, HCCL)?;
    // libhccl needs it by name. From 9.1, libhccl's own `HcclBarrier` passes the call on to
    // libhcomm's, and fails if libhcomm comes first in the search order.
    let hcomm = host
        .library(&folder, HCOMM)
        .map(|path| opened.open_dependency(&path))
        .transpose()?;
    let hccl = opened.open(&hccl_path)?;
    let hcomm = hcomm.unwrap_or(hccl);
    // Calls have moved between libhccl and libhcomm, so each is sought in both.
    opened.finish(|library, symbol| match library {
        // The first in the search order works, even if another library has loaded libhcomm first.
        _ if symbol == "HcclBarrier" => vec![open::process(), hcomm],
        Library::Acl | Library::Mock => vec![acl],
        Library::Hccl => vec![hccl, hcomm],
        Library::Hcomm => vec![hcomm, hccl],
        _ => Vec::new(),
    })
}

/// Whether this process has already loaded the mock's libraries, as torch_npu does on the mock.
pub fn is_mock_loaded() -> bool {
    let is_mock = |path: &PathBuf| path.ends_with("libhccl_mock.so");
    open::resident().iter().any(is_mock)
}

/// Loads tagged messaging from the `libhccd.so` beside `cann`, and fills only its functions.
///
/// # Errors
/// Expect one from CANN 8.5 on, which builds this library for the device only.
pub fn hccd(cann: &Loaded) -> Result<Loaded, LoadError> {
    let folder = cann.folder();
    let path = Host::current().require(&layout::MESSAGING, folder, HCCD)?;
    let mut opened = Opened::new(&layout::MESSAGING, folder);
    let hccd = opened.open(&path)?;
    opened.finish(|library, _| Vec::from_iter((library == Library::Hccd).then_some(hccd)))
}

/// Loads LCCL from ATB, and fills only its functions. Load [`cann`] first: LCCL needs it.
///
/// `dir` is an ATB install of either C++ ABI, or its library folder. Without it, the first of
/// these is taken: an LCCL that the process has already loaded, `ATB_HOME_PATH`,
/// `LD_LIBRARY_PATH`, the default install roots.
///
/// # Errors
/// If no install is found or the first one found is broken.
pub fn lcal(dir: Option<&Path>) -> Result<Loaded, LoadError> {
    let host = Host::current();
    let folder = host.find(&LCCL, dir)?;
    let mut opened = Opened::new(&LCCL, &folder);
    // liblcal needs libmki and has no run path to find it by.
    if let Some(path) = host.library(&folder, MKI) {
        opened.open(&path)?;
    }
    let lcal = opened.open(&host.require(&LCCL, &folder, LCAL)?)?;
    opened.finish(|library, _| Vec::from_iter((library == Library::Lcal).then_some(lcal)))
}
