//! Requests: cancelling, deadlines, turns, and when their memory is safe.

use std::{thread, time::Duration};

use hccl::{
    Error, ErrorKind, Result,
    link::{Extent, Link, Request, RequestBuilder},
    testing,
};
use test_support::{
    assert_fails, assert_invalid,
    process::{alone, in_both_modes},
};

use crate::{fixture::*, layouts::*, relay::Relay, shards::*};

const BATCH: usize = 256;
/// The most batches that a link has in flight.
const WINDOW: usize = 4;
const LONG: usize = 20 * BATCH;
const BRIEF: Duration = Duration::from_millis(50);

/// Gets `count` bytes, of which no two are neighbours, and so each take a descriptor.
pub fn get_bytes(
    link: &Link,
    request: RequestBuilder<'_>,
    end: &End,
    count: usize,
) -> Result<Request> {
    let extents = (0..count).map(|n| Extent::new(2 * n, 2 * n, 1));
    request.get(
        &mut end.memory.view_mut(),
        &link.remote_region("kv")?,
        extents,
    )
}

/// Waits until `link` has queued so many batches.
pub fn wait_for_batches(link: &Link, count: usize) {
    eventually(|| link.counters().operations >= count as u64);
}

#[test]
fn cancelling_withholds_what_was_not_sent() -> Result<()> {
    let ([a, b], link, far) = pair(2 * LONG)?;
    let gate = gate(&link)?;
    let request = get_bytes(&link, link.request().with_notification(b"never"), &a, LONG)?;
    let drained = request.drained();
    wait_for_batches(&link, WINDOW);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| request.wait());
        assert!(request.cancel() && !request.cancel());
        assert_fails(waiting.join().unwrap(), ErrorKind::Cancelled, &["drained"]);
    });
    assert_fails(drained.wait(BRIEF), ErrorKind::Timeout, &["wait again"]);
    drop(gate);
    pollster::block_on(drained);

    let mut expected = pattern(0, 2 * LONG);
    let source = b.read();
    (0..WINDOW * BATCH).for_each(|n| expected[2 * n] = source[2 * n]);
    link.notify(b"later")?;
    assert_eq!(far.notification(TIMEOUT)?, b"later");
    assert!(a.read() == expected);
    assert_works(&link, &a, &b);
    Ok(())
}

#[test]
fn a_request_that_waits_for_its_kernel_holds_up_nothing() -> Result<()> {
    let ([a, b], link, far) = pair(8)?;
    let (gate, event) = closed_gate(link.device())?;
    let behind = || link.request().after(&event);
    let patient = get_bytes(&link, behind().with_notification(b"patient"), &a, 2)?;
    let hasty = get_bytes(&link, behind().with_timeout(BRIEF), &a, 4)?;
    let dropped = get_bytes(&link, behind(), &a, 4)?.drained();

    get_bytes(&link, link.request().with_notification(b"free"), &a, 1)?.wait()?;
    link.notify(b"ordered")?;
    assert_eq!(far.notification(TIMEOUT)?, b"free");
    assert_eq!(far.notification(TIMEOUT)?, b"ordered");
    let timed_out = pollster::block_on(&hasty);
    assert_fails(
        timed_out,
        ErrorKind::Timeout,
        &["the work that it waits for"],
    );
    hasty.drained().wait(TIMEOUT)?;
    dropped.wait(TIMEOUT)?;
    assert!(!patient.query()?);

    drop(gate);
    patient.wait()?;
    assert!(patient.drained().query() && !patient.cancel());
    assert_eq!(far.notification(TIMEOUT)?, b"patient");
    let (ours, theirs) = (pattern(0, 8), b.read());
    assert_eq!(a.read()[..4], [theirs[0], ours[1], theirs[2], ours[3]]);
    assert_eq!(a.read()[4..], ours[4..]);
    Ok(())
}

