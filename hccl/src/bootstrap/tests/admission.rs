//! Secrets, job keys and ports.

use std::io::Write;

use test_support::{assert_fails, assert_invalid};

use super::*;
use crate::{
    PhysicalId,
    ranktable::{Entry, Format, RankTable},
};

const SCRIPT: &str = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=0";

#[test]
fn only_a_job_that_listens_beyond_loopback_needs_a_secret() {
    let check = |more: &str| launch(&format!("{TORCHRUN} {more}")).check_secret();
    for more in [
        "",
        "MASTER_ADDR=192.0.2.7",
        "MASTER_ADDR=0.0.0.0",
        "HCCL_RS_SECRET=",
    ] {
        let remedies = [
            "HCCL_RS_SECRET=$(openssl rand -hex 32)",
            "HCCL_RS_SECRET=waived",
        ];
        assert_invalid(check(more), &remedies);
    }
    for more in [
        "HCCL_RS_SECRET=s",
        "HCCL_RS_SECRET=waived",
        "LOCAL_WORLD_SIZE=16",
        "MASTER_ADDR=localhost",
        "MASTER_ADDR=127.0.0.2",
        "HCCL_RS_HOST=[::1]",
    ] {
        check(more).unwrap();
    }
    let is_waived = |value| {
        launch(&format!("{TORCHRUN} HCCL_RS_SECRET={value}"))
            .secret()
            .is_waived()
    };
    assert_eq!(
        ["waived", "WAIVED", "unwaived"].map(is_waived),
        [true, true, false]
    );
}

#[test]
fn a_job_needs_something_that_tells_it_from_another() {
    let job = |more: &str| launch(&format!("{SCRIPT} LOCAL_WORLD_SIZE=2 {more}"));
    for more in ["", "MASTER_ADDR=localhost", "HCCL_RS_SECRET=waived"] {
        assert_invalid(
            broadcast(&job(more), LONG, || unreachable!()),
            &["HCCL_RS_JOB"],
        );
    }
    for more in [
        "HCCL_RS_JOB=a",
        "MASTER_PORT=7",
        "MINDX_TASK_ID=a",
        "HCCL_RS_SECRET=s",
    ] {
        job(more).job_key(Deadline::after(LONG)).unwrap();
    }
    let alone = job("RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1");
    assert_eq!(broadcast(&alone, LONG, || Ok(vec![1])).unwrap(), [1]);
}

#[test]
fn the_contents_of_a_table_tell_jobs_apart() {
    let key = |server: &str| {
        let entry = |rank| Entry::new(rank, PhysicalId(rank as u32)).with_server_id(server);
        let file = tempfile::NamedTempFile::new().unwrap();
        let table = RankTable::build(Format::V1_0, [0, 1].map(entry)).unwrap();
        table.write(&file).unwrap();
        let launch = launch(&format!(
            "{SCRIPT} RANK_TABLE_FILE={}",
            file.path().display()
        ));
        launch.job_key(Deadline::after(LONG)).unwrap()
    };
    assert_eq!(key("a"), key("a"));
    assert_ne!(key("a"), key("b"));
}

/// A rank of a job of two on loopback, with this in place of the port that its key gives.
fn on_ports(rank: usize, own_port: u16, master_port: u16, more: &str) -> Launch {
    let mut launch = launch(&format!(
        "{SCRIPT} RANK={rank} MASTER_ADDR=127.0.0.1 MASTER_PORT={master_port} {more}"
    ));
    launch.address = RendezvousAddr::Tcp {
        host: "127.0.0.1".into(),
        port: own_port,
    };
    launch
}

#[test]
fn master_port_is_enough_when_the_other_port_never_answers() {
    let (_silent, unanswered) = occupy_port();
    let [own, master] = [occupy_port(), occupy_port()].map(|(_, port)| port);
    let root = on_ports(0, own, master, "HCCL_RS_SECRET=s");
    let client = |more| on_ports(1, unanswered, master, more);
    thread::scope(|scope| {
        scope.spawn(|| broadcast(&root, LONG, || Ok(vec![7])).unwrap());
        let guessed = broadcast(&client("HCCL_RS_SECRET=guess"), LONG, || unreachable!());
        assert_fails(guessed, ErrorKind::Refused, &["secret"]);
        let joined = broadcast(&client("HCCL_RS_SECRET=s"), LONG, || unreachable!());
        assert_eq!(joined.unwrap(), [7]);
    });
}

#[test]
fn another_program_may_hold_master_port() {
    let (holder, master) = occupy_port();
    let own = occupy_port().1;
    let job = [0, 1].map(|rank| on_ports(rank, own, master, ""));
    let results = together(&job, |launch| {
        // Rank 0 starts only after rank 1 has reached the other program.
        let _connection = (launch.rank == 0).then(|| {
            let (mut stream, _) = holder.accept().unwrap();
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
            stream
        });
        broadcast(launch, LONG, || Ok(vec![7])).unwrap()
    });
    assert_eq!(results, [[7], [7]]);
}

#[test]
fn a_timeout_names_the_port_to_declare() {
    let (_silent, unanswered) = occupy_port();
    let free = occupy_port().1;
    for (rank, port) in [(0, free), (1, unanswered)] {
        let launch = member("declare", rank, 2, &over_tcp(port));
        assert_fails(
            broadcast(&launch, Duration::from_millis(50), || unreachable!()),
            ErrorKind::Timeout,
            &[
                &*format!("declare TCP port {port}"),
                &format!("HCCL_RS_PORT={port}"),
            ],
        );
    }
}
