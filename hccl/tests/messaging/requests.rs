//! The request style.

use std::{
    iter, mem,
    pin::pin,
    sync::Arc,
    task::{Context, Waker},
    thread,
    time::Instant,
};

use hccl::{
    ErrorKind, Result,
    messaging::{Config, RequestSet},
};

use crate::fixture::*;

on_both_transports!(
    messages_of_every_size_arrive_whole,
    matching_is_exact_and_ordered,
    a_send_finishes_only_when_it_is_received,
    a_wrong_buffer_leaves_the_message_receivable,
    dropped_and_forgotten_handles_block_nothing,
    a_slow_tag_is_refused_and_stalls_no_other,
    the_smaller_message_limit_holds,
    pools_lend_blocks_and_outlive_their_endpoint,
    ten_thousand_requests_are_each_reported_once,
    threads_share_an_endpoint,
    futures_run_on_tokio,
    cancelled_futures_lose_nothing,
);

fn messages_of_every_size_arrive_whole(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    for len in [0, 1, 4095, 65535, 65536, 65537, 1 << 20, (3 << 20) + 1] {
        let mut send = a.isend(pattern(len, len), 1, 5)?;
        let message = b.probe(0, 5, LONG)?;
        assert_eq!((message.peer(), message.tag(), message.len()), (0, 5, len));
        let received = message.recv(vec![0xee_u8; len + 2])?.wait(LONG)?;
        assert!(received[..len] == pattern(len, len) && received[len..] == [0xee; 2]);
        assert!(send.wait(LONG)? == pattern(len, len));
    }
    Ok(())
}

fn matching_is_exact_and_ordered(transport: &Transport) -> Result<()> {
    let [a, b, c] = transport.group(&Config::new());
    // The last two map to the same C tag in libhccd.
    let tags = [0, 1, 1 << 30, u32::MAX, u32::MAX - 1_000_000_007];
    for index in 0..3 {
        for tag in tags {
            drop(a.isend(vec![0, tag, index], 2, tag)?);
            drop(b.isend(Arc::from([1, tag, index]), 2, tag)?);
        }
    }
    for tag in tags.into_iter().rev() {
        for peer in [1, 0] {
            for index in 0..3 {
                assert_eq!(c.recv::<u32>(peer, tag, LONG)?, [peer as u32, tag, index]);
            }
            assert!(c.try_probe(peer, tag)?.is_none());
        }
    }
    assert_error(
        a.isend(vec![1u8], 0, 0).unwrap_err(),
        ErrorKind::InvalidInput,
        "itself",
    );
    assert_error(
        a.try_probe(3, 0).unwrap_err(),
        ErrorKind::InvalidInput,
        "no rank 3",
    );
    a.close()?;
    b.close()
}

fn a_send_finishes_only_when_it_is_received(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    assert_eq!(b.try_recv::<u8>(0, 9)?, None);
    assert_error(
        b.probe(0, 9, SHORT).unwrap_err(),
        ErrorKind::Timeout,
        "rank 0 has sent nothing on tag 9",
    );
    let mut send = a.isend(String::from("hello"), 1, 9)?;
    let message = b.probe(0, 9, LONG)?;
    let failed = send.wait(SHORT).unwrap_err();
    assert!(failed.buffer.is_none() && send.query().is_none());
    assert_error(
        failed,
        ErrorKind::Timeout,
        "rank 1 has not received the 5 bytes",
    );
    assert_eq!(*message.recv(Box::from([0u8; 5]))?.wait(LONG)?, *b"hello");
    assert_eq!(send.wait(LONG)?, "hello");
    assert_error(
        send.wait(LONG).unwrap_err(),
        ErrorKind::InvalidInput,
        "already",
    );
    Ok(())
}

fn a_wrong_buffer_leaves_the_message_receivable(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let mut send = a.isend(vec![1.5f32, 2.5], 1, 0)?;
    assert_error(
        b.recv::<u32>(0, 0, LONG).unwrap_err(),
        ErrorKind::InvalidInput,
        "2 x f32",
    );
    let short = b.probe(0, 0, LONG)?.recv(vec![7f32]).unwrap_err();
    assert_error(short.error, ErrorKind::InvalidInput, "holds 1 x f32");
    let (message, buffer) = short.value;
    assert_eq!(buffer, [7.0]);
    let mistyped = message.recv(vec![0i32; 2]).unwrap_err();
    assert_error(mistyped.error, ErrorKind::InvalidInput, "holds 2 x i32");
    assert_eq!(
        mistyped.value.0.recv(vec![0f32; 2])?.wait(LONG)?,
        [1.5, 2.5]
    );
    Ok(send.wait(LONG).map(drop)?)
}

