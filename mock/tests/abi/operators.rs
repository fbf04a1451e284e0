//! The rules of descriptors, executors and task groups.

use std::ptr;

use cann_sys::*;

use crate::harness::*;

/// A row of `len` integers, from `offset` on in a storage of `stored` that starts at `base`.
fn row(
    base: *mut std::ffi::c_void,
    len: i64,
    step: i64,
    offset: i64,
    stored: i64,
) -> *mut aclTensor {
    let create = API.aclCreateTensor.unwrap();
    let data_type = aclDataType::ACL_INT32;
    let format = aclFormat::ACL_FORMAT_ND;
    unsafe { create(&len, 1, data_type, &step, offset, format, &stored, 1, base) }
}

fn plan_zero(target: *mut aclTensor) -> Result<(u64, *mut aclOpExecutor), (i32, String)> {
    let mut bytes = 0;
    let mut executor = ptr::null_mut();
    c!(aclnnInplaceZeroGetWorkspaceSize(
        target,
        &mut bytes,
        &mut executor
    ))?;
    Ok((bytes, executor))
}

/// Zeroes one element.
fn zero(stream: &Stream, buffer: &Buffer, index: i64) -> Outcome {
    let target = row(buffer.at, 1, 1, index, buffer.len as i64);
    let (_, executor) = plan_zero(target)?;
    let outcome = c!(aclnnInplaceZero(ptr::null_mut(), 0, executor, stream.0));
    ok!(aclDestroyTensor(target));
    outcome
}

#[test]
fn a_tensor_is_aligned_and_within_its_storage() {
    let _stream = Stream::on(0);
    let x = Buffer::filled(1, 4);
    fails(plan_zero(ptr::null_mut()), 161001, &["selfRef is null"]);
    fails(
        plan_zero(row(x.at.wrapping_byte_add(4), 1, 1, 0, 1)),
        161002,
        &["multiple of 32"],
    );
    fails(
        plan_zero(row(x.at, 2, 3, 1, 4)),
        161002,
        &["past the 4 elements"],
    );
    fails(plan_zero(row(x.at, 2, -1, 1, 4)), 161002, &["negative"]);
}

/// PyTorch refuses these itself, so only a C program meets the operators' own checks.
#[test]
fn joining_padding_and_summing_refuse_shapes_that_do_not_fit() {
    let _stream = Stream::on(0);
    let x = Buffer::filled(1, 16);
    let row = |len| row(x.at, len, 1, 0, 16);
    let integers = |values: &[i64]| unsafe {
        API.aclCreateIntArray.unwrap()(values.as_ptr(), values.len() as u64)
    };
    let int32 = aclDataType::ACL_INT32;
    let mut zero = 0i32;
    let zero = unsafe { API.aclCreateScalar.unwrap()((&raw mut zero).cast(), int32) };
    let parts = [row(2), row(3)].map(|part| part.cast_const());
    let parts = unsafe { API.aclCreateTensorList.unwrap()(parts.as_ptr(), 2) };
    let cat = |dim, len| {
        c!(aclnnCatGetWorkspaceSize(
            parts,
            dim,
            row(len),
            &mut 0,
            &mut ptr::null_mut()
        ))
    };
    let pad = |widths: &[i64], len| {
        c!(aclnnConstantPadNdGetWorkspaceSize(
            row(3),
            integers(widths),
            zero,
            row(len),
            &mut 0,
            &mut ptr::null_mut()
        ))
    };
    let sum = |dims: &[i64], len| {
        c!(aclnnReduceSumGetWorkspaceSize(
            row(3),
            integers(dims),
            true,
            int32,
            row(len),
            &mut 0,
            &mut ptr::null_mut()
        ))
    };
    for fitting in [cat(-1, 5), pad(&[-1, 2], 4), sum(&[0], 1)] {
        fitting.unwrap();
    }
    for (refused, clue) in [
        (cat(1, 5), "has no axis 1"),
        (cat(0, 4), "must have [5]"),
        (pad(&[1], 4), "two widths for each axis"),
        (pad(&[0; 4], 3), "more than 1 axes"),
        (pad(&[-2, -2], 0), "cuts more than axis 0 has"),
        (pad(&[i64::MIN, i64::MIN], 0), "cuts more than axis 0 has"),
        (pad(&[i64::MAX, i64::MAX], 1), "must have"),
        (sum(&[0, -1], 1), "names axis 0 twice"),
        (sum(&[i64::MIN], 1), "has no axis"),
        (sum(&[], 3), "must have [1]"),
    ] {
        fails(refused, ACLNN_ERR_PARAM_INVALID, &[clue]);
    }
}

