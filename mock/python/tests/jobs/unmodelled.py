"""Prints what each use of something that the mock lacks raises."""

import multiprocessing
import os

import torch
import torch_npu  # noqa: F401


def missing_operator():
    torch.erf(torch.ones(3, device="npu")).cpu()


def missing_call():
    # torch_npu goes on after a "not supported" from the calls that this needs.
    torch.npu.memory._set_allocator_settings("expandable_segments:True")
    torch.empty(3, device="npu")


def report(case):
    try:
        case()
    except RuntimeError as error:
        os.write(1, f"{case.__name__} raised {str(error)!r}\n".encode())


# After a failed operator torch_npu takes no more, so each case has a process.
for case in [missing_operator, missing_call]:
    process = multiprocessing.get_context("fork").Process(target=report, args=[case])
    process.start()
    process.join()
