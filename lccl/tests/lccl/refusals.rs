//! Calls that LCCL would take, and answer with wrong output. Each is an error before the call.

use hccl::{
    Collectives, CountMatrix, DataType, DeviceBuffer, Element,
    ErrorKind::{InvalidInput, Unsupported},
    ReduceOp::{Prod, Sum},
    Result, SharedBuffer, Stream, f16, testing,
};
use lccl::Lccl;
use test_support::assert_fails;

use crate::fixture::*;

/// Runs `body` on every rank, and then an all-reduce to show that the group is still usable.
pub fn ranks_then_all_reduce(size: usize, body: impl Fn(&Lccl, &Stream) -> Result<()> + Sync) {
    ranks(size, |lccl, stream| {
        body(lccl, stream).and_then(|()| assert_works(lccl))
    });
}

pub fn buffers<T: Element>(lccl: &Lccl, send: usize, recv: usize) -> [DeviceBuffer<T>; 2] {
    [send, recv].map(|len| lccl.device().alloc(len).unwrap())
}

/// Two parts of a 1 GiB buffer. The mock does not fill one so large, so it takes no real memory.
fn sparse_buffers(
    lccl: &Lccl,
    send: usize,
    recv: usize,
) -> Result<(SharedBuffer<i8>, SharedBuffer<i8>)> {
    let all = SharedBuffer::from(lccl.device().alloc::<i8>(1024 * MIB)?);
    Ok((all.share(..send)?, all.share(send..send + recv)?))
}

#[test]
fn lengths_that_do_not_fit() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let [x, mut y] = buffers::<f32>(lccl, 6, 5);
        let words = "send holds 6 elements and recv holds 5";
        assert_fails(
            lccl.all_reduce(stream, &x, &mut y, Sum),
            InvalidInput,
            words,
        );
        assert_fails(
            lccl.reduce_scatter(stream, &x, &mut y, Sum),
            InvalidInput,
            "2 ranks x recv",
        );
        assert_fails(
            lccl.all_gather(stream, &x, &mut y),
            InvalidInput,
            "2 ranks x send",
        );
        assert_fails(lccl.all_to_all(stream, &x, &mut y), InvalidInput, words);
        assert_fails(
            lccl.all_to_all_strided(stream, &x, &mut y, 2),
            InvalidInput,
            words,
        );
        Ok(())
    });
}

#[test]
fn an_error_names_the_call_the_rank_and_the_device() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let error = lccl
            .broadcast(stream, &mut stream.zeros::<u8>(1)?, 2)
            .unwrap_err();
        let location = (
            Some("broadcast"),
            Some(lccl.rank()),
            Some(lccl.device().logical_id()),
        );
        assert_eq!((error.call(), error.rank(), error.device()), location);
        assert_fails::<()>(
            Err(error),
            InvalidInput,
            "the root is rank 2, but the group has ranks 0 to 1",
        );
        Ok(())
    });
}

/// With one rank, LCCL itself would let most of these through.
#[test]
fn types_and_operators_without_a_kernel() {
    for size in [1, 2] {
        ranks_then_all_reduce(size, |lccl, stream| {
            for t in [
                DataType::I64,
                DataType::U8,
                DataType::U32,
                DataType::F64,
                DataType::HiF8,
            ] {
                let x = stream.zeros_dyn(t, size)?;
                let mut y = stream.zeros_dyn(t, size)?;
                let words = format!("and f32, not {t}; use HCCL");
                assert_fails(
                    lccl.all_reduce(stream, &x, &mut y, Sum),
                    Unsupported,
                    &*words,
                );
                let mut part = y.slice_mut(..1)?;
                assert_fails(
                    lccl.reduce_scatter(stream, &x, &mut part, Sum),
                    Unsupported,
                    &*words,
                );
            }
            let [x, mut y] = buffers::<f32>(lccl, size, 1);
            assert_fails(
                lccl.reduce_scatter(stream, &x, &mut y, Prod),
                Unsupported,
                "not by prod",
            );
            assert_fails(
                lccl.all_reduce_in_place(stream, &mut y, Prod),
                Unsupported,
                "not by prod",
            );
            let mixed =
                Collectives::all_reduce(lccl, stream, &y, &mut stream.zeros::<i32>(1)?, Sum);
            assert_fails(mixed, InvalidInput, "send holds f32, but recv holds i32");
            Ok(())
        });
    }
}

