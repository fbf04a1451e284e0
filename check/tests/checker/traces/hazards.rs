//! Faults within one rank.

use hccl_check::FindingKind::{EarlyCopy, EarlyFree, MemoryConflict, UnwrittenRead};
use serde_json::json;

use super::{Script, X, Y};

#[test]
fn a_race_in_a_loop_is_one_finding_that_names_calls_streams_and_bytes() {
    let mut script = Script::new(1);
    for _ in 0..50 {
        script.add(
            0,
            "work",
            json!({"stream": 1, "call": "fill", "writes": [[X, 32]]}),
        );
        script.add(
            0,
            "work",
            json!({"stream": 2, "call": "sum", "detail": "8 fp32", "reads": [[X + 16, 32]]}),
        );
    }
    let report = script.check();
    assert_eq!(report.findings.len(), 1, "{report}");
    assert_eq!(
        report.findings[0].to_string(),
        "memory-conflict: fill writes bytes 16..32 of the 64-byte device buffer 0x1000 of rank 0, \
         sum reads them, and nothing orders the two; record an event on one stream and wait for it \
         on the other (98 more calls like it)\n    \
         rank 0 stream 1 #0 (line 6): fill\n    rank 0 stream 2 #0 (line 7): sum(8 fp32)"
    );
}

#[test]
fn the_host_waits_before_it_copies_or_frees() {
    let mut script = Script::new(1);
    script.work(0, 1, "writes", Y);
    let download = |it: &mut Script| _ = it.add(0, "copy", json!({"reads": [[Y, 8]]}));
    let free = |it: &mut Script| _ = it.add(0, "free", json!({"address": Y}));
    assert_eq!(script.then(download), [EarlyCopy]);
    assert_eq!(script.then(free), [EarlyFree]);
    script.sync(0, 2);
    assert_eq!(script.then(free), [EarlyFree]);
    script.add(0, "record", json!({"stream": 1, "event": 5}));
    for (kind, wait) in [
        ("sync", json!({"stream": 1})),
        ("sync", json!({"event": 5})),
        ("sync", json!({})),
        ("end_stream", json!({"stream": 1})),
    ] {
        let mut script = script.clone();
        script.add(0, kind, wait);
        download(&mut script);
        assert_eq!(script.then(free), []);
    }
}

#[test]
fn a_wait_covers_only_what_was_queued_when_it_began() {
    let mut script = Script::new(1);
    let since = script.time + 1;
    script.add(
        0,
        "work",
        json!({"thread": 2, "stream": 1, "writes": [[X, 8]]}),
    );
    script.add(0, "sync", json!({"stream": 1, "since": since}));
    assert_eq!(
        script.then(|it| _ = it.work(0, 2, "reads", X)),
        [MemoryConflict]
    );
}

#[test]
fn only_the_bytes_never_written_are_reported() {
    let mut script = Script::new(1);
    script.add(
        0,
        "work",
        json!({"stream": 1, "writes": [[Y, 24], [Y + 40, 24]]}),
    );
    script.work(0, 1, "reads", Y);
    let report = script.check();
    assert_eq!(crate::kinds(&report), [UnwrittenRead]);
    assert_eq!(report.findings[0].bytes.as_ref().unwrap().range, 24..40);
}

#[test]
fn a_kernel_may_be_given_a_partly_filled_cache_but_not_an_empty_one() {
    let attend = |it: &mut Script| {
        let call = json!({"call": "hcclMockLaunchKernel", "stream": 1, "reads": [[Y, 64]]});
        it.add(0, "work", call);
    };
    let mut script = Script::new(1);
    assert_eq!(script.then(attend), [UnwrittenRead]);
    script.add(0, "work", json!({"stream": 1, "writes": [[Y + 8, 8]]}));
    assert_eq!(script.then(attend), []);
}

