//! Programs in other languages, which know the mock only as CANN's libraries.

use std::process::Command;

use crate::{Install, compiler, fails, program, succeeds, tool};

const CLIENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");
const SUCCESS: &str = "3 ranks agree\n";

impl Install {
    /// Builds the C client as the vendor's makefiles build theirs.
    fn client(&self, language: &[&str], acl: &str) -> impl Fn() -> Command + use<> {
        let client = self.scratch.path().join("client");
        let libraries = self.path("lib64");
        let mut build = tool(compiler());
        build.args(language).args(["-Wall", "-Wextra", "-Werror"]);
        build
            .arg(format!("{CLIENTS}/client.c"))
            .arg("-o")
            .arg(&client);
        build
            .arg("-I")
            .arg(self.path("include"))
            .arg("-L")
            .arg(&libraries);
        succeeds(build.args(["-Wl,-z,now,--copy-dt-needed-entries", "-lhccl", acl]));
        move || {
            let mut command = program(&client);
            command
                .env("LD_LIBRARY_PATH", &libraries)
                .env("HCCL_MOCK_TIMEOUT_MS", "60000");
            command
        }
    }
}

#[test]
fn c_runs_a_process_per_rank() {
    let install = Install::new(None);
    let client = install.client(&["-std=gnu99"], "-lacl_rt");
    assert_eq!(succeeds(&mut client()), SUCCESS);
    assert_eq!(
        succeeds(client().env("HCCL_MOCK_SOC", "Ascend950")),
        SUCCESS
    );
    let clues = [
        "aclInit(NULL): 100000",
        "HCCL_MOCK_DEVICES=many: set it to a whole number",
    ];
    fails(client().env("HCCL_MOCK_DEVICES", "many"), &clues);
    let fault = "fail call=HcclAllReduce rank=1 code=19";
    fails(
        client().env("HCCL_MOCK_FAULT", fault),
        &["): 19: HcclAllReduce"],
    );
}

#[test]
fn cpp_runs_on_the_oldest_layout() {
    let install = Install::new(Some("8.1.RC1"));
    let client = install.client(&["-x", "c++", "-fno-exceptions"], "-lascendcl");
    assert_eq!(succeeds(&mut client()), SUCCESS);
    let clues = ["installed as 8.1.RC1", "--release 9.0.0"];
    fails(client().env("HCCL_MOCK_RELEASE", "9.0.0"), &clues);
}

#[test]
fn python_runs_a_thread_per_rank() {
    let install = Install::new(None);
    let mut python = tool("timeout");
    python.args(["120", "python3", &format!("{CLIENTS}/client.py")]);
    assert_eq!(
        succeeds(python.env("ASCEND_HOME_PATH", &install.root)),
        SUCCESS
    );
}
