//! Links from a rank table.

use std::{net::Ipv4Addr, process, thread, time::Duration};

use hccl::{
    ErrorKind, PhysicalId, Result,
    link::{Extent, Link, LinkBuilder, Path, Region},
    ranktable::{Entry, Format, RankTable},
    testing::inject_faults,
};
use test_support::{assert_fails, assert_invalid};

use crate::fixture::*;

pub fn one_server(cards: &[u32]) -> RankTable {
    let entry = |(rank, &card)| Entry::new(rank, PhysicalId(card)).with_server_id("node");
    RankTable::build(Format::V1_0, cards.iter().enumerate().map(entry)).unwrap()
}

/// Cards 0 and 1, in super pods of their own, so that only RoCE joins them.
pub fn two_pods() -> RankTable {
    let entry = |rank: u8| {
        Entry::new(rank.into(), PhysicalId(rank.into()))
            .with_server_id(format!("node{rank}"))
            .with_host_ip(Ipv4Addr::LOCALHOST.into())
            .with_device_ip(Ipv4Addr::new(192, 0, 2, rank + 1).into())
            .with_super_pod(format!("pod{rank}"), 0)
    };
    RankTable::build(Format::V1_2, [entry(0), entry(1)]).unwrap()
}

/// A name that no other run of the test has.
fn named(end: &End, test: &str) -> LinkBuilder {
    end.builder().with_name(format!("{test}-{}", process::id()))
}

/// The first end connects on this thread, and so under its injected faults.
fn paired(table: &RankTable, ends: [(LinkBuilder, usize); 2]) -> Result<(Link, Link)> {
    let [(near, rank), (far, peer)] = ends;
    thread::scope(|scope| {
        let far = scope.spawn(|| far.pair(table, peer, rank));
        Ok((near.pair(table, rank, peer)?, far.join().unwrap()?))
    })
}

#[test]
fn four_ranks_join_and_one_leaves_and_comes_back() -> Result<()> {
    let table = one_server(&[6, 1, 4, 3]);
    let ends = Result::<Vec<_>>::from_iter([6, 1, 4, 3].map(|card| End::new(card, 4)))?;
    let be_rank = |rank: usize| -> Result<Vec<Link>> {
        let end = &ends[rank];
        end.write(&[rank as u8; 4])?;
        let links = named(end, "four").join(&table, rank)?;
        for link in &links {
            let own = [Extent::new(rank, rank, 1)];
            drop(link.put(&end.memory, &link.remote_region("kv")?, own)?);
            link.notify(&[rank as u8])?;
        }
        for (link, peer) in links.iter().zip((0..4).filter(|&peer| peer != rank)) {
            assert_eq!(link.peer_rank(), Some(peer));
            assert_eq!(link.notification(TIMEOUT)?, [peer as u8]);
        }
        assert_eq!(end.read(), [0, 1, 2, 3]);
        Ok(links)
    };
    let mut links = thread::scope(|scope| {
        let ranks = [0, 1, 2, 3].map(|rank| scope.spawn(move || be_rank(rank)));
        Result::<Vec<_>>::from_iter(ranks.map(|rank| rank.join().unwrap()))
    })?;

    drop(links.pop());
    let old = links[0].pop().unwrap();
    let stale = old.remote_region("kv")?;
    assert_fails(old.check(), ErrorKind::Disconnected, &["closed"]);
    assert_works(&links[0][0], &ends[0], &ends[1]);
    assert_invalid(
        named(&ends[0], "four").pair(&table, 0, 3),
        &["drop that link"],
    );
    drop(old);
    let back = End::new(3, 4)?;
    let (new, _far) = paired(
        &table,
        [(named(&ends[0], "four"), 0), (named(&back, "four"), 3)],
    )?;
    assert_invalid(
        new.put(&ends[0].memory, &stale, whole(4)),
        &["another link"],
    );
    assert_works(&new, &ends[0], &back);
    Ok(())
}

#[test]
fn roce_reaches_host_memory_at_both_ends() -> Result<()> {
    let side = |device| -> Result<_> {
        let end = End::new(device, 8)?;
        let host = end.stream.device().alloc_shared_host::<u32>(2)?;
        let builder = named(&end, "roce").with_region(&Region::register_host("host", &host)?);
        Ok((
            host,
            builder
                .with_rdma_traffic_class(132)
                .with_rdma_service_level(4),
        ))
    };
    let (ours, near) = side(0)?;
    let (theirs, far) = side(1)?;
    let (link, _far) = paired(&two_pods(), [(near, 0), (far, 1)])?;
    ours.write(0, &[7, 9])?;
    link.put(&ours, &link.remote_region("host")?, whole(8))?
        .wait()?;
    assert_eq!((link.path(), theirs.to_vec()?), (Path::Roce, vec![7, 9]));
    Ok(())
}

#[test]
fn a_remap_mends_a_region_after_a_memory_fault() -> Result<()> {
    let a = End::new(0, 64)?;
    let b = End::new(1, 64)?;
    let connect = || {
        paired(
            &two_pods(),
            [(named(&a, "remap"), 0), (named(&b, "remap"), 1)],
        )
    };
    let get = |link: &Link| {
        link.get(
            &mut a.memory.view_mut(),
            &link.remote_region("kv")?,
            whole(64),
        )?
        .wait()
    };
    let faults = inject_faults("memory-fault nth=2")?;
    let (near, far) = connect()?;
    drop(faults);
    get(&near)?;
    assert_fails(get(&near), ErrorKind::Vendor, &["HcclRemapRegistedMemory"]);
    drop((near, far));

    // The fault is in the registration, so a new link meets it too.
    let (near, far) = connect()?;
    assert_fails(get(&near), ErrorKind::Vendor, &["HcclRemapRegistedMemory"]);
    near.remap(&a.memory)?;
    drop((near, far));
    assert_works(&connect()?.0, &a, &b);
    Ok(())
}

#[test]
fn wrong_ranks_cards_and_names_are_refused_at_once() -> Result<()> {
    let end = End::new(0, 8)?;
    let table = one_server(&[0, 1]);
    let builder = named(&end, "wrong");
    assert_invalid(builder.join(&one_server(&[0]), 0), &["one rank"]);
    assert_invalid(builder.join(&table, 2), &["below the table's 2"]);
    assert_invalid(builder.pair(&table, 0, 0), &["two different ranks"]);
    assert_invalid(builder.join(&table, 1), &["card 1", "is card 0"]);
    assert_invalid(end.builder().with_name("a b").join(&table, 0), &["\"a b\""]);
    let entry = |rank: usize| {
        let entry = Entry::new(rank, PhysicalId(0)).with_server_id(format!("node{rank}"));
        entry.with_device_ip(Ipv4Addr::new(192, 0, 2, 1 + rank as u8).into())
    };
    let nameless = RankTable::build(Format::V1_0, [entry(0), entry(1)])?;
    assert_invalid(builder.join(&nameless, 0), &["with_host_ip"]);
    Ok(())
}

#[test]
fn an_a3_table_needs_the_super_device_id_of_a_card_that_is_not_visible() -> Result<()> {
    let builder = named(&End::new(0, 8)?, "unseen");
    assert_invalid(builder.join(&one_server(&[0, 15]), 0), &["super_device_id"]);
    Ok(())
}

#[test]
fn a_rank_that_never_comes_is_a_timeout() -> Result<()> {
    let builder = named(&End::new(5, 8)?, "alone").with_timeout(Duration::from_secs(1));
    assert_fails(
        builder.join(&one_server(&[5, 7]), 0),
        ErrorKind::Timeout,
        &["rank 1 must link"],
    );
    Ok(())
}
