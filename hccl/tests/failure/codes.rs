//! The kind and the meaning of each of the vendor's documented error codes.

use hccl::{
    Device,
    ErrorKind::{self, *},
    Result, testing,
};
use test_support::process;

use crate::fixture::*;

const RUNTIME: &[(ErrorKind, &[i32])] = &[
    (Timeout, &[507046, 507047, 107019, 507012]),
    (Timeout, &[107020, 507014, 507034, 507017, 507048, 507915]),
    (Disconnected, &[507056, 507055, 507057, 507904]),
    (Vendor, &[507015, 507016, 507035, 507036, 507018]),
    (Vendor, &[507049, 507050, 507011, 507013, 507916]),
    (Vendor, WHOLE_DEVICE),
    (Vendor, &[507000, 507001, 507899]),
    (OutOfMemory, &[207001, 207018]),
    (InvalidInput, &[107000, 107001, 107002, 107003, 107017]),
    (InvalidInput, &[107024, 107025, 107026, 107027]),
    (InvalidInput, &[107028, 107029, 107030, 107031]),
    (Unsupported, &[207000]),
    (Unavailable, &[207004, 207005, 507002]),
    (Unavailable, &[207007, 207008, 207009, 207010]),
    (Poisoned, &[107022, 107023]),
];

const WHOLE_DEVICE: &[i32] = &[507053, 507054, 507010, 507901, 507033, 507914];

const HCCL: &[(ErrorKind, &[i32])] = &[
    (Timeout, &[9]),
    (Disconnected, &[11, 12, 13, 14, 19, 21, 23]),
    (Vendor, &[4, 15, 16]),
    (OutOfMemory, &[24, 3]),
    (InvalidInput, &[1, 2, 6]),
    (Unsupported, &[5]),
    (Unavailable, &[7]),
    (NotReady, &[20]),
    (Poisoned, &[22]),
];

/// Has the C function `name`, which `call` reaches, return each code of `table`.
fn check_table(
    table: &[(ErrorKind, &[i32])],
    name: &str,
    call: impl Fn() -> Result<()>,
) -> Result<()> {
    for &(kind, codes) in table {
        for &code in codes {
            let _faults = testing::inject_faults(&format!("fail call={name} code={code}"))?;
            let error = call().unwrap_err();
            assert_eq!((error.kind(), error.code()), (kind, Some(code)), "{error}");
            let text = error.to_string();
            assert_eq!(text.contains("reset helps"), WHOLE_DEVICE.contains(&code));
        }
    }
    Ok(())
}

#[test]
fn every_documented_code_has_its_kind_and_a_meaning() {
    in_both_modes(|| {
        let device = Device::new(0)?;
        check_table(RUNTIME, "aclrtGetMemInfo", || {
            device.memory_info().map(drop)
        })?;
        let comms = hccl::spawn(1, Ok)?;
        check_table(HCCL, "HcclGetCommName", || comms[0].name().map(drop))
    });
}

/// The names that start with `prefix` in a C header, with their values other than 0.
fn codes_in(header: &str, prefix: &str) -> Vec<(String, i32)> {
    let code = |line: &str| {
        let line = line.replace("#define", "").replace(['=', ','], " ");
        let mut words = line.split_whitespace();
        let name = words.next().filter(|name| name.starts_with(prefix))?;
        let value = words.next()?.parse().ok().filter(|&value| value != 0)?;
        Some((name.to_owned(), value))
    };
    header.lines().filter_map(code).collect()
}

#[test]
fn every_code_of_the_headers_has_its_name() {
    let acl = include_str!("../../../cann-sys/include/cann/acl_codes.h");
    let hccl = include_str!("../../../cann-sys/include/cann/hccl_types.h");
    let check = |codes: Vec<(String, i32)>, function: &str, call: &dyn Fn() -> Result<()>| {
        assert!(codes.len() > 24);
        for (name, code) in codes {
            let _faults = testing::inject_faults(&format!("fail call={function} code={code}"))?;
            let text = call().unwrap_err().to_string();
            assert!(text.contains(&format!("({name}, code {code})")), "{text}");
        }
        Result::Ok(())
    };
    process::alone(&[], || {
        let device = Device::new(0)?;
        let memory_info = || device.memory_info().map(drop);
        check(codes_in(acl, "ACL_ERROR_"), "aclrtGetMemInfo", &memory_info)?;
        let comms = hccl::spawn(1, Ok)?;
        let name = || comms[0].name().map(drop);
        check(codes_in(hccl, "HCCL_E_"), "HcclGetCommName", &name)
    });
}

#[test]
fn a_peer_that_stays_away_ends_as_a_timeout_of_the_device() {
    let variables = [("HCCL_MOCK_MODE", "hardware"), ("HCCL_EXEC_TIMEOUT", "2")];
    process::alone(&variables, || {
        let ranks = hccl::spawn(2, |comm| {
            let stream = comm.device().new_stream()?;
            comm.barrier(&stream)?;
            stream.synchronize()?;
            Ok((comm, stream))
        })?;
        let (comm, stream) = &ranks[0];
        comm.barrier(stream)?;
        let error = stream.synchronize().unwrap_err();
        assert_eq!(error.kind(), Timeout, "{error}");
        assert_eq!(error.code(), Some(507048), "{error}");
        Ok(())
    });
}
