//! Tiny stand-ins for CANN installs, and a fresh process to load each in.

use std::{
    env::{self, consts::ARCH},
    fs,
    path::PathBuf,
};

pub const ACL: &str = "int aclInit(void) { return 0; } int aclrtSetDevice(void) { return 0; }
    int aclrtGetDeviceCount(unsigned *count) { *count = 8; return 0; }";
pub const HCOMM: &str =
    "int HcclGetRootInfo(void) { return 11; } int HcclCommDestroy(void) { return 0; }";
pub const HCCL: &str = "int HcclAllReduce(void) { return 0; }";

/// A temporary folder that stands for a machine's disk.
pub struct Disk(PathBuf);

impl Disk {
    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.join(relative)
    }

    pub fn show(&self, relative: &str) -> String {
        self.path(relative).display().to_string()
    }

    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Compiles a library that needs others by name and has no run path, as the vendor's are.
    pub fn library(&self, relative: &str, source: &str, needs: &[&str]) {
        self.write("source.c", source);
        self.write(relative, "");
        let output = self.path(relative);
        let target = format!("{ARCH}-unknown-linux-gnu");
        let mut build = cc::Build::new();
        build
            .target(&target)
            .host(&target)
            .opt_level(0)
            .debug(false)
            .cargo_metadata(false);
        let mut command = build.get_compiler().to_command();
        command
            .args([
                "-shared",
                "-nostdlib",
                "-Wl,--no-as-needed",
                "-Werror",
                "-o",
            ])
            .arg(&output);
        command.arg(format!(
            "-Wl,-soname,{}",
            output.file_name().unwrap().display()
        ));
        command.arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include"));
        command
            .arg(self.path("source.c"))
            .args(needs.iter().map(|need| self.path(need)));
        assert!(command.status().unwrap().success(), "{command:?}");
    }

    /// The layout of CANN 8.5 and later, under `root`.
    pub fn toolkit(&self, root: &str) {
        let hcomm = format!("{root}/lib64/libhcomm.so");
        self.library(&format!("{root}/lib64/libacl_rt.so"), ACL, &[]);
        self.library(&hcomm, HCOMM, &[]);
        self.library(&format!("{root}/lib64/libhccl.so"), HCCL, &[&hcomm]);
    }
}

/// Runs `prepare` here, then `check` in a new process, since a library cannot be unloaded.
/// `test` is the caller's name, and `variables` are set to paths on the disk.
pub fn isolated(
    test: &str,
    variables: &[(&str, &str)],
    prepare: impl FnOnce(&Disk),
    check: impl FnOnce(&Disk),
) {
    const DISK: &str = "CANN_SYS_TEST_DISK";
    if let Some(root) = env::var_os(DISK) {
        return check(&Disk(root.into()));
    }
    let root = tempfile::tempdir().unwrap();
    let disk = Disk(root.path().into());
    prepare(&disk);

    let mut child = test_support::this_program();
    child
        .args(["--exact", test])
        .env(DISK, root.path())
        .env("HOME", root.path());
    for name in [
        "ASCEND_HOME_PATH",
        "ASCEND_TOOLKIT_HOME",
        "ATB_HOME_PATH",
        "LD_LIBRARY_PATH",
    ] {
        child.env_remove(name);
    }
    child.envs(
        variables
            .iter()
            .map(|(name, relative)| (name, disk.path(relative))),
    );
    let output = child.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        report.contains("ok. 1 passed"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
