//! What a launch keeps, and what it leaves behind when it fails.

use acl::{
    DataType, Device, Error, ErrorKind, Result, Stream, bf16,
    operator::{Scalar, Tensor, TensorMut},
    testing,
};
use test_support::{
    assert_fails, assert_invalid,
    process::{alone, in_both_modes},
};

use super::{MIB, add, cast, descriptors, matmul};
use crate::{hold, stream};

acl::operators! {
    // SAFETY: the first is in no library, and the others have stand-ins.
    unsafe extern "aclnn" {
        fn absent(x: Tensor) = "aclnnAbsent";
        fn hungry(x: TensorMut) = "aclnnHungry";
        fn many(list: &[Tensor], alpha: Scalar, ints: &[i64], floats: &[f32], bools: &[bool],
                text: &str) = "aclnnMany";
    }
}

/// The square of a 2 x 2 matrix.
fn square(stream: &Stream) -> Result<Vec<f32>> {
    let x = stream.upload(&[1f32, 2.0, 3.0, 4.0])?;
    let mut y = stream.device().alloc::<f32>(4)?;
    let x = Tensor::new(&x, &[2, 2])?;
    matmul(stream, x, x, TensorMut::new(&mut y, &[2, 2])?, 0)?;
    stream.download(&y)
}

#[test]
fn tensors_can_be_dropped_while_their_work_is_queued() -> Result<()> {
    let stream = stream()?;
    let x = stream.upload(&[1, 2])?;
    let mut y = stream.alloc::<i32>(2)?;
    let gate = hold(&stream)?;
    let input = Tensor::new(&x, &[2])?;
    add(
        &stream,
        input,
        input,
        2.into(),
        TensorMut::new(&mut y, &[2])?,
    )?;
    drop(x);
    drop(gate);
    assert_eq!(stream.download(&y)?, [3, 6]);
    Ok(())
}

/// The mock's matrix product overwrites its workspace, which is as long as its output.
#[test]
fn a_shared_workspace_grows_is_no_buffers_memory_and_goes_back_at_a_wait() {
    alone(&[], || {
        let stream = stream()?;
        let device = stream.device();
        let ones = stream.upload(&[1f32; 64])?;
        let in_use_before = device.pool_stats().in_use;
        let gate = hold(&stream)?;
        let mut results = Vec::new();
        for side in [4, 4, 32, 8, 64, 64] {
            let mut sevens = stream.alloc::<u8>(4 * side * side)?;
            stream.fill_bytes(&mut sevens, 7)?;
            let mut product = stream.alloc::<f32>(side * side)?;
            let column = Tensor::strided(&ones, &[side, 1], &[1, 1])?;
            let out = TensorMut::new(&mut product, &[side, side])?;
            matmul(&stream, column, column.transpose(0, 1)?, out, 0)?;
            results.push((sevens, product));
        }
        drop(gate);
        for (sevens, product) in results {
            assert_eq!(stream.download(&sevens)?, vec![7; sevens.len()]);
            assert_eq!(stream.download(&product)?, vec![1.0; product.len()]);
        }
        assert_eq!(device.pool_stats().in_use, in_use_before);
        Ok(())
    });
}

#[test]
fn four_hundred_operators_hold_at_most_two_workspaces() {
    alone(&[], || {
        testing::stand_in_with_plan(
            "aclnnHungry",
            |_| Ok(64 * MIB),
            |arguments, memory| {
                let x = arguments.tensor("x")?;
                memory.write_tensor(x, &[memory.read_tensor::<i32>(x)?[0] + 1])
            },
        )?;
        let stream = stream()?;
        let count = stream.zeros::<i32>(1)?.into_shared();
        let launch = |stream: &Stream| hungry(stream, TensorMut::new(&mut count.view_mut(), &[])?);
        let free = || stream.device().memory_info().map(|info| info.free);
        stream.synchronize()?;
        let before = free()?;
        let holds_one_or_two = || {
            // A segment is 2 MiB longer than the workspace, for its spare bytes.
            assert!((64 * MIB..=133 * MIB).contains(&(before - free()?)));
            Ok::<_, Error>(())
        };
        let gate = hold(&stream)?;
        (0..400).try_for_each(|_| launch(&stream))?;
        holds_one_or_two()?;
        drop(gate);
        stream.synchronize()?;
        stream.device().trim_pool();

        let mut groups = Vec::new();
        let graph = stream.capture(|stream| {
            (0..200).try_for_each(|_| {
                groups.push(stream.task_group(launch)?);
                launch(stream)
            })
        })?;
        graph.replay(&stream)?;
        holds_one_or_two()?;
        for group in &groups {
            graph.update(&stream, group, launch)?;
        }
        graph.replay(&stream)?;
        holds_one_or_two()?;
        assert_eq!(stream.download(&count)?, [1200]);
        drop(graph);
        stream.synchronize()?;
        stream.device().trim_pool();
        assert_eq!(free()?, before);
        Ok(())
    });
}