#[test]
fn an_executor_serves_one_launch_and_needs_its_tensors_and_workspace() {
    let stream = Stream::on(0);
    let x = Buffer::filled(1, 4);
    let workspace = Buffer::filled(0, 128);
    let target = row(x.at, 2, 2, 1, 4);
    let launch = |executor, at, bytes| c!(aclnnInplaceZero(at, bytes, executor, stream.0));
    let (bytes, executor) = plan_zero(target).unwrap();
    fails(
        launch(executor, workspace.at, bytes - 1),
        161002,
        &["workspace"],
    );
    fails(
        launch(executor, workspace.at, bytes),
        561000,
        &["one launch"],
    );
    fails(
        c!(aclDestroyAclOpExecutor(executor)),
        561000,
        &["one launch"],
    );
    fails(
        launch(plan_zero(target).unwrap().1, ptr::null_mut(), bytes),
        161001,
        &["workspace"],
    );
    fails(
        launch(plan_zero(target).unwrap().1, x.at, bytes),
        361001,
        &["overrun"],
    );
    launch(plan_zero(target).unwrap().1, workspace.at, bytes).unwrap();

    let (_, executor) = plan_zero(target).unwrap();
    let list = unsafe { API.aclCreateTensorList.unwrap()(&target.cast_const(), 1) };
    ok!(aclDestroyTensorList(list));
    fails(
        launch(executor, workspace.at, bytes),
        161002,
        &["was destroyed"],
    );
    fails(c!(aclDestroyTensor(target)), 161002, &["was destroyed"]);
    stream.sync().unwrap();
    assert_eq!(x.read(), [1, 0, 1, 0]);
    assert_ne!(workspace.read()[0], 0);
}

fn begin_capture(stream: &Stream) {
    let mode = aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
    ok!(aclmdlRICaptureBegin(stream.0, mode));
}

#[test]
fn a_group_holds_only_kernels_of_one_captured_stream() {
    let stream = Stream::on(0);
    let side = Stream::new();
    let x = Buffer::filled(1, 1);
    let event = event();
    let mut group = ptr::null_mut();
    let mut graph = ptr::null_mut();
    fails(c!(aclmdlRICaptureTaskGrpBegin(stream.0)), 107029, &[]);
    for (culprit, code) in [(&stream, 507009), (&side, 107034)] {
        begin_capture(&stream);
        ok!(aclrtRecordEvent(event, stream.0));
        ok!(aclrtStreamWaitEvent(side.0, event));
        fails(
            c!(aclmdlRICaptureTaskGrpEnd(stream.0, &mut group)),
            107033,
            &[],
        );
        ok!(aclmdlRICaptureTaskGrpBegin(stream.0));
        fails(c!(aclmdlRICaptureTaskGrpBegin(stream.0)), 107033, &[]);
        fails(c!(aclrtMemsetAsync(x.at, 4, 0, 4, culprit.0)), code, &[]);
        fails(
            c!(aclmdlRICaptureTaskGrpEnd(stream.0, &mut group)),
            code,
            &[],
        );
        fails(
            c!(aclmdlRICaptureEnd(stream.0, &mut graph)),
            ACL_ERROR_RT_STREAM_UNJOINED,
            &[],
        );
    }
}

#[test]
fn an_update_rewrites_kernels_one_by_one_in_stream_order() {
    let stream = Stream::on(0);
    let side = Stream::new();
    let x = Buffer::filled(1, 4);
    let mut group = ptr::null_mut();
    let mut graph = ptr::null_mut();
    begin_capture(&stream);
    ok!(aclmdlRICaptureTaskGrpBegin(stream.0));
    zero(&stream, &x, 0).unwrap();
    zero(&stream, &x, 1).unwrap();
    ok!(aclmdlRICaptureTaskGrpEnd(stream.0, &mut group));
    fails(
        c!(aclmdlRICaptureTaskUpdateBegin(stream.0, group)),
        107027,
        &[],
    );
    ok!(aclmdlRICaptureEnd(stream.0, &mut graph));
    let replay = || {
        ok!(aclrtMemset(x.at, 16, 0xff, 16));
        ok!(aclmdlRIExecuteAsync(graph, stream.0));
        stream.sync().unwrap();
        x.read()
    };

    let gate = gate(&side);
    fails(c!(aclmdlRICaptureTaskUpdateEnd(side.0)), 107033, &[]);
    ok!(aclmdlRICaptureTaskUpdateBegin(side.0, group));
    fails(
        c!(aclmdlRICaptureTaskUpdateBegin(stream.0, group)),
        107033,
        &[],
    );
    fails(c!(aclrtMemsetAsync(x.at, 4, 0, 4, side.0)), 507009, &[]);
    zero(&side, &x, 2).unwrap();
    fails(
        c!(aclmdlRICaptureTaskUpdateEnd(side.0)),
        507000,
        &["1 of the group's 2"],
    );
    assert_eq!(replay(), [0, 0, -1, -1]);
    drop(gate);
    side.sync().unwrap();
    assert_eq!(replay(), [-1, 0, 0, -1]);

    ok!(aclmdlRICaptureTaskUpdateBegin(stream.0, group));
    zero(&stream, &x, 0).unwrap();
    zero(&stream, &x, 3).unwrap();
    fails(zero(&stream, &x, 1), 361001, &["more kernels", "507000"]);
    ok!(aclmdlRICaptureTaskUpdateEnd(stream.0));
    assert_eq!(replay(), [0, -1, -1, 0]);
    ok!(aclmdlRIDestroy(graph));
    fails(
        c!(aclmdlRICaptureTaskUpdateBegin(stream.0, group)),
        107000,
        &["destroyed"],
    );
}
