use std::ptr;

use cann_sys::*;

use crate::harness::*;

/// Counts on both sides of each size at which the method changes: channel, slot, shared copy,
/// block.
const COUNTS: [usize; 5] = [1, 129, 529, 1025, 8207];

fn input(rank: u32, len: usize) -> Vec<i32> {
    (0..len as i32)
        .map(|index| index * 7 + rank as i32 * 1_000_003)
        .collect()
}

fn sum(size: u32, len: usize) -> Vec<i32> {
    (0..len as i32)
        .map(|index| {
            (0..size as i32)
                .map(|rank| index * 7 + rank * 1_000_003)
                .sum()
        })
        .collect()
}

/// Runs every even collective on `count` elements a rank.
pub fn check_even(me: &Rank, count: usize) {
    let Rank {
        rank, size, comm, ..
    } = *me;
    let stream = me.stream.0;
    let root = size - 1;
    let all = count * size as usize;
    let n = count as u64;
    let own = rank as usize * count..(rank as usize + 1) * count;
    let x = Buffer::of(&input(rank, all));
    let run = |len, call: &dyn Fn(&Buffer) -> Outcome| {
        let y = Buffer::filled(-1, len + 1);
        call(&y).and_then(|()| me.stream.sync()).unwrap();
        let mut values = y.read();
        assert_eq!(values.pop(), Some(-1), "it wrote past the end");
        values
    };
    assert_eq!(
        run(count, &|y| c!(HcclAllReduce(
            x.at, y.at, n, I32, SUM, comm, stream
        ))),
        sum(size, count)
    );
    let reduced = run(count, &|y| {
        c!(HcclReduce(x.at, y.at, n, I32, SUM, root, comm, stream))
    });
    assert_eq!(
        reduced,
        if rank == root {
            sum(size, count)
        } else {
            vec![-1; count]
        }
    );
    assert_eq!(
        run(count, &|y| c!(HcclReduceScatter(
            x.at, y.at, n, I32, SUM, comm, stream
        ))),
        sum(size, all)[own.clone()]
    );
    assert_eq!(
        run(count, &|y| c!(HcclScatter(
            x.at, y.at, n, I32, root, comm, stream
        ))),
        input(root, all)[own.clone()]
    );
    let gathered: Vec<_> = (0..size).flat_map(|from| input(from, count)).collect();
    assert_eq!(
        run(all, &|y| c!(HcclAllGather(
            x.at, y.at, n, I32, comm, stream
        ))),
        gathered
    );
    let exchanged: Vec<_> = (0..size)
        .flat_map(|from| input(from, all)[own.clone()].to_vec())
        .collect();
    assert_eq!(
        run(all, &|y| c!(HcclAlltoAll(
            x.at, n, I32, y.at, n, I32, comm, stream
        ))),
        exchanged
    );
    let shared = Buffer::of(&input(rank, count));
    let summed = Buffer::of(&input(rank, count));
    ok!(HcclBroadcast(shared.at, n, I32, root, comm, stream));
    ok!(HcclBarrier(comm, stream));
    me.sum(&summed).and_then(|()| me.stream.sync()).unwrap();
    assert_eq!(
        (shared.read(), summed.read()),
        (input(root, count), sum(size, count))
    );
}

