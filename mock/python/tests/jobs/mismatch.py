"""Two ranks all-reduce different counts, and then read the result."""

import os

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

rank = int(os.environ["RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
store = dist.distributed_c10d._get_default_store()
x = torch.ones(4 + 4 * rank, device="npu")
dist.all_reduce(x[:4])
try:
    dist.all_reduce(x)
    outcome = f"read {x.cpu().tolist()}"
except RuntimeError as error:
    outcome = f"raised {str(error)!r}"
os.write(1, f"rank {rank} {outcome}\n".encode())
# torchrun ends the other rank as soon as one has failed.
store.set(f"reported {rank}", "")
store.wait(["reported 0", "reported 1"])
