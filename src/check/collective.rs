//! The flags that say what a schedule should compute.

use std::fmt::Display;
use std::str::FromStr;

use hccl_check::{Collective, CollectiveOp, DataType, ReduceOp};

/// A value, or `-` for one that does not apply, as tables of test cases write it.
#[derive(Clone, Copy)]
struct OrDash<T>(Option<T>);

impl<T: FromStr<Err: Display>> FromStr for OrDash<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "-" => Ok(Self(None)),
            text => text
                .parse()
                .map(|value| Self(Some(value)))
                .map_err(|error| error.to_string()),
        }
    }
}

fn elements(text: &str) -> Result<u64, &'static str> {
    text.trim()
        .parse()
        .or(Err("give a whole number of elements, such as 1024"))
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Schedules")]
pub struct Flags {
    /// The collective: allreduce, reduce, reduce_scatter, reduce_scatter_v, allgather,
    /// allgather_v, broadcast, scatter, gather, alltoall, alltoallv, alltoallvc, batch_send_recv
    /// or send. Without it, the result is not checked
    #[arg(long)]
    op: Option<CollectiveOp>,

    /// Elements in a block. The V forms also take one count per rank, and the uneven exchanges a
    /// matrix with a row per sender
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = elements)]
    count: Vec<u64>,

    /// The element type: fp32, fp16, bfp16, int8, int32 and so on
    #[arg(long)]
    dtype: Option<DataType>,

    /// sum (the default), prod, max or min
    #[arg(long, value_name = "OP")]
    reduce: Option<OrDash<ReduceOp>>,

    /// The root, or the sender of `send` (default 0)
    #[arg(long, value_name = "RANK")]
    root: Option<OrDash<u32>>,

    /// The receiver of `send` (default 1)
    #[arg(long, value_name = "RANK")]
    peer: Option<u32>,

    /// Where blocks start in the input, in elements (default: packed in rank order)
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = elements)]
    send_displs: Vec<u64>,

    /// Where blocks start in the output, in elements (default: packed in rank order)
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = elements)]
    recv_displs: Vec<u64>,
}

impl Flags {
    pub fn names_an_op(&self) -> bool {
        self.op.is_some()
    }

    /// Lays the flags over what the schedule says of itself.
    pub fn apply(&self, slot: &mut Option<Collective>) -> Result<(), &'static str> {
        if slot.is_none() {
            *slot = match (self.op, self.count.first(), self.dtype) {
                (None, ..) => None,
                (Some(op), Some(&count), Some(dtype)) => Some(Collective::new(op, count, dtype)),
                _ => return Err("--op needs --count and --dtype, which a dump does not hold"),
            };
        }
        let Some(collective) = slot else {
            return Ok(());
        };
        collective.op = self.op.unwrap_or(collective.op);
        collective.dtype = self.dtype.unwrap_or(collective.dtype);
        collective.reduce = self.reduce.and_then(|it| it.0).unwrap_or(collective.reduce);
        collective.root = self.root.and_then(|it| it.0).unwrap_or(collective.root);
        collective.peer = self.peer.unwrap_or(collective.peer);
        for (list, given) in [
            (&mut collective.count, &self.count),
            (&mut collective.send_displs, &self.send_displs),
            (&mut collective.recv_displs, &self.recv_displs),
        ] {
            if !given.is_empty() {
                list.clone_from(given);
            }
        }
        Ok(())
    }
}
