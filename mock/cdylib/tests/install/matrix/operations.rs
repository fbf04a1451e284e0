//! Every operation, with every type and every reduction, between two ranks.

use hccl::{
    Comm, CountMatrix, DataType, DeviceBuffer, Dyn, ReduceOp, Result, SendRecv, Splits, Stream,
    bf16, f16,
};

use super::{Cell, verdict, verdicts};

const NOT_SUPPORT: i32 = 5;
/// What each rank sends. Every type holds these, and their products, exactly.
const INPUT: [[u8; 4]; 2] = [[1, 6, 3, 8], [5, 2, 7, 4]];
const REDUCED: [(ReduceOp, [u8; 4]); 4] = [
    (ReduceOp::Sum, [6, 8, 10, 12]),
    (ReduceOp::Prod, [5, 12, 21, 32]),
    (ReduceOp::Max, [5, 6, 7, 8]),
    (ReduceOp::Min, [1, 2, 3, 4]),
];

type Buffer = DeviceBuffer<Dyn>;

fn encode(data_type: DataType, values: &[u8]) -> Vec<u8> {
    let bytes = |&value: &u8| match data_type {
        DataType::F16 => f16::from(value).to_le_bytes().to_vec(),
        DataType::Bf16 => bf16::from(value).to_le_bytes().to_vec(),
        DataType::F32 => f32::from(value).to_le_bytes().to_vec(),
        DataType::F64 => f64::from(value).to_le_bytes().to_vec(),
        _ => u64::from(value).to_le_bytes()[..data_type.size()].to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

struct Rank<'a> {
    cell: Cell,
    comm: &'a Comm,
    stream: &'a Stream,
    data_type: DataType,
    input: Buffer,
}

impl Rank<'_> {
    /// `run` gets zeros to write to. `expected` is what they become, by rank.
    fn verify(
        &self,
        call: &str,
        op: ReduceOp,
        expected: [&[u8]; 2],
        run: impl FnOnce(&mut Buffer) -> Result<()>,
    ) -> Result<()> {
        let Self {
            cell,
            stream,
            data_type,
            ..
        } = *self;
        let expected = expected[self.comm.rank()];
        let mut output = stream.zeros_dyn(data_type, expected.len())?;
        let outcome = run(&mut output).and_then(|()| stream.download(&output.cast::<u8>()?));
        let what = format!("{call} of {data_type} ({op})");
        let works = verdicts::works(cell, call, data_type, op);
        if let Some(refusal) = verdict(&what, works, outcome, encode(data_type, expected))
            && !verdicts::is_absent(cell, call)
        {
            let code = cell.vendor_decides().then_some(NOT_SUPPORT);
            assert_eq!(refusal.code(), code, "who refused {what}: {refusal}");
        }
        Ok(())
    }

    fn moves(&self) -> Result<()> {
        let Self {
            comm,
            stream,
            input: x,
            ..
        } = self;
        let rank = comm.rank();
        let [a, b] = &INPUT;
        let both = INPUT.as_flattened();
        let verify = |call, expected, run: &dyn Fn(&mut Buffer) -> Result<()>| {
            self.verify(call, ReduceOp::Sum, expected, run)
        };
        verify("all_gather", [both, both], &|y| {
            comm.all_gather(stream, x, y)
        })?;
        verify("gather", [&[0; 8], both], &|y| comm.gather(stream, x, y, 1))?;
        verify("scatter", [&[5, 2], &[7, 4]], &|y| {
            comm.scatter(stream, x, y, 1)
        })?;
        verify("all_to_all", [&[1, 6, 5, 2], &[3, 8, 7, 4]], &|y| {
            comm.all_to_all(stream, x, y)
        })?;
        verify("broadcast", [b, b], &|y| {
            stream.copy(x, y)?;
            comm.broadcast(stream, y, 1)
        })?;
        verify("send", [&[0; 4], a], &|y| match rank {
            0 => comm.send(stream, x, 1),
            _ => comm.recv(stream, y, 0),
        })?;
        verify("send_recv", [b, a], &|y| {
            comm.send_recv(
                stream,
                &[SendRecv::send(x, 1 - rank), SendRecv::recv(y, 1 - rank)],
            )
        })?;
        verify("all_gather_v", [&[1, 5, 2, 7]; 2], &|y| {
            comm.all_gather_v(stream, &x.slice(..[1, 3][rank])?, y, &Splits::new([1, 3])?)
        })?;
        let uneven: [&[u8]; 2] = [&[1, 5, 2], &[6, 3, 8, 7, 4]];
        verify("all_to_all_v", uneven, &|y| {
            let sent = Splits::new([[1, 3], [2, 2]][rank])?;
            comm.all_to_all_v(stream, x, &sent, y, &Splits::new([[1, 2], [3, 2]][rank])?)
        })?;
        verify("all_to_all_vc", uneven, &|y| {
            comm.all_to_all_vc(stream, x, y, &CountMatrix::new(2, [1, 3, 2, 2])?)
        })
    }

    fn reduces(&self, op: ReduceOp, all: &[u8; 4]) -> Result<()> {
        let Self {
            comm,
            stream,
            input: x,
            ..
        } = self;
        self.verify("all_reduce", op, [all, all], |y| {
            comm.all_reduce(stream, x, y, op)
        })?;
        self.verify("reduce", op, [&[0; 4], all], |y| {
            comm.reduce(stream, x, y, op, 1)
        })?;
        self.verify("reduce_scatter", op, [&all[..2], &all[2..]], |y| {
            comm.reduce_scatter(stream, x, y, op)
        })?;
        self.verify("reduce_scatter_v", op, [&all[..1], &all[1..]], |y| {
            comm.reduce_scatter_v(stream, x, &Splits::new([1, 3])?, y, op)
        })
    }
}

pub fn check(cell: Cell) -> Result<()> {
    let ranks = hccl::spawn(2, |comm| {
        let comm = &comm;
        let stream = &comm.device().new_stream()?;
        for &data_type in DataType::ALL {
            let input = stream.upload(&encode(data_type, &INPUT[comm.rank()]))?;
            let input = input.cast_dyn(data_type)?;
            let rank = Rank {
                cell,
                comm,
                stream,
                data_type,
                input,
            };
            rank.moves()?;
            for (op, all) in &REDUCED {
                rank.reduces(*op, all)?;
            }
        }
        comm.barrier(stream)?;
        stream.synchronize()
    });
    ranks.map(drop)
}
