//! Environment variables, read so that every error names them.

use std::{ffi::OsString, fmt, path::PathBuf};

use crate::{Error, Result};
use acl::internal::prelude::*;

/// A way to look up variables. One that is empty counts as unset.
#[derive(Clone, Copy)]
pub(super) struct Variables<'a>(pub(super) &'a dyn Fn(&str) -> Option<OsString>);

/// A number, and the variable that it came from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Number {
    pub(super) name: &'static str,
    pub(super) value: usize,
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)
    }
}

impl Variables<'_> {
    pub(super) fn raw(self, name: &str) -> Option<OsString> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub(super) fn text(self, name: &str) -> Option<String> {
        let text = self.raw(name)?.to_string_lossy().trim().to_owned();
        (!text.is_empty()).then_some(text)
    }

    pub(super) fn has(self, name: &str) -> bool {
        self.text(name).is_some()
    }

    pub(super) fn path(self, name: &str) -> Option<PathBuf> {
        self.raw(name).map(PathBuf::from)
    }

    /// The first of `names` that is set.
    pub(super) fn number(self, names: &[&'static str]) -> Result<Option<Number>> {
        let found = names
            .iter()
            .find_map(|&name| Some((name, self.text(name)?)));
        let Some((name, text)) = found else {
            return Ok(None);
        };
        match text.parse::<u32>() {
            Ok(value) => Ok(Some(Number {
                name,
                value: value as usize,
            })),
            Err(_) => Err(Error::invalid(format!(
                "{name}={text:?} is not a whole number from 0 to {}",
                u32::MAX
            ))),
        }
    }

    /// The first of `names` that is set, which is required because the variable `companion` is.
    pub(super) fn required(self, names: &[&'static str], companion: &str) -> Result<Number> {
        self.number(names)?.ok_or_else(|| {
            Error::invalid(format!(
                "{companion} is set, but {} is not; set both or neither",
                names[0]
            ))
        })
    }

    /// Those of `names` that are set, with their values.
    pub(super) fn describe(self, names: &[&str]) -> String {
        let describe = |name: &&str| Some(format!("{name}={}", self.text(name)?));
        names
            .iter()
            .filter_map(describe)
            .collect::<Vec<_>>()
            .join(" ")
    }
}
