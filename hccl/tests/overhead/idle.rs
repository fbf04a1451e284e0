//! Compiles `idle.c`, and makes it this process's CANN.

use std::{
    env::consts::ARCH,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    thread,
};

use hccl::{
    Runtime, RuntimeConfig,
    operator::{Tensor, TensorMut},
};

hccl::operators! {
    // SAFETY: this is the signature in `idle.c`, which touches no tensor.
    unsafe extern "aclnn" {
        pub fn matmul(a: Tensor, b: Tensor, out: TensorMut, math: i8) = "aclnnMatmul";
    }
}

/// Compiles `source`, a path within this package, to the shared library `name` in `folder`.
pub fn compile(source: &str, flags: &[&str], folder: &Path, name: &str) -> PathBuf {
    let library = folder.join(name);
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
    command.args(["-shared", "-I../cann-sys/include", source]);
    command.arg(format!("-Wl,-soname,{name}"));
    command.arg("-o").arg(&library);
    assert!(command.status().unwrap().success(), "{command:?}");
    library
}

/// `flags` go to the C compiler.
pub fn load(flags: &[&str]) -> &'static Runtime {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let folder = folder.path();
    let library = compile("tests/overhead/idle.c", flags, folder, "libacl_rt.so");
    for name in ["libhccl.so", "libnnopbase.so", "libopapi.so"] {
        symlink(&library, folder.join(name)).unwrap();
    }
    let runtime = Runtime::init(&RuntimeConfig::new().with_cann_dir(folder)).unwrap();
    // A thread serves one device, so this must not be the caller's.
    let opening = thread::spawn(open_operator_libraries);
    opening.join().unwrap().unwrap();
    runtime
}

/// They are opened at the first call, which must come before their folder is removed.
fn open_operator_libraries() -> hccl::Result<()> {
    let stream = hccl::Device::new(31)?.new_stream()?;
    let x = stream.alloc::<f32>(1)?;
    let mut y = stream.alloc::<f32>(1)?;
    let x = Tensor::new(&x, &[1, 1])?;
    matmul(&stream, x, x, TensorMut::new(&mut y, &[1, 1])?, 0)
}
