//! Sub-groups, and a communicator that moves between streams.

use hccl::{Comm, Config, Error, ReduceOp, Result, Stream};

use super::{
    Case,
    case::{PART, data, total},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("groups/sub-group", sub_group),
    Case::on_ranks("groups/two-streams", two_streams),
];

/// Neighbours form a named pair, in reverse order, with a config of their own.
fn sub_group(world: &Comm, stream: &Stream) -> Result<()> {
    let first = world.rank() / 2 * 2;
    let members = Vec::from_iter((first..world.size().min(first + 2)).rev());
    let name = format!("selftest-{first}");
    let config = Config::new().with_name(&name).with_buffer_mb(16);
    let pair = world.sub_group(&members, &config)?;
    let pair = pair.ok_or_else(|| Error::other("a member got no communicator"))?;
    expect("the name", &[pair.name()?], [name])?;
    let x = stream.upload(&data(world.rank(), PART))?;
    let mut y = stream.zeros(members.len() * PART)?;
    pair.all_gather(stream, &x, &mut y)?;
    expect(
        "the members' data",
        &stream.download(&y)?,
        members.iter().flat_map(|&rank| data(rank, PART)),
    )?;
    pair.close()
}

/// The second call reads the first one's output, and only the communicator orders them.
fn two_streams(comm: &Comm, first: &Stream) -> Result<()> {
    let second = comm.device().new_stream()?;
    let x = first.upload(&data(comm.rank(), PART))?;
    let mut y = first.zeros(PART)?;
    let mut z = second.zeros(PART)?;
    comm.all_reduce(first, &x, &mut y, ReduceOp::Sum)?;
    comm.all_reduce(&second, &y, &mut z, ReduceOp::Max)?;
    expect(
        "the sum",
        &second.download(&z)?,
        (0..PART).map(|index| total(comm.size(), index)),
    )
}
