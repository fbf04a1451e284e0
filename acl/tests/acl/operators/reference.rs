//! The mock's operators against plain loops, over types, strides and broadcasting.
//!
//! The random inputs are small whole numbers, so every type holds every result exactly.

use acl::{
    DataType::{self, *},
    DeviceBuffer, Dyn, Result, Stream, bf16, f16,
    operator::{Scalar, Tensor, TensorMut},
};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::TestRunner,
};

use super::{add, cast, copy, matmul, zero};
use crate::stream;

const CASES: usize = 150;
/// What lies between and around a tensor's elements.
const GAP: i32 = 101;
const FLOATS: [DataType; 3] = [F16, Bf16, F32];
const ADDED: [DataType; 9] = [U8, I8, I16, I32, I64, F16, Bf16, F32, F64];
const MOVED: [DataType; 12] = [U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64];

fn bytes_of(data_type: DataType, value: i32) -> Vec<u8> {
    match data_type {
        F16 => f16::from_f32(value as f32).to_le_bytes().into(),
        Bf16 => bf16::from_f32(value as f32).to_le_bytes().into(),
        F32 => (value as f32).to_le_bytes().into(),
        F64 => f64::from(value).to_le_bytes().into(),
        _ => i64::from(value).to_le_bytes()[..data_type.size()].into(),
    }
}

/// Every index of `shape`.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    let Some((&len, rest)) = shape.split_first() else {
        return vec![Vec::new()];
    };
    let with_first = |first| {
        indices(rest)
            .into_iter()
            .map(move |rest| [vec![first], rest].concat())
    };
    (0..len).flat_map(with_first).collect()
}

/// A tensor on the host and on the device.
#[derive(Debug)]
struct Array {
    shape: Vec<usize>,
    strides: Vec<usize>,
    start: usize,
    values: Vec<i32>,
    buffer: DeviceBuffer<Dyn>,
}

impl Array {
    /// Missing axes and those of length 1 are broadcast.
    fn place(&self, index: &[usize]) -> usize {
        let axes = self.shape.iter().zip(&self.strides).rev();
        let steps = axes
            .zip(index.iter().rev())
            .map(|((len, stride), i)| i % len * stride);
        self.start + steps.sum::<usize>()
    }

    fn at(&self, index: &[usize]) -> i32 {
        self.values[self.place(index)]
    }

    fn read(&self, f: impl FnOnce(Tensor) -> Result<()>) -> Result<()> {
        f(Tensor::strided(
            &self.buffer.slice(self.start..)?,
            &self.shape,
            &self.strides,
        )?)
    }

    /// Requires that `launch` writes `expected` at each index, and nothing else.
    fn check(
        mut self,
        stream: &Stream,
        launch: impl FnOnce(TensorMut) -> Result<()>,
        expected: impl Fn(&[usize]) -> i32,
    ) -> Result<()> {
        let mut view = self.buffer.slice_mut(self.start..)?;
        launch(TensorMut::strided(&mut view, &self.shape, &self.strides)?)?;
        for index in indices(&self.shape) {
            let place = self.place(&index);
            self.values[place] = expected(&index);
        }
        let data_type = self.buffer.data_type();
        let expected = self
            .values
            .iter()
            .flat_map(|&value| bytes_of(data_type, value));
        let found = stream.download(&self.buffer.view().cast::<u8>()?)?;
        assert_eq!(found, Vec::from_iter(expected), "{self:?}");
        Ok(())
    }
}

struct Random(TestRunner);

impl Random {
    fn new() -> Self {
        Self(TestRunner::deterministic())
    }

    fn below(&mut self, end: usize) -> usize {
        (0..end).new_tree(&mut self.0).unwrap().current()
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }

    fn len(&mut self) -> usize {
        self.pick(&[0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 5])
    }

    fn shape(&mut self, most_axes: usize) -> Vec<usize> {
        (0..self.below(most_axes + 1)).map(|_| self.len()).collect()
    }

