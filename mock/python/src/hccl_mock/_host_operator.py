"""One PyTorch operator, run by its CPU kernel on device tensors."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map_only

from ._device_memory import CPU, Operand, borrow, capture

META = torch.device("meta")
# Batch norm writes these, though its schema does not say so.
UNDECLARED_WRITES = {"running_mean", "running_var"}
# The names of in-place operators that may be the first to write a tensor start with one of these.
OVERWRITING = (
    *("bernoulli_", "exponential_", "normal_", "random_", "uniform_", "rrelu_"),
    *("_foreach_zero_", "_index_put_impl_", "index_put_", "index_copy_", "index_fill_"),
    *("masked_fill_", "masked_scatter_", "put_", "scatter_", "_cum"),
)
# A device takes these from the CPU, as it does a list of indices and a tensor with no dimension.
MAY_BE_ON_CPU = {"input_lengths", "target_lengths", "scalars"}
# The shape or the result of these depends on the data, so a device makes the host wait for them.
WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_default_generator_lock = threading.Lock()


@dataclass(frozen=True)
class Input:
    """Stands in the arguments for an operand."""

    index: int


@dataclass(frozen=True)
class Out:
    """Stands in the arguments for an `out=` tensor, which the operator may resize."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class HostOperator:
    """A kernel for torch_npu's dispatch key."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.name = op.name()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names = (argument.name for argument in self.op._schema.arguments)
        arguments = dict(zip(names, args), **kwargs)
        # The program's default device and autocast were applied before this kernel.
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            device = self.device_of(arguments)
            with torch_npu.npu.device(device):
                return self.run(arguments, device)

    def device_of(self, arguments: dict[str, Any]) -> torch.device:
        """Refuses a mix of devices, as the device's own operators do."""
        devices = {
            leaf.device
            for argument in self.op._schema.arguments
            for leaf in tree_leaves(arguments.get(argument.name))
            if isinstance(leaf, torch.Tensor) and not is_taken_from_cpu(argument, leaf)
        }
        if len(devices) > 1:
            first, second, *_ = sorted(map(str, devices))
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two "
                f"devices, {first} and {second}! (in {self.name})"
            )
        device = devices.pop() if devices else arguments.get("device")
        if device is None or device.index is None:
            return torch.device("npu", torch_npu.npu.current_device())
        return device

    def run(self, arguments: dict[str, Any], device: torch.device) -> Any:
        stream = torch_npu.npu.current_stream()
        call, inputs, outs = HostCall.of(self.op, arguments)
        waits = device_waits(self.op, arguments)
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        is_captured = torch_npu.npu.is_current_stream_capturing()

        if is_captured and (waits or is_random):
            why = (
                "waits for the device" if waits else "draws random numbers on the host"
            )
            raise RuntimeError(f"{self.name} {why}, so a graph cannot capture it")
        if is_random:
            call.seed = next_seed(arguments.get("generator"), device)
        if is_captured:
            stand_ins = [operand.blank(META) for operand in call.operands]
        else:
            stand_ins = borrow(self.name, call.operands, stream, device_waits=waits)
        result, produced = call.run(stand_ins, META if is_captured else CPU)

        for out, value in zip(outs, produced):
            if out.shape != value.shape:
                out.resize_(value.shape)
        targets = outs + [
            torch.empty(value.shape, dtype=value.dtype, device=device)
            for value in produced[len(outs) :]
        ]
        written = [Operand.of(target, reads=False, writes=True) for target in targets]
        if is_captured:
            capture(self.name, call.operands + written, stream, call.replay)
        elif written:
            copy_all(borrow(self.name, written, stream), produced)

        on_device = dict(zip(map(id, stand_ins + produced), inputs + targets))
        return tree_map_only(torch.Tensor, lambda it: on_device[id(it)], result)


