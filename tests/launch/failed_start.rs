//! What a rank leaves behind when its peers never come.

use crate::shell::Shell;

const TABLE: &str = r#"{"status": "completed", "version": "1.0", "server_count": "1",
    "server_list": [{"server_id": "a", "device": [
        {"device_id": "0", "rank_id": "0"}, {"device_id": "1", "rank_id": "1"}]}]}"#;

/// Rank 0 of a job whose other rank is never started.
fn lone_rank(script: &str) -> Shell {
    Shell::run(&format!(
        "echo '{TABLE}' > table.json; mkdir tmp
         export TMPDIR=$PWD/tmp HCCL_RS_JOB=$PWD HCCL_RS_RANK=0 HCCL_RS_SIZE=2
         export HCCL_RS_LOCAL_RANK=0 HCCL_RS_LOCAL_SIZE=2
         {script}
         code=$?; ls -A tmp; exit $code"
    ))
}

#[test]
fn an_abandoned_init_leaves_no_rank_table() {
    let shell = lone_rank("HCCL_RS_TIMEOUT_MS=50 $HCCL bench all-reduce --rank-table table.json");
    assert_eq!(shell.expect(1, "HcclCommInitClusterInfoConfig").stdout, "");
}

#[test]
fn a_rank_that_is_killed_in_its_init_leaves_no_rank_table() {
    let shell = lone_rank(
        "touch -d yesterday tmp; touch -d '1 hour ago' before
         $HCCL bench all-reduce --rank-table table.json &
         until_true test tmp -nt before; until_true eval 'test -z \"$(ls -A tmp)\"'
         kill -KILL $!; wait $!",
    );
    assert_eq!(shell.expect(137, "").stdout, "");
}

/// A normal exit would take 120 s, which is past the shell's deadline.
#[test]
fn no_subcommand_hangs_at_exit() {
    let fault = "export HCCL_MOCK_MODE=hardware HCCL_RS_TIMEOUT_MS=2000
                 export HCCL_MOCK_FAULT='fail call=HcclCommInitRootInfoConfig code=4'";
    for flags in ["", "--threads"] {
        Shell::run(&format!(
            "{fault}; $HCCL bench all-reduce -p 1 -e 1K {flags}"
        ))
        .expect(1, "HcclCommInitRootInfoConfig");
    }
    let shell = Shell::run(&format!(
        "{fault}; $HCCL doctor --selftest -p 1 --only collectives/broadcast"
    ));
    assert!(
        shell
            .expect(1, "")
            .stdout
            .contains("HcclCommInitRootInfoConfig"),
        "{shell:?}"
    );
}
