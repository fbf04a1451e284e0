//! Transfers and notifications: their failures, and what they do not wait for.

use std::time::Duration;

use hccl::{
    ErrorKind, Result,
    link::{Extent, Link, Transfer},
    testing,
};
use test_support::{assert_fails, process::alone};

use crate::{
    fixture::{Gate, TIMEOUT, *},
    link_fixture::{End, assert_works, link, pair, pattern, whole},
};

/// On hardware, a transfer to a lost peer fails only at the device's timeout.
const SHORT_DEVICE_TIMEOUT: &[(&str, &str)] = &[("HCCL_MOCK_TIMEOUT_MS", "3000")];

fn pull(link: &Link, end: &End) -> Result<Transfer> {
    let remote = link.remote_region("kv")?;
    link.get(&mut end.memory.view_mut(), &remote, whole(16))
}

#[test]
fn a_failed_transfer_that_is_only_recorded_fails_the_stream_and_both_ends() {
    in_both_modes_with(SHORT_DEVICE_TIMEOUT, || {
        let _faults = testing::inject_faults("break-link rank=0 peer=1")?;
        let (ends, near, far) = pair(16)?;
        let stream = near.device().new_stream()?;
        let downloaded = pull(&near, &ends[0])
            .and_then(|transfer| stream.wait_event(&transfer.record()?))
            .and_then(|()| stream.download(&ends[0].memory));
        let error = downloaded.unwrap_err();
        assert!(error.code().is_some(), "{error}");
        assert_eq!(near.check().unwrap_err().code(), error.code());
        let heard = until(|| far.check().map(|()| false));
        assert_fails(heard, ErrorKind::Disconnected, &[]);
        assert_eq!(near.close().unwrap_err().code(), error.code());
        assert_eq!(ends[0].stream.download(&ends[0].memory)?.len(), 16);
        Ok(())
    });
}

#[test]
fn a_failed_transfer_that_is_dropped_fails_close() {
    in_both_modes_with(SHORT_DEVICE_TIMEOUT, || {
        let _faults = testing::inject_faults("break-link rank=0 peer=1")?;
        let (ends, near, far) = pair(16)?;
        drop(pull(&near, &ends[0]));
        let _ = near.notify(b"done");
        assert!(near.close().unwrap_err().code().is_some());
        assert_fails(far.notification(TIMEOUT), ErrorKind::Disconnected, &[]);
        Ok(())
    });
}

#[test]
fn a_lost_peer_stops_neither_compute_nor_another_link() {
    in_both_modes_with(SHORT_DEVICE_TIMEOUT, || {
        let ends = [End::new(0, 16)?, End::new(1, 16)?, End::new(2, 16)?];
        let comms = hccl::spawn(1, Ok)?;
        let (sound, _sound_peer) = link(&ends[0].builder(), &ends[2].builder())?;
        let faults = testing::inject_faults("break-link rank=0 peer=1")?;
        let (broken, _broken_peer) = link(&ends[0].builder(), &ends[1].builder())?;
        drop(faults);
        broken.wait_event(&ends[0].stream.record()?)?;
        assert!(pull(&broken, &ends[0]).and_then(Transfer::wait).is_err());
        assert_works(&sound, &ends[0], &ends[2]);
        drop(broken);
        assert_works(&sound, &ends[0], &ends[2]);
        comms[0].barrier(&ends[0].stream)?;
        ends[0].stream.synchronize()?;
        sound.close()
    });
}

#[test]
fn a_compute_fault_stops_no_link_that_does_not_wait_for_it() {
    in_both_modes(|| {
        let (ends, near, far) = pair(16)?;
        let device = near.device();
        // The link has been ordered both ways against the context that is about to fail.
        let earlier = ends[0].stream.record()?;
        near.wait_event(&earlier)?;
        ends[0]
            .stream
            .wait_event(&pull(&near, &ends[0])?.record()?)?;
        let passed = Gate::new(&ends[0].stream)?;
        passed.wait_until_reached();
        drop(passed);
        suffer_fault(device, AI_CORE_FAULT)?;

        let stream = device.new_stream()?;
        stream.fill(&mut ends[0].memory.view_mut(), 0)?;
        near.wait_event(&earlier)?;
        near.wait_event(&stream.record()?)?;
        stream.wait_event(&pull(&near, &ends[0])?.record()?)?;
        assert_eq!(stream.download(&ends[0].memory)?, pattern(1, 16));
        near.notify(b"done")?;
        assert_eq!(far.notification(TIMEOUT)?, b"done");
        near.close()
    });
}

#[test]
fn a_link_can_wait_for_a_finished_event_of_a_context_whose_failure_is_not_yet_known() {
    in_both_modes(|| {
        let (ends, near, _far) = pair(16)?;
        let finished = ends[0].stream.record()?;
        finished.synchronize()?;
        fault(&ends[0].stream, AI_CORE_FAULT)?;
        let synchronize = api().aclrtSynchronizeStream.unwrap();
        // SAFETY: the stream is open, and of the current context.
        let foreign_wait = || Ok(unsafe { synchronize(ends[0].stream.as_raw()) });
        assert_eq!(near.device().with_context(foreign_wait)?, AI_CORE_FAULT);
        near.wait_event(&finished)?;
        pull(&near, &ends[0])?.wait()
    });
}

const LAYERS: usize = 32;

/// Queues a put and a notification for each layer, behind a gate of its own. None of these calls
/// would return if `wait_event` blocked.
fn send_layers(link: &Link, end: &End) -> Result<(Vec<Gate>, Vec<Transfer>)> {
    let remote = link.remote_region("kv")?;
    let send = |layer| {
        let gate = Gate::new(&end.stream)?;
        link.wait_event(&end.stream.record()?)?;
        let transfer = link.put(&end.memory, &remote, [Extent::new(layer, layer, 1)])?;
        link.notify(&[layer as u8])?;
        Ok((gate, transfer))
    };
    (0..LAYERS).map(send).collect()
}

