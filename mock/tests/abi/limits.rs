//! A device's streams, contexts and event ids run out.

use std::ptr;

use cann_sys::*;

use crate::{harness::*, processes::under};

#[test]
fn a_context_costs_one_of_the_device_s_streams() {
    under(&[&[], &[P310]], |case| {
        const NO_STREAM: i32 = 207008;
        ok!(aclrtSetDevice(0));
        // The default context has the first.
        for _ in 1..[1984, 1024][case] - 1 {
            ok!(aclrtCreateContext(&mut ptr::null_mut(), 0));
        }
        let last = Stream::new();
        fails(c!(aclrtCreateStream(&mut ptr::null_mut())), NO_STREAM, &[]);
        fails(
            c!(aclrtCreateContext(&mut ptr::null_mut(), 0)),
            NO_STREAM,
            &[],
        );
        drop(last);
        ok!(aclrtCreateContext(&mut ptr::null_mut(), 0));
        fails(c!(aclrtCreateStream(&mut ptr::null_mut())), NO_STREAM, &[]);
        ok!(aclrtDestroyContext(current_context()));
        Stream::on(0).sync().unwrap();
    });
}

#[test]
fn a_queued_recording_holds_an_event_id() {
    under(&[&[], &[P310]], |case| {
        let held = Stream::on(0);
        let other = Stream::new();
        let event = event();
        let gate = gate(&held);
        for _ in 0..[65_536, 1023][case] {
            ok!(aclrtRecordEvent(event, held.0));
        }
        fails(c!(aclrtRecordEvent(event, other.0)), 207007, &[]);
        let mut timer = ptr::null_mut();
        ok!(aclrtCreateEventExWithFlag(&mut timer, ACL_EVENT_TIME_LINE));
        ok!(aclrtRecordEvent(timer, other.0));
        drop(gate);
        ok!(aclrtRecordEvent(event, other.0));
        held.sync().unwrap();
    });
}
