//! Put, get, completion and notification on a healthy link.

use std::{thread, time::Duration};

use hccl::{
    ErrorKind, ReduceOp, Result,
    link::{Extent, Link, Path, Region},
};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use test_support::{assert_fails, assert_invalid};

use crate::fixture::*;

pub fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    })
}

#[test]
fn random_extents_match_a_plain_copy_or_change_nothing() -> Result<()> {
    const LEN: usize = 200;
    let ([a, b], link, _far) = pair(LEN)?;
    let remote = link.remote_region("kv")?;
    // Multiples of 8 often touch, and so merge. Some overlap, and some are out of bounds.
    let place = || prop_oneof![4 => (0..25usize).prop_map(|n| n * 8), 1 => 0..LEN + 2];
    let len = prop_oneof![4 => Just(8), 1 => 0..20usize];
    let cases = (any::<bool>(), vec((place(), place(), len), 0..7));
    let outcome = runner(300).run(&cases, |(is_put, moves)| {
        a.write(&pattern(0, LEN))?;
        b.write(&pattern(1, LEN))?;
        let (source, target) = if is_put { (&a, &b) } else { (&b, &a) };
        let from = source.read();
        let before = target.read();
        let mut expected = before.clone();
        let mut writes = [0; LEN];
        let mut in_bounds = true;
        for &(read, written, len) in &moves {
            in_bounds &= read + len <= LEN && written + len <= LEN;
            for byte in (0..len).filter(|_| in_bounds) {
                expected[written + byte] = from[read + byte];
                writes[written + byte] += 1;
            }
        }
        let transfer = if is_put {
            link.put(
                &a.memory,
                &remote,
                moves.iter().map(|m| Extent::new(m.0, m.1, m.2)),
            )
        } else {
            let extents = moves.iter().map(|m| Extent::new(m.1, m.0, m.2));
            link.get(&mut a.memory.view_mut(), &remote, extents)
        };
        let is_valid = in_bounds && writes.iter().all(|&count| count <= 1);
        prop_assert_eq!(transfer.is_ok(), is_valid, "{:?}", transfer);
        link.put(&a.memory, &remote, [])?.wait()?;
        prop_assert_eq!(target.read(), if is_valid { expected } else { before });
        prop_assert_eq!(source.read(), from);
        Ok(())
    });
    outcome.unwrap();
    Ok(())
}

#[test]
fn many_batches_go_out_only_if_the_last_extent_is_good_too() -> Result<()> {
    let ([a, b], link, _far) = pair(1000)?;
    let remote = link.remote_region("kv")?;
    let reversed = || (0..1000).map(|byte| Extent::new(byte, 999 - byte, 1));
    for (bad, clue) in [
        (Extent::new(999, 0, 2), "the local view"),
        (Extent::new(0, 1000, 1), "the peer's region \"kv\""),
        (Extent::new(1, 1, usize::MAX), "extent 1000"),
        (Extent::new(0, usize::MAX, 2), "extent 1000"),
        (Extent::new(0, 5, 1), "the remote byte at offset 5"),
    ] {
        assert_invalid(
            link.put(&a.memory, &remote, reversed().chain([bad])),
            &[clue],
        );
    }
    link.put(&a.memory, &remote, [])?.wait()?;
    assert_eq!(b.read(), pattern(1, 1000));
    link.put(&a.memory, &remote, reversed())?.wait()?;
    assert!(b.read().into_iter().eq(pattern(0, 1000).into_iter().rev()));
    Ok(())
}

#[test]
fn offsets_count_from_the_view_and_the_remote_slice() -> Result<()> {
    let ([a, b], link, _far) = pair(64)?;
    let remote = link.remote_region("kv")?.slice(40..48)?;
    let view = a.memory.slice(16..32)?.cast::<f32>()?;
    link.put(&view, &remote, [Extent::new(4, 2, 6)])?.wait()?;
    let mut expected = pattern(1, 64);
    expected[42..48].copy_from_slice(&pattern(0, 64)[20..26]);
    assert_eq!(b.read(), expected);
    assert_invalid(
        link.put(&view, &remote, [Extent::new(4, 3, 6)]),
        &["8 bytes"],
    );
    assert_invalid(remote.slice(..9), &["0..9", "8 bytes"]);
    assert_invalid(link.remote_region("vk"), &["\"vk\"", "[\"kv\"]"]);
    assert_eq!((link.path(), link.peer_rank()), (Path::Hccs, None));
    assert!(link.peer_addr().unwrap().ip().is_loopback());
    Ok(())
}

#[test]
fn a_transfer_completes_while_later_ones_are_held_up() -> Result<()> {
    let ([a, b], link, _far) = pair(32)?;
    let remote = link.remote_region("kv")?;
    let mut queued = Vec::new();
    for byte in 0..4 {
        let gate = gate(&link)?;
        queued.push((
            gate,
            link.put(&a.memory, &remote, [Extent::new(byte, byte, 1)])?,
        ));
    }
    for (byte, (gate, transfer)) in queued.into_iter().enumerate() {
        assert!(!transfer.query()?);
        assert_eq!(b.read()[byte], pattern(1, 32)[byte]);
        drop(gate);
        match byte % 2 {
            0 => transfer.wait()?,
            _ => pollster::block_on(transfer)?,
        }
        assert_eq!(b.read()[byte], pattern(0, 32)[byte]);
    }
    Ok(())
}

