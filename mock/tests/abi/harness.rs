use std::{
    ffi::{CStr, c_void},
    fmt::Debug,
    ptr,
    sync::LazyLock,
    thread,
};

use cann_sys::*;

pub static API: LazyLock<Api> = LazyLock::new(|| hccl_mock::api().unwrap());
pub const F32: HcclDataType = HcclDataType::HCCL_DATA_TYPE_FP32;
pub const I32: HcclDataType = HcclDataType::HCCL_DATA_TYPE_INT32;
pub const SUM: HcclReduceOp = HcclReduceOp::HCCL_REDUCE_SUM;
/// No test waits for longer, in milliseconds.
pub const DEADLINE: i32 = 30_000;

pub const HARDWARE: (&str, &str) = ("HCCL_MOCK_MODE", "hardware");
pub const DEFAULT: (&str, &str) = ("HCCL_MOCK_MODE", "default");
pub const P310: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend310P3");
/// The code of an AI Core's fault, which a kernel gives by returning 1.
pub const FAULT: i32 = 507015;

/// A code and its message.
pub type Outcome = Result<(), (i32, String)>;

pub trait Code {
    fn number(self) -> i32;
}

impl Code for i32 {
    fn number(self) -> i32 {
        self
    }
}

impl Code for HcclResult {
    fn number(self) -> i32 {
        self.0 as i32
    }
}

pub fn outcome(code: impl Code) -> Outcome {
    match code.number() {
        0 => Ok(()),
        code => Err((
            code,
            unsafe { CStr::from_ptr(API.aclGetRecentErrMsg.unwrap()()) }
                .to_string_lossy()
                .into(),
        )),
    }
}

/// Calls a C function, for its [`Outcome`].
macro_rules! c {
    ($name:ident($($argument:expr),*)) => {{
        let function = $crate::harness::API.$name.unwrap();
        #[allow(clippy::macro_metavars_in_unsafe, unused_unsafe)]
        $crate::harness::outcome(unsafe { function($($argument),*) })
    }};
}

/// Calls a C function that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { c!($($call)*).unwrap() };
}

/// Checks the code of a failure, and that its message has all the `clues`.
#[track_caller]
pub fn fails<T: Debug>(outcome: Result<T, (i32, String)>, code: impl Code, clues: &[&str]) {
    let (actual, message) = outcome.unwrap_err();
    assert_eq!(actual, code.number(), "{message}");
    clues
        .iter()
        .for_each(|clue| assert!(message.contains(clue), "no {clue:?} in: {message}"));
}

/// Device memory of 32-bit integers.
pub struct Buffer {
    pub at: *mut c_void,
    pub len: usize,
}

impl Buffer {
    pub fn of(values: &[i32]) -> Self {
        let mut at = ptr::null_mut();
        let bytes = size_of_val(values);
        ok!(aclrtMalloc(&mut at, bytes.max(1), aclrtMemMallocPolicy(0)));
        if bytes > 0 {
            ok!(aclrtMemcpy(
                at,
                bytes,
                values.as_ptr().cast(),
                bytes,
                aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE
            ));
        }
        Self {
            at,
            len: values.len(),
        }
    }

    pub fn filled(value: i32, len: usize) -> Self {
        Self::of(&vec![value; len])
    }

    pub fn read(&self) -> Vec<i32> {
        let mut values = vec![0; self.len];
        let bytes = 4 * self.len;
        if bytes > 0 {
            let to = values.as_mut_ptr().cast();
            ok!(aclrtMemcpy(
                to,
                bytes,
                self.at,
                bytes,
                aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_HOST
            ));
        }
        values
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = c!(aclrtFree(self.at));
    }
}

pub struct Stream(pub aclrtStream);

impl Stream {
    pub fn on(device: u32) -> Self {
        ok!(aclrtSetDevice(device as i32));
        Self::new()
    }

    /// In a new context, which becomes the thread's.
    pub fn in_new_context(device: u32) -> Self {
        ok!(aclrtCreateContext(&mut ptr::null_mut(), device as i32));
        Self::new()
    }