#[test]
fn no_failure_of_a_launch_leaks() {
    in_both_modes(|| {
        let stream = stream()?;
        let device = stream.device();
        let free = || device.memory_info().map(|info| info.free);
        let before = free()?;
        let is_clean = |what: &str| {
            stream.synchronize()?;
            device.trim_pool();
            assert_eq!((descriptors()?, free()?), (0, before), "after {what}");
            Ok::<_, Error>(())
        };
        for (fault, kind, call) in [
            (
                "fail call=aclCreateTensor nth=1",
                ErrorKind::Vendor,
                "aclCreateTensor",
            ),
            (
                "fail call=aclCreateTensor nth=3",
                ErrorKind::Vendor,
                "aclCreateTensor",
            ),
            (
                "fail call=aclnnMatmulGetWorkspaceSize",
                ErrorKind::Vendor,
                "GetWorkspaceSize",
            ),
            (
                "fail call=aclnnMatmul code=561003",
                ErrorKind::Unsupported,
                "aclnnMatmul on",
            ),
            (
                "fail call=aclnnMatmul code=561112",
                ErrorKind::Unavailable,
                "operator package",
            ),
            (
                "oom bytes=256",
                ErrorKind::OutOfMemory,
                "bytes were asked for",
            ),
        ] {
            let faults = testing::inject_faults(fault)?;
            assert_fails(square(&stream), kind, [call, "injected"].as_slice());
            drop(faults);
            is_clean(fault)?;
        }

        testing::stand_in("aclnnMany", |_, _| Ok(()))?;
        let call_many = |text| {
            let x = device.alloc::<u8>(1)?;
            many(
                &stream,
                &[Tensor::new(&x, &[])?; 3],
                1.into(),
                &[1],
                &[1.0],
                &[true],
                text,
            )
        };
        for call in [
            "aclCreateTensor nth=2",
            "aclCreateTensorList",
            "aclCreateScalar",
            "aclCreateIntArray",
            "aclCreateFloatArray",
            "aclCreateBoolArray",
            "hcclMockLaunchKernel",
        ] {
            let faults = testing::inject_faults(&format!("fail call={call}"))?;
            assert_fails(call_many("BSND"), ErrorKind::Vendor, "injected");
            drop(faults);
            is_clean(call)?;
        }
        assert_invalid(call_many("B\0"), "NUL");
        call_many("BSND")?;
        is_clean("a text")?;

        // These are refused between the two phases.
        let x = device.alloc::<f32>(4)?.into_shared();
        let far = Device::new(1)?.alloc::<f32>(4)?;
        for (input, clue) in [
            (x.view(), "overlaps"),
            (far.view(), "not on the stream's device"),
        ] {
            let input = Tensor::new(&input, &[2, 2])?;
            let mut out = x.view_mut();
            let outcome = matmul(&stream, input, input, TensorMut::new(&mut out, &[2, 2])?, 0);
            assert_invalid(outcome, &["aclnnMatmul", clue]);
        }
        drop(x);
        is_clean("refusals")?;
        assert_eq!(square(&stream)?, [7.0, 10.0, 15.0, 22.0]);
        is_clean("a success")?;

        // The launch is the first call to meet the stream's failure, or a later one.
        let mut x = device.alloc::<f32>(2)?;
        let (mut y, x) = x.split_at_mut(1)?;
        testing::kernel(&stream, "fault", &[], |_| Err(Error::other("a fault")))?;
        let x = Tensor::new(&x, &[1])?;
        while matmul(&stream, x, x, TensorMut::new(&mut y, &[])?, 0).is_ok() {}
        assert!(matmul(&stream, x, x, TensorMut::new(&mut y, &[])?, 0).is_err());
        assert_eq!(descriptors()?, 0);
        assert_eq!(square(&device.new_stream()?)?, [7.0, 10.0, 15.0, 22.0]);
        Ok(())
    });
}

#[test]
fn a_refusal_names_the_operator_and_the_cause() -> Result<()> {
    let stream = stream()?;
    let floats = stream.zeros::<f32>(6)?;
    let ints = stream.zeros::<i32>(6)?;
    let mut out = stream.alloc::<i32>(6)?;
    let x = Tensor::new(&floats, &[2, 3])?;
    let i = Tensor::new(&ints, &[2, 3])?;
    let sum = |a, b, alpha: Scalar, shape: &[usize]| {
        add(
            &stream,
            a,
            b,
            alpha,
            TensorMut::new(&mut stream.alloc::<i32>(6)?, shape)?,
        )
    };
    assert_invalid(
        sum(i, i, 1.into(), &[3, 2]),
        &["aclnnAddGetWorkspaceSize", "must have [2, 3]"],
    );
    assert_invalid(
        sum(i, i.transpose(0, 1)?, 1.into(), &[2, 3]),
        "do not broadcast",
    );
    assert_invalid(sum(i, i, 0.5.into(), &[2, 3]), "alpha is a float");
    assert_invalid(sum(x, i, 1.into(), &[2, 3]), "out is of type I32");
    let cast = cast(
        &stream,
        x,
        DataType::F16,
        TensorMut::new(&mut out, &[2, 3])?,
    );
    assert_invalid(cast, "dtype is F16");
    let mut out = out.cast::<f32>()?;
    assert_invalid(
        matmul(&stream, x, x, TensorMut::new(&mut out, &[2, 3])?, 0),
        "do not multiply",
    );
    assert_invalid(
        matmul(&stream, i, i, TensorMut::new(&mut out, &[2, 3])?, 0),
        "I32",
    );
    assert_fails(
        absent(&stream, x),
        ErrorKind::Unsupported,
        &["aclnnAbsent", "stand_in"],
    );
    assert_fails(
        Error::check_hccl("HcclBarrier", 9),
        ErrorKind::Timeout,
        "HcclBarrier",
    );
    Error::check_hccl("HcclBarrier", 0)
}

#[test]
fn a_310p_multiplies_neither_bf16_nor_f32() {
    alone(&[("HCCL_MOCK_SOC", "Ascend310P3")], || {
        let stream = stream()?;
        assert_invalid(square(&stream), "no cubeMathType 0");
        let x = stream.zeros::<bf16>(1)?;
        let x = Tensor::new(&x, &[1])?;
        let product = matmul(
            &stream,
            x,
            x,
            TensorMut::new(&mut stream.alloc::<bf16>(1)?, &[])?,
            1,
        );
        assert_invalid(product, "Bf16");
        Ok(())
    });
}
