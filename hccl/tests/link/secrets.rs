//! The user's secret on links by rank table.

use std::{net::Ipv4Addr, process::id, thread, time::Duration};

use hccl::{
    Device, ErrorKind, PhysicalId, Result, Secret,
    link::{Link, LinkBuilder, Region},
    ranktable::{Entry, Format, RankTable},
};
use test_support::{assert_fails, assert_invalid, process, process::TestProcess};

fn one_server() -> RankTable {
    let entry = |rank| Entry::new(rank, PhysicalId(rank as u32)).with_server_id("node");
    RankTable::build(Format::V1_0, [0, 1].map(entry)).unwrap()
}

fn builder(rank: usize, name: &str) -> Result<LinkBuilder> {
    let device = Device::new(rank)?;
    let region = Region::register("kv", &device.alloc_aligned::<i32>(4)?)?;
    Ok(Link::builder(device).with_region(&region).with_name(name))
}

#[test]
fn processes_link_only_if_the_user_gave_them_the_same_secret() -> Result<()> {
    if let Some(role) = process::role() {
        let [rank, seconds, name] = *Vec::from_iter(role.split(' ')) else {
            unreachable!();
        };
        let rank = rank.parse().unwrap();
        let builder =
            builder(rank, name)?.with_timeout(Duration::from_secs(seconds.parse().unwrap()));
        process::report("ready");
        process::next_line();
        let link = builder.pair(&one_server(), rank, 1 - rank);
        process::report(
            link.as_ref()
                .map_or_else(ToString::to_string, |_| "linked".into()),
        );
        process::next_line();
        return Ok(());
    }
    let cases = [
        (["production", "production\n"], "linked"),
        (["hccl-rs-run:1", "hccl-rs-run:2"], "linked"),
        (["waived", ""], "linked"),
        (["production", "staging"], "HCCL_RS_SECRET"),
        (["production", "waived"], "HCCL_RS_SECRET"),
    ];
    for (case, (secrets, expected)) in cases.into_iter().enumerate() {
        let seconds = if expected == "linked" { 60 } else { 1 };
        let mut ends = [0, 1].map(|rank| {
            let role = format!("{rank} {seconds} secrets-{}-{case}", id());
            TestProcess::start(&role, &[("HCCL_RS_SECRET", secrets[rank])])
        });
        assert_eq!(ends.each_mut().map(TestProcess::next_report), ["ready"; 2]);
        ends.iter_mut().for_each(|end| end.send_line("link"));
        for outcome in ends.each_mut().map(TestProcess::next_report) {
            assert!(outcome.contains(expected), "{secrets:?}: {outcome}");
        }
    }
    Ok(())
}

#[test]
fn the_builders_secret_replaces_the_variable() {
    process::alone(&[("HCCL_RS_SECRET", "production")], || {
        let name = format!("given-{}", id());
        let table = one_server();
        let given = builder(0, &name)?.with_secret(&Secret::new("other")?);
        let peer = builder(1, &name)?.with_secret(&Secret::new("other")?);
        let links = thread::scope(|scope| {
            let peer = scope.spawn(|| peer.pair(&table, 1, 0));
            (given.pair(&table, 0, 1), peer.join().unwrap())
        });
        drop((links.0?, links.1?));

        let name = format!("mixed-{}", id());
        let brief = Duration::from_secs(1);
        let given = given.with_name(&name).with_timeout(brief);
        let peer = builder(1, &name)?.with_timeout(brief);
        thread::scope(|scope| {
            scope.spawn(|| peer.pair(&table, 1, 0).unwrap_err());
            assert_fails(given.pair(&table, 0, 1), ErrorKind::Timeout, &["secret"]);
        });
        Ok(())
    });
}

#[test]
fn both_ends_need_a_secret_of_the_user_beyond_this_host() {
    process::alone(&[("HCCL_RS_SECRET", "hccl-rs-run:1")], || {
        let entry = |rank: u8| {
            Entry::new(rank.into(), PhysicalId(rank.into()))
                .with_server_id(format!("192.0.2.{}", 1 + rank))
                .with_device_ip(Ipv4Addr::new(198, 51, 100, 1 + rank).into())
        };
        let table = RankTable::build(Format::V1_0, [0, 1].map(entry))?;
        for rank in 0..2 {
            let refused = builder(rank, "beyond")?.pair(&table, rank, 1 - rank);
            assert_invalid(
                refused,
                &["192.0.2.1", "openssl rand", "HCCL_RS_SECRET=waived"],
            );
        }
        // With the waiver it goes on to listen, on an address that this host does not have.
        let waived = builder(0, "beyond")?.with_secret(&Secret::waived());
        assert_fails(
            waived.pair(&table, 0, 1),
            ErrorKind::Unavailable,
            &["listening on"],
        );
        Ok(())
    });
}
