"""The mock's own operators, called by torch_npu, against PyTorch on the CPU."""

# `agree` calls each closure at once, so none outlives its loop.
# ruff: noqa: B023

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
TYPES = [*FLOATS, *INTEGERS, torch.bool]

# Each gives a view of the shape (2, 3, 4) of a tensor of 200 elements.
LAYOUTS = {
    "packed": lambda x: x[:24].view(2, 3, 4),
    "offset": lambda x: x[7:31].view(2, 3, 4),
    "permuted": lambda x: x[:24].view(4, 2, 3).permute(1, 2, 0),
    "gaps": lambda x: x[:200].view(4, 5, 10)[::2, 1:4, 1:9:2],
}
# These broadcast to that shape.
SMALLER = {
    "row": lambda x: x[3:7],
    "column": lambda x: x[:6:2].view(3, 1),
    "expanded": lambda x: x[:2].view(2, 1, 1).expand(2, 3, 4),
    "no axes": lambda x: x[5],
}

each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def sample(dtype, seed=0, low=-20):
    """Values that every type of the kind holds exactly. Floats have fractions."""
    generator = torch.Generator().manual_seed(seed)
    low = max(low, 0) if dtype in (torch.uint8, torch.bool) else low
    values = torch.randint(
        low, 2 if dtype == torch.bool else 21, (200,), generator=generator
    )
    return (values / 4 if dtype.is_floating_point else values).to(dtype)


def divisors(dtype):
    return sample(dtype, seed=2, low=1)


def agree(function, *tensors, exact=True):
    """Compares the result, and all of each argument's memory, so a stray write shows."""
    on_host = [tensor.clone() for tensor in tensors]
    on_device = [tensor.npu() for tensor in tensors]
    expected = function(*on_host)
    result = function(*on_device)
    assert result.is_npu
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    for ours, theirs in zip([result, *on_device], [expected, *on_host]):
        torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True, **tolerance)


def layout_pairs():
    return itertools.product(LAYOUTS.values(), (LAYOUTS | SMALLER).values())


@each_type
def test_fills(dtype):
    value = torch.tensor(3.0)
    for view in LAYOUTS.values():
        x = sample(dtype)
        agree(lambda x: view(x).zero_(), x)
        agree(lambda x: torch.ones_like(view(x)), x)
        for scalar in [0, 7, 2.75, True]:
            agree(lambda x: view(x).fill_(scalar), x)
        agree(lambda x, value: view(x).fill_(value), x, value)
    for shape in [(), (0,), (5,), (2, 1, 2, 3), (1, 2, 1, 2, 3), (2,) * 8]:
        for make in [torch.zeros, torch.ones]:
            agree(lambda x: make(shape, dtype=dtype, device=x.device), x)
        agree(lambda x: torch.full(shape, 1, dtype=dtype, device=x.device), x)


@each_type
def test_copy_and_cast(dtype):
    x = sample(dtype, low=0)
    for to, source in layout_pairs():
        agree(lambda x, y: to(x).copy_(source(y)), x, sample(dtype, seed=1))
    for other, view in itertools.product(TYPES, LAYOUTS.values()):
        agree(lambda x: view(x).to(other), x)
        agree(lambda x, y: view(y).copy_(x[:4]), x, sample(other))


def test_a_cast_rounds_to_even_and_keeps_special_values():
    x = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1e-7, 7e4, -0.0])
    x = torch.cat([x, torch.tensor([float("inf"), float("nan")])])
    for dtype in [torch.float16, torch.bfloat16, torch.bool]:
        agree(lambda x: x.to(dtype), x)


@each_type
@pytest.mark.parametrize("name", ["add", "mul", "div", "gt"])
def test_two_tensors(name, dtype):
    function = getattr(torch, name)
    x = sample(dtype)
    for left, right in layout_pairs():
        agree(lambda x, y: function(left(x), right(y)), x, divisors(dtype))
    agree(lambda x, y: function(x[:3].view(3, 1), y[:4]), x, divisors(dtype))
    agree(lambda x, y: function(x[:0].view(0, 1), y[:4]), x, divisors(dtype))
    for other in TYPES:
        agree(function, x, divisors(other))