#[test]
fn an_unwritten_tensor_of_pytorch_s_is_reported_where_it_is_used() {
    const TENSOR: u64 = 0x10000;
    const COPY: u64 = TENSOR + 64;
    let mut script = Script::new(1);
    let block = json!({"span": [TENSOR, 128], "memory": "device", "torch": true});
    script.add(0, "alloc", block);
    let work = |call: &'static str, from: u64, to: &[u64]| {
        let writes: Vec<_> = to.iter().map(|to| json!([to, 64])).collect();
        let fields = json!({"call": call, "stream": 1, "reads": [[from, 64]], "writes": writes});
        move |it: &mut Script| _ = it.add(0, "work", fields)
    };
    for copy in ["aclnnConstantPadNd", "aclnnCat", "aclrtMemcpyAsync"] {
        assert_eq!(script.then(work(copy, Y, &[COPY])), [UnwrittenRead]);
        let mut copied = script.clone();
        work(copy, TENSOR, &[COPY])(&mut copied);
        assert_eq!(copied.then(|_| ()), []);
        assert_eq!(copied.then(work("aclnnAdd", COPY, &[])), [UnwrittenRead]);
        work(copy, X, &[COPY])(&mut copied);
        assert_eq!(copied.then(work("aclnnAdd", COPY, &[])), []);
    }
    // A copy to pageable memory names no output.
    for call in ["aclnnAdd", "HcclAllGather", "aclrtMemcpyAsync"] {
        assert_eq!(script.then(work(call, TENSOR, &[])), [UnwrittenRead]);
    }
    script.add(0, "copy", json!({"writes": [[TENSOR, 8], [Y, 8]]}));
    assert_eq!(script.then(work("HcclAllGather", TENSOR, &[])), []);
    assert_eq!(script.then(work("HcclAllGather", Y, &[])), [UnwrittenRead]);
}

#[test]
fn a_long_history_still_knows_which_entries_an_event_covers() {
    const CACHE: u64 = 0x10000;
    let mut script = Script::new(1);
    script.add(
        0,
        "alloc",
        json!({"span": [CACHE, 3000], "memory": "device"}),
    );
    for entry in 0..3000 {
        script.add(
            0,
            "work",
            json!({"stream": 1, "writes": [[CACHE + entry, 1]]}),
        );
        if entry == 99 {
            script.add(0, "record", json!({"stream": 1, "event": 5}));
        }
    }
    script.add(0, "wait", json!({"stream": 2, "event": 5}));
    let read = |len: u64| {
        move |it: &mut Script| _ = it.add(0, "work", json!({"stream": 2, "reads": [[CACHE, len]]}))
    };
    assert_eq!(script.then(read(100)), []);
    assert_eq!(script.then(read(101)), [MemoryConflict]);
}

#[test]
fn a_wait_of_a_library_orders_only_frees_and_its_own_signals() {
    let mut script = Script::new(1);
    script.work(0, 1, "writes", Y);
    script.add(0, "sync", json!({"stream": 1, "internal": true}));
    script.add(0, "signal", json!({"token": "over", "internal": true}));
    script.add(0, "await", json!({"token": "over", "internal": true}));
    let read = |it: &mut Script| _ = it.work(0, 2, "reads", Y);
    assert_eq!(script.then(read), [MemoryConflict]);
    assert_eq!(
        script.then(|it| _ = it.add(0, "free", json!({"address": Y}))),
        []
    );
    script.add(0, "await", json!({"token": "over"}));
    assert_eq!(script.then(read), []);
}

#[test]
fn order_that_rests_only_on_another_threads_query_gets_a_note() {
    let notes = |call: &str, thread: u32, declares: bool| {
        let mut script = Script::new(1);
        script.work(0, 1, "writes", X);
        for _ in 0..2 {
            script.add(
                0,
                "sync",
                json!({"thread": thread, "call": call, "stream": 1}),
            );
        }
        if declares {
            script.add(0, "signal", json!({"thread": thread, "token": "over"}));
            script.add(0, "await", json!({"token": "over"}));
        }
        script.work(0, 2, "reads", X);
        let report = script.check();
        assert!(report.is_sound(), "{report}");
        report.notes
    };
    assert!(notes("aclrtStreamQuery", 2, false)[0].starts_with("only another thread's query"));
    assert!(notes("aclrtStreamQuery", 2, true).is_empty());
    assert!(notes("aclrtStreamQuery", 1, false).is_empty());
    assert!(notes("aclrtSynchronizeStream", 2, false).is_empty());
}

