//! Opens libraries, and works out why one does not open.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
    ptr::NonNull,
    sync::LazyLock,
};

use libloading::os::unix::{Library as SharedObject, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

use super::{
    Loaded,
    error::{Cause, LoadError},
    layout::{self, Product},
};
use crate::{Api, Library};

/// A library that is never closed.
pub(super) type Handle = &'static SharedObject;

/// The libraries of one product, while they are being opened.
pub(super) struct Opened {
    product: &'static Product,
    root: Option<PathBuf>,
    paths: Vec<PathBuf>,
}

impl Opened {
    pub(super) fn new(product: &'static Product, folder: &Path) -> Self {
        Self {
            product,
            root: layout::root(folder),
            paths: Vec::new(),
        }
    }

    pub(super) fn open(&mut self, path: &Path) -> Result<Handle, LoadError> {
        self.open_with(path, RTLD_GLOBAL)
    }

    /// Opens a library for one that needs it by name. Its symbols become global when that one is
    /// opened, and are then searched after that one's.
    pub(super) fn open_dependency(&mut self, path: &Path) -> Result<Handle, LoadError> {
        self.open_with(path, RTLD_LOCAL)
    }

    fn open_with(&mut self, path: &Path, scope: c_int) -> Result<Handle, LoadError> {
        let refuse = |cause| LoadError::new(self.product, cause);
        if layout::is_dummy(path) {
            return Err(refuse(Cause::Dummy { path: path.into() }));
        }
        if let Some(built_for) = foreign_architecture(path) {
            return Err(refuse(Cause::Architecture {
                path: path.into(),
                built_for,
            }));
        }
        // SAFETY: this runs the initialisers of a library that the user installed as CANN's, as
        // linking to it would. It is leaked, so its finalisers never run under a caller.
        let library = unsafe { SharedObject::open(Some(path), RTLD_NOW | scope) }
            .map_err(|error| refuse(self.explain(path, error.to_string())))?;
        self.paths.push(path.into());
        Ok(Box::leak(Box::new(library)))
    }

    /// Looks each function up in the libraries that `homes` gives for its library and symbol.
    pub(super) fn finish(
        self,
        homes: impl Fn(Library, &str) -> Vec<Handle>,
    ) -> Result<Loaded, LoadError> {
        // Without a driver, set_env.sh puts devlib on LD_LIBRARY_PATH, and its dummy driver
        // satisfies the real libraries.
        let is_dummy_driver =
            |path: &PathBuf| path.ends_with(layout::DRIVER) && layout::is_dummy(path);
        if let Some(path) = resident().into_iter().find(is_dummy_driver) {
            return Err(LoadError::new(self.product, Cause::DummyDriver { path }));
        }
        let mut missing = self.product.required.to_vec();
        let find = |library, symbol: &str| {
            let address = homes(library, symbol)
                .into_iter()
                .find_map(|home| address_of(home, symbol))?;
            missing.retain(|required| *required != symbol);
            Some(address)
        };
        // SAFETY: the libraries are never closed, and the ABI gate holds the header to the
        // vendor's declarations of these symbols.
        let api = unsafe { Api::resolve(find) };
        if missing.is_empty() {
            return Ok(Loaded {
                api,
                paths: self.paths,
                root: self.root,
            });
        }
        Err(LoadError::new(
            self.product,
            Cause::MissingSymbols {
                missing,
                paths: self.paths,
            },
        ))
    }

    fn explain(&self, path: &Path, message: String) -> Cause {
        let path = path.to_path_buf();
        // The dynamic linker's message starts with the file at fault: for a dependency that it
        // did not find, a bare name.
        let culprit = message.split(": ").next().unwrap_or_default().to_owned();
        if culprit == layout::DRIVER {
            return Cause::NoDriver { path };
        }
        if culprit.contains('/') || !culprit.contains(".so") {
            return Cause::Unloadable { path, message };
        }
        let mut folders = path
            .parent()
            .map(Path::to_path_buf)
            .into_iter()
            .chain(self.root.iter().map(|root| root.join("lib64")));
        match folders.find(|folder| folder.join(&culprit).exists()) {
            Some(folder) => {
                let script = self.root.as_deref().and_then(layout::set_env_script);
                Cause::NotOnLibraryPath {
                    path,
                    dependency: culprit,
                    folder,
                    script,
                }
            }
            None => Cause::MissingDependency { path, message },
        }
    }
}

/// The process itself, in which a symbol is found as a linked program would find it.
pub(super) fn process() -> Handle {
    static PROCESS: LazyLock<SharedObject> = LazyLock::new(SharedObject::this);
    &PROCESS
}

fn address_of(library: Handle, symbol: &str) -> Option<NonNull<c_void>> {
    // SAFETY: the symbol is taken only as an address, which is right for any symbol.
    NonNull::new(
        unsafe { library.get::<*mut c_void>(symbol.as_bytes()) }
            .ok()?
            .into_raw(),
    )
}

/// The processor that an ELF file is for, if not ours. glibc reports such a file as missing.
fn foreign_architecture(path: &Path) -> Option<&'static str> {
    let mut header = [0; 20];
    File::open(path).ok()?.read_exact(&mut header).ok()?;
    let built_for = match u16::from_le_bytes([header[18], header[19]]) {
        libc::EM_X86_64 => "x86_64",
        libc::EM_AARCH64 => "aarch64",
        _ => return None,
    };
    (header.starts_with(b"\x7fELF") && built_for != std::env::consts::ARCH).then_some(built_for)
}

/// The shared objects of this process, by the paths that they were opened with. Those of
/// `/proc/self/maps` would not do: it resolves the links that an install is made of.
pub(super) fn resident() -> Vec<PathBuf> {
    unsafe extern "C" fn collect(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: `info` is valid during the callback, and `paths` is the vector passed below.
        let (name, paths) = unsafe { ((*info).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: a name that is not null is a C string.
            let name = unsafe { CStr::from_ptr(name) };
            paths.extend(path::absolute(OsStr::from_bytes(name.to_bytes())));
        }
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `collect` expects this vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths
}
