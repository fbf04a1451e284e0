//! Wrong arguments are refused before the C call, and leave the communicator usable.

use std::time::Duration;

use hccl::{
    Comm, Config, CountMatrix, DataType, Determinism, Device,
    ErrorKind::{InvalidInput, Unsupported},
    ReduceOp::{Prod, Sum},
    Result, RootInfo, SendRecv, Splits, Stream,
};
use test_support::assert_fails;

use crate::triangle;

/// Rank 0 alone tries `attempts`, so any that reached HCCL would spoil the all-reduce that follows.
fn refused(attempts: impl Fn(&Comm, &Stream) -> Result<()> + Sync) {
    let sums = hccl::spawn(4, |comm| {
        let stream = comm.device().new_stream()?;
        if comm.rank() == 0 {
            attempts(&comm, &stream)?;
        }
        triangle(&comm, &stream)
    });
    assert_eq!(sums.unwrap(), [10; 4]);
}

#[test]
fn wrong_lengths() {
    refused(|comm, s| {
        let x = s.zeros::<f32>(32)?;
        let mut y = s.zeros::<f32>(96)?;
        let short = "recv holds 96 elements, but needs 128 (4 ranks x 32)";
        assert_fails(
            comm.all_gather(s, &x, &mut y),
            InvalidInput,
            &["all_gather on rank 0", short],
        );
        assert_fails(comm.gather(s, &x, &mut y, 0), InvalidInput, &[short]);
        assert_fails(
            comm.all_reduce(s, &x, &mut y, Sum),
            InvalidInput,
            &["needs 32"],
        );
        assert_fails(
            comm.reduce(s, &x, &mut y, Sum, 1),
            InvalidInput,
            &["on every rank"],
        );
        assert_fails(comm.all_to_all(s, &x, &mut y), InvalidInput, &["needs 32"]);
        assert_fails(
            comm.reduce_scatter(s, &x, &mut y, Sum),
            InvalidInput,
            &["needs 384"],
        );
        assert_fails(comm.scatter(s, &x, &mut y, 0), InvalidInput, &["needs 384"]);
        let odd = &mut y.slice_mut(..7)?;
        assert_fails(
            comm.all_gather_in_place(s, odd),
            InvalidInput,
            &["7", "evenly"],
        );
        assert_fails(
            comm.reduce_scatter_in_place(s, odd, Sum),
            InvalidInput,
            &["evenly"],
        );
        Ok(())
    });
}

#[test]
fn wrong_ranks() {
    refused(|comm, s| {
        let x = s.zeros::<f32>(4)?;
        let mut y = s.zeros::<f32>(4)?;
        assert_fails(
            comm.broadcast(s, &mut y, 4),
            InvalidInput,
            &["root is rank 4", "0 to 3"],
        );
        // 2³² would be rank 0 in C.
        assert_fails(
            comm.reduce(s, &x, &mut y, Sum, 1 << 32),
            InvalidInput,
            &["4294967296"],
        );
        assert_fails(comm.recv(s, &mut y, 9), InvalidInput, &["peer is rank 9"]);
        assert_fails(comm.send(s, &x, 0), InvalidInput, &["itself"]);
        assert_fails(
            comm.send_recv(s, &[SendRecv::send(&x, 0)]),
            InvalidInput,
            &["itself"],
        );
        assert_fails(
            comm.send_recv(s, &[SendRecv::send(&x, 4)]),
            InvalidInput,
            &["rank 4"],
        );
        let config = Config::new();
        assert_fails(
            comm.sub_group(&[0, 1, 0], &config),
            InvalidInput,
            &["rank 0 is listed twice"],
        );
        assert_fails(comm.sub_group(&[0, 4], &config), InvalidInput, &["rank 4"]);
        assert_fails(
            comm.sub_group(&[], &config),
            InvalidInput,
            &["at least one"],
        );
        Ok(())
    });
}

#[test]
fn wrong_types() {
    refused(|comm, s| {
        let mut bytes = s.zeros::<u8>(4)?;
        let parts = ["sum of u8 is unsupported on Atlas A3", "i8, i16"];
        assert_fails(
            comm.all_reduce_in_place(s, &mut bytes, Sum),
            Unsupported,
            &parts,
        );
        let mut halves = s.zeros_dyn(DataType::Bf16, 4)?;
        assert_fails(
            comm.all_reduce_in_place(s, &mut halves, Prod),
            Unsupported,
            &["prod of bf16"],
        );
        let floats = s.zeros_dyn(DataType::F32, 4)?;
        assert_fails(
            comm.all_reduce(s, &floats, &mut halves, Sum),
            InvalidInput,
            &["f32", "bf16"],
        );
        Ok(())
    });
}

