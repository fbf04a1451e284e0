//! A table that HCCL would refuse on this chip, or with these variables, never reaches it.

use hccl::{Comm, Config, ErrorKind, Result, ranktable::RankTable};
use test_support::{assert_invalid, assert_mentions, process::alone};

use crate::{groups::table_of, triangle};

/// One rank, whose device has the further `fields`.
fn table_with(fields: &str) -> Result<RankTable> {
    let server = std::process::id();
    format!(
        r#"{{"status": "completed", "version": "1.2", "super_pod_list": null, "server_list": [
            {{"server_id": {server}, "host_ip": "127.0.0.1%lo",
              "device": [{{"rank_id": 0, "device_id": 0, {fields}}}]}}]}}"#
    )
    .parse()
}

fn assert_refused_on_every_rank(table: &RankTable, words: &[&str]) {
    for rank in 0..table.len() {
        let error = Comm::from_rank_table(table, rank, &Config::new()).unwrap_err();
        assert_eq!(
            (error.kind(), error.code()),
            (ErrorKind::InvalidInput, None)
        );
        assert_mentions(&error, words);
    }
}

#[test]
fn what_hccl_ignores_or_we_mend_forms_a_group() {
    alone(&[], || {
        let table = table_with(r#""backup_device_ip": "none""#)?;
        assert_eq!(table.ranks()[0].host_ip(), Some([127, 0, 0, 1].into()));
        let comm = Comm::from_rank_table(&table, 0, &Config::new())?;
        assert_eq!(triangle(&comm, &comm.device().new_stream()?)?, 1);
        Ok(())
    });
}

#[test]
fn a_950_wants_format_2_0() {
    alone(&[("HCCL_MOCK_SOC", "Ascend950")], || {
        assert_refused_on_every_rank(&table_of(&[0, 1]), &["only version 2.0"]);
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
        assert_refused_on_every_rank(&table_of(&[0, 1]), &["HCCL_INTRA_ROCE_ENABLE", "hccn_tool"]);
        let table = table_with(r#""backup_device_ip": "none""#)?;
        assert_refused_on_every_rank(&table, &["backup_device_ip", "HCCL_OP_RETRY_ENABLE"]);
        Ok(())
    });
}

#[test]
fn a_device_other_than_the_tables_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    table_of(&[3]).write(&file).unwrap();
    let variables = [
        ("RANK_TABLE_FILE", file.path().to_str().unwrap()),
        ("RANK_ID", "0"),
        ("RANK_SIZE", "1"),
    ];
    alone(&variables, || {
        let launch = hccl::Launch::from_env()?;
        let joined = Comm::from_launch(&launch, hccl::Device::new(2)?, &Config::new());
        assert_invalid(joined, &["device_id for this rank is 3", "is card 2"]);
        Ok(())
    });
}
