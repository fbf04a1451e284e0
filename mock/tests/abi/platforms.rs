//! What differs between chips and releases below the wrappers. The matrix in `mock/cdylib` has the
//! rest.

use std::{ffi::c_char, ptr};

use cann_sys::{HcclResult as Hccl, *};

use crate::{harness::*, processes::under};

const SOC: &str = "HCCL_MOCK_SOC";
const RELEASE: &str = "HCCL_MOCK_RELEASE";
const CHIPS: [&[(&str, &str)]; 4] = [
    &[(SOC, "Ascend310P3")],
    &[(SOC, "Ascend910B4-1")],
    &[(SOC, "Ascend910_9381")],
    &[(SOC, "Ascend950")],
];
const RELEASES: [&[(&str, &str)]; 5] = [
    &[(RELEASE, "8.1.RC1")],
    &[(RELEASE, "8.5.0")],
    &[(RELEASE, "9.0.0")],
    &[(RELEASE, "9.1.0")],
    &[(RELEASE, "master")],
];

/// Makes and destroys a group of one.
fn init(change: impl FnOnce(&mut HcclCommConfig)) -> Outcome {
    let mut config = HcclCommConfig::portable(12);
    let mut comm = ptr::null_mut();
    change(&mut config);
    c!(HcclCommInitRootInfoConfig(
        1,
        &root_info(),
        0,
        &config,
        &mut comm
    ))?;
    c!(HcclCommDestroy(comm))
}

pub fn code(outcome: Outcome) -> i32 {
    outcome.err().map_or(0, |(code, _)| code)
}

fn claim(config: &mut HcclCommConfig, size: u64, version: u32) {
    let signed = |byte| c_char::from_ne_bytes([byte]);
    config.reserved[..8].copy_from_slice(&size.to_ne_bytes().map(signed));
    config.reserved[12..16].copy_from_slice(&version.to_ne_bytes().map(signed));
}

#[test]
fn a_release_has_its_own_levels_calls_and_config() {
    under(&RELEASES, |case| {
        let mut major = 0;
        let mut minor = 0;
        let mut patch = 0;
        ok!(aclrtGetVersion(&mut major, &mut minor, &mut patch));
        assert_eq!((major, minor), (1, [13, 16, 17, 17, 17][case]));
        let capability = unsafe { API.HcclGetCommConfigCapability.unwrap()() };
        assert_eq!(capability, [5, 11, 12, 12, 12][case]);
        assert_eq!(API.aclrtLaunchHostFunc.is_some(), case >= 1);
        assert_eq!(API.HcclGroupStart.is_some(), case >= 2);
        assert_eq!(API.HcclIsend.is_some(), case == 0);

        // Each reads the fields of the lower version, its own or the caller's.
        assert_eq!(code(init(|config| claim(config, 300, 5))), 0);
        assert_eq!(code(init(|config| claim(config, 300, 10))), 0);
        assert_eq!(code(init(|config| claim(config, 2240, 11))), 0);
        assert_eq!(
            code(init(|config| config.aclGraphZeroCopyEnable = 2)),
            [0, 1, 1, 1, 1][case]
        );
        fails(
            init(|config| config.reserved[8] = 0),
            Hccl::HCCL_E_PARA,
            &["HcclCommConfigInit"],
        );

        let buffer = Buffer::filled(0, 1);
        let nothing = c!(aclrtMemcpy(buffer.at, 4, buffer.at, 0, aclrtMemcpyKind(3)));
        assert_eq!(code(nothing), [107000, 107000, 107000, 0, 0][case]);
    });
}

#[test]
fn a_chip_has_its_own_limits_and_options() {
    under(&CHIPS, |case| {
        let mut streams = 0;
        let mut before = 0;
        let mut after = 0;
        let mut total = 0;
        ok!(aclrtSetDevice(0));
        ok!(aclrtGetStreamAvailableNum(&mut streams));
        assert_eq!(streams + 1, [1024, 1984, 1984, 1984][case]);
        ok!(aclrtGetMemInfo(aclrtMemAttr(1), &mut before, &mut total));
        let _buffer = Buffer::filled(0, 16);
        ok!(aclrtGetMemInfo(aclrtMemAttr(1), &mut after, &mut total));
        assert_eq!(before - after > 64, case != 3, "only the 950 adds no guard");

        let capability = unsafe { API.HcclGetCommConfigCapability.unwrap()() };
        assert_eq!(capability, [12, 12, 12, 10][case]);
        assert_eq!(
            code(init(|config| config.hcclDeterministic = 2)),
            [1, 0, 1, 0][case]
        );
        for (mode, codes) in [(1, [0, 0, 0, 5]), (6, [0; 4]), (7, [0, 0, 0, 5])] {
            assert_eq!(
                code(init(|config| config.hcclOpExpansionMode = mode)),
                codes[case]
            );
        }
    });
}