#[test]
fn wrong_memory() {
    refused(|comm, s| {
        let mut y = s.zeros::<f32>(4)?;
        let pinned = comm.device().alloc_pinned::<f32>(4)?;
        assert_fails(
            comm.all_reduce(s, &pinned, &mut y, Sum),
            InvalidInput,
            &["host memory"],
        );
        let elsewhere = Device::new(2)?;
        let far = elsewhere.alloc::<f32>(4)?;
        assert_fails(
            comm.all_reduce(s, &far, &mut y, Sum),
            InvalidInput,
            &["on device 2"],
        );
        assert_fails(
            comm.barrier(&elsewhere.new_stream()?),
            InvalidInput,
            &["stream is of device 2"],
        );
        let shared = s.zeros::<f32>(6)?.into_shared();
        let low = shared.slice(..4)?;
        let high = &mut shared.slice_mut(2..)?;
        assert_fails(
            comm.all_reduce(s, &low, high, Sum),
            InvalidInput,
            &["overlaps", "in-place"],
        );
        let batch = [
            SendRecv::send(&low, 1),
            SendRecv::send(&y, 2),
            SendRecv::recv(high, 3),
        ];
        assert_fails(comm.send_recv(s, &batch), InvalidInput, &["overlaps"]);
        Ok(())
    });
}

#[test]
fn wrong_splits() {
    refused(|comm, s| {
        let x = s.zeros::<f32>(4)?;
        let mut y = s.zeros::<f32>(8)?;
        let mut gather = |splits: Splits| comm.all_gather_v(s, &x, &mut y, &splits);
        assert_fails(
            gather(Splits::new([4, 4])?),
            InvalidInput,
            &["for 2 ranks", "has 4"],
        );
        assert_fails(
            gather(Splits::new([4, 4, 0, 1])?),
            InvalidInput,
            &["recv holds 8", "needs 9"],
        );
        assert_fails(
            gather(Splits::new([3, 1, 1, 1])?),
            InvalidInput,
            &["send holds 4", "needs 3"],
        );
        let clashing = Splits::from_ranges([0..4, 4..6, 0..0, 5..8])?;
        assert_fails(gather(clashing), InvalidInput, &["ranks 1 and 3 overlap"]);
        let ones = Splits::new([1; 4])?;
        let twos = Splits::new([2; 4])?;
        assert_fails(
            comm.all_to_all_v(s, &x, &ones, &mut y, &twos),
            InvalidInput,
            &["sends itself 1"],
        );
        let matrix = CountMatrix::new(4, [2; 16])?;
        assert_fails(
            comm.all_to_all_vc(s, &x, &mut y, &matrix),
            InvalidInput,
            &["send holds 4", "needs 8"],
        );
        Ok(())
    });
    assert_fails(Splits::new([usize::MAX, 1]), InvalidInput, &["limit"]);
    assert_fails(
        CountMatrix::new(3, [0; 8]),
        InvalidInput,
        &["3 x 3", "not 8"],
    );
}

#[test]
fn wrong_groups_and_configs() -> Result<()> {
    let device = Device::new(0)?;
    let make = |config: Config| Comm::from_devices(&[device], &config);
    assert_fails(
        make(Config::new().with_name("x".repeat(128))),
        InvalidInput,
        &["127 bytes"],
    );
    assert_fails(
        make(Config::new().with_name("a\0b")),
        InvalidInput,
        &["NUL"],
    );
    assert_fails(
        make(Config::new().with_buffer_mb(0)),
        InvalidInput,
        &["1 MB or more"],
    );
    assert_fails(
        make(Config::new().with_rdma_traffic_class(130)),
        InvalidInput,
        &["multiple of 4"],
    );
    assert_fails(
        make(Config::new().with_rdma_service_level(8)),
        InvalidInput,
        &["0 to 7"],
    );
    assert_fails(
        make(Config::new().with_execution_timeout(Duration::ZERO)),
        InvalidInput,
        &["above 0"],
    );
    assert_fails(
        make(Config::new().with_determinism(Determinism::Strict)),
        Unsupported,
        &["Atlas A3"],
    );
    assert_fails(
        Comm::from_devices(&[device; 2], &Config::new()),
        InvalidInput,
        &["both on device 0"],
    );
    assert_fails(hccl::spawn(0, |_| Ok(())), InvalidInput, &["at least one"]);
    assert_fails(
        hccl::spawn(usize::MAX, |_| Ok(())),
        InvalidInput,
        &["no device 8", "HCCL_MOCK_DEVICES"],
    );
    assert_fails(
        RootInfo::from_bytes(&[0; 128]),
        InvalidInput,
        &["4108 bytes, not 128"],
    );
    let root = RootInfo::from_bytes(&[0; RootInfo::LEN])?;
    let beyond = Comm::from_root_info(&root, 2, 2, device, &Config::new());
    assert_fails(beyond, InvalidInput, &["no rank 2 in a group of 2"]);
    assert_fails(Comm::from_env(), InvalidInput, &["hccl-rs run"]);
    Ok(())
}
