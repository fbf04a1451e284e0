"""Models on several ranks, against one process on the CPU."""

import copy

import hccl_mock
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

WIDTH, HEADS, VOCABULARY = 32, 4, 48


@pytest.fixture(scope="module", autouse=True)
def fallback():
    with hccl_mock.host_fallback():
        yield


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_ddp_has_the_weights_of_one_cpu_process_after_20_steps(rank, world_size):
    def network(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    reference = network(0)
    initial = copy.deepcopy(reference)
    size = 8 * world_size
    batches = [(torch.randn(size, 8), torch.randint(4, (size,))) for _ in range(20)]
    train(reference, batches)

    # Each rank starts from other weights, so DDP must also broadcast those of rank 0.
    model = network(rank).npu()
    shares = [[it.chunk(world_size)[rank].npu() for it in batch] for batch in batches]
    train(nn.parallel.DistributedDataParallel(model), shares)

    for name, expected in reference.state_dict().items():
        assert (expected - initial.state_dict()[name]).abs().max() > 1e-2
        assert_close(model.state_dict()[name].cpu(), expected, rtol=0, atol=1e-6)


def decoder(weights, tokens, reduce, gather):
    """One layer of a transformer. It works on whole weights, or on one rank's share of them."""
    x = F.embedding(tokens, weights["embedding"])
    normed = F.rms_norm(x, [WIDTH])
    q, k, v = (
        F.linear(normed, weights[name])
        .unflatten(1, (-1, WIDTH // HEADS))
        .transpose(0, 1)
        for name in "qkv"
    )
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + reduce(F.linear(attended.transpose(0, 1).flatten(1), weights["out"]))
    hidden = F.silu(F.linear(F.rms_norm(x, [WIDTH]), weights["up"]))
    x = x + reduce(F.linear(hidden, weights["down"]))
    return gather(F.linear(x[-1], weights["head"]))


def test_a_tensor_parallel_model_decodes_as_the_whole_one_does(rank, world_size):
    # Each weight's shape, and the dimension along which it is split.
    layout = dict.fromkeys("qkv", ((WIDTH, WIDTH), 0)) | {
        "out": ((WIDTH, WIDTH), 1),
        "up": ((2 * WIDTH, WIDTH), 0),
        "down": ((WIDTH, 2 * WIDTH), 1),
        "head": ((VOCABULARY, WIDTH), 0),
    }
    torch.manual_seed(1)
    whole = {name: torch.randn(shape) / 4 for name, (shape, _) in layout.items()}
    share = {
        name: whole[name].chunk(world_size, dim)[rank].contiguous().npu()
        for name, (_, dim) in layout.items()
    }
    whole["embedding"] = torch.randn(VOCABULARY, WIDTH)
    share["embedding"] = whole["embedding"].npu()

    def reduce(x):
        dist.all_reduce(x)
        return x

    def gather(x):
        logits = x.new_empty(VOCABULARY)
        dist.all_gather_into_tensor(logits, x)
        return logits

    tokens = torch.tensor([3, 1, 4])
    on_device = tokens.npu()
    for _ in range(5):
        expected = decoder(whole, tokens, torch.clone, torch.clone)
        logits = decoder(share, on_device, reduce, gather)
        assert_close(logits.cpu(), expected, rtol=1e-4, atol=1e-4)
        tokens = torch.cat([tokens, expected.argmax().view(1)])
        on_device = torch.cat([on_device, logits.argmax().view(1)])
    assert on_device.tolist() == tokens.tolist()
