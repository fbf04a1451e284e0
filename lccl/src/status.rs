//! Calling a function of `liblcal.so`, and what its codes mean.

use acl::internal::{Status, prelude::*};
use cann_sys::{
    LCAL_ERROR_MKIRT, LCAL_ERROR_NOT_INITIALIZED, LCAL_ERROR_OUT_OF_MEMORY,
    LCAL_ERROR_PARA_CHECK_FAIL, LCAL_ERROR_TIMEOUT,
};
use hccl::{Error, ErrorKind};

/// The function `name` of `library`, as a `Result`.
macro_rules! symbol {
    ($library:expr, $name:ident) => {
        ($library.lcal.$name).ok_or_else(|| $crate::status::missing(stringify!($name)))
    };
}

/// `lcal!(library, name(args))` gives a `Result<()>`. It needs an `unsafe` block.
macro_rules! lcal {
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {
        symbol!($library, $name).and_then(|function| {
            let code = $crate::status::Code(function($($argument),*));
            acl::internal::Status::check(code, $library.acl, stringify!($name))
        })
    };
}

#[cold]
pub(crate) fn missing(call: &'static str) -> Error {
    let message = "this liblcal.so lacks the call; use a newer ATB, or HCCL";
    Error::new(ErrorKind::Unsupported, message).in_call(call)
}

/// What a function of LCCL returns.
#[derive(Clone, Copy)]
pub(crate) struct Code(pub(crate) i32);

impl Status for Code {
    fn code(self) -> i32 {
        self.0
    }

    /// No code maps to `InvalidInput` or `Unsupported`, so every failed call poisons the group.
    /// LCCL may have advanced this rank's call counter before it failed, and the ranks then differ.
    #[cold]
    fn meaning(self) -> (ErrorKind, &'static str) {
        use ErrorKind::{OutOfMemory, Timeout, Vendor};
        match self.0 {
            LCAL_ERROR_NOT_INITIALIZED => (Vendor, "LCCL has no kernel for this type or operator"),
            LCAL_ERROR_MKIRT => (Vendor, "LCCL could not launch its kernel"),
            LCAL_ERROR_PARA_CHECK_FAIL => (
                Vendor,
                "LCCL refused the call, as it does if the kernel needs more cores than the thread \
                 may use",
            ),
            LCAL_ERROR_TIMEOUT => (Timeout, "a peer did not come in time"),
            LCAL_ERROR_OUT_OF_MEMORY => (OutOfMemory, "no device memory is left for LCCL's buffer"),
            _ => (Vendor, "LCCL failed, and gives the cause only in ATB's log"),
        }
    }
}
