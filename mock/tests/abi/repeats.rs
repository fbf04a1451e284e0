//! A call that has passed its checks is repeated, after something that it depends on has changed.
//!
//! Each test runs alone, since any other test's free would make the mock check the call anew.

use std::{ptr, sync::Barrier};

use cann_sys::{HcclResult as E, *};

use crate::{harness::*, processes::under};

/// Runs `body` on two ranks that have each summed their buffer of ones twice.
fn after_two_sums(body: impl Fn(&mut Rank, &Buffer) + Sync) {
    under(&[&[DEFAULT]], |_| {
        let root = root_info();
        let both = Barrier::new(2);
        threads(2, |rank| {
            let mut me = Rank::join(&root, rank, 2).unwrap();
            let x = Buffer::filled(1, 4);
            both.wait();
            for _ in 0..2 {
                me.sum(&x).and_then(|()| me.stream.sync()).unwrap();
            }
            assert_eq!(x.read(), [4; 4]);
            both.wait();
            body(&mut me, &x);
            both.wait();
        });
    });
}

#[test]
fn a_freed_buffer_is_refused() {
    after_two_sums(|me, x| {
        ok!(aclrtFree(x.at));
        fails(me.sum(x), E::HCCL_E_PARA, &["sendBuf", "freed"]);
    });
}

#[test]
fn a_destroyed_communicator_is_refused_while_its_work_is_still_queued() {
    after_two_sums(|me, x| {
        let open = gate(&me.stream);
        me.sum(x).unwrap();
        ok!(HcclCommDestroy(me.comm));
        fails(me.sum(x), E::HCCL_E_PARA, &["destroyed"]);
        me.comm = ptr::null_mut();
        drop(open);
    });
}

#[test]
fn a_suspended_communicator_is_refused() {
    after_two_sums(|me, x| {
        ok!(aclrtDeviceTaskAbort(me.rank as i32, 0));
        fails(me.sum(x), E::HCCL_E_SUSPENDING, &["suspended"]);
    });
}

#[test]
fn another_context_and_a_destroyed_stream_are_refused() {
    after_two_sums(|me, x| {
        let other = Stream::in_new_context(me.rank);
        fails(me.sum(x), E::HCCL_E_RUNTIME, &["another context"]);
        let own = std::mem::replace(&mut me.stream, other);
        fails(me.sum(x), E::HCCL_E_RUNTIME, &["in one context"]);
        ok!(aclrtSetDevice(me.rank as i32));
        ok!(aclrtDestroyStream(own.0));
        me.stream = own;
        fails(me.sum(x), E::HCCL_E_RUNTIME, &["destroyed"]);
    });
}

#[test]
fn a_call_that_differs_in_one_argument_is_not_taken_for_the_last() {
    after_two_sums(|me, x| {
        let call = |count, data_type, op| {
            c!(HcclAllReduce(
                x.at,
                x.at,
                count,
                data_type,
                op,
                me.comm,
                me.stream.0
            ))
            .and_then(|()| me.stream.sync())
        };
        call(4, I32, HcclReduceOp::HCCL_REDUCE_PROD).unwrap();
        call(3, I32, SUM).unwrap();
        assert_eq!(x.read(), [32, 32, 32, 16]);
        fails(call(5, I32, SUM), E::HCCL_E_PARA, &["overrun"]);
        let wide = HcclDataType::HCCL_DATA_TYPE_INT64;
        fails(call(4, wide, SUM), E::HCCL_E_PARA, &["overrun"]);
        let own_type = [I32, F32][me.rank as usize];
        let clues = [
            "rank 0 called AllReduce(4 x int32",
            "rank 1 called AllReduce(4 x fp32",
        ];
        fails(call(4, own_type, SUM), ACL_ERROR_RT_AICPU_EXCEPTION, &clues);
    });
}
