//! The C boundary: turns Rust functions into entries of the table.
//!
//! `api.aclrtGetDevice(get_device)` installs `get_device`. Its parameters are the C ones, or
//! checked forms of them such as [`Out`]; a wrong signature does not compile. A [`Fail`] becomes
//! the C result and the thread's message. Injected faults are applied before the call.

use std::{ffi::*, ptr::NonNull, slice};

use cann_sys::*;

use crate::{
    error::{Fail, Result},
    faults,
};

/// A parameter as a function takes it, made from the one that C passed.
pub(crate) trait Arg<C>: Sized {
    /// `None` if `raw` is a null pointer that must not be.
    fn from_c(raw: C) -> Option<Self>;
}

impl<C> Arg<C> for C {
    #[inline]
    fn from_c(raw: C) -> Option<C> {
        Some(raw)
    }
}

/// A non-null pointer to which a call writes its result.
pub(crate) struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline]
    pub(crate) fn put(&self, value: T) -> Result {
        // SAFETY: the C caller passed this as an output, so it is valid for a write.
        unsafe { self.0.write(value) };
        Ok(())
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Arg<*mut T> for Out<T> {
    #[inline]
    fn from_c(raw: *mut T) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }
}

/// A non-null pointer from which a call reads.
pub(crate) struct In<T>(NonNull<T>);

impl<T> In<T> {
    pub(crate) fn as_ptr(&self) -> *const T {
        self.0.as_ptr()
    }

    pub(crate) fn get(&self) -> &T {
        // SAFETY: the C caller passed this as an input, so it points to a value during the call.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// The call's contract must say that the array holds `len` values.
    pub(crate) unsafe fn array(&self, len: usize) -> &[T] {
        // SAFETY: the caller vouches for the length.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), len) }
    }
}

impl In<c_char> {
    pub(crate) fn text(&self) -> std::borrow::Cow<'_, str> {
        // SAFETY: every `char *` input of the ABI is a C string.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }.to_string_lossy()
    }
}

impl<T> Arg<*const T> for In<T> {
    fn from_c(raw: *const T) -> Option<Self> {
        Self::from_c(raw.cast_mut())
    }
}

impl<T> Arg<*mut T> for In<T> {
    fn from_c(raw: *mut T) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }
}

/// Copies `text` and a NUL into `field`, cut to fit.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut field = [0; N];
    for (to, from) in field[..N - 1].iter_mut().zip(text.bytes()) {
        *to = c_char::from_ne_bytes([from]);
    }
    field
}

/// A C result that is a code.
pub(crate) trait Code {
    fn from_code(code: i32) -> Self;
}

impl Code for i32 {
    fn from_code(code: i32) -> Self {
        code
    }
}

impl Code for HcclResult {
    fn from_code(code: i32) -> Self {
        Self(code as u32)
    }
}

impl Code for () {
    fn from_code(_: i32) {}
}

#[cold]
fn null(library: Library, parameter: &str) -> Fail {
    let code = match library {
        Library::Hccl | Library::Hcomm | Library::Hccd => HcclResult::HCCL_E_PTR.0 as i32,
        Library::Lcal => LCAL_ERROR_PARA_CHECK_FAIL,
        Library::Nnopbase | Library::Opapi => ACLNN_ERR_PARAM_NULLPTR,
        _ => ACL_ERROR_INVALID_PARAM,
    };
    Fail::new(code, format!("{parameter} is null"))
}

/// The only value of a function item's type. A C function pointer has no room for the function.
///
/// # Safety
/// A value of `F` must have existed, which proves that the type is inhabited.
pub(crate) unsafe fn zst<F: Copy>() -> F {
    const {
        assert!(
            size_of::<F>() == 0,
            "install a function, not a closure that captures"
        )
    };
    // SAFETY: `F` has no bytes, and by the contract it has a value, which is `Copy`.
    unsafe { std::mem::zeroed() }
}

#[inline(always)]
pub(crate) fn enter<R: Code>(
    library: Library,
    call: &'static str,
    body: impl FnOnce() -> Result,
) -> R {
    match faults::inject(library, call).and_then(|()| body()) {
        Ok(()) => R::from_code(0),
        Err(fail) => R::from_code(report(fail, call)),
    }
}

#[cold]
#[inline(never)]
fn report(fail: Fail, call: &str) -> i32 {
    fail.report(call);
    fail.code()
}

macro_rules! binders {
    ($([$library:ident] $name:ident = $symbol:literal ($($p:ident: $t:ty),*) -> $ret:ty;)*) => {
        /// One installer per C function that returns a code. Set the others' fields directly.
        #[allow(non_snake_case, non_camel_case_types, dead_code)]
        pub(crate) trait Bind: std::borrow::BorrowMut<Api> {
            $(fn $name<F, $($p: Arg<$t>),*>(&mut self, _: F)
            where
                F: Fn($($p),*) -> Result + Copy,
                for<'a> $ret: Code,
            {
                unsafe extern "C" fn shim<F, $($p: Arg<$t>),*>($($p: $t),*) -> $ret
                where
                    F: Fn($($p),*) -> Result + Copy,
                    for<'a> $ret: Code,
                {
                    // SAFETY: this shim is installed only by a call that was given an `F`.
                    let function = unsafe { zst::<F>() };
                    enter(Library::$library, stringify!($name), || {
                        function($(
                            Arg::from_c($p)
                                .ok_or_else(|| null(Library::$library, stringify!($p)))?
                        ),*)
                    })
                }
                self.borrow_mut().$name = Some(shim::<F, $($p),*>);
            })*
        }

        /// The name of every C function.
        pub(crate) const CALLS: &[&str] = &[$(stringify!($name)),*];
    };
}
cann_sys::for_each_function!(binders);

impl Bind for Api {}
