//! Lays the mock out as a CANN install. `mock/install` builds and runs this.

mod facade;
mod link_only;

use std::{
    env, fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;
use hccl_mock::internal::InstalledRelease;

type Result<T = ()> = std::result::Result<T, String>;

const HEADERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../cann-sys/include");

/// The vendor's headers that programs include, and ours that stand in for each.
const ALIASES: &[(&str, &[&str])] = &[
    ("acl/acl.h", &["acl"]),
    ("acl/acl_base.h", &["acl"]),
    ("acl/acl_prof.h", &["acl", "profiler"]),
    ("acl/acl_rt.h", &["acl"]),
    ("aclnn/acl_meta.h", &["nnopbase"]),
    ("aclnnop/aclnn_add.h", &["opapi"]),
    ("aclnnop/aclnn_cast.h", &["opapi"]),
    ("aclnnop/aclnn_cat.h", &["opapi"]),
    ("aclnnop/aclnn_constant_pad_nd.h", &["opapi"]),
    ("aclnnop/aclnn_copy.h", &["opapi"]),
    ("aclnnop/aclnn_div.h", &["opapi"]),
    ("aclnnop/aclnn_fill_scalar.h", &["opapi"]),
    ("aclnnop/aclnn_fill_tensor.h", &["opapi"]),
    ("aclnnop/aclnn_gt_tensor.h", &["opapi"]),
    ("aclnnop/aclnn_matmul.h", &["opapi"]),
    ("aclnnop/aclnn_mul.h", &["opapi"]),
    ("aclnnop/aclnn_ones.h", &["opapi"]),
    ("aclnnop/aclnn_reduce_sum.h", &["opapi"]),
    ("aclnnop/aclnn_zero.h", &["opapi"]),
    ("hccl/hccl.h", &["acl", "hccl", "hcomm"]),
    ("hccl/hccl_comm.h", &["acl", "hcomm"]),
    ("hccl/hccl_types.h", &["hccl_types"]),
    ("lcal_api.h", &["lcal"]),
];

const VERSION_FILE: &str = "share/info/runtime/version.info";
const VERSION_FILE_8_1: &str = "runtime/version.info";

/// torch_npu demands these folders. Each holds a file, since archives and wheels drop empty ones.
const PLACEHOLDERS: [&str; 3] = ["compiler/README", "opp/README", "runtime/README"];

const HCCN_TOOL: &str = "bin/hccn_tool";

/// The text of `set_env.sh`. It finds its own folder, so that the install can be moved.
const SET_ENV: &str = r#"# Source this from bash or zsh, and programs use the mock in this folder.
ASCEND_HOME_PATH=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE:-$0}")" && pwd)
export ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH" ATB_HOME_PATH="$ASCEND_HOME_PATH"
export ASCEND_OPP_PATH="$ASCEND_HOME_PATH/opp" PATH="$ASCEND_HOME_PATH/bin:$PATH"
LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64:$LD_LIBRARY_PATH"
"#;

/// Builds the mock and lays it out as a CANN and ATB install, with C headers and a set_env.sh.
#[derive(Parser)]
#[command(name = "mock/install", bin_name = "mock/install")]
struct Arguments {
    /// The install's root, for ASCEND_HOME_PATH and ATB_HOME_PATH. An earlier mock there is
    /// replaced
    dir: PathBuf,
    /// Have only the files and symbols of this CANN release, and behave as it does: 8.1.RC1,
    /// 8.5.0, 9.0.0, 9.1.0 or master [default: every file and symbol]
    #[arg(long, value_name = "R", value_parser = InstalledRelease::parse)]
    release: Option<InstalledRelease>,
    /// Use an unoptimised build, which is quicker to make and much slower to run
    #[arg(long)]
    debug: bool,
}

fn main() -> ExitCode {
    let Arguments { dir, release, .. } = Arguments::parse();
    if let Err(problem) = install(&dir, release) {
        eprintln!("mock/install: {problem}");
        return ExitCode::FAILURE;
    }
    println!(
        "The mock is in {}; source the set_env.sh there.",
        dir.display()
    );
    ExitCode::SUCCESS
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}

