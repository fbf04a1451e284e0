//! What a sweep times. Each library, and each family of operations, is one [`Subject`].

use hccl::{Comm, Device, Dyn, Result, SharedBuffer, Stream};
use lccl::Lccl;

use super::{
    collectives::Collectives,
    low_latency::LowLatency,
    one_sided::OneSided,
    plan::Plan,
    shape::{Piece, Shape},
};

/// One rank's means of running the operation, set up once for the whole sweep.
pub trait Subject {
    /// Gets ready for calls whose larger buffer holds `count` elements.
    fn trial(&mut self, count: usize) -> Result<Trial<'_>>;
}

/// Every rank calls this at the same point, so it may communicate.
pub fn open<'a>(
    plan: &'a Plan<'a>,
    comm: &'a Comm,
    lccl: Option<&'a Lccl>,
) -> Result<Box<dyn Subject + 'a>> {
    match lccl {
        Some(lccl) => Ok(Box::new(LowLatency { plan, comm, lccl })),
        None if plan.args.op.is_one_sided() => Ok(Box::new(OneSided::open(plan, comm)?)),
        None => Ok(Box::new(Collectives { plan, comm })),
    }
}

/// One size on one rank.
pub struct Trial<'a> {
    pub buffers: Buffers,
    pub call: Call<'a>,
}

/// Queues the operation once. The ranks meet before the first call, and before a check.
pub type Call<'a> = Box<dyn FnMut(&Stream) -> Result<()> + 'a>;

/// The sweep fills the input with this rank's pattern, and checks the output.
pub struct Buffers {
    pub input: SharedBuffer<Dyn>,
    pub output: SharedBuffer<Dyn>,
    /// What the output must start with.
    pub answer: Vec<Piece>,
}

impl Buffers {
    pub fn new(plan: &Plan<'_>, device: Device, shape: Shape) -> Result<Self> {
        let alloc = |len| {
            device
                .alloc_dyn(plan.element(), len)
                .map(SharedBuffer::from)
        };
        Ok(Self {
            input: alloc(shape.input)?,
            output: alloc(shape.output_len())?,
            answer: shape.output,
        })
    }
}
