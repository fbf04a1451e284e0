//! Groups on several servers, which the threads of one process stand for.

use std::{
    net::Ipv4Addr,
    ptr,
    sync::{Arc, Barrier},
    thread,
    time::Duration,
};

use hccl::{
    Comm, Config, CountMatrix, Determinism, Device, ErrorKind, PhysicalId, Result, RootInfo,
    Runtime, Splits,
    ranktable::{Entry, Format, RankTable},
};
use test_support::{assert_invalid, assert_mentions, process::alone};

use crate::{graphs::swap, groups::threads, triangle};

const A2: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend910B3");
const HARDWARE: (&str, &str) = ("HCCL_MOCK_MODE", "hardware");
const SIXTEEN: (&str, &str) = ("HCCL_MOCK_DEVICES", "16");

/// Runs `body` on a group in which rank `i` has card `i` of server `servers[i]`.
fn on_servers<T: Send>(
    servers: &[u8],
    config: &Config,
    body: impl Fn(Comm) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    on_table(Format::V1_0, servers, config, body)
}

/// The same in any format. In 1.2, each server is a super pod.
fn on_table<T: Send>(
    format: Format,
    servers: &[u8],
    config: &Config,
    body: impl Fn(Comm) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let entry = |(rank, server): (usize, &u8)| {
        Entry::new(rank, PhysicalId(rank as u32))
            .with_super_pod(server.to_string(), rank as u32)
            .with_server_id(format!("{}_{server}", std::process::id()))
            .with_device_ip(Ipv4Addr::new(192, 0, 2, 1 + rank as u8).into())
    };
    let table = RankTable::build(format, servers.iter().enumerate().map(entry))?;
    let run = |rank| body(Comm::from_rank_table(&table, rank, config)?);
    thread::scope(|scope| {
        let ranks = Vec::from_iter((0..servers.len()).map(|rank| scope.spawn(move || run(rank))));
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn a_sub_group_that_interleaves_servers_is_refused() {
    alone(&[], || {
        let config = Config::new();
        let gathered = on_servers(&[0, 0, 1, 1], &config, |world| {
            assert_invalid(world.sub_group(&[0, 2, 1, 3], &config), "consecutive");
            let reversed = world.sub_group(&[3, 2, 1, 0], &config)?.unwrap();
            let stream = world.device().new_stream()?;
            let mut all = stream.zeros::<i32>(4)?;
            reversed.all_gather(&stream, &stream.upload(&[world.rank() as i32])?, &mut all)?;
            stream.download(&all)
        })?;
        assert_eq!(gathered, [[3, 2, 1, 0]; 4]);
        Ok(())
    });
}

#[test]
fn a_sub_group_has_the_rules_of_its_own_servers() {
    alone(&[], || {
        let config = Config::new();
        on_servers(&[0, 0, 1], &config, |world| {
            let stream = world.device().new_stream()?;
            let x = stream.upload(&[world.rank() as i32])?;
            let mut y = stream.zeros::<i32>(2)?;
            let ones = Splits::new([1, 1])?;
            if let Some(across) = world.sub_group(&[1, 2], &config)? {
                let error = across.all_gather_v(&stream, &x, &mut y, &ones).unwrap_err();
                assert_eq!((error.kind(), error.code()), (ErrorKind::Unsupported, None));
            }
            if let Some(within) = world.sub_group(&[0, 1], &config)? {
                within.all_gather_v(&stream, &x, &mut y, &ones)?;
                assert_eq!(stream.download(&y)?, [0, 1]);
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn an_uneven_all_to_all_across_a2_servers_writes_only_its_parts() {
    alone(&[A2], || {
        let received = on_servers(&[0, 1], &Config::new(), |comm| {
            let stream = comm.device().new_stream()?;
            let first = 10 * comm.rank() as i16;
            let x = stream.upload(&[first, first + 1, first + 2, first + 3])?;
            let sent = Splits::new([2, 2])?;
            let apart = Splits::from_ranges([4..6, 1..3])?;
            let mut y = stream.upload(&[-1i16; 7])?;
            comm.all_to_all_v(&stream, &x, &sent, &mut y, &apart)?;

            let mut replayed = stream.upload(&[-1i16; 7])?;
            let graph =
                stream.capture(|it| comm.all_to_all_v(it, &x, &sent, &mut replayed, &apart))?;
            graph.replay(&stream)?;
            assert_eq!(stream.download(&replayed)?, stream.download(&y)?);
            stream.download(&y)
        })?;
        assert_eq!(
            received,
            [[-1, 10, 11, -1, 0, 1, -1], [-1, 12, 13, -1, 2, 3, -1]]
        );
        Ok(())
    });
}

#[test]
fn an_empty_part_beyond_its_buffer_touches_nothing_there() {
    alone(&[A2], || {
        let received = on_servers(&[0, 1], &Config::new(), |comm| {
            let stream = comm.device().new_stream()?;
            let mut parts = [500..500, 500..500];
            parts[1 - comm.rank()] = 0..1;
            let splits = Splits::from_ranges(parts)?;
            let x = stream.upload(&[comm.rank() as i32])?;
            let mut y = stream.upload(&[-1; 3])?;
            comm.all_to_all_v(&stream, &x, &splits, &mut y.slice_mut(..1)?, &splits)?;
            stream.download(&y)
        })?;
        assert_eq!(received, [[1, -1, -1], [0, -1, -1]]);
        Ok(())
    });
}

#[test]
fn strict_determinism_on_a2_needs_even_servers() {
    alone(&[A2], || {
        let strict = Config::new().with_determinism(Determinism::Strict);
        on_servers(&[0, 0, 1], &strict, |world| {
            let stream = world.device().new_stream()?;
            for refused in [triangle(&world, &stream).map(drop), world.barrier(&stream)] {
                let error = refused.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unsupported);
                assert_mentions(&error, &["equally many ranks on each server"]);
            }
            if let Some(even) = world.sub_group(&[1, 2], &strict)? {
                assert_eq!(triangle(&even, &stream)?, 3);
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn the_upper_cards_of_an_a2_server_must_come_last() {
    alone(&[A2, SIXTEEN], || {
        let config = Config::new();
        let devices = [hccl::Device::new(0)?, hccl::Device::new(8)?];
        let descending = Comm::from_devices(&[devices[1], devices[0]], &config);
        assert_invalid(descending, "cards 0 to 7 come before");
        let table = crate::groups::table_of(&[8, 0]);
        assert_invalid(Comm::from_rank_table(&table, 1, &config), "cards 0 to 7");
        let sums = hccl::spawn_with(&devices, &config, |world| {
            assert_invalid(world.sub_group(&[1, 0], &config), "cards 0 to 7");
            triangle(&world, &world.device().new_stream()?)
        })?;
        assert_eq!(sums, [3, 3]);
        Ok(())
    });
}

/// What `body` gives each rank of a root info's group, in which rank `i` has `cards[i]`.
fn on_cards<T: Send>(
    cards: &[usize],
    body: impl Fn(&RootInfo, usize, Device) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let root = RootInfo::new(Device::new(0).unwrap()).unwrap();
    threads(cards.len(), |rank| {
        body(&root, rank, Device::new(cards[rank])?)
    })
}

/// Each rank's sum over a root info's group on `cards`.
fn sums_on_cards(cards: &[usize]) -> Vec<Result<usize>> {
    on_cards(cards, |root, rank, device| {
        let config = Config::new().with_buffer_mb(1);
        let comm = Comm::from_root_info(root, rank, cards.len(), device, &config)?;
        triangle(&comm, &device.new_stream()?)
    })
}

#[test]
fn a_root_info_is_refused_unless_the_upper_cards_come_last() {
    alone(&[A2, SIXTEEN], || {
        for cards in [&[9, 0][..], &[8, 9, 0, 1], &[0, 8, 1, 9], &[0, 8, 9, 1]] {
            for refused in sums_on_cards(cards) {
                assert_invalid(refused, "cards 0 to 7 come before");
            }
        }
        for (cards, sum) in [(&[0, 9][..], 3), (&[9, 8], 3), (&[1, 0, 9, 8], 10)] {
            for got in sums_on_cards(cards) {
                assert_eq!(got?, sum);
            }
        }
        Ok(())
    });
}

#[test]
fn a_foreign_communicator_is_refused_unless_the_upper_cards_come_last() {
    alone(&[A2, SIXTEEN], || {
        let outcomes = on_cards(&[8, 0], |root, rank, device| {
            let init = Runtime::get()?.api().HcclCommInitRootInfo.unwrap();
            let root = root.as_bytes().as_ptr().cast();
            let mut raw = ptr::null_mut();
            // SAFETY: the root info is whole, and `raw` is valid for a write.
            let code =
                device.with_context(|| Ok(unsafe { init(2, root, rank as u32, &mut raw) }))?;
            assert_eq!(code.0, 0);
            // SAFETY: the communicator is never destroyed.
            unsafe { Comm::from_raw(device, raw, ()) }
        });
        for refused in outcomes {
            assert_invalid(refused, "cards 0 to 7 come before");
        }
        Ok(())
    });
}

#[test]
fn the_halves_of_an_a2_server_need_the_same_cards() {
    alone(&[A2, SIXTEEN], || {
        for cards in [&[0, 1, 8][..], &[0, 1, 10, 11]] {
            for refused in sums_on_cards(cards) {
                let error = refused.unwrap_err();
                assert_eq!(error.code(), Some(5));
                assert_mentions(&error, &["card i + 8", "HCCL_INTRA_ROCE_ENABLE=1"]);
            }
        }
        Ok(())
    });
}

/// What each rank on `cards` gets from a swap with the rank `own ^ distance`.
fn swaps_on_cards(cards: &[usize], distance: usize) -> Vec<Result<usize>> {
    let all_have_finished = Barrier::new(cards.len());
    on_cards(cards, |root, rank, device| {
        let config = Config::new().with_buffer_mb(1);
        let comm = Comm::from_root_info(root, rank, cards.len(), device, &config)?;
        let swapped = swap(&comm, &device.new_stream()?, rank ^ distance, false);
        all_have_finished.wait();
        swapped
    })
}

#[test]
fn a_send_between_the_halves_of_an_a2_server_reaches_only_the_opposite_card() {
    alone(&[A2, SIXTEEN], || {
        let opposite = Result::<Vec<_>>::from_iter(swaps_on_cards(&[0, 1, 8, 9], 2))?;
        assert_eq!(opposite, [2, 3, 0, 1]);
        assert_eq!(
            Result::<Vec<_>>::from_iter(swaps_on_cards(&[0, 9], 1))?,
            [1, 0]
        );
        for diagonal in swaps_on_cards(&[0, 1, 8, 9], 3) {
            let error = diagonal.unwrap_err();
            assert_eq!(error.code(), Some(4));
            assert_mentions(&error, &["only card i + 8", "HCCL_INTRA_ROCE_ENABLE=1"]);
        }
        Ok(())
    });
}

#[test]
fn on_both_halves_of_an_a2_server_only_the_all_to_all_with_a_matrix_is_captured() {
    alone(&[A2, SIXTEEN], || {
        let all_have_finished = Barrier::new(4);
        let errors = on_cards(&[0, 1, 8, 9], |root, rank, device| {
            let comm =
                Comm::from_root_info(root, rank, 4, device, &Config::new().with_buffer_mb(1))?;
            let stream = device.new_stream()?;
            let x = stream.upload(&[rank as i32; 4])?;
            let mut y = stream.zeros::<i32>(4)?;
            let matrix = CountMatrix::new(4, [1; 16])?;
            let graph = stream.capture(|it| comm.all_to_all_vc(it, &x, &mut y, &matrix))?;
            graph.replay(&stream)?;
            let received = stream.download(&y);
            all_have_finished.wait();
            assert_eq!(received?, [0, 1, 2, 3]);
            let ones = Splits::new([1; 4])?;
            let failed = stream.capture(|it| comm.all_to_all_v(it, &x, &ones, &mut y, &ones));
            all_have_finished.wait();
            Ok(failed.unwrap_err())
        });
        for error in Result::<Vec<_>>::from_iter(errors)? {
            assert_eq!(error.code(), Some(15));
            assert_mentions(&error, &["capture `all_to_all_vc`"]);
        }
        Ok(())
    });
}

/// Whether an uneven all-to-all that rank 0 alone repeats times out in the call itself.
fn a_repeated_all_to_all_waits(cards: [usize; 2]) -> Result<bool> {
    let has_repeated = Barrier::new(2);
    let mut waited = on_cards(&cards, |root, rank, device| {
        let comm = Comm::from_root_info(root, rank, 2, device, &Config::new().with_buffer_mb(1))?;
        let stream = device.new_stream()?;
        let x = stream.zeros::<i32>(2)?;
        let mut y = stream.zeros::<i32>(2)?;
        let ones = Splits::new([1; 2])?;
        comm.all_to_all_v(&stream, &x, &ones, &mut y, &ones)?;
        stream.synchronize()?;
        stream.set_timeout(Duration::from_millis(1));
        let repeated = (rank == 0).then(|| comm.all_to_all_v(&stream, &x, &ones, &mut y, &ones));
        has_repeated.wait();
        comm.abort()?;
        let error = repeated.and_then(Result::err);
        // HCCL's own timeout would have a code.
        Ok(error.is_some_and(|it| (it.kind(), it.code()) == (ErrorKind::Timeout, None)))
    });
    waited.remove(0)
}

#[test]
fn beyond_one_mesh_each_uneven_all_to_all_waits_within_our_deadline() {
    alone(&[A2, SIXTEEN, HARDWARE], || {
        assert!(!a_repeated_all_to_all_waits([0, 1])?);
        assert!(a_repeated_all_to_all_waits([0, 8])?);
        Ok(())
    });
}

#[test]
fn for_strict_determinism_each_half_of_an_a2_server_counts_as_one() {
    let release = ("HCCL_MOCK_RELEASE", "8.5.0");
    alone(
        &[
            A2,
            SIXTEEN,
            release,
            ("HCCL_INTRA_ROCE_ENABLE", "1"),
            ("HCCL_DETERMINISTIC", "strict"),
        ],
        || {
            for cards in [&[1, 9][..], &[0, 1, 8, 9, 10]] {
                for refused in sums_on_cards(cards) {
                    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
                }
            }
            for sum in sums_on_cards(&[0, 1, 8, 9]) {
                assert_eq!(sum?, 10);
            }
            Ok(())
        },
    );
}

#[test]
fn over_roce_the_halves_of_an_a2_server_may_have_any_cards() {
    alone(&[A2, SIXTEEN, ("HCCL_INTRA_ROCE_ENABLE", "1")], || {
        for sum in sums_on_cards(&[0, 1, 8]) {
            assert_eq!(sum?, 6);
        }
        let diagonal = Result::<Vec<_>>::from_iter(swaps_on_cards(&[0, 1, 8, 9], 3))?;
        assert_eq!(diagonal, [3, 2, 1, 0]);
        Ok(())
    });
}

/// Over HCCS, rank 0 would reuse the connection of its first captured batch, and rank 1 would not.
#[test]
fn over_roce_each_captured_batch_connects_anew() {
    alone(&[A2], || {
        on_servers(&[0, 1, 2], &Config::new(), |theirs| {
            let theirs = Arc::new(theirs);
            // SAFETY: the owner holds the communicator, and is not used meanwhile.
            let comm = unsafe { Comm::from_raw(theirs.device(), theirs.as_raw(), theirs.clone()) }?;
            let stream = comm.device().new_stream()?;
            for &peer in [&[1, 1][..], &[2, 0, 0], &[1]][comm.rank()] {
                assert_eq!(swap(&comm, &stream, peer, true)?, peer);
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn an_uneven_all_gather_on_a2_needs_even_servers() {
    alone(&[A2], || {
        on_servers(&[0, 0, 1], &Config::new(), |world| {
            let stream = world.device().new_stream()?;
            let x = stream.upload(&[world.rank() as i32])?;
            let mut y = stream.zeros::<i32>(3)?;
            if let Some(even) = world.sub_group(&[1, 2], &Config::new())? {
                even.all_gather_v(&stream, &x, &mut y, &Splits::new([1; 2])?)?;
                assert_eq!(stream.download(&y)?, [1, 2, 0]);
            }
            triangle(&world, &stream)?;
            let failed = world.all_gather_v(&stream, &x, &mut y, &Splits::new([1; 3])?);
            let error = failed.unwrap_err();
            assert_eq!(error.code(), Some(4));
            assert_mentions(
                &error,
                &["equally many ranks on each server", "`all_gather`"],
            );
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn an_uneven_reduce_scatter_on_a2_needs_even_servers() {
    alone(&[A2], || {
        on_servers(&[0, 0, 1], &Config::new(), |world| {
            let stream = world.device().new_stream()?;
            let x = stream.zeros::<i32>(3)?;
            let mut y = stream.zeros::<i32>(1)?;
            let ones = Splits::new([1; 3])?;
            let failed = world.reduce_scatter_v(&stream, &x, &ones, &mut y, hccl::ReduceOp::Sum);
            assert_mentions(&failed.unwrap_err(), &["code 4)", "`reduce_scatter`"]);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_sub_group_of_a_rank_table_stays_in_one_super_pod() {
    alone(&[], || {
        let config = Config::new();
        on_table(Format::V1_2, &[0, 0, 1, 1], &config, |world| {
            let error = world.sub_group(&[0, 1, 2, 3], &config).unwrap_err();
            assert_eq!((error.kind(), error.code()), (ErrorKind::Unsupported, None));
            assert_mentions(&error, &["several super pods", "of their own"]);
            let first = world.rank() / 2 * 2;
            let pod = world.sub_group(&[first + 1, first], &config)?.unwrap();
            assert_eq!(triangle(&pod, &world.device().new_stream()?)?, 3);

            // The table of a foreign communicator is not known, so HCCL is asked.
            let world = Arc::new(world);
            // SAFETY: the owner holds the communicator, and is not used meanwhile.
            let foreign = unsafe { Comm::from_raw(world.device(), world.as_raw(), world.clone()) }?;
            let error = foreign.sub_group(&[3, 2, 1, 0], &config).unwrap_err();
            assert_eq!(error.code(), Some(4));
            Ok(())
        })?;
        Ok(())
    });
}