#[test]
fn memory_of_the_host_or_of_another_device() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let [x, mut y] = buffers::<f32>(lccl, 2, 2);
        let mut pinned = lccl.device().alloc_pinned::<f32>(2)?;
        assert_fails(
            lccl.all_reduce(stream, &pinned, &mut y, Sum),
            InvalidInput,
            "send",
        );
        assert_fails(
            lccl.broadcast(stream, &mut pinned, 0),
            InvalidInput,
            "the buffer",
        );
        let mut far = device(7).alloc::<f32>(2)?;
        assert_fails(
            lccl.all_reduce(stream, &x, &mut far, Sum),
            InvalidInput,
            "not on the stream's device",
        );
        let far = device(7).new_stream()?;
        assert_fails(
            lccl.all_reduce(&far, &x, &mut y, Sum),
            InvalidInput,
            "the stream is of device 7",
        );
        Ok(())
    });
}

#[test]
fn buffers_that_overlap() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let x = SharedBuffer::from(stream.zeros::<f32>(8)?);
        let all = x.view();
        let half = x.slice(..4)?;
        for outcome in [
            lccl.reduce_scatter(stream, &all, &mut x.slice_mut(..4)?, Sum),
            lccl.all_to_all_strided(stream, &all, &mut x.view_mut(), 4),
            lccl.all_to_all(stream, &all, &mut x.view_mut()),
            lccl.all_gather(stream, &half, &mut x.view_mut()),
            lccl.all_reduce(stream, &half, &mut x.slice_mut(2..6)?, Sum),
        ] {
            assert_fails(outcome, InvalidInput, "overlaps");
        }
        Ok(())
    });
}

#[test]
fn a_large_all_reduce_in_place() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let mut x = stream.zeros::<f32>(MIB / 2)?;
        assert_fails(
            lccl.all_reduce_in_place(stream, &mut x, Sum),
            Unsupported,
            "only below 2 MiB",
        );
        lccl.all_reduce_in_place(stream, &mut x.slice_mut(1..)?, Sum)
    });
}

#[test]
fn an_all_to_all_whose_remainder_would_be_dropped() {
    ranks_then_all_reduce(4, |lccl, stream| {
        let [x, mut y] = buffers::<i16>(lccl, 10, 10);
        let words = "10 elements, which 4 ranks cannot share evenly";
        assert_fails(lccl.all_to_all(stream, &x, &mut y), InvalidInput, words);
        Ok(())
    });
}

#[test]
fn strides_that_do_not_divide() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let [x, mut y] = buffers::<i16>(lccl, 12, 12);
        for (stride, words) in [
            (0, "no whole rows of 0"),
            (8, "no whole rows of 8"),
            (usize::MAX, "no whole rows"),
            (3, "a row holds 3 elements, which 2 ranks cannot share"),
        ] {
            assert_fails(
                lccl.all_to_all_strided(stream, &x, &mut y, stride),
                InvalidInput,
                words,
            );
        }
        Ok(())
    });
}

pub fn strided<T: Element>(lccl: &Lccl, stream: &Stream, rows: usize, band: usize) -> Result<()> {
    let stride = band * lccl.size();
    let [x, mut y] = buffers::<T>(lccl, rows * stride, rows * stride);
    lccl.all_to_all_strided(stream, &x, &mut y, stride)?;
    stream.synchronize()
}

#[test]
fn strided_bands_that_overrun_the_core_and_sizes_that_overrun_the_staging() {
    ranks_then_all_reduce(2, |lccl, stream| {
        strided::<f32>(lccl, stream, 2, 23039)?;
        assert_fails(
            strided::<i8>(lccl, stream, 2, 23040),
            Unsupported,
            "fewer than 23040",
        );
        strided::<i64>(lccl, stream, 2, 11519)?;
        assert_fails(
            strided::<i64>(lccl, stream, 2, 11520),
            Unsupported,
            "fewer than 11520",
        );
        let (x, mut y) = sparse_buffers(lccl, 3216 << 15, 3216 << 15)?;
        assert_fails(
            lccl.all_to_all_strided(stream, &x, &mut y, 1 << 15),
            Unsupported,
            "above 100 MiB",
        );
        Ok(())
    });
}

