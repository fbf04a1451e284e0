//! `Stream::alloc`. A test that counts has a process, and so a pool, of its own.

use std::ops::Range;

use acl::{
    DataType, Device, DeviceBuffer, ErrorKind::*, Graph, GraphPool, Operand, Result, Stream,
    testing,
};
use test_support::{assert_fails, process::alone};

use crate::{hold, stream};

const MIB: usize = 1 << 20;

fn bytes(buffer: &DeviceBuffer<u8>) -> Range<usize> {
    buffer.as_raw().addr()..buffer.as_raw().addr() + buffer.len()
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Queues a write to a new buffer, drops it, and gives its addresses.
fn scribble(stream: &Stream, len: usize) -> Result<Range<usize>> {
    let mut buffer = stream.alloc::<u8>(len)?;
    stream.fill(&mut buffer.slice_mut(..len.min(64))?, 0xee)?;
    Ok(bytes(&buffer))
}

/// What the device itself counts as allocated.
fn used(device: Device) -> Result<usize> {
    device.memory_info().map(|info| info.total - info.free)
}

#[test]
fn four_hundred_workspaces_take_the_room_of_at_most_two() {
    alone(&[], || {
        let stream = stream()?;
        let device = stream.device();
        let launch_all = |stream: &Stream| {
            (0..400).try_for_each(|_| {
                let mut workspace = stream.alloc::<u8>(64 * MIB)?;
                testing::kernel(stream, "op", &[Operand::output(&mut workspace)], |_| Ok(()))
            })
        };
        let before = used(device)?;
        let gate = hold(&stream)?;
        launch_all(&stream)?;
        assert!((64 * MIB..=128 * MIB).contains(&(used(device)? - before)));
        drop(gate);
        stream.synchronize()?;
        device.trim_pool();
        assert_eq!(used(device)?, before);

        let graph = stream.capture(launch_all)?;
        graph.replay(&stream)?;
        assert!((64 * MIB..=128 * MIB).contains(&(used(device)? - before)));
        assert_eq!(device.pool_stats().in_graphs, 66 * MIB);
        drop(graph);
        stream.synchronize()?;
        assert_eq!(used(device)?, before);
        assert_eq!(device.pool_stats().in_graphs, 0);
        Ok(())
    });
}

#[test]
fn another_stream_gets_memory_only_after_its_last_use_on_every_stream() {
    alone(&[], || {
        let [first, second] = [stream()?, stream()?];
        let gate = hold(&first)?;
        let pending = scribble(&first, 64)?;
        assert_eq!(scribble(&first, 64)?, pending);
        assert!(!overlap(&scribble(&second, 64)?, &pending));
        drop(gate);
        first.synchronize()?;
        second.synchronize()?;
        first.device().trim_pool();

        let mut lent = first.alloc::<u8>(64)?;
        let lent_bytes = bytes(&lent);
        let gate = hold(&second)?;
        second.fill(&mut lent, 1)?;
        drop(lent);
        assert_eq!(first.device().pool_stats().held, 512);
        let other = first.alloc::<u8>(64)?;
        assert!(!overlap(&bytes(&other), &lent_bytes));
        drop(gate);
        second.synchronize()?;
        assert_eq!(first.device().pool_stats().held, 0);
        assert_eq!(scribble(&first, 64)?, lent_bytes);
        first.synchronize()?;
        assert_eq!(scribble(&second, 64)?, lent_bytes);
        Ok(())
    });
}

#[test]
fn a_piece_goes_back_with_its_last_owner() {
    alone(&[], || {
        let stream = stream()?;
        let whole = stream.alloc_dyn(DataType::F32, 1000)?.into_shared();
        let part = whole.share(10..20)?;
        drop(whole.clone());
        drop(whole);
        assert_eq!(stream.device().pool_stats().in_use, 4096);
        assert_eq!(stream.device().trim_pool(), 0);
        drop(part);
        let stats = stream.device().pool_stats();
        assert_eq!([stats.in_use, stats.peak_in_use], [0, 4096]);
        assert_eq!(stream.device().trim_pool(), 2 * MIB);
        let stats = stream.device().pool_stats();
        assert_eq!([stats.reserved, stats.peak_reserved], [0, 2 * MIB]);
        Ok(())
    });
}

#[test]
fn pieces_are_aligned_and_have_spare_bytes() -> Result<()> {
    let stream = stream()?;
    let lens = [0, 1, 31, 480, 481, 512, 1000, MIB - 32, MIB, 3 * MIB + 1];
    let buffers = lens.map(|len| stream.alloc::<u8>(len).unwrap());
    let mut ranges = buffers.each_ref().map(bytes);
    ranges.sort_by_key(|range| range.start);
    assert!(ranges.iter().all(|range| range.start % 64 == 0));
    for pair in ranges.windows(2) {
        assert!(pair[0].start + pair[0].len().next_multiple_of(32) + 32 <= pair[1].start);
    }
    assert_fails(stream.alloc::<u64>(usize::MAX), InvalidInput, "exceed");
    let most = isize::MAX.cast_unsigned();
    assert_fails(stream.alloc::<u8>(most), OutOfMemory, "asked for");
    Ok(())
}

/// Each way of writing would be overwritten by the earlier owner's fill, if it did not wait.
#[test]
fn a_new_owner_on_another_stream_waits_for_the_old_one() {
    alone(&[], || {
        let [home, other] = [stream()?, stream()?];
        for way in ["fill", "graph", "host"] {
            let gate = hold(&home)?;
            let old = scribble(&home, 4)?;
            let mut x = home.alloc::<u8>(4)?;
            assert_eq!(bytes(&x), old);
            other.set_timeout(std::time::Duration::from_millis(50));
            match way {
                "fill" => other.fill(&mut x, 7)?,
                "graph" => other.capture(|it| it.fill(&mut x, 7))?.replay(&other)?,
                _ => assert_fails(other.upload_into(&[7; 4], &mut x), Timeout, "50ms"),
            }
            assert_fails(other.synchronize(), Timeout, "50ms");
            other.set_timeout(home.timeout());
            drop(gate);
            if way == "host" {
                other.upload_into(&[7; 4], &mut x)?;
            }
            other.synchronize()?;
            assert_eq!(home.download(&x)?, [7; 4], "{way}");
        }
        Ok(())
    });
}

/// A wait of the pool's own shows as the injected failure of the vendor's call.
#[test]
fn only_a_stream_that_the_program_has_not_ordered_gets_a_wait() {
    alone(&[], || {
        let [home, other] = [stream()?, stream()?];
        let fill_with_no_wait = |x: &mut DeviceBuffer<u8>| {
            let _faults = testing::inject_faults("fail call=aclrtStreamWaitEvent")?;
            other.fill(x, 7)
        };
        let work = |home: &Stream| {
            other.wait_event(&home.record()?)?;
            scribble(home, 4)?;
            let mut x = home.alloc::<u8>(4)?;
            let error = fill_with_no_wait(&mut x).unwrap_err();
            assert!(
                error.to_string().contains("aclrtStreamWaitEvent"),
                "{error}"
            );
            other.wait_event(&home.record()?)?;
            fill_with_no_wait(&mut x)?;
            home.wait_event(&other.record()?)
        };
        work(&home)?;
        home.capture(work)?.replay(&home)?;
        home.synchronize()
    });
}

#[test]
fn a_graph_pool_is_trimmed_only_when_it_has_no_graphs() {
    alone(&[], || {
        let stream = stream()?;
        let device = stream.device();
        let pool = GraphPool::new(device);
        let graph = stream.capture_in(&pool, |stream| scribble(stream, 4).map(drop))?;
        graph.replay(&stream)?;
        drop(graph);
        assert_eq!(device.trim_pool(), 0);
        stream.synchronize()?;
        assert_eq!(device.trim_pool(), 2 * MIB);
        assert_eq!(pool.reserved(), 0);
        Ok(())
    });
}

#[test]
fn cached_memory_is_freed_before_anything_runs_out() {
    alone(&[], || {
        let [first, second] = [stream()?, stream()?];
        let device = first.device();
        let limit = used(device)? + 17 * MIB;
        let _faults = testing::inject_faults(&format!("oom bytes={limit}"))?;
        let takers: [&dyn Fn() -> Result<()>; 5] = [
            &|| device.alloc::<u8>(12 * MIB).map(drop),
            &|| second.alloc::<u8>(12 * MIB).map(drop),
            &|| first.alloc::<u8>(15 * MIB).map(drop),
            &|| {
                first
                    .capture(|it| scribble(it, 12 * MIB).map(drop))
                    .map(drop)
            },
            &|| {
                second
                    .capture(|it| scribble(it, 12 * MIB).map(drop))
                    .map(drop)
            },
        ];
        for take in takers {
            // Nobody has waited for this work, so the pool has to find out that it is over.
            scribble(&first, 12 * MIB)?;
            take()?;
        }
        // The usual segment of 20 MiB for this size does not fit.
        let _kept = first.alloc::<u8>(9 * MIB)?;
        assert_fails(first.alloc::<u8>(9 * MIB), OutOfMemory, "are in buffers");
        Ok(())
    });
}

#[test]
fn a_graphs_memory_is_its_own_and_its_buffers_outlive_it() -> Result<()> {
    let stream = stream()?;
    let mut scratch = 0..0;
    let mut output = None;
    let graph = stream.capture(|stream| {
        stream.fill(output.insert(stream.alloc::<u8>(4)?), 5)?;
        scratch = scribble(stream, 4)?;
        Ok(())
    })?;
    assert!(!overlap(&scribble(&stream, 4)?, &scratch));
    graph.replay(&stream)?;
    stream.synchronize()?;
    drop(graph);
    assert_eq!(stream.download(&output.unwrap())?, [5; 4]);
    Ok(())
}

#[test]
fn graphs_that_share_a_pool_take_turns_and_refuse_overwritten_buffers() -> Result<()> {
    let [first, second] = [stream()?, stream()?];
    let pool = GraphPool::new(first.device());
    let mut scratch = 0..0;
    let earlier = first.capture_in(&pool, |stream| {
        let nested = second.capture_in(&pool, |_| Ok(()));
        assert_fails(nested, InvalidInput, "one at a time");
        scratch = scribble(stream, 4)?;
        Ok(())
    })?;
    let mut output = None;
    let later = second.capture_in(&pool, |stream| {
        stream.fill(output.insert(stream.alloc::<u8>(4)?), 5)
    })?;
    let output = output.unwrap();
    assert_eq!(bytes(&output), scratch);
    assert_eq!(pool.reserved(), 2 * MIB);

    let gate = hold(&first)?;
    earlier.replay(&first)?;
    later.replay(&second)?;
    let short = std::time::Duration::from_millis(50);
    assert_fails(second.synchronize_timeout(short), Timeout, "50ms");
    drop(gate);
    assert_eq!(second.download(&output)?, [5; 4]);

    let mut copy = first.device().alloc::<u8>(4)?;
    let reader = first.capture(|stream| stream.copy(&output, &mut copy))?;
    earlier.replay(&first)?;
    assert_fails(first.download(&output), InvalidInput, "another graph");
    assert_fails(reader.replay(&first), InvalidInput, "another graph");
    later.replay(&first)?;
    reader.replay(&first)?;
    assert_eq!(first.download(&copy)?, [5; 4]);

    let elsewhere = GraphPool::new(Device::new(1)?);
    let refused = first.capture_in(&elsewhere, |_| Ok(()));
    assert_fails(refused, InvalidInput, "of device 1");
    Ok(())
}

/// Two graphs of one pool. The later one's output lies in the earlier one's temporary.
fn graphs_of_one_pool(stream: &Stream) -> Result<([Graph; 2], DeviceBuffer<u8>)> {
    let pool = GraphPool::new(stream.device());
    let earlier = stream.capture_in(&pool, |it| scribble(it, 4).map(drop))?;
    let mut output = None;
    let later = stream.capture_in(&pool, |it| it.fill(output.insert(it.alloc::<u8>(4)?), 5))?;
    Ok(([earlier, later], output.unwrap()))
}

#[test]
fn a_replay_waits_for_the_one_before_an_aborted_one() -> Result<()> {
    let [first, aborted, last] = [stream()?, stream()?, stream()?];
    let ([earlier, later], output) = graphs_of_one_pool(&first)?;
    let gate = hold(&first)?;
    earlier.replay(&first)?;
    later.replay(&aborted)?;
    aborted.abort()?;
    drop(aborted);
    later.replay(&last)?;
    let short = std::time::Duration::from_millis(50);
    assert_fails(last.synchronize_timeout(short), Timeout, "50ms");
    drop(gate);
    assert_eq!(last.download(&output)?, [5; 4]);
    Ok(())
}

#[test]
fn a_replay_that_was_refused_restores_no_output() {
    alone(&[], || {
        let stream = stream()?;
        let ([earlier, later], output) = graphs_of_one_pool(&stream)?;
        earlier.replay(&stream)?;
        let faults = testing::inject_faults("fail call=aclmdlRIExecuteAsync")?;
        assert!(later.replay(&stream).is_err());
        drop(faults);
        assert_fails(stream.download(&output), InvalidInput, "another graph");
        Ok(())
    });
}
