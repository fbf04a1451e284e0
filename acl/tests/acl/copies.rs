//! Copies of rows and of blocks, and between devices.

use std::time::Duration;

use acl::{
    AsView, AsViewMut, Device,
    ErrorKind::{InvalidInput, Timeout},
    Feature, Result, Rows, Runtime, Stream, testing,
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use test_support::{
    assert_fails,
    process::{TestProcess, alone, in_both_modes, role},
};

use crate::{hold, stream};

const LEN: usize = 48;

#[derive(Clone, Debug)]
enum Shape {
    /// The count, the length, and the pitches of the source and of the destination.
    Rows(usize, usize, usize, usize),
    Blocks(usize, Vec<(usize, usize)>),
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    Device,
    OneBuffer,
    Upload,
    Download,
    ToPeer,
    FromPeer,
}

#[derive(Debug)]
struct Case {
    shape: Shape,
    route: Route,
    /// Where the view of each end starts.
    from: usize,
    to: usize,
    is_captured: bool,
}

fn cases() -> impl Strategy<Value = Case> {
    use Route::*;
    let rows = (0..6usize, 0..5usize, 1..12usize, 1..12usize);
    let runs = prop::collection::vec((0..12usize, 0..12usize, 1..4usize), 0..4);
    let pairs = runs.prop_map(|runs| {
        let run = |(from, to, count)| (0..count).map(move |step| (from + step, to + step));
        runs.into_iter().flat_map(run).collect::<Vec<_>>()
    });
    let shape = prop_oneof![
        4 => rows.prop_map(|(count, len, from, to)| Shape::Rows(count, len, from, to)),
        4 => (1..5usize, pairs.prop_shuffle()).prop_map(|(len, pairs)| Shape::Blocks(len, pairs)),
        1 => Just(Shape::Whole),
    ];
    let routes = &[
        Device, OneBuffer, OneBuffer, Upload, Download, ToPeer, FromPeer,
    ];
    let parts = (
        shape,
        prop::sample::select(routes),
        0..6usize,
        0..6usize,
        any::<bool>(),
    );
    parts.prop_map(|(shape, route, from, to, is_captured)| Case {
        to: if matches!(shape, Shape::Whole) {
            from
        } else {
            to
        },
        shape,
        route,
        from,
        is_captured,
    })
}

impl Case {
    /// The destination after an element-by-element copy, or `None` if the copy must be refused.
    fn reference(&self, source: &[u16], destination: &[u16]) -> Option<Vec<u16>> {
        let mut moves = Vec::new();
        match self.shape {
            Shape::Rows(count, len, from, to) => {
                if count > 0 && len > from.min(to) {
                    return None;
                }
                for row in 0..count {
                    moves.extend((0..len).map(|at| (row * from + at, row * to + at)));
                }
            }
            Shape::Blocks(len, ref pairs) => {
                for (from, to) in pairs {
                    moves.extend((0..len).map(|at| (from * len + at, to * len + at)));
                }
            }
            Shape::Whole => moves.extend((0..LEN - self.from).map(|at| (at, at))),
        }
        let mut result = destination.to_vec();
        let mut is_written = [false; LEN];
        for (from, to) in &moves {
            *result.get_mut(self.to + to)? = *source.get(self.from + from)?;
            if std::mem::replace(&mut is_written[self.to + to], true) {
                return None;
            }
        }
        let overlaps = moves.iter().any(|(from, _)| is_written[self.from + from]);
        (self.route != Route::OneBuffer || !overlaps).then_some(result)
    }

    fn copy(
        &self,
        stream: &Stream,
        source: &dyn AsView<u16>,
        destination: &mut dyn AsViewMut<u16>,
    ) -> Result<()> {
        let source = source.as_view().slice(self.from..)?;
        let mut destination = destination.as_view_mut().into_slice(self.to..)?;
        let mut queue = |stream: &Stream| match self.shape {
            Shape::Rows(count, len, from, to) => {
                let rows = Rows::new(count, len).with_source_pitch(from);
                stream.copy_2d(&source, &mut destination, rows.with_destination_pitch(to))
            }
            Shape::Blocks(len, ref pairs) => {
                stream.copy_blocks(&source, &mut destination, len, pairs)
            }
            Shape::Whole => stream.copy(&source, &mut destination),
        };
        if self.is_captured {
            stream.capture(queue)?.replay(stream)
        } else {
            queue(stream)
        }
    }

    /// Whether the copy was valid.
    fn run(&self, stream: &Stream, peer: &Stream) -> Result<bool> {
        let source: Vec<u16> = (1000..).take(LEN).collect();
        let before: Vec<u16> = match self.route {
            Route::OneBuffer => source.clone(),
            _ => (2000..).take(LEN).collect(),
        };
        let owner = |route| if self.route == route { peer } else { stream };
        let from = owner(Route::FromPeer).upload(&source)?;
        let to = owner(Route::ToPeer).upload(&before)?.into_shared();
        let host = stream.device().alloc_shared_host(LEN)?;
        host.write(
            0,
            if self.route == Route::Upload {
                &source
            } else {
                &before
            },
        )?;
        let outcome = match self.route {
            Route::OneBuffer => self.copy(stream, &to, &mut to.view_mut()),
            Route::Upload => self.copy(stream, &host, &mut to.view_mut()),
            Route::Download => self.copy(stream, &from, &mut host.view_mut()),
            _ => self.copy(stream, &from, &mut to.view_mut()),
        };
        drop(from);
        stream.synchronize()?;
        let after = match self.route {
            Route::Download => host.to_vec()?,
            _ => owner(Route::ToPeer).download(&to)?,
        };
        let expected = self.reference(&source, &before);
        match &expected {
            Some(_) => outcome?,
            None => {
                // No code, since no vendor call was made.
                let error = outcome.unwrap_err();
                assert_eq!(
                    (error.kind(), error.code()),
                    (InvalidInput, None),
                    "{error}"
                );
            }
        }
        assert_eq!(&after, expected.as_ref().unwrap_or(&before));
        Ok(expected.is_some())
    }
}

fn compare_with_reference(seed: u64, count: u32) -> Result<()> {
    let stream = stream()?;
    let peer = Device::new(1)?.new_stream()?;
    let has_graphs = Runtime::get()?.supports(Feature::Graphs);
    let is_310p = stream.device().chip() == Some(acl::Chip::Ascend310P);
    let mut runner = TestRunner::new(Config {
        cases: count,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    });
    let valid = std::cell::Cell::new(0);
    let run = |mut case: Case| {
        let is_through_host = is_310p && matches!(case.route, Route::ToPeer | Route::FromPeer);
        case.is_captured &= has_graphs && !is_through_host;
        valid.set(valid.get() + u32::from(case.run(&stream, &peer)?));
        Ok(())
    };
    runner.run(&cases(), run).unwrap();
    assert!((count / 4..count).contains(&valid.get()), "{valid:?}");
    Ok(())
}

#[test]
fn copies_match_a_reference_on_every_release_and_chip() -> Result<()> {
    if let Some(seed) = role() {
        let is_long = std::env::var_os("HCCL_TEST_LONG").is_some();
        return compare_with_reference(seed.parse().unwrap(), if is_long { 4000 } else { 100 });
    }
    let socs = [
        "Ascend910A",
        "Ascend910B3",
        "Ascend910_9391",
        "Ascend310P3",
        "Ascend950",
    ];
    let releases = ["8.1.RC1", "8.5.0", "9.0.0", "master"];
    let platforms = releases.iter().flat_map(|&it| socs.map(|soc| (it, soc)));
    for (seed, (release, soc)) in platforms.enumerate() {
        let variables = [
            ("HCCL_MOCK_RELEASE", release),
            ("HCCL_MOCK_SOC", soc),
            ("HCCL_MOCK_MODE", ["default", "hardware"][seed % 2]),
        ];
        println!("{variables:?}");
        TestProcess::start(&seed.to_string(), &variables).finish();
    }
    Ok(())
}

#[test]
fn neighbouring_blocks_and_dense_rows_take_one_call() -> Result<()> {
    let stream = stream()?;
    let x = stream.upload(&[1, 2, 3, 4, 5, 6])?;
    let mut y = stream.upload(&[0; 8])?;
    let mut z = stream.upload(&[0; 6])?;
    let _faults = testing::inject_faults("fail call=aclrtMemcpyAsync nth=3")?;
    stream.copy_blocks(&x, &mut y, 2, &[(2, 3), (0, 1), (1, 2)])?;
    stream.copy_2d(&x, &mut z, Rows::new(3, 2))?;
    assert!(stream.copy(&x, &mut z).is_err());
    assert_eq!(stream.download(&y)?, [0, 0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(stream.download(&z)?, [1, 2, 3, 4, 5, 6]);
    Ok(())
}

#[test]
fn pinned_rows_take_the_native_call_unless_it_is_refused() -> Result<()> {
    let stream = stream()?;
    for (fault, count, len) in [
        ("fail call=aclrtMemcpyAsync", 70_000, 1),
        ("fail call=aclrtMemcpy2dAsync code=207000", 1500, 1),
        ("fail call=aclrtMemcpy2dAsync", 2, 5_000_001),
    ] {
        let pitch = len + 1;
        let mut host = stream.device().alloc_pinned::<u8>(count * pitch)?;
        let mut expected = vec![0; count * len];
        for row in 0..count {
            let last = (row % 251) as u8 + 1;
            host.as_mut_slice()?[row * pitch + len - 1..][..2].copy_from_slice(&[last, 255]);
            expected[row * len + len - 1] = last;
        }
        let mut x = stream.zeros::<u8>(count * len)?;
        let _faults = testing::inject_faults(fault)?;
        stream.copy_2d(
            &host,
            &mut x,
            Rows::new(count, len).with_source_pitch(pitch),
        )?;
        assert!(stream.download(&x)? == expected, "{fault}");
    }
    Ok(())
}

#[test]
fn huge_shapes_and_other_types_are_refused() -> Result<()> {
    let stream = stream()?;
    let x = stream.zeros::<i32>(4)?;
    let mut y = stream.zeros::<i32>(4)?;
    let huge = Rows::new(usize::MAX, usize::MAX);
    assert_fails(stream.copy_2d(&x, &mut y, huge), InvalidInput, "holds 4");
    let far = [(0, usize::MAX)];
    assert_fails(
        stream.copy_blocks(&x, &mut y, 2, &far),
        InvalidInput,
        "holds 2 blocks",
    );
    assert_fails(
        stream.copy_blocks(&x, &mut y, 0, &[]),
        InvalidInput,
        "at least 1",
    );
    let mut bytes = stream.zeros::<u8>(4)?.into_dyn();
    let mixed = stream.copy_2d(&x.into_dyn(), &mut bytes, Rows::new(1, 4));
    assert_fails(mixed, InvalidInput, "types must be equal");
    Ok(())
}

#[test]
fn a_long_copy_behind_stalled_work_keeps_its_deadline() -> Result<()> {
    let stream = stream()?;
    let x = stream.upload(&Vec::from_iter(0..4000))?;
    let mut y = stream.zeros::<i32>(2000)?;
    let rows = Rows::new(2000, 1).with_source_pitch(2);
    let gate = hold(&stream)?;
    stream.set_timeout(Duration::from_millis(20));
    assert_fails(stream.copy_2d(&x, &mut y, rows), Timeout, "20ms");
    stream.set_timeout(Duration::from_secs(60));
    drop(gate);
    let graph = stream.capture(|stream| stream.copy_2d(&x.slice(1..)?, &mut y, rows))?;
    stream.copy_2d(&x, &mut y, rows)?;
    assert_eq!(stream.download(&y)?, Vec::from_iter((0..4000).step_by(2)));
    graph.replay(&stream)?;
    assert_eq!(stream.download(&y)?, Vec::from_iter((1..4000).step_by(2)));
    Ok(())
}

#[test]
fn devices_without_access_copy_through_the_host() {
    let fault = "fail call=aclrtDeviceCanAccessPeer code=207000";
    alone(&[("HCCL_MOCK_FAULT", fault)], || {
        let stream = stream()?;
        let peer = Device::new(1)?.new_stream()?;
        let len = (1 << 20) + 3;
        let mut x = stream.zeros::<u32>(len)?;
        let mut y = peer.device().alloc::<u32>(len)?;
        let captured = stream.capture(|stream| stream.copy(&x, &mut y));
        assert_fails(captured, InvalidInput, "through the host");
        let gate = hold(&stream)?;
        stream.fill(&mut x.slice_mut(len - 2..)?, 7)?;
        stream.set_timeout(Duration::from_millis(20));
        assert_fails(stream.copy(&x, &mut y), Timeout, "20ms");
        stream.set_timeout(Duration::from_secs(60));
        drop(gate);
        stream.copy(&x, &mut y)?;
        assert_eq!(peer.download(&y.slice(len - 4..)?)?, [0, 0, 7, 7]);
        Ok(())
    });
}

#[test]
fn allocation_reclaims_what_a_peer_s_stream_holds() {
    in_both_modes(|| {
        let stream = stream()?;
        let peer = Device::new(1)?;
        let most = peer.memory_info()?.free / 5 * 3;
        let one = stream.upload(&[1u8])?;
        for _ in 0..2 {
            let mut large = peer.alloc::<u8>(most)?;
            // The first use would set a checkpoint, which frees the memory too.
            peer.new_stream()?.fill(&mut large.slice_mut(..1)?, 0)?;
            stream.copy(&one, &mut large.slice_mut(..1)?)?;
            assert!(peer.memory_info()?.free < most);
        }
        Ok(())
    });
}