#[test]
fn a_failed_kernel_fails_only_its_request() {
    in_both_modes(|| {
        let ([a, b], link, _far) = pair(8)?;
        let stream = link.device().new_stream()?;
        let earlier = link.request().after(&stream.record()?);
        get_bytes(&link, earlier, &a, 1)?.wait()?;
        let (gate, event) = closed_gate(link.device())?;
        stream.wait_event(&event)?;
        testing::kernel(&stream, "attention", &[], |_| {
            Err(Error::other("it faulted"))
        })?;
        let request = get_bytes(&link, link.request().after(&stream.record()?), &a, 4)?;
        drop(gate);
        assert_eq!(request.wait().unwrap_err().code(), Some(507015));
        request.drained().wait(TIMEOUT)?;

        // On hardware, the kernel has ended the device's other streams too.
        let stream = link.device().new_stream()?;
        assert_eq!(stream.download(&a.memory)?[1..], pattern(0, 8)[1..]);
        let later = link.request().after(&stream.record()?);
        later
            .get(
                &mut a.memory.view_mut(),
                &link.remote_region("kv")?,
                whole(8),
            )?
            .wait()?;
        assert_eq!(stream.download(&a.memory)?, b.read());
        Ok(())
    });
}

/// A wait on the link's stream would need a write in the kernel's context, which a later kernel can
/// end at any time.
#[test]
fn a_finished_kernels_context_has_no_part_in_the_request() {
    alone(&[("HCCL_MOCK_FAULT", "fail call=aclrtValueWrite")], || {
        let ([a, b], link, _far) = pair(8)?;
        let (gate, event) = closed_gate(link.device())?;
        let request = get_bytes(&link, link.request().after(&event), &a, 1)?;
        drop(gate);
        request.wait()?;
        assert_eq!(a.read()[0], b.read()[0]);
        assert_works(&link, &a, &b);
        Ok(())
    });
}

#[test]
fn short_requests_and_urgent_notifications_overtake() -> Result<()> {
    let ([a, _b], link, far) = pair(2 * LONG)?;
    let gate = gate(&link)?;
    let long = get_bytes(&link, link.request().with_notification(b"long"), &a, LONG)?;
    wait_for_batches(&link, WINDOW);
    let short = get_bytes(&link, link.request().with_notification(b"short"), &a, 1)?;
    let late = get_bytes(&link, link.request().with_timeout(BRIEF), &a, 1)?;
    assert_fails(late.wait(), ErrorKind::Timeout, &["had not landed"]);
    link.notify_now(b"urgent")?;
    assert_eq!(far.notification(TIMEOUT)?, b"urgent");
    drop(gate);
    assert_eq!(far.notification(TIMEOUT)?, b"short");
    assert_eq!(far.notification(TIMEOUT)?, b"long");
    short.wait().and(long.wait())
}

#[test]
fn aborting_a_shared_link_ends_every_wait_and_needs_no_fence() -> Result<()> {
    let ([a, _b], link, far) = pair(2 * LONG)?;
    let _gate = gate(&link)?;
    let request = get_bytes(&link, link.request(), &a, LONG)?;
    wait_for_batches(&link, WINDOW);
    let transfer = link.put(&a.memory, &link.remote_region("kv")?, whole(1))?;
    thread::scope(|scope| {
        let waits = [
            scope.spawn(|| request.wait()),
            scope.spawn(|| transfer.wait()),
            scope.spawn(|| link.notification(TIMEOUT).map(drop)),
        ];
        link.abort();
        for wait in waits {
            assert_fails(wait.join().unwrap(), ErrorKind::Poisoned, &["aborted"]);
        }
    });
    request.drained().wait(TIMEOUT)?;
    assert_fails(
        get_bytes(&link, link.request(), &a, 1),
        ErrorKind::Poisoned,
        &["aborted"],
    );
    assert_fails(far.notification(TIMEOUT), ErrorKind::Disconnected, &[]);
    assert!(!link.close().unwrap_err().to_string().contains("deregister"));
    Ok(())
}

