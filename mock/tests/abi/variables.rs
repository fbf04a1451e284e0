//! CANN's environment variables, as people type them. The verdicts are from the vendor's parsers.

use std::{env, fs, ptr};

use cann_sys::{HcclResult as Hccl, *};

use crate::{harness::*, platforms::code, processes::under};

const A2: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend910B3");
const A950: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend950");
const V8_5: (&str, &str) = ("HCCL_MOCK_RELEASE", "8.5.0");
const V9_1: (&str, &str) = ("HCCL_MOCK_RELEASE", "9.1.0");

/// A variable without its prefix `HCCL_`, the values that are taken, and those that are refused.
/// `|` separates the values.
type Row = (&'static str, &'static str, &'static str);

type Variables = &'static [(&'static str, &'static str)];

/// Sets a variable. The process runs only this test.
fn set(name: &str, value: &str) {
    unsafe { env::set_var(name, value) };
}

fn unset(name: &str) {
    unsafe { env::remove_var(name) };
}

fn get_root_info() -> Outcome {
    ok!(aclrtSetDevice(0));
    c!(HcclGetRootInfo(&mut HcclRootInfo::default()))
}

/// HCCL parses its variables again until they have all been valid. `last` is a bad one that it
/// reads after those of `rows`, so that one process can try every value.
fn check_rows(rows: &[Row], last: (&str, &str)) {
    set(last.0, last.1);
    let is_taken = |message: &str| message.contains(&format!("{}={:?}", last.0, last.1));
    for (name, taken, refused) in rows {
        let name = format!("HCCL_{name}");
        for value in taken.split('|') {
            set(&name, value);
            let (_, message) = get_root_info().unwrap_err();
            assert!(is_taken(&message), "{name}={value:?}: {message}");
        }
        for value in refused.split('|') {
            set(&name, value);
            let clue = format!("EI0001: {name}={value:?}");
            fails(get_root_info(), Hccl::HCCL_E_PARA, &[&clue]);
        }
        unset(&name);
    }
    unset(last.0);
}

const BAD_ALGORITHM: (&str, &str) = ("HCCL_ALGO", "none");
const BAD_DETOUR: (&str, &str) = ("HCCL_DETOUR", "1");

/// The rows that hold for every parser. They differ on an empty value.
const COMMON: &[Row] = &[
    (
        "CONNECT_TIMEOUT",
        "120|7200|0600",
        "119|7201|600s| 600|600 |\"600\"|600.0|+600|-1",
    ),
    ("BUFFSIZE", "1|2048", "0|200M|200\r|00000000001"),
    ("IF_BASE_PORT", "1024|65520", "80|65521|60000,"),
    (
        "IF_IP",
        "127.0.0.1|::1",
        "85|localhost|127.0.0.1 |127.0.0.01|10.0.0.1/24|127.0.0.1%",
    ),
    (
        "SOCKET_IFNAME",
        "eth0|^docker,lo|=eth0|^==x",
        ",eth0|^|=|^=",
    ),
    ("SOCKET_FAMILY", "AF_INET|AF_INET6", "af_inet|ipv4"),
    ("RDMA_TC", "0|132|252", "130|256|0x84"),
    ("RDMA_SL", "0|7", "8|-1"),
    ("RDMA_RETRY_CNT", "1|7", "0|8"),
    ("ENTRY_LOG_ENABLE", "0|1", "true|01|2"),
    (
        "HOST_SOCKET_PORT_RANGE",
        "auto|| |60000|60100-60200, 60000 - 60050",
        "AUTO| auto|0-9|5-4",
    ),
    (
        "NPU_SOCKET_PORT_RANGE",
        "1-65535|7,8",
        "1-65536|1-5,5-9|16666,|16666:16670",
    ),
];

#[test]
fn an_init_reads_each_variable_as_hccl_does() {
    const ROWS: &[Row] = &[
        ("CONNECT_TIMEOUT", "120", ""),
        ("BUFFSIZE", "4294967295", "|4294967296"),
        (
            "EXEC_TIMEOUT",
            "0|0.05|1836.5|2147483647",
            "|-1|1.234|.5|5.|2147483648|1e3|123456789.5",
        ),
        ("INTRA_ROCE_ENABLE", "1|01", "|0|2|true"),
        ("INTRA_PCIE_ENABLE", "1", "|0|on"),
        ("WHITELIST_DISABLE", "0|1| 1|1x|+1", "|2|-1|true"),
        ("IF_IP", "127.0.0.1%lo", "|%lo"),
        ("SOCKET_IFNAME", "eth0, eth1", "|eth0,|eth0,,eth1"),
        ("RDMA_TIMEOUT", "5|20", "4|21"),
        ("DETERMINISTIC", "true|False|STRICT", "|1|yes|true "),
        ("DIAGNOSE_ENABLE", "0|01", "2|on"),
        ("INTER_HCCS_DISABLE", "TRUE|false", "|1"),
        (
            "OP_EXPANSION_MODE",
            "AI_CPU|AIV|HOST|HOST_TS|AICPU_CacheDisable",
            "|AICPU|aiv|CCU_MS",
        ),
        ("MULTI_QP_THRESHOLD", "1|8192", "0|8193"),
        (
            "OP_RETRY_ENABLE",
            "|L0:0, L1:1, L2:0|L2:1",
            "1|L1:1,|L1:1,L1:0|l1:1|L3:1|L1:2",
        ),
        (
            "OP_RETRY_PARAMS",
            "MaxCnt:1,HoldTime:0,IntervalTime:60000|MaxCnt: 10, HoldTime:5, IntervalTime:5ms",
            "|MaxCnt:3|MaxCnt:0,HoldTime:0,IntervalTime:0|MaxCnt:1,HoldTime:60001,IntervalTime:0|\
             HoldTime:0,MaxCnt:1,IntervalTime:0|MaxCnt:1 ,HoldTime:0,IntervalTime:0",
        ),
        ("RDMA_PCIE_DIRECT_POST_NOSTRICT", "TRUE|false", "|1"),
        ("RDMA_QP_PORT_CONFIG_PATH", "/", "|/no/such/folder"),
        (
            "DEBUG_CONFIG",
            "|alg,TASK,|^resource|^|AIV_OPS_EXC",
            "ALG, TASK|1|ALL",
        ),
        (
            "DFS_CONFIG",
            "|anything|cluster_heartbeat:maybe|Connection_Fault_Detection_Time: 30s,x",
            "connection_fault_detection_time:19|connection_fault_detection_time:x|\
             task_monitor_interval:7200001|task_monitor_interval:-1",
        ),
    ];
    under(&[&[], &[A2, V9_1]], |_| {
        check_rows(COMMON, BAD_ALGORITHM);
        check_rows(ROWS, BAD_ALGORITHM);
    });
}

#[test]
fn a_chip_or_a_release_has_its_own_values() {
    const ROWS: [&[Row]; 4] = [
        &[
            ("EXEC_TIMEOUT", "0.5|17340", "0|17340.01"),
            ("RDMA_TIMEOUT", "24", "25"),
        ],
        &[
            ("OP_EXPANSION_MODE", "AI_CPU", "AICPU_CacheDisable"),
            ("AICPU_CACHE_ENABLE", "0|1", "2"),
            (
                "DFS_CONFIG",
                "task_monitor_interval:-1",
                "connection_fault_detection_time:1",
            ),
        ],
        &[
            ("CONNECT_TIMEOUT", "", "0"),
            ("EXEC_TIMEOUT", "|0|2147483647.99", "2147483648|1.234"),
            ("IF_IP", "", "127.0.0.1%lo"),
            ("SOCKET_IFNAME", "|eth0,|eth0,,eth1", ","),
            ("WHITELIST_DISABLE", "0|1", "01"),
            ("RDMA_TIMEOUT", "24", "25"),
            (
                "OP_EXPANSION_MODE",
                "|CCU_MS|CCU_SCHED|HOST",
                "AICPU_TS|AICPU_CacheDisable",
            ),
            (
                "DFS_CONFIG",
                "task_exception: off",
                "cluster_heartbeat:on|task_exception:on,",
            ),
            (
                "ALGO",
                "|level0:NA; level1:NHR|allreduce=level0:NA;level1:ring/send=level1:null",
                "ring|level1:Ring|level1:ring;|level1:ring;level1:NB|level1:AHC_BROKE|\
                 level0:NA/allreduce=level0:NA|allreduce=level0:null|others=level0:NA",
            ),
        ],
        &[
            ("OP_EXPANSION_MODE", "AICPU_TS", "AIV_ONLY"),
            (
                "DFS_CONFIG",
                "cluster_heartbeat:on,inconsistent_check:first",
                "TASK_EXCEPTION:on",
            ),
            ("UB_TIMEOUT", "0|31", "32"),
            ("UBOE_TIMEOUT", "0|31", "32"),
            ("RDMA_QPS_PER_CONNECTION", "32", "33"),
            ("MULTI_QP_THRESHOLD", "1", "0"),
        ],
    ];
    under(&[&[P310], &[V8_5], &[A950], &[A950, V9_1]], |case| {
        let last = [BAD_ALGORITHM, BAD_DETOUR][case / 2];
        check_rows(ROWS[case], last);
        if case >= 2 {
            check_rows(COMMON, last);
        }
    });
}

#[test]
fn some_refusals_have_their_own_code_or_no_id() {
    const CASES: [Variables; 7] = [
        &[("HCCL_DETERMINISTIC", "strict"), P310],
        &[("HCCL_RDMA_QPS_PER_CONNECTION", "33")],
        &[BAD_DETOUR, A950],
        &[
            ("HCCL_INTRA_PCIE_ENABLE", "1"),
            ("HCCL_INTRA_ROCE_ENABLE", "1"),
        ],
        &[("HCCL_IF_IP", "192.0.2.7"), ("HCCL_SOCKET_IFNAME", "lo")],
        &[("HCCL_SOCKET_IFNAME", "=l")],
        &[("HCCL_SOCKET_IFNAME", "no-such"), A950],
    ];
    under(&CASES, |case| {
        let (code, message) = get_root_info().unwrap_err();
        assert!(message.contains(CASES[case][0].0), "{message}");
        assert_eq!(code, [5, 1, 5, 1, 6, 6, 4][case], "{message}");
        assert_eq!(message.contains("EI0001"), matches!(case, 0 | 3..=5));
    });
}

#[test]
fn an_init_gives_one_code_for_any_bad_variable() {
    under(&[&[("HCCL_DETERMINISTIC", "strict"), P310]], |_| {
        let table = cr#"{"status": "completed", "version": "1.0", "server_list":
            [{"server_id": "a", "device": [{"device_id": "0", "rank_id": "0"}]}]}"#;
        let file = tempfile::NamedTempFile::with_suffix(".json").unwrap();
        fs::write(&file, table.to_bytes()).unwrap();
        let path = std::ffi::CString::new(file.path().to_str().unwrap()).unwrap();
        ok!(aclrtSetDevice(0));
        let made = c!(HcclCommInitClusterInfo(
            path.as_ptr(),
            0,
            &mut ptr::null_mut()
        ));
        fails(made, Hccl::HCCL_E_PARA, &["EI0001", "HCCL_DETERMINISTIC"]);
    });
}

