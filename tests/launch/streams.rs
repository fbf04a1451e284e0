//! A job's output, and the processes that carry it.

use crate::shell::Shell;

#[test]
fn a_process_substitution_gets_all_the_output() {
    let shell = Shell::run(
        "(exec $HCCL run -n 2 -- seq 1000 > >(gzip > log.gz; touch done))
         code=$?; until_true test -e done; zcat log.gz | wc -l; exit $code",
    );
    assert_eq!(shell.expect(0, "").stdout, "2000\n");
}

/// One inherited child still runs when the job ends. The other has left an orphan by then.
#[test]
fn inherited_children_and_their_orphans_are_neither_killed_nor_waited_for() {
    for (ending, code) in [("true", 0), ("kill -KILL $PPID; sleep 100", 137)] {
        let shell = Shell::run(&format!(
            "survive() {{ until_true test -e ended; touch $1; }}; export -f survive
             (survive child &
              (until_true test -e started; setsid -f bash -c 'survive orphan'; touch orphaned) &
              exec $HCCL run -n 1 -- bash -c \
                  'echo $$ > started; until_true test -e orphaned; {ending}')
             code=$?; touch ended
             until_true test -e child -a -e orphan
             kill -0 $(cat started) || exit $code"
        ));
        shell.expect(code, "No such process");
    }
}

#[test]
fn killing_a_launcher_with_inherited_children_ends_only_its_job() {
    let shell = Shell::run(
        "((until_true test -e ended; touch child) &
          exec $HCCL run -n 1 -- sh -c 'echo $$ > rank; exec sleep 200') &
         until_true test -s rank; kill -KILL $!
         until_true test ! -e /proc/$(cat rank); touch ended; until_true test -e child",
    );
    shell.expect(0, "");
}

#[test]
fn a_ranks_own_process_substitution_may_finish() {
    let shell = Shell::run(
        "$HCCL run -n 1 -- bash -c 'echo result > >(read line; sleep 0.1; echo $line > log)'",
    );
    assert_eq!(shell.expect(0, "").file("log"), "result\n");
}

#[test]
fn lost_output_fails_the_job_and_ends_it() {
    for rank in ["echo short", "yes", "sh -c 'echo once; sleep 200'"] {
        Shell::run(&format!("$HCCL run -n 2 -- {rank} > /dev/full")).expect(
            1,
            "output is lost: writing to standard output: No space left",
        );
    }
    Shell::run("$HCCL run -n 2 -- sh -c 'echo short >&2' 2> /dev/full").expect(1, "");
    Shell::run("ulimit -f 1; $HCCL run -n 2 -- seq 1000 > log").expect(1, "File too large");
    Shell::run("set -o pipefail; $HCCL run -n 2 -- yes | head -1").expect(141, "Broken pipe");
}

#[test]
fn an_error_that_cannot_be_printed_keeps_its_exit_code() {
    for arguments in [
        "run --rank-table absent.json -- true",
        "ranktable check absent.json",
    ] {
        Shell::run(&format!("$HCCL {arguments} 2> /dev/full")).expect(1, "");
    }
}

#[test]
fn a_slow_reader_of_a_non_blocking_pipe_loses_nothing() {
    let shell = Shell::run(
        "set -o pipefail
         { dd oflag=nonblock count=0 status=none; $HCCL run -n 2 -- seq 20000; } |
             { sleep 0.5; wc -l; }",
    );
    assert_eq!(shell.expect(0, "").stdout, "40000\n");
}

#[test]
fn merged_outputs_keep_a_ranks_order() {
    let shell = Shell::run(
        "$HCCL run -n 1 -- bash -c 'for i in {1..200}; do echo $i; echo $i >&2; done' 2>&1",
    );
    let lines = (1..=200).map(|number| format!("[rank 0] {number}\n").repeat(2));
    assert_eq!(shell.expect(0, "").stdout, String::from_iter(lines));
}

#[test]
fn sigterm_ends_a_job_whose_output_nobody_reads() {
    let shell = Shell::run(
        "mkfifo pipe; exec 3<> pipe
         $HCCL run -n 1 --grace 1 -- sh -c 'seq 9000; touch full; sleep 200' > pipe &
         until_true test -e full; kill $!; wait $!",
    );
    shell.expect(143, "");
}
