//! Broken installs: each is an error that names the fault and the remedy.

use std::{env::consts::ARCH, fs};

use cann_sys::{LoadError, Loaded, load};

use crate::fixture::{ACL, Disk, isolated};

const HOME: (&str, &str) = ("ASCEND_HOME_PATH", "cann");

#[track_caller]
fn assert_refused(result: Result<Loaded, LoadError>, phrases: &[&str]) {
    let error = result.unwrap_err();
    assert!(
        !error.nothing_installed(),
        "must not fall back to the mock: {error}"
    );
    for phrase in phrases {
        assert!(
            error.to_string().contains(phrase),
            "no `{phrase}` in: {error}"
        );
    }
}

/// A toolkit whose ACL needs the library at `dependency`.
fn toolkit_needing(disk: &Disk, dependency: &str) {
    disk.toolkit("cann");
    disk.library(dependency, "int dependency;", &[]);
    disk.library("cann/lib64/libacl_rt.so", ACL, &[dependency]);
}

#[test]
fn a_missing_required_symbol() {
    isolated(
        "faults::a_missing_required_symbol",
        &[HOME],
        |disk| {
            disk.toolkit("cann");
            disk.library(
                "cann/lib64/libhcomm.so",
                "int HcclCommDestroy(void) { return 0; }",
                &[],
            );
        },
        |disk| {
            let hccl = disk.show("cann/lib64/libhccl.so");
            let hcomm = disk.show("cann/lib64/libhcomm.so");
            assert_refused(
                load::cann(None),
                &[": HcclGetRootInfo not found", &hccl, &hcomm, "reinstall"],
            );
        },
    );
}

#[test]
fn a_missing_library() {
    isolated(
        "faults::a_missing_library",
        &[HOME],
        |disk| {
            disk.library("cann/lib64/libacl_rt.so", ACL, &[]);
            disk.toolkit("Ascend/cann");
        },
        |disk| {
            let fault = format!("{} has no libhccl.so", disk.show("cann/lib64"));
            assert_refused(load::cann(None), &[&fault, "HCCL package"]);
        },
    );
}

#[test]
fn a_missing_dependency() {
    isolated(
        "faults::a_missing_dependency",
        &[HOME],
        |disk| toolkit_needing(disk, "elsewhere/libc_sec.so"),
        |disk| {
            let acl = disk.show("cann/lib64/libacl_rt.so");
            assert_refused(
                load::cann(None),
                &[&acl, "libc_sec.so", "install the missing library"],
            );
        },
    );
}

#[test]
fn a_dependency_off_the_library_path() {
    isolated(
        "faults::a_dependency_off_the_library_path",
        &[HOME],
        |disk| toolkit_needing(disk, "cann/lib64/libacl_rt_impl.so"),
        |disk| {
            let add = format!("Add {} to LD_LIBRARY_PATH", disk.show("cann/lib64"));
            assert_refused(load::cann(None), &["needs libacl_rt_impl.so", &add]);
            disk.write("cann/set_env.sh", "");
            assert_refused(
                load::cann(None),
                &[&format!("source {}", disk.show("cann/set_env.sh"))],
            );
        },
    );
}

#[test]
fn a_toolkit_with_no_driver() {
    isolated(
        "faults::a_toolkit_with_no_driver",
        &[HOME],
        |disk| toolkit_needing(disk, "cann/devlib/libascend_hal.so"),
        |_| {
            assert_refused(
                load::cann(None),
                &["libascend_hal.so", "Install the Ascend driver"],
            );
        },
    );
}

#[test]
fn a_toolkit_on_the_dummy_driver() {
    let variables = [HOME, ("LD_LIBRARY_PATH", "cann/devlib")];
    isolated(
        "faults::a_toolkit_on_the_dummy_driver",
        &variables,
        |disk| toolkit_needing(disk, "cann/devlib/libascend_hal.so"),
        |disk| {
            let dummy = disk.show("cann/devlib/libascend_hal.so");
            assert_refused(
                load::cann(None),
                &[&dummy, "dummy", "Install the Ascend driver"],
            );
        },
    );
}

#[test]
fn a_devlib_dummy() {
    const DUMMY: &str = "cann/devlib/linux/aarch64/libascendcl.so";
    isolated(
        "faults::a_devlib_dummy",
        &[],
        |disk| disk.library(DUMMY, ACL, &[]),
        |disk| {
            let phrases = [&disk.show(DUMMY), "dummy", "set ASCEND_HOME_PATH"];
            assert_refused(load::cann(disk.path(DUMMY).parent()), &phrases);
            // SAFETY: the stand-in has no initialisers.
            let _linked = unsafe { libloading::Library::new(disk.path(DUMMY)) }.unwrap();
            assert_refused(load::cann(None), &phrases);
        },
    );
}

#[test]
fn a_file_that_is_no_library_for_this_machine() {
    isolated(
        "faults::a_file_that_is_no_library_for_this_machine",
        &[HOME],
        |disk| disk.toolkit("cann"),
        |disk| {
            const HCCL: &str = "cann/lib64/libhccl.so";
            let (other, machine) = if ARCH == "x86_64" {
                ("aarch64", 183)
            } else {
                ("x86_64", 62)
            };
            let mut elf = fs::read(disk.path(HCCL)).unwrap();
            elf[18] = machine;
            disk.write(HCCL, elf);
            let fault = format!("{} is built for {other}", disk.show(HCCL));
            assert_refused(
                load::cann(None),
                &[&fault, &format!("Install the {ARCH} package")],
            );

            disk.write(HCCL, "");
            assert_refused(
                load::cann(None),
                &[&disk.show(HCCL), "does not load", "reinstall"],
            );
        },
    );
}

#[test]
fn absent_optional_libraries() {
    isolated(
        "faults::absent_optional_libraries",
        &[HOME],
        |disk| disk.toolkit("cann"),
        |disk| {
            let cann = load::cann(None).unwrap();
            assert_refused(
                load::hccd(&cann),
                &["has no libhccd.so", "another transport"],
            );
            assert_refused(
                load::lcal(Some(&disk.path("atb"))),
                &[&disk.show("atb/lib"), "Install ATB"],
            );
        },
    );
}
