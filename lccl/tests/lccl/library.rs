//! The mock's LCCL as C sees it: the vendor's codes, and a failed stream where the vendor's kernel
//! would go wrong in silence.

use std::{ffi::c_void, ptr};

use acl::internal::prelude::*;
use cann_sys::{Api, HcclDataType as Type, HcclReduceOp as Op};
use hccl::{Operand, Result, Runtime, Stream, f16, testing};
use lccl::Lccl;
use test_support::assert_fails;

use crate::{
    chips::{A2, RELEASE_8_1, SIXTEEN},
    fixture::*,
};

const I8: Type = Type::HCCL_DATA_TYPE_INT8;
const F16: Type = Type::HCCL_DATA_TYPE_FP16;
const SUM: Op = Op::HCCL_REDUCE_SUM;
/// The bytes in each buffer.
const BUFFER_BYTES: usize = 2 * MIB;

pub fn api() -> &'static Api {
    Runtime::get().unwrap().lcal_api().unwrap()
}

/// A rank's valid arguments. A test may pass bad ones with them, because the mock checks every
/// argument before it touches memory.
#[derive(Clone, Copy)]
struct CallArgs {
    rank: usize,
    this: *const c_void,
    comm: *mut c_void,
    stream: *mut c_void,
    x: *mut c_void,
    y: *mut c_void,
    /// The f16 values 0.5, 1, 0.5, 1 and so on.
    scales: *const c_void,
}

macro_rules! c {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the pointers are those of `CallArgs`, or null.
        unsafe { api().$name.unwrap()($($argument),*) }
    };
}

impl CallArgs {
    fn quantized(
        self,
        count: i64,
        scale: *const c_void,
        scales: i64,
        offset: *const c_void,
    ) -> i32 {
        let Self {
            this, x, y, stream, ..
        } = self;
        c!(LcclAllReduceQuant(
            this, x, y, count, I8, SUM, stream, F16, scale, scales, offset
        ))
    }

    fn strided(self, count: i64, burst: i32, stride: i32) -> i32 {
        c!(LcclAll2AllStrided(
            self.this,
            self.x,
            self.y,
            count,
            burst,
            stride,
            I8,
            self.stream
        ))
    }

    fn plain(self, count: i64) -> i32 {
        c!(LcclAll2All(
            self.this,
            self.x,
            self.y,
            count,
            I8,
            self.stream
        ))
    }

    /// The address of an f16 with the value 1.
    fn one(self) -> *const c_void {
        self.scales.wrapping_byte_add(2)
    }
}

/// The code of `call` for an input that starts with `input`, and the start of its output.
fn call_on(
    lccl: &Lccl,
    stream: &Stream,
    input: &[i8],
    call: impl Fn(CallArgs) -> i32,
) -> Result<(i32, Vec<i8>)> {
    let mut x = lccl.device().alloc::<i8>(BUFFER_BYTES)?;
    let mut y = lccl.device().alloc::<i8>(BUFFER_BYTES)?;
    stream.upload_into(input, &mut x.slice_mut(..input.len())?)?;
    stream.fill(&mut y.slice_mut(..8)?, -1)?;
    let scales = stream.upload(&f16s([0.5, 1.0].repeat(16)))?;
    let mut object = [0u64; 2];
    c!(LcclConstruct(object.as_mut_ptr().cast(), lccl.as_raw()));
    assert_eq!(object[1], (lccl.size() << 32 | lccl.rank()) as u64);
    let arguments = CallArgs {
        rank: lccl.rank(),
        this: object.as_ptr().cast(),
        comm: lccl.as_raw(),
        stream: stream.as_raw(),
        x: x.as_raw(),
        y: y.as_raw(),
        scales: scales.as_raw(),
    };
    let operands = [
        Operand::in_place(&mut x),
        Operand::output(&mut y),
        Operand::input(&scales),
    ];
    let code = stream.enqueue(&operands, |_| Ok(call(arguments)))?;
    Ok((code, stream.download(&y.slice(..8)?)?))
}

