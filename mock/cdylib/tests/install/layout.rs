//! What `mock/install` lays out, and what it refuses.

use std::fs;

use tempfile::TempDir;

use crate::{Install, fails, installer, succeeds, tool};

impl Install {
    fn libraries(&self) -> String {
        let entries = ["lib64", "lib"].map(|folder| fs::read_dir(self.path(folder)).unwrap());
        let names = entries
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.retain(|name| name != "libhccl_mock.so");
        names.sort();
        names.join(" ").replace("lib", "").replace(".so", "")
    }

    fn exports(&self, library: &str, symbol: &str) -> bool {
        let table = succeeds(
            tool("nm")
                .args(["-D", "--defined-only"])
                .arg(self.path(library)),
        );
        table
            .lines()
            .any(|line| line.ends_with(&format!(" T {symbol}")))
    }
}

#[test]
fn each_release_replaces_the_last_with_its_own_files_and_symbols() {
    let install = Install::new(None);
    assert_eq!(
        install.libraries(),
        "acl_op_compiler acl_rt acl_tdt_channel ascendcl ge_runner graph hccd hccl hcomm lcal mki \
         msprofiler nnopbase opapi opapi_math opapi_nn profapi runtime"
    );
    assert!(install.exports("lib64/libhcomm.so", "HcclCommGetStatus"));
    assert!(install.exports("lib/liblcal.so", "_ZN4Lcal4LcclD1Ev"));
    assert!(!install.exports("lib64/libhccl.so", "aclrtMalloc"));

    install.again(Some("8.1.rc1"));
    assert_eq!(
        install.libraries(),
        "ascendcl hccd hccl lcal mki msprofiler nnopbase opapi"
    );
    assert!(install.exports("lib64/libhccl.so", "HcclCommDestroy"));
    assert!(!install.exports("lib64/libhccl.so", "HcclAlltoAllVC"));
    assert!(!install.exports("lib64/libascendcl.so", "aclrtLaunchHostFunc"));

    install.again(Some("8.5.0"));
    assert_eq!(
        install.libraries(),
        "acl_op_compiler acl_rt acl_tdt_channel ascendcl ge_runner graph hccl hcomm lcal mki \
         msprofiler nnopbase opapi opapi_math opapi_nn profapi runtime"
    );
    assert!(install.exports("lib64/libopapi_nn.so", "aclnnMatmul"));
    assert!(!install.exports("lib64/libopapi_math.so", "aclnnMatmul"));
    assert!(install.exports("lib64/libhcomm.so", "HcclBatchPut"));
    assert!(!install.exports("lib64/libhcomm.so", "HcclGroupStart"));
    assert!(!install.exports("lib64/libhccl.so", "HcclCommDestroy"));
    assert!(!install.path("runtime/version.info").exists());
    assert!(!install.exports("lib64/libhccl.so", "HcclBarrier"));

    install.again(Some("9.1.0"));
    assert!(install.exports("lib64/libhccl.so", "HcclBarrier"));
    assert!(install.exports("lib64/libhcomm.so", "HcclBarrier"));
    assert!(install.exports("lib64/libhcomm.so", "HcclCommGetStatus"));
}

#[test]
fn on_9_1_the_barrier_of_libhccl_needs_libhcomm_loaded_after_it() {
    let install = Install::new(Some("9.1.0"));
    let script = "import ctypes, sys
loaded = {name: ctypes.CDLL(f'./lib{name}.so', ctypes.RTLD_GLOBAL) for name in sys.argv[1:]}
print(loaded['hccl'].HcclBarrier(None, None))";
    let code = |order: [&str; 2]| {
        let mut python = tool("python3");
        python.args(["-c", script]).args(order);
        succeeds(python.current_dir(install.path("lib64")))
    };
    // A null pointer is found only once the call has reached libhcomm.
    assert_eq!(code(["hccl", "hcomm"]), "2\n");
    assert_eq!(code(["hcomm", "hccl"]), "5\n");
}

