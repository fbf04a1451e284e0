"""The mock's own C calls, as `cann/mock.h` declares them."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache

ACL = "libascendcl.so"


class Access(ctypes.Structure):
    """`hcclMockAccess`: a range of device memory that a kernel uses."""

    _fields_ = (
        ("addr", c_void_p),
        ("size", c_uint64),
        ("reads", c_uint32),
        ("writes", c_uint32),
    )


Kernel = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(c_void_p))

KERNEL_PARAMETERS = (c_void_p, c_char_p, POINTER(Access), c_uint32)
SIGNATURES = {
    "aclGetRecentErrMsg": (c_char_p, ()),
    "hcclMockDeclareKernel": (c_int32, (*KERNEL_PARAMETERS, POINTER(c_void_p))),
    "hcclMockDescribeFailure": (c_int32, (c_char_p,)),
    "hcclMockLaunchKernel": (c_int32, (*KERNEL_PARAMETERS, Kernel, c_void_p, c_void_p)),
    "hcclMockSetProcessFaults": (c_int32, (c_char_p,)),
    "hcclMockTraceMute": (None, (c_uint32,)),
}


def loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def is_mock_in_use() -> bool | None:
    """Whose ACL the process has loaded, or would load now. `None` if it would find none."""
    if acl := loaded(ACL) or loaded("libacl_rt.so"):
        return hasattr(acl, "hcclMockVersion")
    # The dynamic linker goes by the path that the process started with, whatever was set since.
    with open("/proc/self/environ", "rb") as file:
        variables = os.fsdecode(file.read()).split("\0")
    prefix = "LD_LIBRARY_PATH="
    paths = [it.removeprefix(prefix) for it in variables if it.startswith(prefix)]
    for folder in ":".join(paths).split(":"):
        if os.path.exists(os.path.join(folder, ACL)):
            return os.path.exists(os.path.join(folder, "libhccl_mock.so"))
    return None


def is_active() -> bool:
    """Whether this process runs on the mock, or would if it loaded CANN now. It loads nothing."""
    return bool(is_mock_in_use())


@cache
def library() -> ctypes.CDLL:
    """The ACL that this process uses, which must be the mock's."""
    if not is_active():
        raise RuntimeError(
            "this process does not run on the mock; start it with `hccl-mock exec -- COMMAND`, "
            "or call hccl_mock.activate() before `import torch`"
        )
    acl = ctypes.CDLL(ACL)
    for name, (result, parameters) in SIGNATURES.items():
        if not hasattr(acl, name):
            raise RuntimeError(
                f"the mock in use has no {name}, so it is older than this package; "
                "start the process with `hccl-mock exec -- COMMAND`"
            )
        function = getattr(acl, name)
        function.restype = result
        function.argtypes = parameters
    return acl


def check(code: int, error: type[Exception] = RuntimeError) -> None:
    """Raises `error`, with the mock's explanation, unless a call has succeeded."""
    if code != 0:
        message = library().aclGetRecentErrMsg() or b"a call to the mock failed"
        raise error(f"{message.decode(errors='replace').strip()} (code {code})")
