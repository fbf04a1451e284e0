//! What is tied to a context, and what a failed context or a device abort does to communicators.

use std::ptr;

use cann_sys::{HcclResult as R, *};

use crate::{harness::*, onesided::*, processes::under};

const SUSPENDED: i32 = 22;

fn alone(device: u32) -> Rank {
    let root = root_info();
    let stream = Stream::on(device);
    let mut comm = ptr::null_mut();
    ok!(HcclCommInitRootInfo(1, &root, 0, &mut comm));
    Rank {
        rank: 0,
        size: 1,
        comm,
        stream,
    }
}

#[test]
fn a_communicator_stays_in_the_context_of_its_first_operation() {
    let me = alone(0);
    let x = Buffer::filled(1, 1);
    me.sum(&x).and_then(|()| me.stream.sync()).unwrap();
    let other = Stream::in_new_context(0);
    fails(
        c!(HcclAllReduce(x.at, x.at, 1, I32, SUM, me.comm, other.0)),
        R::HCCL_E_RUNTIME,
        &["another context"],
    );
    ok!(aclrtDestroyContext(current_context()));
    ok!(aclrtSetDevice(0));
}

#[test]
fn a_graph_stays_in_its_context() {
    let stream = Stream::on(0);
    let x = Buffer::filled(7, 1);
    let mut graph = ptr::null_mut();
    let mode = aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
    ok!(aclmdlRICaptureBegin(stream.0, mode));
    fill(&stream, &x, 0);
    ok!(aclmdlRICaptureEnd(stream.0, &mut graph));
    let other = Stream::in_new_context(0);
    fails(
        c!(aclmdlRIExecuteAsync(graph, other.0)),
        ACL_ERROR_RT_MODEL_CONTEXT,
        &[],
    );
    fails(c!(aclmdlRIDestroy(graph)), ACL_ERROR_RT_MODEL_CONTEXT, &[]);
    ok!(aclrtDestroyContext(current_context()));
    ok!(aclrtSetDevice(0));
    ok!(aclmdlRIExecuteAsync(graph, stream.0));
    stream.sync().unwrap();
    assert_eq!(x.read(), [0]);
    ok!(aclmdlRIDestroy(graph));
}

#[test]
fn an_event_stays_in_its_context() {
    under(&[&[DEFAULT]], |_| {
        let first = Stream::in_new_context(0);
        let context = current_context();
        let event = record(&first);
        let other = Stream::on(0);
        fails(
            c!(aclrtStreamWaitEvent(other.0, event)),
            107003,
            &["aclrtValueWait"],
        );
        ok!(aclrtDestroyContext(context));
        fails(is_complete(event), 107002, &["destroyed"]);
    });
}

#[test]
fn on_hardware_hccl_sets_stop_mode_where_it_uses_the_ai_cpu() {
    let a2 = ("HCCL_MOCK_SOC", "Ascend910B3");
    under(&[&[HARDWARE], &[HARDWARE, a2], &[DEFAULT]], |case| {
        let me = alone(0);
        let other = Stream::new();
        let x = Buffer::filled(1, 1);
        me.sum(&x).and_then(|()| me.stream.sync()).unwrap();
        kernel(&other, || 1);
        fails(other.sync(), FAULT, &[]);
        assert_eq!(me.stream.sync().is_err(), case == 0);
    });
}

#[test]
fn a_device_abort_suspends_communicators_and_on_hardware_those_of_all_devices() {
    under(&[&[DEFAULT], &[HARDWARE]], |case| {
        let [near, far] = linked("suspended", HOST_EXPANSION);
        ok!(aclrtDeviceTaskAbort(0, 0));
        let put = |from: &Linked, to: &Linked| {
            let outcome = threads(1, |_| {
                let ops = [op((&from.buffer, 0), (&to.buffer, 0), 1)];
                put(&from.rank, to.rank.rank, &ops).and_then(|()| from.rank.stream.sync())
            });
            outcome[0].clone().map_err(|(code, _)| code)
        };
        let elsewhere = [Ok(()), Err(SUSPENDED)][case];
        assert_eq!(
            [put(&near, &far), put(&far, &near)],
            [Err(SUSPENDED), elsewhere]
        );
        ok!(HcclCommResume(near.rank.comm));
        assert_eq!(put(&near, &far), Ok(()));

        for (device, expected) in [(0, Err(SUSPENDED)), (1, elsewhere)] {
            let me = alone(device);
            let x = Buffer::filled(1, 1);
            ok!(aclrtDeviceTaskAbort(0, 0));
            assert_eq!(me.sum(&x).map_err(|(code, _)| code), expected);
            if expected.is_err() {
                let mut ops = [op((&x, 0), (&x, 0), 1)];
                let put = c!(HcclBatchPut(me.comm, 1, ops.as_mut_ptr(), 1, me.stream.0));
                fails(put, SUSPENDED, &[]);
            }
            ok!(HcclCommResume(me.comm));
            me.sum(&x).and_then(|()| me.stream.sync()).unwrap();
        }
    });
}

#[test]
fn a_link_on_the_ai_cpu_cannot_be_destroyed_in_a_failed_context() {
    under(&[&[HARDWARE]], |_| {
        let mut on_host = init("host", 0, 2, HOST_EXPANSION).unwrap();
        let mut on_ai_cpu = init("ai_cpu", 0, 2, AI_CPU_EXPANSION).unwrap();
        let failing = Stream::new().stopping();
        kernel(&failing, || 1);
        fails(failing.sync(), FAULT, &[]);
        on_host.destroy().unwrap();
        fails(on_ai_cpu.destroy(), R::HCCL_E_RUNTIME, &[]);
        let _fresh = Stream::in_new_context(0);
        on_ai_cpu.destroy().unwrap();
    });
}
