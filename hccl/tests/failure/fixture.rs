//! Running a test in both modes, and work that fails or waits when it is told to.

use std::{
    fmt::Debug,
    fs,
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use acl::internal::prelude::*;
use cann_sys::Api;
use hccl::{Comm, Device, Error, Operand, ReduceOp, Result, SharedBuffer, Stream, testing};

pub use test_support::process::{in_both_modes, in_both_modes_with, is_hardware};

pub const TIMEOUT: Duration = Duration::from_secs(30);
/// The deadline of a wait that is expected never to succeed.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(100);
/// The code of a kernel that faults on an AI Core.
pub const AI_CORE_FAULT: i32 = 507015;
/// What the last request left in a buffer, and what [`produce`] writes over it.
pub const STALE: [i32; 4] = [7; 4];
pub const FRESH: [i32; 4] = [42; 4];

/// Makes the first all-reduce of `len` elements, after which one thread can make such calls for
/// all ranks.
pub fn connect(comm: Comm, len: usize) -> Result<Comm> {
    let stream = comm.device().new_stream()?;
    comm.all_reduce_in_place(&stream, &mut stream.zeros::<i32>(len)?, ReduceOp::Sum)?;
    stream.close()?;
    Ok(comm)
}

pub fn api() -> &'static Api {
    Device::new(0).unwrap().api()
}

/// A kernel that holds its stream until this is dropped.
pub struct Gate {
    _opener: Sender<()>,
    reached: Receiver<()>,
}

impl Gate {
    pub fn new(stream: &Stream) -> Result<Self> {
        let (opener, opened) = mpsc::channel();
        let (arrive, reached) = mpsc::channel();
        testing::kernel(stream, "gate", &[], move |_| {
            let _ = arrive.send(());
            let _ = opened.recv_timeout(2 * TIMEOUT);
            Ok(())
        })?;
        Ok(Self {
            _opener: opener,
            reached,
        })
    }

    /// Blocks until all earlier work of the stream has run, which the library does not learn.
    pub fn wait_until_reached(&self) {
        self.reached.recv_timeout(TIMEOUT).unwrap();
    }
}

/// Queues a kernel that fails with `code`.
pub fn fault(stream: &Stream, code: i32) -> Result<()> {
    testing::kernel(stream, "faulty", &[], move |_| {
        Err(Error::other("a bad address").with_code(code, None))
    })
}

/// Has a kernel fail on a new stream, and gives the error.
pub fn suffer_fault(device: Device, code: i32) -> Result<Error> {
    let stream = device.new_stream()?;
    fault(&stream, code)?;
    Ok(stream.synchronize().unwrap_err())
}

/// How a stream loses its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Fault,
    Abort,
}

pub const LOSSES: [Loss; 2] = [Loss::Fault, Loss::Abort];

/// Work that is held at a gate, and is about to be lost.
pub struct PendingLoss {
    pub gate: Gate,
    loss: Loss,
}

impl PendingLoss {
    /// All that is queued on `stream` after this call is lost by [`trigger`](Self::trigger).
    pub fn new(stream: &Stream, loss: Loss) -> Result<Self> {
        let gate = Gate::new(stream)?;
        if loss == Loss::Fault {
            fault(stream, AI_CORE_FAULT)?;
        }
        Ok(Self { gate, loss })
    }

    pub fn trigger(self, stream: &Stream) -> Result<()> {
        self.gate.wait_until_reached();
        match self.loss {
            Loss::Fault => Ok(()),
            Loss::Abort => stream.abort(),
        }
    }
}

/// Queues a kernel that writes [`FRESH`].
pub fn produce(stream: &Stream, x: &SharedBuffer<i32>) -> Result<()> {
    let mut x = x.view_mut();
    testing::kernel(stream, "produce", &[Operand::output(&mut x)], |memory| {
        memory.write(0, &FRESH)
    })
}

/// Requires an error that names the cause of `loss`.
#[track_caller]
pub fn assert_lost<T: Debug>(outcome: Result<T>, loss: Loss) {
    let error = outcome.expect_err("the work was lost");
    match loss {
        Loss::Fault => assert_eq!(error.code(), Some(AI_CORE_FAULT), "{error:?}"),
        Loss::Abort => assert!(error.to_string().contains("aborted"), "{error:?}"),
    }
}

/// Calls `query` until it gives a value or an error.
#[track_caller]
pub fn poll<T>(mut query: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = query()? {
            return Ok(value);
        }
        assert!(start.elapsed() < TIMEOUT, "it was polled in vain");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Calls `query` until it gives true or an error.
#[track_caller]
pub fn until(mut query: impl FnMut() -> Result<bool>) -> Result<()> {
    poll(|| Ok(query()?.then_some(())))
}

/// A number of `/proc/self/status`, such as "Threads:".
pub fn process_status(key: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    let number = line.and_then(|line| line.split_whitespace().next());
    number.unwrap().parse().unwrap()
}
