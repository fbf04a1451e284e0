"""Faults that are injected from Python."""

import hccl_mock
import pytest
import torch
import torch.distributed as dist


def test_memory_runs_out_only_within_the_block():
    def allocate():
        return torch.empty(40 << 20, dtype=torch.uint8, device="npu")

    torch.npu.empty_cache()
    with hccl_mock.inject_faults("oom"):
        with hccl_mock.inject_faults("jitter"):
            allocate()
        torch.npu.empty_cache()
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    allocate()


def test_a_delay_reaches_a_group_that_exists(world_size):
    x = torch.ones(4).npu()
    dist.all_reduce(x)
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    start.synchronize()
    with hccl_mock.inject_faults("link-delay ms=300"):
        dist.all_reduce(x)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 300
    assert x.tolist() == [world_size**2] * 4


@pytest.mark.parametrize("spec, clue", [("lose rnak=1", "rnak"), ("oom\0", "null")])
def test_a_mistake_in_the_text_is_named(spec, clue):
    with pytest.raises(ValueError, match=clue), hccl_mock.inject_faults(spec):
        pass
