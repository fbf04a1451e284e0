//! The loader against installs that work, and the header against the Rust side.

mod faults;
mod fixture;

use std::{os::unix::fs::symlink, ptr::null_mut};

use cann_sys::{HcclCommConfig, Loaded, load};
use fixture::{ACL, Disk, HCCL, HCOMM, isolated};

/// What the loaded `HcclGetRootInfo` returns, which tells the stand-ins apart.
fn root_info_code(cann: &Loaded) -> u32 {
    // SAFETY: the stand-ins ignore their argument.
    unsafe { cann.api.HcclGetRootInfo.unwrap()(null_mut()) }.0
}

#[test]
fn the_8_1_layout_loads_through_its_links() {
    isolated(
        "the_8_1_layout_loads_through_its_links",
        &[("ASCEND_TOOLKIT_HOME", "latest")],
        |disk| {
            disk.library("8.1.RC1/runtime/lib64/libascendcl.so", ACL, &[]);
            disk.library(
                "8.1.RC1/hccl/lib64/libhccl.so",
                &[HCCL, HCOMM].concat(),
                &[],
            );
            disk.write(
                "latest/runtime/version.info",
                "Version=7.7.0.1.238\nversion_dir=8.1.RC1\n",
            );
            std::fs::create_dir(disk.path("latest/lib64")).unwrap();
            for (package, file) in [("runtime", "libascendcl.so"), ("hccl", "libhccl.so")] {
                let link = disk.path("latest/lib64").join(file);
                symlink(format!("../../8.1.RC1/{package}/lib64/{file}"), link).unwrap();
            }
        },
        |disk| {
            // The second load starts from the libraries that are in the process.
            for cann in [load::cann(None).unwrap(), load::cann(None).unwrap()] {
                assert_eq!(
                    cann.paths,
                    ["latest/lib64/libascendcl.so", "latest/lib64/libhccl.so"]
                        .map(|p| disk.path(p))
                );
                assert_eq!(cann.root, Some(disk.path("latest")));
                assert_eq!(cann.release().as_deref(), Some("8.1.RC1"));
                assert_eq!(root_info_code(&cann), 11);
            }
        },
    );
}

#[test]
fn symbols_are_found_in_both_libhccl_and_libhcomm() {
    isolated(
        "symbols_are_found_in_both_libhccl_and_libhcomm",
        &[("ASCEND_HOME_PATH", "cann")],
        |disk| {
            disk.toolkit("cann");
            // As if the linker had dropped libhccl's dependency on libhcomm.
            disk.library(
                "cann/lib64/libhccl.so",
                &[HCCL, "int HcclBarrier(void) { return 0; }"].concat(),
                &[],
            );
            disk.write("cann/lib64/libascendcl.so", "not needed from 8.5 on");
            disk.write(
                "cann/share/info/runtime/version.info",
                "Version=9.0.0\r\nversion_dir=cann\r\n",
            );
        },
        |_| {
            let cann = load::cann(None).unwrap();
            assert_eq!(root_info_code(&cann), 11);
            assert!(cann.api.HcclAllReduce.is_some() && cann.api.HcclBarrier.is_some());
            assert!(cann.api.HcclBatchPut.is_none() && cann.api.hcclMockVersion.is_none());
            assert_eq!(cann.release().as_deref(), Some("9.0.0"));
        },
    );
}

/// As in CANN 9.1, both libraries have a barrier, and libhccl has stubs of some of libhcomm's
/// calls. Its barrier returns 100 more than libhcomm's, or 5 if it finds libhcomm's in its own
/// place.
fn two_barriers(disk: &Disk) {
    let hcomm = "cann/lib64/libhcomm.so";
    let old = "int HcclBarrier(void) { return 1; }";
    let new = r#"void *dlsym(void *, const char *);
        int HcclGetRootInfo(void) { return 12; }
        int HcclBarrier(void) {
            int (*next)(void) = (int (*)(void))dlsym((void *)-1, "HcclBarrier");
            return next && next != HcclBarrier ? 100 + next() : 5;
        }"#;
    disk.library("cann/lib64/libacl_rt.so", ACL, &[]);
    disk.library(hcomm, &[HCOMM, old].concat(), &[]);
    disk.library("cann/lib64/libhccl.so", &[HCCL, new].concat(), &[hcomm]);
}

