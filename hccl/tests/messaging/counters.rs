//! An endpoint's running totals.

use hccl::Result;

use crate::fixture::*;

on_both_transports!(messages_and_errors_count_and_a_peer_that_closes_does_not);

/// Operations, bytes, failures and queue depth.
fn totals(endpoint: &hccl::messaging::Endpoint) -> [u64; 4] {
    let it = endpoint.counters();
    [it.operations, it.bytes, it.failures, it.queue_depth]
}

fn messages_and_errors_count_and_a_peer_that_closes_does_not(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let mut request = a.isend(vec![1u32; 5], 1, 0)?;
    assert_eq!(totals(&a), [1, 20, 0, 1]);
    b.recv::<u32>(0, 0, LONG)?;
    request.wait(LONG)?;
    drop(request);
    assert_eq!([totals(&a), totals(&b)], [[1, 20, 0, 0]; 2]);
    a.close()?;
    assert!(b.probe(0, 0, LONG).is_err());
    assert_eq!(totals(&b), [1, 20, 1, 0]);
    Ok(())
}
