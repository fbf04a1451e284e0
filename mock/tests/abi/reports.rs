//! When the host learns of a failed task, in hardware mode.

use std::{
    sync::mpsc,
    thread::sleep,
    time::{Duration, Instant},
};

use cann_sys::*;

use crate::{harness::*, processes::under};

/// A fault that the mock's device does not log, so that the monitor never reads it.
const UNLOGGED: i32 = 507035;
/// Longer than the monitor's period.
const PERIOD: Duration = Duration::from_millis(1300);

/// A stream in stop mode whose kernel has failed with `code`, and an event behind that kernel.
fn failed(code: i32) -> (Stream, aclrtEvent) {
    let stream = Stream::in_new_context(0).stopping();
    let gate = gate(&stream);
    let (held, released) = mpsc::channel::<()>();
    kernel(&stream, move || {
        // The kernel is released after its report has been left.
        let _held = &held;
        code
    });
    let event = record(&stream);
    drop(gate);
    eventually(|| released.try_recv() == Err(mpsc::TryRecvError::Disconnected));
    (stream, event)
}

#[test]
fn queries_never_read_a_report_and_a_synchronize_that_waits_does() {
    under(&[&[HARDWARE]], |_| {
        let (stream, event) = failed(UNLOGGED);
        let other_device = Stream::on(1);
        let _gate = gate(&other_device);
        other_device.hangs();
        let same_device = Stream::on(0);
        same_device.sync().unwrap();
        let _gate = gate(&same_device);
        sleep(PERIOD);
        assert_eq!(
            (is_complete(event), stream.is_idle()),
            (Ok(false), Ok(false))
        );
        same_device.hangs();
        fails(is_complete(event), UNLOGGED, &[]);
    });
}

#[test]
fn the_monitor_reads_a_logged_fault_and_one_query_still_succeeds() {
    under(&[&[HARDWARE]], |_| {
        let start = Instant::now();
        let (_stream, event) = failed(FAULT);
        eventually(|| is_complete(event).unwrap());
        assert!(start.elapsed() >= Duration::from_secs(1));
        fails(is_complete(event), FAULT, &[]);
    });
}

#[test]
fn the_monitor_needs_no_query() {
    under(&[&[HARDWARE]], |_| {
        let (_stream, _) = failed(FAULT);
        sleep(PERIOD);
        fails(
            try_fill(&Stream::new(), &Buffer::filled(0, 1), 0),
            FAULT,
            &[],
        );
    });
}

#[test]
fn an_event_synchronize_that_reads_the_report_succeeds_once() {
    under(&[&[HARDWARE]], |_| {
        let (_stream, event) = failed(UNLOGGED);
        ok!(aclrtSynchronizeEventWithTimeout(event, DEADLINE));
        fails(is_complete(event), UNLOGGED, &[]);
    });
}

#[test]
fn every_64th_task_reads_the_reports() {
    under(&[&[HARDWARE]], |_| {
        let (_stream, event) = failed(UNLOGGED);
        let other = Stream::new();
        let x = Buffer::filled(0, 1);
        (1..64).for_each(|_| fill(&other, &x, 0));
        assert_eq!(is_complete(event), Ok(false));
        fill(&other, &x, 0);
        fails(try_fill(&other, &x, 0), UNLOGGED, &[]);
    });
}
