//! What the communicators of one name share in a process.

use std::{ffi::CStr, ptr};

use cann_sys::*;

use crate::harness::*;

/// A group of one rank on `device`.
fn init(name: &CStr, device: i32) -> HcclComm {
    let root = root_info();
    let mut comm = ptr::null_mut();
    let mut config = HcclCommConfig::portable(12);
    for (to, &byte) in config.hcclCommName.iter_mut().zip(name.to_bytes()) {
        *to = byte as _;
    }
    ok!(aclrtSetDevice(device));
    ok!(HcclCommInitRootInfoConfig(1, &root, 0, &config, &mut comm));
    comm
}

#[test]
fn all_of_a_name_may_be_destroyed_before_the_next_is_made() {
    for _ in 0..2 {
        for comm in [0, 1, 2].map(|device| init(c"in turn", device)) {
            ok!(HcclCommDestroy(comm));
        }
    }
}

#[test]
fn a_destroy_after_another_and_an_init_is_a_double_free() {
    let [early, late] = [0, 1].map(|device| init(c"twice", device));
    ok!(HcclCommDestroy(early));
    let next = init(c"twice", 0);
    fails(
        c!(HcclCommDestroy(late)),
        HcclResult::HCCL_E_INTERNAL,
        &["double free", "\"twice\""],
    );
    ok!(HcclCommDestroy(next));
}

#[test]
fn freeing_the_newer_context_first_avoids_it() {
    let name = c"freed first";
    let [early, late] = [0, 1].map(|device| init(name, device));
    let find = || {
        let mut context = ptr::null_mut();
        unsafe { API.FindDispatcherByCommId.unwrap()(&mut context, name.as_ptr()) }
            .then_some(context)
    };
    ok!(HcclCommDestroy(early));
    assert_eq!(find(), None);
    let next = init(name, 0);
    ok!(DestroyDispatcherCtx(find().unwrap(), name.as_ptr()));
    ok!(HcclCommDestroy(late));
    ok!(HcclCommDestroy(next));
}