fn barrier_code(cann: &Loaded) -> u32 {
    // SAFETY: the stand-ins ignore their arguments.
    unsafe { cann.api.HcclBarrier.unwrap()(null_mut(), null_mut()) }.0
}

#[test]
fn the_barrier_of_libhccl_is_taken_and_reaches_libhcomm() {
    isolated(
        "the_barrier_of_libhccl_is_taken_and_reaches_libhcomm",
        &[("ASCEND_HOME_PATH", "cann")],
        two_barriers,
        |_| {
            for cann in [load::cann(None).unwrap(), load::cann(None).unwrap()] {
                assert_eq!(barrier_code(&cann), 101);
                assert_eq!(root_info_code(&cann), 11);
            }
        },
    );
}

#[test]
fn the_barrier_of_a_libhcomm_that_was_loaded_first_is_taken() {
    isolated(
        "the_barrier_of_a_libhcomm_that_was_loaded_first_is_taken",
        &[("ASCEND_HOME_PATH", "cann")],
        two_barriers,
        |disk| {
            use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
            let hcomm = disk.path("cann/lib64/libhcomm.so");
            // SAFETY: the stand-in has no initialisers.
            let _host = unsafe { Library::open(Some(hcomm), RTLD_NOW | RTLD_GLOBAL) }.unwrap();
            assert_eq!(barrier_code(&load::cann(None).unwrap()), 1);
        },
    );
}

#[test]
fn a_cann_in_the_process_beats_the_environment() {
    isolated(
        "a_cann_in_the_process_beats_the_environment",
        &[("ASCEND_HOME_PATH", "other")],
        |disk| {
            disk.toolkit("hosts");
            disk.toolkit("other");
        },
        |disk| {
            // SAFETY: the stand-in has no initialisers.
            let _host =
                unsafe { libloading::Library::new(disk.path("hosts/lib64/libacl_rt.so")) }.unwrap();
            let cann = load::cann(None).unwrap();
            assert_eq!(cann.paths[2], disk.path("hosts/lib64/libhccl.so"));
            assert_eq!(
                load::cann(Some(&disk.path("hosts/lib64"))).unwrap().paths,
                cann.paths
            );
            let conflict = load::cann(Some(&disk.path("other")))
                .unwrap_err()
                .to_string();
            assert!(
                conflict.contains(&format!(
                    "already loaded {}",
                    disk.show("hosts/lib64/libacl_rt.so")
                )),
                "{conflict}"
            );
        },
    );
}

#[test]
fn without_version_files_the_runtime_names_the_release() {
    isolated(
        "without_version_files_the_runtime_names_the_release",
        &[("LD_LIBRARY_PATH", "cann/lib64")],
        |disk| {
            disk.toolkit("cann");
            let versions =
                "int aclrtGetVersion(int *a, int *b, int *c) { *a = 1; *b = 16; *c = 0; return 0; }
            int aclsysGetVersionStr(char *package, char *out) {
                static int calls;
                for (int i = 0; i < 6; i++) out[i] = \"8.5.1\"[i];
                return calls++ || package[0] != 'r' ? 100003 : 0;
            }";
            disk.library("cann/lib64/libacl_rt.so", &[ACL, versions].concat(), &[]);
        },
        |_| {
            let cann = load::cann(None).unwrap();
            assert_eq!(cann.release().as_deref(), Some("8.5.1"));
            assert_eq!(
                cann.release().as_deref(),
                Some("8.5.0"),
                "the API level, once the first call fails"
            );
        },
    );
}

