use std::{ffi::CStr, ptr, time::Instant};

use cann_sys::*;

use crate::{failures::LOST, harness::*, processes::under};

/// A group that was made with the faults `spec`, used by threads that have no faults set.
fn faulty<T: Send>(
    spec: &CStr,
    size: u32,
    body: impl Fn(Result<Rank, (i32, String)>) -> T + Sync,
) -> Vec<T> {
    let root = root_info();
    threads(size, |rank| {
        ok!(hcclMockSetFaults(spec.as_ptr()));
        let joined = Rank::join(&root, rank, size);
        ok!(hcclMockSetFaults(ptr::null()));
        body(joined)
    })
}

/// The outcome of each of three sums.
fn three_sums(me: Result<Rank, (i32, String)>) -> [Outcome; 3] {
    let me = me.unwrap();
    let x = Buffer::filled(0, 1);
    [(); 3].map(|()| me.sum(&x).and_then(|()| me.stream.sync()))
}

#[test]
fn the_nth_call_fails_on_this_thread_only() {
    let stream = Stream::on(0);
    ok!(hcclMockSetFaults(
        c"fail call=aclrtSynchronizeStreamWithTimeout nth=2 code=507001".as_ptr()
    ));
    threads(1, |_| {
        assert_eq!(
            [(); 3].map(|()| Stream::on(0).sync()),
            [Ok(()), Ok(()), Ok(())]
        )
    });
    stream.sync().unwrap();
    fails(stream.sync(), 507001, &["injected"]);
    stream.sync().unwrap();
    fails(
        c!(hcclMockSetFaults(c"fial".as_ptr())),
        ACL_ERROR_INVALID_PARAM,
        &["\"fial\"", "one of"],
    );
}

#[test]
fn one_rank_s_call_fails() {
    let mut outcomes = faulty(c"fail call=HcclAllReduce rank=1 nth=3", 2, three_sums).into_iter();
    for code in [LOST, HcclResult::HCCL_E_INTERNAL.0 as i32] {
        let [first, second, third] = outcomes.next().unwrap();
        first.and(second).unwrap();
        fails(third, code, &[]);
    }
}

#[test]
fn a_rank_is_lost_or_a_link_breaks() {
    for (spec, code, clue) in [
        (c"lose rank=2 nth=2", LOST, "rank 2 was lost"),
        (
            c"break-link rank=0 peer=2 nth=2",
            ACL_ERROR_RT_LINK_ERROR,
            "between rank 0 and rank 2",
        ),
    ] {
        for [first, second, third] in faulty(spec, 3, three_sums) {
            first.unwrap();
            [second, third]
                .into_iter()
                .for_each(|outcome| fails(outcome, code, &[clue]));
        }
    }
}

#[test]
fn delays_take_at_least_their_time() {
    for spec in [
        c"link-delay ms=20",
        c"delay call=HcclAllReduce ms=60 rank=1 nth=1",
    ] {
        let start = Instant::now();
        faulty(spec, 2, three_sums)
            .into_iter()
            .flatten()
            .for_each(Result::unwrap);
        assert!(start.elapsed().as_millis() >= 60);
    }
}

#[test]
fn a_taken_port_fails_every_rank_with_the_remedy() {
    for joined in faulty(c"port-taken rank=1", 3, |joined| joined.map(drop)) {
        fails(
            joined,
            HcclResult::HCCL_E_UNAVAIL,
            &["16666", "HCCL_NPU_SOCKET_PORT_RANGE"],
        );
    }
}

#[test]
fn memory_runs_out() {
    let allocate = |bytes| {
        c!(aclrtMalloc(
            &mut ptr::null_mut(),
            bytes,
            aclrtMemMallocPolicy(0)
        ))
    };
    ok!(aclrtSetDevice(0));
    ok!(hcclMockSetFaults(c"oom nth=2".as_ptr()));
    assert_eq!(
        [1, 1, 1].map(|bytes| allocate(bytes).is_ok()),
        [true, false, true]
    );
    ok!(hcclMockSetFaults(c"oom bytes=1000000000".as_ptr()));
    allocate(1).unwrap();
    fails(
        allocate(1 << 30),
        ACL_ERROR_RT_MEMORY_ALLOCATION,
        &["injected"],
    );
}

#[test]
fn jitter_exposes_a_missing_event_and_spares_a_correct_program() {
    ok!(hcclMockSetFaults(c"jitter seed=7 ms=4".as_ptr()));
    let stale_read = |ordered: bool| {
        let writer = Stream::on(2);
        let reader = Stream::on(2);
        let x = Buffer::filled(0, 1);
        let y = Buffer::filled(0, 1);
        fill(&writer, &x, 1);
        if ordered {
            order(&writer, &reader);
        } else {
            // Without jitter, this runs the fill.
            ok!(aclrtStreamQuery(writer.0, &mut aclrtStreamStatus(0)));
        }
        copy(&reader, &x, &y);
        reader.sync().and(writer.sync()).unwrap();
        y.read() == [0]
    };
    assert!((0..200).any(|_| stale_read(false)));
    assert!(!(0..20).any(|_| stale_read(true)));
}

#[test]
fn the_process_s_faults_reach_other_threads_and_existing_groups_until_they_are_cleared() {
    under(&[&[]], |_| {
        let set = |spec| ok!(hcclMockSetProcessFaults(spec));
        let fault = c"fail call=aclrtSynchronizeStreamWithTimeout code=507001";
        set(fault.as_ptr());
        threads(1, |_| fails(Stream::on(0).sync(), 507001, &["injected"]));

        set(c"lose rank=0".as_ptr());
        let me = Rank::join(&root_info(), 0, 1).unwrap();
        let x = Buffer::filled(0, 1);
        set(ptr::null());
        me.sum(&x).and_then(|()| me.stream.sync()).unwrap();

        set(c"lose rank=0".as_ptr());
        let outcome = me.sum(&x).and_then(|()| me.stream.sync());
        fails(outcome, LOST, &["rank 0 was lost"]);
    });
}
