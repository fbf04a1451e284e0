//! Why loading failed, and what to do about it.

use std::path::PathBuf;

use super::layout::{DRIVER, Names, Product};

/// A failure to load. Its message names the paths involved and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot load {}: {cause}. {}", .product.name, self.remedy())]
pub struct LoadError {
    product: &'static Product,
    cause: Box<Cause>,
}

/// A folder that was searched, and why.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub folder: PathBuf,
    pub origin: &'static str,
    /// Whether this is where an install at that origin would normally have its libraries.
    pub is_usual: bool,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("{}no install was found in {}", sign_note(.driver, .variable), list_places(.tried))]
    NotFound {
        tried: Vec<Place>,
        driver: Option<PathBuf>,
        variable: Option<&'static str>,
        chosen: bool,
    },
    #[error("{folder} has no {}", .names.join(" or "))]
    MissingLibrary { names: Names, folder: PathBuf },
    #[error("{} not found in {}", .missing.join(", "), list_paths(.paths))]
    MissingSymbols {
        missing: Vec<&'static str>,
        paths: Vec<PathBuf>,
    },
    #[error("{path} is a link-time dummy, as is all of a devlib or stub folder")]
    Dummy { path: PathBuf },
    #[error("the driver in use, {path}, is a link-time dummy")]
    DummyDriver { path: PathBuf },
    #[error("{path} needs the driver's {DRIVER}, which was not found")]
    NoDriver { path: PathBuf },
    #[error(
        "{path} is built for {built_for}, and this program for {}",
        std::env::consts::ARCH
    )]
    Architecture {
        path: PathBuf,
        built_for: &'static str,
    },
    #[error("{path} needs {dependency}, whose folder is not on LD_LIBRARY_PATH")]
    NotOnLibraryPath {
        path: PathBuf,
        dependency: String,
        folder: PathBuf,
        script: Option<PathBuf>,
    },
    #[error("{path} needs a library that was not found ({message})")]
    MissingDependency { path: PathBuf, message: String },
    #[error("{path} does not load ({message})")]
    Unloadable { path: PathBuf, message: String },
    #[error("{wanted} was asked for, but this process has already loaded {resident}")]
    Conflict { resident: PathBuf, wanted: PathBuf },
}

impl LoadError {
    pub(super) fn new(product: &'static Product, cause: Cause) -> Self {
        Self {
            product,
            cause: Box::new(cause),
        }
    }

    /// Whether a search found no install, no Ascend driver and no variable that points to either.
    /// Only then is it safe to take this for a machine without NPUs. False if the caller named the
    /// folder.
    pub fn nothing_installed(&self) -> bool {
        matches!(
            *self.cause,
            Cause::NotFound {
                driver: None,
                variable: None,
                chosen: false,
                ..
            }
        )
    }

    fn remedy(&self) -> String {
        const REINSTALL: &str = "The install is damaged or mixes releases: reinstall it, and keep \
                                 other releases off LD_LIBRARY_PATH";
        match &*self.cause {
            Cause::NotFound { .. } | Cause::MissingLibrary { .. } => self.product.remedy.into(),
            Cause::MissingSymbols { .. } | Cause::Unloadable { .. } => REINSTALL.into(),
            Cause::Dummy { .. } => format!(
                "Use the real libraries: set {} to the root of the install",
                self.product.variables[0]
            ),
            Cause::DummyDriver { .. } | Cause::NoDriver { .. } => {
                "Install the Ascend driver (in a container, mount /usr/local/Ascend/driver), and \
                 put its lib64/driver folder on LD_LIBRARY_PATH, before any devlib folder"
                    .into()
            }
            Cause::Architecture { .. } => {
                format!("Install the {} package", std::env::consts::ARCH)
            }
            Cause::NotOnLibraryPath {
                script: Some(script),
                ..
            } => {
                format!(
                    "Run `source {}` before starting the program",
                    script.display()
                )
            }
            Cause::NotOnLibraryPath { folder, .. } => {
                format!(
                    "Add {} to LD_LIBRARY_PATH before starting the program",
                    folder.display()
                )
            }
            Cause::MissingDependency { .. } => {
                "Source CANN's set_env.sh before starting the program; if that does not help, \
                 install the missing library and add its folder to LD_LIBRARY_PATH"
                    .into()
            }
            Cause::Conflict { .. } => {
                "One process cannot hold two copies: name no folder, or the one in use".into()
            }
        }
    }
}

/// Why an install was expected.
fn sign_note(driver: &Option<PathBuf>, variable: &Option<&str>) -> String {
    match (driver, variable) {
        (Some(sign), _) => format!(
            "this machine has an Ascend driver ({}), but ",
            sign.display()
        ),
        (None, Some(name)) => format!("{name} is set, but "),
        (None, None) => String::new(),
    }
}

fn list_places(places: &[Place]) -> String {
    let describe = |place: &Place| format!("{} ({})", place.folder.display(), place.origin);
    places.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn list_paths(paths: &[PathBuf]) -> String {
    paths
        .iter()
        .map(|path| path.display().to_string())
        .collect::<Vec<_>>()
        .join(", ")
}