#[track_caller]
fn assert_code(size: usize, code: i32, call: impl Fn(CallArgs) -> i32 + Sync) {
    let outcomes = ranks(size, |lccl, stream| call_on(lccl, stream, &[0], &call));
    assert_eq!(outcomes, vec![(code, vec![-1; 8]); size]);
}

#[track_caller]
fn assert_hazard(size: usize, words: &str, call: impl Fn(CallArgs) -> i32 + Sync) {
    let accepted = |c| {
        assert_eq!(call(c), 0);
        0
    };
    let outcome = try_ranks(size, |lccl, stream| call_on(lccl, stream, &[0], accepted));
    assert_fails(outcome, hccl::ErrorKind::Vendor, words);
}

#[test]
fn refusals_have_the_vendors_codes() {
    let u8 = Type::HCCL_DATA_TYPE_UINT8;
    let f64 = Type::HCCL_DATA_TYPE_FP64;
    let prod = Op::HCCL_REDUCE_PROD;
    let null = ptr::null_mut();
    assert_code(1, -1, |c| {
        c!(LcclAllReduce(c.x, c.y, 8, I8, prod, c.comm, c.stream))
    });
    assert_code(2, -1, |c| {
        c!(LcclReduceScatter(c.x, c.y, 8, u8, SUM, c.comm, c.stream))
    });
    assert_code(2, -2, |c| {
        c!(LcclAllGather(c.x, c.y, 4, u8, c.comm, c.stream))
    });
    assert_code(2, -3, |c| {
        c!(LcclAllGather(c.x, c.y, 4, f64, c.comm, c.stream))
    });
    assert_code(2, -3, |c| {
        c!(LcclAllGather(ptr::null_mut(), c.y, 4, I8, c.comm, c.stream))
    });
    assert_code(2, -4, |c| {
        c!(LcclBroadcast(c.y, 4, I8, 0, ptr::null_mut(), c.stream))
    });
    assert_code(1, -4, |c| {
        c!(LcclAllGather(c.x, c.y, 4, f64, c.comm, c.stream))
    });
    assert_code(1, 0, |c| {
        c!(LcclAllGather(c.y, c.y, 4, f64, c.comm, c.stream))
    });
    assert_code(3, -3, |c| c.plain(6));
    assert_code(1, 0, |c| {
        c!(LcclBroadcast(ptr::null_mut(), 4, f64, 9, c.comm, c.stream))
    });
    assert_eq!(c!(LcclCommDestroy(null)), -1);
    let mut comm = null;
    assert_eq!(
        c!(LcalCommInitRankWithCustDomainSize(
            0, 199, 1, 0, &mut comm, false
        )),
        -4
    );
    assert_eq!(c!(LcalCommInitRankLocal(129, 0, &mut comm)), -3);
    assert_eq!(
        c!(LcalCommInitThread(2, 2, c"late".as_ptr(), &mut comm)),
        -4
    );
}

#[test]
fn a_null_offset_skips_the_scale_too() {
    let outputs = ranks(2, |lccl, stream| {
        call_on(lccl, stream, &[100, -128], |c| {
            c.quantized(2, c.scales, 1, ptr::null())
        })
    });
    for (code, bytes) in outputs {
        let sum: [f16; 2] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&bytes[..4]));
        assert_eq!((code, sum.to_vec()), (0, f16s([200.0, -256.0])));
    }
}

#[test]
fn each_rank_rounds_a_small_quantized_sum_in_its_own_way() {
    // Above 2048, f16 has only the even numbers. So 2160 + 17 + 17 becomes 2176 and then 2192, but
    // 17 + 17 + 2160 is 2194.
    let sums = ranks(3, |lccl, stream| {
        let scale = stream.upload(&f16s([17.0]))?;
        let zero = stream.zeros::<f16>(1)?;
        let (_, bytes) = call_on(lccl, stream, &[[127, 1, 1][lccl.rank()]], |c| {
            c.quantized(1, scale.as_raw(), 1, zero.as_raw())
        })?;
        Ok(f16::from_le_bytes([bytes[0] as u8, bytes[1] as u8]).to_f32())
    });
    assert_eq!(sums[..2], [2192.0, 2194.0]);
}

