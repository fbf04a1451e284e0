//! The user's code on a stream: stand-in kernels and host functions.

use std::{
    cell::{Cell, RefCell},
    ffi::{c_char, c_void},
    sync::Arc,
};

use cann_sys::*;

use crate::{
    entry::{Arg, Bind, In, Out},
    error::{Fail, Result},
    memory::Span,
    stream::{Body, Job, Kernel, KernelAccess, Stream, Task},
};

pub(super) fn install(api: &mut Api) {
    api.hcclMockLaunchKernel(launch_kernel);
    api.hcclMockDeclareKernel(declare_kernel);
    api.aclrtLaunchHostFunc(launch_host_function);
    api.hcclMockDescribeFailure(|text: In<c_char>| {
        DESCRIPTION.set(Some(text.text().into()));
        Ok(())
    });
    api.hcclMockNoteAccess(|index: u32, range: In<hcclMockAccess>| {
        NOTED.with_borrow_mut(|noted| noted.push((index as usize, access(range.get()))));
        Ok(())
    });
}

fn access(range: &hcclMockAccess) -> KernelAccess {
    KernelAccess {
        reads: range.reads != 0,
        writes: range.writes != 0,
        address: range.addr.addr(),
        bytes: range.size as usize,
    }
}

thread_local! {
    /// The failure message of the kernel that this thread is running.
    static DESCRIPTION: Cell<Option<String>> = const { Cell::new(None) };
    /// The ranges that it says it has used, each with the index of its declared access.
    static NOTED: RefCell<Vec<(usize, KernelAccess)>> = const { RefCell::new(Vec::new()) };
}

/// The user's pointer, and the function that releases it.
struct UserData(*mut c_void, aclrtCallback);

// SAFETY: the C contract is that callbacks get the pointer on another thread.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

impl Drop for UserData {
    fn drop(&mut self) {
        if let Some(release) = self.1 {
            // SAFETY: the user gave the function for this pointer, and this is its one call.
            unsafe { release(self.0) };
        }
    }
}

struct StandIn {
    function: unsafe extern "C" fn(*mut c_void, *const *mut c_void) -> i32,
    user: UserData,
}

/// Replaces each access of which ranges were noted by those ranges, with neighbours merged.
fn narrow(accesses: &mut Vec<KernelAccess>, mut noted: Vec<(usize, KernelAccess)>) {
    noted.sort_unstable();
    noted.dedup_by(|(index, next), (last_index, last)| {
        let is_alike = (*index, next.reads, next.writes) == (*last_index, last.reads, last.writes);
        let gap = next.address.saturating_sub(last.address);
        let merges = is_alike && gap <= last.bytes;
        if merges {
            last.bytes = last.bytes.max(gap.saturating_add(next.bytes));
        }
        merges
    });
    let mut noted = noted.into_iter().peekable();
    for (index, declared) in std::mem::take(accesses).into_iter().enumerate() {
        let mut ranges = Vec::new();
        while let Some((_, range)) = noted.next_if(|(of, _)| *of == index) {
            ranges.push(range);
        }
        let is_whole = |it: &&KernelAccess| it.bytes == declared.bytes;
        let whole = ranges.iter().filter(is_whole);
        let used = whole.fold((false, false), |(reads, writes), it| {
            (reads || it.reads, writes || it.writes)
        });
        if ranges.is_empty() || used == (declared.reads, declared.writes) {
            accesses.push(declared);
        } else {
            accesses.extend(ranges);
        }
    }
}

impl Body for StandIn {
    fn run(&self, kernel: &Kernel, accesses: &mut Vec<KernelAccess>) -> Result {
        let addresses: Vec<_> = kernel.spans.iter().map(|span| span.host.cast()).collect();
        // SAFETY: the user gave the function for this pointer and for one address per access.
        let result = unsafe { (self.function)(self.user.0, addresses.as_ptr()) };
        let description = DESCRIPTION.take();
        narrow(accesses, NOTED.take());
        let code = match result {
            0 => return Ok(()),
            code @ (107_000..108_000 | 507_000..508_000) => code,
            _ => ACL_ERROR_RT_AICORE_EXCEPTION,
        };
        let name = &kernel.name;
        let message = match description {
            Some(description) => format!("the kernel {name:?} failed: {description}"),
            None => format!("the kernel {name:?} returned {result}"),
        };
        Err(Fail::new(code, message))
    }
}

