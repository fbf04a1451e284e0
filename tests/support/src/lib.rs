//! What the tests of all our crates share: assertions on errors, and tests that need more
//! processes.

mod assertions;
pub mod process;
pub mod roles;
mod waker;

pub use assertions::{Phrases, assert_fails, assert_invalid, assert_mentions};
pub use process::this_program;
pub use waker::poll_with_panicking_waker;
