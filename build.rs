//! Measures the installed CANN headers, if there are any, for `hccl-rs doctor` to compare with
//! the bindings. The build never fails for it.

use std::path::{Path, PathBuf};
use std::{env, fs};

const VARIABLES: [&str; 2] = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"];
const DEFAULT_ROOTS: [&str; 2] = [
    "/usr/local/Ascend/cann",
    "/usr/local/Ascend/ascend-toolkit/latest",
];
const HEADERS: [&str; 2] = ["acl/acl.h", "hccl/hccl_types.h"];

macro_rules! items {
    (
        sizes { $($sized:ident),* }
        fields { $($owner:ident { $($field:ident),* })* }
        values { $($enum:ident { $($value:ident),* })* }
    ) => {
        /// Pairs of a C type and a C++ expression over it, in which the type is called `T`.
        fn measurements() -> Vec<(&'static str, String)> {
            let mut all = vec![$((stringify!($sized), "sizeof(T)".to_owned())),*];
            $($(
                // bindgen appends an underscore to Rust's keywords.
                let field = stringify!($field).trim_end_matches('_');
                all.push((stringify!($owner), format!("offsetof(T, {field})")));
                all.push((stringify!($owner), format!("sizeof(T::{field})")));
            )*)*
            $($(all.push((stringify!($enum), format!("T::{}", stringify!($value))));)*)*
            all
        }
    };
}
include!("src/doctor/layout/items.rs");

fn main() {
    println!("cargo::rustc-check-cfg=cfg(layout_probe)");
    for name in VARIABLES {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let roots = VARIABLES
        .iter()
        .filter_map(env::var_os)
        .chain(DEFAULT_ROOTS.map(Into::into));
    // The mock's headers are the source of the bindings, so they would prove nothing.
    let mut includes = roots
        .map(|root| PathBuf::from(root).join("include"))
        .filter(|dir| !dir.join("cann/mock.h").exists());
    let Some(include) = includes.find(|dir| HEADERS.iter().all(|name| dir.join(name).is_file()))
    else {
        return;
    };
    for name in HEADERS {
        println!("cargo::rerun-if-changed={}", include.join(name).display());
    }
    println!(
        "cargo::rustc-env=LAYOUT_PROBE_HEADERS={}",
        include.display()
    );
    match compile(&include) {
        Ok(()) => println!("cargo::rustc-cfg=layout_probe"),
        Err(error) => println!("cargo::warning=doctor cannot check layouts: {error}"),
    }
}

fn compile(include: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let source = Path::new(&env::var("OUT_DIR")?).join("layout_probe.cpp");
    fs::write(&source, probe())?;
    // The vendor's headers compile only as C++, but a table of numbers needs no C++ runtime.
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++14")
        .warnings(false);
    Ok(build
        .include(include)
        .file(source)
        .try_compile("layout_probe")?)
}

/// Older releases lack some fields and values, so each expression sits in a template that gives
/// way to one that returns -1.
fn probe() -> String {
    let mut text = String::from("#include <stddef.h>\n#include <stdint.h>\n");
    text.extend(HEADERS.map(|name| format!("#include <{name}>\n")));
    let mut table = String::new();
    for (index, (ty, expression)) in measurements().iter().enumerate() {
        text += &format!(
            "template <class T, int64_t N = {expression}> constexpr int64_t item{index}(int) {{ return N; }}\n\
             template <class T> constexpr int64_t item{index}(...) {{ return -1; }}\n"
        );
        table += &format!("    item{index}<{ty}>(0),\n");
    }
    text + &format!("extern \"C\" const int64_t hccl_rs_layout_probe[] = {{\n{table}}};\n")
}