fn dropped_and_forgotten_handles_block_nothing(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    for len in [8, 200_000] {
        let mut discarded = a.isend(pattern(0, len), 1, 0)?;
        mem::forget(a.isend(pattern(1, len), 1, 0)?);
        drop(a.isend(pattern(2, len), 1, 0)?);
        let mut last = a.isend(pattern(3, len), 1, 0)?;
        drop(b.probe(0, 0, LONG)?);
        discarded.wait(LONG)?;
        assert!(b.recv::<u8>(0, 0, LONG)? == pattern(1, len));
        drop(b.probe(0, 0, LONG)?.recv(vec![0u8; len])?);
        assert!(b.recv::<u8>(0, 0, LONG)? == pattern(3, len));
        last.wait(LONG)?;
    }
    a.close()
}

fn a_slow_tag_is_refused_and_stalls_no_other(transport: &Transport) -> Result<()> {
    let config = Config::new()
        .with_max_pending(40)
        .with_max_pending_bytes(3 << 20);
    let [a, b] = transport.group(&config);
    // One tag reaches the limit on count, beyond the inline window, and the other that on bytes.
    let slow = [(1, 40, 60_000), (2, 3, 1 << 20)];
    for (tag, count, len) in slow {
        for index in 0..count {
            drop(a.isend(pattern(index, len), 1, tag)?);
        }
        let refused = a.isend(vec![9u8], 1, tag).unwrap_err();
        assert_eq!(refused.value, [9]);
        assert_error(refused, ErrorKind::NotReady, &format!("{count} messages"));
        let failed = a.send(vec![9u8], 1, tag, SHORT).unwrap_err();
        assert_eq!(
            (failed.error.kind(), failed.buffer),
            (ErrorKind::Timeout, Some(vec![9]))
        );
    }
    drop(a.isend(vec![42u8], 1, 3)?);
    let start = Instant::now();
    let mut polls =
        iter::repeat_with(|| b.try_recv::<u8>(0, 3)).take_while(|_| start.elapsed() < LONG);
    assert_eq!(polls.find_map(Result::transpose).unwrap()?, [42]);
    for (tag, count, len) in slow {
        thread::scope(|scope| -> Result<()> {
            let blocked = scope.spawn(|| a.send(pattern(count, len), 1, tag, LONG));
            for index in 0..=count {
                assert!(b.recv::<u8>(0, tag, LONG)? == pattern(index, len));
            }
            Ok(blocked.join().unwrap().map(drop)?)
        })?;
    }
    Ok(())
}

fn the_smaller_message_limit_holds(transport: &Transport) -> Result<()> {
    let [a, b] = transport.group_of([Config::new(), Config::new().with_max_message(100)]);
    for (from, to) in [(&a, &b), (&b, &a)] {
        let refused = from.isend(vec![0u32; 26], to.rank(), 0).unwrap_err();
        assert_error(
            refused,
            ErrorKind::InvalidInput,
            "104 bytes is above the limit of 100",
        );
        drop(from.isend(vec![1u32; 25], to.rank(), 0)?);
        assert_eq!(to.recv::<u32>(from.rank(), 0, LONG)?, [1; 25]);
    }
    Ok(())
}

fn pools_lend_blocks_and_outlive_their_endpoint(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let ours = a.pool::<u16>(2, 4)?;
    let theirs = b.pool::<u16>(1, 4)?;
    let mut first = ours.take(3)?;
    let mut second = ours.take(4)?;
    first.copy_from_slice(&[1, 2, 3]);
    second.fill(9);
    assert_error(ours.take(1).unwrap_err(), ErrorKind::NotReady, "in use");
    assert_error(
        theirs.take(5).unwrap_err(),
        ErrorKind::InvalidInput,
        "blocks of 4",
    );
    assert_error(
        a.pool::<u8>(0, 4).unwrap_err(),
        ErrorKind::InvalidInput,
        "empty",
    );
    assert_error(
        a.pool::<u8>(usize::MAX, 2).unwrap_err(),
        ErrorKind::OutOfMemory,
        "memory",
    );
    let mut send = a.isend(first, 1, 0)?;
    let received = b.probe(0, 0, LONG)?.recv(theirs.take(3)?)?.wait(LONG)?;
    drop(send.wait(LONG)?);
    assert_eq!(ours.available(), 1);
    drop((send, a, b, theirs));
    assert_eq!((&*received, &*second), (&[1, 2, 3][..], &[9; 4][..]));
    Ok(())
}

