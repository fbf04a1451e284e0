//! Operators that are found in an install's libraries, and in a package of the user's.

use std::{env, fs, thread};

use hccl::{
    DataType, Device, ErrorKind, Result,
    operator::{Tensor, TensorMut},
};

use crate::{Install, compiler, program, succeeds, tool};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/operator.c");
/// Set in the child process, to what it should find.
const CHILD: &str = "HCCL_TEST_OPERATOR";

hccl::operators! {
    // SAFETY: this is the signature in operator.c, and no tensor holds indices.
    unsafe extern "aclnn" {
        fn wide(
            absent: Option<Tensor>, keys: &[Tensor], lengths: &[i64], heads: i64, scale: f64,
            before: i64, layout: &str, mode: i8, flag: bool, epsilon: f32, to: DataType, axis: i32,
            out: TensorMut,
        ) = "aclnnWide";
    }
}

fn launch(heads: i64) -> Result<Vec<i32>> {
    let stream = Device::new(0)?.new_stream()?;
    let key = stream.upload(&[1])?;
    let mut out = stream.upload(&[1, 2, 3])?;
    wide(
        &stream,
        None,
        &[Tensor::new(&key, &[1])?],
        &[7],
        heads,
        0.125,
        -(1 << 40),
        "BNSD",
        -3,
        true,
        0.5,
        DataType::Bf16,
        -1,
        TensorMut::strided(&mut out, &[2], &[2])?,
    )?;
    stream.download(&out)
}

#[test]
fn a_custom_operator_is_found_and_gets_its_arguments() {
    match env::var(CHILD).as_deref() {
        Ok("works") => {
            assert_eq!(launch(8).unwrap(), [0, 2, 0]);
            return assert_eq!(launch(9).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        Ok(_) => return println!("{:?}", launch(8).unwrap_err()),
        Err(_) => {}
    }
    let install = Install::new(Some("9.0.0"));
    let package = install.scratch.path().join("my operators");
    let library = package.join("op_api/lib/libcust_opapi.so");
    fs::create_dir_all(package.join("op_api/lib")).unwrap();
    let mut build = tool(compiler());
    build
        .args(["-shared", "-fPIC", "-Wall", "-Werror", SOURCE, "-o"])
        .arg(&library);
    build
        .arg("-I")
        .arg(install.path("include"))
        .arg("-L")
        .arg(install.path("lib64"));
    succeeds(build.arg("-lopapi_math"));
    let run = |expected| {
        let mut child = program(env::current_exe().unwrap());
        child.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        child.envs([(CHILD, expected), ("HCCL_RS_BACKEND", "real")]);
        child.env("ASCEND_HOME_PATH", &install.root);
        child.env("LD_LIBRARY_PATH", install.path("lib64"));
        // The vendor's scripts leave an empty entry at the end.
        succeeds(child.env(
            "ASCEND_CUSTOM_OPP_PATH",
            format!("/nowhere:{}:", package.display()),
        ))
    };
    assert!(run("works").contains("1 passed"));
    let fails_with = |clues: [&str; 2]| {
        let said = run("fails");
        assert!(clues.iter().all(|clue| said.contains(clue)), "{said}");
    };
    fs::write(&library, "no library").unwrap();
    fails_with(["Unavailable: aclnnWide", "libcust_opapi.so does not load"]);
    fs::remove_file(&library).unwrap();
    fails_with(["Unsupported: aclnnWide", "stand_in"]);
    fs::remove_file(install.path("lib64/libnnopbase.so")).unwrap();
    fails_with(["has no libnnopbase.so", "operator package"]);
}
