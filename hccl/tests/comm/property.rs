//! Every collective, type and op against the plain reference.

use hccl::{
    Chip, Comm, CountMatrix, DataType, DeviceBuffer, Dyn, ErrorKind, ReduceOp, Result, SendRecv,
    Splits, Stream, View, ViewMut,
};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use test_support::process;

use crate::reference::{Call, Call::*, Case, MOVING, REDUCING, Shape, UNTOUCHED, encode};

fn shapes(counts: impl Strategy<Value = usize> + Clone) -> impl Strategy<Value = Shape> {
    (1..=6usize).prop_flat_map(move |ranks| {
        let matrix = vec(vec(prop_oneof![Just(0), counts.clone()], ranks), ranks);
        (0..ranks, counts.clone(), 0..4usize, matrix, any::<u64>()).prop_map(
            move |(root, count, gap, matrix, salt)| Shape {
                ranks,
                root,
                count,
                gap,
                matrix,
                salt,
            },
        )
    })
}

/// From the API reference of HCCL, for the two chips that these tests run as.
fn is_supported(case: &Case, chip: Chip) -> bool {
    let name = case.data_type.to_string();
    let newest = chip == Chip::Ascend950;
    if MOVING.contains(&case.call) {
        return newest || !name.contains("f8");
    }
    let listed = match (case.call, newest) {
        (ReduceScatterV, _) | (_, false) => "i8 i16 i32 i64 f16 f32 bf16",
        _ => "i8 i16 i32 i64 f16 f32 bf16 u64 f64",
    };
    let no_product = name == "i16" || name == "bf16" || (case.call == ReduceScatterV && !newest);
    listed.split(' ').any(|listed| listed == name) && !(case.op == ReduceOp::Prod && no_product)
}

fn issue(case: &Case, comm: &Comm, s: &Stream, x: &View<Dyn>, y: &mut ViewMut<Dyn>) -> Result<()> {
    let Case {
        shape, call, op, ..
    } = *case;
    let rank = comm.rank();
    let Shape { root, ranks, .. } = *shape;
    let parts = Splits::from_ranges(shape.parts())?;
    match call {
        AllReduce => comm.all_reduce(s, x, y, op),
        AllReduceInPlace => comm.all_reduce_in_place(s, y, op),
        Reduce => comm.reduce(s, x, y, op, root),
        ReduceInPlace => comm.reduce_in_place(s, y, op, root),
        ReduceScatter => comm.reduce_scatter(s, x, y, op),
        ReduceScatterInPlace => comm.reduce_scatter_in_place(s, y, op),
        ReduceScatterV => comm.reduce_scatter_v(s, x, &parts, y, op),
        Broadcast => comm.broadcast(s, y, root),
        Scatter => comm.scatter(s, x, y, root),
        Gather => comm.gather(s, x, y, root),
        AllGather => comm.all_gather(s, x, y),
        AllGatherInPlace => comm.all_gather_in_place(s, y),
        AllGatherV => comm.all_gather_v(s, x, y, &parts),
        AllToAll => comm.all_to_all(s, x, y),
        AllToAllV => {
            let sent = Splits::from_ranges(shape.sent(call, rank))?;
            comm.all_to_all_v(
                s,
                x,
                &sent,
                y,
                &Splits::from_ranges(shape.received(call, rank))?,
            )
        }
        AllToAllVc => comm.all_to_all_vc(s, x, y, &CountMatrix::new(ranks, shape.matrix.concat())?),
        SendAndRecv if rank != root => comm.recv(s, y, root),
        SendAndRecv => (0..ranks)
            .filter(|&to| to != root)
            .try_for_each(|to| comm.send(s, x, to)),
        Batch => {
            let to = (rank + root) % ranks;
            let from = (rank + ranks - root) % ranks;
            comm.send_recv(s, &[SendRecv::send(x, to), SendRecv::recv(y, from)])
        }
    }
}

