//! Finds aclnn operators by name.

use std::{
    env,
    ffi::c_void,
    path::{self, PathBuf},
    ptr::NonNull,
    sync::OnceLock,
};

use super::{
    LoadError, Loaded,
    layout::{CUSTOM_OPAPI, NNOPBASE, OPAPI, OPERATORS},
    open::{Handle, Opened, address_of},
    search::Host,
};
use crate::{Api, Library};

/// The libraries of an install's operators. They are large, so each is opened only when a search
/// reaches it.
#[derive(Debug)]
pub struct Operators {
    /// The functions of [`Library::Nnopbase`].
    pub api: Api,
    libraries: Vec<(PathBuf, OnceLock<Result<Handle, LoadError>>)>,
}

/// Loads the `libnnopbase.so` beside `cann`, and lists the libraries of operators.
///
/// # Errors
/// If that library is missing or broken.
pub fn operators(cann: &Loaded) -> Result<Operators, LoadError> {
    let host = Host::current();
    let folder = cann.folder();
    let mut opened = Opened::new(&OPERATORS, folder);
    let base = opened.open(&host.require(&OPERATORS, folder, NNOPBASE)?)?;
    let homes = |library, _: &str| Vec::from_iter((library == Library::Nnopbase).then_some(base));
    let packages = env::var_os("ASCEND_CUSTOM_OPP_PATH").unwrap_or_default();
    let custom = env::split_paths(&packages)
        .filter_map(|package| Some(path::absolute(package).ok()?.join(CUSTOM_OPAPI)))
        .filter(|library| library.exists());
    let own = OPAPI.iter().filter_map(|names| host.library(folder, names));
    Ok(Operators {
        api: opened.finish(homes)?.api,
        libraries: custom
            .chain(own)
            .map(|path| (path, OnceLock::new()))
            .collect(),
    })
}

impl Operators {
    /// The addresses of `symbols` in the first library that has them all. An operator's two phases
    /// must come from one library.
    ///
    /// # Errors
    /// If they were not found, and a library that might hold them does not load.
    pub fn find(&self, symbols: [&str; 2]) -> Result<Option<[NonNull<c_void>; 2]>, LoadError> {
        let mut failure = None;
        for (path, library) in &self.libraries {
            let open = || Opened::new(&OPERATORS, path.parent().unwrap_or(path)).open(path);
            match library.get_or_init(open) {
                Ok(library) => {
                    if let [Some(first), Some(second)] = symbols.map(|it| address_of(library, it)) {
                        return Ok(Some([first, second]));
                    }
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.cloned().map_or(Ok(None), Err)
    }

    /// The libraries that [`find`](Self::find) searches, in order.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.libraries.iter().map(|(path, _)| path)
    }
}
