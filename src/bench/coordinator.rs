//! Barriers and maxima across the ranks. Both use an f32 all-reduce, which every chip supports.

use std::time::Instant;

use hccl::{Comm, DeviceBuffer, Error, ReduceOp, Result, Stream};
use lccl::Lccl;

pub struct Coordinator<'a> {
    comm: &'a Comm,
    /// The group under test, if that is LCCL's.
    lccl: Option<&'a Lccl>,
    stream: &'a Stream,
    local: DeviceBuffer<f32>,
    largest: DeviceBuffer<f32>,
}

impl<'a> Coordinator<'a> {
    pub fn new(comm: &'a Comm, lccl: Option<&'a Lccl>, stream: &'a Stream) -> Result<Self> {
        Ok(Self {
            comm,
            lccl,
            stream,
            local: stream.zeros(1)?,
            largest: stream.zeros(1)?,
        })
    }

    /// Returns once every rank has come here, with its stream empty.
    pub fn barrier(&mut self) -> Result<()> {
        self.comm
            .all_reduce(self.stream, &self.local, &mut self.largest, ReduceOp::Max)?;
        self.stream.synchronize()
    }

    /// The seconds that `calls` rounds of `call` and a synchronize take on the slowest rank.
    pub fn time(
        &mut self,
        calls: usize,
        mut call: impl FnMut(&Stream) -> Result<()>,
    ) -> Result<f64> {
        if let Some(lccl) = self.lccl {
            return Ok(lccl.bandwidth_test(self.stream, calls, call)?.as_secs_f64());
        }
        self.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            call(self.stream)?;
            self.stream.synchronize()?;
        }
        self.max(start.elapsed().as_secs_f64())
    }

    /// The largest of all ranks' values.
    pub fn max(&mut self, value: f64) -> Result<f64> {
        self.stream.upload_into(&[value as f32], &mut self.local)?;
        self.barrier()?;
        match self.stream.download(&self.largest)?[0] {
            largest if largest >= value as f32 => Ok(largest.into()),
            wrong => Err(Error::other(format!(
                "an all-reduce gave {wrong} as the maximum, where this rank alone has {value}; \
                 run `hccl-rs doctor --selftest`"
            ))),
        }
    }

    /// Whether `flag` is set on any rank.
    pub fn any(&mut self, flag: bool) -> Result<bool> {
        Ok(self.max(u8::from(flag).into())? != 0.0)
    }
}
