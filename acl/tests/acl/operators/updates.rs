//! Task groups, and updates of a graph.

use std::{
    panic::{self, AssertUnwindSafe},
    thread,
    time::Duration,
};

use acl::{
    Device, DeviceBuffer, Error, ErrorKind, Graph, GraphPool, Result, SharedBuffer, Stream,
    TaskGroup,
    operator::{Tensor, TensorMut},
    testing,
};
use test_support::{
    assert_fails, assert_invalid,
    process::{alone, in_both_modes},
};

use super::{MIB, add, descriptors, matmul};
use crate::{hold, stream};

acl::operators! {
    // SAFETY: it has a stand-in, which checks its ranges.
    unsafe extern "aclnn" {
        fn attend(cache: Tensor, lengths: &[i64], out: TensorMut) = "aclnnAttend";
    }
}

/// Two layers, each of which sets two outputs to `1 + alpha`.
struct Layers {
    one: DeviceBuffer<f32>,
    outputs: SharedBuffer<f32>,
}

impl Layers {
    fn capture(stream: &Stream) -> Result<(Self, Graph, Vec<TaskGroup>)> {
        let layers = Self {
            one: stream.upload(&[1.0])?,
            outputs: stream.zeros(4)?.into_shared(),
        };
        let mut groups = Vec::new();
        let graph = stream.capture(|stream| {
            (0..2).try_for_each(|layer| {
                groups.push(stream.task_group(|stream| layers.run(stream, layer, 2.0))?);
                Ok(())
            })
        })?;
        Ok((layers, graph, groups))
    }

    fn set(&self, stream: &Stream, index: usize, alpha: f32) -> Result<()> {
        let one = Tensor::new(&self.one, &[1])?;
        let mut out = self.outputs.slice_mut(index..=index)?;
        add(
            stream,
            one,
            one,
            alpha.into(),
            TensorMut::new(&mut out, &[1])?,
        )
    }

    fn run(&self, stream: &Stream, layer: usize, alpha: f32) -> Result<()> {
        self.set(stream, 2 * layer, alpha)?;
        self.set(stream, 2 * layer + 1, alpha)
    }

    fn replay(&self, graph: &Graph, stream: &Stream) -> Result<Vec<f32>> {
        graph.replay(stream)?;
        stream.download(&self.outputs)
    }
}

#[test]
fn attention_gets_new_lengths_and_its_workspace_seldom_grows() {
    in_both_modes(|| {
        let len = |arguments: &acl::operator::Arguments| Ok(arguments.ints("lengths")?[0] as usize);
        let plan = move |arguments: &_| len(arguments).map(|len| len * MIB / 4);
        testing::stand_in_with_plan("aclnnAttend", plan, move |arguments, memory| {
            let cache = arguments.tensor("cache")?.operand;
            let sum: i32 = memory
                .read_range::<i32>(cache, 0..len(arguments)?)?
                .iter()
                .sum();
            memory.write_tensor(arguments.tensor("out")?, &[sum])
        })?;
        let stream = stream()?;
        let side = stream.device().new_stream()?;
        let cache = stream.upload(&Vec::from_iter(1..=64))?;
        let mut out = stream.zeros::<i32>(1)?;
        let mut layer = |stream: &Stream, len| {
            attend(
                stream,
                Tensor::new(&cache, &[64])?,
                &[len],
                TensorMut::new(&mut out, &[])?,
            )
        };
        let mut group = None;
        let graph = stream.capture(|stream| {
            group = Some(stream.task_group(|stream| layer(stream, 1))?);
            Ok(())
        })?;
        let group = group.unwrap();
        let sums = stream.zeros::<i32>(64)?.into_shared();
        // Nothing waits but the updates, and every third is on another stream than its replay.
        for len in 1..=64 {
            let mut sum = sums.slice_mut(len - 1..len)?;
            let updater = if len % 3 == 0 { &side } else { &stream };
            graph.update(updater, &group, |stream| {
                let out = TensorMut::new(&mut sum, &[])?;
                attend(stream, Tensor::new(&cache, &[64])?, &[len as i64], out)
            })?;
            graph.replay(&stream)?;
        }
        assert_eq!(
            stream.download(&sums)?,
            Vec::from_iter((1..=64).map(|n| n * (n + 1) / 2))
        );
        assert!(stream.device().pool_stats().vendor_allocations < 12);
        Ok(())
    });
}

