//! Compares the bindings with the CANN headers that `build.rs` found.

use std::fmt;
use std::mem::offset_of;

use serde::Serialize;

macro_rules! items {
    (
        sizes { $($sized:ident),* }
        fields { $($owner:ident { $($field:ident),* })* }
        values { $($enum:ident { $($value:ident),* })* }
    ) => {
        /// What the bindings say, in the order of the probe's table.
        const OURS: &[(&str, usize)] = &[
            $((concat!("size of ", stringify!($sized)), size_of::<cann_sys::$sized>()),)*
            $($(
                (
                    concat!("offset of ", stringify!($owner), ".", stringify!($field)),
                    offset_of!(cann_sys::$owner, $field),
                ),
                (
                    concat!("size of ", stringify!($owner), ".", stringify!($field)),
                    size_of_field(|owner: &cann_sys::$owner| &owner.$field),
                ),
            )*)*
            $($((stringify!($value), cann_sys::$enum::$value.0 as usize),)*)*
        ];
    };
}
include!("items.rs");

const fn size_of_field<Owner, Field>(_: fn(&Owner) -> &Field) -> usize {
    size_of::<Field>()
}

/// The headers' numbers; -1 for what that release lacks.
#[cfg(layout_probe)]
#[allow(unsafe_code)]
fn measured() -> Option<&'static [i64]> {
    // SAFETY: build.rs defines this constant table, from the list that `OURS` comes from.
    unsafe extern "C" {
        safe static hccl_rs_layout_probe: [i64; OURS.len()];
    }
    Some(&hccl_rs_layout_probe)
}

#[cfg(not(layout_probe))]
fn measured() -> Option<&'static [i64]> {
    None
}

/// The verdict on the bindings' sizes, offsets and enum values.
#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Layout {
    NoHeaders,
    NotCompiled {
        headers: &'static str,
    },
    Agrees {
        headers: &'static str,
        compared: usize,
    },
    Differs {
        headers: &'static str,
        differences: Vec<String>,
    },
}

impl Layout {
    pub fn check() -> Self {
        match (option_env!("LAYOUT_PROBE_HEADERS"), measured()) {
            (None, _) => Self::NoHeaders,
            (Some(headers), None) => Self::NotCompiled { headers },
            (Some(headers), Some(theirs)) => Self::compare(headers, theirs),
        }
    }

    fn compare(headers: &'static str, theirs: &[i64]) -> Self {
        let mut compared = 0;
        let mut differences = Vec::new();
        for (&(item, ours), &theirs) in OURS.iter().zip(theirs) {
            let Ok(theirs) = usize::try_from(theirs) else {
                continue;
            };
            compared += 1;
            if theirs != ours {
                differences.push(format!("{item} is {theirs} there and {ours} in hccl-rs"));
            }
        }
        if differences.is_empty() {
            Self::Agrees { headers, compared }
        } else {
            Self::Differs {
                headers,
                differences,
            }
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoHeaders => {
                f.write_str("not checked: this program was built without CANN's headers")
            }
            Self::NotCompiled { headers } => write!(
                f,
                "not checked: {headers} did not compile; rebuild with a C++ compiler"
            ),
            Self::Agrees { headers, compared } => write!(
                f,
                "{compared} sizes, offsets and values agree with {headers}"
            ),
            Self::Differs {
                headers,
                differences,
            } => write!(
                f,
                "DIFFERS from {headers}: do not use this release, and report it\n{}",
                differences.join("\n")
            ),
        }
    }
}
