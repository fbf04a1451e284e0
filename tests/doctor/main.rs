//! `hccl-rs doctor`, as a user runs it.

mod faulty;
mod log;

use std::process::Command;

use serde_json::{Value, json};

/// The exit code, and all that was printed to standard output.
fn doctor(flags: &str, variables: &[(&str, &str)]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hccl-rs"));
    command.arg("doctor").args(flags.split_whitespace());
    let output = command.envs(variables.iter().copied()).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

fn report(flags: &str, variables: &[(&str, &str)]) -> Value {
    let (code, text) = doctor(&format!("--json {flags}"), variables);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["ok"], code == 0, "{report}");
    report
}

/// The names of the cases that have `status`.
fn cases<'a>(report: &'a Value, status: &str) -> Vec<&'a str> {
    let cases = report["selftest"]["cases"].as_array().unwrap().iter();
    let cases = cases.filter(|case| case["status"] == status);
    cases.map(|case| case["name"].as_str().unwrap()).collect()
}

#[test]
fn the_report_describes_the_configured_mock() {
    let machine = [
        ("HCCL_MOCK_SOC", "Ascend910B3"),
        ("ASCEND_RT_VISIBLE_DEVICES", "2,5"),
    ];
    let report = report("", &machine);
    assert!(
        report["ok"] == true && report["backend"] == "mock",
        "{report}"
    );
    assert!(
        report["soc"] == "Ascend910B3" && report["chip"] == "Atlas A2",
        "{report}"
    );
    assert_eq!(
        report["devices"],
        json!([{"logical_id": 0, "physical_id": 2}, {"logical_id": 1, "physical_id": 5}])
    );
    assert_eq!(report["features"]["graphs"], true);
    let (_, text) = doctor("", &machine);
    for line in [
        "backend    mock",
        "release    9.0.0",
        "devices    2 (cards 2, 5)",
        "layout     ",
    ] {
        assert!(text.contains(line), "{text}");
    }
}

#[test]
fn a_missing_install_is_reported_with_no_address_secret_or_user_name() {
    let variables = [
        ("HCCL_RS_BACKEND", "real"),
        ("HOME", "/nowhere/alice"),
        ("ASCEND_HOME_PATH", "/nowhere/alice/cann"),
        ("HCCL_IF_IP", "192.0.2.7"),
        ("HCCL_RS_SECRET", "correct-horse-battery"),
    ];
    for flags in ["--selftest", "--json"] {
        let (code, text) = doctor(flags, &variables);
        assert_eq!(code, 1, "{text}");
        assert!(
            ["~/cann", "set_env.sh", "HCCL_IF_IP"]
                .iter()
                .all(|shown| text.contains(shown)),
            "{text}"
        );
        assert!(
            !["alice", "192.0.2.7", "horse"]
                .iter()
                .any(|hidden| text.contains(hidden)),
            "{text}"
        );
    }
}

#[test]
fn every_case_passes_on_the_mock() {
    let report = report("--selftest --time-limit 300", &[]);
    assert_eq!(report["ok"], true, "{report}");
    assert_eq!(cases(&report, "unsupported"), [""; 0]);
    let passed = cases(&report, "passed");
    for feature in [
        "memory/",
        "events/",
        "collectives/",
        "in-place/",
        "groups/",
        "async/",
        "graphs/",
    ] {
        assert!(
            passed.iter().any(|name| name.starts_with(feature)),
            "{passed:?}"
        );
    }
}

#[test]
fn on_9_1_every_case_passes_that_does_not_need_libhccd() {
    let release = [("HCCL_MOCK_RELEASE", "9.1.0")];
    let report = report("--selftest -p 2 --time-limit 300", &release);
    assert_eq!(report["ok"], true, "{report}");
    let unsupported = cases(&report, "unsupported");
    let needs_hccd = |name: &&str| name.contains("hccd");
    assert!(unsupported.iter().all(needs_hccd), "{unsupported:?}");
}

#[test]
fn the_cases_that_link_two_devices_pass_on_8_5() {
    let flags = "--selftest --time-limit 300 --only one-sided,messaging/device";
    let report = report(flags, &[("HCCL_MOCK_RELEASE", "8.5.0")]);
    let expected = ["one-sided/push-and-pull", "messaging/device"];
    assert_eq!(cases(&report, "passed"), expected, "{report}");
}

#[test]
fn a_failure_in_the_peer_process_fails_the_case_with_its_cause() {
    let fault = ("HCCL_MOCK_FAULT", "fail call=HcclCommPrepare rank=1");
    let report = report("--selftest --time-limit 12 --only one-sided", &[fault]);
    assert_eq!(cases(&report, "failed"), ["one-sided/push-and-pull"]);
    let detail = report["selftest"]["cases"][0]["detail"].as_str().unwrap();
    assert!(detail.contains("on device 1: "), "{detail}");
    assert!(detail.contains("HcclCommPrepare"), "{detail}");
}

#[test]
fn what_a_chip_or_a_lone_device_lacks_is_neither_a_pass_nor_a_failure() {
    let flags = "--selftest -p 2 --only collectives/broadcast,collectives/all-gather";
    let on_310p = report(flags, &[("HCCL_MOCK_SOC", "Ascend310P3")]);
    assert_eq!(cases(&on_310p, "unsupported"), ["collectives/broadcast"]);
    assert_eq!(
        cases(&on_310p, "passed"),
        ["collectives/all-gather", "collectives/all-gather-v"]
    );
    let alone = report("--selftest --only send-recv", &[("HCCL_MOCK_DEVICES", "1")]);
    assert_eq!(cases(&alone, "unsupported"), ["send-recv/chain"]);
    assert!(on_310p["ok"] == true && alone["ok"] == true);
}

#[test]
fn libhccd_is_tested_on_the_release_that_has_it() {
    let release = ("HCCL_MOCK_RELEASE", "8.1.RC1");
    let some_cards = ("ASCEND_RT_VISIBLE_DEVICES", "2,5");
    for machine in [&[release][..], &[release, some_cards]] {
        let report = report("--selftest --only messaging/hccd", machine);
        assert_eq!(cases(&report, "passed"), ["messaging/hccd"], "{report}");
    }
}

#[test]
fn a_filter_that_matches_no_case_is_refused() {
    assert_eq!(doctor("--selftest --only memroy", &[]), (1, String::new()));
    assert_eq!(doctor("--selftest -p 0", &[]).0, 1);
}