/// Passes two messages round the ring in one batch.
pub fn check_ring(me: &Rank, count: usize) {
    let next = (me.rank + 1) % me.size;
    let previous = (me.rank + me.size - 1) % me.size;
    let sent = [
        Buffer::of(&input(me.rank, count)),
        Buffer::filled(me.rank as i32, 3),
    ];
    let received = [Buffer::filled(0, count), Buffer::filled(0, 3)];
    let item = |kind, buffer: &Buffer, peer| HcclSendRecvItem {
        sendRecvType: kind,
        buf: buffer.at,
        count: buffer.len as u64,
        dataType: I32,
        remoteRank: peer,
    };
    let sends = sent
        .iter()
        .map(|buffer| item(HcclSendRecvType::HCCL_SEND, buffer, next));
    let mut items: Vec<_> = sends
        .chain(
            received
                .iter()
                .map(|buffer| item(HcclSendRecvType::HCCL_RECV, buffer, previous)),
        )
        .collect();
    ok!(HcclBatchSendRecv(
        items.as_mut_ptr(),
        4,
        me.comm,
        me.stream.0
    ));
    me.stream.sync().unwrap();
    assert_eq!(
        received.map(|buffer| buffer.read()),
        [input(previous, count), vec![previous as i32; 3]]
    );
}

#[test]
fn even_collectives_and_batches_match_a_reference() {
    for size in [1, 2, 3, 8] {
        group(size, |me| {
            for count in COUNTS {
                check_even(&me, count);
                check_ring(&me, count);
            }
        });
    }
}

#[test]
fn a_small_reduction_may_write_anywhere_over_its_input() {
    const COUNT: usize = 100;
    group(3, |me| {
        let own = me.rank as usize * COUNT;
        for start in [0, 1, COUNT - 1, COUNT, own, own + 7] {
            let x = Buffer::of(&input(me.rank, 4 * COUNT));
            let y = x.at.wrapping_byte_add(4 * start);
            ok!(HcclReduceScatter(
                x.at,
                y,
                COUNT as u64,
                I32,
                SUM,
                me.comm,
                me.stream.0
            ));
            me.stream.sync().unwrap();
            assert_eq!(
                x.read()[start..][..COUNT],
                sum(3, 3 * COUNT)[own..][..COUNT]
            );
        }
    });
}

#[test]
fn an_input_that_is_freed_while_its_call_waits_for_a_peer_fails_the_stream() {
    let is_freed = std::sync::Barrier::new(2);
    group(2, |me| {
        me.connect();
        let [x, y] = [1, 0].map(|value| Buffer::filled(value, 4));
        let sum = || c!(HcclAllReduce(x.at, y.at, 4, I32, SUM, me.comm, me.stream.0));
        if me.rank == 1 {
            is_freed.wait();
            // It has both inputs, so it succeeds unless it sees the failure first.
            return drop(sum().and_then(|()| me.stream.sync()));
        }
        sum().unwrap();
        me.stream.hangs();
        drop(x);
        is_freed.wait();
        fails(me.stream.sync(), ACL_ERROR_RT_DEVICE_MEM_ERROR, &["freed"]);
    });
}

#[test]
fn uneven_collectives_honour_counts_and_gaps() {
    group(3, |me| {
        let rank = me.rank as usize;
        let comm = me.comm;
        let stream = me.stream.0;
        let counts = [2u64, 0, 3];
        let starts = [4u64, 9, 0];
        let count = counts[rank];
        let counts = counts.as_ptr().cast();
        let starts = starts.as_ptr().cast();
        let x = Buffer::of(&[0, 1, 2, 3, 4, 5, 6, 7].map(|index| 10 * rank as i32 + index));
        let y = [6, 3, 6, 9].map(|len| Buffer::filled(-1, len));
        ok!(HcclAllGatherV(
            x.at, count, y[0].at, counts, starts, I32, comm, stream
        ));
        ok!(HcclReduceScatterV(
            x.at, counts, starts, y[1].at, count, I32, SUM, comm, stream
        ));
        let matrix = [1u64, 0, 2, 0, 0, 1, 3, 1, 1];
        ok!(HcclAlltoAllVC(
            x.at,
            matrix.as_ptr().cast(),
            I32,
            y[2].at,
            I32,
            comm,
            stream
        ));
        let own = [count; 3];
        let reversed = [2 * count, count, 0];
        let exchange = |starts: [u64; 3]| {
            c!(HcclAlltoAllV(
                x.at,
                counts,
                starts.as_ptr().cast(),
                I32,
                y[3].at,
                own.as_ptr().cast(),
                reversed.as_ptr().cast(),
                I32,
                comm,
                stream
            ))
        };
        fails(
            exchange([0, 0, 5]),
            cann_sys::HcclResult::HCCL_E_PARA,
            &["gaps"],
        );
        exchange([3, 9, 0]).unwrap();
        me.stream.sync().unwrap();
        assert_eq!(y[0].read(), [20, 21, 22, -1, 0, 1]);
        assert_eq!(y[1].read(), [[42, 45, -1], [-1; 3], [30, 33, 36]][rank]);
        assert_eq!(
            y[2].read(),
            [
                [0, 20, 21, 22, -1, -1],
                [23, -1, -1, -1, -1, -1],
                [1, 2, 10, 24, -1, -1]
            ][rank]
        );
        assert_eq!(
            y[3].read(),
            [
                [23, 24, 13, 14, 3, 4, -1, -1, -1],
                [-1; 9],
                [20, 21, 22, 10, 11, 12, 0, 1, 2]
            ][rank]
        );
    });
}