#[test]
fn the_950_overwrites_a_config_and_leaves_the_async_error_unwritten() {
    under(&CHIPS[2..], |is_950| {
        let mut rank = Rank::join(&root_info(), 0, 1).unwrap();
        let mut error = Hccl::HCCL_E_AGAIN;
        ok!(HcclGetCommAsyncError(rank.comm, &mut error));
        assert_eq!(error, [Hccl::HCCL_SUCCESS, Hccl::HCCL_E_AGAIN][is_950]);

        let mut config = HcclCommConfig::portable(10);
        let mut comm = ptr::null_mut();
        let codes = [1, 2].map(|id| {
            code(c!(HcclCreateSubCommConfig(
                &mut rank.comm,
                1,
                &mut 0,
                id,
                0,
                &mut config,
                &mut comm
            )))
        });
        assert_eq!(
            (codes, config.hcclBufferSize),
            [([0, 0], u32::MAX), ([0, 1], 0)][is_950]
        );
    });
}

#[test]
fn a_config_is_not_read_or_written_beyond_its_size() {
    under(&CHIPS[2..], |_| {
        let mut rank = Rank::join(&root_info(), 0, 1).unwrap();
        // The config ends where a page begins that cannot be touched.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = unsafe { libc::mmap(ptr::null_mut(), 2 * page, access, private, -1, 0) };
        let end = start.wrapping_byte_add(page);
        assert_eq!(unsafe { libc::mprotect(end, page, libc::PROT_NONE) }, 0);
        for (size, expected) in [(8, 1), (16, 0), (24, 0), (32, 0), (304, 0), (2104, 0)] {
            let mut whole = HcclCommConfig::portable(12);
            claim(&mut whole, size as u64, 10);
            let config = end.wrapping_byte_sub(size);
            unsafe { config.copy_from((&raw const whole).cast(), size) };
            let mut comm = ptr::null_mut();
            let made = c!(HcclCreateSubCommConfig(
                &mut rank.comm,
                1,
                &mut 0,
                size as u64,
                0,
                config.cast(),
                &mut comm
            ));
            assert_eq!(code(made), expected, "{size} bytes");
        }
    });
}

#[test]
fn a_typo_in_a_setting_is_not_taken_for_a_new_chip_or_release() {
    const CASES: [&[(&str, &str)]; 4] = [
        &[(SOC, "Ascend910b3")],
        &[(SOC, "A2")],
        &[(RELEASE, "8.2.0")],
        &[(RELEASE, "9")],
    ];
    under(&CASES, |case| {
        let (name, value) = CASES[case][0];
        assert!(
            hccl_mock::api()
                .unwrap_err()
                .starts_with(&format!("{name}={value}: "))
        );
    });
}

#[test]
fn a_grouped_reduce_is_refused() {
    let rank = Rank::join(&root_info(), 0, 1).unwrap();
    let x = Buffer::filled(1, 4);
    ok!(HcclGroupStart());
    let reduce = c!(HcclReduce(
        x.at,
        x.at,
        4,
        I32,
        SUM,
        0,
        rank.comm,
        rank.stream.0
    ));
    fails(reduce, Hccl::HCCL_E_NOT_SUPPORT, &["within a group"]);
    ok!(HcclGroupEnd());
}

#[test]
fn an_older_sync_event_holds_a_stream_until_its_next_recording() {
    let held = Stream::on(0);
    let opener = Stream::on(0);
    let buffer = Buffer::filled(0, 1);
    let mut gate = ptr::null_mut();
    let mut plain = ptr::null_mut();
    ok!(aclrtCreateEventWithFlag(&mut gate, ACL_EVENT_SYNC));
    for byte in 1..=2 {
        ok!(aclrtStreamWaitEvent(held.0, gate));
        ok!(aclrtResetEvent(gate, held.0));
        fill(&held, &buffer, byte);
        let early = c!(aclrtSynchronizeStreamWithTimeout(held.0, 10));
        fails(
            early,
            ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
            &["not yet recorded"],
        );
        ok!(aclrtRecordEvent(gate, opener.0));
        held.sync().unwrap();
        assert_eq!(buffer.read(), [byte * 0x0101_0101]);
    }
    ok!(aclrtCreateEvent(&mut plain));
    fails(
        c!(aclrtStreamWaitEvent(held.0, plain)),
        107000,
        &["record it first"],
    );
    fails(c!(aclrtResetEvent(event(), held.0)), 207000, &["no reset"]);
}
