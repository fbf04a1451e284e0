//! Iterating over an all-to-all's sources and destinations.

use hccl::{
    Comm, Result, Splits, Stream,
    pipeline::{Handle, Pipeline, Step, kind::AllToAllV},
    testing,
};
use test_support::assert_invalid;

use crate::fixture::{consume, gaps, produce, ranks};

/// One element for each pair of ranks and each turn.
fn exchange(
    comm: Comm,
    s: &Stream,
    step_size: usize,
    repeat: usize,
) -> Result<(Pipeline, Handle<AllToAllV<i32>>)> {
    let len = comm.size() * repeat;
    let splits = Splits::from_ranges((0..len).step_by(repeat).map(|start| start..start + 1))?;
    let pipeline = Pipeline::builder().with_step_size(step_size).build(comm)?;
    let task = pipeline.all_to_all_v(&gaps(s, len)?, &splits, &gaps(s, len)?, &splits, repeat)?;
    Ok((pipeline, task))
}

fn peers(step: Step) -> Vec<usize> {
    step.ranks().collect()
}

#[test]
fn rank_1_of_4_meets_its_peers_in_the_kernels_order() {
    let orders = |step_size| {
        let mut orders = ranks(4, |comm, s| {
            let (pipeline, task) = exchange(comm, s, step_size, 1)?;
            let to = Vec::from_iter(pipeline.destinations(&task)?.map(peers));
            pipeline.commit_all(s, &task)?;
            let from = pipeline
                .sources_blocking(&task)?
                .map(|step| step.map(peers));
            let from = from.collect::<Result<Vec<_>>>()?;
            assert_eq!(pipeline.query(&task)?, 4 / step_size);
            assert_eq!(pipeline.destinations(&task)?.len(), 0);
            Ok((from, to))
        });
        orders.swap_remove(1)
    };
    let (from, to) = orders(1);
    assert_eq!(from, [[1], [0], [3], [2]]);
    assert_eq!(to, [[1], [2], [3], [0]]);
    let (from, to) = orders(2);
    assert_eq!(from, [[1, 0], [3, 2]]);
    assert_eq!(to, [[1, 2], [3, 0]]);
}

#[test]
fn each_block_is_made_just_before_its_step_and_read_just_after() {
    let _jitter = testing::inject_faults("jitter seed=5").unwrap();
    let label = |turn: usize, from: usize, to: usize| vec![(100 * turn + 10 * from + to) as i32];
    for (size, step_size) in [(1, 1), (3, 1), (6, 2), (6, 3), (4, 4)] {
        ranks(size, |comm, s| {
            let (pipeline, task) = exchange(comm, s, step_size, 2)?;
            let rank = pipeline.rank();
            for step in pipeline.destinations(&task)? {
                for to in step.ranks() {
                    let turn = step.turn();
                    produce(s, task.input_for(turn, to)?, label(turn, rank, to))?;
                }
                pipeline.commit(s, &task)?;
            }
            let mut seen = Vec::new();
            for step in pipeline.sources(s, &task)? {
                let step = step?;
                for from in step.ranks() {
                    let block = consume(s, task.output_from(step.turn(), from)?)?;
                    seen.push((block, label(step.turn(), from, rank)));
                }
            }
            s.synchronize()?;
            assert_eq!(seen.len(), 2 * size);
            seen.into_iter()
                .for_each(|(got, sent)| assert_eq!(got(), sent));
            Ok(())
        });
    }
}

/// A kernel's iterator ignores the failed wait, and reports a block that has not arrived.
#[test]
fn a_source_whose_step_is_uncommitted_is_an_error() {
    ranks(3, |comm, s| {
        let (pipeline, task) = exchange(comm, s, 1, 1)?;
        let [own, next, previous] = [0, 1, 2].map(|k| (pipeline.rank() + k) % 3);
        pipeline.commit(s, &task)?;
        pipeline.commit(s, &task)?;
        assert_invalid(task.input_for(0, next), "is committed");
        assert_eq!(task.input_for(0, previous)?.len(), 1);

        let mut sources = pipeline.sources(s, &task)?;
        assert_eq!(peers(sources.next().unwrap()?), [own]);
        assert_invalid(task.output_from(0, previous), "wait for it first");
        assert_eq!(peers(sources.next().unwrap()?), [previous]);
        assert_invalid(sources.next().unwrap(), "turn 2 of task 0");
        assert!(sources.next().is_none());

        pipeline.commit(s, &task)?;
        let rest = pipeline.sources(s, &task)?.map(|step| step.map(peers));
        assert_eq!(rest.collect::<Result<Vec<_>>>()?, [[next]]);
        Ok(())
    });
}
