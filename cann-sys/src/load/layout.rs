//! Where the vendor's installers put things.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

/// The file names that one library has had, newest first.
pub(super) type Names = &'static [&'static str];

pub(super) const ACL: Names = &["libacl_rt.so", "libascendcl.so"];
pub(super) const HCCL: Names = &["libhccl.so"];
pub(super) const HCOMM: Names = &["libhcomm.so"];
pub(super) const HCCD: Names = &["libhccd.so"];
pub(super) const LCAL: Names = &["liblcal.so"];
pub(super) const MKI: Names = &["libmki.so"];
pub(super) const NNOPBASE: Names = &["libnnopbase.so"];
/// The libraries of operators, in the order in which they are searched. Before 8.5 there is only
/// the last.
pub(super) const OPAPI: [Names; 7] = [
    &["libopapi_math.so"],
    &["libopapi_nn.so"],
    &["libopapi_cv.so"],
    &["libopapi_transformer.so"],
    &["libopapi_oam.so"],
    &["libopapi_legacy.so"],
    &["libopapi.so"],
];
/// Under a package of custom operators.
pub(super) const CUSTOM_OPAPI: &str = "op_api/lib/libcust_opapi.so";
pub(super) const DRIVER: &str = "libascend_hal.so";

/// Files, relative to `/`, that only a machine with the Ascend driver has.
pub(super) const DRIVER_SIGNS: [&str; 3] = [
    "dev/davinci_manager",
    "etc/ascend_install.info",
    "usr/local/Ascend/driver",
];

/// A set of libraries that is installed and loaded as one.
#[derive(Debug)]
pub(super) struct Product {
    pub name: &'static str,
    /// A folder that holds any of these is an install, if perhaps a broken one.
    pub libraries: &'static [Names],
    /// The variables that name a root.
    pub variables: &'static [&'static str],
    /// Default roots, under `/usr/local/Ascend` and `~/Ascend`.
    pub roots: &'static [&'static str],
    /// Where the libraries may be, under a root.
    pub folders: &'static [&'static str],
    /// The symbols without which nothing works.
    pub required: &'static [&'static str],
    /// What to do when a library is missing.
    pub remedy: &'static str,
}

pub(super) const CANN: Product = Product {
    name: "CANN",
    libraries: &[ACL, HCCL, HCOMM],
    variables: &["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"],
    roots: &["cann", "ascend-toolkit/latest"],
    folders: &["lib64", ""],
    required: &[
        "aclInit",
        "aclrtGetDeviceCount",
        "aclrtSetDevice",
        "HcclGetRootInfo",
        "HcclCommDestroy",
    ],
    remedy: "Install the CANN toolkit (8.1 or later) with its HCCL package, and source its \
             set_env.sh, which sets ASCEND_HOME_PATH and LD_LIBRARY_PATH",
};

pub(super) const MESSAGING: Product = Product {
    name: "HCCL's tagged messaging",
    libraries: &[HCCD],
    required: &["HcclInitComm", "HcclFinalizeComm"],
    remedy: "CANN 8.5 and later build libhccd.so for the device only: use another transport",
    ..CANN
};

pub(super) const OPERATORS: Product = Product {
    name: "CANN's operators",
    libraries: &[NNOPBASE],
    required: &[
        "aclCreateTensor",
        "aclDestroyTensor",
        "aclDestroyAclOpExecutor",
    ],
    remedy: "Install the operator package for your chip, and source CANN's set_env.sh. For an \
             operator of your own, name its package in ASCEND_CUSTOM_OPP_PATH",
    ..CANN
};

pub(super) const LCCL: Product = Product {
    name: "LCCL",
    libraries: &[LCAL],
    variables: &["ATB_HOME_PATH"],
    roots: &["nnal/atb"],
    folders: &[
        "lib",
        "",
        "cxx_abi_1/lib",
        "cxx_abi_0/lib",
        "latest/atb/cxx_abi_1/lib",
        "latest/atb/cxx_abi_0/lib",
    ],
    required: &["LcclAllReduce", "LcclCommDestroy"],
    remedy: "Install ATB (the NNAL package, 8.1 or later) and source nnal/atb/set_env.sh, which \
             sets ATB_HOME_PATH",
};

/// Under a root: from 8.5, and before.
const VERSION_FILES: [&str; 2] = ["share/info/runtime/version.info", "runtime/version.info"];

/// Whether `library` is in a folder of link-time dummies, such as `devlib/linux/aarch64`.
pub(super) fn is_dummy(library: &Path) -> bool {
    let is_any = |part: &OsStr, names: &[&str]| names.iter().any(|name| part == *name);
    let in_dummy_folder = |path: &Path| {
        let mut folders = path.iter().rev().skip(1);
        folders
            .find(|part| !is_any(part, &["linux", "minios", "device", "x86_64", "aarch64"]))
            .is_some_and(|part| is_any(part, &["devlib", "stub"]))
    };
    in_dummy_folder(library)
        || library
            .canonicalize()
            .is_ok_and(|real| in_dummy_folder(&real))
}

/// The install that holds `folder`: `ROOT/lib64`, or one such as `ROOT/aarch64-linux/lib64`.
pub(super) fn root(folder: &Path) -> Option<PathBuf> {
    let is_root = |root: &&Path| VERSION_FILES.iter().any(|file| root.join(file).is_file());
    let by_name = || {
        folder
            .parent()
            .filter(|_| folder.ends_with("lib64") || folder.ends_with("lib"))
    };
    folder
        .ancestors()
        .skip(1)
        .take(2)
        .find(is_root)
        .or_else(by_name)
        .map(Path::to_path_buf)
}

/// The script that sets up `root`'s environment. Before 8.5 it is one level up.
pub(super) fn set_env_script(root: &Path) -> Option<PathBuf> {
    root.ancestors()
        .take(2)
        .map(|dir| dir.join("set_env.sh"))
        .find(|script| script.is_file())
}

/// The release that `root`'s `version.info` names.
pub(super) fn release(root: &Path) -> Option<String> {
    let text = VERSION_FILES
        .iter()
        .find_map(|file| fs::read_to_string(root.join(file)).ok())?;
    // Before 8.5, `Version` is an internal number (7.7.0.1.238) and `version_dir` the release.
    // From 8.5, `Version` is the release and `version_dir` a folder's name.
    ["version_dir=", "Version="].iter().find_map(|key| {
        let value = text.lines().find_map(|line| line.strip_prefix(key))?.trim();
        value
            .starts_with(|first: char| first.is_ascii_digit())
            .then(|| value.to_owned())
    })
}
