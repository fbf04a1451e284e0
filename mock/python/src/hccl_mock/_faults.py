"""Injecting faults."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ._library import check, library

# The faults of the open blocks, the innermost last.
_specs: list[bytes] = []


@contextmanager
def inject_faults(spec: str) -> Iterator[None]:
    """Injects faults, in the syntax of `HCCL_MOCK_FAULT`, for a `with` block.

    They apply to the whole process, also to the streams and groups that exist. Each rank enters
    the block for itself. An inner block replaces the faults of an outer one, which then start anew.

    Raises:
        ValueError: `spec` has a mistake, which the message names.
        RuntimeError: the process does not run on the mock.
    """
    if "\0" in spec:
        raise ValueError(f"the faults {spec!r} hold a null character")
    set_faults = library().hcclMockSetProcessFaults
    drain_host_queue()
    check(set_faults(spec.encode()), ValueError)
    _specs.append(spec.encode())
    try:
        yield
    except BaseException:
        # The block's own error says more than those that follow from it.
        with suppress(RuntimeError):
            drain_host_queue()
        raise
    else:
        drain_host_queue()
    finally:
        _specs.pop()
        check(set_faults(_specs[-1] if _specs else None))


def drain_host_queue() -> None:
    """Waits until torch_npu has made its queued C calls. It does not wait for the device."""
    torch_npu = sys.modules.get("torch_npu")
    if torch_npu and torch_npu.npu.is_initialized():
        _ = torch_npu.npu.current_stream().npu_stream
