"""Replaces torch_npu's kernels for PyTorch's operators by ones that run on the host.

Kernels, unlike a dispatch mode, apply to all threads and leave the program's own modes alone. The
operators that torch_npu has no kernel for keep taking its own fallback, as they do on a device.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch_npu  # noqa: F401 - It registers the kernels that are replaced.

from ._host_operator import HostOperator

DEVICE = "PrivateUse1"
AUTOGRAD = "AutogradPrivateUse1"

# These stay torch_npu's, as do views. A name stands for all of its overloads.
KEPT = {
    # They allocate, copy or describe memory.
    "_copy_from",
    "_lazy_clone",
    "_local_scalar_dense",
    "_pin_memory",
    "_to_copy",
    "clone",
    "copy_",
    "empty",
    "empty_like",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "new_empty_strided",
    # The mock has them, and a process group uses them within collectives that must not block.
    "cat",
    "constant_pad_nd",
    "div_.Scalar",
    "fill_",
    "full",
    "ones",
    "ones_like",
    "zero_",
    "zeros",
    # Their CPU kernels give something other than plain tensors for the device.
    "_fused_sdp_choice",
    "_pack_padded_sequence",
    "_to_sparse",
    "quantize_per_channel",
    "quantize_per_tensor",
}
# It may copy between devices, so it becomes a loop over `copy_`.
GENERIC = {"_foreach_copy_"}

_lock = threading.Lock()
_kernels: torch.library.Library | None = None


def is_enabled() -> bool:
    return _kernels is not None


def enable() -> None:
    global _kernels
    with _lock, warnings.catch_warnings():
        if _kernels is not None:
            return
        warnings.filterwarnings(
            "ignore", "(?s).*Overriding a previously registered kernel"
        )
        kernels = torch.library.Library("aten", "IMPL")
        for op in operators_of_torch_npu():
            for key, kernel in replacements(op).items():
                kernels.impl(op, kernel, key, allow_override=True)
        _kernels = kernels


def disable() -> None:
    global _kernels
    with _lock:
        if _kernels is not None:
            _kernels._destroy()
        _kernels = None


def operators_of_torch_npu() -> Iterator[Any]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in sorted({*registered(DEVICE), *registered(AUTOGRAD)}):
        namespace, _, name = name.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or not KEPT.isdisjoint((base, name)):
            continue
        # torch_npu also registers kernels for names that this PyTorch does not have.
        op = getattr(getattr(torch.ops.aten, base, None), overload or "default", None)
        if op and not op.is_view and torch.Tag.inplace_view not in op.tags:
            yield op


def replacements(op: Any) -> dict[str, Callable[..., Any]]:
    def has(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    def pytorch_s(key: str) -> Callable[..., Any]:
        return partial(op._op_dk, getattr(torch._C.DispatchKey, key))

    if op._opname in GENERIC:
        return {DEVICE: pytorch_s("CompositeExplicitAutograd")}
    on_cpu = (
        "CPU",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    if any(map(has, on_cpu)):
        kernels: dict[str, Callable[..., Any]] = {DEVICE: HostOperator(op)}
        # torch_npu's own derivatives call its fused operators.
        if has(AUTOGRAD) and has("Autograd"):
            kernels[AUTOGRAD] = pytorch_s("Autograd")
        return kernels
    if has("CompositeImplicitAutograd"):
        return dict.fromkeys((DEVICE, AUTOGRAD), pytorch_s("CompositeImplicitAutograd"))
    return {}
