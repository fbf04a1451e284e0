//! Transfers that fail, and peers that fall silent.

use std::{pin::pin, time::Duration};

use hccl::{
    ErrorKind::{self, Disconnected},
    Result,
    link::Extent,
    testing::inject_faults,
};
use test_support::{assert_fails, poll_with_panicking_waker};

use crate::{fixture::*, relay::Relay};

/// The caller, on device 0, is rank 0 of the link.
const BREAK_AT_THIRD_BATCH: &str = "break-link rank=0 peer=1 nth=3";

#[test]
fn a_link_that_breaks_within_a_get_gives_an_error_and_poison() -> Result<()> {
    for how in ["wait", "query", "await"] {
        let faults = inject_faults(BREAK_AT_THIRD_BATCH)?;
        let ([a, _b], near, far) = pair(1024)?;
        drop(faults);
        let reversed = (0..1024).map(|byte| Extent::new(byte, 1023 - byte, 1));
        let gate = gate(&near)?;
        let transfer = near.get(
            &mut a.memory.view_mut(),
            &near.remote_region("kv")?,
            reversed,
        )?;
        drop(gate);
        let outcome = match how {
            "wait" => transfer.wait(),
            "await" => pollster::block_on(transfer),
            _ => loop {
                if !matches!(transfer.query(), Ok(false)) {
                    break transfer.query().map(drop);
                }
            },
        };
        assert_fails(
            outcome,
            Disconnected,
            &["destination is undefined", "broken"],
        );
        // A query can see the failure before the mock has discarded the batch behind it.
        eventually(|| a.read()[512..] == [POISON; 512]);
        assert_fails(near.notify(b"done"), Disconnected, &["broken"]);
        assert_fails(far.notification(TIMEOUT), Disconnected, &[]);
    }
    Ok(())
}

#[test]
fn a_failure_that_nobody_waited_for_fails_what_follows_and_is_never_announced() -> Result<()> {
    let faults = inject_faults(BREAK_AT_THIRD_BATCH)?;
    let ([a, b], near, far) = pair(4)?;
    drop(faults);
    let remote = near.remote_region("kv")?;
    let gate = gate(&near)?;
    let put = |byte| near.put(&a.memory, &remote, [Extent::new(byte, byte, 1)]);
    let first = put(0)?;
    near.notify(b"first")?;
    drop((put(1)?, put(2)?));
    near.notify(b"third")?;
    let last = put(3)?;
    drop(gate);
    assert_eq!(far.notification(TIMEOUT)?, b"first");
    assert_fails(far.notification(TIMEOUT), Disconnected, &[]);
    assert_fails(last.wait(), Disconnected, &["broken"]);
    first.wait()?;
    assert_eq!(b.read()[..3], [pattern(0, 2), vec![POISON]].concat());
    Ok(())
}

#[test]
fn a_batch_that_is_refused_halfway_fails_the_link() -> Result<()> {
    let ([a, _b], near, _far) = pair(1024)?;
    // Only this thread's own calls meet its faults, so it must serve device 0.
    let put = std::thread::scope(|scope| {
        let put = || {
            let _faults = inject_faults("fail call=HcclBatchPut nth=2 code=1")?;
            let reversed = (0..1024).map(|byte| Extent::new(byte, 1023 - byte, 1));
            near.put(&a.memory, &near.remote_region("kv")?, reversed)
        };
        scope.spawn(put).join().unwrap()
    });
    assert_fails(put, ErrorKind::Vendor, &["HcclBatchPut", "undefined"]);
    assert_fails(near.check(), ErrorKind::Vendor, &["HcclBatchPut"]);
    Ok(())
}

#[test]
fn a_missed_deadline_fails_the_link_and_discards_the_work() -> Result<()> {
    for awaited in [false, true] {
        let ([a, _b], near, _far) = pair(64)?;
        let gate = gate(&near)?;
        let transfer = near.get(
            &mut a.memory.view_mut(),
            &near.remote_region("kv")?,
            whole(64),
        )?;
        let transfer = transfer.with_timeout(Duration::from_millis(30));
        let outcome = if awaited {
            pollster::block_on(transfer)
        } else {
            transfer.wait()
        };
        assert_fails(outcome, ErrorKind::Timeout, &["undefined"]);
        assert_fails(near.close(), ErrorKind::Timeout, &[]);
        drop(gate);
        eventually(|| a.read() == [POISON; 64]);
    }
    Ok(())
}

#[test]
fn the_heartbeat_finds_a_silent_peer_while_other_links_go_on() -> Result<()> {
    let a = End::new(0, 64)?;
    let b = End::new(1, 64)?;
    let (_near, healthy) = link(&a.builder(), &b.builder())?;
    let listener = listen(&b.builder().with_peer_timeout(Duration::from_secs(2)));
    let relay = Relay::new(listener.local_addr(), usize::MAX);
    let (_frozen, far) = connect_to(&listener, || a.builder().connect(relay.address, &secret()))?;
    let gate = gate(&far)?;
    let transfer = far.get(
        &mut b.memory.view_mut(),
        &far.remote_region("kv")?,
        whole(64),
    )?;
    relay.silence();
    assert_fails(pollster::block_on(transfer), Disconnected, &["silent"]);
    // The gate is still shut, so a drop that waited for the work would never end.
    drop(far);
    assert_works(&healthy, &b, &a);
    drop(gate);
    Ok(())
}

#[test]
fn a_failure_while_connecting_is_told_to_the_other_end() -> Result<()> {
    let a = End::new(0, 8)?;
    let b = End::new(1, 8)?;
    for call in [
        "HcclCommInitClusterInfoMemConfig",
        "HcclCommBindMem",
        "HcclCommPrepare",
    ] {
        let listener = listen(&b.builder());
        let (near, _far) = connect_to(&listener, || {
            let faults = inject_faults(&format!("fail call={call}"))?;
            let failed = a.builder().connect(listener.local_addr(), &secret());
            assert_fails(failed, ErrorKind::Vendor, &[call]);
            drop(faults);
            a.builder().connect(listener.local_addr(), &secret())
        })?;
        assert_works(&near, &a, &b);
    }
    Ok(())
}

#[test]
fn a_waker_that_panics_leaves_the_link_working() -> Result<()> {
    let (_ends, ours, theirs) = pair(8)?;
    let mut notification = pin!(theirs.notification_async(TIMEOUT));
    let woken = poll_with_panicking_waker(notification.as_mut());
    ours.notify(b"first")?;
    woken.recv_timeout(TIMEOUT).unwrap();
    ours.notify(b"second")?;
    assert_eq!(pollster::block_on(notification)?, b"first");
    assert_eq!(theirs.notification(TIMEOUT)?, b"second");
    Ok(())
}