#[test]
fn against_a_silent_peer_only_the_fence_drains_what_was_in_flight() -> Result<()> {
    let (a, b) = (End::new(0, 2 * LONG)?, End::new(1, 2 * LONG)?);
    let listener = listen(&a.builder().with_peer_timeout(Duration::from_secs(3)));
    let relay = Relay::new(listener.local_addr(), usize::MAX);
    let (_far, link) = connect_to(&listener, || b.builder().connect(relay.address, &secret()))?;
    let _gate = gate(&link)?;
    let sent = get_bytes(&link, link.request(), &a, LONG)?;
    wait_for_batches(&link, WINDOW);
    let unsent = get_bytes(&link, link.request(), &a, 1)?;
    relay.silence();
    assert_fails(sent.wait(), ErrorKind::Disconnected, &["undefined"]);
    assert_fails(unsent.wait(), ErrorKind::Disconnected, &[]);
    unsent.drained().wait(TIMEOUT)?;

    let drained = sent.drained();
    assert_fails(link.close(), ErrorKind::Disconnected, &["deregister"]);
    assert!(drained.needs_fence());
    assert_fails(
        drained.wait(BRIEF),
        ErrorKind::Timeout,
        &["Region::deregister"],
    );
    a.region.deregister()?;
    assert!(drained.query() && !drained.needs_fence());
    Ok(())
}

#[test]
fn closing_finishes_its_own_requests_and_fails_the_peers_unsent_ones() -> Result<()> {
    let ([a, b], link, far) = pair(2 * LONG)?;
    let (_gate, event) = closed_gate(far.device())?;
    let unsent = get_bytes(&far, far.request().after(&event), &b, 1)?;
    let long = get_bytes(&link, link.request().with_notification(b"last"), &a, LONG)?;
    link.close()?;
    assert!(long.query()?);
    assert_eq!(far.notification(TIMEOUT)?, b"last");
    assert_fails(unsent.wait(), ErrorKind::Disconnected, &["closed the link"]);
    unsent.drained().wait(TIMEOUT)?;
    far.close()
}

/// A rank of four, and the rank of two that has its heads among others.
fn narrow_and_wide() -> Result<([Shard; 2], [End; 2], Link, Link)> {
    let [ours, theirs] = [2..4, 0..4].map(|heads| Shard::dense(0..8, heads, 4));
    let (a, b) = (end_with(0, &ours)?, end_with(1, &theirs)?);
    let (near, far) = link_shards((&a, &ours), (&b, &theirs))?;
    Ok(([ours, theirs], [a, b], near, far))
}

#[test]
fn the_peer_carries_out_a_push_into_some_of_its_heads() -> Result<()> {
    let ([ours, theirs], [a, b], link, far) = narrow_and_wide()?;
    let (cache, remote) = (ours.cache(&a.memory)?, link.remote_cache("cache")?);
    let (from, to) = ([1, 7, 4], [6, 0, 3]);
    let push = || {
        link.request()
            .with_notification(b"landed")
            .push(&cache, &from, &remote, &to)
    };
    let mut expected = b.read();
    copy_elements(
        (&ours, &from, &a.read()),
        (&theirs, &to, &mut expected),
        0..48,
    );
    let request = push()?;
    assert_eq!(far.notification(TIMEOUT)?, b"landed");
    assert!(b.read() == expected);
    request.wait()?;
    // Token by token, it would be three batches of this end's.
    assert_eq!(
        [link.counters().operations, far.counters().operations],
        [0, 1]
    );

    let open = gate(&far)?;
    let cancelled = push()?;
    wait_for_batches(&far, 2);
    assert!(cancelled.cancel());
    assert_fails(cancelled.drained().wait(BRIEF), ErrorKind::Timeout, &[]);
    drop(open);
    cancelled.drained().wait(TIMEOUT)?;

    let more_than_the_peer_takes = Result::<Vec<_>>::from_iter(
        (0..100).map(|_| link.request().push(&cache, &from[..1], &remote, &to[..1])),
    )?;
    more_than_the_peer_takes
        .iter()
        .try_for_each(Request::wait)?;
    assert_eq!(far.counters().operations, 102);

    let _gate = gate(&far)?;
    let lost = push()?;
    wait_for_batches(&far, 103);
    far.abort();
    assert_fails(lost.wait(), ErrorKind::Disconnected, &["undefined"]);
    lost.drained().wait(TIMEOUT)?;
    assert_fails(far.notification(TIMEOUT), ErrorKind::Poisoned, &["aborted"]);
    Ok(())
}

