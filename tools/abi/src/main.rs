//! Generates cann-sys's bindings from its header.

mod generate;

use std::path::Path;

fn main() -> anyhow::Result<()> {
    let sys = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../cann-sys");
    let text = generate::bindings(&sys.join("include"))?;
    Ok(std::fs::write(sys.join("src/bindings.rs"), text)?)
}
