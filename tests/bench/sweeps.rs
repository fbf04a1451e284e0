//! Runs that succeed.

use hccl::{
    PhysicalId,
    ranktable::{Entry, Format, RankTable},
};

use super::*;

const COLLECTIVES: &str = "all-reduce reduce broadcast scatter gather all-gather all-gather-v \
    reduce-scatter reduce-scatter-v all-to-all all-to-all-v all-to-all-vc batch-send-recv";

fn every_operation(flags: &str, ranks: usize) {
    let flags = format!("{flags} -p {ranks} -r {} --sizes 96,48K {QUICK}", ranks - 1);
    for op in COLLECTIVES
        .split_whitespace()
        .chain((ranks > 1).then_some("ping-pong"))
    {
        assert_sweeps(&mut bench(&format!("{op} {flags}")), ranks, &[96, 49_152]);
    }
    assert_sweeps(&mut bench(&format!("barrier {flags}")), ranks, &[0]);
}

#[test]
fn every_operation_runs_on_1_2_and_3_processes() {
    for ranks in 1..=3 {
        every_operation("", ranks);
    }
}

#[test]
fn every_operation_runs_on_8_processes() {
    every_operation("", 8);
}

#[test]
fn every_operation_runs_on_threads_with_a_refill() {
    every_operation("--threads --refill", 3);
}

#[test]
fn every_type_and_reduction_of_the_chip_is_right() {
    for (element, reduction) in [
        ("int8", "prod"),
        ("int16", "sum"),
        ("int32", "min"),
        ("int64", "max"),
        ("fp16", "prod"),
        ("bfp16", "sum"),
        ("FP32", "MIN"),
    ] {
        let flags = format!(
            "all_reduce_test -p 3 --threads -b 8K -e 8K -d {element} -o {reduction} {QUICK}"
        );
        assert_sweeps(&mut bench(&flags), 3, &[8192]);
    }
}

#[test]
fn bandwidths_follow_from_the_time() {
    for (op, bus_factor) in [
        ("all-reduce", 1.5),
        ("all-gather", 0.75),
        ("broadcast", 1.0),
    ] {
        let rows = rows(&mut bench(&format!("{op} -p 4 --threads --sizes 4K")));
        let [time, alg, bus] =
            ["time_us", "alg_gbps", "bus_gbps"].map(|key| rows[0][key].as_f64().unwrap());
        assert!((alg * time / 4.096 - 1.0).abs() < 1e-9, "{rows:?}");
        assert!((bus / alg - bus_factor).abs() < 1e-9, "{rows:?}");
        assert!(
            rows[0]["op"] == op && rows[0]["backend"] == "mock",
            "{rows:?}"
        );
    }
}

#[test]
fn the_table_names_its_backend_and_has_a_row_per_size() {
    let output = bench("all-reduce -p 2 -b 1K -e 2K -f 2").output().unwrap();
    let table = text(&output.stdout);
    assert!(
        output.status.success() && table.contains("# backend: mock"),
        "{output:?}"
    );
    let rows = table.lines().filter(|line| line.ends_with("success"));
    assert!(
        rows.map(|row| row.split_whitespace().next().unwrap())
            .eq(["1024", "2048"]),
        "{table}"
    );
    let is_notice = |line: &str| line.contains("running on the CPU mock");
    assert!(text(&output.stderr).lines().all(is_notice), "{output:?}");
}

#[test]
fn an_unchecked_result_is_not_called_a_success() {
    let rows = rows(&mut bench(&format!("all-reduce -p 1 -e 1K -c 0 {QUICK}")));
    assert_eq!(rows[0]["check"], "skipped");
}

#[test]
fn there_is_a_rank_per_device_and_a_mock_device_per_rank() {
    let flags = format!("all-gather --sizes 120 {QUICK}");
    assert_sweeps(bench(&flags).env("HCCL_MOCK_DEVICES", "3"), 3, &[120]);
    assert_sweeps(&mut bench(&format!("{flags} -p 10")), 10, &[120]);
    assert_sweeps(&mut bench(&format!("{flags} -p 10 --threads")), 10, &[120]);
}

#[test]
fn a_launcher_overrides_the_number_of_ranks() {
    let mut launcher = command("run -n 3 --no-prefix --");
    launcher
        .arg(PROGRAM)
        .args(format!("bench all-reduce -p 8 -e 1K {QUICK}").split(' '));
    assert_sweeps(&mut launcher, 3, &[1024]);
}

#[test]
fn a_rank_table_overrides_the_number_of_ranks() {
    let entry = |(rank, card)| Entry::new(rank, PhysicalId(card)).with_server_id("a");
    let table = RankTable::build(Format::V1_0, [(0, 1), (1, 4), (2, 9)].map(entry)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rank table.json");
    table.write(&path).unwrap();
    for threads in ["", "--threads"] {
        let mut command = bench(&format!(
            "all-reduce -p 2 -e 1K {QUICK} {threads} --rank-table"
        ));
        assert_sweeps(command.arg(&path), 3, &[1024]);
    }
    let mut put = bench(&format!("put -e 1K {QUICK} --rank-table"));
    assert_sweeps(put.arg(&path), 3, &[1024]);
}

#[test]
fn put_and_get_scatter_whole_and_partial_blocks() {
    for op in ["put", "get"] {
        for (flags, ranks) in [("-p 2", 2), ("-p 3 --threads --refill --block 1000", 3)] {
            let flags = format!("{op} {flags} --sizes 96,100K,1M {QUICK}");
            assert_sweeps(&mut bench(&flags), ranks, &[96, 102_400, 1 << 20]);
        }
    }
}
