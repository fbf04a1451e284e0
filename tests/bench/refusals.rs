//! Runs that must fail, and say why.

use super::*;

#[test]
fn a_bad_flag_is_named_with_its_remedy() {
    for (flags, words) in [
        ("all-reduc", "choose one of all-reduce, "),
        ("all-reduce -p 0", "0 is not in 1..=1024"),
        ("all-reduce -b 1,024", "write a size as 4096, 16K"),
        ("all-reduce -b -1", "write a size as 4096, 16K"),
        (
            "all-reduce -b 2M -e 1M",
            "the first size (-b, 2097152 bytes) is above the last",
        ),
        ("all-reduce -f 1", "a number above 1"),
        ("all-reduce -b 1 -e 1G -i 1", "raise -i or -f"),
        ("all-reduce -n 0", "0 is not in 1..="),
        ("all-reduce -d int128", "use one of i8, "),
        ("all-reduce -d fp8e4m3", "no chip reduces f8e4m3"),
        ("all-reduce -o avg", "choose one of sum, prod, max, min"),
        ("all-reduce -p 1024 -b 1T", "lower -e or -p"),
        ("all-reduce --rank-table absent.json", "absent.json"),
        (
            "broadcast -p 2 -r 2",
            "the root (-r 2) is not one of the ranks, 0 to 1",
        ),
        ("ping-pong -p 1", "needs at least 2 ranks"),
    ] {
        let message = refusal(&mut bench(flags));
        assert!(message.contains(words), "{flags}: {message}");
    }
}

#[test]
fn more_ranks_than_devices_are_refused() {
    let message = refusal(bench("all-reduce -p 3").env("HCCL_MOCK_DEVICES", "2"));
    assert!(
        message.contains("3 ranks need a device each, and there are 2"),
        "{message}"
    );
}

#[test]
fn threads_under_a_launcher_are_refused() {
    let mut launcher = command("run -n 1 --");
    let message = refusal(launcher.args([PROGRAM, "bench", "all-reduce", "--threads"]));
    assert!(message.contains("drop --threads"), "{message}");
}

#[test]
fn what_the_chip_lacks_is_reported() {
    let message = refusal(&mut bench("all-reduce -p 3 -e 1K -d bf16 -o prod"));
    assert!(message.contains("unsupported on"), "{message}");
}
