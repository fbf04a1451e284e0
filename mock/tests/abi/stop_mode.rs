//! What a failed task or an abort does to streams, events and contexts.

use std::sync::mpsc::Sender;

use cann_sys::*;

use crate::{harness::*, processes::under};

const UNSUPPORTED: i32 = 207000;

fn set_mode(stream: aclrtStream, mode: u32) -> Outcome {
    c!(aclrtSetStreamFailureMode(stream, mode.into()))
}

/// Enqueues a kernel that fails with `code` once the result is dropped.
fn fail_later(stream: &Stream, code: i32) -> Sender<()> {
    let gate = gate(stream);
    kernel(stream, move || code);
    gate
}

#[test]
fn stop_mode_belongs_to_the_context_and_cannot_be_undone() {
    under(&[&[DEFAULT], &[HARDWARE]], |_| {
        let earlier = Stream::in_new_context(0);
        let asked = Stream::new().stopping();
        set_mode(asked.0, ACL_STOP_ON_FAILURE).unwrap();
        fails(set_mode(asked.0, ACL_CONTINUE_ON_FAILURE), UNSUPPORTED, &[]);
        set_mode(earlier.0, ACL_CONTINUE_ON_FAILURE).unwrap();
        let streams = [earlier, Stream::new()];
        let x = Buffer::filled(7, 1);
        let gates = streams.each_ref().map(|stream| fail_later(stream, 1));
        streams.iter().for_each(|stream| fill(stream, &x, 0));
        drop(gates);
        for stream in streams.iter().chain(&streams) {
            fails(stream.sync(), FAULT, &[]);
        }
        assert_eq!(x.read(), [7]);
    });
}

#[test]
fn in_continue_mode_later_tasks_run_and_one_synchronize_fails() {
    under(&[&[DEFAULT], &[HARDWARE]], |_| {
        let _elsewhere = Stream::in_new_context(0).stopping();
        let stream = Stream::in_new_context(0);
        let x = Buffer::filled(7, 1);
        kernel(&stream, || 507035);
        kernel(&stream, || 1);
        fill(&stream, &x, 0);
        let event = record(&stream);
        ok!(aclrtSynchronizeEventWithTimeout(event, DEADLINE));
        assert_eq!((is_complete(event), stream.is_idle()), (Ok(true), Ok(true)));
        fails(stream.sync(), 507035, &[]);
        stream.sync().unwrap();
        assert_eq!(x.read(), [0]);
    });
}

#[test]
fn only_the_default_mode_passes_on_what_a_kernel_says() {
    under(&[&[DEFAULT], &[HARDWARE]], |case| {
        let stream = Stream::on(0);
        kernel(&stream, || {
            ok!(hcclMockDescribeFailure(c"index 9 of 4".as_ptr()));
            -1
        });
        let (code, message) = stream.sync().unwrap_err();
        assert_eq!((code, message.contains("index 9 of 4")), (FAULT, case == 0));
    });
}

#[test]
fn on_hardware_a_failure_reaches_all_of_its_context_but_copies_succeed() {
    under(&[&[HARDWARE]], |_| {
        let elsewhere = Stream::in_new_context(0).stopping();
        let failing = Stream::in_new_context(0).stopping();
        let other = Stream::new();
        let x = Buffer::filled(7, 1);
        let finished = record(&other);
        other.sync().unwrap();
        kernel(&failing, || 1);
        fails(failing.sync(), FAULT, &[]);
        ok!(aclrtStreamAbort(failing.0));
        for stream in [&failing, &other, &Stream::new()] {
            fails(stream.sync(), FAULT, &[]);
            fails(stream.is_idle(), FAULT, &[]);
            fails(try_fill(stream, &x, 0), FAULT, &[]);
        }
        fails(is_complete(finished), FAULT, &[]);
        fails(c!(aclrtSynchronizeEvent(finished)), FAULT, &[]);
        assert_eq!(x.read(), [7]);
        assert_eq!(Buffer::of(&[3]).read(), [3]);
        ok!(aclrtFree(std::mem::ManuallyDrop::new(x).at));
        elsewhere.sync().unwrap();
    });
}

