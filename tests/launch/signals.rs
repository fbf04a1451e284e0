//! Signals that are ignored, blocked, repeated or passed on.

use crate::shell::Shell;

#[test]
fn a_job_under_nohup_survives_a_hangup() {
    let shell = Shell::run(
        "nohup $HCCL run -n 1 -- bash -c \
             'trap \"touch next\" USR1; echo $PPID $$ > pids; until_true test -e next; echo alive' &
         until_true test -s pids; kill -HUP $! $(cat pids); kill -USR1 $!; wait $!",
    );
    assert_eq!(shell.expect(0, "").stdout, "[rank 0] alive\n");
}

#[test]
fn ranks_have_no_blocked_signal_and_ignore_only_what_the_launcher_did() {
    let shell = Shell::run(
        "env --block-signal --ignore-signal=HUP,INT,CHLD,PIPE \
             $HCCL run -n 1 --no-prefix -- grep -E 'Sig(Blk|Ign)' /proc/self/status",
    );
    let masks = shell.expect(0, "").stdout.lines().map(|line| {
        let mask = u64::from_str_radix(line.split_once('\t').unwrap().1, 16).unwrap();
        // The C library uses the signals from 32 up.
        mask & 0x7fff_ffff
    });
    assert_eq!(Vec::from_iter(masks), [0, 0b11]);
}

#[test]
fn exit_codes_and_sigterm_arrive_whatever_was_blocked_or_ignored() {
    for flag in ["--block-signal", "--ignore-signal=CHLD"] {
        Shell::run(&format!("env {flag} $HCCL run -n 2 -- sh -c 'exit 7'"))
            .expect(7, "exited with code 7");
        let script = format!(
            "env {flag} $HCCL run -n 1 --grace 200 -- sh -c 'touch started; exec sleep 200' &
             until_true test -e started; kill $!; wait $!"
        );
        Shell::run(&script).expect(143, "");
    }
}

/// `timeout` signals its child, and then its whole group.
#[test]
fn the_two_signals_of_timeout_leave_the_ranks_their_grace() {
    let shell = Shell::run(
        "timeout 200 $HCCL run -n 1 --grace 200 -- bash -c \
             'trap \"sleep 0.5; echo saved; exit\" TERM; touch started; until_true false' &
         until_true test -e started; kill $!; wait $!",
    );
    assert!(shell.stdout.contains("[rank 0] saved"), "{shell:?}");
}

#[test]
fn a_second_signal_kills() {
    let shell = Shell::run(
        "$HCCL run -n 1 --grace 200 -- bash -c \
             'trap \"touch asked\" TERM; touch started; while :; do sleep 0.02; done' &
         until_true test -e started; kill $!; until_true test -e asked
         while kill $!; do sleep 0.1; done; wait $!",
    );
    shell.expect(143, "");
}

#[test]
fn ctrl_z_stops_the_ranks_until_the_job_is_continued() {
    let shell = Shell::run(
        "$HCCL run -n 1 -- bash -c 'echo $$ > rank; until_true test -e next' &
         until_true test -s rank; kill -TSTP $!
         for pid in $! $(cat rank); do until_true grep -q stopped /proc/$pid/status; done
         touch next; kill -CONT $!; wait $!",
    );
    shell.expect(0, "");
}

/// The checker prints to a full pipe, so it cannot finish. It is the launcher's second thread.
#[test]
fn a_signal_ends_the_check_and_its_folder_is_removed() {
    for (signal, code) in [("TERM", 143), ("INT", 130)] {
        let shell = Shell::run(&format!(
            "mkdir tmp; mkfifo pipe; exec 3<> pipe; dd if=/dev/zero of=pipe oflag=nonblock
             TMPDIR=$PWD/tmp env --default-signal $HCCL run -n 1 --check -- \
                 sh -c 'echo text > $HCCL_MOCK_TRACE/1.jsonl' &> pipe &
             until_true grep -q 'Threads:.2' /proc/$!/status
             kill -{signal} $!; wait $!; code=$?; ls -A tmp; exit $code"
        ));
        assert_eq!(shell.expect(code, "").stdout, "");
    }
}

#[test]
fn ranks_are_signalled_where_proc_belongs_to_an_outer_namespace() {
    let shell = Shell::run(
        "unshare --map-root-user --pid --fork $HCCL run -n 2 --grace 200 -- \
             sh -c 'test $HCCL_RS_RANK = 0 && exit 7; exec sleep 200'",
    );
    shell.expect(7, "rank 0 exited");
}
