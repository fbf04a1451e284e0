"""torch.distributed with the backend hccl, and no host fallback. The CPU gives the references."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

TYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.int32,
    torch.int64,
]
# torch_npu reduces these as int32.
CAST_TYPES = [torch.uint8, torch.bool]
REDUCTIONS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
}

each_type = pytest.mark.parametrize("dtype", TYPES + CAST_TYPES, ids=str)


def data(seed, shape=(3, 5), dtype=torch.float32):
    """What the rank with this number contributes. Its sums and products are exact."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 4, shape, generator=generator).to(dtype)


def total(ranks, shape=(3, 5), dtype=torch.float32, function=torch.add):
    return functools.reduce(function, (data(rank, shape, dtype) for rank in ranks))


def empty(shape=(3, 5), dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="npu")


def same(tensor, expected):
    torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)


@each_type
def test_all_reduce_and_reduce(rank, world_size, dtype):
    for name, function in REDUCTIONS.items():
        if (name, dtype) == ("PRODUCT", torch.bfloat16):
            continue  # HCCL lacks it.
        expected = total(range(world_size), dtype=dtype, function=function)
        x = data(rank, dtype=dtype).npu()
        dist.all_reduce(x, getattr(ReduceOp, name))
        same(x, expected)
        x = data(rank, dtype=dtype).npu()
        dist.reduce(x, 1, getattr(ReduceOp, name))
        if rank == 1:
            same(x, expected)


def test_averages(rank, world_size):
    shape = (world_size, 5)
    expected = total(range(world_size), shape) / world_size
    x = data(rank, shape).npu()
    part = empty((5,))
    dist.reduce_scatter(part, list(x.unbind()), ReduceOp.AVG)
    same(part, expected[rank])
    dist.all_reduce(x, ReduceOp.AVG)
    same(x, expected)


