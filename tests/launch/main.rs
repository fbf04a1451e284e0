//! The subcommands that start a job and check its rank table.

mod ranktable;
mod run;
