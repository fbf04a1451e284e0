"""The host fallback, against the same code on the CPU."""

import copy
import threading

import hccl_mock
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.fixture(scope="module", autouse=True)
def fallback():
    with hccl_mock.host_fallback():
        yield


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def changed(x, change):
    y = x.clone()
    change(y)
    return y


def into(x, shape):
    out = torch.zeros(shape, device=x.device)
    assert torch.exp(x, out=out) is out
    return out


def positions(x):
    return torch.arange(x.shape[0], device=x.device)


EXPRESSIONS = {
    "numbers": lambda x: (2 - x) * 3 / 7 + x**2 % 0.3,
    "promotion": lambda x: (x > 0) * 2 + x.int() / 3,
    "half": lambda x: x.half().sin() * 1.001,
    "bfloat16": lambda x: x.bfloat16().tanh(),
    "broadcast": lambda x: x[:, :1].maximum(x[0].expand(4, 6)),
    "strides": lambda x: x.t()[1::2].cumsum(1),
    "empty": lambda x: x[:0].cos().sum(0),
    "no dimension": lambda x: x[1, 2].exp() * torch.tensor(2.0),
    "several results": lambda x: (*x.topk(2), *x.sort(0), *x.max(1), x.argsort()),
    "shape from data": lambda x: (x[x > 0], x.nonzero(), x.round().unique()),
    "no tensor": lambda x: (x.equal(x), x.allclose(x + 1), x.mean().item()),
    "indices": lambda x: (x[[2, 0]], x[torch.tensor([1]), 2:], x[positions(x)]),
    "factories": lambda x: (torch.eye(3, device=x.device), torch.ones_like(x)),
    "conjugate": lambda x: torch.view_as_real((z := torch.complex(x, x.sin())).mH @ z),
    "lists": lambda x: (torch.stack([x, -x]), *torch._foreach_sqrt([x.abs(), x * x])),
    "where": lambda x: torch.where(x > 0, x, 0.5).masked_fill(x > 1, -1).tril(),
    "in place": lambda x: changed(x, lambda y: y[1:, ::2].mul_(3).clamp_(-1, 1)),
    "assignment": lambda x: changed(x, lambda y: y.__setitem__(y > 0, 7)),
    "out": lambda x: (into(x, (4, 6)), into(x, (0,))),
    "out is an input": lambda x: changed(x, lambda y: torch.sub(x * 3, y, out=y)),
    "out is strided": lambda x: changed(x, lambda y: torch.neg(x[:, 0], out=y[:, 1])),
    "copies": lambda x: changed(x, lambda y: torch._foreach_copy_([y], [-x.cpu()])),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_gives_the_cpu_s_result(name):
    x = sample(4, 6)
    got, expected = EXPRESSIONS[name](x.npu()), EXPRESSIONS[name](x)
    for leaf in got if isinstance(got, tuple) else [got]:
        assert not torch.is_tensor(leaf) or leaf.is_npu
    assert_close(to_cpu(got), expected)


def to_cpu(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, value)


def attend(x):
    heads = x.view(1, 2, 2, 6)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


# torch_npu has derivatives of its own for most of these.
DIFFERENTIABLE = {
    "matmul": lambda x: x.view(2, 2, 6) @ x.t(),
    "attention": attend,
    "softmax": lambda x: x.softmax(-1) * x,
    "gather": lambda x: x.gather(1, positions(x).view(4, 1)),
    "cross entropy": lambda x: F.cross_entropy(x, positions(x)),
    "logits": lambda x: F.binary_cross_entropy_with_logits(x, (x > 0).float()),
    "embedding": lambda x: F.embedding(positions(x) // 2, x),
    "activations": lambda x: F.silu(x) + F.gelu(x) + F.logsigmoid(x),
    "norms": lambda x: F.layer_norm(x, [6]) * F.rms_norm(x, [6]),
    "repeats": lambda x: x.repeat_interleave(2, 0),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_gradient_is_the_cpu_s(name):
    def run(x):
        y = DIFFERENTIABLE[name](x.requires_grad_())
        return y, torch.autograd.grad(y.sin().sum(), x)

    assert_close(to_cpu(run(sample(4, 6).npu())), run(sample(4, 6)))


def test_training_changes_weights_and_running_statistics_as_on_the_cpu():
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model.state_dict()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2))
    x = sample(2, 2, 6, 6)
    assert_close(to_cpu(train(copy.deepcopy(model).npu(), x.npu())), train(model, x))


def test_a_device_argument_wins_over_the_input_s_device():
    x = torch.ones(2, device="npu")
    for like in (torch.ones_like, torch.zeros_like, torch.rand_like):
        assert like(x, device="cpu").is_cpu
        assert like(x, device="npu:1").device.index == 1


def test_a_tensor_prints():
    x = torch.tensor([1.5, -2.0]).npu()
    assert repr(x) == "tensor([ 1.5000, -2.0000], device='npu:0')"


def test_random_numbers_follow_the_device_s_generator_and_leave_the_cpu_s():
    def draw():
        x = torch.randn(64, device="npu")
        return F.dropout(x + torch.rand_like(x)).cpu()

    torch.manual_seed(3)
    cpu_state = torch.get_rng_state()
    first, second = draw(), draw()
    assert not first.equal(second)
    assert torch.get_rng_state().equal(cpu_state)
    torch.npu.manual_seed(3)
    assert draw().equal(first)


def test_a_checkpoint_repeats_its_dropout():
    x = torch.ones(256, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert x.grad.cpu().equal(y.detach().cpu())
    assert set(y.tolist()) == {0, 2}


def test_autocast_and_the_default_device_apply():
    with torch.device("npu"), torch.autocast("npu", torch.bfloat16):
        y = torch.eye(2) @ torch.full((2, 2), 3.0)
    assert (y.dtype, y.is_npu, y.tolist()) == (torch.bfloat16, True, [[3, 3], [3, 3]])


def test_it_works_on_another_thread_and_another_device():
    x = torch.tensor([4.0, 9.0]).to("npu:1")
    results = []
    thread = threading.Thread(target=lambda: results.append(x.sqrt()))
    thread.start()
    thread.join()
    assert (results[0].device, results[0].tolist()) == (x.device, [2, 3])
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x: x - torch.ones(4), "same device.*cpu and npu:0"),
        (lambda x: x - x.cpu().to("npu:1"), "same device.*npu:0 and npu:1"),
        (lambda x: torch.tensor(1.0).sub_(x[0]), "same device"),
        (lambda x: F.embedding(torch.tensor([0]), x.view(2, 2)), "same device"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: x[1:].sub_(x[:-1]), "single memory location"),
        (lambda x: x.dot(x[:3]), "inconsistent tensor size"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    x = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match=message):
        mistake(x)
    assert (-x).tolist() == [-1] * 4


def test_a_graph_replays_operators_on_new_inputs():
    weight, x = sample(6, 3), torch.zeros(4, 6, device="npu")
    on_device, rows = weight.npu(), torch.tensor([2, 0]).npu()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = (x @ on_device).relu_().softmax(-1)[rows]
        with pytest.raises(RuntimeError, match="aten::nonzero waits for the device"):
            x.nonzero()
    for scale in (1, -2):
        x.copy_(sample(4, 6) * scale)
        graph.replay()
        # If it were still running, torch_npu's wait at exit would keep the GIL from it for ever.
        assert torch.npu.current_stream().query()
        expected = (sample(4, 6) * scale @ weight).relu().softmax(-1)[[2, 0]]
        assert_close(y.cpu(), expected)


def test_an_inner_block_leaves_it_enabled():
    with hccl_mock.host_fallback():
        hccl_mock.enable_host_fallback()
    assert torch.zeros(1, device="npu").cos().item() == 1
