//! How the ranks keep in step and agree on figures: by an f32 all-reduce, which every chip has.

use hccl::{Comm, DeviceBuffer, ReduceOp, Result, Stream};

pub struct Team<'a> {
    comm: &'a Comm,
    stream: &'a Stream,
    mine: DeviceBuffer<f32>,
    largest: DeviceBuffer<f32>,
}

impl<'a> Team<'a> {
    pub fn new(comm: &'a Comm, stream: &'a Stream) -> Result<Self> {
        Ok(Self {
            comm,
            stream,
            mine: stream.zeros(1)?,
            largest: stream.zeros(1)?,
        })
    }

    /// Returns once every rank has come here, with its stream empty.
    pub fn meet(&mut self) -> Result<()> {
        self.comm
            .all_reduce(self.stream, &self.mine, &mut self.largest, ReduceOp::Max)?;
        self.stream.synchronize()
    }

    /// The largest of all ranks' values.
    pub fn max(&mut self, value: f64) -> Result<f64> {
        self.stream.upload_into(&[value as f32], &mut self.mine)?;
        self.meet()?;
        Ok(self.stream.download(&self.largest)?[0].into())
    }

    /// Whether `flag` is set on any rank.
    pub fn any(&mut self, flag: bool) -> Result<bool> {
        Ok(self.max(u8::from(flag).into())? != 0.0)
    }
}