#[test]
fn floats_add_in_rank_order_at_any_size() {
    // Only (1e8 + -1e8) + 1 is 1.
    for count in [4, 5000] {
        let sums = group(3, |me| {
            let x = Buffer::filled(
                [1e8f32, -1e8, 1.0][me.rank as usize].to_bits() as i32,
                count,
            );
            ok!(HcclAllReduce(
                x.at,
                x.at,
                count as u64,
                F32,
                SUM,
                me.comm,
                me.stream.0
            ));
            me.stream.sync().map(|()| x.read())
        });
        assert_eq!(sums, vec![Ok(vec![1f32.to_bits() as i32; count]); 3]);
    }
}

#[test]
fn queued_messages_arrive_in_order() {
    group(2, |me| {
        let message = |index: usize, value| Buffer::filled(value, COUNTS[index % COUNTS.len()]);
        let buffers: Vec<_> = (0..50)
            .map(|index| message(index, if me.rank == 0 { index as i32 } else { -1 }))
            .collect();
        buffers.iter().for_each(|buffer| {
            if me.rank == 0 {
                me.send(buffer, 1)
            } else {
                me.recv(buffer, 0)
            }
        });
        me.stream.sync().unwrap();
        for (index, buffer) in buffers.iter().enumerate() {
            assert_eq!(buffer.read(), vec![index as i32; buffer.len]);
        }
    });
}

#[test]
fn a_group_call_turns_sends_and_receives_into_a_batch() {
    group(2, |me| {
        let x = Buffer::filled(me.rank as i32, 5);
        let y = Buffer::filled(-1, 5);
        ok!(HcclGroupStart());
        me.send(&x, 1 - me.rank);
        me.recv(&y, 1 - me.rank);
        ok!(HcclGroupEnd());
        me.stream.sync().unwrap();
        assert_eq!(y.read(), [1 - me.rank as i32; 5]);

        ok!(HcclGroupStart());
        me.recv(&y, me.rank);
        me.send(&x, me.rank);
        ok!(HcclGroupEnd());
        assert_eq!(y.read(), [me.rank as i32; 5]);
        ok!(HcclGroupStart());
        me.send(&x, me.rank);
        fails(c!(HcclGroupEnd()), 1, &["1 sends to its own rank, but 0"]);
    });
}

#[test]
fn sub_groups_renumber_their_ranks_and_can_be_made_again() {
    let rounds = [(); 3].map(|()| [Barrier::of(4), Barrier::of(4)]);
    group(4, |me| {
        for [made, destroyed] in &rounds {
            let half = me.split(7, if me.rank % 2 == 0 { &[2, 0] } else { &[3, 1] });
            assert_eq!(half.rank, u32::from(me.rank < 2));
            check_even(&half, 1100);
            // The halves share a name, so no init may come between two destroys.
            made.wait();
            drop(half);
            destroyed.wait();
        }
    });
}

