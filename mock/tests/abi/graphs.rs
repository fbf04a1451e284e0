use std::ptr;

use cann_sys::*;

use crate::harness::*;

/// The global mode would refuse the copies of tests that run in parallel.
fn begin(stream: &Stream) {
    ok!(aclmdlRICaptureBegin(
        stream.0,
        aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL
    ));
}

fn end(stream: &Stream) -> Result<aclmdlRI, (i32, String)> {
    let mut graph = ptr::null_mut();
    c!(aclmdlRICaptureEnd(stream.0, &mut graph)).map(|()| graph)
}

#[test]
fn a_graph_replays_collectives_and_joined_streams() {
    group(2, |me| {
        let side = Stream::on(me.rank);
        let x = Buffer::filled(1, 2000);
        let y = Buffer::filled(0, 2000);
        begin(&me.stream);
        me.sum(&x).unwrap();
        order(&me.stream, &side);
        copy(&side, &x, &y);
        order(&side, &me.stream);
        let graph = end(&me.stream).unwrap();
        me.stream.sync().unwrap();
        assert_eq!(x.read()[0], 1, "capturing ran the work");
        ok!(aclmdlRIExecuteAsync(graph, me.stream.0));
        me.sum(&x).unwrap();
        ok!(aclmdlRIExecuteAsync(graph, me.stream.0));
        ok!(aclmdlRIDestroy(graph));
        me.stream.sync().unwrap();
        assert_eq!(y.read(), [8; 2000]);
    });
}

#[test]
fn what_is_illegal_in_a_capture_is_refused() {
    let stream = Stream::on(0);
    let side = Stream::on(0);
    let x = Buffer::filled(0, 1);
    let outside = event();
    ok!(aclrtRecordEvent(outside, side.0));
    let illegal: [(&dyn Fn() -> Outcome, i32); 6] = [
        (
            &|| c!(aclrtDestroyStream(stream.0)),
            ACL_ERROR_RT_STREAM_CAPTURED,
        ),
        (
            &|| {
                c!(aclrtMemcpyAsync(
                    x.at,
                    4,
                    [0].as_ptr().cast(),
                    4,
                    aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE,
                    stream.0
                ))
            },
            ACL_ERROR_RT_PARAM_INVALID,
        ),
        (&|| stream.sync(), ACL_ERROR_RT_STREAM_CAPTURED),
        (
            &|| c!(aclrtStreamQuery(stream.0, &mut aclrtStreamStatus(0))),
            ACL_ERROR_RT_STREAM_CAPTURED,
        ),
        (
            &|| c!(aclrtStreamWaitEvent(stream.0, outside)),
            ACL_ERROR_RT_CAPTURE_DEPENDENCY,
        ),
        (
            &|| c!(aclrtMemset(x.at, 4, 0, 4)),
            ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
        ),
    ];
    begin(&stream);
    for (call, code) in illegal {
        fails(call(), code, &["captur"]);
    }
    end(&stream).unwrap();
    begin(&stream);
    order(&stream, &side);
    fill(&side, &x, 1);
    fails(
        end(&stream),
        ACL_ERROR_RT_STREAM_UNJOINED,
        &["does not wait for"],
    );
    fails(end(&stream), ACL_ERROR_RT_STREAM_NOT_CAPTURED, &[]);
    assert_eq!((side.sync(), x.read()), (Ok(()), vec![0]));
}

#[test]
fn an_event_between_two_captures_invalidates_both() {
    let first = Stream::on(0);
    let second = Stream::on(0);
    let event = event();
    [&first, &second].into_iter().for_each(begin);
    ok!(aclrtRecordEvent(event, first.0));
    fails(
        c!(aclrtSynchronizeEvent(event)),
        ACL_ERROR_RT_EVENT_CAPTURED,
        &[],
    );
    fails(
        c!(aclrtStreamWaitEvent(second.0, event)),
        107_032,
        &["another capture"],
    );
    for stream in [first, second] {
        fails(
            end(&stream),
            ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED,
            &["another capture"],
        );
    }
    ok!(aclrtSynchronizeEvent(event));
}

#[test]
fn replaying_on_freed_memory_fails() {
    let stream = Stream::on(0);
    let x = Buffer::filled(0, 1);
    begin(&stream);
    fill(&stream, &x, 1);
    let graph = end(&stream).unwrap();
    drop(x);
    ok!(aclmdlRIExecuteAsync(graph, stream.0));
    fails(stream.sync(), ACL_ERROR_RT_DEVICE_MEM_ERROR, &["freed"]);
}