#[test]
fn by_default_a_failure_reaches_only_the_streams_that_wait_for_it() {
    under(&[&[DEFAULT]], |_| {
        let failing = Stream::on(0).stopping();
        let [queued, later, other] = [(); 3].map(|()| Stream::new());
        let x = Buffer::filled(7, 1);
        let finished = record(&failing);
        let gate = fail_later(&failing, 1);
        let discarded = record(&failing);
        ok!(aclrtStreamWaitEvent(queued.0, discarded));
        fill(&queued, &x, 0);
        drop(gate);
        fails(failing.sync(), FAULT, &["returned 1"]);
        ok!(aclrtStreamWaitEvent(later.0, discarded));
        for stream in [&queued, &later] {
            fails(stream.sync(), FAULT, &["will never be set", "returned 1"]);
        }
        fails(is_complete(discarded), FAULT, &[]);
        assert_eq!((is_complete(finished), x.read()), (Ok(true), vec![7]));
        fill(&other, &x, 0);
        other.sync().unwrap();
    });
}

#[test]
fn on_hardware_a_queued_wait_for_failed_work_hangs_and_a_later_one_is_skipped() {
    under(&[&[HARDWARE]], |_| {
        let failing = Stream::in_new_context(0).stopping();
        let gate = fail_later(&failing, 1);
        let discarded = record(&failing);
        let queued = Stream::in_new_context(0);
        let later = Stream::new();
        let x = Buffer::filled(7, 1);
        let y = Buffer::filled(7, 1);
        ok!(aclrtStreamWaitEvent(queued.0, discarded));
        fill(&queued, &x, 0);
        drop(gate);
        fails(failing.sync(), FAULT, &[]);
        queued.hangs();
        ok!(aclrtStreamWaitEvent(later.0, discarded));
        fill(&later, &y, 0);
        later.sync().unwrap();
        assert_eq!([x.read(), y.read()], [[7], [0]]);
    });
}

#[test]
fn after_an_abort_discarded_work_looks_done_and_queued_waits_never_pass() {
    under(&[&[DEFAULT], &[HARDWARE]], |case| {
        let aborted = Stream::on(0).stopping();
        let queued = Stream::new();
        let later = Stream::new();
        let word = Buffer::filled(0, 2);
        let x = Buffer::filled(7, 1);
        ok!(aclrtValueWait(
            word.at,
            1,
            ACL_STREAM_WAIT_VALUE_EQ,
            aborted.0
        ));
        fill(&aborted, &x, 0);
        let discarded = record(&aborted);
        ok!(aclrtStreamWaitEvent(queued.0, discarded));
        fill(&queued, &x, 0);
        ok!(aclrtStreamAbort(aborted.0));
        assert_eq!(is_complete(discarded), Ok(true));
        ok!(aclrtSynchronizeEvent(discarded));
        aborted.sync().unwrap();
        ok!(aclrtStreamWaitEvent(later.0, discarded));
        later.sync().unwrap();
        if case == 0 {
            fails(queued.sync(), 107023, &["will never be set"]);
        } else {
            queued.hangs();
            ok!(aclrtStreamAbort(queued.0));
            queued.sync().unwrap();
        }
        assert_eq!(x.read(), [7]);
        fill(&aborted, &x, 0);
        aborted.sync().unwrap();
        assert_eq!(x.read(), [0]);
    });
}

#[test]
fn a_wait_during_an_abort_is_told_of_it() {
    under(&[&[DEFAULT], &[HARDWARE]], |_| {
        let stream = Stream::on(0);
        let word = Buffer::filled(0, 2);
        let handle = stream.0.expose_provenance();
        // A wait that starts after the abort succeeds, so this tries until one came first.
        eventually(|| {
            ok!(aclrtValueWait(
                word.at,
                1,
                ACL_STREAM_WAIT_VALUE_EQ,
                stream.0
            ));
            let aborter = std::thread::spawn(move || {
                ok!(aclrtSetDevice(0));
                std::thread::sleep(std::time::Duration::from_millis(50));
                ok!(aclrtStreamAbort(std::ptr::with_exposed_provenance_mut(
                    handle
                )));
            });
            let waited = stream.sync();
            aborter.join().unwrap();
            waited.is_err_and(|(code, _)| code == 107023)
        });
    });
}