#[test]
fn the_graph_keeps_an_updates_tensors_and_workspace_until_the_next() {
    alone(&[], || {
        let stream = stream()?;
        let out = stream.zeros::<f32>(1)?.into_shared();
        let square = |stream: &Stream, x: &DeviceBuffer<f32>| {
            let x = Tensor::new(x, &[1])?;
            matmul(stream, x, x, TensorMut::new(&mut out.view_mut(), &[])?, 0)
        };
        let filled = |value: f32| {
            let mut x = stream.alloc(1)?;
            stream.upload_into(&[value], &mut x).map(|()| x)
        };
        let first = filled(2.0)?;
        let mut group = None;
        let graph = stream.capture(|stream| {
            group = Some(stream.task_group(|stream| square(stream, &first))?);
            Ok(())
        })?;
        let mut held = Vec::new();
        for value in [3.0, 4.0, 5.0] {
            let x = filled(value)?;
            graph.update(&stream, group.as_ref().unwrap(), |stream| {
                square(stream, &x)
            })?;
            drop(x);
            // They would get the memory of the input and the workspace, if that were free.
            let others = [filled(-1.0)?, filled(-1.0)?, filled(-1.0)?];
            graph.replay(&stream)?;
            assert_eq!(stream.download(&out)?, [value * value]);
            for other in others {
                assert_eq!(stream.download(&other)?, [-1.0]);
            }
            let stats = stream.device().pool_stats();
            held.push(stats.held + stats.in_use);
        }
        assert_eq!(held[1], held[2]);
        Ok(())
    });
}

#[test]
fn an_update_takes_buffers_of_a_shared_pool_before_any_replay() -> Result<()> {
    let stream = stream()?;
    let pool = GraphPool::new(stream.device());
    let _earlier = stream.capture_in(&pool, |it| it.fill_bytes(&mut it.alloc::<f32>(1)?, 0))?;
    let one = stream.upload(&[1f32])?;
    let scale = |stream: &Stream, alpha: f32, out: &mut DeviceBuffer<f32>| {
        let one = Tensor::new(&one, &[])?;
        add(stream, one, one, alpha.into(), TensorMut::new(out, &[])?)
    };
    let mut captured = None;
    let graph = stream.capture_in(&pool, |stream| {
        let mut out = stream.alloc(1)?;
        captured = Some((
            stream.task_group(|stream| scale(stream, 2.0, &mut out))?,
            out,
        ));
        Ok(())
    })?;
    let (group, mut out) = captured.unwrap();
    graph.update(&stream, &group, |stream| scale(stream, 5.0, &mut out))?;
    graph.replay(&stream)?;
    assert_eq!(stream.download(&out)?, [6.0]);
    Ok(())
}

#[test]
fn an_update_overtakes_no_replay_and_a_replay_no_update() {
    alone(&[], || {
        let stream = stream()?;
        let side = stream.device().new_stream()?;
        let (layers, graph, groups) = Layers::capture(&stream)?;
        let release_soon = |gate| {
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(50));
                drop(gate);
            })
        };
        release_soon(hold(&stream)?);
        graph.replay(&stream)?;
        graph.update(&side, &groups[0], |stream| layers.run(stream, 0, 4.0))?;
        side.synchronize()?;
        assert_eq!(stream.download(&layers.outputs)?, [3.0; 4]);

        release_soon(hold(&side)?);
        graph.update(&side, &groups[1], |stream| layers.run(stream, 1, 6.0))?;
        assert_eq!(layers.replay(&graph, &stream)?, [5.0, 5.0, 7.0, 7.0]);

        let gate = hold(&stream)?;
        graph.replay(&stream)?;
        stream.set_timeout(Duration::from_millis(30));
        let late = graph.update(&side, &groups[1], |stream| layers.run(stream, 1, 8.0));
        assert_fails(late, ErrorKind::Timeout, "set_timeout");
        drop(gate);
        Ok(())
    });
}

