"""A thread per rank, through ctypes, on the CANN in ASCEND_HOME_PATH."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from pathlib import Path

RANKS, COUNT = 3, 100
FP32, SUM, TO_DEVICE, TO_HOST = 4, 0, 1, 2
Values = c_float * COUNT
BYTES = c_size_t(ctypes.sizeof(Values))

lib64 = Path(os.environ["ASCEND_HOME_PATH"], "lib64")
# Loaded apart from each other, the libraries still share one state.
acl = ctypes.CDLL(str(lib64 / "libascendcl.so"))
hccl = ctypes.CDLL(str(lib64 / "libhccl.so"))
acl.aclGetRecentErrMsg.restype = ctypes.c_char_p


def check(code: int) -> None:
    if code != 0:
        raise RuntimeError(f"{code}: {acl.aclGetRecentErrMsg().decode()}")


def run(rank: int) -> tuple[list[float], str]:
    """Returns the sum over all ranks, and the error of a call on which they disagree."""
    stream, comm, buffer = c_void_p(), c_void_p(), c_void_p()
    values = Values(*(rank + i for i in range(COUNT)))
    check(acl.aclrtSetDevice(rank))
    check(acl.aclrtCreateStream(byref(stream)))
    check(hccl.HcclCommInitRootInfo(RANKS, root, rank, byref(comm)))
    check(acl.aclrtMalloc(byref(buffer), BYTES, 0))
    check(acl.aclrtMemcpy(buffer, BYTES, values, BYTES, TO_DEVICE))

    def all_reduce(count: int) -> None:
        check(
            hccl.HcclAllReduce(buffer, buffer, c_uint64(count), FP32, SUM, comm, stream)
        )
        check(acl.aclrtSynchronizeStreamWithTimeout(stream, 60_000))

    all_reduce(COUNT)
    check(acl.aclrtMemcpy(values, BYTES, buffer, BYTES, TO_HOST))
    try:
        all_reduce(COUNT - rank)
    except RuntimeError as error:
        return list(values), str(error)
    return list(values), "no error"


root = ctypes.create_string_buffer(4108)
check(acl.aclInit(None))
check(acl.aclrtSetDevice(0))
check(hccl.HcclGetRootInfo(root))
with ThreadPoolExecutor(RANKS) as threads:
    for sums, message in threads.map(run, range(RANKS)):
        assert sums == [0 + 1 + 2 + RANKS * i for i in range(COUNT)], sums
        assert "ranks disagree" in message, message
print(RANKS, "ranks agree")