#[test]
fn a_read_racing_with_its_write_is_not_also_an_unwritten_read() {
    let mut script = Script::new(1);
    script.work(0, 1, "reads", Y);
    assert_eq!(
        script.then(|it| _ = it.work(0, 2, "writes", Y)),
        [MemoryConflict]
    );
}

#[test]
fn an_address_that_is_used_again_is_a_new_buffer() {
    let mut script = Script::new(1);
    script.add(0, "free", json!({"address": X}));
    script.add(0, "alloc", json!({"span": [X, 64], "memory": "device"}));
    assert_eq!(
        script.then(|it| _ = it.work(0, 1, "reads", X)),
        [UnwrittenRead]
    );
}

#[test]
fn a_stream_made_after_another_was_destroyed_still_races_with_a_third() {
    let mut script = Script::new(1);
    script.work(0, 1, "writes", X);
    script.add(0, "end_stream", json!({"stream": 1}));
    assert_eq!(script.then(|it| _ = it.work(0, 2, "reads", X)), []);
    script.work(0, 4, "writes", X);
    assert_eq!(
        script.then(|it| _ = it.work(0, 2, "reads", X)),
        [MemoryConflict]
    );
}

#[test]
fn threads_are_ordered_on_one_device_and_through_pinned_memory() {
    let mut script = Script::new(1);
    script.add(0, "alloc", json!({"span": [0x9000, 64], "memory": "host"}));
    script.add(0, "sync", json!({"thread": 3, "device": 1, "stream": 8}));
    script.work(0, 1, "writes", Y);
    script.work(0, 1, "writes", 0x9000);
    let read = |thread: u32, stream: u32, address: u64| {
        move |it: &mut Script| {
            _ = it.add(
                0,
                "work",
                json!({"thread": thread, "stream": stream, "reads": [[address, 8]]}),
            )
        }
    };
    assert_eq!(script.then(read(3, 8, 0x9000)), [MemoryConflict]);
    script.sync(0, 1);
    assert_eq!(script.then(read(2, 2, Y)), []);
    assert_eq!(script.then(read(3, 8, 0x9000)), []);
    assert_eq!(script.then(read(3, 8, Y)), [MemoryConflict]);
}

#[test]
fn a_graph_is_checked_at_each_replay_with_its_branches() {
    let captured = |early_read: bool| {
        let mut script = Script::new(1);
        script.add(0, "capture", json!({"stream": 1}));
        script.order(0, 1, 2);
        script.work(0, 2, "writes", Y);
        if early_read {
            script.work(0, 1, "reads", Y);
        }
        script.order(0, 2, 1);
        script.work(0, 1, "reads", Y);
        script.add(0, "graph", json!({"stream": 1, "graph": 6}));
        script
    };
    let replay = |it: &mut Script, stream: u32| {
        _ = it.add(0, "replay", json!({"stream": stream, "graph": 6}))
    };
    assert_eq!(captured(true).then(|_| {}), []);
    assert_eq!(captured(true).then(|it| replay(it, 3)), [MemoryConflict]);
    let mut script = captured(false);
    assert_eq!(
        script.then(|it| _ = it.work(0, 2, "reads", Y)),
        [UnwrittenRead]
    );
    replay(&mut script, 3);
    assert_eq!(script.then(|it| replay(it, 3)), []);
    assert!(script.then(|it| replay(it, 1)).contains(&MemoryConflict));
    script.sync(0, 3);
    script.add(0, "free", json!({"address": Y}));
    assert_eq!(script.then(|_| {}), []);
    assert_eq!(script.then(|it| replay(it, 3)), [EarlyFree, EarlyFree]);
}

#[test]
fn a_signal_from_a_host_function_follows_its_stream() {
    let mut script = Script::new(1);
    script.work(0, 1, "writes", Y);
    script.add(0, "work", json!({"stream": 1, "task": 2}));
    script.work(0, 1, "writes", X);
    script.add(
        0,
        "signal",
        json!({"thread": 5, "token": "y", "stream": 1, "task": 2}),
    );
    script.add(0, "await", json!({"token": "y"}));
    let download = |address: u64| {
        move |it: &mut Script| _ = it.add(0, "copy", json!({"reads": [[address, 8]]}))
    };
    assert_eq!(script.then(download(Y)), []);
    assert_eq!(script.then(download(X)), [EarlyCopy]);
}
