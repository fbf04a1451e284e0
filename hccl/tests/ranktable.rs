//! Reading, checking, building and writing rank tables.

use std::{net::IpAddr, time::Duration};

use hccl::{
    ErrorKind, PhysicalId,
    ranktable::{Entry, Format, Level, RankTable},
};
use serde_json::{Value, json};

fn two_super_pods() -> Value {
    let device = |rank: u8, card: u32| {
        json!({
            "rank_id": rank.to_string(),
            "device_id": card.to_string(),
            "device_ip": ip(rank),
            "super_device_id": card.to_string(),
        })
    };
    json!({
        "status": "completed",
        "version": "1.2",
        "server_count": "2",
        "server_list": [
            { "server_id": "east", "note": 5, "device": [device(3, 4), device(2, 7)] },
            { "server_id": "west", "device": [device(0, 4), device(1, 5)] },
        ],
        "super_pod_list": [
            { "super_pod_id": "0", "server_list": [{ "server_id": "west" }] },
            { "super_pod_id": "1", "server_list": [{ "server_id": "east" }] },
        ],
    })
}

fn version_2() -> Value {
    let rank = |rank: u8| {
        json!({ "rank_id": rank, "device_id": rank + 2, "local_id": rank + 2, "level_list": [{
            "net_layer": 0,
            "net_instance_id": "rack",
            "net_type": "TOPO_FILE_DESC",
            "rank_addr_list": [{ "addr_type": "IPV4", "addr": ip(rank), "ports": ["0/1"] }],
        }]})
    };
    json!({ "status": "completed", "version": "2.0", "rank_count": 2, "rank_list": [rank(0), rank(1)] })
}

fn group_list() -> Value {
    let device = |card: &str, last: u8| json!({ "device_id": card, "device_ip": ip(last) });
    json!({ "status": "completed", "group_count": "1", "group_list": [{
        "group_name": "world", "instance_count": "2", "device_count": "3", "instance_list": [
            { "pod_name": "p", "server_id": "node_9", "devices": [device("7", 1), device("2", 2)] },
            { "pod_name": "q", "server_id": "node_10", "devices": [device("5", 3)] },
        ],
    }]})
}

fn ip(last: u8) -> IpAddr {
    [198, 51, 100, last].into()
}

fn parse(document: &Value) -> hccl::Result<RankTable> {
    document.to_string().parse()
}

fn written(table: &RankTable) -> Value {
    serde_json::from_str(&table.to_json()).unwrap()
}

fn edited(mut document: Value, edits: &[(&str, Value)]) -> Value {
    for (pointer, value) in edits {
        let (parent, field) = pointer.rsplit_once('/').unwrap();
        document.pointer_mut(parent).unwrap()[field] = value.clone();
    }
    document
}

fn cards(table: &RankTable) -> Vec<(&str, u32)> {
    let ranks = table.ranks().iter();
    ranks
        .map(|entry| (entry.server_id().unwrap(), entry.physical_id().0))
        .collect()
}

#[test]
fn entries_come_in_rank_order_and_unknown_fields_stay() {
    let table = parse(&two_super_pods()).unwrap();
    assert_eq!(
        cards(&table),
        [("west", 4), ("west", 5), ("east", 7), ("east", 4)]
    );
    assert_eq!(
        (table.format(), table.len(), table.server_count()),
        (Format::V1_2, 4, Some(2))
    );
    let entry = table.rank(2).unwrap();
    assert_eq!(
        (entry.super_pod_id(), entry.device_ip()),
        (Some("1"), Some(ip(2)))
    );
    assert_eq!(written(&table), two_super_pods());
    assert_eq!(parse(&version_2()).unwrap().server_count(), None);
}

#[test]
fn a_group_list_is_ranked_by_server_as_text_and_then_by_device() {
    let table = parse(&group_list()).unwrap();
    assert_eq!(
        cards(&table),
        [("node_10", 5), ("node_9", 2), ("node_9", 7)]
    );
}

