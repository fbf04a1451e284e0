//! The mock, called as a C program calls CANN.
// Every unsafe block here is a C call whose arguments are the test's own.
#![allow(clippy::undocumented_unsafe_blocks)]

#[macro_use]
mod harness;
mod collectives;
mod contexts;
mod copies;
mod exit;
mod failures;
mod faults;
mod graphs;
mod hardware_timeouts;
mod hccd;
mod limits;
mod names;
mod onesided;
mod onesided_rules;
mod operators;
mod platforms;
mod processes;
mod rank_tables;
mod repeats;
mod reports;
mod reuse;
mod runtime;
mod stop_mode;
mod values;
mod variables;
