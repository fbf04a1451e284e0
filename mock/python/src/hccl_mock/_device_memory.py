"""Device tensors as CPU tensors, in the order of torch's current stream."""

from collections.abc import Callable, Sequence
from ctypes import Array, c_void_p
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
import torch_npu

from ._library import Access, Kernel, check, library

CPU = torch.device("cpu")

# A graph may be replayed until the process ends, so its kernels are kept until then.
_captured_kernels: list[Any] = []


@dataclass(frozen=True)
class Operand:
    """Where a device tensor lies. Unlike the tensor, it does not keep the memory."""

    storage: int
    storage_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool
    reads: bool
    writes: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, *, reads: bool, writes: bool) -> "Operand":
        storage = tensor.untyped_storage()
        place = (storage.data_ptr(), storage.nbytes(), int(tensor.storage_offset()))
        layout = (tuple(tensor.shape), tensor.stride(), tensor.dtype)
        return cls(*place, *layout, tensor.is_conj(), tensor.is_neg(), reads, writes)

    @property
    def start(self) -> int:
        """The first byte, within the storage."""
        return self.offset * self.dtype.itemsize

    def access(self) -> Access:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides))
        size = 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize
        if size and self.start + size > self.storage_bytes:
            raise RuntimeError(
                f"a tensor of shape {list(self.shape)} needs {self.start + size} bytes, "
                f"but its storage has {self.storage_bytes}"
            )
        return Access(self.storage + self.start, size, self.reads, self.writes)

    def blank(self, device: torch.device) -> torch.Tensor:
        """A new tensor of the same layout."""
        shape, strides = self.shape, self.strides
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=device)


def accesses(operands: Sequence[Operand]) -> Array[Access]:
    return (Access * len(operands))(*(operand.access() for operand in operands))


def host_views(operands: Sequence[Operand], addresses: Any) -> list[torch.Tensor]:
    """Operands of one storage share one here too, so that PyTorch finds their overlaps."""
    storages: dict[int, Any] = {}
    views = []
    for operand, address in zip(operands, addresses):
        if 0 in operand.shape:
            views.append(operand.blank(CPU))
            continue
        if operand.storage not in storages:
            storages[operand.storage] = torch._C._construct_storage_from_data_pointer(
                address - operand.start, CPU, operand.storage_bytes
            )
        view = torch.empty(0, dtype=operand.dtype, device=CPU)
        storage = storages[operand.storage]
        view.set_(storage, operand.offset, operand.shape, operand.strides)
        # Operators such as `mm` get a conjugate as a flag on the original's memory.
        torch._C._set_conj(view, operand.is_conj)
        torch._C._set_neg(view, operand.is_neg)
        views.append(view)
    return views


def borrow(
    name: str, operands: Sequence[Operand], stream: Any, *, device_waits: bool = False
) -> list[torch.Tensor]:
    """Waits for the stream, and returns views for a kernel's work on the calling thread."""
    count = len(operands)
    addresses = (c_void_p * max(count, 1))()
    # Reading `npu_stream` drains torch_npu's queue on the host.
    kernel = (stream.npu_stream, name.encode(), accesses(operands), count)
    check(library().hcclMockDeclareKernel(*kernel, addresses))
    if device_waits:
        stream.synchronize()
    else:
        wait_untraced(stream)
    return host_views(operands, addresses)


def wait_untraced(stream: Any) -> None:
    """A wait that the program would not make on a device. In a trace it would hide races."""
    library().hcclMockTraceMute(1)
    try:
        stream.synchronize()
    finally:
        library().hcclMockTraceMute(0)


@cache
def make_replays_block() -> None:
    """A captured kernel needs the GIL, and torch_npu holds that in some waits, such as at exit."""
    replay = torch_npu.npu.NPUGraph.replay

    @wraps(replay)
    def replay_and_wait(graph: Any) -> None:
        replay(graph)
        wait_untraced(torch_npu.npu.current_stream())

    torch_npu.npu.NPUGraph.replay = replay_and_wait


def capture(
    name: str,
    operands: Sequence[Operand],
    stream: Any,
    work: Callable[[list[torch.Tensor]], None],
) -> None:
    """Adds a kernel to the graph that is being captured. Each replay calls `work` with views."""
    mock = library()

    @Kernel
    def run(_: Any, addresses: Any) -> int:
        try:
            work(host_views(operands, addresses))
        except Exception as error:  # noqa: BLE001 - The stream's next wait reports it.
            mock.hcclMockDescribeFailure(str(error).encode())
            return 1
        return 0

    _captured_kernels.append(run)
    make_replays_block()
    kernel = (stream.npu_stream, name.encode(), accesses(operands), len(operands))
    check(mock.hcclMockLaunchKernel(*kernel, run, None, None))
