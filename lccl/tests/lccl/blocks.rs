//! `GetBlockNum`, against what the vendor's own function answers when compiled.

use hccl::ErrorKind;
use lccl::{
    Kernel::{self, *},
    Topology,
};
use test_support::assert_fails;

use crate::fixture::*;

const K: usize = 1 << 10;
const M: usize = MIB;

/// The kernel, ranks, bytes, LCCL's flags, and the blocks without and with `LCCL_PARALLEL`.
const ROWS: [(Kernel, usize, usize, u32, usize, Option<usize>); 22] = [
    (AllReduce, 8, K, 0, 8, None),
    (AllReduce, 8, 2 * M, 0, 16, Some(8)),
    (AllReduce, 2, K, 0, 4, None),
    (AllReduce, 8, M - 1, 8, 16, None),
    (AllReduce, 8, M, 8, 24, None),
    (QuantizedAllReduce, 8, 512 * K, 16, 8, None),
    (QuantizedAllReduce, 8, 512 * K + 1, 16, 16, None),
    (AllReduce, 16, 2 * M, 2, 26, None),
    (AllReduce, 8, 32 * M + 1, 4, 34, None),
    (AllReduce, 7, 64 * M, 4, 21, None),
    (AllReduce, 16, M, 12, 34, None),
    (AllReduce, 16, M, 65548, 48, None),
    (ReduceScatter, 8, 256 * K, 4, 8, None),
    (ReduceScatter, 8, 256 * K + 1, 4, 36, None),
    (ReduceScatter, 16, 2 * M, 4, 34, None),
    (AllGather, 16, K, 2, 10, None),
    (AllGather, 16, K, 4, 32, None),
    (AllGather, 4, 2 * M, 0, 8, Some(4)),
    (AllToAll, 4, 2 * M, 4, 32, None),
    (AllToAll, 4, 2 * M + 2, 4, 8, None),
    (LocalReduce, 8, 380 * K, 0, 3, None),
    (Send, 16, 2 * M, 0, 16, None),
];

fn count(kernel: Kernel, size: usize, bytes: usize, flags: u32) -> usize {
    let topology = Topology::new(size)
        .with_local_size(size.min(8))
        .with_910b2c(flags & 2 != 0)
        .with_a3(flags & 4 != 0)
        .with_deterministic(flags & 8 != 0)
        .with_pcie(flags & 512 != 0)
        .with_over_40_cores(flags & 65536 != 0);
    ranks(1, |lccl, _| lccl.block_count(kernel, bytes, topology))[0]
}

#[test]
fn all_22_rows() {
    for row @ (kernel, size, bytes, flags, blocks, _) in ROWS {
        assert_eq!(count(kernel, size, bytes, flags), blocks, "{row:?}");
    }
}

#[test]
fn the_rows_that_lccl_parallel_changes() {
    with_variables(&[("LCCL_PARALLEL", "true")], || {
        for (kernel, size, bytes, flags, _, blocks) in
            ROWS.into_iter().filter(|row| row.5.is_some())
        {
            assert_eq!(Some(count(kernel, size, bytes, flags)), blocks);
        }
    });
}

#[test]
fn the_other_kernels() {
    for (kernel, blocks) in [
        (Broadcast, 6),
        (Recv, 6),
        (AllToAllVc, 32),
        (Gather, 4),
        (Bandwidth, 32),
    ] {
        assert_eq!(count(kernel, 6, K, 0), blocks, "{kernel:?}");
    }
    assert_eq!(count(AllGather, 2, K, 512), 4);
}

#[test]
fn a_kernel_that_cannot_be_launched_and_a_topology_that_cannot_be() {
    ranks(1, |lccl, _| {
        let ask = |bytes, topology| lccl.block_count(AllToAll, bytes, topology);
        assert_fails(
            ask(K, Topology::new(25)),
            ErrorKind::Unsupported,
            "more cores",
        );
        for size in [0, 129, usize::MAX] {
            assert_fails(
                ask(K, Topology::new(size)),
                ErrorKind::InvalidInput,
                "1 to 128 ranks",
            );
        }
        assert_fails(
            ask(usize::MAX, Topology::new(2)),
            ErrorKind::InvalidInput,
            "out of range",
        );
        Ok(())
    });
}

#[test]
fn a_group_knows_its_topology() {
    let wanted = Topology::new(3).with_a3(true).with_over_40_cores(true);
    assert_eq!(ranks(3, |lccl, _| Ok(lccl.topology())), [wanted; 3]);
}
