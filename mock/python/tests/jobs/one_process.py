"""The program of test_one_process.py. Rust initialises ACL first, and stays open until exit."""

import hccl_mock

hccl_mock.activate()

import torch
from hccl_torch_example import Group

Group.from_env().close()
assert not torch.npu.is_initialized()
torch.npu.set_device(0)
assert torch.ones(2, device="npu").tolist() == [1, 1]

hccl_mock.enable_host_fallback()
group = Group.from_env()
x = torch.arange(3.0, device="npu").exp2()
group.all_reduce(x)
print(x)

# A side stream reads what the default one has written, and does not wait for it.
y = x.sqrt()
with torch.npu.stream(torch.npu.Stream()):
    y.neg()
torch.npu.synchronize()

side = torch.npu.Stream()
z = x.sin()
side.wait_stream(torch.npu.current_stream())
with torch.npu.stream(side):
    w = z.cos()
torch.npu.synchronize()

# Only the second reads what nothing has written. Each is large enough to get new memory.
drawn = torch.empty(24 << 20, dtype=torch.uint8, device="npu").random_()
shifted = torch.empty(24 << 20, dtype=torch.uint8, device="npu").sub_(1)

hccl_mock.disable_host_fallback()
try:
    x.cos().cpu()
except RuntimeError as error:
    print("without the fallback:", error)
