//! The command line.

use std::path::PathBuf;

use clap::{ValueEnum, builder::RangedU64ValueParser};
use hccl::DataType;

use super::{
    element::Reduction,
    names::{Named, lenient},
    op::Op,
    sizes::Sizes,
};

const EXAMPLES: &str = "\
Examples:
  hccl-rs bench all-reduce -p 4
  hccl-rs bench all-gather -b 8K -e 64M -f 2 -d bf16 --json
  hccl-rs bench all-to-all --rank-table ranks.json
  mpirun -n 16 hccl-rs bench all-reduce --pipelined";

/// Time an operation over a range of sizes, and check every result
///
/// Alone, it starts a process for each rank. Under `hccl-rs run`, mpirun, torchrun or srun, it is
/// one rank. The short flags are hccl_test's. The exit code is 1 if a result is wrong.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The operation to time
    #[arg(value_name = "OP", value_parser = lenient::<Op>())]
    pub(super) op: Op,

    /// The element type: i8 to i64, u8 to u64, f16, bf16, f32, f64, an fp8 kind, or hccl_test's
    /// name
    #[arg(
        short = 'd',
        long,
        alias = "dtype",
        value_name = "TYPE",
        default_value = "f32"
    )]
    pub(super) datatype: DataType,

    /// The reduction, where the operation has one
    #[arg(
        short = 'o',
        long = "op",
        value_name = "REDUCTION",
        default_value = "sum"
    )]
    #[arg(value_parser = lenient::<Reduction>())]
    pub(super) reduction: Reduction,

    /// The root, where the operation has one
    #[arg(short = 'r', long, value_name = "RANK", default_value_t = 0)]
    pub(super) root: usize,

    /// The size of the blocks that put and get scatter
    #[arg(long, value_name = "SIZE", default_value = "32K", value_parser = super::sizes::size)]
    pub(super) block: usize,

    /// 0 skips the check of results; 1 and 2 check every element
    #[arg(short = 'c', long, value_name = "0|1|2", default_value_t = 1)]
    #[arg(value_parser = within(0, 2))]
    pub(super) check: usize,

    /// The library that runs the operation
    #[arg(long, default_value = "hccl", value_parser = lenient::<Lib>())]
    pub(super) lib: Lib,

    /// Print a line of JSON for each size, in place of the table
    #[arg(long)]
    pub(super) json: bool,

    #[command(flatten)]
    pub(super) ranks: Ranks,

    #[command(flatten)]
    pub(super) sizes: Sizes,

    #[command(flatten)]
    pub(super) timing: Timing,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct Ranks {
    /// How many ranks to start; a rank table or a launcher overrides it [default: one per device]
    #[arg(short = 'p', long, value_name = "N", value_parser = within(1, 1024))]
    pub npus: Option<usize>,

    /// Form the communicator from this table
    #[arg(long, value_name = "FILE")]
    pub rank_table: Option<PathBuf>,

    /// Run the ranks as threads of this process
    #[arg(long)]
    pub threads: bool,

    /// Do not bind each of the mock's ranks to a CPU
    #[arg(long)]
    pub no_pin: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Timing")]
pub struct Timing {
    /// Time at least this many calls per size; with --pipelined, exactly [default there: 20]
    #[arg(short = 'n', long, value_name = "N", value_parser = within(1, MAX_CALLS))]
    pub iters: Option<usize>,

    /// Untimed calls before them [default: 2; with --pipelined, 10]
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "N")]
    #[arg(value_parser = within(0, MAX_CALLS))]
    pub warmup_iters: Option<usize>,

    /// Time as hccl_test does: queue all calls between two events, with no wait after each
    #[arg(long)]
    pub pipelined: bool,

    /// Write the input afresh before each call, as a real program does; the copy is timed too
    #[arg(long)]
    pub refill: bool,
}

const MAX_CALLS: u64 = 100_000_000;

fn within(low: u64, high: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(low..=high)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Lib {
    Hccl,
    Lccl,
}

impl Named for Lib {
    const WHAT: &str = "library";
}
