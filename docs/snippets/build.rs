//! Lists every page, so that a new one cannot be forgotten.

use std::{
    env,
    fmt::Write,
    fs,
    path::{self, PathBuf},
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=..");
    let mut pages = vec![path::absolute("../../README.md")?];
    for entry in fs::read_dir("..")? {
        pages.push(path::absolute(entry?.path())?);
    }
    let mut source = String::new();
    for page in pages
        .iter()
        .filter(|page| page.extension() == Some("md".as_ref()))
    {
        let name = page.file_stem().unwrap_or_default().to_string_lossy();
        let name = name.to_lowercase().replace('-', "_");
        writeln!(source, "#[doc = include_str!({page:?})] mod r#{name} {{}}")?;
    }
    Ok(fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("pages.rs"),
        source,
    )?)
}
