//! Random peers, tags, sizes and timing lose, repeat and reorder nothing.

use std::{collections::BTreeMap, thread, time::Duration};

use hccl::{
    Result,
    messaging::{Config, Endpoint, RequestSet},
};
use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};

use crate::fixture::*;

on_both_transports!(every_message_arrives_once_and_in_order);

const RANKS: usize = 3;
const TAGS: u32 = 3;

#[derive(Clone, Debug)]
struct Planned {
    from: usize,
    to: usize,
    tag: u32,
    len: usize,
    pauses: [u64; 2],
    /// When the receiver turns to this message's peer and tag, whatever the order of sending.
    turn: u8,
    is_discarded: bool,
}

fn planned() -> impl Strategy<Value = Planned> {
    let len = prop_oneof![Just(0), 1..200usize, 60_000..70_000usize, 0..1_200_000usize];
    let pause = || prop_oneof![4 => Just(0), 1 => 0..3000u64];
    let route = (0..RANKS, 1..RANKS, 0..TAGS);
    (
        route,
        len,
        [pause(), pause()],
        any::<u8>(),
        prop::bool::weighted(0.1),
    )
        .prop_map(
            |((from, step, tag), len, pauses, turn, is_discarded)| Planned {
                from,
                to: (from + step) % RANKS,
                tag,
                len,
                pauses,
                turn,
                is_discarded,
            },
        )
}

fn send(endpoint: &Endpoint, plan: &[Planned]) -> Result<()> {
    let mut sends = RequestSet::new(endpoint);
    for (index, it) in plan
        .iter()
        .enumerate()
        .filter(|(_, it)| it.from == endpoint.rank())
    {
        thread::sleep(Duration::from_micros(it.pauses[0]));
        sends.push(
            endpoint.isend(pattern(index, it.len), it.to, it.tag)?,
            index,
        )?;
    }
    finish(sends, plan)
}

fn recv(endpoint: &Endpoint, plan: &[Planned]) -> Result<()> {
    let ours = plan
        .iter()
        .enumerate()
        .filter(|(_, it)| it.to == endpoint.rank());
    let mut expected = BTreeMap::<_, Vec<_>>::new();
    for (index, it) in ours.clone().rev() {
        expected.entry((it.from, it.tag)).or_default().push(index);
    }
    let mut turns = Vec::from_iter(ours.map(|(_, it)| (it.turn, it.from, it.tag)));
    turns.sort_unstable();
    let mut receives = RequestSet::new(endpoint);
    for (_, from, tag) in turns {
        let index = expected.get_mut(&(from, tag)).unwrap().pop().unwrap();
        thread::sleep(Duration::from_micros(plan[index].pauses[1]));
        let message = endpoint.probe(from, tag, LONG)?;
        assert_eq!(message.len(), plan[index].len, "letter {index}");
        if !plan[index].is_discarded {
            receives.push(message.recv(vec![0; plan[index].len])?, index)?;
        }
    }
    finish(receives, plan)
}

fn finish(mut set: RequestSet<Vec<u8>, usize>, plan: &[Planned]) -> Result<()> {
    while !set.is_empty() {
        for done in set.wait_some(LONG)? {
            let index = done.user;
            assert!(
                done.result? == pattern(index, plan[index].len),
                "letter {index}"
            );
        }
    }
    Ok(())
}

fn every_message_arrives_once_and_in_order(transport: &Transport) -> Result<()> {
    let config = ProptestConfig {
        cases: 12,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let case = |plan: Vec<Planned>| {
        let group: [_; RANKS] = transport.group(&Config::new());
        thread::scope(|scope| {
            for endpoint in &group {
                scope.spawn(|| send(endpoint, &plan).unwrap());
                scope.spawn(|| recv(endpoint, &plan).unwrap());
            }
        });
        for endpoint in &group {
            for peer in (0..RANKS).filter(|&peer| peer != endpoint.rank()) {
                for tag in 0..TAGS {
                    // It follows any repeated message.
                    drop(group[peer].isend(vec![-1i64], endpoint.rank(), tag)?);
                    prop_assert_eq!(endpoint.recv::<i64>(peer, tag, LONG)?, [-1]);
                }
            }
        }
        Ok(())
    };
    let plan = prop::collection::vec(planned(), 0..80);
    TestRunner::new(config).run(&plan, case).unwrap();
    Ok(())
}
