//! Prepare, commit and wait.

use hccl::{
    ReduceOp::Sum,
    Result, Splits,
    pipeline::{Pipeline, Tiles, Windows, Write},
};

use super::{
    Case,
    case::{PART, data, input_at, total},
    expect,
};

/// A pipeline takes a communicator for itself, so each case forms its own.
pub const CASES: &[Case] = &[
    Case::once("pipelines/tiles", tiles),
    Case::once("pipelines/steps", steps),
    Case::once("pipelines/windows", windows),
];

const TURNS: usize = 3;
const BLOCK: usize = TURNS * PART;

/// A sum, and then an all-gather of it, committed in the other order. Each round has new input.
fn tiles(ranks: usize) -> Result<()> {
    hccl::spawn(ranks, |comm| {
        let stream = comm.device().new_stream()?;
        let zeros = |len| stream.zeros::<f32>(len).map(|buffer| buffer.into_shared());
        let x = zeros(BLOCK)?;
        let y = zeros(BLOCK)?;
        let z = zeros(ranks * BLOCK)?;
        let input = stream.upload(&data(comm.rank(), BLOCK + 2))?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(PART).with_repeat(TURNS);
        let sum = pipeline.all_reduce(&x, &y, tiles, Sum)?;
        let gather = pipeline.all_gather(&y, &z, tiles)?;
        for shift in 0..3 {
            if shift > 0 {
                pipeline.restart(&sum)?;
                pipeline.restart(&gather)?;
            }
            pipeline.commit_all(&stream, &gather)?;
            for turn in 0..TURNS {
                let start = shift + turn * PART;
                stream.copy(&input.slice(start..start + PART)?, &mut sum.input(turn)?)?;
                pipeline.commit(&stream, &sum)?;
            }
            pipeline.wait_blocking(&sum)?;
            pipeline.wait_all(&stream, &sum)?;
            pipeline.wait_all(&stream, &gather)?;
            let sums = (0..ranks * BLOCK).map(|index| total(ranks, shift + index % BLOCK));
            expect("the gathered sums", &stream.download(&z)?, sums)?;
            expect("the finished turns", &[pipeline.query(&gather)?], [TURNS])?;
        }
        pipeline.finalize().map(drop)
    })
    .map(drop)
}

fn steps(ranks: usize) -> Result<()> {
    hccl::spawn(ranks, |comm| {
        let rank = comm.rank();
        let stream = comm.device().new_stream()?;
        let send = stream.upload(&data(rank, ranks * PART))?.into_shared();
        let recv = stream.zeros::<f32>(ranks * PART)?.into_shared();
        let splits = Splits::new(vec![PART; ranks])?;
        let pipeline = Pipeline::builder().with_step_size(1).build(comm)?;
        let task = pipeline.all_to_all_v(&send, &splits, &recv, &splits, 1)?;
        pipeline.commit_all(&stream, &task)?;
        for step in pipeline.sources(&stream, &task)? {
            for source in step?.ranks() {
                let block = stream.download(&task.output_from(0, source)?)?;
                let sent = (0..PART).map(|index| input_at(source, rank * PART + index));
                expect("a source's block", &block, sent)?;
            }
        }
        pipeline.finalize().map(drop)
    })
    .map(drop)
}

/// Each rank writes two runs to the next, which swaps its window's halves.
fn windows(ranks: usize) -> Result<()> {
    hccl::spawn(ranks, |comm| {
        let rank = comm.rank();
        let stream = comm.device().new_stream()?;
        let next = (rank + 1) % ranks;
        let half = PART * size_of::<f32>();
        let windows = Windows::new(&stream, 2 * half)?;
        let mut outbound = windows.outbound().view_mut().cast()?;
        stream.upload_into(&data(rank, 2 * PART), &mut outbound)?;
        let builder = Pipeline::builder().with_windows(windows.clone());
        let pipeline = builder.build(comm)?;
        let writes = [
            Write::new(0..half, next, half),
            Write::new(half..2 * half, next, 0),
        ];
        pipeline.wait(&stream, &pipeline.batch_write(&stream, 0, &writes)?)?;
        let got = stream.download(&windows.inbound().view().cast()?)?;
        let sent = (PART..2 * PART).chain(0..PART);
        let previous = (rank + ranks - 1) % ranks;
        expect(
            "the window",
            &got,
            sent.map(|index| input_at(previous, index)),
        )?;
        pipeline.finalize().map(drop)
    })
    .map(drop)
}
