//! Requests on a link to a HIXL server.

use hccl::{
    DataType, ErrorKind, Result, Secret,
    link::{BlockLayout, CacheTensor, PagedCache, RemoteTensor},
};
use test_support::assert_fails;

use crate::fixture::*;

/// The server cannot be asked to pull, so the client writes token by token.
#[test]
fn a_request_pushes_into_some_heads_and_an_abort_is_confirmed() -> Result<()> {
    const TOKENS: usize = LEN / 4;
    let (ours, theirs) = (Memory::new(0), Memory::new(1));
    let server = theirs.serve();
    let connecting = (ours.builder()).connect_hixl_async(server.local_addr(), &Secret::waived());
    let link = pollster::block_on(connecting)?;
    let layout = |heads| BlockLayout::tokens_first(TOKENS, heads, 1);
    let tensor = CacheTensor::new(0, "keys", &ours.buffer, 0, &layout(2..3));
    let cache = PagedCache::from_tensors("kv", 1, [tensor])?;
    let address = theirs.buffer.as_raw().addr() as u64;
    let tensor = RemoteTensor::new(0, "keys", DataType::U8, address, &layout(0..4));
    let remote = link.describe_remote_cache("kv", 1, [tensor])?;

    let request = link.request().with_notification(b"landed");
    request.push(&cache, &[0], &remote, &[0])?.wait()?;
    assert_eq!(server.notification(TIMEOUT)?.message, "landed");
    let mut expected = pattern(1);
    for (token, byte) in pattern(0).into_iter().take(TOKENS).enumerate() {
        expected[4 * token + 2] = byte;
    }
    assert_eq!(theirs.read(), expected);

    link.abort();
    let closed = link.close();
    assert!(!format!("{closed:?}").contains("deregister"), "{closed:?}");
    assert_fails(closed, ErrorKind::Poisoned, &["aborted"]);
    Ok(())
}
