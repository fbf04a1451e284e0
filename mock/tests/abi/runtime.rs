use std::{ptr, thread, time::Duration};

use cann_sys::*;

use crate::harness::*;

#[test]
fn a_context_belongs_to_its_thread() {
    let stream = Stream::on(3);
    let mut device = -1;
    ok!(aclrtGetDevice(&mut device));
    assert_eq!(device, 3);
    let handle = stream.0 as usize;
    threads(1, |_| {
        fails(
            c!(aclrtGetDevice(&mut 0)),
            ACL_ERROR_RT_CONTEXT_NULL,
            &["aclrtSetDevice"],
        );
        fails(
            c!(aclrtSetDevice(8)),
            ACL_ERROR_RT_INVALID_DEVICEID,
            &["HCCL_MOCK_DEVICES"],
        );
        ok!(aclrtSetDevice(4));
        fails(
            c!(aclrtRecordEvent(event(), handle as _)),
            ACL_ERROR_RT_STREAM_CONTEXT,
            &["of device 3"],
        );
    });
}

#[test]
fn device_memory_is_not_zero_and_not_the_host_s() {
    let _stream = Stream::on(0);
    let mut at = ptr::null_mut();
    ok!(aclrtMalloc(&mut at, 64, aclrtMemMallocPolicy(0)));
    assert!(Buffer { at, len: 16 }.read().iter().all(|&word| word != 0));
    // The kernel, like the CPU, cannot read the address.
    let (_reader, writer) = std::io::pipe().unwrap();
    assert_eq!(
        unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), at, 1) },
        -1
    );
}

#[test]
fn misused_memory_is_refused() {
    use aclrtMemcpyKind as Kind;
    let stream = Stream::on(0);
    let x = Buffer::filled(0, 4);
    let mut host = [0u8; 32];
    let host = host.as_mut_ptr().cast();
    let invalid = ACL_ERROR_RT_PARAM_INVALID;
    fails(
        c!(aclrtMemcpy(
            x.at,
            32,
            host,
            32,
            Kind::ACL_MEMCPY_HOST_TO_DEVICE
        )),
        invalid,
        &["dst", "overrun"],
    );
    fails(
        c!(aclrtMemcpy(
            x.at,
            8,
            host,
            16,
            Kind::ACL_MEMCPY_HOST_TO_DEVICE
        )),
        invalid,
        &["holds 8"],
    );
    fails(
        c!(aclrtMemcpy(
            x.at,
            8,
            host,
            8,
            Kind::ACL_MEMCPY_DEVICE_TO_HOST
        )),
        invalid,
        &["are host to device"],
    );
    fails(
        c!(aclrtFree(x.at.wrapping_byte_add(4))),
        invalid,
        &["aclrtMalloc"],
    );
    fails(
        c!(aclrtFree(ptr::null_mut())),
        ACL_ERROR_INVALID_PARAM,
        &["devPtr is null"],
    );
    for bytes in [65 << 30, usize::MAX] {
        let huge = c!(aclrtMalloc(
            &mut ptr::null_mut(),
            bytes,
            aclrtMemMallocPolicy(0)
        ));
        fails(huge, ACL_ERROR_RT_MEMORY_ALLOCATION, &["out of memory"]);
    }
    let gate = gate(&stream);
    fill(&stream, &x, 1);
    drop((x, gate));
    fails(
        stream.sync(),
        ACL_ERROR_RT_DEVICE_MEM_ERROR,
        &["freed while work on it was queued"],
    );
}

