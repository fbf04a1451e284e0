//! 2-D copies, access between devices, and events without an id.

use std::ptr;

use cann_sys::{aclrtMemcpyKind as Kind, *};

use crate::{harness::*, processes::under};

#[test]
fn rows_are_copied_within_a_device_from_9_0_and_not_on_a_310p() {
    let old = ("HCCL_MOCK_RELEASE", "8.5.0");
    let new = ("HCCL_MOCK_RELEASE", "9.0.0");
    under(&[&[new], &[old], &[new, P310]], |case| {
        let stream = Stream::on(0);
        let x = Buffer::of(&[1, 2, 3, 4]);
        let y = Buffer::of(&[0, 0]);
        let copy = |from, width, height, kind| {
            c!(aclrtMemcpy2dAsync(
                y.at, 4, from, 8, width, height, kind, stream.0
            ))
        };
        let host = [5, 6, 7, 8];
        let up = Kind::ACL_MEMCPY_HOST_TO_DEVICE;
        fails(copy(host.as_ptr().cast(), 5, 2, up), 100000, &["pitch"]);
        fails(copy(host.as_ptr().cast(), 4, 0, up), 100000, &["positive"]);
        fails(
            copy(host.as_ptr().cast(), 4, 5_242_881, up),
            107000,
            &["limits"],
        );
        copy(host.as_ptr().cast(), 4, 2, up).unwrap();
        assert_eq!(y.read(), [5, 7]);
        let within = copy(x.at, 4, 2, Kind::ACL_MEMCPY_DEVICE_TO_DEVICE);
        if case > 0 {
            return fails(within, 100000, &["each row"]);
        }
        within.and(stream.sync()).unwrap();
        assert_eq!(y.read(), [1, 3]);
    });
}

#[test]
fn a_copy_between_devices_needs_access_both_ways() {
    under(&[&[]], |_| {
        ok!(aclrtSetDevice(1));
        let y = Buffer::of(&[0]);
        fails(c!(aclrtDeviceEnablePeerAccess(1, 0)), 100000, &["own peer"]);
        ok!(aclrtDeviceEnablePeerAccess(0, 0));
        let stream = Stream::on(0);
        let x = Buffer::of(&[7]);
        let kind = Kind::ACL_MEMCPY_DEVICE_TO_DEVICE;
        let copy = || c!(aclrtMemcpyAsync(y.at, 4, x.at, 4, kind, stream.0));
        fails(copy(), 107000, &["device 0 has no access"]);
        ok!(aclrtDeviceEnablePeerAccess(1, 0));
        copy().and(stream.sync()).unwrap();
        assert_eq!(y.read(), [7]);
        ok!(aclrtDeviceDisablePeerAccess(1));
        fails(copy(), 107000, &["device 0 has no access"]);
    });
}

#[test]
fn no_stream_can_wait_for_an_event_without_an_id() {
    let stream = Stream::on(0);
    let mut event = ptr::null_mut();
    ok!(aclrtCreateEventExWithFlag(
        &mut event,
        ACL_EVENT_CAPTURE_STREAM_PROGRESS
    ));
    ok!(aclrtRecordEvent(event, stream.0));
    fails(
        c!(aclrtStreamWaitEvent(stream.0, event)),
        207000,
        &["ACL_EVENT_SYNC"],
    );
    ok!(aclrtSynchronizeEvent(event));
    ok!(aclrtDestroyEvent(event));
}
