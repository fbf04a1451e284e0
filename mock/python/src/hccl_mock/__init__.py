"""A CPU mock of Huawei's CANN, on which torch_npu and other clients of HCCL run with no NPU.

Importing this changes nothing. A program runs on the mock only under `hccl-mock exec`, or after it
has called `activate`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ._faults import inject_faults
from ._install import activate, environment, install_dir
from ._library import is_active, library

__all__ = [
    "activate",
    "disable_host_fallback",
    "enable_host_fallback",
    "environment",
    "host_fallback",
    "inject_faults",
    "install_dir",
    "is_active",
]


def enable_host_fallback() -> None:
    """Runs the PyTorch operators that the mock lacks on the CPU, in all threads of this process.

    It imports torch and torch_npu. A second call does nothing.

    Raises:
        RuntimeError: the process does not run on the mock.
    """
    library()
    from . import _fallback

    _fallback.enable()


def disable_host_fallback() -> None:
    """Gives the operators back to torch_npu. No other thread may be running one."""
    if is_active():
        from . import _fallback

        _fallback.disable()


@contextmanager
def host_fallback() -> Iterator[None]:
    """Enables the host fallback for a `with` block, and then restores what was before."""
    library()
    from . import _fallback

    was_enabled = _fallback.is_enabled()
    _fallback.enable()
    try:
        yield
    finally:
        if not was_enabled:
            _fallback.disable()
