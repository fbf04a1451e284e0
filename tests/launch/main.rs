//! The subcommands that start a job and check its rank table.

mod failed_start;
mod fallback;
mod limits;
mod ranktable;
mod run;
mod shell;
mod signals;
mod streams;
