//! The `doctor` subcommand.

mod layout;

use std::process::ExitCode;

use layout::Layout;

/// Say whether the bindings agree with the installed CANN's headers
#[derive(clap::Args)]
pub struct Args {}

pub fn main(_: Args) -> ExitCode {
    let layout = Layout::check();
    println!("layout     {layout}");
    ExitCode::from(u8::from(matches!(layout, Layout::Differs { .. })))
}
