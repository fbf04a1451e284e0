//! What each chip can do, as HCCL's API reference lists it.

use acl::internal::env;

use super::servers::Servers;
use crate::{Chip, DataType, Error, ErrorKind, ReduceOp, Result, Runtime};
use hccl_records::Operation;

/// The last release that these rules describe.
const NEWEST_KNOWN: (u32, u32) = (9, 1);

/// The operations, as far as their rules differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// All-gather, and all-to-all with its V form.
    Exchange,
    AllGatherV,
    /// Broadcast, scatter, all-to-all's VC form, send and receive.
    Directed,
    /// All-reduce and reduce-scatter.
    AllReduce(ReduceOp),
    Reduce(ReduceOp),
    ReduceScatterV(ReduceOp),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// `None` on an unknown chip or release, where HCCL decides.
    chip: Option<Chip>,
    servers: Servers,
    /// Whether another library made the communicator, and so may be its peers' caller.
    pub(super) is_foreign: bool,
    /// Whether its rank table has several servers, and names no super pod.
    pub(super) lacks_super_pods: bool,
}

impl Rules {
    pub(super) fn of(runtime: &Runtime) -> Self {
        let known = runtime
            .release()
            .and_then(major_minor)
            .is_some_and(|v| v <= NEWEST_KNOWN);
        Self {
            chip: runtime.chip().filter(|_| known),
            servers: Servers::Unknown,
            is_foreign: false,
            lacks_super_pods: false,
        }
    }

    /// The rules for a group on these servers.
    pub(super) fn on(self, servers: Servers) -> Self {
        Self { servers, ..self }
    }

    /// Takes what a sub-group can learn only from its parent.
    pub(super) fn inherit(&mut self, parent: Self) {
        self.lacks_super_pods = parent.lacks_super_pods && self.servers != Servers::OneMesh;
    }

    /// Whether `batch_peers.rs` applies. Another library's ranks would not do their half, and its
    /// batches are not known.
    pub(super) fn tracks_batch_peers(self) -> bool {
        matches!(self.chip, Some(Chip::A2 | Chip::A3)) && !self.is_foreign
    }

    pub(super) fn chip(self) -> Option<Chip> {
        self.chip
    }

    #[inline]
    pub(super) fn check(self, kind: Kind, data_type: DataType) -> Result<()> {
        match self.chip {
            Some(chip) if !self.spans(chip, kind) || !takes(chip, kind, data_type) => {
                Err(self.refusal(chip, kind, data_type))
            }
            _ => Ok(()),
        }
    }

    /// Whether HCCL waits for the peers on the host at every such call, and not only at the first.
    /// Unless HCCS joins all ranks, it first gathers the counts of an uneven all-to-all.
    pub(super) fn always_blocks(self, operation: Operation) -> bool {
        let hccs_is_off = || {
            let value = env::variable("HCCL_INTER_HCCS_DISABLE");
            value.is_some_and(|it| it.eq_ignore_ascii_case("true"))
        };
        operation == Operation::AllToAllV
            && match self.chip {
                Some(Chip::A2) => self.servers != Servers::OneMesh,
                Some(Chip::A3) => self.lacks_super_pods || hccs_is_off(),
                Some(Chip::Ascend310P) => true,
                _ => false,
            }
    }

    #[inline]
    fn spans(self, chip: Chip, kind: Kind) -> bool {
        let one_server = matches!(kind, Kind::AllGatherV | Kind::ReduceScatterV(_));
        !(self.servers == Servers::Several && chip == Chip::A3 && one_server)
    }

    #[cold]
    fn refusal(self, chip: Chip, kind: Kind, data_type: DataType) -> Error {
        let taken = DataType::ALL.iter().filter(|&&t| takes(chip, kind, t));
        let taken = taken
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", ");
        let what = match kind {
            Kind::AllReduce(op) | Kind::Reduce(op) | Kind::ReduceScatterV(op) => {
                format!("{op} of {data_type}")
            }
            _ => data_type.to_string(),
        };
        let message = if !self.spans(chip, kind) {
            format!("unsupported on {chip} across servers; pad the parts, and use the even form")
        } else if taken.is_empty() {
            format!("{what} is unsupported on {chip}, as is every other type; use another call")
        } else {
            format!("{what} is unsupported on {chip}; use one of {taken}")
        };
        Error::new(ErrorKind::Unsupported, message)
    }
}

pub(super) fn major_minor(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split('.').map(|part| part.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

#[inline]
fn takes(chip: Chip, kind: Kind, t: DataType) -> bool {
    use Chip::*;
    use DataType::*;
    use ReduceOp::*;

    let moves = chip == Ascend950 || !matches!(t, F8E4M3 | F8E5M2 | F8E8M0 | HiF8);
    let reduces = |op| match t {
        I8 | I32 | I64 | F16 | F32 => true,
        I16 | Bf16 => op != Prod,
        _ => false,
    };
    match (kind, chip) {
        (Kind::Exchange | Kind::AllGatherV, Ascend310P) => moves && t != Bf16,
        (Kind::Directed | Kind::Reduce(_), Ascend310P) => false,
        (Kind::Exchange | Kind::AllGatherV | Kind::Directed, _) => moves,
        (Kind::AllReduce(op), Ascend310P) => {
            matches!((t, op), (I8 | I32 | F16 | F32, _) | (I16, Sum))
        }
        (Kind::AllReduce(op) | Kind::Reduce(op), _) => {
            reduces(op) || (chip == Ascend950 && matches!(t, U64 | F64))
        }
        (Kind::ReduceScatterV(op), Ascend310P) => op == Sum && matches!(t, I16 | F16 | F32),
        (Kind::ReduceScatterV(op), A2) => op != Prod && t != I64 && reduces(op),
        (Kind::ReduceScatterV(op), A3) => op != Prod && reduces(op),
        (Kind::ReduceScatterV(op), _) => reduces(op),
    }
}
