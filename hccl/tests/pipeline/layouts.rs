//! Small cases, worked by hand, with the buffers after each turn.

use hccl::{
    DataType,
    ReduceOp::{Max, Sum},
    Result, SharedBuffer, Splits, Stream, bf16,
    pipeline::{Handle, Pipeline, Tiles},
};
use test_support::assert_invalid;

use crate::fixture::{GAP as X, gaps, ranks, shared};

fn after_each_turn<K>(
    pipeline: &Pipeline,
    stream: &Stream,
    task: &Handle<K>,
    recv: &SharedBuffer<i32>,
) -> Result<Vec<Vec<i32>>> {
    let turn = |_| {
        pipeline.commit(stream, task)?;
        pipeline.wait(stream, task)?;
        stream.download(recv)
    };
    (0..task.turns()).map(turn).collect()
}

const COUNTING: [[i32; 4]; 2] = [[1, 2, 3, 4], [5, 6, 7, 8]];
const SCALED: [[i32; 4]; 2] = [[1, 2, 3, 4], [10, 20, 30, 40]];

#[test]
fn all_gather_with_a_stride_leaves_a_gap() {
    let seen = ranks(2, |comm, s| {
        let send = shared(s, &COUNTING[comm.rank()])?;
        let recv = gaps(s, 9)?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(2).with_repeat(2);
        let task = pipeline.all_gather(&send, &recv, tiles.with_stride(5))?;
        after_each_turn(&pipeline, s, &task, &recv)
    });
    for turns in seen {
        assert_eq!(turns[0], [1, 2, X, X, X, 5, 6, X, X]);
        assert_eq!(turns[1], [1, 2, 3, 4, X, 5, 6, 7, 8]);
    }
}

/// A kernel would end with `1 2 3 4 7 8`, having lost `5 6`.
#[test]
fn all_gather_with_stride_0_is_refused_unless_it_has_one_turn() {
    let seen = ranks(2, |comm, s| {
        let send = shared(s, &COUNTING[comm.rank()])?;
        let recv = gaps(s, 6)?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(2).with_stride(0);
        let twice = pipeline.all_gather(&send, &recv, tiles.with_repeat(2));
        assert_invalid(twice, "use a stride of at least 4");
        let task = pipeline.all_gather(&send, &recv, tiles)?;
        after_each_turn(&pipeline, s, &task, &recv)
    });
    assert_eq!(seen, [[[1, 2, 5, 6, X, X]]; 2]);
}

#[test]
fn reduce_scatter() {
    let seen = ranks(2, |comm, s| {
        let send = shared(s, &SCALED[comm.rank()])?;
        let recv = gaps(s, 2)?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(1).with_repeat(2);
        let task = pipeline.reduce_scatter(&send, &recv, tiles.with_stride(2), Sum)?;
        after_each_turn(&pipeline, s, &task, &recv)
    });
    assert_eq!(seen, [[[11, X], [11, 22]], [[33, X], [33, 44]]]);
}

#[test]
fn all_to_all() {
    let seen = ranks(2, |comm, s| {
        let send = shared(s, &COUNTING[comm.rank()])?;
        let recv = gaps(s, 4)?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(1).with_repeat(2);
        let task = pipeline.all_to_all(&send, &recv, tiles.with_stride(2))?;
        after_each_turn(&pipeline, s, &task, &recv)
    });
    assert_eq!(seen[0], [[1, X, 5, X], [1, 2, 5, 6]]);
    assert_eq!(seen[1], [[3, X, 7, X], [3, 4, 7, 8]]);
}

#[test]
fn all_reduce_in_place() {
    let seen = ranks(2, |comm, s| {
        let buffer = shared(s, &SCALED[comm.rank()])?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(2).with_repeat(2);
        let task = pipeline.all_reduce_in_place(&buffer, tiles, Sum)?;
        after_each_turn(&pipeline, s, &task, &buffer)
    });
    assert_eq!(seen[0], [[11, 22, 3, 4], [11, 22, 33, 44]]);
    assert_eq!(seen[1], [[11, 22, 30, 40], [11, 22, 33, 44]]);
}

#[test]
fn all_to_all_v_moves_each_part_on_by_its_own_length() {
    let seen = ranks(2, |comm, s| {
        let (to, from) = match comm.rank() {
            0 => ([0..0, 0..2], [0..0, 1..2]),
            _ => ([0..1, 2..3], [0..2, 4..5]),
        };
        let to = Splits::from_ranges(to)?;
        let from = Splits::from_ranges(from)?;
        let send = shared(s, &COUNTING[comm.rank()])?;
        let recv = gaps(s, 6)?;
        let pipeline = Pipeline::new(comm)?;
        let task = pipeline.all_to_all_v(&send, &to, &recv, &from, 2)?;
        after_each_turn(&pipeline, s, &task, &recv)
    });
    assert_eq!(seen[0], [[X, 5, X, X, X, X], [X, 5, 6, X, X, X]]);
    assert_eq!(seen[1], [[1, 2, X, X, 7, X], [1, 2, 3, 4, 7, 8]]);
}

#[test]
fn a_shorter_last_tile_is_a_second_task_with_the_same_stride() {
    let seen = ranks(2, |comm, s| {
        let send = shared(s, &[1, 2, 3, 4, 5].map(|x| x + 10 * comm.rank() as i32))?;
        let recv = gaps(s, 10)?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = |count| Tiles::new(count).with_stride(5);
        let body = pipeline.all_gather(&send, &recv, tiles(2).with_repeat(2))?;
        let tail = pipeline.all_gather(&send.share(4..)?, &recv.share(4..)?, tiles(1))?;
        pipeline.commit_all(s, &body)?;
        pipeline.commit_all(s, &tail)?;
        pipeline.finalize()?;
        s.download(&recv)
    });
    assert_eq!(seen, [[1, 2, 3, 4, 5, 11, 12, 13, 14, 15]; 2]);
}

#[test]
fn the_own_block_can_be_left_alone() {
    let seen = ranks(2, |comm, s| {
        let send = shared(s, &COUNTING[comm.rank()])?;
        let gathered = gaps(s, 4)?;
        let swapped = gaps(s, 4)?;
        let pipeline = Pipeline::builder().with_own_block(false).build(comm)?;
        pipeline.commit(s, &pipeline.all_gather(&send, &gathered, Tiles::new(2))?)?;
        pipeline.commit(s, &pipeline.all_to_all(&send, &swapped, Tiles::new(2))?)?;
        pipeline.finalize()?;
        Ok([s.download(&gathered)?, s.download(&swapped)?])
    });
    assert_eq!(seen[0], [[X, X, 5, 6], [X, X, 5, 6]]);
    assert_eq!(seen[1], [[1, 2, X, X], [3, 4, X, X]]);
}

#[test]
fn the_type_can_be_chosen_at_run_time() {
    let seen = ranks(2, |comm, s| {
        let data = [[1.5, -2.0], [0.5, 4.0]][comm.rank()].map(bf16::from_f32);
        let send = shared(s, &data)?.into_dyn();
        let recv = s.zeros_dyn(DataType::Bf16, 2)?.into_shared();
        let pipeline = Pipeline::new(comm)?;
        let task = pipeline.all_reduce(&send, &recv, Tiles::new(1).with_repeat(2), Max)?;
        pipeline.commit_all(s, &task)?;
        pipeline.wait_all(s, &task)?;
        assert_eq!(task.output(1)?.data_type(), DataType::Bf16);
        s.download(&recv.into_typed::<bf16>()?)
    });
    assert_eq!(seen, [[1.5, 4.0].map(bf16::from_f32); 2]);
}
