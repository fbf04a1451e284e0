//! Transfers that would overfill the link's stream, where the vendor blocks with no deadline.

use std::{thread, time::Duration};

use hccl::{
    ErrorKind, Result,
    link::{Extent, Link, LinkBuilder},
};
use test_support::assert_fails;

use crate::{fixture::*, layouts::*, requests::wait_for_batches, shards::*};

/// The fewest tasks that a stream holds on the device.
const CAPACITY: u64 = 2048;

/// Links `ours` with a short timeout, and holds up its stream. `transfer` must then give up before
/// the stream is full, if each batch takes `tasks`.
fn assert_gives_up(
    ours: LinkBuilder,
    theirs: LinkBuilder,
    tasks: u64,
    transfer: impl FnOnce(&Link) -> Result<()>,
) -> Result<()> {
    let (link, _far) = link(&ours.with_timeout(Duration::from_secs(5)), &theirs)?;
    let _gate = gate(&link)?;
    assert_fails(transfer(&link), ErrorKind::Timeout, &["undefined"]);
    assert!(link.counters().operations * tasks < CAPACITY);
    Ok(())
}

#[test]
fn a_long_put_waits_for_room_up_to_the_links_timeout() -> Result<()> {
    let count = 256 * CAPACITY as usize;
    let (a, b) = (End::new(0, 1)?, End::new(1, count)?);
    assert_gives_up(a.builder(), b.builder(), 1, |link| {
        let extents = (0..count).map(|n| Extent::new(0, n, 1));
        link.put(&a.memory, &link.remote_region("kv")?, extents)
            .map(drop)
    })
}

#[test]
fn a_push_of_a_descriptor_for_each_token_does_too() -> Result<()> {
    let [ours, theirs] = [0..1, 0..2].map(|heads| Shard {
        block_tokens: 4096,
        ..Shard::dense(0..4, heads, 1)
    });
    let (a, b) = (end_with(0, &ours)?, end_with(1, &theirs)?);
    let cache = ours.cache(&a.memory)?;
    let receiver = b.builder().with_cache(&theirs.cache(&b.memory)?);
    let blocks = Vec::from_iter(0..ours.blocks);
    assert_gives_up(a.builder(), receiver, 2, |link| {
        link.push(&cache, &blocks, &link.remote_cache("cache")?, &blocks)
            .map(drop)
    })
}

#[test]
fn many_puts_go_on_once_there_is_room_and_hold_up_no_notification() -> Result<()> {
    let count = CAPACITY as usize / 2;
    let ([a, b], link, far) = pair(count)?;
    let remote = link.remote_region("kv")?;
    let gate = gate(&link)?;
    thread::scope(|scope| {
        let puts = scope.spawn(|| {
            for n in 0..count {
                drop(link.put(&a.memory, &remote, [Extent::new(n, n, 1)])?);
            }
            link.notify(b"done")
        });
        wait_for_batches(&link, 600);
        link.notify_now(b"urgent")?;
        assert_eq!(far.notification(TIMEOUT)?, b"urgent");
        assert!(!puts.is_finished());
        drop(gate);
        puts.join().unwrap()
    })?;
    assert_eq!(far.notification(TIMEOUT)?, b"done");
    assert!(b.read() == a.read());
    Ok(())
}
