//! Events and completions as futures.

use std::time::Duration;

use acl::{ErrorKind::Timeout, Result};
use test_support::assert_fails;

use crate::{
    hold,
    lifetimes::{is_kept, watched},
    stream,
};

#[tokio::test]
async fn a_pending_future_leaves_a_single_threaded_executor_free() -> Result<()> {
    let stream = stream()?;
    let gate = hold(&stream)?;
    let event = stream.record()?;
    let completion = stream.completion()?;
    let open = async {
        tokio::time::sleep(Duration::from_millis(10)).await;
        assert!(!event.query().unwrap());
        drop(gate);
    };
    let (first, second, ()) = tokio::join!(completion, async { (&event).await }, open);
    first.and(second)
}

#[tokio::test]
async fn cancelling_a_future_keeps_the_work_and_its_memory() -> Result<()> {
    let stream = stream()?;
    let (x, count) = watched(&stream, &[6])?;
    let mut y = stream.zeros::<i32>(1)?;
    let gate = hold(&stream)?;
    stream.copy(&x, &mut y)?;
    drop(x);
    let cancelled = tokio::time::timeout(Duration::from_millis(5), stream.completion()?).await;
    assert!(cancelled.is_err() && is_kept(&count));
    drop(gate);
    tokio::spawn(stream.completion()?).await.unwrap()?;
    assert_eq!(stream.download(&y)?, [6]);
    Ok(())
}

#[test]
fn a_bare_executor_sees_the_deadline_and_then_the_result() -> Result<()> {
    let stream = stream()?;
    let gate = hold(&stream)?;
    let with_short_deadline = stream.completion()?.with_timeout(Duration::from_millis(5));
    assert_fails(pollster::block_on(with_short_deadline), Timeout, "5ms");
    let with_long_deadline = stream.completion()?;
    assert!(!with_long_deadline.query()?);
    drop(gate);
    pollster::block_on(with_long_deadline)
}
