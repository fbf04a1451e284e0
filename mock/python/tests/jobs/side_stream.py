"""A side stream prepares what two ranks then all-reduce.

Usage: side_stream.py STORE_FILE wait|forget
"""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401


def run(rank, store_file, waits):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{store_file}", rank=rank, world_size=2)

    # torch_npu pads these outputs before anything has written them, and sends the shorter object
    # with an unwritten tail.
    parts = [torch.empty(3, device="npu") for _ in range(2)]
    dist.all_gather(parts, torch.ones(3, device="npu"))
    dist.all_gather_object([None, None], "x" * 50_000 * rank)

    # The allocator reuses this block once its own query has found the side stream's work over.
    side = torch.npu.Stream()
    borrowed = torch.ones(1000, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        borrowed.add_(1)
    borrowed.record_stream(side)
    address = borrowed.data_ptr()
    del borrowed
    while (x := torch.ones(1000, device="npu")).data_ptr() != address:
        del x
        time.sleep(0.01)

    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.add_(rank)
    if waits:
        torch.npu.current_stream().wait_stream(side)
    dist.all_reduce(x)
    assert x.sum().item() == 3000 or not waits
    torch.npu.synchronize()
    dist.destroy_process_group()


# A fork saves the second rank the import.
child = os.fork()
run(0 if child else 1, sys.argv[1], waits=sys.argv[2] == "wait")
if child:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
