"""Calls the Rust extension from a torch_npu job, and fails on a wrong result.

pip install ./examples/torch
torchrun --nproc-per-node 2 examples/torch/demo.py
"""

import math
import os
import secrets

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from hccl_torch_example import Group, KvCache

HUGE_PAGE = 2 << 20
LAYERS, BLOCKS, BLOCK = 2, 8, (16, 4, 8)


def aligned_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Registered memory must start on a huge page, which torch does not promise."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.zeros(size + HUGE_PAGE, dtype=torch.uint8, device="npu")
    start = -memory.data_ptr() % HUGE_PAGE
    return memory[start : start + size].view(dtype).view(shape)


def all_reduce() -> None:
    group = Group.from_torch(dist.group.WORLD)
    size = dist.get_world_size()
    x = torch.full((1024,), dist.get_rank() + 1.0, device="npu")
    group.all_reduce(x)
    assert x.tolist() == [size * (size + 1) / 2] * 1024
    group.close()


def move_kv_blocks() -> None:
    """Each even rank fills two blocks, and pushes them to the next rank."""
    rank = dist.get_rank()
    is_prefill = rank % 2 == 0
    kv = aligned_zeros((LAYERS, 2, BLOCKS, *BLOCK), torch.bfloat16)
    cache = KvCache(kv)

    if is_prefill:
        invitation = ["", ""]
        dist.recv_object_list(invitation, src=rank + 1)
        link = cache.connect(*invitation)
        kv[:, :, 0].fill_(rank + 1)
        kv[:, :, 1].fill_(rank + 2)
        link.push([0, 1], [5, 2])
        link.notify(b"request 17")
    else:
        secret = secrets.token_hex()
        listener = cache.listen("127.0.0.1:0", secret)
        # The peer must not write before the zeros are there.
        torch.npu.synchronize()
        dist.send_object_list([listener.address, secret], dst=rank - 1)
        link = listener.accept()
        assert link.notification() == b"request 17"
        expected = torch.zeros(kv.shape, dtype=kv.dtype)
        expected[:, :, 5] = rank
        expected[:, :, 2] = rank + 1
        assert kv.cpu().equal(expected)
    link.close()


def main() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) % 2:
        raise SystemExit("start an even number of ranks, with torchrun")
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    all_reduce()
    move_kv_blocks()
    print(f"rank {dist.get_rank()}: the sum and the blocks are right")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