#[test]
fn valid_settings_make_a_group_that_works() {
    let id = "x".repeat(128);
    let cases: [&[(&str, &str)]; 4] = [
        &[
            ("HCCL_DETERMINISTIC", "strict"),
            ("HCCL_ALGO", "level0:NA;level1:AHC_BROKE"),
            ("HCCL_IF_IP", "127.0.0.1"),
            ("HCCL_SOCKET_IFNAME", "not-read"),
            ("HCCL_LOGIC_SUPERPOD_ID", &id),
        ],
        &[
            ("HCCL_INTRA_PCIE_ENABLE", "0"),
            ("HCCL_INTRA_ROCE_ENABLE", "0"),
            ("HCCL_SOCKET_IFNAME", "no-such,l"),
        ],
        &[P310, ("HCCL_NPU_SOCKET_PORT_RANGE", "not read")],
        &[A950, V9_1, ("HCCL_DETERMINISTIC", "strict")],
    ];
    under(&cases, |_| {
        group(2, |rank| {
            let buffer = Buffer::filled(3, 2);
            rank.sum(&buffer).unwrap();
            rank.stream.sync().unwrap();
            assert_eq!(buffer.read(), [6, 6]);
        });
    });
}

#[test]
fn an_operation_refuses_what_only_libhccl_reads() {
    const DIAGNOSTICS: (&str, &str) = ("HCCL_DFS_CONFIG", "cluster_heartbeat=off");
    const RATIO: (&str, &str) = ("HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO", "50%");
    const CASES: [(Variables, [i32; 2]); 6] = [
        (&[A950, ("HCCL_DETERMINISTIC", "strict")], [5, 5]),
        (&[A950, ("HCCL_INTRA_ROCE_ENABLE", "0")], [1, 1]),
        (&[A950, V9_1, RATIO], [1, 1]),
        (&[V9_1, DIAGNOSTICS], [0, 1]),
        (&[A2, V9_1, DIAGNOSTICS], [0, 0]),
        (&[DIAGNOSTICS, RATIO], [0, 0]),
    ];
    under(&CASES.map(|(variables, _)| variables), |case| {
        let rank = Rank::join(&root_info(), 0, 1).unwrap();
        let from = Buffer::filled(1, 1);
        let to = Buffer::filled(0, 1);
        let sum = rank.sum(&from);
        let scatter = c!(HcclScatter(
            from.at,
            to.at,
            1,
            I32,
            0,
            rank.comm,
            rank.stream.0
        ));
        assert_eq!([code(sum), code(scatter)], CASES[case].1);
        rank.stream.sync().unwrap();
    });
}