#[test]
fn rows_that_the_32_cores_of_a3_cannot_share() {
    // 16 cores take 2 rows each, so the last ones start past the 17th.
    ranks_then_all_reduce(2, |lccl, stream| {
        assert_fails(
            strided::<f32>(lccl, stream, 17, 8192),
            Unsupported,
            "17 rows on 2 ranks",
        );
        strided::<f32>(lccl, stream, 16, 8192)?;
        strided::<f32>(lccl, stream, 30, 8192)?;
        // A size that is no multiple of 128 bytes runs on 4 cores.
        strided::<f32>(lccl, stream, 17, 8193)
    });
    ranks_then_all_reduce(6, |lccl, stream| {
        assert_fails(
            strided::<f32>(lccl, stream, 16, 4096),
            Unsupported,
            "16 rows on 6 ranks",
        );
        Ok(())
    });
}

#[test]
fn scales_that_lccl_would_skip_or_misapply() {
    ranks_then_all_reduce(2, |lccl, stream| {
        for count in [0, 2, 24, (1 << 22) + 16] {
            let outcome = lccl.quantization(stream, &vec![f16::ONE; count], f16::ZERO);
            assert_fails(outcome, InvalidInput, &format!("there are {count} scales"));
        }
        let columns = lccl.quantization(stream, &[f16::ONE; 16], f16::ZERO)?;
        let x = stream.zeros::<i8>(24)?;
        let mut y = stream.zeros::<f16>(24)?;
        let ragged = lccl.all_reduce_quantized(stream, &x, &mut y, &columns);
        assert_fails(ragged, InvalidInput, "no whole rows of 16");
        let long = lccl.all_reduce_quantized(stream, &x.slice(..16)?, &mut y, &columns);
        assert_fails(long, InvalidInput, "of one length");
        Ok(())
    });
}

#[test]
fn scales_or_offsets_that_differ_between_ranks() {
    ranks_then_all_reduce(3, |lccl, stream| {
        let odd = if lccl.rank() == 2 {
            f16::ONE
        } else {
            f16::ZERO
        };
        let words = format!(
            "rank {} has other scales",
            if lccl.rank() == 2 { 0 } else { 2 }
        );
        assert_fails(
            lccl.quantization(stream, &[odd], f16::ONE),
            InvalidInput,
            &*words,
        );
        assert_fails(
            lccl.quantization(stream, &[f16::ONE], odd),
            InvalidInput,
            &*words,
        );
        Ok(())
    });
}

#[test]
fn a_quantization_or_a_communicator_of_another_group() {
    let foreign = ranks(1, |lccl, stream| {
        lccl.quantization(stream, &[f16::ONE], f16::ZERO)
    });
    let alone = hccl::Comm::from_devices(&[device(0)], &hccl::Config::new()).unwrap();
    ranks_then_all_reduce(2, |lccl, stream| {
        let x = stream.zeros::<i8>(2)?;
        let mut y = stream.zeros::<f16>(2)?;
        let outcome = lccl.all_reduce_quantized(stream, &x, &mut y, &foreign[0]);
        assert_fails(outcome, InvalidInput, "of another group");
        let counts = CountMatrix::new(2, [1; 4])?;
        let outcome = lccl.all_to_all_vc(stream, &x, &mut stream.zeros(2)?, &counts, &alone[0]);
        assert_fails(outcome, InvalidInput, "a communicator of the same ranks");
        Ok(())
    });
}

#[test]
fn quantizing_over_pcie() {
    let _pcie = testing::inject_faults("pcie").unwrap();
    ranks_then_all_reduce(2, |lccl, stream| {
        assert!(lccl.topology().is_pcie());
        assert_fails(
            lccl.quantization(stream, &[f16::ONE], f16::ZERO),
            Unsupported,
            "over PCIe",
        );
        Ok(())
    });
}

#[test]
fn capturing_a_group_that_counts_its_calls_on_the_host() {
    ranks_then_all_reduce(2, |lccl, stream| {
        let [x, mut y] = buffers::<f32>(lccl, 2, 2);
        let graph = stream.capture(|stream| lccl.all_reduce(stream, &x, &mut y, Sum));
        assert_fails(graph, Unsupported, "`Config::with_graphs`");
        Ok(())
    });
}

#[test]
fn sizes_that_lccl_parallel_cannot_stage() {
    with_variables(&[("LCCL_PARALLEL", "1")], || {
        ranks_then_all_reduce(2, |lccl, stream| {
            let (x, mut y) = sparse_buffers(lccl, 50 * MIB + 1, 100 * MIB + 2)?;
            assert_fails(
                lccl.all_gather(stream, &x, &mut y),
                Unsupported,
                "above 100 MiB of output",
            );
            let outcome = lccl.broadcast(stream, &mut y.slice_mut(2..)?, 0);
            assert_fails(outcome, Unsupported, "must stay below 100 MiB");
            Ok(())
        })
    });
}
