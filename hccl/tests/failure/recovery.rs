//! What the handles that a program has kept do after a fault, and when only a reset helps.

use std::ptr;

use hccl::{Device, ErrorKind, ReduceOp::Sum, Result, Stream};
use test_support::assert_fails;

use crate::{
    fixture::*,
    link_fixture::{End, link, pattern, whole},
};

/// For a handle that had no part in a failed task. Only hardware fails its whole context.
#[track_caller]
fn assert_unrelated_handle<T: std::fmt::Debug>(outcome: Result<T>) {
    if is_hardware() {
        assert_lost(outcome, Loss::Fault);
    } else {
        outcome.unwrap();
    }
}

#[test]
fn kept_handles_work_or_name_the_cause() {
    in_both_modes(|| {
        let comms = hccl::spawn(1, Ok)?;
        let ends = [End::new(0, 16)?, End::new(1, 16)?];
        let device = Device::new(0)?;
        let kept = device.new_stream()?;
        let weights = kept.upload(&FRESH)?;
        let mut output = kept.upload(&STALE)?;
        let graph = kept.capture(|stream| stream.copy(&weights, &mut output))?;
        let mut pinned = device.alloc_pinned::<i32>(4)?;
        kept.copy(&weights, &mut pinned)?;
        let mut event = kept.record()?;
        kept.synchronize()?;

        suffer_fault(device, AI_CORE_FAULT)?;
        let stream = device.new_stream()?;
        assert_unrelated_handle(kept.download(&weights));
        assert_unrelated_handle(graph.replay(&stream));
        assert_unrelated_handle(comms[0].barrier(&stream));
        assert_unrelated_handle(comms[0].check());

        event.synchronize()?;
        stream.wait_event(&event)?;
        stream.record_into(&mut event)?;
        event.synchronize()?;
        assert_eq!(pinned.as_slice()?, FRESH);
        pinned.as_mut_slice()?.fill(3);
        stream.copy(&pinned, &mut output)?;
        assert_eq!(stream.download(&output)?, [3; 4]);
        assert_eq!(stream.download(&weights)?, FRESH);

        let (near, _far) = link(&ends[0].builder(), &ends[1].builder())?;
        let remote = near.remote_region("kv")?;
        near.put(&ends[0].memory, &remote, whole(16))?.wait()?;
        assert_eq!(ends[1].read(), pattern(0, 16));

        let sums = hccl::spawn(2, |comm| {
            let stream = comm.device().new_stream()?;
            let mut x = stream.upload(&FRESH)?;
            comm.all_reduce_in_place(&stream, &mut x, Sum)?;
            stream.download(&x)
        })?;
        assert_eq!(sums, [[84; 4]; 2]);
        Ok(())
    });
}

/// A stream that another library has made in the context that `with_context` selects.
struct RawStream(usize);

impl RawStream {
    fn new(device: Device) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for a write.
        let create = || Ok(unsafe { api().aclrtCreateStream.unwrap()(&mut raw) });
        assert_eq!(device.with_context(create)?, 0);
        Ok(Self(raw.expose_provenance()))
    }

    fn adopt(&self, device: Device) -> Result<Stream> {
        // SAFETY: the stream is never destroyed, and is of such a context.
        unsafe { Stream::from_raw(device, ptr::with_exposed_provenance_mut(self.0), ()) }
    }
}

#[test]
fn a_foreign_streams_fault_reaches_what_waits_for_it_and_a_new_one_works() {
    in_both_modes(|| {
        let device = Device::new(0)?;
        let raw = RawStream::new(device)?;
        let foreign = raw.adopt(device)?;
        let ours = device.new_stream()?;
        let x = ours.upload(&STALE)?.into_shared();
        let pending_loss = PendingLoss::new(&foreign, Loss::Fault)?;
        produce(&foreign, &x)?;
        ours.wait_event(&foreign.record()?)?;
        pending_loss.trigger(&foreign)?;
        assert_lost(ours.download(&x), Loss::Fault);
        assert_lost(foreign.close(), Loss::Fault);
        let again = raw.adopt(device).and_then(|stream| stream.download(&x));
        assert_lost(again, Loss::Fault);

        let replacement = RawStream::new(device)?.adopt(device)?;
        assert_eq!(replacement.download(&x)?, STALE);
        produce(&replacement, &x)?;
        assert_eq!(replacement.download(&x)?, FRESH);
        Ok(())
    });
}

#[test]
fn a_foreign_stream_behind_lost_work_fails() {
    in_both_modes(|| {
        for loss in LOSSES {
            let device = Device::new(0)?;
            let ours = device.new_stream()?;
            let foreign = RawStream::new(device)?.adopt(device)?;
            let pending_loss = PendingLoss::new(&ours, loss)?;
            foreign.wait_event(&ours.record()?)?;
            pending_loss.trigger(&ours)?;
            assert_lost(foreign.synchronize(), loss);
        }
        Ok(())
    });
}

/// In the default mode, a fault stays on its stream.
fn assert_needs_a_reset(code: i32) -> Result<()> {
    let device = Device::new(0)?;
    assert_eq!(suffer_fault(device, code)?.code(), Some(code));
    let outcomes = [
        device.new_stream().and_then(|stream| stream.synchronize()),
        hccl::spawn(1, |_| Ok(())).map(drop),
    ];
    for outcome in outcomes {
        if is_hardware() {
            let clues = ["only a reset helps", &code.to_string()];
            assert_fails(outcome, ErrorKind::Unavailable, &clues);
        } else {
            outcome?;
        }
    }
    Device::new(1)?.new_stream()?.synchronize()
}

#[test]
fn a_fault_of_the_whole_device_says_that_only_a_reset_helps() {
    in_both_modes(|| assert_needs_a_reset(507053));
}

#[test]
fn any_fault_on_a_310p_says_that_only_a_reset_helps() {
    in_both_modes_with(&[("HCCL_MOCK_SOC", "Ascend310P3")], || {
        assert_needs_a_reset(AI_CORE_FAULT)
    });
}
