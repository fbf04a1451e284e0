//! Failed work in both of the mock's modes: no wait or query reports success, and a new group
//! works.

use std::time::Duration;

use hccl::{Error, PinnedBuffer, ReduceOp::Sum, Result, Stream, testing};
use test_support::process::{in_both_modes, is_hardware};

use crate::fixture::*;

const AI_CORE_FAULT: i32 = 507015;

#[test]
fn a_lost_rank_fails_every_observer() {
    type Observer = fn(&Stream, &PinnedBuffer<f32>) -> Result<()>;
    const OBSERVERS: [Observer; 3] = [
        |stream, _| stream.completion()?.wait(),
        |_, pinned| pinned.as_slice().map(drop),
        |stream, _| stream.synchronize(),
    ];
    in_both_modes(|| {
        for first in OBSERVERS {
            let faults = testing::inject_faults("lose rank=1")?;
            let outcome = try_ranks(2, |lccl, stream| {
                let x = stream.upload(&[1f32; 4])?;
                let mut y = stream.upload(&[0f32; 4])?;
                let mut pinned = lccl.device().alloc_pinned::<f32>(4)?;
                // On hardware, LCCL waits for a lost rank for ever.
                stream.set_timeout(Duration::from_millis(300));
                lccl.all_reduce(stream, &x, &mut y, Sum)?;
                stream.copy(&y, &mut pinned)?;
                let error = first(stream, &pinned).expect_err("a rank was lost");
                for later in OBSERVERS {
                    assert!(later(stream, &pinned).is_err());
                }
                assert!(!matches!(stream.query(), Ok(true)));
                assert!(lccl.all_reduce(stream, &x, &mut y, Sum).is_err());
                Err::<(), _>(error)
            });
            let error = outcome.unwrap_err();
            assert_ne!(error.kind(), hccl::ErrorKind::Panic, "{error}");
            drop(faults);
            try_ranks(2, |lccl, _| assert_works(lccl))?;
        }
        Ok(())
    });
}

#[test]
fn a_group_that_is_kept_through_a_fault_works_or_names_the_cause() {
    in_both_modes(|| {
        let kept = lccl::spawn_with(&[device(0), device(1)], &config(), Ok)?;
        for lccl in &kept {
            let stream = stream_of(lccl);
            testing::kernel(&stream, "faulty", &[], |_| Err(Error::other("a fault")))?;
            assert_eq!(
                stream.synchronize().unwrap_err().code(),
                Some(AI_CORE_FAULT)
            );
        }
        for outcome in threads(2, |rank| assert_works(&kept[rank])) {
            if let Err(error) = outcome {
                assert!(is_hardware());
                assert_eq!(error.code(), Some(AI_CORE_FAULT), "{error}");
            }
        }
        drop(kept);
        try_ranks(2, |lccl, _| assert_works(lccl)).map(drop)
    });
}
