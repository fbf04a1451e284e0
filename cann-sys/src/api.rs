//! The table of C functions.

use core::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr::NonNull,
};

use crate::bindings::*;

/// The library that exports a function, as of CANN 8.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Library {
    /// `libacl_rt.so`; `libascendcl.so` before 8.5.
    Acl,
    /// `libhccl.so`: collectives, send and receive.
    Hccl,
    /// `libhcomm.so`: communicators and one-sided memory; `libhccl.so` before 8.5.
    Hcomm,
    /// `libhccd.so`: tagged messaging.
    Hccd,
    /// `liblcal.so`: LCCL, which ships with ATB.
    Lcal,
    /// `libnnopbase.so`: the descriptors that operators take.
    Nnopbase,
    /// `libopapi.so`, or one of its parts such as `libopapi_math.so`: operators.
    Opapi,
    /// `libmsprofiler.so`.
    Profiler,
    /// The extensions of hccl-rs's mock, which real CANN lacks.
    Mock,
}

macro_rules! table {
    ($([$library:ident] $name:ident = $symbol:literal ($($p:ident: $t:ty),*) -> $ret:ty;)*) => {
        /// One pointer per C function: `None` if its library is not loaded or lacks it.
        ///
        /// Start from [`load`](crate::load), or from `Api::default()`, which is empty.
        #[derive(Clone, Debug, Default)]
        #[allow(non_snake_case)]
        pub struct Api {
            $(
                #[doc = concat!("`", $symbol, "` of [`Library::", stringify!($library), "`].")]
                pub $name: Option<unsafe extern "C" fn($($p: $t),*) -> $ret>,
            )*
        }

        impl Api {
            /// The address of a function of `library`, if the table holds it.
            pub fn address(&self, library: Library, symbol: &str) -> Option<NonNull<c_void>> {
                let all = [
                    $((Library::$library, $symbol, self.$name.map(|it| it as *mut c_void))),*
                ];
                let (.., address) = all.iter().find(|it| (it.0, it.1) == (library, symbol))?;
                NonNull::new((*address)?)
            }

            /// Fills a table by looking up every symbol.
            ///
            /// # Safety
            /// An address from `find` must be that of the function as `include/cann.h` declares
            /// it, and stay valid for the life of the process.
            pub(crate) unsafe fn resolve(
                mut find: impl FnMut(Library, &str) -> Option<NonNull<c_void>>,
            ) -> Self {
                Self {
                    $($name: find(Library::$library, $symbol).map(|address| {
                        type Function = unsafe extern "C" fn($($t),*) -> $ret;
                        // SAFETY: the caller vouches for the function at this address.
                        unsafe { core::mem::transmute::<NonNull<c_void>, Function>(address) }
                    }),)*
                }
            }
        }
    };
}
for_each_function!(table);

impl Api {
    /// The release that the runtime reports, such as `9.0.0`.
    ///
    /// The runtime reads it from under `ASCEND_HOME_PATH`, which need not be the install that is
    /// loaded, so prefer [`Loaded::release`](crate::Loaded::release). If it has no answer, this is
    /// the oldest release known to have the runtime's API level.
    pub fn release(&self) -> Option<String> {
        self.runtime_package_version()
            .or_else(|| self.release_of_api_level())
    }

    fn runtime_package_version(&self) -> Option<String> {
        let mut package = *b"runtime\0";
        let mut version = [0u8; ACL_PKG_VERSION_MAX_SIZE as usize];
        // SAFETY: the name ends in NUL, and the vendor writes at most ACL_PKG_VERSION_MAX_SIZE
        // bytes.
        let code = unsafe {
            self.aclsysGetVersionStr?(package.as_mut_ptr().cast(), version.as_mut_ptr().cast())
        };
        let version = CStr::from_bytes_until_nul(&version).ok()?.to_string_lossy();
        (code == ACL_SUCCESS && !version.is_empty()).then(|| version.into_owned())
    }

    fn release_of_api_level(&self) -> Option<String> {
        let mut major = 0;
        let mut minor = 0;
        let mut patch = 0;
        // SAFETY: the three outputs are valid for writes.
        let code = unsafe { self.aclrtGetVersion?(&mut major, &mut minor, &mut patch) };
        let release = match (code, major, minor) {
            (ACL_SUCCESS, 1, 13) => "8.1.RC1",
            (ACL_SUCCESS, 1, 16) => "8.5.0",
            (ACL_SUCCESS, 1, 17) => "9.0.0",
            _ => return None,
        };
        Some(release.into())
    }
}
