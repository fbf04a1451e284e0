//! Capture, replay and drop.

use std::panic::{AssertUnwindSafe, catch_unwind};

use acl::{Device, Error, ErrorKind::*, Operand, Result, testing};
use test_support::assert_fails;

use crate::{
    hold,
    lifetimes::{is_kept, watched},
    stream,
};

#[test]
fn a_graph_keeps_its_buffers_and_a_replay_keeps_the_graph() -> Result<()> {
    let stream = stream()?;
    let (step, count) = watched(&stream, &[5])?;
    let mut total = stream.zeros::<i32>(1)?;
    let graph = stream.capture(|stream| {
        let operands = [Operand::input(&step), Operand::in_place(&mut total)];
        testing::kernel(stream, "add", &operands, |memory| {
            memory.write(1, &[memory.read::<i32>(0)?[0] + memory.read::<i32>(1)?[0]])
        })
    })?;
    drop(step);
    assert_eq!(stream.download(&total)?, [0]);
    let gate = hold(&stream)?;
    (0..3).try_for_each(|_| graph.replay(&stream))?;
    assert_fails(
        graph.replay(&Device::new(1)?.new_stream()?),
        InvalidInput,
        "of device 0",
    );
    drop(graph);
    assert!(is_kept(&count));
    drop(gate);
    assert_eq!(stream.download(&total)?, [15]);
    assert!(!is_kept(&count));
    Ok(())
}

#[test]
fn a_second_stream_joins_a_capture_by_events() -> Result<()> {
    let main = stream()?;
    let side = stream()?;
    let mut x = main.zeros::<u8>(1)?;
    let mut y = main.zeros::<u8>(1)?;
    let graph = main.capture(|main| {
        side.wait_event(&main.record()?)?;
        side.fill(&mut x, 8)?;
        main.wait_event(&side.record()?)?;
        main.copy(&x, &mut y)
    })?;
    graph.replay(&main)?;
    assert_eq!(main.download(&y)?, [8]);
    let never_joined = main.capture(|main| {
        side.wait_event(&main.record()?)?;
        side.fill(&mut x, 9)
    });
    assert_fails(never_joined, InvalidInput, "joined back");
    Ok(())
}

#[test]
fn waits_are_refused_during_a_capture_and_do_not_invalidate_it() -> Result<()> {
    let stream = stream()?;
    let mut x = stream.zeros::<u8>(1)?;
    let graph = stream.capture(|stream| {
        assert_fails(stream.synchronize(), InvalidInput, "being captured");
        assert_fails(stream.query(), InvalidInput, "being captured");
        assert_fails(stream.upload(&[1]), InvalidInput, "being captured");
        assert_fails(stream.download(&x), InvalidInput, "being captured");
        assert_fails(stream.capture(|_| Ok(())), InvalidInput, "being captured");
        assert_fails(stream.record()?.synchronize(), InvalidInput, "into a graph");
        stream.fill(&mut x, 3)
    })?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&x)?, [3]);
    Ok(())
}

#[test]
fn an_error_or_a_panic_ends_the_capture() -> Result<()> {
    let stream = stream()?;
    assert_fails(
        stream.capture(|_| Err(Error::other("no shape"))),
        Other,
        "no shape",
    );
    assert!(catch_unwind(AssertUnwindSafe(|| stream.capture(|_| panic!("no shape")))).is_err());
    assert_eq!(stream.capture_id()?, None);
    stream.synchronize()
}

#[test]
fn the_host_cannot_borrow_pinned_memory_that_a_graph_uses() -> Result<()> {
    let stream = stream()?;
    let x = stream.upload(&[4u8])?;
    let mut host = stream.device().alloc_pinned(1)?;
    let graph = stream.capture(|stream| stream.copy(&x, &mut host))?;
    graph.replay(&stream)?;
    drop(graph);
    assert_fails(host.as_slice(), InvalidInput, "a graph uses");
    stream.synchronize()?;
    assert_eq!(host.as_slice()?, [4]);
    Ok(())
}
