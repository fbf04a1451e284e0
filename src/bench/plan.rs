//! The flags, resolved for a number of ranks and validated before any rank starts.

use hccl::{DataType, Error, ErrorKind, Result};

use super::{
    Args, args::Lib, element::exact_up_to, lccl_ops, names::Named, op::Op, pattern::Pattern,
    shape::Participant, sizes,
};
use crate::errors;

pub struct Plan<'a> {
    pub args: &'a Args,
    pub ranks: usize,
    /// In bytes, each of whole elements on every rank.
    pub sizes: Vec<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(args: &'a Args, ranks: usize) -> Result<Self> {
        let Args {
            op, root, datatype, ..
        } = *args;
        if ranks < op.min_ranks() {
            let name = op.name();
            let least = op.min_ranks();
            return Err(errors::invalid(format!(
                "{name} needs at least {least} ranks, and there is {ranks}; raise -p"
            )));
        }
        if args.lib == Lib::Lccl {
            lccl_ops::require_op(op)?;
        }
        if root >= ranks {
            return Err(errors::invalid(format!(
                "the root (-r {root}) is not one of the ranks, 0 to {}",
                ranks - 1
            )));
        }
        if op.reduces() && exact_up_to(datatype).is_none() {
            let message = format!("no chip reduces {datatype}; choose another -d, such as f16");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let asked = args.sizes.list()?;
        let sizes = match op {
            Op::Barrier => vec![0],
            _ => sizes::fit(&asked, datatype.size() * op.parts(ranks)),
        };
        Ok(Self { args, ranks, sizes })
    }

    pub fn largest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(0)
    }

    pub fn element(&self) -> DataType {
        self.args.datatype
    }

    pub fn participant(&self, rank: usize) -> Participant {
        Participant {
            rank,
            ranks: self.ranks,
            root: self.args.root,
        }
    }

    pub fn pattern(&self, seed: u64) -> Pattern {
        Pattern {
            element: self.element(),
            reduction: self.args.op.reduces().then_some(self.args.reduction),
            ranks: self.ranks,
            seed,
        }
    }

    /// The mock's device memory is host memory, and the kernel kills a process that uses too much.
    pub fn require_host_memory(&self) -> Result<()> {
        let info = rustix::system::sysinfo();
        let have = info.totalram as f64 * f64::from(info.mem_unit);
        // The input, the output, their copy on the host, and the source of refills.
        let buffers = 3 + usize::from(self.args.timing.refill);
        let need = (self.largest() * buffers) as f64 * self.ranks as f64;
        if need <= have {
            return Ok(());
        }
        let gib = f64::from(1 << 30);
        let message = format!(
            "{} ranks of the mock need up to {:.1} GiB for the largest size, and this host has \
             {:.1} GiB; lower -e or -p",
            self.ranks,
            need / gib,
            have / gib
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}
