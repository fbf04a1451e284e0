use std::ptr;

use cann_sys::*;

use crate::harness::*;

pub const DISAGREEMENT: i32 = ACL_ERROR_RT_AICPU_EXCEPTION;
pub const LOST: i32 = ACL_ERROR_RT_SUSPECT_REMOTE_ERROR;

#[test]
fn ranks_that_disagree_all_fail_and_learn_how() {
    group(4, |me| {
        let x = Buffer::filled(0, 8);
        let y = Buffer::filled(0, if me.rank == 3 { 1000 } else { 2048 });
        me.sum(&x).and_then(|()| me.sum(&y)).unwrap();
        let clues = [
            "collective #2",
            "AllReduce(2048 x int32, sum), but",
            "rank 3 called AllReduce(1000 x",
        ];
        fails(me.stream.sync(), DISAGREEMENT, &clues);
        let mut error = HcclResult::HCCL_SUCCESS;
        ok!(HcclGetCommAsyncError(me.comm, &mut error));
        fails(outcome(error), HcclResult::HCCL_E_PARA, &clues);
        fails(
            me.sum(&x).and_then(|()| me.stream.sync()),
            DISAGREEMENT,
            &clues,
        );
    });
}

#[test]
fn a_disagreement_is_found_while_a_rank_is_still_missing() {
    let done = Barrier::of(3);
    group(3, |me| {
        if me.rank < 2 {
            let x = Buffer::filled(0, 1);
            ok!(HcclBroadcast(x.at, 1, I32, me.rank, me.comm, me.stream.0));
            fails(
                me.stream.sync(),
                DISAGREEMENT,
                &["root 0), but rank 1", "root 1)"],
            );
        }
        done.wait();
    });
}

#[test]
fn uneven_counts_and_messages_are_compared_too() {
    group(2, |me| {
        let x = Buffer::filled(0, 8);
        let y = Buffer::filled(0, 8);
        let starts = [0u64, 4];
        let counts = [2, 2 + u64::from(me.rank)];
        let starts = starts.as_ptr().cast();
        ok!(HcclAllGatherV(
            x.at,
            counts[me.rank as usize],
            y.at,
            counts.as_ptr().cast(),
            starts,
            I32,
            me.comm,
            me.stream.0
        ));
        fails(
            me.stream.sync(),
            DISAGREEMENT,
            &["rank 1 sends 3 elements to rank 0, which expects 2"],
        );
    });
    group(2, |me| {
        let x = Buffer::filled(0, 4 + me.rank as usize);
        if me.rank == 0 {
            me.send(&x, 1)
        } else {
            me.recv(&x, 0)
        };
        fails(
            me.stream.sync(),
            DISAGREEMENT,
            &["message #1", "Send(4 x int32", "Recv(5 x int32"],
        );
    });
}

pub fn all_send_first(me: &Rank) {
    let x = Buffer::filled(0, 1);
    me.send(&x, (me.rank + 1) % me.size);
    me.recv(&x, (me.rank + me.size - 1) % me.size);
    let lines: Vec<_> = (0..me.size)
        .map(|rank| {
            format!(
                "rank {rank} in Send(1 x int32, to rank {})",
                (rank + 1) % me.size
            )
        })
        .collect();
    fails(
        me.stream.sync(),
        DISAGREEMENT,
        &lines
            .iter()
            .map(String::as_str)
            .chain(["deadlock"])
            .collect::<Vec<_>>(),
    );
}

pub fn opposite_orders(me: &Rank) {
    let x = Buffer::filled(0, 1);
    let mut halves = [me.split(1, &[0, 1]), me.split(2, &[0, 1])];
    halves.rotate_left(me.rank as usize);
    for half in &halves {
        ok!(HcclAllReduce(
            x.at,
            x.at,
            1,
            I32,
            SUM,
            half.comm,
            me.stream.0
        ));
    }
    fails(
        me.stream.sync(),
        DISAGREEMENT,
        &["deadlock", "rank 0 in", "rank 1 in", "_sub_1", "_sub_2"],
    );
}

#[test]
fn cycles_of_waits_are_printed() {
    group(2, |me| all_send_first(&me));
    group(5, |me| all_send_first(&me));
    group(2, |me| opposite_orders(&me));
}

#[test]
fn a_cycle_through_an_event_is_printed() {
    group(2, |me| {
        let x = Buffer::filled(0, 1);
        let other = me.split(1, &[0, 1]);
        me.connect();
        other.connect();
        let (first, second) = if me.rank == 0 {
            (&me, &other)
        } else {
            (&other, &me)
        };
        first.sum(&x).unwrap();
        order(&first.stream, &second.stream);
        second.sum(&x).unwrap();
        fails(
            first.stream.sync().and(second.stream.sync()),
            DISAGREEMENT,
            &["deadlock", "a wait for an event"],
        );
    });
}

#[test]
fn a_chain_of_waits_on_a_slow_rank_is_no_deadlock() {
    group(3, |me| {
        let x = Buffer::filled(me.rank as i32, 1);
        match me.rank {
            0 => kernel(&me.stream, || {
                std::thread::sleep(std::time::Duration::from_millis(200));
                0
            }),
            rank => me.recv(&x, rank - 1),
        }
        if me.rank < 2 {
            me.send(&x, me.rank + 1);
        }
        me.sum(&x).and_then(|()| me.stream.sync()).unwrap();
        assert_eq!(x.read(), [0]);
    });
}

