//! Every operation against a plain reference, on 1 to 8 ranks.

use hccl::{
    CountMatrix, DataType, DeviceBuffer, Dyn, ErrorKind, ReduceOp, Result, Stream, bf16, f16,
};
use lccl::Lccl;
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{RngSeed, TestRunner},
};
use test_support::assert_fails;

use crate::fixture::*;

type Buffer = DeviceBuffer<Dyn>;

const CASES_PER_SIZE: u32 = 6;
const REDUCED: &[DataType] = {
    use DataType::*;
    &[I8, I16, I32, F16, Bf16, F32]
};
const OPS: &[ReduceOp] = &[ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min];

fn for_all_sizes<S: Strategy>(strategy: impl Fn(usize) -> S, test: impl Fn(usize, S::Value)) {
    for size in 1..=8 {
        let mut runner = TestRunner::new(ProptestConfig {
            cases: CASES_PER_SIZE,
            rng_seed: RngSeed::Fixed(size as u64),
            failure_persistence: None,
            max_shrink_iters: 50,
            ..ProptestConfig::default()
        });
        let check = |value| {
            test(size, value);
            Ok(())
        };
        runner.run(&strategy(size), check).unwrap();
    }
}

/// A length, on either side of what the mock sends in one exchange, and a seed for the contents.
fn lengths() -> impl Strategy<Value = (usize, u64)> {
    (prop_oneof![0..40usize, 500..1500usize], any::<u64>())
}