class HostCall:
    """An operator with its arguments. It holds no device tensor, so a graph may keep it."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.arguments: dict[str, Any] = {}
        self.operands: list[Operand] = []
        self.seed: int | None = None

    @classmethod
    def of(
        cls, op: Any, arguments: dict[str, Any]
    ) -> tuple["HostCall", list[torch.Tensor], list[torch.Tensor]]:
        """Also returns the tensor of each operand, and the `out=` tensors."""
        call = cls(op)
        inputs: list[torch.Tensor] = []
        outs: list[torch.Tensor] = []
        overwrites = op._opname.startswith(OVERWRITING)

        def replace(argument: Any, value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [replace(argument, item) for item in value]
            if is_number_for_tensor(op, argument, value):
                dtype = torch.result_type(inputs[0], value) if inputs else None
                return torch.tensor(value, dtype=dtype, device=CPU)
            if not isinstance(value, torch.Tensor):
                return value
            if value.is_cpu:
                return value.clone()
            if argument.is_out:
                outs.append(value)
                return Out(tuple(value.shape), value.dtype)
            writes = argument.is_write or (
                argument.name in UNDECLARED_WRITES and arguments.get("training", False)
            )
            reads = not (writes and overwrites)
            operand = Operand.of(value, reads=reads, writes=writes)
            call.operands.append(operand)
            inputs.append(value)
            return Input(len(inputs) - 1)

        for argument in op._schema.arguments:
            if argument.name in arguments:
                value = arguments[argument.name]
                call.arguments[argument.name] = replace(argument, value)
        return call, inputs, outs

    def run(
        self, inputs: list[torch.Tensor], device: torch.device
    ) -> tuple[Any, list[torch.Tensor]]:
        """Returns the result, and what must go to the device: the outs, then new tensors."""
        produced: list[torch.Tensor] = []

        def fill(value: Any) -> Any:
            if isinstance(value, list):
                return [fill(item) for item in value]
            if isinstance(value, Out):
                out = torch.empty(value.shape, dtype=value.dtype, device=device)
                produced.append(out)
                return out
            if isinstance(value, Input):
                return inputs[value.index]
            return device if isinstance(value, torch.device) else value

        arguments = {name: fill(value) for name, value in self.arguments.items()}
        result = self.op(**arguments) if self.seed is None else self.seeded(arguments)
        known = set(map(id, produced))
        if self.op._schema.is_mutable:
            known.update(map(id, inputs))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and id(leaf) not in known:
                produced.append(leaf)
        return result, produced

    def seeded(self, arguments: dict[str, Any]) -> Any:
        """Runs it on random numbers of its own, and leaves the CPU's as they were."""
        assert self.seed is not None
        if any(argument.name == "generator" for argument in self.op._schema.arguments):
            generator = torch.Generator(CPU).manual_seed(self.seed)
            return self.op(**arguments | {"generator": generator})
        with _default_generator_lock, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self.op(**arguments)

    def replay(self, views: list[torch.Tensor]) -> None:
        """`views` are the operands, and then where the produced tensors go."""
        count = len(self.operands)
        copy_all(views[count:], self.run(views[:count], CPU)[1])


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def device_waits(op: Any, arguments: dict[str, Any]) -> bool:
    if op._opname == "index":
        # It has the tag for the sake of masks.
        indices = (it for it in arguments["indices"] if it is not None)
        return any(it.dtype in (torch.bool, torch.uint8) for it in indices)
    return not WAITING_TAGS.isdisjoint(op.tags)


def is_taken_from_cpu(argument: Any, tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or argument.is_write:
        return False
    is_list = isinstance(argument.type, torch.ListType)
    is_indices = argument.name == "indices" and is_list
    return tensor.dim() == 0 or is_indices or argument.name in MAY_BE_ON_CPU


def is_number_for_tensor(op: Any, argument: Any, value: Any) -> bool:
    """PyTorch unwraps a number that was passed as a tensor, but few operators take it back."""
    return (
        isinstance(value, (int, float, complex))
        and isinstance(argument.type, torch.TensorType)
        and not torch._C._should_allow_numbers_as_tensors(op._opname)
    )


def next_seed(generator: torch.Generator | None, device: torch.device) -> int:
    """Advances the device's generator, so that seeding it or restoring its state repeats a draw."""
    generator = generator or torch_npu.npu.default_generators[device.index]
    if generator.device.type != device.type:
        raise RuntimeError(
            f"Expected a 'npu' device type for generator but found '{generator.device.type}'"
        )
    offset = generator.get_offset()
    # Philox counts in steps of four.
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset))
