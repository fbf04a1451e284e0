"""The extension of examples/torch, on torch's tensors, streams and communicators."""

import ctypes
import importlib.util
import time
import weakref
from pathlib import Path

import hccl_mock
import pytest
import torch
import torch.distributed as dist
from hccl_torch_example import Group, KvCache

SECRET = "that of a test"


@pytest.fixture(scope="module")
def demo():
    path = Path(__file__).parents[4] / "examples/torch/demo.py"
    spec = importlib.util.spec_from_file_location("demo", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module", params=["ours", "torch's"])
def group(request):
    if request.param == "ours":
        group = Group.from_env()
    else:
        group = Group.from_torch(dist.group.WORLD)
    yield group
    group.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("op, reduce", [("sum", torch.sum), ("max", torch.amax)])
def test_it_reduces_a_view_in_place(group, rank, world_size, dtype, op, reduce):
    inputs = (torch.arange(world_size * 9).view(-1, 9) * 7 % 11).to(dtype)
    x = inputs[rank].npu()
    group.all_reduce(x[2:7], op)
    group.all_reduce(x[:0], op)
    expected = inputs[rank].clone()
    expected[2:7] = reduce(inputs[:, 2:7], 0)
    assert x.cpu().equal(expected)


@pytest.mark.parametrize("axes", [0, 4, 5])
def test_it_takes_each_plain_format(group, world_size, axes):
    x = torch.ones([2] * axes, device="npu")
    group.all_reduce(x)
    assert x.cpu().eq(world_size).all()


def test_it_does_not_overtake_torch_s_host_queue(group, world_size):
    x = torch.full((4,), 5.0, device="npu")
    group.all_reduce(x)
    torch.npu.synchronize()
    with hccl_mock.inject_faults("delay call=aclnnInplaceZero ms=300"):
        x.zero_()
        x.add_(1)
        group.all_reduce(x)
    assert x.tolist() == [world_size] * 4


def test_a_raw_stream_that_was_fetched_earlier_does_overtake_it():
    """This shows that the test above can fail."""
    x = torch.ones(4, dtype=torch.uint8).npu()
    raw = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
    memset = ctypes.CDLL("libascendcl.so").aclrtMemsetAsync
    size = ctypes.c_size_t(4)

    def overtakes(ms):
        with hccl_mock.inject_faults(f"delay call=aclnnInplaceZero ms={ms}"):
            x.zero_()
            assert memset(ctypes.c_void_p(x.data_ptr()), size, 7, size, raw) == 0
        return x.tolist() == [0] * 4

    # On a busy machine this thread may itself be held up for longer than a short delay.
    assert any(map(overtakes, (200, 2000, 20000)))


def test_it_queues_on_the_current_stream_and_keeps_its_tensors(group, rank, world_size):
    x = torch.zeros(4, device="npu")
    group.all_reduce(x)
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    store = dist.distributed_c10d._get_default_store()
    key = f"returned {store.add(f'calls of {rank}', 1)}"
    # Rank 0's calls must return before any other rank makes its own.
    if rank != 0:
        store.wait([key])
    with torch.npu.stream(side):
        x.fill_(2)
        group.all_reduce(x)
        dropped = torch.ones(4, device="npu")
        storage = weakref.ref(dropped.untyped_storage())
        group.all_reduce(dropped)
        del dropped
        assert rank != 0 or storage() is not None
        store.set(key, "")
        assert x.tolist() == [2 * world_size] * 4


def test_tensors_are_released_though_only_torch_waits(group):
    group.all_reduce(torch.ones(1 << 20, device="npu"))
    torch.npu.synchronize()
    before = torch.npu.memory_allocated()
    for _ in range(48):
        group.all_reduce(torch.ones(1 << 20, device="npu"))
        torch.npu.synchronize()
    deadline = time.monotonic() + 60
    while torch.npu.memory_allocated() - before > 96 << 20:
        assert time.monotonic() < deadline
        # The extension drops Python's objects when it is next called.
        with pytest.raises(ValueError):
            group.all_reduce(None)


def test_torch_s_graph_captures_it(group, world_size):
    x = torch.ones(4, device="npu")
    group.all_reduce(x)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.add_(1)
        group.all_reduce(x)
    graph.replay()
    graph.replay()
    n = world_size
    assert x.tolist() == [((n + 1) * n + 1) * n] * 4


@pytest.mark.parametrize(
    "tensor, clue",
    [
        (lambda: torch.ones(4), "on cpu"),
        (lambda: torch.ones(4, 4).npu().t(), "contiguous"),
        (lambda: torch.ones(4, dtype=torch.bool).npu(), "torch.bool"),
    ],
)
def test_a_tensor_that_it_cannot_take_is_refused(group, tensor, clue):
    with pytest.raises(ValueError, match=clue):
        group.all_reduce(tensor())


def test_torch_goes_on_after_all_that_is_ours_has_closed(world_size):
    device = torch.npu.current_device()
    for group in (Group.from_env(), Group.from_torch(dist.group.WORLD)):
        group.all_reduce(torch.ones(4, device="npu"))
        group.close()
    x = torch.ones(4, device="npu")
    dist.all_reduce(x)
    assert (x.tolist(), x.device.index) == ([world_size] * 4, device)


def test_the_demo_gets_its_results(demo):
    demo.all_reduce()
    demo.move_kv_blocks()


@pytest.fixture
def linked(demo, rank, world_size):
    """A cache, and a link to that of the neighbour."""
    kv = demo.aligned_zeros((2, 2, 4, 32), torch.float16)
    kv.copy_(blocks_of(rank))
    cache = KvCache(kv)
    listener = cache.listen("127.0.0.1:0", SECRET)
    addresses = [None] * world_size
    dist.all_gather_object(addresses, listener.address)
    link = listener.accept() if rank % 2 else cache.connect(addresses[rank + 1], SECRET)
    yield kv, link
    for it in (listener, cache):
        it.close()


def blocks_of(rank):
    return (torch.arange(512) + 512 * rank).view(2, 2, 4, 32).half()


def test_a_pull_follows_torch_s_queued_work(linked, rank):
    kv, link = linked
    expected = blocks_of(rank)
    if rank % 2:
        with hccl_mock.inject_faults("delay call=aclnnInplaceZero ms=300"):
            kv.zero_()
            link.pull([3, 0], [1, 2])
        expected.zero_()[:, :, [3, 0]] = blocks_of(rank - 1)[:, :, [1, 2]]
        link.notify(b"done")
    else:
        assert link.notification() == b"done"
    assert kv.cpu().equal(expected)
    link.close()


def test_a_broken_link_raises_and_leaves_torch_working(linked, rank, world_size):
    _, link = linked
    with pytest.raises(RuntimeError, match="is broken" if rank % 2 else "peer"):
        if rank % 2:
            with hccl_mock.inject_faults("break-link rank=0 peer=1"):
                link.pull([0], [0])
        else:
            link.notification()
    x = torch.ones(4, device="npu")
    dist.all_reduce(x)
    assert x.tolist() == [world_size] * 4


def test_a_misaligned_cache_is_refused_with_the_remedy(demo):
    kv = demo.aligned_zeros((3, 2, 4, 32), torch.float16)
    with pytest.raises(ValueError, match="2 MiB boundary.*From another allocator"):
        KvCache(kv[1:])
