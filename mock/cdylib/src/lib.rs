//! The mock as one shared library, which holds all of its state.
//!
//! It exports every function of `cann.h` as `hccl_mock_SYMBOL`. The libraries with the vendor's
//! names, which `mock/install` makes, only jump here. So they share one state, and each exports the
//! same symbols as the vendor's library of that name.

use std::{ffi::*, ptr, sync::LazyLock};

use cann_sys::*;
use hccl_mock::internal::{self, InstalledRelease};

static API: LazyLock<Api> = LazyLock::new(internal::api);

/// What a call returns if the table lacks it.
trait Refusal {
    fn of(code: i32) -> Self;
}

macro_rules! refusals {
    ($($type:ty => $value:expr,)*) => {
        $(impl Refusal for $type {
            fn of(code: i32) -> Self {
                ($value)(code)
            }
        })*
    };
}

refusals! {
    i32 => |code| code,
    HcclResult => |code| HcclResult(code as u32),
    u32 => |_| 0,
    bool => |_| false,
    () => |_| (),
    *const c_char => |_| ptr::null(),
}

impl<T> Refusal for *mut T {
    fn of(_: i32) -> Self {
        ptr::null_mut()
    }
}

macro_rules! exports {
    ($([$library:ident] $name:ident = $symbol:literal ($($p:ident: $t:ty),*) -> $ret:ty;)*) => {
        $(
            // SAFETY: no other library has symbols with this prefix.
            #[unsafe(export_name = concat!("hccl_mock_", $symbol))]
            #[allow(non_snake_case)]
            unsafe extern "C" fn $name($($p: $t),*) -> $ret {
                match API.$name {
                    // SAFETY: the C caller keeps this function's contract, which is the same.
                    Some(function) => unsafe { function($($p),*) },
                    None => Refusal::of(internal::refuse(Library::$library, stringify!($name))),
                }
            }
        )*
    };
}
for_each_function!(exports);

/// Libraries that were installed as one release call this while they are being loaded.
// SAFETY: no other library has symbols with this prefix.
#[unsafe(no_mangle)]
unsafe extern "C" fn hccl_mock_installed_as(release: *const c_char) {
    // SAFETY: the installer passes a string literal.
    let name = unsafe { CStr::from_ptr(release) }.to_string_lossy();
    if let Ok(release) = InstalledRelease::parse(&name) {
        release.select();
    }
}

/// The body of a call that exists only to be linked. `operator` is the one that it was to run, or
/// null.
// SAFETY: no other library has symbols with this prefix.
#[unsafe(no_mangle)]
unsafe extern "C" fn hccl_mock_refuse(call: *const c_char, operator: *const c_char) -> i32 {
    // SAFETY: the installer passes a string literal, and an operator's type is a C string.
    let text = |text| unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if operator.is_null() {
        internal::refuse(Library::Acl, &text(call))
    } else {
        internal::refuse_operator(&text(call), &text(operator))
    }
}
