//! An all-reduce on the memory and the stream of another library.
//!
//! `framework` stands in for torch_npu or an aclnn engine: it calls ACL itself, and knows nothing
//! of the safe API.

use std::sync::Arc;

use hccl::{DeviceBuffer, Error, ReduceOp, Result, Stream};

const LEN: usize = 1024;

fn main() {
    if let Err(error) = run() {
        eprintln!("Error: {error}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn run() -> Result<()> {
    let sums = hccl::spawn(2, |comm| {
        let device = comm.device();
        let engine = Arc::new(device.with_context(framework::Engine::new)?);
        let tensor = Arc::new(engine.allocate(LEN));

        // SAFETY: each owner keeps its handle valid, and both were made in the default context.
        let (stream, mut buffer) = unsafe {
            (
                Stream::from_raw(device, engine.stream(), engine.clone())?,
                DeviceBuffer::<u8>::from_raw(device, tensor.address(), LEN, tensor.clone())?,
            )
        };

        engine.fill_later(&tensor, comm.rank() as u8 + 1);
        // Without this, the all-reduce would overtake the fill, which is still on the host.
        engine.drain();
        comm.all_reduce_in_place(&stream, &mut buffer.view_mut().cast::<i8>()?, ReduceOp::Sum)?;

        // The buffer, and then the stream, keep the tensor until the all-reduce has run.
        drop(tensor);
        stream.download(&buffer)
    })?;
    if sums != [[3; LEN]; 2] {
        return Err(Error::other("the sums are wrong"));
    }
    println!("reduced {LEN} bytes of another library's, on its stream");
    Ok(())
}

mod framework {
    use std::{
        ffi::c_void,
        ptr,
        sync::{Arc, Mutex},
    };

    use cann_sys::{Api, aclrtMemMallocPolicy};

    const ARENA: usize = 1 << 20;

    /// A stream with a queue on the host, and an arena. Like most engines, it lives until the
    /// process ends.
    pub struct Engine {
        acl: &'static Api,
        stream: usize,
        free: Mutex<std::ops::Range<usize>>,
        queue: Mutex<Vec<(Arc<Tensor>, u8)>>,
    }

    pub struct Tensor {
        address: usize,
        len: usize,
    }

    impl Tensor {
        pub fn address(&self) -> *mut c_void {
            self.address as *mut c_void
        }
    }

    impl Engine {
        pub fn new() -> hccl::Result<Self> {
            // A real engine links ACL. This one borrows our function table, so that it also runs on
            // the mock.
            let acl = hccl::Runtime::get()?.api();
            let mut stream = ptr::null_mut();
            let mut arena = ptr::null_mut();
            let policy = aclrtMemMallocPolicy::ACL_MEM_MALLOC_HUGE_FIRST;
            // SAFETY: both outputs are valid for writes.
            unsafe {
                assert_eq!(acl.aclrtCreateStream.unwrap()(&mut stream), 0);
                assert_eq!(acl.aclrtMalloc.unwrap()(&mut arena, ARENA, policy), 0);
            }
            Ok(Self {
                acl,
                stream: stream as usize,
                free: Mutex::new(arena as usize..arena as usize + ARENA),
                queue: Mutex::default(),
            })
        }

        pub fn stream(&self) -> *mut c_void {
            self.stream as *mut c_void
        }

        pub fn allocate(&self, len: usize) -> Tensor {
            let mut free = self.free.lock().unwrap();
            assert!(len <= free.len(), "the arena is full");
            let address = free.start;
            free.start += len.next_multiple_of(64);
            Tensor { address, len }
        }

        pub fn fill_later(&self, tensor: &Arc<Tensor>, byte: u8) {
            self.queue.lock().unwrap().push((tensor.clone(), byte));
        }

        pub fn drain(&self) {
            for (tensor, byte) in self.queue.lock().unwrap().drain(..) {
                let fill = self.acl.aclrtMemsetAsync.unwrap();
                let len = tensor.len;
                // SAFETY: the tensor holds `len` bytes of the arena, which is never freed.
                let code = unsafe { fill(tensor.address(), len, byte.into(), len, self.stream()) };
                assert_eq!(code, 0);
            }
        }
    }
}