#[test]
fn after_the_senders_fence_dropping_its_link_frees_the_receivers_blocks() -> Result<()> {
    let [ours, theirs] = [2..4, 0..4].map(|heads| Shard::dense(0..8, heads, 4));
    let (a, b) = (end_with(0, &ours)?, end_with(1, &theirs)?);
    let cache = ours.cache(&a.memory)?;
    let sender = a.builder().with_cache(&cache);
    let listener = listen(&sender.with_peer_timeout(Duration::from_secs(3)));
    let relay = Relay::new(listener.local_addr(), usize::MAX);
    let receiver = b.builder().with_cache(&theirs.cache(&b.memory)?);
    let (far, link) = connect_to(&listener, || receiver.connect(relay.address, &secret()))?;
    let gate = gate(&far)?;
    let remote = link.remote_cache("cache")?;
    let request = link.request().push(&cache, &[1], &remote, &[2])?;
    wait_for_batches(&far, 1);
    relay.silence();
    assert_fails(request.wait(), ErrorKind::Disconnected, &["undefined"]);
    let drained = request.drained();
    eventually(|| drained.needs_fence());
    a.region.deregister()?;
    assert!(drained.query());

    drop(far);
    let reused = noise(7, b.memory.len());
    b.write(&reused)?;
    drop(gate);
    assert!(b.read() == reused);
    Ok(())
}

#[test]
fn the_drained_of_a_dropped_request_covers_its_batches_in_flight() -> Result<()> {
    let ([a, b], link, _far) = pair(8)?;
    let gate = gate(&link)?;
    let request = get_bytes(&link, link.request(), &a, 1)?;
    let drained = request.drained();
    wait_for_batches(&link, 1);
    drop(request);
    assert_fails(drained.wait(BRIEF), ErrorKind::Timeout, &["wait again"]);
    drop(gate);
    drained.wait(TIMEOUT)?;
    assert_eq!(a.read()[0], b.read()[0]);
    Ok(())
}

#[test]
fn a_refused_operator_fails_only_its_request() {
    alone(
        &[("HCCL_MOCK_FAULT", "fail call=aclnnInplaceCopy nth=1")],
        || {
            let ([ours, _], [a, b], link, _far) = narrow_and_wide()?;
            let (cache, remote) = (ours.cache(&a.memory)?, link.remote_cache("cache")?);
            let push = || link.request().push(&cache, &[1], &remote, &[2])?.wait();
            let before = b.read();
            assert_fails(
                push(),
                ErrorKind::Vendor,
                &["the peer could not", "aclnnInplaceCopy"],
            );
            assert!(b.read() == before);
            push()
        },
    );
}

#[test]
fn a_wrong_request_is_refused_at_once() -> Result<()> {
    let ([ours, _], [a, b], link, _far) = narrow_and_wide()?;
    let (cache, remote) = (ours.cache(&a.memory)?, link.remote_cache("cache")?);
    let pull = |request: RequestBuilder<'_>| request.pull(&cache, &[0, 1], &remote, &[0, 1]);
    assert_invalid(
        pull(link.request().with_tokens(30..33)),
        &["30..33", "16 tokens"],
    );
    assert_invalid(
        pull(link.request().after(&b.stream.record()?)),
        &["device 1"],
    );
    assert_invalid(
        pull(link.request().with_notification(&[0; 4097])),
        &["4097"],
    );
    let bytes = get_bytes(&link, link.request().with_tokens(0..1), &a, 1);
    assert_invalid(bytes, &["with_tokens"]);
    assert_invalid(
        get_bytes(&link, link.request(), &a, a.memory.len()),
        &["extent"],
    );
    pull(link.request().with_tokens(5..5))?.wait()?;
    assert_eq!(link.counters().operations, 0);
    Ok(())
}
