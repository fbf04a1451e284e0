//! `--lib lccl`.

use super::*;

fn every_operation(flags: &str) {
    let flags = format!("--lib lccl {flags} -p 4 -r 3 --sizes 96,48K {QUICK}");
    for op in "all-reduce broadcast all-gather reduce-scatter all-to-all all-to-all-vc".split(' ') {
        assert_sweeps(&mut bench(&format!("{op} {flags}")), 4, &[96, 49_152]);
    }
    assert_sweeps(&mut bench(&format!("barrier {flags}")), 4, &[0]);
}

#[test]
fn every_operation_runs_on_processes() {
    every_operation("");
}

#[test]
fn every_operation_runs_on_threads() {
    every_operation("--threads");
}

#[test]
fn the_timed_call_is_lccls() {
    let mut command = bench("all-reduce --lib lccl -p 2 --sizes 64 -w 0");
    let rows = rows(command.env("HCCL_MOCK_FAULT", "delay call=LcclAllReduce ms=10"));
    assert!(
        rows[0]["lib"] == "lccl" && rows[0]["time_us"].as_f64() >= Some(10e3),
        "{rows:?}"
    );
}

#[test]
fn unsupported_operations_suggest_hccl() {
    let message = refusal(&mut bench("scatter --lib lccl -p 2"));
    assert!(
        message.contains("LCCL has no scatter; use --lib hccl"),
        "{message}"
    );
    let message =
        refusal(bench("all-reduce --lib lccl -p 4 --threads").env("HCCL_MOCK_FAULT", "pcie"));
    assert!(
        message.contains("PCIe") && message.contains("use HCCL"),
        "{message}"
    );
}

#[test]
fn a_trace_holds_its_calls_and_is_sound() {
    for op in ["reduce-scatter", "barrier"] {
        let folder = tempfile::tempdir().unwrap();
        let mut traced = bench(&format!("{op} --lib lccl -p 2 --sizes 64 {QUICK}"));
        rows(traced.env("HCCL_MOCK_TRACE", folder.path()));
        let files = std::fs::read_dir(&folder).unwrap();
        let trace = String::from_iter(
            files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()),
        );
        let call = if op == "barrier" {
            "LcclAllGather"
        } else {
            "LcclReduceScatter"
        };
        assert!(
            trace.contains("LcalCommInitRankWithDomain") && trace.contains(call),
            "{trace}"
        );
        let verdict = command("check").arg(folder.path()).output().unwrap();
        assert!(
            verdict.status.success(),
            "{}{}",
            text(&verdict.stdout),
            text(&verdict.stderr)
        );
    }
}