def test_deterministic_algorithms_can_be_asked_for(rank, world_size):
    torch.use_deterministic_algorithms(True)
    try:
        x = data(rank).npu() + 0
        dist.all_reduce(x)
        same(x, total(range(world_size)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_asynchronous_work(rank, world_size):
    tensors = [data(rank, (size,)).npu() for size in (1, 100, 100_000)]
    for work in [dist.all_reduce(x, async_op=True) for x in tensors]:
        work.wait()
    for x in tensors:
        same(x, total(range(world_size), x.shape))


@each_type
def test_broadcast(rank, dtype):
    x = data(rank, dtype=dtype).npu() if rank == 1 else empty(dtype=dtype)
    dist.broadcast(x, 1)
    same(x, data(1, dtype=dtype))


@each_type
def test_all_gather(rank, world_size, dtype):
    expected = [data(peer, dtype=dtype) for peer in range(world_size)]
    x = expected[rank].npu()
    joined = empty((3 * world_size, 5), dtype)
    dist.all_gather_into_tensor(joined, x)
    same(joined, torch.cat(expected))
    parts = [empty(dtype=dtype) for _ in expected]
    dist.all_gather(parts, x)
    for part, wanted in zip(parts, expected):
        same(part, wanted)


def test_uneven_all_gather_and_reduce_scatter(rank, world_size):
    shapes = [(peer + 1, 2) for peer in range(world_size)]
    parts = [empty(shape) for shape in shapes]
    dist.all_gather(parts, data(rank, shapes[rank]).npu())
    for peer, part in enumerate(parts):
        same(part, data(peer, shapes[peer]))
    mine = empty(shapes[rank])
    dist.reduce_scatter(mine, [data(rank, shape).npu() for shape in shapes])
    same(mine, total(range(world_size), shapes[rank]))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_reduce_scatter(rank, world_size, dtype):
    shape = (world_size, 5)
    x = data(rank, shape, dtype).npu()
    expected = total(range(world_size), shape, dtype)[rank]
    part = empty((5,), dtype)
    dist.reduce_scatter_tensor(part, x.flatten())
    same(part, expected)
    part = empty((5,), dtype)
    dist.reduce_scatter(part, list(x.unbind()))
    same(part, expected)


@each_type
def test_gather_and_scatter(rank, world_size, dtype):
    expected = [data(peer, dtype=dtype) for peer in range(world_size)]
    parts = [empty(dtype=dtype) for _ in expected] if rank == 1 else None
    dist.gather(expected[rank].npu(), parts, dst=1)
    if rank == 1:
        same(torch.cat(parts), torch.cat(expected))
    mine = empty(dtype=dtype)
    dist.scatter(mine, parts, src=1)
    same(mine, expected[rank])


@each_type
def test_all_to_all(rank, world_size, dtype):
    peers = range(world_size)
    shape = (world_size, 5)
    received = empty(shape, dtype)
    dist.all_to_all_single(received, data(rank, shape, dtype).npu())
    same(received, torch.stack([data(peer, shape, dtype)[rank] for peer in peers]))

    def message(source, target):
        return data(source * world_size + target, (1 + source + 2 * target,), dtype)

    sent = [message(rank, peer) for peer in peers]
    expected = [message(peer, rank) for peer in peers]
    sizes = [[len(part) for part in parts] for parts in (expected, sent)]
    received = empty((sum(sizes[0]),), dtype)
    dist.all_to_all_single(received, torch.cat(sent).npu(), *sizes)
    same(received, torch.cat(expected))
    parts = [empty(part.shape, dtype) for part in expected]
    dist.all_to_all(parts, [part.npu() for part in sent])
    same(torch.cat(parts), torch.cat(expected))


def test_coalesced_calls(rank, world_size):
    shapes = [(2,), (3, 5)]
    tensors = [data(rank, shape).npu() for shape in shapes]
    with dist._coalescing_manager():
        for x in tensors:
            dist.all_reduce(x)
    for x, shape in zip(tensors, shapes):
        same(x, total(range(world_size), shape))


def test_objects(rank, world_size):
    expected = [
        {"rank": peer, "text": "昇腾" * 300 * peer} for peer in range(world_size)
    ]
    gathered = [None] * world_size
    dist.all_gather_object(gathered, expected[rank])
    assert gathered == expected
    gathered = [None] * world_size if rank == 1 else None
    dist.gather_object(expected[rank], gathered, dst=1)
    assert gathered == (expected if rank == 1 else None)
    objects = list(expected) if rank == 1 else [None] * world_size
    dist.broadcast_object_list(objects, src=1)
    assert objects == expected
    mine = [None]
    dist.scatter_object_list(mine, expected if rank == 1 else None, src=1)
    assert mine == [expected[rank]]
    if rank == 0:
        dist.send_object_list(expected, dst=1)
    elif rank == 1:
        objects = [None] * world_size
        dist.recv_object_list(objects, src=0)
        assert objects == expected


def test_no_rank_leaves_a_barrier_before_all_have_come(world_size):
    store = dist.distributed_c10d._get_default_store()
    for lap in range(5):
        store.add(f"arrived {lap}", 1)
        dist.barrier()
        assert store.add(f"arrived {lap}", 0) == world_size


def test_send_and_receive(rank, world_size):
    x = empty()
    if rank % 2 == 0:
        dist.send(data(rank).npu(), rank + 1)
        dist.irecv(x, rank + 1).wait()
    else:
        dist.recv(x, rank - 1)
        dist.isend(data(rank).npu(), rank - 1).wait()
    same(x, data(rank ^ 1))

    before, after = (rank - 1) % world_size, (rank + 1) % world_size
    ring = [
        dist.P2POp(dist.isend, data(rank + 10).npu(), after),
        dist.P2POp(dist.irecv, x, before),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(x, data(before + 10))


def test_a_batch_may_include_its_own_rank(rank, world_size):
    peers = range(world_size)
    received = [empty() for _ in peers]
    batch = [dist.P2POp(dist.irecv, received[peer], peer) for peer in peers]
    batch += [dist.P2POp(dist.isend, data(rank + peer).npu(), peer) for peer in peers]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    for peer in peers:
        same(received[peer], data(peer + rank))


def test_sub_groups(rank, world_size):
    members = [list(range(first, world_size, 2)) for first in (0, 1)]
    group = [dist.new_group(ranks) for ranks in members][rank % 2]
    mine = members[rank % 2]
    x = data(rank).npu()
    dist.all_reduce(x, group=group)
    same(x, total(mine))
    x = data(rank).npu()
    dist.broadcast(x, mine[-1], group=group)
    same(x, data(mine[-1]))
    dist.barrier(group)
    dist.destroy_process_group(group)


def test_streams_and_events(rank, world_size):
    side = torch.npu.Stream()
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    source = data(rank, (1000,)).pin_memory()
    result = torch.empty(1000).pin_memory()
    x = empty((1000,))
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        start.record()
        x.copy_(source, non_blocking=True)
        dist.all_reduce(x)
        reduced = side.record_event()
    torch.npu.current_stream().wait_event(reduced)
    result.copy_(x.add_(1), non_blocking=True)
    end.record()
    end.synchronize()
    assert end.query() and side.query() and start.elapsed_time(end) > 0
    same(result, total(range(world_size), (1000,)) + 1)


def test_a_graph_replays_operators_and_collectives(rank, world_size):
    x = data(rank).npu()
    dist.all_reduce(x)
    gathered = empty((3 * world_size, 5))
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x + 1
        dist.all_reduce(y)
        dist.all_gather_into_tensor(gathered, y * rank)
    for lap in range(3):
        x.copy_(data(rank + lap))
        graph.replay()
        summed = total(range(lap, lap + world_size)) + world_size
        same(gathered, torch.cat([summed * peer for peer in range(world_size)]))
