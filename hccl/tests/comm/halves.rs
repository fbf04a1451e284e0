//! Groups on an Atlas A2 server with 16 cards, whose two halves are joined only by PCIe.

use std::{ptr, sync::Barrier, time::Duration};

use hccl::{Comm, Config, CountMatrix, Device, ErrorKind, Result, RootInfo, Runtime, Splits};
use test_support::{assert_invalid, assert_mentions, process::alone};

use crate::{graphs::swap, groups::threads, servers::A2, triangle};

const HARDWARE: (&str, &str) = ("HCCL_MOCK_MODE", "hardware");
const SIXTEEN: (&str, &str) = ("HCCL_MOCK_DEVICES", "16");

#[test]
fn the_upper_cards_of_an_a2_server_must_come_last() {
    alone(&[A2, SIXTEEN], || {
        let config = Config::new();
        let devices = [hccl::Device::new(0)?, hccl::Device::new(8)?];
        let descending = Comm::from_devices(&[devices[1], devices[0]], &config);
        assert_invalid(descending, "cards 0 to 7 come before");
        let table = crate::groups::table_of(&[8, 0]);
        assert_invalid(Comm::from_rank_table(&table, 1, &config), "cards 0 to 7");
        let sums = hccl::spawn_with(&devices, &config, |world| {
            assert_invalid(world.sub_group(&[1, 0], &config), "cards 0 to 7");
            triangle(&world, &world.device().new_stream()?)
        })?;
        assert_eq!(sums, [3, 3]);
        Ok(())
    });
}

/// What `body` gives each rank of a root info's group, in which rank `i` has `cards[i]`.
fn on_cards<T: Send>(
    cards: &[usize],
    body: impl Fn(&RootInfo, usize, Device) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let root = RootInfo::new(Device::new(0).unwrap()).unwrap();
    threads(cards.len(), |rank| {
        body(&root, rank, Device::new(cards[rank])?)
    })
}

/// Each rank's sum over a root info's group on `cards`.
fn sums_on_cards(cards: &[usize]) -> Vec<Result<usize>> {
    on_cards(cards, |root, rank, device| {
        let config = Config::new().with_buffer_mb(1);
        let comm = Comm::from_root_info(root, rank, cards.len(), device, &config)?;
        triangle(&comm, &device.new_stream()?)
    })
}

#[test]
fn a_root_info_is_refused_unless_the_upper_cards_come_last() {
    alone(&[A2, SIXTEEN], || {
        for cards in [&[9, 0][..], &[8, 9, 0, 1], &[0, 8, 1, 9], &[0, 8, 9, 1]] {
            for refused in sums_on_cards(cards) {
                assert_invalid(refused, "cards 0 to 7 come before");
            }
        }
        for (cards, sum) in [(&[0, 9][..], 3), (&[9, 8], 3), (&[1, 0, 9, 8], 10)] {
            for got in sums_on_cards(cards) {
                assert_eq!(got?, sum);
            }
        }
        Ok(())
    });
}

#[test]
fn a_foreign_communicator_is_refused_unless_the_upper_cards_come_last() {
    alone(&[A2, SIXTEEN], || {
        let outcomes = on_cards(&[8, 0], |root, rank, device| {
            let init = Runtime::get()?.api().HcclCommInitRootInfo.unwrap();
            let root = root.as_bytes().as_ptr().cast();
            let mut raw = ptr::null_mut();
            // SAFETY: the root info is whole, and `raw` is valid for a write.
            let code =
                device.with_context(|| Ok(unsafe { init(2, root, rank as u32, &mut raw) }))?;
            assert_eq!(code.0, 0);
            // SAFETY: the communicator is never destroyed.
            unsafe { Comm::from_raw(device, raw, ()) }
        });
        for refused in outcomes {
            assert_invalid(refused, "cards 0 to 7 come before");
        }
        Ok(())
    });
}

#[test]
fn the_halves_of_an_a2_server_need_the_same_cards() {
    alone(&[A2, SIXTEEN], || {
        for cards in [&[0, 1, 8][..], &[0, 1, 10, 11]] {
            for refused in sums_on_cards(cards) {
                let error = refused.unwrap_err();
                assert_eq!(error.code(), Some(5));
                assert_mentions(&error, &["card i + 8", "HCCL_INTRA_ROCE_ENABLE=1"]);
            }
        }
        Ok(())
    });
}

/// What each rank on `cards` gets from a swap with the rank `own ^ distance`.
fn swaps_on_cards(cards: &[usize], distance: usize) -> Vec<Result<usize>> {
    let all_have_finished = Barrier::new(cards.len());
    on_cards(cards, |root, rank, device| {
        let config = Config::new().with_buffer_mb(1);
        let comm = Comm::from_root_info(root, rank, cards.len(), device, &config)?;
        let swapped = swap(&comm, &device.new_stream()?, rank ^ distance, false);
        all_have_finished.wait();
        swapped
    })
}

