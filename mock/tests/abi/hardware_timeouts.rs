//! In hardware mode, what peers do wrong shows only as a timeout that explains nothing.

use std::{
    fmt::Debug,
    ptr,
    time::{Duration, Instant},
};

use cann_sys::{HcclResult as R, *};

use crate::{harness::*, onesided::*, processes::*};

const TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout is long enough for a group to form.
const SHORT_OPERATIONS: (&str, &str) = ("HCCL_EXEC_TIMEOUT", "2");
const ALL_SHORT: (&str, &str) = ("HCCL_MOCK_TIMEOUT_MS", "2000");
/// What an A2 or an A3 reports of a task that waited for a peer.
const FUSED_TASK_TIMEOUT: i32 = 507048;
const VECTOR_CORE_TIMEOUT: i32 = 507034;

#[track_caller]
fn unexplained<T: Debug>(outcome: Result<T, (i32, String)>, code: impl Code) {
    let (actual, message) = outcome.unwrap_err();
    assert_eq!(actual, code.number(), "{message}");
    for clue in [
        "rank",
        "peer",
        "communicator",
        "deadlock",
        "died",
        "Reduce",
        "Send",
        "injected",
    ] {
        assert!(!message.contains(clue), "{clue:?} in: {message}");
    }
}

/// Checks that `call` fails no sooner than the timeout.
#[track_caller]
fn times_out<T: Debug>(code: impl Code, call: impl FnOnce() -> Result<T, (i32, String)>) {
    let start = Instant::now();
    unexplained(call(), code);
    assert!(start.elapsed() >= TIMEOUT, "{:?}", start.elapsed());
}

fn async_error(me: &Rank) -> R {
    let mut error = R::HCCL_SUCCESS;
    ok!(HcclGetCommAsyncError(me.comm, &mut error));
    error
}