#[test]
fn an_error_halfway_stalls_nothing_and_no_replay_runs_half_updated() {
    in_both_modes(|| {
        let stream = stream()?;
        let (layers, graph, groups) = Layers::capture(&stream)?;
        let mut spare = stream.zeros::<f32>(1)?;
        type Rest<'a> = &'a mut dyn FnMut(&Stream) -> Result<()>;
        let second = |stream: &Stream| layers.set(stream, 3, 9.0);
        let cases: [(&str, Rest, &str); 12] = [
            (
                "",
                &mut |_| Err(Error::other("the program's own")),
                "the program's own",
            ),
            ("", &mut |_| panic!("a bug"), "panicked"),
            ("", &mut |_| Ok(()), "1 of the group's 2"),
            ("", &mut |it| layers.run(it, 1, 9.0), "more kernels"),
            ("", &mut |it| layers.set(it, 3, 1.0), "other kernels"),
            (
                "",
                &mut |it| it.copy(&layers.one, &mut spare),
                "only kernels",
            ),
            ("", &mut |it| it.synchronize(), "only kernels"),
            ("", &mut |it| graph.replay(it), "only kernels"),
            (
                "",
                &mut |it| graph.update(it, &groups[0], |_| Ok(())),
                "only kernels",
            ),
            ("fail call=aclnnAdd nth=2", &mut &second, "injected"),
            (
                "fail call=aclmdlRICaptureTaskUpdateBegin",
                &mut &second,
                "injected",
            ),
            (
                "fail call=aclmdlRICaptureTaskUpdateEnd nth=1",
                &mut &second,
                "injected",
            ),
        ];
        for (alpha, (fault, rest, clue)) in (2u8..).map(f32::from).zip(cases) {
            graph.update(&stream, &groups[0], |stream| layers.run(stream, 0, alpha))?;
            let faults = testing::inject_faults(fault)?;
            let work = |stream: &Stream| layers.set(stream, 2, 9.0).and_then(|()| rest(stream));
            let update = AssertUnwindSafe(|| graph.update(&stream, &groups[1], work));
            let outcome = panic::catch_unwind(update).unwrap_or(Err(Error::other("panicked")));
            drop(faults);
            test_support::assert_mentions(&outcome.unwrap_err(), clue);
            assert_invalid(graph.replay(&stream), "update it again");
            layers.set(&stream, 0, 99.0)?;
            assert_eq!(stream.download(&layers.outputs)?[0], 100.0, "{clue}");

            graph.update(&stream, &groups[1], |stream| layers.run(stream, 1, alpha))?;
            assert_eq!(layers.replay(&graph, &stream)?, [1.0 + alpha; 4], "{clue}");
            assert_eq!(descriptors()?, 0);
        }
        Ok(())
    });
}

#[test]
fn an_update_that_its_stream_discards_is_not_taken_for_done() {
    in_both_modes(|| {
        let stream = stream()?;
        let side = stream.device().new_stream()?;
        let (layers, graph, groups) = Layers::capture(&stream)?;
        let gate = hold(&side)?;
        graph.update(&side, &groups[0], |stream| layers.run(stream, 0, 4.0))?;
        side.abort()?;
        drop(gate);
        assert_invalid(graph.replay(&stream), "update it again");
        graph.update(&stream, &groups[0], |stream| layers.run(stream, 0, 5.0))?;
        assert_eq!(layers.replay(&graph, &stream)?, [6.0, 6.0, 3.0, 3.0]);
        Ok(())
    });
}

#[test]
fn another_threads_work_is_no_part_of_an_update() -> Result<()> {
    let stream = stream()?;
    let (layers, graph, groups) = Layers::capture(&stream)?;
    thread::scope(|scope| {
        let mut other = None;
        graph.update(&stream, &groups[0], |_| {
            other = Some(scope.spawn(|| layers.set(&stream, 3, 7.0)));
            thread::sleep(Duration::from_millis(30));
            layers.run(&stream, 0, 4.0)
        })?;
        other.unwrap().join().unwrap()
    })?;
    assert_eq!(stream.download(&layers.outputs)?, [0.0, 0.0, 0.0, 8.0]);
    assert_eq!(layers.replay(&graph, &stream)?, [5.0, 5.0, 3.0, 3.0]);
    Ok(())
}

