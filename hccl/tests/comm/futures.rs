//! Collectives as futures.

use std::{
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};

use hccl::{Comm, Completion, Config, Device, ErrorKind::*, ReduceOp::Sum, Result};
use test_support::{assert_fails, assert_mentions, process};

use crate::{connected, endurance::entries};

fn pair() -> Result<Vec<Comm>> {
    Comm::from_devices(&Device::all()?[..2], &Config::new())
}

async fn sum_of(comm: Comm, len: usize, delay: Duration) -> Result<Vec<i32>> {
    tokio::time::sleep(delay).await;
    let stream = comm.device().new_stream()?;
    let mut x = stream.upload(&vec![comm.rank() as i32 + 1; len])?;
    comm.all_reduce_in_place(&stream, &mut x, Sum)?;
    stream.completion()?.await?;
    stream.download(&x)
}

#[tokio::test]
async fn two_ranks_share_one_executor_thread() -> Result<()> {
    let start = |comm: Comm| {
        let delay = Duration::from_millis(20 * comm.rank() as u64);
        tokio::spawn(sum_of(comm, 2, delay))
    };
    let comms = connected(2, |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<i32>(2)?, Sum)
    })?;
    for task in comms.into_iter().map(start).collect::<Vec<_>>() {
        assert_eq!(task.await.unwrap()?, [3, 3]);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_future_reports_the_failure_of_its_collective() -> Result<()> {
    let start = |comm: Comm| {
        let len = 1000 + comm.rank();
        tokio::spawn(sum_of(comm, len, Duration::ZERO))
    };
    let comms = connected(2, |comm, stream| {
        let sum = |len| comm.all_reduce_in_place(stream, &mut stream.zeros::<i32>(len)?, Sum);
        sum(1000).and_then(|()| sum(1001))
    })?;
    for task in comms.into_iter().map(start).collect::<Vec<_>>() {
        assert_mentions(&task.await.unwrap().unwrap_err(), &["1000", "1001"]);
    }
    Ok(())
}

#[test]
fn a_future_that_expires_poisons_the_communicator() -> Result<()> {
    let comms = pair()?;
    let stream = comms[0].device().new_stream()?;
    comms[0].barrier(&stream)?;
    let hasty = stream
        .completion()?
        .with_timeout(Duration::from_millis(300));
    assert_fails(pollster::block_on(hasty), Timeout, &["rank 1"]);
    assert_fails(comms[0].barrier(&stream), Poisoned, &["300ms"]);
    Ok(())
}

#[test]
fn a_thousand_pending_futures_need_no_more_threads_than_one() {
    process::alone(&[], || {
        let comms = connected(2, Comm::barrier)?;
        let streams = [
            comms[0].device().new_stream()?,
            comms[1].device().new_stream()?,
        ];
        let pending = || -> Result<Completion> {
            comms[0].barrier(&streams[0])?;
            let mut future = streams[0].completion()?;
            assert!(
                Pin::new(&mut future)
                    .poll(&mut Context::from_waker(Waker::noop()))
                    .is_pending()
            );
            Ok(future)
        };
        let mut futures = vec![pending()?];
        let threads = entries("/proc/self/task");
        futures.extend((1..1000).map(|_| pending().unwrap()));
        assert!(entries("/proc/self/task") <= threads);
        (0..1000).try_for_each(|_| comms[1].barrier(&streams[1]))?;
        futures.into_iter().try_for_each(pollster::block_on)
    });
}
