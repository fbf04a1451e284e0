//! The search on a made-up machine, so that the real one's install and driver play no part.

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::load::layout::CANN;

/// A machine with these empty files. `$` in a variable stands for the root of its disk.
fn machine(files: &[&str], variables: &[(&str, &str)]) -> (TempDir, Host) {
    let disk = tempfile::tempdir().unwrap();
    for path in files.iter().map(|file| disk.path().join(file)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }
    let root = disk.path().to_str().unwrap();
    let variables = variables
        .iter()
        .map(|(name, value)| (name.into(), value.replace('$', root).into()))
        .collect();
    let host = Host {
        variables,
        resident: Vec::new(),
        filesystem: root.into(),
    };
    (disk, host)
}

#[test]
fn installs_are_taken_in_the_documented_order() {
    let installs = [
        "a/lib64/libacl_rt.so",
        "b/lib64/libascendcl.so",
        "c/libacl_rt.so",
        "usr/local/Ascend/cann/lib64/libacl_rt.so",
        "usr/local/Ascend/ascend-toolkit/latest/lib64/libascendcl.so",
        "home/Ascend/cann/lib64/libacl_rt.so",
    ];
    let variables = [
        ("ASCEND_HOME_PATH", "$/a/"),
        ("ASCEND_TOOLKIT_HOME", "$/b"),
        ("LD_LIBRARY_PATH", ":$/a/lib64/stub:$/c:"),
        ("HOME", "$/home"),
    ];
    let (disk, host) = machine(
        &[&installs[..], &["a/lib64/stub/libacl_rt.so"]].concat(),
        &variables,
    );
    for library in installs.map(|install| disk.path().join(install)) {
        assert_eq!(host.find(&CANN, None).unwrap(), library.parent().unwrap());
        fs::remove_file(library).unwrap();
    }
    let only_dummies = host.find(&CANN, None).unwrap_err();
    assert!(
        only_dummies
            .to_string()
            .contains("stub/libacl_rt.so is a link-time dummy")
    );
    assert!(!only_dummies.nothing_installed());
}

#[test]
fn a_bare_machine_has_nothing_installed() {
    let (disk, host) = machine(
        &[],
        &[("ASCEND_HOME_PATH", ""), ("ASCEND_VISIBLE_DEVICES", "")],
    );
    let error = host.find(&CANN, None).unwrap_err();
    assert!(error.nothing_installed());
    for phrase in ["Ascend/cann/lib64 (default)", "set_env.sh"] {
        assert!(error.to_string().contains(phrase), "{error}");
    }
    assert!(
        !host
            .find(&CANN, Some(disk.path()))
            .unwrap_err()
            .nothing_installed()
    );
}

#[test]
fn an_ascend_variable_with_no_toolkit_is_an_error() {
    for (name, value, place) in [
        (
            "ASCEND_HOME_PATH",
            "$/typo",
            "typo/lib64 (ASCEND_HOME_PATH)",
        ),
        (
            "ASCEND_TOOLKIT_HOME",
            "$/typo",
            "typo/lib64 (ASCEND_TOOLKIT_HOME)",
        ),
        ("ASCEND_VISIBLE_DEVICES", "0,1", "cann/lib64 (default)"),
    ] {
        let (_disk, host) = machine(&[], &[(name, value)]);
        let error = host.find(&CANN, None).unwrap_err();
        assert!(!error.nothing_installed());
        for phrase in [&format!("{name} is set, but no install"), place] {
            assert!(error.to_string().contains(phrase), "{error}");
        }
    }
}

#[test]
fn a_driver_with_no_toolkit_is_an_error() {
    for sign in [
        "dev/davinci_manager",
        "etc/ascend_install.info",
        "usr/local/Ascend/driver",
        "d/libascend_hal.so",
    ] {
        let (_disk, host) = machine(&[sign], &[("LD_LIBRARY_PATH", "$/d")]);
        let error = host.find(&CANN, None).unwrap_err();
        assert!(!error.nothing_installed());
        for phrase in ["has an Ascend driver", sign, "Install the CANN toolkit"] {
            assert!(error.to_string().contains(phrase), "{error}");
        }
    }
}

#[test]
fn a_link_to_a_dummy_is_refused_but_not_an_install_under_a_folder_named_stub() {
    let (disk, host) = machine(
        &["stub/cann/lib64/libacl_rt.so", "devlib/libacl_rt.so"],
        &[],
    );
    assert!(
        host.find(&CANN, Some(&disk.path().join("stub/cann")))
            .is_ok()
    );
    std::os::unix::fs::symlink("devlib/libacl_rt.so", disk.path().join("libacl_rt.so")).unwrap();
    assert!(
        host.find(&CANN, Some(disk.path()))
            .unwrap_err()
            .to_string()
            .contains("dummy")
    );
}
