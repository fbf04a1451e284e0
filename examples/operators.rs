//! A tensor-parallel MLP in bf16 on two ranks, through aclnn operators: first eagerly, and then as
//! a graph whose host value is updated before each replay.
//!
//! It computes `x + alpha * relu(x * up^T) * down^T`. Each rank has half of the hidden units.

use hccl::{
    Comm, DataType, DeviceBuffer, Error, ReduceOp, Result, Stream, bf16,
    operator::{Scalar, Tensor, TensorMut},
    testing,
};

const RANKS: usize = 2;
const TOKENS: usize = 4;
const WIDTH: usize = 32;
const HIDDEN: usize = 64;
/// The hidden units of one rank.
const SHARD: usize = HIDDEN / RANKS;
/// Matmul's `cubeMathType` for computing in the inputs' own type.
const KEEP_TYPE: i8 = 0;
/// One for each step. With 1, Add would choose other kernels, which an update may not do.
const ALPHAS: [f32; 4] = [0.5, 0.25, 2.0, -0.75];

hccl::operators! {
    // SAFETY: these are the signatures in CANN's aclnnop headers, and no tensor holds indices.
    unsafe extern "aclnn" {
        fn matmul(a: Tensor, b: Tensor, out: TensorMut, cube_math_type: i8) = "aclnnMatmul";
        fn relu(input: Tensor, out: TensorMut) = "aclnnRelu";
        fn cast(input: Tensor, to: DataType, out: TensorMut) = "aclnnCast";
        fn add(a: Tensor, b: Tensor, alpha: Scalar, out: TensorMut) = "aclnnAdd";
    }
}

/// One rank's weights, with a row for each output, as checkpoints store them.
struct Mlp {
    up: DeviceBuffer<bf16>,
    down: DeviceBuffer<bf16>,
}

impl Mlp {
    fn load(stream: &Stream, rank: usize) -> Result<Self> {
        let first = rank * SHARD;
        Ok(Self {
            up: stream.upload(&matrix(SHARD, WIDTH, |unit, i| up(first + unit, i)))?,
            down: stream.upload(&matrix(WIDTH, SHARD, |i, unit| down(i, first + unit)))?,
        })
    }

    /// Gives `x` and the MLP's output, both in f32.
    fn forward(
        &self,
        comm: &Comm,
        stream: &Stream,
        x: &DeviceBuffer<bf16>,
    ) -> Result<[DeviceBuffer<f32>; 2]> {
        let hidden = linear(stream, x, &self.up, [SHARD, WIDTH])?;
        let shape = [TOKENS, SHARD];
        let mut active = stream.alloc(hidden.len())?;
        relu(
            stream,
            Tensor::new(&hidden, &shape)?,
            TensorMut::new(&mut active, &shape)?,
        )?;
        let mut y = linear(stream, &active, &self.down, [WIDTH, SHARD])?;
        comm.all_reduce_in_place(stream, &mut y, ReduceOp::Sum)?;
        Ok([widen(stream, x)?, widen(stream, &y)?])
    }
}

fn linear(
    stream: &Stream,
    x: &DeviceBuffer<bf16>,
    weights: &DeviceBuffer<bf16>,
    [outputs, inputs]: [usize; 2],
) -> Result<DeviceBuffer<bf16>> {
    let x = Tensor::new(x, &[TOKENS, inputs])?;
    let weights = Tensor::new(weights, &[outputs, inputs])?.transpose(0, 1)?;
    let mut y = stream.alloc(TOKENS * outputs)?;
    matmul(
        stream,
        x,
        weights,
        TensorMut::new(&mut y, &[TOKENS, outputs])?,
        KEEP_TYPE,
    )?;
    Ok(y)
}

fn widen(stream: &Stream, x: &DeviceBuffer<bf16>) -> Result<DeviceBuffer<f32>> {
    let shape = [x.len()];
    let mut wide = stream.alloc(x.len())?;
    cast(
        stream,
        Tensor::new(x, &shape)?,
        DataType::F32,
        TensorMut::new(&mut wide, &shape)?,
    )?;
    Ok(wide)
}