fn random_bytes(seed: u64, rank: usize, len: usize) -> Vec<u8> {
    let byte = |index: usize| {
        let mixed = (seed ^ (rank << 32 | index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8
    };
    (0..len).map(byte).collect()
}

/// Each rank's output of `len` bytes, for its input.
fn run(
    inputs: &[Vec<u8>],
    data_type: DataType,
    len: usize,
    call: impl Fn(&Lccl, &Stream, &mut Buffer, &mut Buffer) -> Result<()> + Sync,
) -> Result<Vec<Vec<u8>>> {
    try_ranks(inputs.len(), |lccl, stream| {
        let mut x = stream.upload(&inputs[lccl.rank()])?.cast_dyn(data_type)?;
        let mut y = stream.upload(&vec![0xa5u8; len])?.cast_dyn(data_type)?;
        call(lccl, stream, &mut x, &mut y)?;
        stream.download(&y.cast::<u8>()?)
    })
}

fn encode(data_type: DataType, values: &[i32]) -> Vec<u8> {
    let bytes = |&value: &i32| match data_type {
        DataType::F16 => f16::from_f32(value as f32).to_le_bytes().to_vec(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_le_bytes().to_vec(),
        DataType::F32 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes()[..data_type.size()].to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

/// The ranks' inputs and their reduction. Small whole numbers make it exact in any type and order.
fn reduction(
    size: usize,
    len: usize,
    seed: u64,
    t: DataType,
    op: ReduceOp,
) -> (Vec<Vec<u8>>, Vec<u8>) {
    let small = |rank| {
        Vec::from_iter(
            random_bytes(seed, rank, len)
                .iter()
                .map(|&b| i32::from(b % 31) - 15),
        )
    };
    let inputs = Vec::from_iter((0..size).map(small));
    let combine = |index: usize| {
        let column = inputs.iter().map(|input| input[index]);
        match op {
            ReduceOp::Sum => column.sum(),
            ReduceOp::Max => column.max().unwrap(),
            _ => column.min().unwrap(),
        }
    };
    let result = encode(t, &Vec::from_iter((0..len).map(combine)));
    (
        inputs.iter().map(|input| encode(t, input)).collect(),
        result,
    )
}

#[test]
fn all_reduce() {
    let cases = |_| (lengths(), select(REDUCED), select(OPS), any::<bool>());
    for_all_sizes(cases, |size, ((len, seed), t, op, in_place)| {
        let (inputs, result) = reduction(size, len, seed, t, op);
        let outputs = run(&inputs, t, result.len(), |lccl, stream, x, y| {
            if in_place {
                stream
                    .copy(x, y)
                    .and_then(|()| lccl.all_reduce_in_place(stream, y, op))
            } else {
                lccl.all_reduce(stream, x, y, op)
            }
        });
        assert_eq!(outputs.unwrap(), vec![result; size]);
    });
}

#[test]
fn reduce_scatter() {
    let cases = |_| (lengths(), select(REDUCED), select(OPS));
    for_all_sizes(cases, |size, ((len, seed), t, op)| {
        let (inputs, result) = reduction(size, size * len, seed, t, op);
        let outputs = run(&inputs, t, len * t.size(), |lccl, stream, x, y| {
            lccl.reduce_scatter(stream, x, y, op)
        });
        assert_eq!(outputs.unwrap().concat(), result);
    });
}

fn random_inputs(size: usize, seed: u64, len: usize) -> Vec<Vec<u8>> {
    (0..size)
        .map(|rank| random_bytes(seed, rank, len))
        .collect()
}

#[test]
fn all_gather() {
    for_all_sizes(
        |_| (lengths(), select(DataType::ALL)),
        |size, ((len, seed), t)| {
            let inputs = random_inputs(size, seed, len * t.size());
            let outputs = run(&inputs, t, size * len * t.size(), |lccl, stream, x, y| {
                lccl.all_gather(stream, x, y)
            });
            assert_eq!(outputs.unwrap(), vec![inputs.concat(); size]);
        },
    );
}

#[test]
fn broadcast() {
    let cases = |size| (lengths(), select(DataType::ALL), 0..size);
    for_all_sizes(cases, |size, ((len, seed), t, root)| {
        let inputs = random_inputs(size, seed, len * t.size());
        let outputs = run(&inputs, t, len * t.size(), |lccl, stream, x, y| {
            lccl.broadcast(stream, x, root)?;
            stream.copy(x, y)
        });
        assert_eq!(outputs.unwrap(), vec![inputs[root].clone(); size]);
    });
}

/// Without `rows`, it is the plain form.
fn check_all_to_all(size: usize, rows: Option<usize>, band: usize, seed: u64, t: DataType) {
    let height = rows.unwrap_or(1);
    let width = band * t.size();
    let inputs = random_inputs(size, seed, height * size * width);
    let outputs = run(
        &inputs,
        t,
        inputs[0].len(),
        |lccl, stream, x, y| match rows {
            None => lccl.all_to_all(stream, x, y),
            Some(_) => lccl.all_to_all_strided(stream, x, y, size * band),
        },
    );
    if size > 1 && size % 2 == 1 {
        return assert_fails(outputs, ErrorKind::Unsupported, "an even number");
    }
    for (rank, output) in outputs.unwrap().into_iter().enumerate() {
        let mut wanted = Vec::<u8>::new();
        for input in &inputs {
            for row in 0..height {
                wanted.extend(&input[(row * size + rank) * width..][..width]);
            }
        }
        assert_eq!(output, wanted);
    }
}

#[test]
pub fn all_to_all() {
    for_all_sizes(
        |_| (lengths(), select(DataType::ALL)),
        |size, ((len, seed), t)| check_all_to_all(size, None, len, seed, t),
    );
}

#[test]
fn all_to_all_strided() {
    let cases = |_| (0..12usize, 1..70usize, any::<u64>(), select(DataType::ALL));
    for_all_sizes(cases, |size, (rows, band, seed, t)| {
        check_all_to_all(size, Some(rows), band, seed, t)
    });
}

#[test]
fn all_to_all_vc() {
    let cases = |size| (vec(0..9usize, size * size), any::<u64>());
    for_all_sizes(cases, |size, (counts, seed)| {
        let part =
            |from: usize, to: usize| random_bytes(seed, from * size + to, counts[from * size + to]);
        let ran = hccl::spawn(size, |comm| {
            let lccl = Lccl::from_comm(&comm, &config())?;
            let rank = comm.rank();
            let stream = stream_of(&lccl);
            let matrix = CountMatrix::new(size, counts.clone())?;
            let x = stream.upload(&Vec::from_iter((0..size).flat_map(|to| part(rank, to))))?;
            let wanted = Vec::from_iter((0..size).flat_map(|from| part(from, rank)));
            let mut y = stream.zeros(wanted.len())?;
            lccl.all_to_all_vc(&stream, &x, &mut y, &matrix, &comm)?;
            assert_eq!(stream.download(&y)?, wanted);
            Ok(())
        });
        ran.unwrap();
    });
}

/// To 11 significant bits, ties to even, without the `half` crate's arithmetic.
fn rounded(value: f64) -> f64 {
    let unit = (value.abs().log2().floor().max(-14.0) - 10.0).exp2();
    (value / unit).round_ties_even() * unit
}

#[test]
fn all_reduce_quantized() {
    let scales = select(&[1, 16, 48][..]).prop_flat_map(|count| vec(-4.0..4.0f32, count));
    let cases = |_| (scales.clone(), -9.0..9.0f32, 0..20usize, any::<u64>());
    for_all_sizes(cases, |size, (scales, offset, rows, seed)| {
        let scales = f16s(scales);
        let offset = f16::from_f32(offset);
        let inputs = random_inputs(size, seed, rows * scales.len());
        let outputs = ranks(size, |lccl, stream| {
            let quantization = lccl.quantization(stream, &scales, offset)?;
            let x = stream.upload(&inputs[lccl.rank()])?.cast::<i8>()?;
            let mut y = stream.zeros(x.len())?;
            lccl.all_reduce_quantized(stream, &x, &mut y, &quantization)?;
            Ok(Vec::from_iter(
                stream.download(&y)?.into_iter().map(f64::from),
            ))
        });
        let sum = |index: usize| {
            let shifted =
                |input: &Vec<u8>| rounded(f64::from(input[index] as i8) + offset.to_f64());
            let scaled = |value| rounded(value * scales[index % scales.len()].to_f64());
            inputs
                .iter()
                .map(shifted)
                .map(scaled)
                .fold(0.0, |sum, term| rounded(sum + term))
        };
        assert_eq!(
            outputs,
            vec![Vec::from_iter((0..inputs[0].len()).map(sum)); size]
        );
    });
}
