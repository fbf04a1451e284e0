//! Groups on several servers, which the threads of one process stand for.

use std::{net::Ipv4Addr, sync::Arc, thread};

use hccl::{
    Comm, Config, Determinism, ErrorKind, PhysicalId,
    ReduceOp::Sum,
    Result, Splits,
    ranktable::{Entry, Format, RankTable},
};
use test_support::{assert_invalid, assert_mentions, process::alone};

use crate::{graphs::swap, triangle};

pub const A2: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend910B3");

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
            let nothing = Splits::new([0; 3])?;
            world.reduce_scatter_v(&stream, &x, &nothing, &mut y.slice_mut(..0)?, Sum)?;
            triangle(&world, &stream)?;
            let failed = world.reduce_scatter_v(&stream, &x, &Splits::new([1; 3])?, &mut y, Sum);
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
