//! Chooses the folder to load from. Nothing here opens a library.

use std::{
    collections::HashMap,
    env,
    ffi::OsString,
    path::{self, Path, PathBuf},
};

use super::{
    error::{Cause, LoadError, Place},
    layout::{self, Names, Product},
    open,
};

/// What the search depends on.
pub(super) struct Host {
    variables: HashMap<OsString, OsString>,
    /// The shared objects in this process.
    resident: Vec<PathBuf>,
    filesystem: PathBuf,
}

impl Host {
    pub(super) fn current() -> Self {
        Self {
            variables: env::vars_os().collect(),
            resident: open::resident(),
            filesystem: "/".into(),
        }
    }

    /// The folder of `product`'s libraries. A broken install is found too: to pass it over for
    /// another, or for the mock, would hide the fault.
    pub(super) fn find(
        &self,
        product: &'static Product,
        dir: Option<&Path>,
    ) -> Result<PathBuf, LoadError> {
        let resident = self.resident(product.libraries[0]);
        let mut tried = match (dir, resident.and_then(Path::parent)) {
            (Some(dir), _) => places(product, dir, "chosen by the program"),
            (None, Some(folder)) => return Ok(folder.to_path_buf()),
            (None, None) => self.default_places(product),
        };
        let mut dummy = None;
        for place in &tried {
            match product
                .libraries
                .iter()
                .find_map(|names| in_folder(&place.folder, names))
            {
                Some(library) if layout::is_dummy(&library) => dummy = dummy.or(Some(library)),
                Some(library) => {
                    if let Some(resident) =
                        resident.filter(|resident| !is_in(resident, &place.folder))
                    {
                        let cause = Cause::Conflict {
                            resident: resident.into(),
                            wanted: library,
                        };
                        return Err(LoadError::new(product, cause));
                    }
                    return Ok(place.folder.clone());
                }
                None => {}
            }
        }
        // Of the folders under one root, the first stands for the rest.
        tried.retain(|place| place.is_usual);
        let cause = match dummy {
            Some(path) => Cause::Dummy { path },
            None => Cause::NotFound {
                tried,
                driver: self.driver(),
                variable: self.ascend_variable(product),
                chosen: dir.is_some(),
            },
        };
        Err(LoadError::new(product, cause))
    }

    /// The copy of a library that the process holds, or else the one that goes with `folder`.
    pub(super) fn library(&self, folder: &Path, names: Names) -> Option<PathBuf> {
        let in_root = || in_folder(&layout::root(folder)?.join("lib64"), names);
        self.resident(names)
            .map(Path::to_path_buf)
            .or_else(|| in_folder(folder, names))
            .or_else(in_root)
    }

    pub(super) fn require(
        &self,
        product: &'static Product,
        folder: &Path,
        names: Names,
    ) -> Result<PathBuf, LoadError> {
        self.library(folder, names).ok_or_else(|| {
            LoadError::new(
                product,
                Cause::MissingLibrary {
                    names,
                    folder: folder.into(),
                },
            )
        })
    }

    fn resident(&self, names: Names) -> Option<&Path> {
        let named = |name| self.resident.iter().find(|path| path.ends_with(name));
        names.iter().find_map(named).map(PathBuf::as_path)
    }

    fn default_places(&self, product: &Product) -> Vec<Place> {
        let mut all = Vec::new();
        for name in product.variables {
            all.extend(
                self.variable(name)
                    .iter()
                    .flat_map(|root| places(product, root, name)),
            );
        }
        let origin = "LD_LIBRARY_PATH";
        all.extend(self.library_path().map(|folder| Place {
            folder,
            origin,
            is_usual: true,
        }));
        let prefixes = [
            Some(self.filesystem.join("usr/local")),
            self.variable("HOME"),
        ];
        for prefix in prefixes.iter().flatten() {
            for root in product.roots {
                all.extend(places(
                    product,
                    &prefix.join("Ascend").join(root),
                    "default",
                ));
            }
        }
        all
    }

    /// Some sign that this machine has the Ascend driver.
    fn driver(&self) -> Option<PathBuf> {
        let on_path = self
            .library_path()
            .map(|folder| folder.join(layout::DRIVER));
        let signs = layout::DRIVER_SIGNS
            .iter()
            .map(|sign| self.filesystem.join(sign));
        signs
            .chain(on_path)
            .find(|path| path.exists() && !layout::is_dummy(path))
    }

    /// A variable which shows that the user expects CANN here.
    fn ascend_variable(&self, product: &Product) -> Option<&'static str> {
        let names = layout::CANN
            .variables
            .iter()
            .chain(&["ASCEND_VISIBLE_DEVICES"]);
        let is_set = |name: &&str| self.variable(name).is_some();
        names
            .copied()
            .find(is_set)
            .filter(|_| product.name == layout::CANN.name)
    }

    fn variable(&self, name: &str) -> Option<PathBuf> {
        let value = self.variables.get(std::ffi::OsStr::new(name))?;
        (!value.is_empty()).then(|| value.into())
    }

    /// An empty entry, which `set_env.sh` often leaves, is not taken for the working directory.
    fn library_path(&self) -> impl Iterator<Item = PathBuf> {
        let value = self.variable("LD_LIBRARY_PATH").unwrap_or_default();
        let folders: Vec<_> = env::split_paths(&value)
            .filter_map(|dir| path::absolute(dir).ok())
            .collect();
        folders.into_iter()
    }
}

fn places(product: &Product, root: &Path, origin: &'static str) -> Vec<Place> {
    let root = path::absolute(root).unwrap_or_else(|_| root.into());
    let is_library_folder = root.ends_with(product.folders[0]);
    let place = |folder: &&str| Place {
        folder: root.join(folder).components().collect(),
        origin,
        is_usual: *folder
            == if is_library_folder {
                ""
            } else {
                product.folders[0]
            },
    };
    product.folders.iter().map(place).collect()
}

/// A dangling link counts: it is a broken install, not the lack of one.
fn in_folder(folder: &Path, names: Names) -> Option<PathBuf> {
    names
        .iter()
        .map(|name| folder.join(name))
        .find(|path| path.symlink_metadata().is_ok())
}

fn is_in(library: &Path, folder: &Path) -> bool {
    let namesake = folder.join(library.file_name().unwrap_or_default());
    namesake.canonicalize().ok() == library.canonicalize().ok()
}

#[cfg(test)]
mod tests;
