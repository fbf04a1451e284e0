//! The attempts of a torchrun job. `.ci/steps/launchers` has the same with real agents.

use std::fs;

use test_support::assert_fails;

use super::*;

/// A rank that the agent `node` has started after counting `restarts`.
fn worker(job: &str, rank: usize, size: usize, node: usize, restarts: usize) -> Launch {
    let more = format!("GROUP_RANK={node} TORCHELASTIC_RESTART_COUNT={restarts}");
    member(job, rank, size, &more)
}

fn join(launch: &Launch) -> Result<Vec<u8>> {
    broadcast(launch, LONG, || Ok(vec![1]))
}

#[track_caller]
fn assert_all_join(job: &[Launch]) {
    for result in together(job, join) {
        assert_eq!(result.unwrap(), [1]);
    }
}

#[track_caller]
fn assert_earlier_attempt(outcome: Result<Vec<u8>>) {
    assert_fails(outcome, ErrorKind::Refused, &["earlier attempt"]);
}

#[test]
fn hosts_with_different_counts_have_one_address_and_join() {
    let address = |count| launch(&format!("{TORCHRUN} TORCHELASTIC_RESTART_COUNT={count}")).address;
    assert_eq!(address(0), address(1));
    for (job, counts) in [("first-failed", [1, 0]), ("second-failed", [0, 1])] {
        assert_all_join(&[0, 1].map(|rank| worker(job, rank, 2, rank, counts[rank])));
    }
}

#[test]
fn a_rank_that_worked_with_the_old_rank_0_does_not_join_the_new() {
    let old = [0, 1].map(|rank| worker("old-client", rank, 2, rank, 0));
    assert_all_join(&old);
    thread::scope(|scope| {
        let new_root = worker("old-client", 0, 2, 0, 1);
        let root = scope.spawn(move || join(&new_root));
        assert_earlier_attempt(join(&old[1]));
        // The new rank 0 is still waiting. A rank of the wrong size ends its round.
        let wrong_size = worker("old-client", 2, 3, 2, 0);
        join(&wrong_size).unwrap_err();
        assert_fails(
            root.join().unwrap(),
            ErrorKind::InvalidInput,
            &["job of 3 ranks"],
        );
    });
}

#[test]
fn a_rank_0_that_worked_with_a_restarted_rank_fails_at_once() {
    let old = [0, 1].map(|rank| worker("old-root", rank, 2, rank, 0));
    assert_all_join(&old);
    thread::scope(|scope| {
        let restarted = worker("old-root", 1, 2, 1, 1);
        let client =
            scope.spawn(move || broadcast(&restarted, Duration::from_secs(3), || unreachable!()));
        assert_earlier_attempt(join(&old[0]));
        // The restarted rank goes on waiting for the next rank 0.
        assert_fails(
            client.join().unwrap(),
            ErrorKind::Timeout,
            &["earlier attempt held"],
        );
    });
}

#[test]
fn of_two_counts_of_one_agent_the_lower_is_refused() {
    let rank = |rank, node, restarts| worker("two-counts", rank, 4, node, restarts);
    thread::scope(|scope| {
        let waiting = [rank(0, 0, 0), rank(1, 1, 0), rank(2, 1, 1)];
        let [root, old, new] = waiting.map(|launch| scope.spawn(move || join(&launch)));
        assert_earlier_attempt(old.join().unwrap());
        assert_all_join(&[rank(1, 1, 1), rank(3, 2, 0)]);
        root.join().unwrap().unwrap();
        new.join().unwrap().unwrap();
    });
}

#[test]
fn a_rank_sees_that_its_agent_has_started_another_attempt() {
    let logs = tempfile::tempdir().unwrap();
    let rank = |rank: usize, count: usize| {
        let file = logs.path().join(format!("attempt_{count}/0/error.json"));
        let more = format!(
            "TORCHELASTIC_RESTART_COUNT={count} TORCHELASTIC_ERROR_FILE={}",
            file.display()
        );
        member("log-folder", rank, 2, &more)
    };
    // Older than the tolerance of the clocks, so the folder is clearly newer than this process.
    thread::sleep(Duration::from_millis(250));
    fs::create_dir(logs.path().join("attempt_1")).unwrap();
    for (number, count) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
        assert_earlier_attempt(join(&rank(number, count)));
    }
}