#[test]
fn many_groups_share_the_devices() {
    threads(16, |index| {
        group(2 + index % 3, |me| {
            check_even(&me, 300 + 100 * index as usize)
        })
    });
}

#[test]
fn a_group_of_256_threads_reduces() {
    crate::processes::under(&[&[("HCCL_MOCK_DEVICES", "256")]], |_| {
        let sums = group(256, |me| {
            let x = [
                Buffer::filled(me.rank as i32, 3),
                Buffer::filled(me.rank as i32, 2000),
            ];
            x.iter()
                .try_for_each(|x| me.sum(x))
                .and_then(|()| me.stream.sync())
                .unwrap();
            x.map(|x| x.read())
        });
        assert!(sums.iter().flatten().flatten().all(|&sum| sum == 255 * 128));
    });
}

#[test]
fn init_all_gives_a_communicator_per_device() {
    let mut devices = [5, 1, 2];
    let mut comms = [ptr::null_mut(); 3];
    ok!(aclrtSetDevice(0));
    ok!(HcclCommInitAll(3, devices.as_mut_ptr(), comms.as_mut_ptr()));
    let comms = comms.map(|comm| comm as usize);
    threads(3, |rank| {
        let comm = comms[rank as usize] as HcclComm;
        let stream = Stream::on(devices[rank as usize] as u32);
        check_even(
            &Rank {
                rank,
                size: 3,
                comm,
                stream,
            },
            10,
        );
    });
}

#[test]
fn misuse_gets_hccl_s_codes() {
    use HcclResult as R;
    group(1, |me| {
        let x = Buffer::filled(0, 4);
        let comm = me.comm;
        let stream = me.stream.0;
        let null = ptr::null_mut();
        let mut host = [0; 4];
        let prod = HcclReduceOp::HCCL_REDUCE_PROD;
        let bf16 = HcclDataType::HCCL_DATA_TYPE_BFP16;
        ok!(HcclAllReduce(null, null, 0, I32, SUM, null, null));
        fails(
            c!(HcclAllReduce(x.at, x.at, 4, I32, SUM, comm, null)),
            R::HCCL_E_PTR,
            &["stream is null"],
        );
        fails(
            c!(HcclAllReduce(x.at, x.at, 5, I32, SUM, comm, stream)),
            R::HCCL_E_PARA,
            &["sendBuf", "overrun"],
        );
        fails(
            c!(HcclAllReduce(
                x.at,
                host.as_mut_ptr().cast(),
                4,
                I32,
                SUM,
                comm,
                stream
            )),
            R::HCCL_E_PARA,
            &["host memory"],
        );
        fails(
            c!(HcclAllReduce(x.at, x.at, 4, bf16, prod, comm, stream)),
            R::HCCL_E_NOT_SUPPORT,
            &["bfp16 with prod"],
        );
        fails(
            c!(HcclAllReduce(x.at, x.at, u64::MAX, I32, SUM, comm, stream)),
            R::HCCL_E_PARA,
            &["limit"],
        );
        fails(
            c!(HcclBroadcast(x.at, 4, I32, 1, comm, stream)),
            R::HCCL_E_PARA,
            &["no rank 1"],
        );
        fails(
            c!(HcclAlltoAll(x.at, 4, I32, x.at, 4, I32, comm, stream)),
            R::HCCL_E_PARA,
            &["in place"],
        );
        fails(
            c!(HcclSend(x.at, 4, I32, 0, comm, stream)),
            R::HCCL_E_NOT_SUPPORT,
            &["itself"],
        );
        fails(
            c!(HcclBarrier(stream, stream)),
            R::HCCL_E_PARA,
            &["not a communicator"],
        );
        fails(c!(HcclGroupEnd()), R::HCCL_E_NOT_SUPPORT, &["no group"]);
    });
}
