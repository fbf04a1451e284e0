//! Programs whose verdict is known, written out as records.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::{FindingKind::*, Operation::*, *};

const LIVE: Source = Source::Live { job: 0 };

/// Records of groups that all have the same ranks. Each rank has one stream.
struct Job {
    size: usize,
    records: Vec<Record>,
    order: u64,
}

impl Job {
    fn new(size: usize, groups: &[&str]) -> Self {
        let record = |index: usize| Record {
            group: (index / size) as u64,
            name: groups[index / size].into(),
            rank: index % size,
            size,
            process: (index % size) as u64,
            ..Record::default()
        };
        let records = Vec::from_iter((0..size * groups.len()).map(record));
        Self {
            size,
            records,
            order: 0,
        }
    }

    fn call(
        &mut self,
        group: usize,
        rank: usize,
        operation: Operation,
        count: u64,
        peer: Option<usize>,
    ) -> &mut Entry {
        let record = &mut self.records[group * self.size + rank];
        self.order += 1;
        let mut entry = Entry {
            sequence: 0,
            operation,
            count,
            data_type: Some("f32".into()),
            reduction: None,
            peer,
            batch: None,
            digest: 0,
            stream: 0,
            order: self.order,
            time_ms: self.order,
            is_replay: false,
            is_connecting: false,
            is_finished: false,
        };
        let channel = record.channel_of(&entry);
        let previous = record
            .entries
            .iter()
            .rfind(|it| record.channel_of(it) == channel);
        let name = (!entry.is_message()).then(|| operation.name());
        let hashed = (previous.map(|it| it.digest), name, count);
        entry.digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(hashed);
        entry.sequence = record.calls_on(channel) + 1;
        match peer {
            None => record.collectives += 1,
            Some(peer) => {
                let sent = record.calls_on(Channel::Messages {
                    from: rank,
                    to: peer,
                });
                let received = record.calls_on(Channel::Messages {
                    from: peer,
                    to: rank,
                });
                record.messages.retain(|messages| messages.peer != peer);
                record.messages.push(Messages {
                    peer,
                    sent: sent + u64::from(operation == Send),
                    received: received + u64::from(operation == Recv),
                });
            }
        }
        record.entries.push(entry);
        record.entries.last_mut().unwrap()
    }

    fn all_reduce(&mut self, group: usize, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            self.call(group, rank, AllReduce, 8, None);
        }
    }

    #[track_caller]
    fn assert_finds(&self, source: Source, kinds: &[FindingKind], phrases: &[&str]) {
        let findings = diagnose(&self.records, source);
        assert_eq!(
            Vec::from_iter(findings.iter().map(|it| it.kind)),
            kinds,
            "{findings:?}"
        );
        for phrase in phrases {
            assert!(
                findings[0].text.contains(phrase),
                "no {phrase:?} in {findings:?}"
            );
        }
        let certain = Vec::from_iter(findings.into_iter().filter(|it| it.kind.is_certain()));
        assert_eq!(find_certain(&self.records), certain);
    }
}

#[test]
fn calls_that_nobody_has_waited_for_are_no_finding() {
    let mut job = Job::new(3, &["tp", "pp"]);
    for step in 0..50 {
        job.all_reduce(step % 2, 0..3);
        job.call(1, 0, Send, 4, Some(2));
        job.call(1, 2, Recv, 4, Some(0));
    }
    job.assert_finds(LIVE, &[], &[]);
}

#[test]
fn the_first_differing_call_is_named_with_both_sides() {
    let mut job = Job::new(3, &["tp"]);
    job.all_reduce(0, 0..3);
    job.all_reduce(0, [0, 2]);
    (0..3).for_each(|rank| _ = job.call(0, rank, ReduceScatter, 8, None));
    let sides = "ranks 0, 2 called all_reduce(8 x f32), but rank 1 called reduce_scatter(8 x f32)";
    job.assert_finds(
        LIVE,
        &[Mismatch],
        &["\"tp\" differ at collective #2", sides],
    );

    job.records[1].is_incomplete = true;
    job.assert_finds(LIVE, &[Missing], &["raw handle"]);
}

#[test]
fn a_difference_that_has_left_the_records_is_still_found() {
    let mut job = Job::new(2, &["tp"]);
    job.call(0, 0, AllReduce, 1024, None);
    job.call(0, 1, AllReduce, 1000, None);
    job.all_reduce(0, 0..2);
    job.records[0].entries.remove(0);
    job.assert_finds(LIVE, &[Mismatch], &["#2", "an earlier call"]);
}