/// The files that an install consists of, or may have consisted of, apart from headers.
fn owned_files() -> impl Iterator<Item = &'static str> {
    let libraries = facade::all(None).into_iter().map(|facade| facade.path);
    let others = [VERSION_FILE, VERSION_FILE_8_1, HCCN_TOOL, "set_env.sh"];
    libraries.chain(others).chain(PLACEHOLDERS)
}

fn install(dir: &Path, release: Option<InstalledRelease>) -> Result {
    let staged = fs::create_dir_all(dir).and_then(|()| tempfile::tempdir_in(dir));
    let staged = staged.map_err(|error| {
        format!(
            "cannot write in {}: {error}; name a folder that you may write to",
            dir.display()
        )
    })?;
    let files = stage(staged.path(), release)?;
    let mut in_the_way = owned_files().map(PathBuf::from).chain(files.clone());
    if !dir.join(facade::CORE).exists()
        && let Some(file) = in_the_way.find(|file| dir.join(file).symlink_metadata().is_ok())
    {
        return Err(format!(
            "{} exists and is not the mock's, so nothing was changed; name a folder of its own",
            dir.join(file).display()
        ));
    }
    // Files are replaced by renaming, so that a running program keeps the libraries that it has
    // mapped.
    for file in &files {
        let to = dir.join(file);
        make_parent(&to)?;
        fs::rename(staged.path().join(file), &to).map_err(at(&to))?;
    }
    for file in owned_files().filter(|file| !files.contains(&file.into())) {
        let stale = dir.join(file);
        if stale.exists() {
            fs::remove_file(&stale).map_err(at(&stale))?;
        }
    }
    Ok(())
}

fn make_parent(file: &Path) -> Result {
    let parent = file.parent().unwrap_or(file);
    fs::create_dir_all(parent).map_err(at(parent))
}

/// Makes the whole install under `root`, and lists its files, the core first.
fn stage(root: &Path, release: Option<InstalledRelease>) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut write = |file: &Path, content: &[u8]| {
        let path = root.join(file);
        files.push(file.to_owned());
        make_parent(&path)?;
        fs::write(&path, content).map_err(at(&path))
    };
    let read = |path: &Path| fs::read(path).map_err(at(path));

    let program = env::current_exe().map_err(at("this program".as_ref()))?;
    let core = program.with_file_name("deps/libhccl_mock_cdylib.so");
    write(facade::CORE.as_ref(), &read(&core)?)?;
    for facade in facade::all(release) {
        write(facade.path.as_ref(), b"")?;
        facade.build(root, release)?;
    }

    let headers = Path::new(HEADERS);
    let include = Path::new("include");
    write(&include.join("cann.h"), &read(&headers.join("cann.h"))?)?;
    for entry in fs::read_dir(headers.join("cann")).map_err(at(headers))? {
        let entry = entry.map_err(at(headers))?;
        let file = include.join("cann").join(entry.file_name());
        write(&file, &read(&entry.path())?)?;
    }
    for (alias, ours) in ALIASES {
        let up = "../".repeat(alias.matches('/').count());
        let lines = ours
            .iter()
            .map(|name| format!("#include \"{up}cann/{name}.h\"\n"));
        write(&include.join(alias), lines.collect::<String>().as_bytes())?;
    }

    for file in PLACEHOLDERS {
        write(
            file.as_ref(),
            b"torch_npu checks that this folder exists.\n",
        )?;
    }
    write("set_env.sh".as_ref(), SET_ENV.as_bytes())?;
    write(HCCN_TOOL.as_ref(), include_bytes!("hccn_tool"))?;
    let tool = root.join(HCCN_TOOL);
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).map_err(at(&tool))?;
    if let Some(release) = release {
        let (file, text) = if release.is_split() {
            (VERSION_FILE, format!("Version={}\n", release.version()))
        } else {
            (
                VERSION_FILE_8_1,
                format!("Version=7.7.0.1.238\nversion_dir={}\n", release.name()),
            )
        };
        write(file.as_ref(), text.as_bytes())?;
    }
    Ok(files)
}