#[test]
fn each_layer_lands_and_is_announced_while_later_ones_are_held() {
    in_both_modes(|| {
        let (ends, near, far) = pair(LAYERS)?;
        let (gates, transfers) = send_layers(&near, &ends[0])?;
        for (layer, (gate, transfer)) in gates.into_iter().zip(transfers).enumerate() {
            assert!(!transfer.query()?);
            assert_eq!(far.try_notification()?, None);
            drop(gate);
            assert_eq!(far.notification(TIMEOUT)?, [layer as u8]);
            // A deadline that has passed does not matter to a transfer that has landed.
            transfer.with_timeout(Duration::ZERO).wait()?;
        }
        assert_eq!(ends[1].read(), pattern(0, LAYERS));
        near.close()
    });
}

#[test]
fn transfers_that_are_recorded_in_reverse_wait_for_no_later_one() {
    in_both_modes(|| {
        let (ends, near, _far) = pair(LAYERS)?;
        let (gates, transfers) = send_layers(&near, &ends[0])?;
        let mut consumers = Vec::new();
        for transfer in transfers.iter().rev() {
            let consumer = near.device().new_stream()?;
            consumer.wait_event(&transfer.record()?)?;
            consumers.push(consumer);
        }
        for (gate, consumer) in gates.into_iter().zip(consumers.iter().rev()) {
            assert!(!consumer.query()?);
            drop(gate);
            consumer.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn layers_before_a_loss_land_and_are_announced() {
    const SOUND: usize = 12;
    in_both_modes(|| {
        for loss in LOSSES {
            let (ends, near, far) = pair(LAYERS)?;
            let stream = &ends[0].stream;
            let remote = near.remote_region("kv")?;
            let mut pending_loss = None;
            let mut transfers = Vec::new();
            for layer in 0..LAYERS {
                if layer == SOUND {
                    pending_loss = Some(PendingLoss::new(stream, loss)?);
                }
                near.wait_event(&stream.record()?)?;
                let extent = Extent::new(layer, layer, 1);
                transfers.push(near.put(&ends[0].memory, &remote, [extent])?);
                near.notify(&[layer as u8])?;
            }
            for layer in 0..SOUND {
                assert_eq!(far.notification(TIMEOUT)?, [layer as u8]);
            }
            pending_loss.unwrap().trigger(stream)?;
            for transfer in transfers.split_off(SOUND) {
                assert_lost(transfer.wait(), loss);
            }
            transfers.into_iter().try_for_each(Transfer::wait)?;
            assert_fails(far.notification(TIMEOUT), ErrorKind::Disconnected, &[]);
        }
        Ok(())
    });
}

#[test]
fn a_transfer_that_is_still_pending_survives_the_abort_of_what_a_later_one_waits_for() {
    in_both_modes(|| {
        let (ends, near, far) = pair(16)?;
        let gate = crate::link_fixture::gate(&near)?;
        let sound = pull(&near, &ends[0])?;
        near.notify(b"sound")?;
        let producer = near.device().new_stream()?;
        let pending_loss = PendingLoss::new(&producer, Loss::Abort)?;
        near.wait_event(&producer.record()?)?;
        let lost = pull(&near, &ends[0])?;
        pending_loss.trigger(&producer)?;
        assert_lost(lost.wait(), Loss::Abort);
        assert!(!sound.query()?);
        drop(gate);
        sound.wait()?;
        assert_eq!(far.notification(TIMEOUT)?, b"sound");
        Ok(())
    });
}

/// Notifies until there is no room, and gives how many were accepted.
fn flood(link: &Link, message: impl Fn(u32) -> Vec<u8>) -> u32 {
    let refusal = |number| Some((number, link.notify(&message(number)).err()?));
    let (accepted, error) = (0..1_000_000).find_map(refusal).expect("there is a bound");
    assert_eq!(error.kind(), ErrorKind::NotReady, "{error}");
    accepted
}

#[test]
fn over_100_000_small_notifications_can_stay_unread() {
    const COUNT: u32 = 100_001;
    alone(&[], || {
        let (_ends, near, far) = pair(16)?;
        (0..COUNT).try_for_each(|number| near.notify(&number.to_le_bytes()))?;
        near.close()?;
        for number in 0..COUNT {
            assert_eq!(far.notification(TIMEOUT)?, number.to_le_bytes());
        }
        assert_fails(far.try_notification(), ErrorKind::Disconnected, &["closed"]);
        Ok(())
    });
}

#[test]
fn notify_is_not_ready_at_the_bound_and_finds_room_once_the_peer_reads() {
    alone(&[], || {
        let (ends, near, far) = pair(16)?;
        let message = |number: u32| vec![(number % 10) as u8; Link::MAX_NOTIFICATION];
        let accepted = flood(&near, message);
        // The documented bound is 32 MiB, and each counts as 64 bytes more than it holds.
        assert_eq!(accepted, (32 << 20) / (4096 + 64));
        assert_works(&near, &ends[0], &ends[1]);
        assert_eq!(far.notification(TIMEOUT)?, message(0));
        until(|| match near.notify(&message(accepted)) {
            Err(error) if error.kind() == ErrorKind::NotReady => Ok(false),
            outcome => outcome.map(|()| true),
        })?;
        for number in 1..=accepted {
            assert!(far.notification(TIMEOUT)? == message(number));
        }
        near.close()
    });
}