/// Checks all that can be asked about the work that `enqueue` leaves on the rank's stream.
#[track_caller]
fn goes_unnoticed(me: &Rank, enqueue: impl FnOnce()) {
    times_out(FUSED_TASK_TIMEOUT, || {
        enqueue();
        let early = c!(aclrtSynchronizeStreamWithTimeout(me.stream.0, 150));
        unexplained(early, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
        assert_eq!(
            (me.stream.is_idle(), async_error(me)),
            (Ok(false), R::HCCL_SUCCESS)
        );
        assert!(unsafe { API.aclGetRecentErrMsg.unwrap()() }.is_null());
        me.stream.sync()
    });
    assert_eq!(async_error(me), R::HCCL_SUCCESS);
}

/// Runs the cases side by side, each with devices of its own, since each takes a timeout.
fn side_by_side(cases: &[fn(u32)]) {
    threads(cases.len() as u32, |index| cases[index as usize](2 * index));
}

/// Runs `body` on two ranks, on the devices from `first`. Neither leaves before both are done.
fn two(first: u32, body: impl Fn(&mut Rank) + Sync) {
    let root = root_info();
    let done = Barrier::of(2);
    threads(2, |rank| {
        let stream = Stream::on(first + rank);
        let mut comm = ptr::null_mut();
        ok!(HcclCommInitRootInfo(2, &root, rank, &mut comm));
        let mut me = Rank {
            rank,
            size: 2,
            comm,
            stream,
        };
        body(&mut me);
        done.wait();
    });
}

#[test]
fn a_mismatch_a_cycle_and_a_rank_that_leaves_or_is_lost() {
    let mismatch = |first| {
        two(first, |me| {
            let x = Buffer::filled(0, 1 + me.rank as usize);
            goes_unnoticed(me, || me.sum(&x).unwrap());
        })
    };
    let cycle = |first| {
        two(first, |me| {
            let x = Buffer::filled(0, 1);
            for sender in 0..2 {
                if me.rank == sender {
                    me.send(&x, 1 - me.rank);
                } else {
                    me.recv(&x, sender);
                }
            }
            goes_unnoticed(me, || me.send(&x, 1 - me.rank));
        })
    };
    let leaves = |first| {
        two(first, |me| {
            me.connect();
            if me.rank == 1 {
                return me.destroy().unwrap();
            }
            let x = Buffer::filled(0, 1);
            goes_unnoticed(me, || me.sum(&x).unwrap());
        })
    };
    let lost = |first| {
        two(first, |me| {
            ok!(hcclMockSetFaults(c"lose rank=1".as_ptr()));
            let x = Buffer::filled(0, 1);
            let mut sub = me.split(1, &[0, 1]);
            sub.stream = Stream::on(first + me.rank);
            if me.rank == 0 {
                goes_unnoticed(&sub, || sub.sum(&x).unwrap());
            } else {
                unexplained(sub.sum(&x).and_then(|()| sub.stream.sync()), 507057);
            }
        })
    };
    under(&[&[HARDWARE, SHORT_OPERATIONS]], |_| {
        side_by_side(&[mismatch, cycle, leaves, lost])
    });
}

#[test]
fn a_first_call_blocks_until_its_peer_comes() {
    under(&[&[HARDWARE, ALL_SHORT]], |_| {
        two(0, |me| {
            if me.rank == 0 {
                let x = Buffer::filled(0, 1);
                let start = Instant::now();
                fails(me.sum(&x), R::HCCL_E_TIMEOUT, &["connecting timed out"]);
                assert!(start.elapsed() >= TIMEOUT);
            }
        })
    });
}

#[test]
fn a_killed_rank() {
    let survivor = |me: Rank, peer: ChildProcess| {
        let x = Buffer::filled(0, 1);
        me.connect();
        drop(peer);
        goes_unnoticed(&me, || me.sum(&x).unwrap());
    };
    pair(&[HARDWARE, SHORT_OPERATIONS], survivor, |me| {
        me.connect();
        eventually(|| false)
    });
}

#[test]
fn a_mismatch_in_lccl() {
    under(&[&[HARDWARE, ALL_SHORT]], |_| {
        threads(2, |rank| {
            let stream = Stream::on(rank);
            let x = Buffer::filled(0, 64);
            let mut comm = ptr::null_mut();
            ok!(LcalCommInitThread(
                rank as i32,
                2,
                c"silent".as_ptr(),
                &mut comm
            ));
            times_out(VECTOR_CORE_TIMEOUT, || {
                let count = 32 << rank;
                ok!(LcclAllReduce(x.at, x.at, count, I32, SUM, comm, stream.0));
                stream.sync()
            });
        });
    });
}

#[test]
fn a_put_to_a_peer_that_has_left() {
    under(
        &[&[HARDWARE, SHORT_OPERATIONS, ("HCCL_INTRA_ROCE_ENABLE", "1")]],
        |_| {
            let [ours, theirs] = linked("left", HOST_EXPANSION);
            let ops = [op((&ours.buffer, 0), (&theirs.buffer, 0), 1)];
            // HCCL would remember the peer's device on this thread.
            std::thread::spawn(|| drop(theirs)).join().unwrap();
            goes_unnoticed(&ours.rank, || put(&ours.rank, 1, &ops).unwrap());
        },
    );
}

#[test]
fn a_group_or_a_link_that_cannot_form() {
    let missing = |_| {
        let root = root_info();
        times_out(R::HCCL_E_TIMEOUT, || Rank::join(&root, 0, 2).map(drop));
    };
    let sizes_differ = |_| {
        let root = root_info();
        threads(2, |rank| {
            times_out(R::HCCL_E_TIMEOUT, || {
                Rank::join(&root, rank, 2 + rank).map(drop)
            })
        });
    };
    let one_fails = |_| {
        let root = root_info();
        threads(2, |rank| {
            let _stream = Stream::on(rank);
            let mut config = HcclCommConfig::portable(12);
            config.hcclBufferSize = rank;
            let join = || {
                c!(HcclCommInitRootInfoConfig(
                    2,
                    &root,
                    rank,
                    &config,
                    &mut ptr::null_mut()
                ))
            };
            match rank {
                0 => fails(join(), R::HCCL_E_PARA, &["hcclBufferSize"]),
                _ => times_out(R::HCCL_E_TIMEOUT, join),
            }
        });
    };
    let lccl_sizes_differ = |_| {
        threads(2, |rank| {
            let _stream = Stream::on(rank);
            let rank = rank as i32;
            let uid = c"sizes".as_ptr();
            times_out(LCAL_ERROR_TIMEOUT, || {
                c!(LcalCommInitThread(
                    rank,
                    2 + rank,
                    uid,
                    &mut ptr::null_mut()
                ))
            });
        });
    };
    let no_peer = |_| {
        let me = init("nobody", 0, 2, HOST_EXPANSION).unwrap();
        times_out(R::HCCL_E_TIMEOUT, || prepare(&me, 30));
    };
    let peer_gives_up = |_| {
        threads(2, |rank| {
            let me = init("quits", rank, 2, HOST_EXPANSION).unwrap();
            let x = Buffer::filled(0, 1);
            if rank == 0 {
                return times_out(R::HCCL_E_TIMEOUT, || prepare(&me, 30));
            }
            // A region outside any allocation fails the prepare once the two have met.
            let handle = register(x.at.wrapping_byte_add(1 << 40), 4).unwrap();
            ok!(HcclCommBindMem(me.comm, handle));
            prepare(&me, 30).unwrap_err();
            ok!(HcclCommUnbindMem(me.comm, handle));
        });
    };
    let cases = [
        missing,
        sizes_differ,
        one_fails,
        lccl_sizes_differ,
        no_peer,
        peer_gives_up,
    ];
    under(&[&[HARDWARE, ALL_SHORT]], |_| side_by_side(&cases));
}