fn check(case: &Case, comm: &Comm, stream: &Stream) -> Result<()> {
    let t = case.data_type;
    let gap = case.shape.gap;
    let upload = |values: &[i64]| -> Result<DeviceBuffer<Dyn>> {
        let padded = [&vec![UNTOUCHED; gap], values, &[UNTOUCHED]].concat();
        let bytes: Vec<u8> = padded.iter().flat_map(|&value| encode(t, value)).collect();
        stream.upload(&bytes)?.cast_dyn(t)
    };
    let input = case.input(comm.rank());
    let expected = case.output(comm.rank());
    let x = upload(&input)?;
    let mut y = if case.is_in_place() {
        upload(&input)?
    } else {
        upload(&vec![UNTOUCHED; expected.len()])?
    };
    let send = x.slice(gap..gap + input.len())?;
    let issued = issue(
        case,
        comm,
        stream,
        &send,
        &mut y.slice_mut(gap..gap + expected.len())?,
    );
    if !is_supported(case, comm.device().chip().unwrap()) {
        let has_no_call = case.call == SendAndRecv && comm.size() == 1;
        let refusal = (!has_no_call).then_some(ErrorKind::Unsupported);
        assert_eq!(issued.err().map(|error| error.kind()), refusal, "{case:?}");
        return Ok(());
    }
    issued?;
    let input = input.into_iter().map(Some).collect();
    for (name, buffer, values) in [("output", y, expected), ("input", x, input)] {
        let padded = [vec![Some(UNTOUCHED); gap], values, vec![Some(UNTOUCHED)]].concat();
        let got = stream.download(&buffer.cast::<u8>()?)?;
        for (index, (got, value)) in got.chunks(t.size()).zip(padded).enumerate() {
            let right = value.is_none_or(|value| got == encode(t, value));
            assert!(
                right,
                "{name}[{index}] is {got:?}, not {value:?}, in {case:?}"
            );
        }
    }
    Ok(())
}

fn run(cases: u32, shapes: impl Strategy<Value = Shape>, types: &[DataType], ops: &[ReduceOp]) {
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        max_shrink_iters: 16,
        ..Config::default()
    });
    let reducing = REDUCING
        .iter()
        .flat_map(|&call| ops.iter().map(move |&op| (call, op)));
    let calls: Vec<(Call, _)> = reducing
        .chain(MOVING.map(|call| (call, ReduceOp::Sum)))
        .collect();
    let outcome = runner.run(&shapes, |shape| {
        hccl::spawn(shape.ranks, |comm| {
            let stream = comm.device().new_stream()?;
            let shape = &shape;
            for &(call, op) in &calls {
                for &data_type in types {
                    check(
                        &Case {
                            shape,
                            call,
                            data_type,
                            op,
                        },
                        &comm,
                        &stream,
                    )?;
                }
            }
            comm.barrier(&stream)
        })?;
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn every_collective_type_and_op_matches_the_reference() {
    run(8, shapes(0..38usize), DataType::ALL, ReduceOp::ALL);
}

#[test]
fn the_types_of_ascend_950_match_the_reference() {
    process::alone(&[("HCCL_MOCK_SOC", "Ascend950PR_9599")], || {
        run(4, shapes(1..20usize), DataType::ALL, ReduceOp::ALL);
        Ok(())
    });
}

#[test]
fn one_rank_keeps_its_offsets() {
    let alone = Just(Shape {
        ranks: 1,
        root: 0,
        count: 5,
        gap: 3,
        matrix: vec![vec![5]],
        salt: 1,
    });
    run(1, alone, &[DataType::I32], &[ReduceOp::Sum]);
}

#[test]
fn a_rank_may_exchange_nothing_but_its_own_part() {
    let shape = Just(Shape {
        ranks: 3,
        root: 0,
        count: 1,
        gap: 2,
        matrix: vec![vec![1, 0, 4], vec![0, 3, 0], vec![2, 0, 5]],
        salt: 1,
    });
    run(1, shape, &[DataType::I16], &[ReduceOp::Sum]);
}

#[test]
fn empty_buffers_match_the_reference() {
    run(4, shapes(Just(0)), &[DataType::F32], &[ReduceOp::Sum]);
}

#[test]
fn long_odd_buffers_match_the_reference() {
    let counts = (300..3000usize).prop_map(|half| 2 * half + 1);
    run(
        3,
        shapes(counts),
        &[DataType::Bf16, DataType::I64],
        &[ReduceOp::Sum],
    );
}