    /// In the thread's context.
    pub fn new() -> Self {
        let mut stream = ptr::null_mut();
        ok!(aclrtCreateStream(&mut stream));
        Self(stream)
    }

    /// Sets stop mode.
    pub fn stopping(self) -> Self {
        ok!(aclrtSetStreamFailureMode(
            self.0,
            ACL_STOP_ON_FAILURE.into()
        ));
        self
    }

    pub fn is_idle(&self) -> Result<bool, (i32, String)> {
        let mut status = aclrtStreamStatus::ACL_STREAM_STATUS_NOT_READY;
        c!(aclrtStreamQuery(self.0, &mut status))?;
        Ok(status == aclrtStreamStatus::ACL_STREAM_STATUS_COMPLETE)
    }

    /// Checks that it is still busy after a short wait.
    #[track_caller]
    pub fn hangs(&self) {
        let waited = c!(aclrtSynchronizeStreamWithTimeout(self.0, 100));
        fails(waited, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, &[]);
    }

    pub fn sync(&self) -> Outcome {
        c!(aclrtSynchronizeStreamWithTimeout(self.0, DEADLINE))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = c!(aclrtDestroyStreamForce(self.0));
    }
}

pub struct Rank {
    pub rank: u32,
    pub size: u32,
    pub comm: HcclComm,
    pub stream: Stream,
}

pub fn root_info() -> HcclRootInfo {
    let mut root = HcclRootInfo::default();
    ok!(aclrtSetDevice(0));
    ok!(HcclGetRootInfo(&mut root));
    root
}

impl Rank {
    pub fn join(root: &HcclRootInfo, rank: u32, size: u32) -> Result<Self, (i32, String)> {
        let stream = Stream::on(rank);
        let mut comm = ptr::null_mut();
        c!(HcclCommInitRootInfo(size, root, rank, &mut comm))?;
        Ok(Self {
            rank,
            size,
            comm,
            stream,
        })
    }

    /// Makes the first small all-reduce, after which such a call does not wait for the peers.
    pub fn connect(&self) {
        let x = Buffer::filled(0, 1);
        self.sum(&x).unwrap();
        self.stream.sync().unwrap();
    }

    /// Enqueues an in-place sum.
    pub fn sum(&self, buffer: &Buffer) -> Outcome {
        c!(HcclAllReduce(
            buffer.at,
            buffer.at,
            buffer.len as u64,
            I32,
            SUM,
            self.comm,
            self.stream.0
        ))
    }

    pub fn send(&self, buffer: &Buffer, peer: u32) {
        ok!(HcclSend(
            buffer.at,
            buffer.len as u64,
            I32,
            peer,
            self.comm,
            self.stream.0
        ));
    }

    pub fn recv(&self, buffer: &Buffer, peer: u32) {
        ok!(HcclRecv(
            buffer.at,
            buffer.len as u64,
            I32,
            peer,
            self.comm,
            self.stream.0
        ));
    }