fn ten_thousand_requests_are_each_reported_once(transport: &Transport) -> Result<()> {
    const COUNT: u32 = 10_000;
    let [a, b] = transport.pair();
    let mut sends = RequestSet::new(&a);
    let mut receives = RequestSet::new(&b);
    for index in 0..COUNT {
        sends.push(a.isend(vec![index], 1, 0)?, index)?;
    }
    assert!(sends.test_some().is_empty());
    assert_error(
        sends.wait_some(SHORT).unwrap_err(),
        ErrorKind::Timeout,
        "none of 10000",
    );
    for index in 0..COUNT {
        receives.push(b.probe(0, 0, LONG)?.recv(vec![0u32; 2])?, index)?;
    }
    for set in [&mut sends, &mut receives] {
        let mut seen = Vec::new();
        while !set.is_empty() {
            for done in set.wait_some(LONG)? {
                assert_eq!((done.len, done.result?[0]), (1, done.user));
                seen.push(done.user);
            }
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..COUNT));
    }
    let foreign = receives.push(a.isend(vec![0], 1, 0)?, 0).unwrap_err();
    drop(b.probe(0, 0, LONG)?);
    assert_error(foreign, ErrorKind::InvalidInput, "another endpoint");
    Ok(())
}

fn threads_share_an_endpoint(transport: &Transport) -> Result<()> {
    let [a, b] = &transport.pair();
    thread::scope(|scope| {
        for tag in 0..4 {
            scope.spawn(move || {
                for index in 0..50 {
                    a.send(vec![tag, index], 1, tag, LONG).unwrap();
                    assert_eq!(a.recv::<u32>(1, tag, LONG).unwrap(), [tag + index]);
                }
            });
            scope.spawn(move || {
                for _ in 0..50 {
                    let sum: u32 = b.recv::<u32>(0, tag, LONG).unwrap().iter().sum();
                    b.send(vec![sum], 0, tag, LONG).unwrap();
                }
            });
        }
    });
    Ok(())
}

fn futures_run_on_tokio(transport: &Transport) -> Result<()> {
    let [a, b] = transport.group(&Config::new().with_max_pending(2));
    // With one thread, a future that blocked would hold up its own partner.
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(async {
        let mut tasks = tokio::task::JoinSet::<Result<u64>>::new();
        for value in 0..200 {
            let a = a.clone();
            let b = b.clone();
            let tag = value as u32 % 10;
            tasks.spawn(async move { Ok(b.recv_async::<u64>(0, tag, LONG).await?[0]) });
            tasks.spawn(async move { Ok(a.send_async(vec![value], 1, tag, LONG).await?[0]) });
        }
        let sum: Result<u64> = tasks.join_all().await.into_iter().sum();
        assert_eq!(sum?, 199 * 200);
        Ok(())
    })
}

fn cancelled_futures_lose_nothing(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let context = &mut Context::from_waker(Waker::noop());
    assert!(pin!(b.probe_async(0, 0, LONG)).poll(context).is_pending());
    let late = pollster::block_on(b.probe_async(0, 0, SHORT));
    assert_error(late.unwrap_err(), ErrorKind::Timeout, "sent nothing");
    let mut send = a.isend(vec![7u8], 1, 0)?;
    assert!(pin!(send.wait_async(LONG)).poll(context).is_pending());
    let mut set = RequestSet::new(&a);
    set.push(send, "the send")?;
    assert!(pin!(set.wait_some_async(LONG)).poll(context).is_pending());
    assert_eq!(pollster::block_on(b.recv_async::<u8>(0, 0, LONG))?, [7]);
    assert_eq!(
        pollster::block_on(set.wait_some_async(LONG))?[0].user,
        "the send"
    );
    Ok(())
}