    /// A shape that broadcasts to `shape`.
    fn part_of(&mut self, shape: &[usize]) -> Vec<usize> {
        let axes = &shape[self.below(shape.len() + 1)..];
        axes.iter().map(|&len| self.pick(&[1, len, len])).collect()
    }

    /// Two shapes that broadcast to `shape`.
    fn pair(&mut self, shape: &[usize]) -> [Vec<usize>; 2] {
        let mut pair = [shape.to_vec(), self.part_of(shape)];
        let [whole, part] = &mut pair;
        for (whole, part) in whole.iter_mut().rev().zip(part.iter().rev()) {
            if whole == part {
                *whole = self.pick(&[1, *part, *part]);
            }
        }
        pair.rotate_left(self.below(2));
        pair
    }

    /// Its axes lie in any order, with gaps, and it starts anywhere.
    fn array(&mut self, stream: &Stream, data_type: DataType, shape: &[usize]) -> Result<Array> {
        let mut axes = Vec::from_iter(0..shape.len());
        let is_plain = self.below(3) == 0;
        let mut strides = vec![0; shape.len()];
        let mut extent = 1;
        while !axes.is_empty() {
            let axis = if is_plain {
                axes.len() - 1
            } else {
                self.below(axes.len())
            };
            let axis = axes.remove(axis);
            strides[axis] = extent + usize::from(!is_plain) * self.below(2);
            extent = strides[axis] * shape[axis].max(1);
        }
        let start = self.below(40);
        let mut values = vec![GAP; start + extent + 2];
        for index in indices(shape) {
            let offset: usize = index
                .iter()
                .zip(&strides)
                .map(|(i, stride)| i * stride)
                .sum();
            values[start + offset] = self.below(6) as i32;
        }
        let bytes = Vec::from_iter(values.iter().flat_map(|&value| bytes_of(data_type, value)));
        Ok(Array {
            shape: shape.into(),
            strides,
            start,
            values,
            buffer: stream.upload(&bytes)?.cast_dyn(data_type)?,
        })
    }
}

#[test]
fn matmul_matches_a_triple_loop() -> Result<()> {
    let stream = stream()?;
    let mut random = Random::new();
    for _ in 0..CASES {
        let [m, k, n] = [random.len(), random.len(), random.len()];
        let batch = random.shape(2);
        let [a_batch, b_batch] = random.pair(&batch);
        // A vector stands for one row or one column.
        let rows = if a_batch.is_empty() && random.below(2) == 0 {
            vec![]
        } else {
            vec![m]
        };
        let columns = if b_batch.is_empty() && random.below(2) == 0 {
            vec![]
        } else {
            vec![n]
        };
        let data_type = random.pick(&FLOATS);
        let a = random.array(&stream, data_type, &[&a_batch[..], &rows, &[k]].concat())?;
        let b = random.array(&stream, data_type, &[&b_batch[..], &[k], &columns].concat())?;
        let out = random.array(&stream, data_type, &[&batch[..], &rows, &columns].concat())?;
        let launch = |out: TensorMut| a.read(|a| b.read(|b| matmul(&stream, a, b, out, 0)));
        out.check(&stream, launch, |index| {
            let (batch, rest) = index.split_at(batch.len());
            let (row, column) = rest.split_at(rows.len());
            let term =
                |i| a.at(&[batch, row, &[i]].concat()) * b.at(&[batch, &[i], column].concat());
            (0..k).map(term).sum()
        })?;
    }
    Ok(())
}

