//! The user's code on a stream: stand-in kernels and host functions.

use std::{
    cell::Cell,
    ffi::{c_char, c_void},
    sync::Arc,
};

use cann_sys::*;

use crate::{
    entry::{Arg, Bind, In},
    error::{Fail, Result},
    memory::Span,
    stream::{Job, Stream, Task},
};

pub(super) fn install(api: &mut Api) {
    api.hcclMockLaunchKernel(launch_kernel);
    api.aclrtLaunchHostFunc(launch_host_function);
    api.hcclMockDescribeFailure(|text: In<c_char>| {
        DESCRIPTION.set(Some(text.text().into()));
        Ok(())
    });
}

thread_local! {
    /// The failure message of the kernel that this thread is running.
    static DESCRIPTION: Cell<Option<String>> = const { Cell::new(None) };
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

struct Kernel {
    name: String,
    spans: Vec<Span>,
    function: unsafe extern "C" fn(*mut c_void, *const *mut c_void) -> i32,
    user: UserData,
}

impl Job for Kernel {
    fn name(&self) -> String {
        format!("the kernel {:?}", self.name)
    }

    fn spans(&self) -> &[Span] {
        &self.spans
    }

    fn may_block(&self) -> bool {
        true
    }

    fn run(&self) -> Result {
        let addresses: Vec<_> = self.spans.iter().map(|span| span.host.cast()).collect();
        let guards = self.spans.iter().map(Span::reuse_guard);
        let _guards = guards.collect::<Result<Vec<_>>>()?;
        // SAFETY: the user gave the function for this pointer and for one address per access.
        let result = unsafe { (self.function)(self.user.0, addresses.as_ptr()) };
        let description = DESCRIPTION.take();
        let code = match result {
            0 => return Ok(()),
            code @ (107_000..108_000 | 507_000..508_000) => code,
            _ => ACL_ERROR_RT_AICORE_EXCEPTION,
        };
        let message = match description {
            Some(description) => format!("{} failed: {description}", self.name()),
            None => format!("{} returned {result}", self.name()),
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
    let null = |what| Fail::new(ACL_ERROR_INVALID_PARAM, format!("{what} is null"));
    let function = kernel.ok_or_else(|| null("kernel"))?;
    let stream = Stream::current(stream)?;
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
    stream.submit(Task::Job(Arc::new(Kernel {
        name,
        spans,
        function,
        user,
    })))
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