#[test]
fn libhccd_and_lccl_fill_only_their_own_functions() {
    isolated(
        "libhccd_and_lccl_fill_only_their_own_functions",
        &[("ATB_HOME_PATH", "atb")],
        |disk| {
            disk.toolkit("cann");
            let hccd =
                "int HcclInitComm(void) { return 0; } int HcclFinalizeComm(void) { return 0; }";
            disk.library("cann/lib64/libhccd.so", hccd, &["cann/lib64/libhccl.so"]);
            let mki = "atb/cxx_abi_0/lib/libmki.so";
            disk.library(mki, "unsigned cores(void) { return 40; }", &[]);
            let lcal = "unsigned cores(void); int LcclAllReduce(void) { return 0; } int LcclCommDestroy(void) { return 0; }
            unsigned _ZNK4Lcal4Lccl11GetBlockNumENS_8LcalTypeEjlij(void) { return cores(); }";
            disk.library("atb/cxx_abi_0/lib/liblcal.so", lcal, &[mki]);
        },
        |disk| {
            let cann = load::cann(Some(&disk.path("cann"))).unwrap();
            let hccd = load::hccd(&cann).unwrap().api;
            assert!(hccd.HcclInitComm.is_some() && hccd.HcclAllReduce.is_none());
            let lcal = load::lcal(None).unwrap();
            assert_eq!(lcal.root, Some(disk.path("atb/cxx_abi_0")));
            assert!(lcal.api.LcclAll2All.is_none() && lcal.api.aclInit.is_none());
            // SAFETY: the stand-in ignores its arguments.
            let blocks = unsafe {
                lcal.api.LcclGetBlockNum.unwrap()(null_mut(), Default::default(), 0, 0, 0, 0)
            };
            assert_eq!(blocks, 40);
        },
    );
}

/// The bytes that the vendor's `HcclCommConfigInit` leaves in 9.0, under the given header.
fn vendor_defaults(size: u64, version: u32) -> Vec<u8> {
    let mut bytes = vec![0; 2240];
    bytes[..8].copy_from_slice(&size.to_le_bytes());
    bytes[8..12].fill(0xf0);
    bytes[12..16].copy_from_slice(&version.to_le_bytes());
    for unset in [24, 28, 292, 296, 316, 2228] {
        bytes[unset..unset + 4].fill(0xff);
    }
    bytes[2232] = 16;
    bytes
}

#[test]
fn configs_from_rust_and_from_c_have_the_vendors_defaults() {
    isolated(
        "configs_from_rust_and_from_c_have_the_vendors_defaults",
        &[],
        |disk| {
            let source = "#include <cann.h>
            static uint32_t level;
            uint32_t HcclGetCommConfigCapability(void) { return level; }
            void init(uint32_t capability, HcclCommConfig *config) { level = capability; HcclCommConfigInit(config); }";
            disk.library("libconfig.so", source, &[]);
        },
        |disk| {
            // SAFETY: the library has no initialisers.
            let library = unsafe { libloading::Library::new(disk.path("libconfig.so")) }.unwrap();
            // SAFETY: this is the signature above.
            let init =
                unsafe { library.get::<extern "C" fn(u32, &mut [u64; 280])>(b"init") }.unwrap();
            for (capability, size, version) in
                [(5, 300, 5), (10, 2240, 10), (11, 2240, 10), (12, 2240, 10)]
            {
                let expected = vendor_defaults(size, version);
                let mut words = [u64::MAX; 280];
                init(capability, &mut words);
                assert_eq!(words.map(u64::to_ne_bytes).concat(), expected);
                // SAFETY: the sizes are equal, and any bits are a valid config.
                let from_c = unsafe { std::mem::transmute::<[u64; 280], HcclCommConfig>(words) };
                assert_eq!(
                    format!("{:?}", HcclCommConfig::portable(capability)),
                    format!("{from_c:?}")
                );
            }
        },
    );
}
