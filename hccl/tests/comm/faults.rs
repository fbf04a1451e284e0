//! Injected faults, as a server's own tests would use them.

use std::time::Duration;

use hccl::{Device, ErrorKind::*, Result, testing::inject_faults};
use test_support::{assert_fails, assert_mentions, process};

use crate::{groups::threads, triangle};

fn three_steps() -> Result<Vec<usize>> {
    hccl::spawn(3, |comm| {
        let stream = comm.device().new_stream()?;
        (0..3).map(|_| triangle(&comm, &stream)).sum()
    })
}

#[test]
fn a_failed_call_carries_its_name_rank_device_code_and_message() -> Result<()> {
    let _faults = inject_faults("fail call=HcclAllReduce nth=2 rank=1 code=4")?;
    let error = three_steps().unwrap_err();
    assert_eq!(
        (error.kind(), error.call(), error.code()),
        (Vendor, Some("HcclAllReduce"), Some(4))
    );
    assert_eq!(
        (error.rank(), error.device()),
        (Some(1), Some(hccl::LogicalId(1)))
    );
    assert_mentions(&error.vendor_message().unwrap(), &["injected"]);
    Ok(())
}

#[test]
fn a_lost_rank_and_a_broken_link_disconnect() -> Result<()> {
    for spec in ["lose rank=2 nth=3", "break-link rank=0 peer=2"] {
        let _faults = inject_faults(spec)?;
        assert_fails(three_steps(), Disconnected, &["rank"]);
    }
    Ok(())
}

#[test]
fn a_slow_link_meets_the_deadline() -> Result<()> {
    let _faults = inject_faults("link-delay ms=60000")?;
    let outcome = hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        stream.set_timeout(Duration::from_millis(20));
        triangle(&comm, &stream)
    });
    assert_fails(outcome, Timeout, &["20ms"]);
    Ok(())
}

#[test]
fn a_taken_port_is_named_with_the_remedy() -> Result<()> {
    let faults = inject_faults("port-taken rank=1")?;
    let parts = [
        "16666",
        "the same devices",
        "HCCL_NPU_SOCKET_PORT_RANGE=auto",
    ];
    assert_mentions(&three_steps().unwrap_err(), &parts);
    drop(faults);
    let _faults = inject_faults("port-taken rank=1 port=60000")?;
    let parts = ["60000", "another HCCL_IF_BASE_PORT"];
    assert_mentions(&three_steps().unwrap_err(), &parts);
    Ok(())
}

#[test]
fn faults_stay_on_their_thread_and_end_with_their_guard() {
    let outcomes = threads(2, |thread| {
        let faults = (thread == 0).then(|| inject_faults("oom").unwrap());
        let during = three_steps().map_err(|error| error.kind());
        drop(faults);
        (during, three_steps().unwrap())
    });
    assert_eq!(
        outcomes,
        [
            (Err(OutOfMemory), vec![18; 3]),
            (Ok(vec![18; 3]), vec![18; 3])
        ]
    );
    assert_fails(inject_faults("explode"), InvalidInput, &["explode"]);
}

#[test]
fn the_variable_injects_them_too() {
    process::alone(&[("HCCL_MOCK_FAULT", "oom device=1")], || {
        Device::new(0)?.alloc::<u8>(1)?;
        assert_fails(Device::new(1)?.alloc::<u8>(1), OutOfMemory, &["device 1"]);
        Ok(())
    });
}

#[test]
fn jitter_exposes_a_missing_event() -> Result<()> {
    let run = |seed: u32, with_event: bool| -> Result<bool> {
        let _faults = inject_faults(&format!("jitter seed={seed} ms=5"))?;
        let first = Device::new(0)?.new_stream()?;
        let second = Device::new(0)?.new_stream()?;
        let mut x = first.upload(&[0u8])?;
        let mut y = first.upload(&[0u8])?;
        first.fill(&mut x, 1)?;
        if with_event {
            second.wait_event(&first.record()?)?;
        }
        second.copy(&x, &mut y)?;
        Ok(second.download(&y)? == [1])
    };
    assert!((0..10).all(|seed| run(seed, true).unwrap()));
    assert!((0..200).any(|seed| !run(seed, false).unwrap()));
    Ok(())
}
