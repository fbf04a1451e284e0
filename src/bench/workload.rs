//! What a sweep times. Each library, and each family of operations, is one [`Workload`].

use hccl::{Comm, Device, Dyn, Result, SharedBuffer, Stream};
use lccl::Lccl;

use super::{
    hccl_ops::HcclOps,
    lccl_ops::LcclOps,
    one_sided::OneSided,
    plan::Plan,
    shape::{Piece, Shape},
};

/// Runs the operation on one rank. It is set up once for the whole sweep.
pub trait Workload {
    /// Gets ready for calls whose larger buffer holds `count` elements.
    fn prepare(&mut self, count: usize) -> Result<PreparedCall<'_>>;
}

/// Every rank calls this at the same point, so it may communicate.
pub fn open<'a>(
    plan: &'a Plan<'a>,
    comm: &'a Comm,
    lccl: Option<&'a Lccl>,
) -> Result<Box<dyn Workload + 'a>> {
    match lccl {
        Some(lccl) => Ok(Box::new(LcclOps { plan, comm, lccl })),
        None if plan.args.op.is_one_sided() => Ok(Box::new(OneSided::open(plan, comm)?)),
        None => Ok(Box::new(HcclOps { plan, comm })),
    }
}

/// The buffers and the call for one size on one rank.
pub struct PreparedCall<'a> {
    pub buffers: Buffers,
    pub call: Call<'a>,
}

/// Queues the operation once. There is a barrier before the first call, and before a check.
pub type Call<'a> = Box<dyn FnMut(&Stream) -> Result<()> + 'a>;

/// The sweep fills the input with this rank's pattern, and checks the output.
pub struct Buffers {
    pub input: SharedBuffer<Dyn>,
    pub output: SharedBuffer<Dyn>,
    /// What the output must start with.
    pub expected: Vec<Piece>,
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
            expected: shape.output,
        })
    }
}
