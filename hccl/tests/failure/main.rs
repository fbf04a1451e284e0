//! Failed work is never reported as a success, and a program recovers from it.
//!
//! Each test runs in both of the mock's modes, in processes of its own.

mod codes;
mod first_calls;
mod fixture;
mod frozen;
#[allow(dead_code, reason = "the tests of links use the rest")]
#[path = "../link/fixture.rs"]
mod link_fixture;
mod links;
mod model;
mod observers;
mod producers;
mod program;
mod property;
mod recovery;
mod releases;
mod server;
mod variables;