fn residual(
    stream: &Stream,
    [x, y]: &[DeviceBuffer<f32>; 2],
    alpha: f32,
    out: &mut DeviceBuffer<f32>,
) -> Result<()> {
    let shape = [TOKENS, WIDTH];
    let out = TensorMut::new(out, &shape)?;
    add(
        stream,
        Tensor::new(x, &shape)?,
        Tensor::new(y, &shape)?,
        alpha.into(),
        out,
    )
}

/// Gives the output of each step.
fn run_rank(comm: Comm) -> Result<Vec<Vec<f32>>> {
    let stream = comm.device().new_stream()?;
    let mlp = Mlp::load(&stream, comm.rank())?;
    let tokens = |step| matrix(TOKENS, WIDTH, |token, i| input(step, token, i));
    let mut x = stream.upload(&tokens(0))?;
    let mut out = comm.device().alloc(TOKENS * WIDTH)?;

    // The eager step also loads the kernels and connects the ranks, which is best not captured.
    residual(
        &stream,
        &mlp.forward(&comm, &stream, &x)?,
        ALPHAS[0],
        &mut out,
    )?;
    let mut outputs = vec![stream.download(&out)?];

    let mut captured = None;
    let graph = stream.capture(|stream| {
        let terms = mlp.forward(&comm, stream, &x)?;
        let group = stream.task_group(|stream| residual(stream, &terms, ALPHAS[0], &mut out))?;
        captured = Some((group, terms));
        Ok(())
    })?;
    let (group, terms) = captured.expect("the capture has succeeded");
    for (step, &alpha) in ALPHAS.iter().enumerate().skip(1) {
        // A replay reads device memory anew, but a host value needs an update.
        stream.upload_into(&tokens(step), &mut x)?;
        graph.update(&stream, &group, |stream| {
            residual(stream, &terms, alpha, &mut out)
        })?;
        graph.replay(&stream)?;
        outputs.push(stream.download(&out)?);
    }
    Ok(outputs)
}

fn main() -> Result<()> {
    // The mock has the other three operators. On real CANN this does nothing.
    testing::stand_in("aclnnRelu", |arguments, memory| {
        let input = memory.read_tensor::<bf16>(arguments.tensor("input")?)?;
        let output: Vec<_> = input.into_iter().map(|x| x.max(bf16::ZERO)).collect();
        memory.write_tensor(arguments.tensor("out")?, &output)
    })?;
    for (rank, outputs) in hccl::spawn(RANKS, run_rank)?.iter().enumerate() {
        if let Some(step) = (0..ALPHAS.len()).find(|&step| outputs[step] != reference(step)) {
            return Err(Error::other(format!("step {step} is wrong on rank {rank}")));
        }
    }
    let replays = ALPHAS.len() - 1;
    println!(
        "{RANKS} ranks match the host: 1 eager step, and {replays} replays of an updated graph"
    );
    Ok(())
}

/// The whole MLP on the host.
fn reference(step: usize) -> Vec<f32> {
    let mut out = Vec::new();
    for token in 0..TOKENS {
        let x = |i| input(step, token, i);
        let unit = |unit| (0..WIDTH).map(|i| x(i) * up(unit, i)).sum::<f32>().max(0.0);
        let y = |i| (0..HIDDEN).map(|j| unit(j) * down(i, j)).sum::<f32>();
        out.extend((0..WIDTH).map(|i| x(i) + ALPHAS[step] * y(i)));
    }
    out
}

fn matrix(rows: usize, columns: usize, at: impl Fn(usize, usize) -> f32) -> Vec<bf16> {
    let element = |index| bf16::from_f32(at(index / columns, index % columns));
    (0..rows * columns).map(element).collect()
}

/// One of -1, 0 and 1. Sums of these stay below 256 here, so bf16 holds them exactly.
fn value(seed: usize, row: usize, column: usize) -> f32 {
    let index = (seed << 16 | row << 8 | column) as u32;
    let mixed = index.wrapping_mul(0x9e37_79b9);
    (((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 16) % 3) as f32 - 1.0
}

fn up(unit: usize, i: usize) -> f32 {
    value(0, unit, i)
}

fn down(i: usize, unit: usize) -> f32 {
    value(1, i, unit)
}

fn input(step: usize, token: usize, i: usize) -> f32 {
    value(2 + step, token, i)
}
