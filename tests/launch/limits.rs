//! Jobs under `ulimit`.

use crate::shell::Shell;

const BENCH: &str = "bench all-reduce -p 2 -n 1 -w 0";

/// The limit counts all of a user's threads, and does not hold for root. In a new user namespace
/// the count starts at 0.
#[test]
fn every_limit_on_threads_gives_a_message_and_no_panic() {
    for (arguments, enough) in [
        ("run -n 2 -- true", 10),
        (&format!("{BENCH} -e 1K --threads"), 30),
        ("doctor --selftest -p 2 --only memory/round", 30),
    ] {
        let shell = Shell::run(&format!(
            "cp $HCCL hccl-rs; chmod a+rx . hccl-rs
             test $UID = 0 && user='setpriv --reuid=65534 --regid=65534 --clear-groups'
             for limit in $(seq {enough}); do
                 $user unshare --user prlimit --nproc=$limit ./hccl-rs {arguments} > log 2>&1
                 code=$?
                 test $code = 0 && test $limit != 1 && exit
                 grep -q 'temporarily unavailable' log && ! grep -q panicked log || break
                 test $code = 1 -o $code = 126 || break
             done
             echo limit $limit, code $code; cat log; exit 1"
        ));
        shell.expect(0, "");
    }
}

/// Each limit leaves another number of descriptors free when a rank cannot start. The sweep begins
/// at the lowest limit that the program loads with, which depends on the inherited descriptors.
/// The ranks inherit the lock, so it is free only if none is left.
#[test]
fn every_limit_on_open_files_is_named_and_leaves_no_rank() {
    for stdout in ["/dev/null", "&2"] {
        Shell::run(&format!(
            "limited() {{ flock lock prlimit --nofile=$limit $HCCL \"$@\" 2>log >{stdout}; }}
             limit=3
             until limited --version; do limit=$((limit + 1)); done
             for limit in $(seq $limit $((limit + 15))); do
                 limited run -n 20 -- sleep 60
                 code=$?
                 grep -q 'raise `ulimit -n`' log && test $(wc -l < log) = 1 || break
                 test $code = 1 -o $code = 126 && flock -n lock true || break
                 passed=$((passed + 1))
             done
             echo limit $limit, code $code; cat log >&2; test $passed = 16"
        ))
        .expect(0, "cannot start sleep");
    }
}

#[test]
fn ranks_are_ended_even_if_proc_cannot_be_read() {
    Shell::run(
        "$HCCL run -n 2 -- sh -c 'echo $PPID >> started; exec sleep 200' &
         until_true eval 'test \"$(wc -l < started)\" = 2' 2>/dev/null
         prlimit --pid $(head -1 started) --nofile=0
         kill $!; wait $!",
    )
    .expect(143, "only the ranks get SIGTERM")
    .expect(143, "Too many open files");
}

#[test]
fn the_mock_works_within_a_limit_on_file_size() {
    for flags in ["", "--lib lccl"] {
        let shell = Shell::run(&format!(
            "ulimit -f 8192; $HCCL {BENCH} --sizes 1K,256K {flags}"
        ));
        assert_eq!(shell.expect(0, "").stdout.matches("success").count(), 2);
    }
}

#[test]
fn the_mock_names_a_limit_on_file_size_that_is_too_low() {
    for (kibibytes, what) in [(0, "a group of 2"), (8192, "16777216 bytes more")] {
        let shell = Shell::run(&format!("ulimit -f {kibibytes}; $HCCL {BENCH} --sizes 16M"));
        shell.expect(1, "`ulimit -f` limits").expect(1, what);
    }
}