#[test]
fn the_whitelist_must_hold_an_address_of_the_root() {
    under(&[&[("HCCL_WHITELIST_DISABLE", "0")]], |_| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fails(get_root_info(), Hccl::HCCL_E_PARA, &["HCCL_WHITELIST_FILE"]);
        set("HCCL_WHITELIST_FILE", file.path().to_str().unwrap());
        for (text, expected) in [
            ("127.0.0.1", 4),
            (r#"{"host_ip": ["localhost"]}"#, 1),
            (r#"{"host_ip": []}"#, 7),
            (r#"{"host_ip": ["192.0.2.7"]}"#, 6),
            (r#"{"host_ip": ["192.0.2.7", "127.0.0.1"]}"#, 0),
        ] {
            fs::write(&file, text).unwrap();
            assert_eq!(code(get_root_info()), expected, "{text}");
        }
    });
}

#[test]
fn the_list_of_visible_devices_ends_at_the_first_mistake() {
    const CASES: [(&str, &[i32]); 14] = [
        ("2,5,7", &[2, 5, 7]),
        ("02,5,", &[2, 5]),
        ("1,3, 4", &[1, 3]),
        ("1,,3", &[1]),
        ("0-3", &[0]),
        ("1,9,4", &[1]),
        ("6,7\r", &[6, 7]),
        ("0,1,2,3,4,5,6,7,0", &[0, 1, 2, 3, 4, 5, 6, 7]),
        ("", &[]),
        (" 1", &[]),
        ("\"0,1\"", &[]),
        ("8", &[]),
        ("3,1", &[]),
        ("1,1", &[]),
    ];
    let variables = CASES.map(|(value, _)| [("ASCEND_RT_VISIBLE_DEVICES", value)]);
    under(&variables.each_ref().map(|one| &one[..]), |case| {
        let mut count = 0;
        let counted = c!(aclrtGetDeviceCount(&mut count));
        if CASES[case].1.is_empty() {
            fails(counted, ACL_ERROR_RT_NO_DEVICE, &["EE2002"]);
            return fails(c!(aclrtSetDevice(0)), ACL_ERROR_RT_INVALID_DEVICEID, &[]);
        }
        let physical = (0..count as i32).map(|logical| {
            let mut id = -1;
            ok!(aclrtGetPhyDevIdByLogicDevId(logical, &mut id));
            id
        });
        assert_eq!(Vec::from_iter(physical), CASES[case].1);
    });
}
