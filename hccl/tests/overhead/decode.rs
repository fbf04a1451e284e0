//! A decode step: operators that each have a weight and a workspace, all-reduces, and one wait.

use hccl::{
    Comm, Device, DeviceBuffer, ReduceOp, Result, Stream,
    operator::{Tensor, TensorMut},
};

use super::idle::matmul;

pub const OPERATORS: usize = 400;
pub const ALL_REDUCES: usize = 64;
/// Every tensor has this shape.
pub const SHAPE: [usize; 2] = [32, 32];
pub const LEN: usize = SHAPE[0] * SHAPE[1];

/// Which of four sizes of workspace an operator has, from 4 KiB to 16 MiB.
pub fn workspace_class(operator: usize) -> i8 {
    (operator % 4) as i8
}

pub fn is_followed_by_all_reduce(operator: usize) -> bool {
    (operator + 1) * ALL_REDUCES / OPERATORS > operator * ALL_REDUCES / OPERATORS
}

pub struct Model {
    pub weights: Vec<DeviceBuffer<f32>>,
    /// An operator reads the first and writes the second. They then change places.
    pub hidden: [DeviceBuffer<f32>; 2],
}

impl Model {
    pub fn new(device: Device) -> Result<Self> {
        let weights = (0..OPERATORS).map(|_| device.alloc(LEN));
        Ok(Self {
            weights: weights.collect::<Result<_>>()?,
            hidden: [device.alloc(LEN)?, device.alloc(LEN)?],
        })
    }

    pub fn step(&mut self, comm: &Comm, stream: &Stream) -> Result<()> {
        let [mut x, mut y] = self.hidden.each_mut();
        for (operator, weight) in self.weights.iter().enumerate() {
            matmul(
                stream,
                Tensor::new(x, &SHAPE)?,
                Tensor::new(weight, &SHAPE)?,
                TensorMut::new(y, &SHAPE)?,
                workspace_class(operator),
            )?;
            if is_followed_by_all_reduce(operator) {
                comm.all_reduce(stream, y, x, ReduceOp::Sum)?;
            } else {
                std::mem::swap(&mut x, &mut y);
            }
        }
        stream.synchronize()
    }
}