#[test]
fn misplaced_groups_and_updates_are_refused() -> Result<()> {
    let stream = stream()?;
    let (layers, graph, groups) = Layers::capture(&stream)?;
    let (_, other, _) = Layers::capture(&stream)?;
    let nothing = |_: &Stream| Ok(());
    assert_invalid(stream.task_group(nothing), "within `Stream::capture`");
    assert_invalid(
        other.update(&stream, &groups[0], nothing),
        "not of this graph",
    );
    let far = Device::new(1)?.new_stream()?;
    assert_invalid(graph.update(&far, &groups[0], nothing), "graph's device");
    assert_invalid(
        stream.capture(|it| graph.update(it, &groups[0], nothing)),
        "being captured",
    );
    let in_group = |work: &dyn Fn(&Stream) -> Result<()>| {
        stream.capture(|stream| stream.task_group(work).map(drop))
    };
    assert_invalid(
        in_group(&|it| it.task_group(nothing).map(drop)),
        "only kernels",
    );
    assert_invalid(in_group(&|it| it.record().map(drop)), "only kernels");
    let copy = in_group(&|it| it.copy(&layers.one, &mut layers.outputs.slice_mut(..1)?));
    assert_fails(copy, ErrorKind::Unsupported, "only kernels");
    assert_eq!(layers.replay(&graph, &stream)?, [3.0; 4]);
    Ok(())
}

#[test]
fn an_update_follows_the_one_before_an_aborted_one() -> Result<()> {
    let [first, aborted, last] = [stream()?, stream()?, stream()?];
    let (layers, graph, groups) = Layers::capture(&first)?;
    let gate = hold(&first)?;
    graph.update(&first, &groups[0], |stream| layers.run(stream, 0, 4.0))?;
    graph.update(&aborted, &groups[0], |stream| layers.run(stream, 0, 5.0))?;
    aborted.abort()?;
    graph.update(&last, &groups[0], |stream| layers.run(stream, 0, 6.0))?;
    let waited = last.synchronize_timeout(Duration::from_millis(50));
    assert_fails(waited, ErrorKind::Timeout, "50ms");
    drop(gate);
    first.synchronize()?;
    assert_eq!(layers.replay(&graph, &last)?, [7.0, 7.0, 3.0, 3.0]);
    Ok(())
}

#[test]
fn an_update_refuses_pinned_memory_and_leaves_it_usable() -> Result<()> {
    let stream = stream()?;
    let (mut layers, graph, groups) = Layers::capture(&stream)?;
    let mut pinned = stream.device().alloc_pinned::<f32>(1)?;
    let copy = graph.update(&stream, &groups[0], |it| it.copy(&pinned, &mut layers.one));
    assert_invalid(copy, "cannot use pinned memory");
    assert_eq!(pinned.as_mut_slice()?.len(), 1);
    Ok(())
}

#[test]
fn an_update_refuses_a_tensor_that_its_own_graph_would_overwrite() -> Result<()> {
    let stream = stream()?;
    let pool = GraphPool::new(stream.device());
    let one = stream.upload(&[1f32])?;
    let mut out = stream.zeros::<f32>(1)?;
    let mut double = |stream: &Stream, x: &DeviceBuffer<f32>| {
        let x = Tensor::new(x, &[])?;
        add(stream, x, x, 1f32.into(), TensorMut::new(&mut out, &[])?)
    };
    let mut group = None;
    let earlier = stream.capture_in(&pool, |stream| {
        stream.fill_bytes(&mut stream.alloc::<f32>(1)?, 0)?;
        group = Some(stream.task_group(|stream| double(stream, &one))?);
        Ok(())
    })?;
    let mut input = None;
    let later = stream.capture_in(&pool, |it| {
        it.fill_bytes(input.insert(it.alloc::<f32>(1)?), 0)
    })?;
    later.replay(&stream)?;
    let update = earlier.update(&stream, &group.unwrap(), |it| double(it, &input.unwrap()));
    assert_invalid(update, "a later capture");
    assert_invalid(earlier.replay(&stream), "update it again");
    Ok(())
}