fn launch_kernel(
    stream: aclrtStream,
    name: *const c_char,
    accesses: *const hcclMockAccess,
    count: u32,
    kernel: hcclMockKernel,
    release: aclrtCallback,
    user: *mut c_void,
) -> Result {
    let user = UserData(user, release);
    let function = kernel.ok_or_else(|| null("kernel"))?;
    let stream = Stream::current(stream)?;
    let body = Box::new(StandIn { function, user });
    checked_kernel(&stream, name, accesses, count, body)?.launch("hcclMockLaunchKernel", &stream)
}

/// The body of a kernel whose work its caller does.
struct Declared;

impl Body for Declared {
    fn run(&self, _: &Kernel, _: &mut Vec<KernelAccess>) -> Result {
        Ok(())
    }
}

fn declare_kernel(
    stream: aclrtStream,
    name: *const c_char,
    accesses: *const hcclMockAccess,
    count: u32,
    host: Out<*mut c_void>,
) -> Result {
    let stream = Stream::current(stream)?;
    if stream.is_capturing() {
        return Err(Fail::invalid(
            "a graph cannot replay work that the caller does itself; use hcclMockLaunchKernel",
        ));
    }
    let kernel = Kernel {
        may_block: false,
        ..checked_kernel(&stream, name, accesses, count, Box::new(Declared))?
    };
    for (index, span) in kernel.spans.iter().enumerate() {
        // SAFETY: the array has room for `count` addresses, and there is a span for each.
        unsafe { host.as_ptr().add(index).write(span.host.cast()) };
    }
    kernel.launch("hcclMockDeclareKernel", &stream)
}

fn null(what: &str) -> Fail {
    Fail::new(ACL_ERROR_INVALID_PARAM, format!("{what} is null"))
}

/// A kernel of the user's, whose accesses all lie in memory of the stream's device.
fn checked_kernel(
    stream: &Stream,
    name: *const c_char,
    accesses: *const hcclMockAccess,
    count: u32,
    body: Box<dyn Body>,
) -> Result<Kernel> {
    let list: Option<In<hcclMockAccess>> = Arg::from_c(accesses);
    let declared = match &list {
        // SAFETY: the array holds `count` accesses.
        Some(list) => unsafe { list.array(count as usize) },
        None if count == 0 => &[],
        None => return Err(null("accesses")),
    };
    let check = |access: &hcclMockAccess| {
        Span::on_device(access.addr, access.size as usize, stream.device())
    };
    let spans = declared.iter().map(check).collect::<Result<_>>()?;
    let name = In::from_c(name).map_or_else(String::new, |name: In<c_char>| name.text().into());
    Ok(Kernel {
        name,
        spans,
        accesses: declared.iter().map(access).collect(),
        may_block: true,
        body,
    })
}

struct HostFunction(unsafe extern "C" fn(*mut c_void), UserData);

impl Job for HostFunction {
    fn name(&self) -> String {
        "a host function".into()
    }

    fn spans(&self) -> &[Span] {
        &[]
    }

    fn may_block(&self) -> bool {
        true
    }

    fn run(&self) -> Result {
        // SAFETY: the user gave the function for this pointer.
        unsafe { self.0(self.1.0) };
        Ok(())
    }
}

fn launch_host_function(stream: aclrtStream, function: aclrtHostFunc, user: *mut c_void) -> Result {
    let function = function.ok_or_else(|| Fail::new(ACL_ERROR_INVALID_PARAM, "fn is null"))?;
    Stream::current(stream)?.submit(Task::Job(Arc::new(HostFunction(
        function,
        UserData(user, None),
    ))))
}