#[test]
fn a_table_as_people_save_it_is_normalised() {
    let loose = edited(
        two_super_pods(),
        &[
            ("/version", json!(1.2)),
            ("/server_count", json!(2)),
            ("/server_list/0/host_ip", json!("")),
            ("/server_list/0/device/0/rank_id", json!(3.0)),
            ("/server_list/0/device/0/device_id", json!(" 04")),
            ("/server_list/0/device/0/device_port", json!(null)),
            ("/super_pod_list/0/super_pod_id", json!(0)),
        ],
    );
    let table: RankTable = format!("\u{feff}{loose:#}")
        .replace('\n', "\r\n")
        .parse()
        .unwrap();
    assert_eq!(written(&table), two_super_pods());
    let quoted = edited(
        version_2(),
        &[("/rank_count", json!("2")), ("/version", json!(2.0))],
    );
    assert_eq!(written(&parse(&quoted).unwrap()), version_2());
    let blank = edited(version_2(), &[("/status", json!(""))]);
    assert_eq!(written(&parse(&blank).unwrap()).get("status"), None);
}

#[test]
fn a_table_in_utf_16_opens() {
    let text = format!("\u{feff}{:#}", two_super_pods());
    let file = tempfile::NamedTempFile::new().unwrap();
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes = Vec::from_iter(text.encode_utf16().flat_map(to_bytes));
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(written(&RankTable::read(&file).unwrap()), two_super_pods());
    }
}

fn assert_refused(document: fn() -> Value, within: &str, cases: &[(&str, Value, &str)]) {
    for (field, value, expected) in cases {
        let pointer = format!("{within}/{field}");
        let error = parse(&edited(document(), &[(&pointer, value.clone())])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.to_string().contains(expected), "{pointer}: {error}");
    }
}

#[test]
fn a_bad_device_is_named_with_its_server_and_field() {
    let cases = [
        (
            "rank_id",
            json!(null),
            "server \"east\", device 7: rank_id is missing",
        ),
        (
            "rank_id",
            json!("-1"),
            "server \"east\", device 7: rank_id is \"-1\"",
        ),
        (
            "rank_id",
            json!(0),
            "rank_id 0 is also that of server \"east\", device 7",
        ),
        ("rank_id", json!(9), "no device has rank 2"),
        (
            "device_id",
            json!(1.5),
            "server \"east\", device[1]: device_id is \"1.5\"",
        ),
        (
            "device_id",
            json!(4),
            "server \"east\", device 4: this device_id is listed twice",
        ),
        (
            "device_ip",
            json!("198.51.100.256"),
            "device 7: device_ip is \"198.51.100.256\"",
        ),
        ("device_ip", json!(""), "device 7: device_ip is missing"),
        (
            "device_ip",
            json!("198.51.100.0"),
            "device 7: device_ip 198.51.100.0 is also",
        ),
        ("device_ip", json!("2001:db8::1"), "mix IPv4 and IPv6"),
        (
            "device_port",
            json!(65536),
            "device 7: device_port is \"65536\"",
        ),
        ("super_device_id", json!(4), "super_device_id 4 is also"),
        (
            "super_device_id",
            json!(null),
            "device 7: super_device_id is missing",
        ),
    ];
    assert_refused(two_super_pods, "/server_list/0/device/1", &cases);
    let swap = [
        ("/server_list/0/device/1/rank_id", json!(1)),
        ("/server_list/1/device/1/rank_id", json!(2)),
    ];
    let error = parse(&edited(two_super_pods(), &swap)).unwrap_err();
    assert!(error.to_string().contains("rank_id 2 is apart"), "{error}");
}