    /// The sub-group of `members`, with a stream of its own.
    pub fn split(&self, id: u64, members: &[u32]) -> Self {
        let rank = members
            .iter()
            .position(|&member| member == self.rank)
            .unwrap() as u32;
        let mut parent = self.comm;
        let mut members = members.to_vec();
        let size = members.len() as u32;
        let mut config = HcclCommConfig::portable(12);
        let mut comm = ptr::null_mut();
        ok!(HcclCreateSubCommConfig(
            &mut parent,
            size,
            members.as_mut_ptr(),
            id,
            rank,
            &mut config,
            &mut comm
        ));
        Self {
            rank,
            size,
            comm,
            stream: Stream::on(self.rank % 8),
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let destroyed = c!(HcclCommDestroy(self.comm));
        if !thread::panicking() {
            destroyed.unwrap();
        }
    }
}

impl Rank {
    /// For a test that looks at the outcome. Dropping the rank then does nothing more.
    pub fn destroy(&mut self) -> Outcome {
        c!(HcclCommDestroy(self.comm)).map(|()| self.comm = ptr::null_mut())
    }
}

/// Runs `body` on `size` threads.
pub fn threads<T: Send>(size: u32, body: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..size)
            .map(|rank| scope.spawn(move || body(rank)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// Runs `body` on a group of threads.
pub fn group<T: Send>(size: u32, body: impl Fn(Rank) -> T + Sync) -> Vec<T> {
    let root = root_info();
    threads(size, |rank| body(Rank::join(&root, rank, size).unwrap()))
}

/// Enqueues `body` as a kernel that touches no memory.
pub fn kernel(stream: &Stream, body: impl Fn() -> i32 + Send + 'static) {
    launch(stream, &[], move |_| body());
}

/// Enqueues `body` as a kernel, which gets the host addresses of `buffers`.
pub fn launch(
    stream: &Stream,
    buffers: &[&Buffer],
    body: impl Fn(*const *mut c_void) -> i32 + Send + 'static,
) {
    type Body = Box<dyn Fn(*const *mut c_void) -> i32>;
    unsafe extern "C" fn run(user: *mut c_void, host: *const *mut c_void) -> i32 {
        unsafe { (*user.cast::<Body>())(host) }
    }
    unsafe extern "C" fn release(user: *mut c_void) {
        drop(unsafe { Box::from_raw(user.cast::<Body>()) });
    }
    let user = Box::into_raw(Box::new(Box::new(body) as Body)).cast();
    let accesses = Vec::from_iter(buffers.iter().map(|buffer| hcclMockAccess {
        addr: buffer.at,
        size: 4 * buffer.len as u64,
        reads: 1,
        writes: 1,
    }));
    ok!(hcclMockLaunchKernel(
        stream.0,
        c"test".as_ptr(),
        accesses.as_ptr(),
        accesses.len() as u32,
        Some(run),
        Some(release),
        user
    ));
}

/// Holds a stream until the result is dropped.
pub fn gate(stream: &Stream) -> std::sync::mpsc::Sender<()> {
    let (open, opened) = std::sync::mpsc::channel();
    kernel(stream, move || opened.recv().map_or(0, |()| 0));
    open
}

pub fn event() -> aclrtEvent {
    let mut event = ptr::null_mut();
    ok!(aclrtCreateEventExWithFlag(
        &mut event,
        ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE
    ));
    event
}

/// A new event, behind the work so far.
pub fn record(stream: &Stream) -> aclrtEvent {
    let event = event();
    ok!(aclrtRecordEvent(event, stream.0));
    event
}

pub fn is_complete(event: aclrtEvent) -> Result<bool, (i32, String)> {
    let mut status = aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY;
    c!(aclrtQueryEventStatus(event, &mut status))?;
    Ok(status == aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE)
}

pub fn current_context() -> aclrtContext {
    let mut context = ptr::null_mut();
    ok!(aclrtGetCurrentContext(&mut context));
    context
}

/// Makes later work on `then` wait for the work so far on `first`.
pub fn order(first: &Stream, then: &Stream) {
    let event = record(first);
    ok!(aclrtStreamWaitEvent(then.0, event));
    ok!(aclrtDestroyEvent(event));
}

/// Enqueues setting every byte.
pub fn fill(stream: &Stream, buffer: &Buffer, byte: i32) {
    try_fill(stream, buffer, byte).unwrap();
}

pub fn try_fill(stream: &Stream, buffer: &Buffer, byte: i32) -> Outcome {
    c!(aclrtMemsetAsync(
        buffer.at,
        4 * buffer.len,
        byte,
        4 * buffer.len,
        stream.0
    ))
}

/// Enqueues a copy.
pub fn copy(stream: &Stream, from: &Buffer, to: &Buffer) {
    let kind = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
    ok!(aclrtMemcpyAsync(
        to.at,
        4 * to.len,
        from.at,
        4 * from.len,
        kind,
        stream.0
    ));
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(
            start.elapsed().as_millis() < DEADLINE as u128,
            "it never came true"
        );
        thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// A barrier for one use, with a deadline.
pub struct Barrier(std::sync::atomic::AtomicU32);

impl Barrier {
    pub fn of(count: u32) -> Self {
        Self(count.into())
    }

    pub fn wait(&self) {
        use std::sync::atomic::Ordering::SeqCst;
        self.0.fetch_sub(1, SeqCst);
        eventually(|| self.0.load(SeqCst) == 0);
    }
}