#[test]
fn the_remainder_is_dropped_and_the_burst_is_only_a_flag() {
    let first = |call: fn(CallArgs) -> i32| {
        let input = |rank| Vec::from_iter((0..8).map(|index| index + 10 * rank as i8));
        ranks(2, |lccl, stream| {
            call_on(lccl, stream, &input(lccl.rank()), call)
        })
        .remove(0)
    };
    assert_eq!(
        first(|c| c.plain(5)),
        (0, vec![0, 1, 10, 11, -1, -1, -1, -1])
    );
    assert_eq!(
        first(|c| c.strided(8, 77, 4)),
        (0, vec![0, 1, 4, 5, 10, 11, 14, 15])
    );
    assert_eq!(
        first(|c| c.strided(8, 0, 4)),
        (0, vec![0, 1, 2, 3, 10, 11, 12, 13])
    );
}

#[test]
fn what_would_go_wrong_in_silence_fails_the_stream() {
    assert_hazard(2, "no rank 2", |c| {
        c!(LcclBroadcast(c.y, 4, I8, 2, c.comm, c.stream))
    });
    let long = BUFFER_BYTES as i64;
    assert_hazard(2, "overrun their allocation", |c| {
        c!(LcclAllGather(c.x, c.y, long, I8, c.comm, c.stream))
    });
    assert_hazard(2, "overrun their allocation", |c| c.plain(-2));
    assert_hazard(2, "overlap", |c| {
        c!(LcclReduceScatter(c.x, c.x, 4, I8, SUM, c.comm, c.stream))
    });
    assert_hazard(2, "a stride of 3", |c| c.strided(6, 1, 3));
    assert_hazard(2, "a stride of -2", |c| c.strided(6, 1, -2));
    assert_hazard(2, "the core's own memory", |c| {
        c.strided(200_000, 1, 200_000)
    });
    assert_hazard(2, "share 17 rows", |c| c.strided(17 << 16, 1, 1 << 16));
    assert_hazard(1, "drops the scale", |c| {
        c.quantized(1 << 20, c.scales, 1, c.one())
    });
    assert_hazard(2, "divide the count", |c| {
        c.quantized(24, c.scales, 16, c.one())
    });
    assert_hazard(2, "different scales", |c| {
        c.quantized(4, [c.scales, c.one()][c.rank], 1, c.one())
    });
    let _pcie = testing::inject_faults("pcie").unwrap();
    assert_hazard(2, "writes i8", |c| c.quantized(4, c.scales, 1, c.one()));
}

#[test]
fn the_plain_all_to_all_of_a2_fails_the_stream() {
    with_variables(&[A2], || assert_hazard(2, "writes nothing", |c| c.plain(8)));
}

#[test]
fn a_large_all_reduce_on_an_odd_number_of_a3_ranks_fails_the_stream() {
    let count = 32 * MIB as i64 + 1;
    for size in [3, 5, 7] {
        assert_hazard(size, &format!("there is no rank {size}"), |c| {
            c!(LcclAllReduce(c.x, c.y, count, I8, SUM, c.comm, c.stream))
        });
    }
}

#[test]
fn a_parallel_all_gather_on_more_than_8_a3_ranks_fails_the_stream() {
    with_variables(&[SIXTEEN, ("LCCL_PARALLEL", "1")], || {
        assert_hazard(10, "no room for 10 ranks", |c| {
            c!(LcclAllGather(c.x, c.y, 8, I8, c.comm, c.stream))
        });
    });
}

#[test]
fn an_all_to_all_of_three_or_five_slices_fails_the_stream() {
    for (size, part) in [(4, 50 * MIB + 64), (6, 75 * MIB), (8, 125 * MIB)] {
        let count = (size * part) as i64;
        assert_hazard(size, "overwrites the last", |c| c.plain(count));
    }
}

