//! What a warm one-sided transfer costs.

use hccl::{Result, link::Extent};

use super::{ROUNDS, cost, device, linked::ends};

#[test]
fn a_warm_put_allocates_nothing() -> Result<()> {
    let [mut end, _peer] = ends([device(), device()], 2, 1024)?;
    let link = &end.link;
    let cache = &end.cache;
    let region = link.remote_region("kv")?;
    let remote = link.remote_cache("kv")?;
    let reversed = || (0..1024).map(|block| Extent::new(block, 1023 - block, 1));
    let blocks: Vec<u32> = (0..1024).map(|block| block * 389 % 1024).collect();
    let event = link.device().new_stream()?.record()?;
    let check = |name: &str, call: &mut dyn FnMut() -> Result<()>| {
        assert_eq!(cost(call).0, 0, "{name}");
    };
    check("put", &mut || {
        link.put(&end.memory, &region, reversed())?.wait()
    });
    check("two puts, polled", &mut || {
        let first = link.put(&end.memory, &region, reversed())?;
        let second = link.put(&end.memory, &region, reversed())?;
        assert!(second.query()? && first.query()?);
        Ok(())
    });
    check("get", &mut || {
        link.get(&mut end.memory, &region, reversed())?.wait()
    });
    check("push of a layer, behind an event", &mut || {
        link.wait_event(&event)?;
        link.push(&cache.layer(1)?, &blocks, &remote.layer(1)?, &blocks)?
            .wait()
    });
    Ok(())
}

/// A trace token would take an allocation or more for each.
#[test]
fn a_notification_formats_nothing_without_the_mock() -> Result<()> {
    let [end, _peer] = ends([device(), device()], 1, 8)?;
    let (allocations, _) = cost(|| end.link.notify(&[]));
    // The worker's channel grows by one block for every 31 jobs.
    assert!(allocations <= ROUNDS / 10, "{allocations}");
    Ok(())
}

#[test]
fn neighbours_are_merged_and_batches_are_full() -> Result<()> {
    let [end, _peer] = ends([device(), device()], 1, 1024)?;
    let region = end.link.remote_region("kv")?;
    let calls = |count: usize, place: fn(usize) -> usize| {
        let extents = (0..count).map(move |block| Extent::new(block, place(block), 1));
        let (_, calls) = cost(|| {
            end.link
                .put(&end.memory, &region, extents.clone())
                .map(drop)
        });
        calls / ROUNDS
    };
    // A batch and the event behind the last are each one call, beside three that enter and leave
    // the link's context.
    let batches = |count, place| calls(count, place) / 4 - 1;
    assert_eq!(batches(1024, |block| block), 1);
    assert_eq!(batches(256, |block| 1023 - block), 1);
    assert_eq!(batches(257, |block| 1023 - block), 2);
    assert_eq!(batches(1024, |block| 1023 - block), 4);
    Ok(())
}
