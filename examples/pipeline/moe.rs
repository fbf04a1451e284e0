//! A mixture of experts, with one expert on each rank. A peer's tokens are sent as soon as they are
//! ready, and used as soon as they have come.

use hccl::{
    Comm, DeviceBuffer, Operand, Result, Splits, Stream, View, ViewMut, pipeline::Pipeline, testing,
};

use crate::{multiply, numbers, verify};

const RANKS: usize = 4;
const TOKENS: usize = 10;
const HIDDEN: usize = 8;

pub fn run() -> Result<()> {
    let served = hccl::spawn(RANKS, rank)?;
    println!("MoE dispatch and combine on {RANKS} ranks: the experts served {served:?} tokens");
    Ok(())
}

/// The router's choice. It is uneven, and some ranks have nothing for some experts.
fn expert_of(rank: usize, token: usize) -> usize {
    (token * token + token / 3 * rank + rank) % RANKS
}

/// An expert's two layers.
fn weights(expert: usize) -> [Vec<f32>; 2] {
    [1, 2].map(|layer| numbers(layer * RANKS + expert, HIDDEN * HIDDEN))
}

/// Gives the number of tokens that its expert served.
fn rank(comm: Comm) -> Result<usize> {
    let rank = comm.rank();
    let compute = comm.device().new_stream()?;
    let tokens = numbers(rank, TOKENS * HIDDEN);
    let x = compute.upload(&tokens)?;
    let mut y = compute.zeros::<f32>(TOKENS * HIDDEN)?;
    let [up, down] = weights(rank);
    let up = compute.upload(&up)?;
    let down = compute.upload(&down)?;

    // The host must know the counts, so the ranks exchange them first.
    let routed = |expert| Vec::from_iter((0..TOKENS).filter(|&t| expert_of(rank, t) == expert));
    let counts = Vec::from_iter((0..RANKS).map(|expert| routed(expert).len() as u32));
    let mut incoming = compute.zeros::<u32>(RANKS)?;
    comm.all_to_all(&compute, &compute.upload(&counts)?, &mut incoming)?;
    let splits = |counts: Vec<u32>| Splits::new(counts.iter().map(|&n| n as usize * HIDDEN));
    let ours = splits(counts)?;
    let theirs = splits(compute.download(&incoming)?)?;

    let buffer = |splits: &Splits| {
        compute
            .zeros::<f32>(splits.extent())
            .map(|b| b.into_shared())
    };
    let sent = buffer(&ours)?;
    let returned = buffer(&ours)?;
    let received = buffer(&theirs)?;
    let hidden = buffer(&theirs)?;
    let results = buffer(&theirs)?;
    let part = |peer| theirs.part(peer).expect("a rank of the group");

    let pipeline = Pipeline::builder().with_step_size(1).build(comm)?;
    let dispatch = pipeline.all_to_all_v(&sent, &ours, &received, &theirs, 1)?;
    let combine = pipeline.all_to_all_v(&results, &theirs, &returned, &ours, 1)?;

    for step in pipeline.destinations(&dispatch)? {
        for expert in step.ranks() {
            gather(&compute, &x, routed(expert), dispatch.input_for(0, expert)?)?;
        }
        pipeline.commit(&compute, &dispatch)?;
    }
    for step in pipeline.sources(&compute, &dispatch)? {
        for peer in step?.ranks() {
            let tokens = dispatch.output_from(0, peer)?;
            layer(&compute, tokens, &up, hidden.slice_mut(part(peer))?)?;
        }
    }
    for step in pipeline.destinations(&combine)? {
        for peer in step.ranks() {
            let out = combine.input_for(0, peer)?;
            layer(&compute, hidden.slice(part(peer))?, &down, out)?;
        }
        pipeline.commit(&compute, &combine)?;
    }
    for step in pipeline.sources(&compute, &combine)? {
        for expert in step?.ranks() {
            scatter(
                &compute,
                combine.output_from(0, expert)?,
                routed(expert),
                &mut y,
            )?;
        }
    }
    pipeline.finalize()?;

    let expected = tokens
        .chunks(HIDDEN)
        .enumerate()
        .flat_map(|(index, token)| {
            let [up, down] = weights(expert_of(rank, index));
            multiply(&multiply(token, &up, HIDDEN), &down, HIDDEN)
        });
    let got = compute.download(&y)?;
    verify("the experts' output", &got, &Vec::from_iter(expected))?;
    Ok(theirs.extent() / HIDDEN)
}

/// Queues packing the rows `tokens` of `x` into `out`.
fn gather(
    stream: &Stream,
    x: &DeviceBuffer<f32>,
    tokens: Vec<usize>,
    mut out: ViewMut<'_, f32>,
) -> Result<()> {
    let operands = [Operand::input(x), Operand::output(&mut out)];
    testing::kernel(stream, "gather", &operands, move |memory| {
        let x = memory.read::<f32>(0)?;
        let rows = tokens.iter().map(|token| &x[token * HIDDEN..][..HIDDEN]);
        memory.write(1, &Vec::from_iter(rows).concat())
    })
}

/// Queues `out = x * w`.
fn layer(
    stream: &Stream,
    x: View<'_, f32>,
    w: &DeviceBuffer<f32>,
    mut out: ViewMut<'_, f32>,
) -> Result<()> {
    let operands = [
        Operand::input(&x),
        Operand::input(w),
        Operand::output(&mut out),
    ];
    testing::kernel(stream, "expert", &operands, |memory| {
        memory.write(2, &multiply(&memory.read(0)?, &memory.read(1)?, HIDDEN))
    })
}

/// Queues unpacking `rows` into the rows `tokens` of `y`.
fn scatter(
    stream: &Stream,
    rows: View<'_, f32>,
    tokens: Vec<usize>,
    y: &mut DeviceBuffer<f32>,
) -> Result<()> {
    let operands = [Operand::input(&rows), Operand::in_place(y)];
    testing::kernel(stream, "scatter", &operands, move |memory| {
        let rows = memory.read::<f32>(0)?;
        let mut y = memory.read::<f32>(1)?;
        for (token, row) in tokens.iter().zip(rows.chunks(HIDDEN)) {
            y[token * HIDDEN..][..HIDDEN].copy_from_slice(row);
        }
        memory.write(1, &y)
    })
}