#[test]
fn add_matches_a_loop() -> Result<()> {
    let stream = stream()?;
    let mut random = Random::new();
    for _ in 0..CASES {
        let shape = random.shape(4);
        let [a, b] = random.pair(&shape);
        let types = [random.pick(&ADDED), random.pick(&ADDED)];
        let is_float = types.iter().any(|it| ADDED[5..].contains(it));
        let out_type = random.pick(if is_float { &ADDED[5..] } else { &ADDED });
        let factor = random.below(5) as i32;
        let alphas: [Scalar; 4] = [
            factor.into(),
            i64::from(factor).into(),
            (factor as f32).into(),
            f64::from(factor).into(),
        ];
        let alpha = random.pick(if is_float { &alphas } else { &alphas[..2] });
        let a = random.array(&stream, types[0], &a)?;
        let b = random.array(&stream, types[1], &b)?;
        let out = random.array(&stream, out_type, &shape)?;
        let launch = |out: TensorMut| a.read(|a| b.read(|b| add(&stream, a, b, alpha, out)));
        out.check(&stream, launch, |index| a.at(index) + factor * b.at(index))?;
    }
    Ok(())
}

#[test]
fn cast_copy_and_zero_match_a_loop() -> Result<()> {
    let stream = stream()?;
    let mut random = Random::new();
    for _ in 0..CASES {
        let shape = random.shape(4);
        let [from, to, zeroed] = [&MOVED[..], &MOVED, &ADDED].map(|types| random.pick(types));
        let input = random.array(&stream, from, &shape)?;
        let launch = |out: TensorMut| input.read(|input| cast(&stream, input, to, out));
        let out = random.array(&stream, to, &shape)?;
        out.check(&stream, launch, |index| input.at(index))?;

        let part = random.part_of(&shape);
        let input = random.array(&stream, from, &part)?;
        let launch = |out: TensorMut| input.read(|input| copy(&stream, out, input));
        let out = random.array(&stream, to, &shape)?;
        out.check(&stream, launch, |index| input.at(index))?;

        let out = random.array(&stream, zeroed, &shape)?;
        out.check(&stream, |out| zero(&stream, out), |_| 0)?;
    }
    Ok(())
}

#[test]
fn results_round_to_even_and_integers_are_cut() -> Result<()> {
    let stream = stream()?;
    // Above 256, bf16 holds only even numbers.
    let x = stream.upload(&[257f32, 259.0, -2.75, 0.0])?;
    let x = Tensor::new(&x, &[4])?;
    let mut short = stream.alloc::<bf16>(4)?;
    cast(&stream, x, Bf16, TensorMut::new(&mut short, &[4])?)?;
    assert_eq!(
        stream.download(&short)?,
        [256.0, 260.0, -2.75, 0.0].map(bf16::from_f32)
    );
    let mut whole = stream.alloc::<i32>(4)?;
    cast(&stream, x, I32, TensorMut::new(&mut whole, &[4])?)?;
    assert_eq!(stream.download(&whole)?, [257, 259, -2, 0]);
    let mut truth = stream.alloc::<u8>(4)?;
    copy(&stream, TensorMut::new(&mut truth, &[4])?.into_bool()?, x)?;
    assert_eq!(stream.download(&truth)?, [1, 1, 1, 0]);

    let large = stream.upload(&[i64::MAX - 1, -5])?;
    let small = stream.upload(&[-1i8])?;
    let mut sums = stream.alloc::<i64>(2)?;
    let out = TensorMut::new(&mut sums, &[2])?;
    add(
        &stream,
        Tensor::new(&large, &[2])?,
        Tensor::new(&small, &[])?,
        2.into(),
        out,
    )?;
    assert_eq!(stream.download(&sums)?, [i64::MAX - 3, -7]);

    // A sum in bf16 would stop at 256.
    let one = stream.upload(&[bf16::ONE])?;
    let ones = Tensor::strided(&one, &[600], &[0])?;
    matmul(
        &stream,
        ones,
        ones,
        TensorMut::new(&mut short.slice_mut(..1)?, &[])?,
        0,
    )?;
    assert_eq!(stream.download(&short)?[0], bf16::from_f32(600.0));
    Ok(())
}