#[test]
fn a_memory_fault_fails_every_context_of_its_device_until_that_is_closed() {
    under(&[&[HARDWARE], &[HARDWARE]], |case| {
        let code = [507053, 507054][case];
        let other_device = Stream::on(1);
        let failing = Stream::on(0);
        kernel(&failing, move || code);
        let other = Stream::in_new_context(0);
        let context = current_context();
        for stream in [&failing, &failing, &other] {
            fails(stream.sync(), code, &[]);
        }
        other_device.sync().unwrap();
        ok!(aclrtResetDeviceForce(0));
        fails(other.sync(), code, &[]);
        ok!(aclrtDestroyContext(context));
        Stream::on(0).sync().unwrap();
    });
}

#[test]
fn a_device_abort_clears_a_failed_context_and_keeps_stop_mode() {
    under(&[&[DEFAULT], &[HARDWARE]], |_| {
        let stream = Stream::on(0).stopping();
        let x = Buffer::filled(7, 1);
        for code in [FAULT, 507053] {
            let gate = fail_later(&stream, code);
            fill(&stream, &x, 0);
            let discarded = record(&stream);
            drop(gate);
            fails(stream.sync(), code, &[]);
            ok!(aclrtDeviceTaskAbort(0, 0));
            stream.sync().unwrap();
            assert_eq!((is_complete(discarded), x.read()), (Ok(true), vec![7]));
        }
        fill(&stream, &x, 0);
        stream.sync().unwrap();
        assert_eq!(x.read(), [0]);
    });
}

#[test]
fn a_310p_takes_the_mode_per_stream_and_aborts_nothing() {
    under(&[&[P310, DEFAULT]], |_| {
        let asked = Stream::on(0).stopping();
        let other = Stream::new();
        let x = Buffer::filled(7, 1);
        let null = std::ptr::null_mut();
        fails(set_mode(null, ACL_STOP_ON_FAILURE), UNSUPPORTED, &[]);
        fails(c!(aclrtStreamAbort(asked.0)), UNSUPPORTED, &[]);
        fails(c!(aclrtDeviceTaskAbort(0, 0)), UNSUPPORTED, &[]);
        for (stream, expected) in [(&asked, 7), (&other, 0)] {
            let gate = fail_later(stream, 1);
            fill(stream, &x, 0);
            drop(gate);
            fails(stream.sync(), FAULT, &[]);
            assert_eq!(x.read(), [expected]);
        }
    });
}

#[test]
fn after_a_fault_a_310p_gives_up_waits_with_success_until_a_reset() {
    under(&[&[P310, HARDWARE]], |_| {
        let failing = Stream::on(0);
        kernel(&failing, || 1);
        fails(failing.sync(), FAULT, &[]);
        let stuck = Stream::in_new_context(0).stopping();
        let gate = gate(&stuck);
        ok!(aclrtSynchronizeEventWithTimeout(record(&stuck), DEADLINE));
        assert_eq!(stuck.is_idle(), Ok(false));

        // Only the default stream's waits do not give up, and every synchronize joins them.
        let default = Stream(std::ptr::null_mut());
        kernel(&default, || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            0
        });
        ok!(aclrtSynchronizeStreamWithTimeout(Stream::new().0, 10));
        assert_eq!(default.is_idle(), Ok(true));

        drop(gate);
        ok!(aclrtDestroyContext(current_context()));
        ok!(aclrtResetDeviceForce(0));
        let stuck = Stream::on(0).stopping();
        let _gate = crate::harness::gate(&stuck);
        stuck.hangs();
    });
}