#[test]
fn work_runs_without_anyone_waiting_even_after_the_worker_has_parked() {
    let stream = Stream::on(0);
    let x = Buffer::filled(0, 1);
    for byte in 1..4 {
        fill(&stream, &x, byte);
        eventually(|| x.read() == [byte * 0x0101_0101]);
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_timeout_explains_and_can_be_resumed() {
    let first = Stream::on(1);
    let second = Stream::on(1);
    let x = Buffer::filled(0, 1);
    let y = Buffer::filled(0, 1);
    let gate = gate(&first);
    fill(&first, &x, 1);
    order(&first, &second);
    copy(&second, &x, &y);
    fails(
        c!(aclrtSynchronizeStreamWithTimeout(second.0, 0)),
        ACL_ERROR_RT_PARAM_INVALID,
        &["timeout"],
    );
    eventually(|| {
        let (code, message) = c!(aclrtSynchronizeStreamWithTimeout(second.0, 5)).unwrap_err();
        assert_eq!(code, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
        message.contains("waits for an event") && message.contains("kernel \"test\"")
    });
    assert_eq!(y.read(), [0]);
    drop(gate);
    second.sync().unwrap();
    assert_eq!(y.read(), [0x0101_0101]);
}

#[test]
fn an_event_follows_its_latest_recording() {
    let stream = Stream::on(0);
    let start = event();
    let end = event();
    let mut status = aclrtEventRecordedStatus(9);
    let mut milliseconds = 0.0;
    ok!(aclrtRecordEvent(start, stream.0));
    ok!(aclrtRecordEvent(end, stream.0));
    ok!(aclrtSynchronizeEvent(end));
    let gate = gate(&stream);
    ok!(aclrtRecordEvent(end, stream.0));
    ok!(aclrtQueryEventStatus(end, &mut status));
    assert_eq!(
        status,
        aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY
    );
    fails(
        c!(aclrtSynchronizeEventWithTimeout(end, 10)),
        ACL_ERROR_RT_EVENT_SYNC_TIMEOUT,
        &[],
    );
    drop(gate);
    ok!(aclrtSynchronizeEventWithTimeout(end, DEADLINE));
    ok!(aclrtEventElapsedTime(&mut milliseconds, start, end));
    assert!(milliseconds >= 10.0, "{milliseconds}");
}

#[test]
fn a_failed_task_is_reported_once_and_the_stream_carries_on() {
    let stream = Stream::on(0);
    let x = Buffer::filled(0, 1);
    let event = event();
    kernel(&stream, || 3);
    fill(&stream, &x, 1);
    ok!(aclrtRecordEvent(event, stream.0));
    ok!(aclrtSynchronizeEventWithTimeout(event, DEADLINE));
    fails(
        stream.sync(),
        ACL_ERROR_RT_AICORE_EXCEPTION,
        &["returned 3"],
    );
    assert_eq!((stream.sync(), x.read()), (Ok(()), vec![0x0101_0101]));
}

#[test]
fn an_abort_drops_the_queued_work() {
    let stream = Stream::on(0);
    let x = Buffer::filled(0, 1);
    let gate = gate(&stream);
    fill(&stream, &x, 1);
    ok!(aclrtStreamAbort(stream.0));
    drop(gate);
    assert_eq!((stream.sync(), x.read()), (Ok(()), vec![0]));
    fill(&stream, &x, 2);
    assert_eq!((stream.sync(), x.read()), (Ok(()), vec![0x0202_0202]));
}

#[test]
fn the_last_error_is_the_runtime_s_and_stays_until_it_is_taken() {
    threads(1, |_| {
        let level = aclrtLastErrLevel::ACL_RT_THREAD_LEVEL;
        let peek = || unsafe { API.aclrtPeekAtLastError.unwrap()(level) };
        c!(aclrtGetDevice(&mut 0)).unwrap_err();
        assert_eq!(peek(), 0);
        c!(aclrtSetDevice(8)).unwrap_err();
        ok!(aclrtSetDevice(0));
        // ACL refuses this before the runtime sees it.
        c!(aclrtGetDevice(ptr::null_mut())).unwrap_err();
        assert_eq!(peek(), ACL_ERROR_RT_INVALID_DEVICEID);
        let taken = unsafe { API.aclrtGetLastError.unwrap()(level) };
        assert_eq!([taken, peek()], [ACL_ERROR_RT_INVALID_DEVICEID, 0]);
    });
}

#[test]
fn a_device_describes_itself_as_the_vendor_s_platform_file_does() {
    let _stream = Stream::on(0);
    let capability = |device, kind| {
        let mut value = 0;
        c!(aclGetDeviceCapability(
            device,
            aclDeviceInfo(kind),
            &mut value
        ))
        .map(|()| value)
    };
    let figures = [0, 1, 2].map(|kind| capability(0, kind).unwrap());
    assert_eq!(figures, [24, 48, 201_326_592]);
    fails(capability(0, 3), ACL_ERROR_INVALID_PARAM, &["use 0 to 2"]);
    fails(capability(8, 0), ACL_ERROR_INVALID_PARAM, &["no device 8"]);
    let mut is_active = 0;
    ok!(aclrtGetPrimaryCtxState(0, ptr::null_mut(), &mut is_active));
    assert_eq!(is_active, 1);
}

#[test]
fn settings_with_no_effect_are_still_checked() {
    let stream = Stream::on(0);
    let option = |option, value| c!(aclrtCtxSetSysParamOpt(aclSysParamOpt(option), value));
    option(0, 1).unwrap();
    let mut value = -1;
    ok!(aclrtSetSysParamOpt(aclSysParamOpt(2), 1));
    ok!(aclrtGetSysParamOpt(aclSysParamOpt(2), &mut value));
    assert_eq!(value, 1);
    fails(option(4, 1), ACL_ERROR_INVALID_PARAM, &["opt is 4"]);
    fails(option(0, 2), ACL_ERROR_RT_PARAM_INVALID, &["use 0 or 1"]);
    let attribute = |kind, value| {
        let mut value = aclrtStreamAttrValue {
            reserve: [value, 0, 0, 0],
        };
        c!(aclrtSetStreamAttribute(
            stream.0,
            aclrtStreamAttr(kind),
            &mut value
        ))
    };
    attribute(4, 1).unwrap();
    fails(attribute(4, 2), ACL_ERROR_RT_PARAM_INVALID, &["use 0 or 1"]);
    fails(attribute(9, 0), ACL_ERROR_RT_PARAM_INVALID, &["use 1 to 4"]);
    let option = HcclConfig::HCCL_DETERMINISTIC;
    let determinism = |value| c!(HcclSetConfig(option, HcclConfigValue { value }));
    fails(determinism(3), 1, &["use 0, 1 or 2"]);
    fails(determinism(2), 5, &["only Atlas A2"]);
    determinism(1).unwrap();
    let mut level = HcclConfigValue { value: 0 };
    ok!(HcclGetConfig(option, &mut level));
    assert_eq!(unsafe { level.value }, 1);
}

#[test]
fn a_declared_kernel_gives_the_addresses_of_device_memory() {
    let stream = Stream::on(0);
    let x = Buffer::of(&[1, 2]);
    let mut host = std::ptr::null_mut();
    let mut declare = |size| {
        let access = hcclMockAccess {
            addr: x.at,
            size,
            reads: 1,
            writes: 1,
        };
        c!(hcclMockDeclareKernel(
            stream.0,
            c"swap".as_ptr(),
            &access,
            1,
            &mut host
        ))
    };
    assert!(declare(1 << 30).unwrap_err().1.contains("overrun"));
    declare(8).unwrap();
    stream.sync().unwrap();
    unsafe { (*host.cast::<[i32; 2]>()).reverse() };
    assert_eq!(x.read(), [2, 1]);
}
