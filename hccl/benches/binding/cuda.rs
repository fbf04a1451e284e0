//! The same work on cudarc, and on CUDA's and NCCL's C calls.

use std::{ffi::c_void, hint::black_box, ptr, sync::Arc};

use cudarc::{
    driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg},
    nccl::{Comm, Id, ReduceOp},
    nvrtc::Ptx,
};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::{
    Binding, Work, counts,
    decode::{self, LEN, OPERATORS},
    idle,
};

type Pointer = *mut c_void;

/// Loads `idle_cuda.c` under the names for which cudarc will ask.
pub fn load() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for name in ["libcuda.so", "libnccl.so"] {
        let library = idle::compile("benches/binding/idle_cuda.c", &[], folder.path(), name);
        // SAFETY: the library has no constructor.
        let library = unsafe { Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL) };
        std::mem::forget(library.unwrap());
    }
}

pub struct Cuda {
    tracks_events: bool,
    comm: Comm,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    weights: Vec<CudaSlice<f32>>,
    hidden: [CudaSlice<f32>; 2],
    raw: Raw,
    calls: extern "C" fn() -> u64,
}

/// The C functions. They follow no pointer but that of an output, so any others are safe to pass.
struct Raw {
    all_reduce: extern "C" fn(Pointer, Pointer, usize, i32, i32, Pointer, Pointer) -> i32,
    synchronize: extern "C" fn(Pointer) -> i32,
    allocate: extern "C" fn(&mut Pointer, usize, Pointer) -> i32,
    free: extern "C" fn(Pointer, Pointer) -> i32,
    launch: extern "C" fn(
        Pointer,
        u32,
        u32,
        u32,
        u32,
        u32,
        u32,
        u32,
        Pointer,
        &[&Pointer; 4],
        Pointer,
    ) -> i32,
    handle: Pointer,
}

fn workspace_bytes(operator: usize) -> usize {
    4096 << (4 * decode::workspace_class(operator))
}

impl Cuda {
    /// By default, cudarc tracks each buffer's use with events. Turning that off is `unsafe`.
    pub fn new(tracks_events: bool) -> Self {
        let context = CudaContext::new(0).unwrap();
        if !tracks_events {
            // SAFETY: all work is on one stream.
            unsafe { context.disable_event_tracking() };
        }
        let stream = context.new_stream().unwrap();
        let module = context.load_module(Ptx::from_src("")).unwrap();
        // SAFETY: nothing reads the memory.
        let alloc = || unsafe { stream.alloc(LEN) }.unwrap();
        let library = Library::this();
        // SAFETY: `idle_cuda.c` is loaded for good, and reads only the arguments that it declares.
        let raw = unsafe {
            Raw {
                all_reduce: *library.get(b"ncclAllReduce").unwrap(),
                synchronize: *library.get(b"cuStreamSynchronize").unwrap(),
                allocate: *library.get(b"cuMemAllocAsync").unwrap(),
                free: *library.get(b"cuMemFreeAsync").unwrap(),
                launch: *library.get(b"cuLaunchKernel").unwrap(),
                handle: ptr::null_mut(),
            }
        };
        Self {
            tracks_events,
            comm: Comm::from_rank(stream.clone(), 0, 8, Id::uninit([0; 128])).unwrap(),
            kernel: module.load_function("matmul").unwrap(),
            weights: (0..OPERATORS).map(|_| alloc()).collect(),
            hidden: [alloc(), alloc()],
            stream,
            raw,
            calls: counts::call_counter(b"idle_cuda_calls"),
        }
    }

    #[inline]
    fn all_reduce(&mut self) {
        let [x, y] = black_box(&mut self.hidden);
        let sum = black_box(&ReduceOp::Sum);
        self.comm.all_reduce(x, y, sum).unwrap();
    }

    fn step(&mut self) {
        let [mut x, mut y] = self.hidden.each_mut();
        for (operator, weight) in self.weights.iter().enumerate() {
            // SAFETY: nothing reads the memory.
            let workspace = unsafe { self.stream.alloc::<u8>(workspace_bytes(operator)) };
            let mut workspace = workspace.unwrap();
            let mut launch = self.stream.launch_builder(&self.kernel);
            launch.arg(&*x).arg(weight).arg(&mut *y).arg(&mut workspace);
            // SAFETY: no kernel runs.
            unsafe { launch.launch(LaunchConfig::for_num_elems(LEN as u32)) }.unwrap();
            if decode::is_followed_by_all_reduce(operator) {
                self.comm.all_reduce(y, x, &ReduceOp::Sum).unwrap();
            } else {
                std::mem::swap(&mut x, &mut y);
            }
        }
        self.stream.synchronize().unwrap();
    }
}

impl Raw {
    fn all_reduce(&self) {
        let it = self.handle;
        assert_eq!((self.all_reduce)(it, it, LEN, 7, 0, it, it), 0);
    }

    fn synchronize(&self) {
        assert_eq!((self.synchronize)(self.handle), 0);
    }

    /// The workspaces come from CUDA's own pool.
    fn step(&self) {
        let it = self.handle;
        for operator in 0..OPERATORS {
            let mut workspace = ptr::null_mut();
            let bytes = workspace_bytes(operator);
            assert_eq!((self.allocate)(&mut workspace, bytes, it), 0);
            let arguments = [&it, &it, &it, &workspace];
            let status = (self.launch)(it, 1, 1, 1, 1024, 1, 1, 0, it, &arguments, it);
            assert_eq!(status, 0);
            assert_eq!((self.free)(workspace, it), 0);
            if decode::is_followed_by_all_reduce(operator) {
                self.all_reduce();
            }
        }
        self.synchronize();
    }
}

impl Binding for Cuda {
    fn name(&self) -> &'static str {
        if self.tracks_events {
            "cudarc"
        } else {
            "cudarc, no event tracking"
        }
    }

    fn raw(&mut self, work: Work, times: u32) {
        for _ in 0..times {
            let raw = black_box(&self.raw);
            match work {
                Work::AllReduce => raw.all_reduce(),
                Work::AllReduceAndSynchronize => {
                    raw.all_reduce();
                    raw.synchronize();
                }
                Work::DecodeStep => raw.step(),
            }
        }
    }

    fn safe(&mut self, work: Work, times: u32) {
        for _ in 0..times {
            match work {
                Work::AllReduce => self.all_reduce(),
                Work::AllReduceAndSynchronize => {
                    self.all_reduce();
                    self.stream.synchronize().unwrap();
                }
                Work::DecodeStep => self.step(),
            }
        }
    }

    fn calls(&self) -> u64 {
        (self.calls)()
    }
}