#[test]
fn a_bad_outline_is_named_by_its_field() {
    let cases = [
        ("status", json!("complete"), "status is \"complete\""),
        ("version", json!("1.1"), "version is \"1.1\""),
        (
            "server_count",
            json!("3"),
            "server_count is 3, but 2 servers",
        ),
        ("server_list", json!([]), "server_list is []"),
        (
            "server_list",
            json!([7]),
            "server_list[0] must be a JSON object",
        ),
        (
            "server_list/1/server_id",
            json!("east"),
            "server_id is used by two",
        ),
        (
            "server_list/1/server_id",
            json!("x".repeat(65)),
            "1 to 64 bytes",
        ),
        (
            "super_pod_list/0/server_list/0/server_id",
            json!("north"),
            "server \"north\"",
        ),
    ];
    assert_refused(two_super_pods, "", &cases);
    let cases = [
        ("rank_count", json!(3), "rank_count is 3"),
        (
            "rank_list/1/local_id",
            json!(64),
            "rank 1, device 3: replaced_local_id is missing",
        ),
        (
            "rank_list/1/level_list/0/net_layer",
            json!(8),
            "net_layer is \"8\"",
        ),
        (
            "rank_list/1/level_list/0/rank_addr_list/0/addr_type",
            json!("EID"),
            "32 hexadecimal",
        ),
    ];
    assert_refused(version_2, "", &cases);
    assert_refused(
        group_list,
        "/group_list/0",
        &[("device_count", json!(2), "device_count is 2")],
    );
}

#[test]
fn every_format_can_be_built() {
    let entry = |rank: usize, server: &str, card: u32| {
        Entry::new(rank, PhysicalId(card))
            .with_server_id(server)
            .with_device_ip(ip(rank as u8))
            .with_super_pod(server, card)
            .with_level(Level::new(0, "rack").with_ip(ip(rank as u8), &["0/1"]))
    };
    let entries = [entry(1, "b\"", 3), entry(0, "a", 2)];
    for format in [Format::V1_0, Format::V1_2, Format::GroupList] {
        let table = parse(&written(
            &RankTable::build(format, entries.clone()).unwrap(),
        ))
        .unwrap();
        assert_eq!(
            (table.format(), cards(&table)),
            (format, vec![("a", 2), ("b\"", 3)])
        );
        assert_eq!(
            table.ranks()[0].super_pod_id().is_some(),
            format == Format::V1_2
        );
    }
    assert_eq!(
        written(&RankTable::build(Format::V2_0, entries).unwrap()),
        version_2()
    );
    let error = RankTable::build(Format::GroupList, [entry(0, "b", 0), entry(1, "a", 0)]);
    assert!(error.unwrap_err().to_string().contains("cannot be rank 0"));
    assert_eq!(
        RankTable::build(Format::V1_0, []).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn waiting_outlasts_a_missing_an_unready_and_a_half_written_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hccl.json");
    let table = parse(&two_super_pods()).unwrap();
    let brief = || {
        RankTable::wait_for(&path, Duration::from_millis(150))
            .unwrap_err()
            .kind()
    };
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| RankTable::wait_for(&path, Duration::from_secs(30)));
        assert_eq!(brief(), ErrorKind::Timeout);
        std::fs::write(&path, r#"{"status": "initializing"}"#).unwrap();
        assert_eq!(
            RankTable::read(&path).unwrap_err().kind(),
            ErrorKind::NotReady
        );
        assert_eq!(brief(), ErrorKind::Timeout);
        std::fs::write(&path, &table.to_json()[..100]).unwrap();
        assert_eq!(brief(), ErrorKind::Timeout);
        table.write(&path).unwrap();
        assert_eq!(waiter.join().unwrap().unwrap(), table);
    });
    std::fs::write(&path, "[1, }").unwrap();
    assert_eq!(brief(), ErrorKind::InvalidInput);
}

#[test]
fn an_endless_file_is_refused() {
    let error = RankTable::read("/dev/zero").unwrap_err();
    assert!(error.to_string().contains("limit of 128 MiB"), "{error}");
}
