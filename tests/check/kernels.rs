//! Kernels count as using the ranges that they really use.

use std::{sync::mpsc, thread, time::Duration};

use hccl::{
    Device, Error, Operand, Result, Secret, Stream,
    link::{Extent, Link, Region},
    operator::{Tensor, TensorMut},
    testing,
};

use crate::{expect, witness};

const TIMEOUT: Duration = Duration::from_secs(60);
const BLOCK: usize = 16;

hccl::operators! {
    // SAFETY: the first is as in cann/opapi.h. The second has a stand-in, which checks its indices.
    unsafe extern "aclnn" {
        fn zero(target: TensorMut) = "aclnnInplaceZero";
        fn store(cache: TensorMut, table: Tensor, offset: i64) = "aclnnStore";
    }
}

/// A kernel changes block 0 of a cache. Between its read and its write, a peer pushes a block.
fn push_during_kernel(variant: &str) -> Result<()> {
    let secret = Secret::new("a secret of this test")?;
    let offer = |index| {
        let stream = Device::new(index)?.new_stream()?;
        let cache = stream.device().alloc_aligned::<u8>(2 * BLOCK)?;
        stream.upload_into(&[10 * (index as u8 + 1); 2 * BLOCK], &mut cache.view_mut())?;
        let builder = Link::builder(stream.device()).with_region(&Region::register("kv", &cache)?);
        Ok::<_, Error>((stream, cache, builder))
    };
    let (stream, cache, builder) = offer(0)?;
    let listener = builder.listen("127.0.0.1:0", &secret)?;
    let (has_read, read) = mpsc::channel();
    let (has_pushed, pushed) = mpsc::channel();
    let target = if variant == "same block" { 0 } else { BLOCK };
    let address = listener.local_addr();
    thread::scope(|scope| {
        let peer = scope.spawn(move || {
            let (_, source, builder) = offer(1)?;
            let link = builder.connect(address, &secret)?;
            link.notification(TIMEOUT)?;
            read.recv_timeout(TIMEOUT).map_err(Error::other)?;
            let remote = link.remote_region("kv")?;
            link.put(&source, &remote, [Extent::new(0, target, BLOCK)])?
                .wait()?;
            has_pushed.send(()).map_err(Error::other)?;
            link.notify(b"landed")?;
            link.notification(TIMEOUT).map(drop)
        });
        let link = listener.accept(TIMEOUT)?;
        link.notify(b"go")?;
        let len = if variant == "whole cache" {
            2 * BLOCK
        } else {
            BLOCK
        };
        let mut view = cache.view_mut();
        testing::kernel(
            &stream,
            "append",
            &[Operand::in_place(&mut view)],
            move |memory| {
                let mut values = memory.read_range::<u8>(0, 0..len)?;
                has_read.send(()).map_err(Error::other)?;
                pushed.recv_timeout(TIMEOUT).map_err(Error::other)?;
                values[..BLOCK].fill(11);
                memory.write_at(0, 0, &values)
            },
        )?;
        link.notification(TIMEOUT)?;
        let second = if variant == "own block" { 20 } else { 10 };
        assert_eq!(
            stream.download(&cache)?,
            [[11; BLOCK], [second; BLOCK]].concat()
        );
        link.notify(b"done")?;
        peer.join().unwrap()
    })
}

#[test]
fn a_kernel_that_changes_one_block_leaves_a_pushed_block_alone() {
    let conflict = &["memory-conflict"][..];
    let cases = [
        ("same block", conflict),
        ("whole cache", conflict),
        ("own block", &[]),
    ];
    if let Some(reports) = expect(&cases, push_during_kernel) {
        let mut calls: Vec<_> = witness(&reports[0]).into_iter().map(|it| it.1).collect();
        calls.sort();
        assert_eq!(calls, ["HcclBatchPut", "hcclMockLaunchKernel"]);
    }
}

/// Each replay stores in the block that a table on the device and a host value name. Meanwhile
/// another stream fills a block.
fn store_during_fill(variant: &str) -> Result<()> {
    testing::stand_in("aclnnStore", |arguments, memory| {
        let block = memory.read_tensor::<i64>(arguments.tensor("table")?)?[0];
        let start = (block + arguments.int("offset")?) as usize * BLOCK;
        memory.write_at(arguments.tensor("cache")?.operand, start, &[1u8; BLOCK])
    })?;
    let stream = Device::new(0)?.new_stream()?;
    let other = stream.device().new_stream()?;
    let cache = stream.zeros::<u8>(4 * BLOCK)?.into_shared();
    let table = stream.upload(&[0i64])?.into_shared();
    let launch = |stream: &Stream, offset| {
        let mut view = cache.view_mut();
        store(
            stream,
            TensorMut::new(&mut view, &[4, BLOCK])?,
            Tensor::new(&table, &[1])?,
            offset,
        )
    };
    let mut groups = Vec::new();
    let graph = stream.capture(|stream| {
        groups.push(stream.task_group(|stream| launch(stream, 0))?);
        Ok(())
    })?;
    stream.synchronize()?;
    let mut filled = cache.slice_mut(2 * BLOCK..3 * BLOCK)?;
    other.fill_bytes(&mut filled, 0)?;
    graph.replay(&stream)?;
    stream.upload_into(
        &[if variant == "table" { 2 } else { 1 }],
        &mut table.view_mut(),
    )?;
    graph.replay(&stream)?;
    let offset = if variant == "update" { 1 } else { -1 };
    graph.update(&stream, &groups[0], |stream| launch(stream, offset))?;
    graph.replay(&stream)?;
    stream.synchronize()
}

#[test]
fn each_replay_has_its_own_ranges() {
    let conflict = &["memory-conflict"][..];
    expect(
        &[("table", conflict), ("update", conflict), ("apart", &[])],
        store_during_fill,
    );
}

#[test]
fn a_strided_operator_leaves_the_gaps_to_others() {
    expect(&[("3", &["memory-conflict"][..]), ("2", &[])], |len| {
        let device = Device::new(0)?;
        let streams = [device.new_stream()?, device.new_stream()?];
        let x = device.alloc::<f32>(16)?.into_shared();
        let shape = [3, len.parse().unwrap()];
        for (stream, start) in streams.iter().zip([0, 2]) {
            zero(
                stream,
                TensorMut::strided(&mut x.slice_mut(start..)?, &shape, &[4, 1])?,
            )?;
        }
        Ok(())
    });
}
