//! The codes with which HCCL refuses a rank table. The `hccl` crate's tests go through every rule.

use std::{ffi::CString, fs, ptr};

use cann_sys::HcclResult;
use test_support::process::alone;

use crate::harness::*;

const TABLE: &str = r#"{"status": "completed", "version": "1.0", "server_list": [
    {"server_id": "a", "device": [{"device_id": "0", "rank_id": "0"}]}]}"#;
const PODS: &str = r#"{"status": "completed", "group_count": "1", "group_list": [
    {"group_name": "", "instance_count": "1", "device_count": "1", "instance_list": [
        {"pod_name": "0", "server_id": "a", "devices": [{"device_id": "0"}]}]}]}"#;

fn init_from(file_name: &str, table: &str) -> Outcome {
    let _stream = Stream::on(0);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(file_name);
    // Test runs must not meet, and groups are told apart by their tables.
    let own = format!(r#"{{"job": {}, "#, std::process::id());
    fs::write(&path, table.replacen('{', &own, 1)).unwrap();
    let path = CString::new(path.to_str().unwrap()).unwrap();
    let mut comm = ptr::null_mut();
    c!(HcclCommInitClusterInfo(path.as_ptr(), 0, &mut comm))?;
    c!(HcclCommDestroy(comm))
}

fn init(table: &str) -> Outcome {
    init_from("hccl.json", table)
}

#[test]
fn each_kind_of_fault_has_its_code() {
    alone(&[], || {
        init(TABLE).unwrap();
        fails(
            init_from("hccl.txt", TABLE),
            HcclResult::HCCL_E_INTERNAL,
            &[".json"],
        );
        for (from, to, code) in [
            ("completed", "initializing", HcclResult::HCCL_E_INTERNAL),
            ("1.0", "2.0", HcclResult::HCCL_E_NOT_SUPPORT),
            ("server_id", "name", HcclResult::HCCL_E_NOT_FOUND),
            (r#""0", "rank"#, r#""16", "rank"#, HcclResult::HCCL_E_PARA),
            (r#""0", "rank"#, r#""1", "rank"#, HcclResult::HCCL_E_UNAVAIL),
        ] {
            fails(init(&TABLE.replace(from, to)), code, &["rank table"]);
        }
        init(PODS).unwrap();
        let named = PODS.replace(r#""pod_name": "0""#, r#""pod_name": "worker""#);
        fails(init(&named), HcclResult::HCCL_E_PARA, &["pod_name"]);
        Ok(())
    });
}

#[test]
fn a_950_refuses_format_1_0() {
    alone(&[("HCCL_MOCK_SOC", "Ascend950")], || {
        fails(init(TABLE), HcclResult::HCCL_E_PARA, &["2.0"]);
        Ok(())
    });
}

#[test]
fn the_variables_add_rules() {
    let variables = [
        ("HCCL_INTRA_ROCE_ENABLE", "1"),
        ("HCCL_OP_RETRY_ENABLE", "L1:0, L2:1"),
    ];
    alone(&variables, || {
        fails(
            init(TABLE),
            HcclResult::HCCL_E_PARA,
            &["HCCL_INTRA_ROCE_ENABLE"],
        );
        let more = r#""device_ip": "192.0.2.1", "backup_device_ip": "x", "rank_id""#;
        let table = TABLE.replace(r#""rank_id""#, more);
        fails(init(&table), HcclResult::HCCL_E_PARA, &["backup_device_ip"]);
        Ok(())
    });
}
