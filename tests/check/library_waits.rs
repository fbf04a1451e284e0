//! Races that the library's own waits must not hide. Each program also has a sound variant, in
//! which the library has seen the work finish before the program waits for it.

use std::{
    pin::pin,
    sync::{Barrier, mpsc},
    task::{Context, Waker},
    thread,
    time::Duration,
};

use hccl::{
    Device, Operand, ReduceOp, Result, Secret, SharedBuffer, Stream,
    link::{Extent, Link, Region},
    messaging::{Config, Endpoint, Listener},
    testing,
};

use crate::expect;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Long enough for the library's threads to see the work finish, as a rule. The verdict does not
/// depend on it.
fn pause() {
    thread::sleep(Duration::from_millis(150));
}

struct End {
    link: Link,
    stream: Stream,
    buffer: SharedBuffer<u8>,
}

impl End {
    fn put(&self) -> Result<hccl::link::Transfer> {
        let remote = self.link.remote_region("data")?;
        self.link
            .put(&self.buffer, &remote, [Extent::new(0, 0, 32)])
    }

    fn get(&self, offset: usize) -> Result<hccl::link::Transfer> {
        let remote = self.link.remote_region("data")?;
        let extents = [Extent::new(offset, offset, 32)];
        self.link.get(&mut self.buffer.view_mut(), &remote, extents)
    }
}

/// Runs each function at one end of a link, between devices 0 and 1.
fn linked(
    first: impl FnOnce(End) -> Result<()> + Send,
    second: impl FnOnce(End) -> Result<()>,
) -> Result<()> {
    let secret = Secret::new("a secret of this test")?;
    let offer = |index| {
        let stream = Device::new(index)?.new_stream()?;
        let buffer = stream.device().alloc_aligned::<u8>(64)?;
        stream.upload_into(&[index as u8; 64], &mut buffer.view_mut())?;
        let region = Region::register("data", &buffer)?;
        let builder = Link::builder(stream.device()).with_region(&region);
        Ok::<_, hccl::Error>((stream, buffer, builder))
    };
    let (stream, buffer, builder) = offer(1)?;
    let listener = builder.listen("127.0.0.1:0", &secret)?;
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            let (stream, buffer, builder) = offer(0)?;
            let link = builder.connect(listener.local_addr(), &secret)?;
            first(End {
                link,
                stream,
                buffer,
            })
        });
        let link = listener.accept(TIMEOUT)?;
        second(End {
            link,
            stream,
            buffer,
        })?;
        other.join().unwrap()
    })
}

/// Takes one notification, reads the buffer, and keeps the link until the peer closes it.
fn read_when_notified(end: End) -> Result<()> {
    end.link.notification(TIMEOUT)?;
    end.stream.download(&end.buffer)?;
    assert!(end.link.notification(TIMEOUT).is_err());
    Ok(())
}

#[test]
fn a_notification_does_not_free_the_source_of_a_put() {
    let cases = [
        ("early", &["memory-conflict"][..]),
        ("wait", &[]),
        ("await", &[]),
    ];
    expect(&cases, |variant| {
        let send = |end: End| {
            let put = end.put()?;
            end.link.notify(b"landed")?;
            pause();
            match variant {
                "wait" => put.wait()?,
                "await" => pollster::block_on(put)?,
                _ => {}
            }
            end.stream.fill(&mut end.buffer.view_mut(), 7)
        };
        linked(send, read_when_notified)
    });
}

#[test]
fn a_requests_wait_for_its_kernel_orders_only_the_request() {
    let cases = [
        ("no event", &["memory-conflict"][..]),
        ("other stream", &["memory-conflict"]),
        ("event", &[]),
    ];
    expect(&cases, |variant| {
        let send = |end: End| {
            let mut copy = end.stream.device().alloc::<u8>(64)?;
            let other = end.stream.device().new_stream()?;
            end.stream.fill(&mut end.buffer.view_mut(), 7)?;
            let mut request = end.link.request().with_notification(b"landed");
            if variant != "no event" {
                request = request.after(&end.stream.record()?);
            }
            let remote = end.link.remote_region("data")?;
            let request = request.put(&end.buffer, &remote, [Extent::new(0, 0, 32)])?;
            pause();
            if variant == "other stream" {
                other.copy(&end.buffer, &mut copy)?;
            }
            request.wait()?;
            other.synchronize().and(end.stream.synchronize())
        };
        linked(send, read_when_notified)
    });
}

#[test]
fn a_second_get_does_not_finish_the_first() {
    expect(&[("early", &["early-copy"]), ("query", &[])], |variant| {
        let fetch = |end: End| {
            let first = end.get(0)?;
            pause();
            let second = end.get(32)?;
            while variant == "query" && !first.query()? {}
            end.stream.download(&end.buffer.slice(0..32)?)?;
            second.wait()?;
            end.link.notify(b"done")
        };
        linked(fetch, read_when_notified)
    });
}

#[test]
fn a_peer_that_has_closed_orders_only_a_program_that_learns_of_it() {
    let cases = [
        ("early", &["early-copy"][..]),
        ("told", &[]),
        ("closed", &[]),
    ];
    expect(&cases, |variant| {
        let closed = Barrier::new(2);
        let send = |end: End| {
            end.put()?.wait()?;
            end.link.close()?;
            closed.wait();
            Ok(())
        };
        linked(send, |end| {
            closed.wait();
            match variant {
                "told" => assert!(end.link.notification(TIMEOUT).is_err()),
                "closed" => end.link.close()?,
                _ => {}
            }
            end.stream.download(&end.buffer).map(drop)
        })
    });
}

