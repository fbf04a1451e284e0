//! The work on hccl-rs, and on CANN's C calls.

use std::{ffi::c_void, hint::black_box, ptr};

use cann_sys::{Api, HcclDataType, HcclReduceOp, aclDataType, aclFormat};
use hccl::{Comm, Config, Device, ReduceOp, Result, RootInfo, Stream};
use libloading::os::unix::Library;

use crate::{
    Binding, Work, counts,
    decode::{self, LEN, Model, SHAPE},
};

type Pointer = *mut c_void;
type CreateTensor = unsafe extern "C" fn(
    *const usize,
    u64,
    aclDataType,
    *const usize,
    i64,
    aclFormat,
    *const usize,
    u64,
    Pointer,
) -> Pointer;

pub struct Ascend {
    name: &'static str,
    comm: Comm,
    stream: Stream,
    model: Model,
    raw: Raw,
    calls: extern "C" fn() -> u64,
}

/// What a C program would hold. The idle library follows none of the pointers that it is given,
/// but those of outputs, so each call below is safe with these.
struct Raw {
    api: &'static Api,
    create_tensor: CreateTensor,
    destroy_tensor: unsafe extern "C" fn(Pointer) -> i32,
    plan: unsafe extern "C" fn(Pointer, Pointer, Pointer, i8, *mut u64, *mut Pointer) -> i32,
    launch: unsafe extern "C" fn(Pointer, u64, Pointer, Pointer) -> i32,
    comm: Pointer,
    stream: Pointer,
    weights: Vec<Pointer>,
    hidden: [Pointer; 2],
}

impl Ascend {
    /// A stream whose handle the program has had must also ask whether it is being captured.
    pub fn new(api: &'static Api, lends_stream: bool) -> Result<Self> {
        let device = Device::new(0)?;
        let comm = Comm::from_root_info(&RootInfo::new(device)?, 0, 8, device, &Config::new())?;
        let stream = device.new_stream()?;
        let model = Model::new(device)?;
        let library = Library::this();
        // SAFETY: the fields have the signatures in `idle.c`, which is loaded for good.
        let raw = unsafe {
            Raw {
                api,
                create_tensor: *library.get(b"aclCreateTensor").unwrap(),
                destroy_tensor: *library.get(b"aclDestroyTensor").unwrap(),
                plan: *library.get(b"aclnnMatmulGetWorkspaceSize").unwrap(),
                launch: *library.get(b"aclnnMatmul").unwrap(),
                comm: comm.as_raw(),
                stream: if lends_stream {
                    stream.as_raw()
                } else {
                    ptr::dangling_mut()
                },
                weights: model.weights.iter().map(|it| it.as_raw()).collect(),
                hidden: model.hidden.each_ref().map(|it| it.as_raw()),
            }
        };
        Ok(Self {
            name: if lends_stream {
                "hccl-rs, handle lent"
            } else {
                "hccl-rs"
            },
            comm,
            stream,
            model,
            raw,
            calls: counts::call_counter(b"idle_calls"),
        })
    }

    #[inline]
    fn all_reduce(&mut self) {
        let [x, y] = black_box(&mut self.model.hidden);
        let sum = black_box(ReduceOp::Sum);
        self.comm.all_reduce(&self.stream, x, y, sum).unwrap();
    }
}

impl Raw {
    fn all_reduce(&self, [x, y]: [Pointer; 2]) {
        let fp32 = HcclDataType::HCCL_DATA_TYPE_FP32;
        let sum = HcclReduceOp::HCCL_REDUCE_SUM;
        let call = self.api.HcclAllReduce.unwrap();
        // SAFETY: see `Raw`.
        let status = unsafe { call(x, y, LEN as u64, fp32, sum, self.comm, self.stream) };
        assert_eq!(status.0, 0);
    }

    fn synchronize(&self) {
        let call = self.api.aclrtSynchronizeStreamWithTimeout.unwrap();
        // SAFETY: see `Raw`.
        assert_eq!(unsafe { call(self.stream, 1000) }, 0);
    }

    fn tensor(&self, data: Pointer) -> Pointer {
        let strides = [SHAPE[1], 1];
        let float = aclDataType::ACL_FLOAT;
        let format = aclFormat::ACL_FORMAT_ND;
        let create = self.create_tensor;
        // SAFETY: see `Raw`.
        unsafe {
            create(
                SHAPE.as_ptr(),
                2,
                float,
                strides.as_ptr(),
                0,
                format,
                &LEN,
                1,
                data,
            )
        }
    }

    /// All operators share one workspace, which was allocated beforehand.
    fn step(&self) {
        let [mut x, mut y] = self.hidden;
        for (operator, &weight) in self.weights.iter().enumerate() {
            let tensors @ [a, b, out] = [x, weight, y].map(|data| self.tensor(data));
            let class = decode::workspace_class(operator);
            let mut bytes = 0;
            let mut executor = ptr::null_mut();
            // SAFETY: see `Raw`.
            unsafe {
                assert_eq!((self.plan)(a, b, out, class, &mut bytes, &mut executor), 0);
                assert_eq!((self.launch)(x, bytes, executor, self.stream), 0);
                for tensor in tensors {
                    assert_eq!((self.destroy_tensor)(tensor), 0);
                }
            }
            if decode::is_followed_by_all_reduce(operator) {
                self.all_reduce([y, x]);
            } else {
                std::mem::swap(&mut x, &mut y);
            }
        }
        self.synchronize();
    }
}

impl Binding for Ascend {
    fn name(&self) -> &'static str {
        self.name
    }

    fn raw(&mut self, work: Work, times: u32) {
        for _ in 0..times {
            let raw = black_box(&self.raw);
            match work {
                Work::AllReduce => raw.all_reduce(raw.hidden),
                Work::AllReduceAndSynchronize => {
                    raw.all_reduce(raw.hidden);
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
                Work::DecodeStep => self.model.step(&self.comm, &self.stream).unwrap(),
            }
        }
    }

    fn calls(&self) -> u64 {
        (self.calls)()
    }
}