#[test]
fn a_late_rank_is_named_and_the_wait_can_be_resumed() {
    let told = Barrier::of(2);
    group(2, |me| {
        let x = Buffer::filled(1, 1);
        if me.rank == 1 {
            told.wait();
        }
        me.sum(&x).unwrap();
        if me.rank == 0 {
            let late = c!(aclrtSynchronizeStreamWithTimeout(me.stream.0, 50));
            told.wait();
            fails(
                late,
                ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
                &["AllReduce(1 x int32, sum)", "waits for rank 1"],
            );
        }
        me.stream.sync().unwrap();
        assert_eq!(x.read(), [2]);
    });
}

#[test]
fn a_rank_that_leaves_or_aborts_fails_those_who_wait_for_it() {
    group(3, |me| {
        if me.rank != 1 {
            let x = Buffer::filled(0, 1);
            fails(
                me.sum(&x).and_then(|()| me.stream.sync()),
                LOST,
                &["rank 1 destroyed its communicator"],
            );
        }
    });
    let done = Barrier::of(2);
    group(2, |me| {
        let x = Buffer::filled(0, 1);
        if me.rank == 0 {
            let gate = gate(&me.stream);
            me.send(&x, 1);
            ok!(aclrtStreamAbort(me.stream.0));
            drop(gate);
            me.stream.sync().unwrap();
        } else {
            me.recv(&x, 0);
            fails(me.stream.sync(), LOST, &["rank 0 gave up Send", "aborted"]);
        }
        done.wait();
    });
}

#[test]
fn a_rank_that_cannot_join_fails_the_others() {
    let root = root_info();
    threads(3, |rank| {
        let _stream = Stream::on(rank);
        let mut config = HcclCommConfig::portable(12);
        config.hcclBufferSize = u32::from(rank != 2);
        let joined = c!(HcclCommInitRootInfoConfig(
            3,
            &root,
            rank,
            &config,
            &mut ptr::null_mut()
        ));
        fails(joined, HcclResult::HCCL_E_PARA, &["hcclBufferSize is 0"]);
    });
    let root = root_info();
    threads(2, |rank| {
        fails(
            Rank::join(&root, rank, 2 + rank).map(drop),
            HcclResult::HCCL_E_PARA,
            &["expects a group of"],
        )
    });
    let root = root_info();
    threads(2, |_| {
        fails(
            Rank::join(&root, 0, 2).map(drop),
            HcclResult::HCCL_E_PARA,
            &["both claim to be rank 0"],
        )
    });
    fails(
        Rank::join(&HcclRootInfo::default(), 0, 2).map(drop),
        HcclResult::HCCL_E_PARA,
        &["HcclGetRootInfo"],
    );
}

#[test]
fn a_rank_table_forms_one_group_after_another() {
    let server = |id: u32| {
        format!(r#"{{"server_id": "{id}", "device": [{{"device_id": "6", "rank_id": "{id}"}}]}}"#)
    };
    let table = format!(
        r#"{{"status": "completed", "version": "1.0", "job": {}, "server_list": [{}, {}]}}"#,
        std::process::id(),
        server(1),
        server(0)
    );
    let file = tempfile::NamedTempFile::with_suffix(".json").unwrap();
    std::fs::write(&file, table).unwrap();
    let path = std::ffi::CString::new(file.path().to_str().unwrap()).unwrap();
    let join = |rank, device| {
        let stream = Stream::on(device);
        let mut comm = ptr::null_mut();
        c!(HcclCommInitClusterInfo(path.as_ptr(), rank, &mut comm)).map(|()| Rank {
            rank,
            size: 2,
            comm,
            stream,
        })
    };
    threads(2, |rank| {
        fails(
            join(rank, 6 + rank).map(drop),
            HcclResult::HCCL_E_UNAVAIL,
            &["on physical device 6", "physical device 7"],
        )
    });
    // The ranks share a name, so neither may make its next before both have destroyed their last.
    let rounds = [(); 20].map(|()| Barrier::of(2));
    threads(2, |rank| {
        for destroyed in &rounds {
            crate::collectives::check_ring(&join(rank, 6).unwrap(), 1);
            destroyed.wait();
        }
    });
}

#[test]
fn two_ranks_on_one_card_are_refused_on_every_rank() {
    crate::processes::under(&[&[DEFAULT], &[HARDWARE]], |_| {
        let root = root_info();
        threads(3, |rank| {
            ok!(aclrtSetDevice([4, 2, 4][rank as usize]));
            fails(
                c!(HcclCommInitRootInfo(3, &root, rank, &mut ptr::null_mut())),
                HcclResult::HCCL_E_PARA,
                &["EI0015", "ranks 0 and 2", "device ID 4"],
            );
        });
    });
}

#[test]
fn a_root_info_forms_one_group() {
    let root = root_info();
    Rank::join(&root, 0, 1).unwrap();
    let again = Rank::join(&root, 0, 1).map(drop);
    fails(
        again,
        HcclResult::HCCL_E_TIMEOUT,
        &["already formed a group"],
    );
}

#[test]
fn a_sub_group_whose_name_is_too_long_fails_its_first_call() {
    let root = root_info();
    threads(2, |rank| {
        let stream = Stream::on(rank);
        let mut config = HcclCommConfig::portable(12);
        config.hcclCommName[..122].fill(b'n' as _);
        let mut comm = std::ptr::null_mut();
        ok!(HcclCommInitRootInfoConfig(
            2, &root, rank, &config, &mut comm
        ));
        let parent = Rank {
            rank,
            size: 2,
            comm,
            stream,
        };
        let outcome = parent.split(1, &[0, 1]).sum(&Buffer::filled(0, 1));
        fails(outcome, HcclResult::HCCL_E_PARA, &["longer than 127 bytes"]);
    });
}
