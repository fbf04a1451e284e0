//! Which devices the ranks are on, and which cards their processes see.

use std::{env, fs, process, ptr};

use cann_sys::HcclDataType;
use hccl::{
    Comm, Device,
    ErrorKind::{InvalidInput, Unsupported, Vendor},
    Operand, PhysicalId, Result,
    ranktable::{Entry, Format, RankTable},
};
use lccl::Lccl;
use test_support::assert_fails;

use crate::{
    chips::{B2C, RELEASE_8_1, SIXTEEN},
    fixture::*,
    library::api,
};

/// Runs two processes, of which each sees its own list of cards.
fn with_visible_cards(
    cards: [&str; 2],
    variables: &[(&'static str, &str)],
    body: impl FnOnce(usize) -> Result<()>,
) {
    let of_rank = |rank: usize| {
        let own = [("ASCEND_RT_VISIBLE_DEVICES", cards[rank])];
        let all = variables.iter().chain(&own);
        Vec::from_iter(all.map(|&(name, value)| (name, value.into())))
    };
    start_processes(2, of_rank, body)
        .iter()
        .for_each(assert_finished);
}

fn falls_back_to_hccl(_rank: usize) -> Result<()> {
    let words = [
        "see all the group's cards",
        "ASCEND_RT_VISIBLE_DEVICES",
        "use HCCL",
    ];
    assert_fails(Lccl::from_env(), Unsupported, &words);
    let comm = Comm::from_env()?;
    assert_fails(Lccl::from_comm(&comm, &config()), Unsupported, &words);
    let stream = comm.device().new_stream()?;
    comm.barrier(&stream)?;
    stream.synchronize()
}

#[test]
fn processes_that_number_the_cards_differently_are_pointed_to_hccl() {
    for variables in [&[][..], &RELEASE_8_1] {
        for cards in [["2", "5"], ["0,1", "2,3"], ["0", "0,1"]] {
            with_visible_cards(cards, variables, falls_back_to_hccl);
        }
    }
}

#[test]
fn processes_may_see_different_cards_beyond_those_of_the_group() {
    for variables in [&[][..], &RELEASE_8_1] {
        with_visible_cards(["2,5", "2,5,7"], variables, |_| {
            assert_works(&Lccl::from_env()?)
        });
    }
}

#[test]
fn two_processes_on_one_device_are_refused_on_8_1_too() {
    processes(2, &RELEASE_8_1, |rank| {
        let config = config().with_domain(given_domain());
        let outcome = Lccl::from_rank(rank, 2, device(3), &config);
        assert_fails(outcome, InvalidInput, "ranks 0 and 1 are both on device 3");
        Ok(())
    });
}

/// Starts one of two ranks through the C API, which checks nothing, and broadcasts on it.
fn broadcast_without_checks(rank: usize, device: Device) -> Result<()> {
    let init = api().LcalCommInitRankWithDomain.unwrap();
    let broadcast = api().LcclBroadcast.unwrap();
    let domain = given_domain().into();
    let mut comm = ptr::null_mut();
    // SAFETY: `comm` is valid for a write.
    let code = device.with_context(|| Ok(unsafe { init(domain, 2, rank as i32, &mut comm) }))?;
    assert_eq!(code, 0);
    let stream = device.new_stream()?;
    let mut buffer = stream.zeros::<i8>(2)?;
    let buffer = Operand::in_place(&mut buffer);
    let i8 = HcclDataType::HCCL_DATA_TYPE_INT8;
    // SAFETY: the buffer holds two of i8, and the stream keeps it.
    let launch = |raw| Ok(unsafe { broadcast(buffer.as_raw(), 2, i8, 0, comm, raw) });
    assert_eq!(stream.enqueue(&[buffer], launch)?, 0);
    stream.synchronize()
}

#[test]
fn in_c_one_visible_card_each_starts_and_then_fails_the_stream() {
    with_visible_cards(["2", "5"], &[], |rank| {
        let outcome = broadcast_without_checks(rank, device(0));
        assert_fails(outcome, Vendor, "enabled peer access by logical id");
        Ok(())
    });
}

#[test]
fn in_c_unlinked_cards_of_a_910b2c_start_and_then_fail_the_stream() {
    processes(2, &[B2C, SIXTEEN], |rank| {
        let outcome = broadcast_without_checks(rank, device(7 + rank));
        assert_fails(outcome, Vendor, "enabled peer access by logical id");
        Ok(())
    });
}

#[test]
fn ranks_on_a_910b2c_must_be_on_linked_cards() {
    with_variables(&[B2C, SIXTEEN], || {
        let start = |indexes: &[usize]| {
            let devices = Vec::from_iter(indexes.iter().copied().map(device));
            lccl::spawn_with(&devices, &config(), |lccl| assert_works(&lccl))
        };
        assert_fails(
            start(&[6, 7, 8, 9]),
            Unsupported,
            "ranks 0 and 2 are on devices 6 and 8",
        );
        let mut swapped = Vec::from_iter(0..16);
        swapped.swap(0, 1);
        assert_fails(
            start(&swapped),
            Unsupported,
            "ranks 0 and 8 are on devices 1 and 8",
        );
        for outcome in threads(2, |rank| {
            Lccl::from_rank(
                rank,
                2,
                device(7 + rank),
                &config().with_domain(given_domain()),
            )
        }) {
            assert_fails(outcome, Unsupported, "devices 7 and 8");
        }
        start(&[15, 8, 12]).unwrap();
        start(&[3, 11]).unwrap();
    });
}

#[test]
fn on_8_1_a_rank_table_chooses_among_several_visible_cards() {
    let path = env::temp_dir().join(format!("lccl-rank-table-{}.json", process::id()));
    let entry = |rank, card| Entry::new(rank, PhysicalId(card)).with_server_id("one");
    let variables = |_| {
        let table = RankTable::build(Format::V1_0, [entry(0, 5), entry(1, 2)]).unwrap();
        table.write(&path).unwrap();
        let table = ("HCCL_RS_RANK_TABLE", path.to_str().unwrap());
        let cards = ("ASCEND_RT_VISIBLE_DEVICES", "2,5");
        let all = RELEASE_8_1.into_iter().chain([table, cards]);
        Vec::from_iter(all.map(|(name, value)| (name, value.into())))
    };
    let outputs = start_processes(2, variables, |rank| {
        let lccl = Lccl::from_env()?;
        assert_eq!(lccl.device(), device(1 - rank));
        assert_works(&lccl)
    });
    fs::remove_file(path).unwrap();
    outputs.iter().for_each(assert_finished);
}