#[test]
fn a_send_between_the_halves_of_an_a2_server_reaches_only_the_opposite_card() {
    alone(&[A2, SIXTEEN], || {
        let opposite = Result::<Vec<_>>::from_iter(swaps_on_cards(&[0, 1, 8, 9], 2))?;
        assert_eq!(opposite, [2, 3, 0, 1]);
        assert_eq!(
            Result::<Vec<_>>::from_iter(swaps_on_cards(&[0, 9], 1))?,
            [1, 0]
        );
        for diagonal in swaps_on_cards(&[0, 1, 8, 9], 3) {
            let error = diagonal.unwrap_err();
            assert_eq!(error.code(), Some(4));
            assert_mentions(&error, &["only card i + 8", "HCCL_INTRA_ROCE_ENABLE=1"]);
        }
        Ok(())
    });
}

#[test]
fn on_both_halves_of_an_a2_server_only_the_all_to_all_with_a_matrix_is_captured() {
    alone(&[A2, SIXTEEN], || {
        let all_have_finished = Barrier::new(4);
        let errors = on_cards(&[0, 1, 8, 9], |root, rank, device| {
            let comm =
                Comm::from_root_info(root, rank, 4, device, &Config::new().with_buffer_mb(1))?;
            let stream = device.new_stream()?;
            let x = stream.upload(&[rank as i32; 4])?;
            let mut y = stream.zeros::<i32>(4)?;
            let matrix = CountMatrix::new(4, [1; 16])?;
            let graph = stream.capture(|it| comm.all_to_all_vc(it, &x, &mut y, &matrix))?;
            graph.replay(&stream)?;
            let received = stream.download(&y);
            all_have_finished.wait();
            assert_eq!(received?, [0, 1, 2, 3]);
            let ones = Splits::new([1; 4])?;
            let failed = stream.capture(|it| comm.all_to_all_v(it, &x, &ones, &mut y, &ones));
            all_have_finished.wait();
            Ok(failed.unwrap_err())
        });
        for error in Result::<Vec<_>>::from_iter(errors)? {
            assert_eq!(error.code(), Some(15));
            assert_mentions(&error, &["capture `all_to_all_vc`"]);
        }
        Ok(())
    });
}

/// Whether an uneven all-to-all that rank 0 alone repeats times out in the call itself.
fn a_repeated_all_to_all_waits(cards: [usize; 2]) -> Result<bool> {
    let has_repeated = Barrier::new(2);
    let mut waited = on_cards(&cards, |root, rank, device| {
        let comm = Comm::from_root_info(root, rank, 2, device, &Config::new().with_buffer_mb(1))?;
        let stream = device.new_stream()?;
        let x = stream.zeros::<i32>(2)?;
        let mut y = stream.zeros::<i32>(2)?;
        let ones = Splits::new([1; 2])?;
        comm.all_to_all_v(&stream, &x, &ones, &mut y, &ones)?;
        stream.synchronize()?;
        stream.set_timeout(Duration::from_millis(1));
        let repeated = (rank == 0).then(|| comm.all_to_all_v(&stream, &x, &ones, &mut y, &ones));
        has_repeated.wait();
        comm.abort()?;
        let error = repeated.and_then(Result::err);
        // HCCL's own timeout would have a code.
        Ok(error.is_some_and(|it| (it.kind(), it.code()) == (ErrorKind::Timeout, None)))
    });
    waited.remove(0)
}

#[test]
fn beyond_one_mesh_each_uneven_all_to_all_waits_within_our_deadline() {
    alone(&[A2, SIXTEEN, HARDWARE], || {
        assert!(!a_repeated_all_to_all_waits([0, 1])?);
        assert!(a_repeated_all_to_all_waits([0, 8])?);
        Ok(())
    });
}

#[test]
fn for_strict_determinism_each_half_of_an_a2_server_counts_as_one() {
    let release = ("HCCL_MOCK_RELEASE", "8.5.0");
    alone(
        &[
            A2,
            SIXTEEN,
            release,
            ("HCCL_INTRA_ROCE_ENABLE", "1"),
            ("HCCL_DETERMINISTIC", "strict"),
        ],
        || {
            for cards in [&[1, 9][..], &[0, 1, 8, 9, 10]] {
                for refused in sums_on_cards(cards) {
                    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
                }
            }
            for sum in sums_on_cards(&[0, 1, 8, 9]) {
                assert_eq!(sum?, 10);
            }
            Ok(())
        },
    );
}

#[test]
fn over_roce_the_halves_of_an_a2_server_may_have_any_cards() {
    alone(&[A2, SIXTEEN, ("HCCL_INTRA_ROCE_ENABLE", "1")], || {
        for sum in sums_on_cards(&[0, 1, 8]) {
            assert_eq!(sum?, 6);
        }
        let diagonal = Result::<Vec<_>>::from_iter(swaps_on_cards(&[0, 1, 8, 9], 3))?;
        assert_eq!(diagonal, [3, 2, 1, 0]);
        Ok(())
    });
}
