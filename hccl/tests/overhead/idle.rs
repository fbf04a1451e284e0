//! Compiles `idle.c`, and makes it this process's CANN.

use std::{env::consts::ARCH, os::unix::fs::symlink};

use hccl::{Runtime, RuntimeConfig};

/// `flags` go to the C compiler.
pub fn load(flags: &[&str]) -> &'static Runtime {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join("libacl_rt.so");
    let target = format!("{ARCH}-unknown-linux-gnu");
    let mut build = cc::Build::new();
    build
        .target(&target)
        .host(&target)
        .opt_level(2)
        .debug(false);
    build.warnings(false).cargo_metadata(false);
    let mut command = build.get_compiler().to_command();
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(flags);
    command.args([
        "-shared",
        "-I../cann-sys/include",
        "tests/overhead/idle.c",
        "-o",
    ]);
    assert!(
        command.arg(&library).status().unwrap().success(),
        "{command:?}"
    );
    symlink(library, folder.path().join("libhccl.so")).unwrap();
    Runtime::init(&RuntimeConfig::new().with_cann_dir(folder.path())).unwrap()
}