#[test]
fn calls_that_are_only_linked_fail_and_say_why() {
    let install = Install::new(None);
    let script = "import ctypes
acl, compiler = ctypes.CDLL('./libacl_rt.so'), ctypes.CDLL('./libacl_op_compiler.so')
acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
def show(result): print(result, (acl.aclGetRecentErrMsg() or b'-').decode().split(';')[0])
show(acl.aclrtMemcpyBatch())
show(acl.rtStreamGetSqid())
show(acl.aclCreateDataBuffer())
show(acl.MsprofRegisterCallback())
show(compiler.aclopCompileAndExecute(b'Erf') + acl.aclDestroyDataBuffer(None))";
    let mut python = tool("python3");
    python.args(["-c", script]);
    assert_eq!(
        succeeds(python.current_dir(install.path("lib64"))),
        "207000 aclrtMemcpyBatch: the mock does not model this call
207000 rtStreamGetSqid: the mock does not model this call
0 aclCreateDataBuffer: the mock does not model this call
0 -
207000 aclopCompileAndExecute: the mock has no operator Erf
"
    );
}

#[test]
fn set_env_follows_a_moved_install() {
    let install = Install::new(None);
    let moved = install.scratch.path().join("new home");
    fs::rename(&install.root, &moved).unwrap();
    let script =
        r#". "new home/set_env.sh"; echo "$ASCEND_HOME_PATH|$ATB_HOME_PATH|$LD_LIBRARY_PATH""#;
    let mut shell = tool("bash");
    shell
        .args(["-uc", script])
        .current_dir(install.scratch.path());
    let root = moved.canonicalize().unwrap().display().to_string();
    assert_eq!(
        succeeds(shell.env_remove("LD_LIBRARY_PATH")),
        format!("{root}|{root}|{root}/lib64:{root}/lib\n")
    );
}

#[test]
fn hccn_tool_gives_each_card_an_address() {
    let install = Install::new(None);
    let ask = |arguments: &str| {
        let mut shell = tool("bash");
        let script = format!(". ./set_env.sh; hccn_tool {arguments}");
        shell.args(["-uc", &script]).current_dir(&install.root);
        shell
    };
    for (card, address) in [
        (0, "198.18.0.1"),
        (10, "198.18.0.11"),
        (1023, "198.18.4.24"),
    ] {
        let answer = succeeds(&mut ask(&format!("-i {card} -ip -g")));
        assert_eq!(answer, format!("ipaddr:{address}\nnetmask:255.255.0.0\n"));
    }
    for other in ["", "-i x -ip -g", "-i 0 -link -g"] {
        fails(&mut ask(other), &["-i CARD -ip -g"]);
    }
}

#[test]
fn a_real_install_is_left_as_it_is() {
    let cann = TempDir::new().unwrap();
    let library = cann.path().join("lib64/libhcomm.so");
    fs::create_dir(cann.path().join("lib64")).unwrap();
    fs::write(&library, "the vendor's").unwrap();
    let clues = [
        "libhcomm.so exists and is not the mock's",
        "nothing was changed",
    ];
    fails(
        installer().arg(cann.path()).args(["--release", "8.1.RC1"]),
        &clues,
    );
    assert_eq!(fs::read_to_string(library).unwrap(), "the vendor's");
    assert_eq!(fs::read_dir(cann.path()).unwrap().count(), 1);
}

#[test]
fn bad_arguments_name_the_remedy() {
    let scratch = TempDir::new().unwrap();
    let dir = scratch.path().join("cann");
    let file = scratch.path().join("file");
    fs::write(&file, "").unwrap();
    fails(&mut installer(), &["mock/install", "<DIR>"]);
    fails(
        installer().arg(&dir).args(["--release", "7.0"]),
        &["7.0", "8.1.RC1, 8.5.0"],
    );
    fails(
        installer().arg(&file),
        &["cannot write in", "name a folder"],
    );
    fails(
        installer().arg(&dir).env("CC", "no-such-cc"),
        &["no-such-cc", "install a C compiler"],
    );
    assert_eq!(fs::read_dir(dir).unwrap().count(), 0);
}
