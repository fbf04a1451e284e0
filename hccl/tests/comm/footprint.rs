//! What a group costs beyond its work: CPU while it is idle, and memory beside the user's buffers.

use std::{fs, thread, time::Duration};

use hccl::{ReduceOp::Sum, Result};
use test_support::process;

/// The number that follows `key` in a status file of `/proc`.
fn field(status: &str, key: &str) -> usize {
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    let number = line.and_then(|line| line.split_whitespace().next());
    number.unwrap().parse().unwrap()
}

/// How often the other threads have gone to sleep, or `None` if one is awake.
fn sleep_count() -> Option<usize> {
    let own = rustix::thread::gettid().as_raw_nonzero().get() as usize;
    fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.unwrap().path().join("status")).ok())
        .filter(|status| field(status, "Pid:") != own)
        .map(|status| {
            status
                .contains("(sleeping)")
                .then(|| field(&status, "voluntary_ctxt_switches:"))
        })
        .sum()
}

#[test]
fn no_thread_of_an_idle_group_wakes() {
    process::alone(&[], || {
        let _ranks = hccl::spawn(4, |comm| {
            let stream = comm.device().new_stream()?;
            crate::triangle(&comm, &stream)?;
            Ok((comm, stream))
        })?;
        let is_quiet = |_| {
            let before = sleep_count();
            thread::sleep(Duration::from_millis(300));
            before.is_some() && before == sleep_count()
        };
        assert!((0..20).any(is_quiet));
        Result::Ok(())
    });
}

#[test]
fn a_rank_needs_under_4_mib_beside_its_buffers() {
    const RANKS: usize = 8;
    const BUFFER_KIB: usize = 8 << 10;
    process::alone(&[], || {
        let kib = |key| field(&fs::read_to_string("/proc/self/status").unwrap(), key);
        let before = kib("VmRSS:");
        hccl::spawn(RANKS, |comm| {
            let stream = comm.device().new_stream()?;
            let x = stream.zeros::<i64>(BUFFER_KIB << 7)?;
            let mut y = stream.zeros::<i64>(BUFFER_KIB << 7)?;
            comm.all_reduce(&stream, &x, &mut y, Sum)?;
            comm.all_to_all(&stream, &x, &mut y)?;
            stream.synchronize()
        })?;
        let each = ((kib("VmHWM:") - before) / RANKS).saturating_sub(2 * BUFFER_KIB);
        assert!(each < 4 << 10, "{each} KiB a rank");
        Ok(())
    });
}
