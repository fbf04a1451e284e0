//! A link's counters and records, and what its timeouts say.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use hccl::{ErrorKind::Timeout, Result, Runtime, link::Extent};
use serde_json::{Value, json};
use test_support::{assert_fails, assert_mentions, process::alone};

use crate::{fixture::*, relay::Relay};

/// The files that this process writes when it is asked to.
fn records() -> Result<Vec<Value>> {
    let folder = tempfile::tempdir().unwrap();
    Runtime::get()?.dump_records_to(&folder)?;
    let files = fs::read_dir(&folder).unwrap();
    let files = files.map(|it| fs::read(it.unwrap().path()).unwrap());
    Ok(files
        .map(|it| serde_json::from_slice(&it).unwrap())
        .collect())
}

#[test]
fn a_transfer_counts_once_however_many_batches_it_takes() -> Result<()> {
    let ([a, _b], near, far) = pair(1024)?;
    let remote = near.remote_region("kv")?;
    let gate = gate(&near)?;
    let reversed = (0..1024).map(|byte| Extent::new(byte, 1023 - byte, 1));
    drop(near.put(&a.memory, &remote, reversed)?);
    let last = near.get(&mut a.memory.view_mut(), &remote, whole(6))?;
    assert!(near.put(&a.memory, &remote, whole(1025)).is_err());
    assert_eq!(near.counters().queue_depth, 2);
    drop(gate);
    last.wait()?;
    near.notify(b"done")?;
    far.notification(TIMEOUT)?;
    let counters = near.counters();
    assert_eq!((counters.operations, counters.bytes), (2, 1030));
    assert_eq!((counters.failures, counters.queue_depth), (1, 0));
    near.close()?;
    assert_eq!(far.counters(), Default::default());
    Ok(())
}

#[test]
fn each_end_of_each_link_has_a_file_of_its_own() {
    alone(&[], || {
        let ([a, b], near, _far) = pair(8)?;
        let _second = link(&a.builder(), &b.builder())?;
        near.put(&a.memory, &near.remote_region("kv")?, whole(8))?
            .wait()?;
        let records = records()?;
        assert_eq!(records.len(), 4);
        let entries = records
            .iter()
            .flat_map(|it| it["entries"].as_array().unwrap());
        let calls = entries.map(|it| json!([it["operation"], it["count"], it["peer"]]));
        assert_eq!(Vec::from_iter(calls), [json!(["put", 8, 1])]);
        Ok(())
    });
}

#[test]
fn an_idle_link_that_loses_its_peer_has_the_failure_on_record() {
    alone(&[], || {
        let a = End::new(0, 8)?;
        let b = End::new(1, 8)?;
        let listener = listen(&b.builder().with_peer_timeout(Duration::ZERO));
        let relay = Relay::new(listener.local_addr(), usize::MAX);
        let (_near, far) = connect_to(&listener, || a.builder().connect(relay.address, &secret()))?;
        relay.silence();
        let start = Instant::now();
        while far.check().is_ok() {
            assert!(start.elapsed() < TIMEOUT);
            thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(far.counters().failures, 1);
        let record = records()?.into_iter().find(|it| it["device"] == 1).unwrap();
        assert_mentions(&record["failure"], "silent");
        Ok(())
    });
}

#[test]
fn a_timeout_names_the_transfer_and_says_whether_the_peer_answers() -> Result<()> {
    for (is_silent, words) in [(false, "still answers"), (true, "has not answered for")] {
        let a = End::new(0, 64)?;
        let b = End::new(1, 64)?;
        let listener = listen(&b.builder());
        let relay = Relay::new(listener.local_addr(), usize::MAX);
        let (near, far) = connect_to(&listener, || a.builder().connect(relay.address, &secret()))?;
        assert_works(&far, &b, &a);
        let gate = gate(&far)?;
        let transfer = far.put(&b.memory, &far.remote_region("kv")?, whole(48))?;
        if is_silent {
            relay.silence();
            thread::sleep(Duration::from_secs(1));
        } else {
            near.notify(b"here")?;
            far.notification(TIMEOUT)?;
        }
        let outcome = transfer.with_timeout(Duration::ZERO).wait();
        assert_fails(outcome, Timeout, &["transfer #2, a put of 48 bytes", words]);
        assert_eq!(far.counters().failures, 2);
        drop((gate, far, near));
    }
    Ok(())
}