#[test]
fn a_message_of_another_length_affects_only_its_two_ranks() {
    let mut job = Job::new(3, &["pp"]);
    job.call(0, 0, Send, 4, Some(2));
    job.call(0, 2, Recv, 5, Some(0));
    let phrases = ["send(4 x f32, to rank 2)", "recv(5 x f32, from rank 0)"];
    job.assert_finds(LIVE, &[Mismatch], &phrases);
    assert_eq!(find_certain(&job.records)[0].affected, [(0, 0), (0, 2)]);
}

#[test]
fn the_missing_rank_is_named_at_the_call_that_it_missed() {
    let mut job = Job::new(3, &["tp"]);
    job.all_reduce(0, 0..3);
    job.all_reduce(0, [0, 2, 0, 2]);
    let phrases = [
        "collective #2",
        "waits for rank 1:",
        "last call was collective #1",
    ];
    job.assert_finds(
        LIVE,
        &[Missing],
        &[&phrases[..], &["still answers"]].concat(),
    );
    job.records[1].is_stale = true;
    job.assert_finds(
        LIVE,
        &[Missing],
        &[
            "rank 1",
            "does not answer",
            "the last call that it reported was collective #1",
        ],
    );
    job.records.remove(1);
    job.assert_finds(Source::Files, &[Missing], &["rank 1 left no record"]);
    job.assert_finds(Source::Live { job: 9 }, &[], &[]);
}

#[test]
fn a_dead_rank_is_not_said_to_have_stopped_at_its_last_report() {
    let mut job = Job::new(2, &["tp"]);
    job.records[0].dead = vec![1];
    job.assert_finds(LIVE, &[Died], &["rank 1", "had not yet reported a call"]);
    job.all_reduce(0, 0..2);
    job.assert_finds(
        LIVE,
        &[Died],
        &["last call that it reported was collective #1"],
    );
}

#[test]
fn a_rank_that_leaves_is_a_finding_only_if_it_is_needed() {
    let mut job = Job::new(2, &["tp"]);
    job.call(0, 0, AllReduce, 8, None);
    job.call(0, 1, AllReduce, 8, None).is_finished = true;
    job.records[1].is_closed = true;
    job.assert_finds(LIVE, &[], &[]);
    job.records[1].entries[0].is_finished = false;
    job.assert_finds(LIVE, &[Left], &["rank 1 has left", "#1"]);
    job.records[1].entries[0].is_finished = true;
    job.all_reduce(0, [0]);
    job.assert_finds(LIVE, &[Missing, Left], &["#2", "has left"]);
}

#[test]
fn ranks_that_all_send_first_form_a_cycle_and_a_batch_does_not() {
    for is_batch in [false, true] {
        let mut job = Job::new(3, &["pp"]);
        for rank in 0..3 {
            job.call(0, rank, Send, 1, Some((rank + 1) % 3)).batch =
                is_batch.then_some(Batch::First);
            job.call(0, rank, Recv, 1, Some((rank + 2) % 3)).batch =
                is_batch.then_some(Batch::Next);
        }
        if is_batch {
            job.assert_finds(LIVE, &[], &[]);
        } else {
            job.assert_finds(LIVE, &[Cycle], &["rank 0 in", "rank 1 in", "rank 2 in"]);
        }
    }
}

#[test]
fn two_groups_in_opposite_orders_form_a_cycle_unless_they_have_a_stream_each() {
    let mut job = Job::new(2, &["tp", "pp"]);
    job.all_reduce(0, [0]);
    job.all_reduce(1, [1]);
    let phrases = [
        "all_reduce(8 x f32), of \"tp\"",
        "all_reduce(8 x f32), of \"pp\"",
    ];
    job.assert_finds(LIVE, &[Cycle], &phrases);
    job.all_reduce(1, [0]);
    job.all_reduce(0, [1]);
    job.assert_finds(LIVE, &[Cycle], &phrases);
    job.records[2..]
        .iter_mut()
        .for_each(|record| record.entries[0].stream = 1);
    job.assert_finds(LIVE, &[], &[]);
}

#[test]
fn a_chain_of_waits_puts_its_end_first() {
    let mut job = Job::new(3, &["pp"]);
    job.call(0, 0, Recv, 1, Some(1));
    job.call(0, 1, Recv, 1, Some(2));
    job.assert_finds(LIVE, &[Missing, Behind], &["waits for rank 2"]);
}

#[test]
fn a_dead_rank_explains_its_groups_waits() {
    let mut job = Job::new(3, &["tp"]);
    job.all_reduce(0, [1, 2]);
    job.records.remove(0);
    job.records[1].dead = vec![0];
    job.assert_finds(Source::Files, &[Died], &["rank 0 of \"tp\" died"]);
}