@each_type
def test_two_tensors_in_place(dtype):
    functions = [operator.iadd, operator.imul]
    if dtype != torch.bool:
        functions.append(lambda x, y: x.add_(y, alpha=3))
        functions.append(lambda x, y: x.div_(y, rounding_mode="trunc"))
        functions.append(lambda x, y: x.div_(y, rounding_mode="floor"))
    if dtype.is_floating_point:
        functions.append(operator.itruediv)
    x, y = sample(dtype), divisors(dtype)
    for function, (left, right) in itertools.product(functions, layout_pairs()):
        agree(lambda x, y: function(left(x), right(y)), x, y)


@each_type
def test_a_tensor_and_a_scalar(dtype):
    x = sample(dtype)
    for view, scalar in itertools.product(LAYOUTS.values(), [3, 2.5, 0.1]):
        # The vendor rounds a scalar to a 16-bit type where PyTorch does not.
        exact = scalar != 0.1
        for function in [operator.add, operator.mul, operator.truediv]:
            agree(lambda x: function(view(x), scalar), x, exact=exact)
        in_place = []
        if dtype.is_floating_point:
            in_place = [operator.iadd, operator.imul, operator.itruediv]
        elif dtype != torch.bool and scalar == 3:
            in_place = [operator.iadd, operator.imul]
            in_place.append(lambda x, y: x.add_(y, alpha=2))
            in_place.append(lambda x, y: x.div_(y, rounding_mode="trunc"))
            in_place.append(lambda x, y: x.div_(y, rounding_mode="floor"))
        for function in in_place:
            agree(lambda x: function(view(x), scalar), x, exact=exact)


def test_64_bit_integers_stay_exact_and_wrap():
    x = torch.tensor([2**53 + 1, -(2**62) - 1, 2**63 - 1])
    agree(lambda x: x + 1, x)
    agree(lambda x: x * 3, x)
    agree(lambda x: x + 1 > x, x)
    agree(lambda x: x[:2].sum(), x)


@each_type
def test_sum(dtype):
    x = sample(dtype)
    for view in (LAYOUTS | {"expanded": SMALLER["expanded"]}).values():
        agree(lambda x: view(x).sum(), x)
        agree(lambda x: view(x).sum(1, dtype=torch.float32), x)
        for dim, keepdim in itertools.product(
            [0, -1, (0, 2), (2, 1, 0)], [False, True]
        ):
            agree(lambda x: view(x).sum(dim, keepdim), x)
    agree(lambda x: x[5].sum(), x)
    agree(lambda x: x[:0].view(3, 0).sum(1), x)
    agree(lambda x: x[:0].view(3, 0).sum(0), x)


@each_type
def test_cat(dtype):
    x, y = sample(dtype), sample(dtype, seed=1)
    for left, right in itertools.product(LAYOUTS.values(), repeat=2):
        for dim in [0, 1, -1]:
            agree(
                lambda x, y: torch.cat([left(x), right(y).narrow(dim, 1, 1)], dim), x, y
            )
    agree(lambda x: torch.cat([x[:0], x.view(2, 100), x[:0].view(2, 0)], 1), x)
    agree(lambda x: torch.cat([x[:0], x[:0]]), x)
    agree(lambda x: torch.cat(x.split(5)[::-1]), x)
    for other in TYPES:
        agree(lambda x, y: torch.cat([x, y]), x, sample(other))


@each_type
def test_pad(dtype):
    widths = [
        (0, 0),
        (0, 5),
        (2, 1, 0, 3),
        (1, 0, 0, 0, 0, 2),
        (-1, 2),
        (-1, -2, 2, -1),
    ]
    x = sample(dtype)
    for view, width, value in itertools.product(LAYOUTS.values(), widths, [0, 1]):
        agree(lambda x: F.pad(view(x), width, value=value), x)
    agree(lambda x: F.pad(x[:0].view(1, 0), (1, 2), value=1), x)
