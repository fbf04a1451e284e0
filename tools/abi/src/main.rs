//! Generates cann-sys's bindings, and holds its header to the vendor's ABI. See docs/abi.md.

mod generate;
mod headers;
mod measured;
mod model;

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use anyhow::{Result, bail, ensure};

use generate::Header;
use measured::Measured;
use model::{Abi, Comparison};

const USAGE: &str = "usage: hccl-abi generate CANN_SYS_DIR
       hccl-abi check CANN_SYS_DIR WHEEL_INCLUDE_DIR ABI_JSON";

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["generate", sys] => {
            let header = Header::read(&Path::new(sys).join("include"))?;
            Ok(fs::write(
                Path::new(sys).join("src/bindings.rs"),
                header.bindings(),
            )?)
        }
        ["check", sys, wheel, measured] => check(sys.as_ref(), wheel.as_ref(), measured.as_ref()),
        _ => bail!(USAGE),
    }
}

fn check(sys: &Path, wheel: &Path, measured: &Path) -> Result<()> {
    let header = Header::read(&sys.join("include"))?;
    let ours = headers::ours(&header);
    let measured = Measured::read(measured)?;
    let mut sources = vec![("wheel".to_owned(), headers::wheel(wheel, &header)?, false)];
    for release in &measured.releases {
        let is_older = Some(release) != measured.releases.last();
        sources.push((release.clone(), measured.abi(release), is_older));
    }

    let mut problems = Vec::new();
    let mut covered = BTreeSet::new();
    for (source, theirs, is_older) in &sources {
        let comparison = Comparison::new(&ours, theirs, *is_older);
        let counts = kinds(&ours).map(|(kind, names)| {
            let count = names
                .iter()
                .filter(|name| comparison.shared.contains(**name))
                .count();
            if count == 0 {
                problems.push(format!("{source}: shares no {kind} with our header"));
            }
            format!("{count} of {} {kind}", names.len())
        });
        println!("{source}: compared {}", counts.join(", "));
        problems.extend(
            comparison
                .differences
                .iter()
                .map(|how| format!("{source}: {how}")),
        );
        covered.extend(comparison.shared);
    }
    for (kind, names) in kinds(&ours) {
        let rest: Vec<_> = names
            .into_iter()
            .filter(|name| !covered.contains(*name))
            .collect();
        println!(
            "{} {kind} that no source covers: {}",
            rest.len(),
            rest.join(" ")
        );
    }

    if fs::read_to_string(sys.join("src/bindings.rs"))? != header.bindings() {
        problems.push("bindings.rs is not what the header generates: regenerate it".into());
    }
    ensure!(
        problems.is_empty(),
        "the ABI gate failed\n{}",
        problems.join("\n")
    );
    Ok(())
}

fn kinds(abi: &Abi) -> [(&'static str, Vec<&str>); 3] {
    [
        (
            "functions",
            abi.functions.keys().map(String::as_str).collect(),
        ),
        ("structs", abi.structs.keys().map(String::as_str).collect()),
        ("values", abi.values.keys().map(String::as_str).collect()),
    ]
}
