"""Every rank of one torchrun job runs the tests of this folder, in the same order."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_npu  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def default_group():
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl", timeout=timedelta(seconds=120))
    yield
    dist.destroy_process_group()


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def world_size():
    return dist.get_world_size()