#[test]
fn a_reduction_of_i64_fails_the_stream() {
    let i64 = Type::HCCL_DATA_TYPE_INT64;
    assert_hazard(2, "none for int64", |c| {
        c!(LcclAllReduce(c.x, c.y, 8, i64, SUM, c.comm, c.stream))
    });
    assert_hazard(2, "none for int64", |c| {
        c!(LcclReduceScatter(c.x, c.y, 8, i64, SUM, c.comm, c.stream))
    });
}

#[test]
fn the_call_after_a_refused_launch_fails_the_stream() {
    assert_hazard(2, "a refused call has used up a number", |c| {
        let gather = |data_type| c!(LcclAllGather(c.x, c.y, 4, data_type, c.comm, c.stream));
        assert_eq!([I8, Type::HCCL_DATA_TYPE_UINT8].map(gather), [0, -2]);
        gather(I8)
    });
}

#[test]
fn a_reduce_scatter_whose_count_overflows_an_int_fails_the_stream() {
    with_variables(&[SIXTEEN], || {
        let count = (1 << 31) - MIB as i64;
        assert_hazard(10, "the count overflows an int", |c| {
            c!(LcclReduceScatter(
                c.x, c.y, count, I8, SUM, c.comm, c.stream
            ))
        });
    });
}

#[test]
fn the_faults_of_the_kernels_before_8_5_fail_the_stream() {
    with_variables(&[RELEASE_8_1[0], RELEASE_8_1[1], SIXTEEN], || {
        assert_hazard(10, "hangs on fewer than 8 bytes", |c| {
            c!(LcclAllGather(c.x, c.y, 7, I8, c.comm, c.stream))
        });
        assert_hazard(2, "races when it runs in place", |c| {
            c!(LcclAllReduce(c.x, c.x, 8, I8, SUM, c.comm, c.stream))
        });
    });
}

#[test]
fn a_quantized_all_reduce_with_many_scales_fails_the_stream() {
    assert_hazard(8, "reduces 2 blocks and the others 0", |c| {
        c.quantized(7 << 18, c.scales, 1 << 18, c.one())
    });
    assert_hazard(4, "divides by zero", |c| {
        c.quantized(3_276_816, c.scales, 3_276_816, c.one())
    });
}

#[test]
fn an_odd_broadcast_writes_one_byte_more() {
    let outputs = ranks(2, |lccl, stream| {
        call_on(lccl, stream, &[1, 2, 3, 4, 5], |c| {
            c!(LcclBroadcast(
                [c.x, c.y][c.rank],
                3,
                I8,
                0,
                c.comm,
                c.stream
            ))
        })
    });
    assert_eq!(outputs[1], (0, vec![1, 2, 3, 4, -1, -1, -1, -1]));
    assert_hazard(2, "overrun their allocation", |c| {
        let last_byte = c.y.wrapping_byte_add(BUFFER_BYTES - 1);
        c!(LcclBroadcast(last_byte, 1, I8, 0, c.comm, c.stream))
    });
}

#[test]
fn before_9_0_an_init_without_memory_gives_other_codes() {
    let release = [("HCCL_MOCK_RELEASE", "8.5.0"), ("HCCL_RS_BACKEND", "mock")];
    with_variables(&release, || {
        let init = || {
            let _full = testing::inject_faults("oom")?;
            let mut comm = ptr::null_mut();
            Ok([
                c!(LcalCommInitRankLocal(1, 0, &mut comm)),
                c!(LcalCommInitRankLocal(129, 0, &mut comm)),
                c!(LcalCommInitThread(0, 1, c"full".as_ptr(), &mut comm)),
            ])
        };
        assert_eq!(device(0).with_context(init).unwrap(), [-4, -4, -5]);
    });
}

#[test]
fn a_uid_cannot_be_used_twice() {
    let init = || {
        let mut comm = ptr::null_mut();
        let code = c!(LcalCommInitThread(0, 1, c"once".as_ptr(), &mut comm));
        Ok((code, c!(LcclCommDestroy(comm))))
    };
    assert_eq!(device(0).with_context(init).unwrap(), (0, 0));
    assert_eq!(device(0).with_context(init).unwrap(), (-4, -1));
}
