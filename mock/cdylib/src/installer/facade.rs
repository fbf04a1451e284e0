//! The libraries with the vendor's names. Each only forwards its calls to `libhccl_mock.so`.

use std::{env, fs, path::Path, process::Command};

use cann_sys::Library::{self, *};
use hccl_mock::internal::InstalledRelease;

use crate::{
    Result, at,
    link_only::{self, Home},
};

/// The library that does the work, under an install's root.
pub const CORE: &str = "lib64/libhccl_mock.so";
const RUNTIME: &str = "lib64/libruntime.so";
const PROFILER_REPORTS: &str = "lib64/libprofapi.so";

const JUMP: &str = if cfg!(target_arch = "aarch64") {
    "b"
} else {
    "jmp"
};

/// libhccl's `HcclBarrier`. Except on Ascend 950, the vendor's passes the call on to the next
/// library, and so fails if libhcomm comes before libhccl in the search order.
const OWN_BARRIER: &str = r#"#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
typedef int Barrier(void *, void *);
Barrier HcclBarrier, hccl_mock_HcclBarrier;
const char *hccl_mock_aclrtGetSocName(void);
int HcclBarrier(void *comm, void *stream) {
    enum { NOT_SUPPORT = 5 };
    const char *chip = hccl_mock_aclrtGetSocName();
    if (!chip || strstr(chip, "Ascend950") == chip) return hccl_mock_HcclBarrier(comm, stream);
    Barrier *next = (Barrier *)dlsym(RTLD_NEXT, "HcclBarrier");
    return next && next != HcclBarrier ? next(comm, stream) : NOT_SUPPORT;
}
"#;

macro_rules! functions {
    ($([$library:ident] $name:ident = $symbol:literal $params:tt -> $ret:ty;)*) => {
        const FUNCTIONS: &[(Library, &str, &str)] = &[$(($library, stringify!($name), $symbol)),*];
    };
}
cann_sys::for_each_function!(functions);

pub struct Facade {
    /// The path, relative to the install's root.
    pub path: &'static str,
    holds: &'static [Library],
    /// Which of their functions it has.
    picks: fn(&str) -> bool,
    link_only: &'static [Home],
    /// The libraries that it links to, as the vendor's does, because `dlsym` also searches those.
    needs: &'static [&'static str],
}

/// The libraries of a release, or of all, each after those that it needs.
pub fn all(release: Option<InstalledRelease>) -> Vec<Facade> {
    let facade = |path, holds, needs| Facade {
        path,
        holds,
        picks: |_| true,
        link_only: &[],
        needs,
    };
    let operators = |path, picks| Facade {
        picks,
        ..facade(path, &[Opapi], &["lib64/libnnopbase.so"])
    };
    let unmodelled = |path, link_only| Facade {
        link_only,
        ..facade(path, &[], &[])
    };
    let acl = |path, link_only| Facade {
        link_only,
        ..facade(path, &[Acl, Mock], &[RUNTIME, PROFILER_REPORTS])
    };
    let mut all = vec![
        facade("lib64/libmsprofiler.so", &[Profiler], &[]),
        facade("lib64/libnnopbase.so", &[Nnopbase], &[]),
        operators("lib64/libopapi.so", |_| true),
        facade("lib/libmki.so", &[], &[]),
        facade("lib/liblcal.so", &[Lcal], &["lib/libmki.so"]),
    ];
    if release.is_none_or(InstalledRelease::is_split) {
        all.extend([
            unmodelled(RUNTIME, &[Home::Runtime]),
            unmodelled(PROFILER_REPORTS, &[Home::ProfilerReports]),
            unmodelled("lib64/libacl_tdt_channel.so", &[]),
            unmodelled("lib64/libge_runner.so", &[]),
            unmodelled("lib64/libgraph.so", &[]),
            acl("lib64/libacl_rt.so", &[Home::AclRuntime]),
            acl("lib64/libascendcl.so", &[Home::AclRuntime, Home::AclModels]),
            Facade {
                needs: &["lib64/libascendcl.so"],
                ..unmodelled("lib64/libacl_op_compiler.so", &[Home::OpCompiler])
            },
            facade("lib64/libhcomm.so", &[Hcomm], &[]),
            facade("lib64/libhccl.so", &[Hccl], &["lib64/libhcomm.so"]),
            operators("lib64/libopapi_math.so", |name| !name.contains("Matmul")),
            operators("lib64/libopapi_nn.so", |name| name.contains("Matmul")),
        ]);
    } else {
        // We have no headers of 8.1.RC1 that show which link-only calls it has.
        all.extend([
            facade("lib64/libascendcl.so", &[Acl, Mock], &[]),
            facade("lib64/libhccl.so", &[Hccl, Hcomm], &[]),
        ]);
    }
    if release.is_none_or(|release| release.exports(Hccd, "HcclInitComm")) {
        all.push(facade("lib64/libhccd.so", &[Hccd], &[]));
    }
    all
}

impl Facade {
    fn source(&self, release: Option<InstalledRelease>) -> String {
        let mut source = String::new();
        if self.holds.contains(&Hccl) && release.is_some_and(InstalledRelease::has_two_barriers) {
            source += OWN_BARRIER;
        }
        for &(library, name, symbol) in FUNCTIONS {
            if self.holds.contains(&library)
                && (self.picks)(name)
                && release.is_none_or(|e| e.exports(library, name))
            {
                source += &format!(
                    "__asm__(\".text\\n.p2align 3\\n.globl {symbol}\\n.type {symbol}, %function\\n\
                     {symbol}: {JUMP} hccl_mock_{symbol}\\n.size {symbol}, . - {symbol}\");\n"
                );
            }
        }
        source += &link_only::source(self.link_only);
        if let Some(name) = release.map(InstalledRelease::name) {
            source += &format!(
                "void hccl_mock_installed_as(const char *);\n\
                 __attribute__((constructor)) static void announce(void) {{\n\
                 hccl_mock_installed_as(\"{name}\");\n}}\n"
            );
        }
        source
    }

    /// Builds the library under `root`, which holds what it needs.
    pub fn build(&self, root: &Path, release: Option<InstalledRelease>) -> Result {
        let source = root.join("facade.c");
        fs::write(&source, self.source(release)).map_err(at(&source))?;
        let compiler = env::var("CC").ok().filter(|cc| !cc.trim().is_empty());
        let compiler = compiler.as_deref().unwrap_or("cc");
        let mut words = compiler.split_whitespace();
        let name = |path: &'static str| path.rsplit('/').next().unwrap_or(path);
        let output = Command::new(words.next().unwrap_or(compiler))
            .args(words)
            .current_dir(root)
            .args(["-shared", "-fPIC", "facade.c", "-o", self.path])
            .arg(format!("-Wl,-soname,{}", name(self.path)))
            // Never unload it: the mock's threads still run after a `dlclose`.
            .arg("-Wl,-z,nodelete,-rpath,$ORIGIN:$ORIGIN/../lib64,--no-as-needed")
            .args(["-Llib64", "-Llib", "-ldl"])
            .args(
                self.needs
                    .iter()
                    .chain(&[CORE])
                    .map(|path| format!("-l:{}", name(path))),
            )
            .output()
            .map_err(|error| {
                format!("cannot run {compiler}: {error}; install a C compiler, or name one in CC")
            })?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(format!("{compiler} could not build {}: {said}", self.path));
        }
        fs::remove_file(&source).map_err(at(&source))
    }
}