#[test]
fn more_transfers_than_streams_keep_their_order() -> Result<()> {
    let ([a, b], link, _far) = pair(100)?;
    let remote = link.remote_region("kv")?;
    let gate = gate(&link)?;
    // Each overwrites all but the first byte of what the one before wrote.
    let put = |n| link.put(&a.memory, &remote, [Extent::new(0, n, 100 - n)]);
    let transfers = (0..100).map(put).collect::<Result<Vec<_>>>()?;
    drop(gate);
    while !transfers[99].query()? {
        thread::yield_now();
    }
    assert_eq!(b.read(), [pattern(0, 1)[0]; 100]);
    transfers
        .into_iter()
        .try_for_each(|transfer| transfer.wait())
}

#[test]
fn a_notification_waits_for_the_data() -> Result<()> {
    let ([a, b], near, far) = pair(4096)?;
    near.notify(b"")?;
    let gate = gate(&near)?;
    drop(near.put(&a.memory, &near.remote_region("kv")?, whole(4096))?);
    near.notify(&[255; Link::MAX_NOTIFICATION])?;
    near.notify(b"last")?;
    assert_invalid(near.notify(&[0; 4097]), &["4097 bytes", "4096"]);

    assert_eq!(far.notification(TIMEOUT)?, b"");
    let early = far.notification(Duration::from_millis(50));
    assert_fails(early, ErrorKind::Timeout, &["no notification"]);
    let early = pollster::block_on(far.notification_async(Duration::from_millis(20)));
    assert_fails(early, ErrorKind::Timeout, &["no notification"]);
    assert_eq!(far.try_notification()?, None);
    drop(gate);
    assert_eq!(
        pollster::block_on(far.notification_async(TIMEOUT))?,
        [255; 4096]
    );
    assert_eq!(b.read(), pattern(0, 4096));
    assert_eq!(far.notification(TIMEOUT)?, b"last");
    Ok(())
}

#[test]
fn a_stream_can_compute_on_data_that_is_still_on_its_way() -> Result<()> {
    let ([a, _b], link, _far) = pair(64)?;
    let gate = gate(&link)?;
    let transfer = link.get(
        &mut a.memory.view_mut(),
        &link.remote_region("kv")?,
        whole(64),
    )?;
    let mut copy = a.stream.zeros::<u8>(64)?;
    a.stream.wait_event(&transfer.record()?)?;
    a.stream.copy(&a.memory, &mut copy)?;
    drop(gate);
    assert_eq!(a.stream.download(&copy)?, pattern(1, 64));
    transfer.wait()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_on_any_thread_share_a_link_in_both_directions() -> Result<()> {
    let ([a, b], near, far) = pair(64)?;
    let mut tasks = Vec::new();
    for (link, end, first) in [(near, &a, 0), (far, &b, 32)] {
        let link = std::sync::Arc::new(link);
        for byte in first..first + 32 {
            let link = link.clone();
            let memory = end.memory.clone();
            tasks.push(tokio::spawn(async move {
                let remote = link.remote_region("kv")?;
                link.put(&memory, &remote, [Extent::new(byte, byte, 1)])?
                    .await?;
                Ok::<_, hccl::Error>(link)
            }));
        }
    }
    let mut links = Vec::new();
    for task in tasks {
        links.push(task.await.unwrap()?);
    }
    let expected = [&pattern(0, 64)[..32], &pattern(1, 64)[32..]].concat();
    assert_eq!((a.read(), b.read()), (expected.clone(), expected));
    Ok(())
}

#[test]
fn a_region_serves_collectives_and_transfers_at_once() -> Result<()> {
    let ([a, b], near, far) = pair(8)?;
    let memory = [a.memory.clone(), b.memory.clone()];
    a.write(&[1, 2, 3, 4, 0, 0, 0, 0])?;
    b.write(&[10, 20, 30, 40, 0, 0, 0, 0])?;
    hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        let mut half = memory[comm.rank()].slice_mut(..4)?.cast::<i8>()?;
        comm.all_reduce_in_place(&stream, &mut half, ReduceOp::Sum)?;
        let link = [&near, &far][comm.rank()];
        link.wait_event(&stream.record()?)?;
        link.put(&half, &link.remote_region("kv")?, [Extent::new(0, 4, 4)])?
            .wait()
    })?;
    assert_eq!([a.read(), b.read()], [[11, 22, 33, 44, 11, 22, 33, 44]; 2]);
    Ok(())
}

#[test]
fn hccs_reaches_local_host_memory_but_not_the_peers() -> Result<()> {
    let a = End::new(0, 16)?;
    let b = End::new(1, 16)?;
    let mut host = a.stream.device().alloc_shared_host::<u8>(16)?;
    let builder = a
        .builder()
        .with_region(&Region::register_host("host", &host)?);
    let (near, far) = link(&builder, &b.builder())?;
    near.get(&mut host, &near.remote_region("kv")?, whole(16))?
        .wait()?;
    assert_eq!(host.to_vec()?, pattern(1, 16));

    let listed = far
        .remote_regions()
        .map(|r| (r.name().to_owned(), r.is_host()));
    assert!(listed.eq([("host".into(), true), ("kv".into(), false)]));
    let refused = far.put(&b.memory, &far.remote_region("host")?, whole(16));
    assert_fails(
        refused,
        ErrorKind::Unsupported,
        &["HCCL_INTRA_ROCE_ENABLE=1"],
    );
    assert_works(&far, &b, &a);
    Ok(())
}