#[test]
fn a_receive_orders_nothing_until_its_outcome_is_taken() {
    expect(&[("left", &["early-copy"]), ("taken", &[])], |variant| {
        let secret = Secret::new("a secret of this test")?;
        let new_pool = |index| {
            let stream = Device::new(index)?.new_stream()?;
            let pool = stream.device().alloc_aligned::<u8>(64)?;
            stream.upload_into(&[index as u8; 64], &mut pool.view_mut())?;
            let link =
                Link::builder(stream.device()).with_region(&Region::register("pool", &pool)?);
            Ok::<_, hccl::Error>((stream, pool, Config::new().with_device_pools(link)))
        };
        let (stream, pool, config) = new_pool(0)?;
        let mut listener = Listener::bind("127.0.0.1:0", &secret)?;
        let address = listener.local_addr();
        thread::scope(|scope| {
            let sender = scope.spawn(|| {
                let (_, pool, config) = new_pool(1)?;
                let endpoint = Endpoint::connect(address, &secret, &config)?;
                endpoint.send(pool, 0, 0, TIMEOUT)?;
                Ok::<_, hccl::Error>(endpoint)
            });
            let endpoint = listener.accept(&config, TIMEOUT)?;
            let mut request = endpoint.probe(1, 0, TIMEOUT)?.recv(pool.clone())?;
            // The send ends only when the receiver's endpoint has seen the bytes land.
            let _sender = sender.join().unwrap()?;
            if variant == "taken" {
                request.wait(TIMEOUT)?;
            }
            stream.download(&pool).map(drop)
        })
    });
}

/// Polls a future of the stream's work while that is held up, so that the library's thread watches
/// it. Awaits it only if `takes` is set.
fn watch(stream: &Stream, takes: bool) -> Result<()> {
    let (open, gate) = mpsc::channel::<()>();
    testing::kernel(stream, "gate", &[], move |_| {
        let _ = gate.recv_timeout(TIMEOUT);
        Ok(())
    })?;
    let mut future = pin!(stream.completion()?);
    let polled = future
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending());
    drop(open);
    pause();
    if takes {
        pollster::block_on(future)
    } else {
        Ok(())
    }
}

#[test]
fn a_future_orders_nothing_until_its_outcome_is_taken() {
    expect(&[("left", &["early-copy"]), ("taken", &[])], |variant| {
        let writer = Device::new(0)?.new_stream()?;
        let reader = Device::new(0)?.new_stream()?;
        let x = writer.zeros::<u8>(16)?;
        watch(&writer, variant == "taken")?;
        reader.download(&x).map(drop)
    });
}

#[test]
fn a_communicator_keeps_its_order_when_the_library_has_seen_its_work_finish() {
    expect(&[("", &[])], |_| {
        let ranks = hccl::spawn(2, |comm| {
            let first = comm.device().new_stream()?;
            let second = comm.device().new_stream()?;
            let mut x = first.upload(&[1f32; 8])?;
            comm.all_reduce_in_place(&first, &mut x, ReduceOp::Sum)?;
            watch(&first, false)?;
            comm.all_reduce_in_place(&second, &mut x, ReduceOp::Sum)?;
            second.download(&x)
        });
        assert_eq!(ranks?, [[4.0; 8]; 2]);
        Ok(())
    });
}

#[test]
fn releasing_dropped_buffers_orders_only_their_frees() {
    let racy = &["early-copy"][..];
    let cases = [
        ("checkpoint", racy),
        ("reclaim", racy),
        ("synchronized", &[]),
    ];
    expect(&cases, |variant| {
        let device = Device::new(0)?;
        let writer = device.new_stream()?;
        let reader = device.new_stream()?;
        let x = writer.zeros::<u8>(16)?;
        for _ in 0..if variant == "reclaim" { 1 } else { 600 } {
            writer.zeros::<u8>(16)?;
        }
        if variant == "reclaim" {
            assert!(device.alloc::<u8>(1 << 46).is_err());
        }
        pause();
        if variant == "synchronized" {
            writer.synchronize()?;
        }
        reader.download(&x).map(drop)
    });
}

#[test]
fn another_threads_query_earns_a_note() {
    let reports = expect(&[("query", &[]), ("synchronize", &[])], |variant| {
        let writer = Device::new(0)?.new_stream()?;
        let reader = Device::new(0)?.new_stream()?;
        let x = writer.zeros::<u8>(16)?;
        let event = writer.record()?;
        let monitor = || {
            while variant == "query" && !event.query()? {}
            if variant == "query" {
                Ok(())
            } else {
                event.synchronize()
            }
        };
        thread::scope(|scope| scope.spawn(monitor).join().unwrap())?;
        reader.download(&x).map(drop)
    });
    if let Some(reports) = reports {
        let notes = |at: usize| reports[at]["reports"][0]["notes"].to_string();
        assert!(notes(0).contains("only another thread's query"));
        assert_eq!(notes(1), "[]");
    }
}

#[test]
fn a_kernel_may_read_a_cache_that_is_partly_filled() {
    expect(
        &[("empty", &["unwritten-read"]), ("part", &[])],
        |variant| {
            let stream = Device::new(0)?.new_stream()?;
            let mut cache = stream.device().alloc::<f32>(64)?;
            if variant == "part" {
                stream.fill(&mut cache.slice_mut(0..8)?, 1.0)?;
            }
            testing::kernel(&stream, "attention", &[Operand::input(&cache)], |_| Ok(()))
        },
    );
}
