//! Links by table that share a name in one process.

use std::{process, thread, time::Duration};

use hccl::{
    PhysicalId, Result,
    link::Link,
    ranktable::{Entry, Format, RankTable},
};

use crate::fixture::*;

/// One end of the link between `cards`, under a name that only `test` has.
fn pair_as(test: &str, end: &End, cards: [u32; 2], rank: usize) -> Result<Link> {
    let entry = |rank| Entry::new(rank, PhysicalId(cards[rank])).with_server_id("node");
    let table = RankTable::build(Format::V1_0, [0, 1].map(entry))?;
    let builder = end.builder().with_name(format!("{test}-{}", process::id()));
    builder.pair(&table, rank, 1 - rank)
}

fn both<R: Send>(rank: impl Fn(usize) -> Result<R> + Sync) -> Result<[R; 2]> {
    thread::scope(|scope| {
        let second = scope.spawn(|| rank(1));
        Ok([rank(0)?, second.join().unwrap()?])
    })
}

#[test]
fn two_threads_pair_again_with_one_late() -> Result<()> {
    let ends = [End::new(0, 8)?, End::new(1, 8)?];
    let links = both(|rank| {
        for late in [0, 1] {
            let link = pair_as("again", &ends[rank], [0, 1], rank)?;
            if rank == late {
                thread::sleep(Duration::from_millis(300));
            }
            link.close()?;
        }
        pair_as("again", &ends[rank], [0, 1], rank)
    })?;
    assert_works(&links[0], &ends[0], &ends[1]);
    Ok(())
}

#[test]
fn links_of_one_name_on_other_cards_pair_again_in_any_order() -> Result<()> {
    let ends = Result::<Vec<_>>::from_iter((0..4).map(|card| End::new(card, 8)))?;
    let form = |first: usize| {
        let cards = [first as u32, first as u32 + 1];
        both(|rank| pair_as("turns", &ends[first + rank], cards, rank)).map(Vec::from)
    };
    let mut pairs = [form(0)?, form(2)?];
    for index in [0, 1, 1, 0] {
        pairs[index].drain(..).try_for_each(Link::close)?;
        pairs[index] = form(2 * index)?;
        for (links, ends) in pairs.iter().zip(ends.chunks(2)) {
            assert_works(&links[0], &ends[0], &ends[1]);
        }
    }
    pairs.into_iter().flatten().try_for_each(Link::close)
}
