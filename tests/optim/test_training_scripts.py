"""Real models and training loops, beside the peer optimizer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchhw.optim import AdamW


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model, torch.randint(7, (8,))


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 2)), torch.randn(8, 5).double()),
    "cnn": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 3)).to(
            memory_format=torch.channels_last
        ),
        torch.randn(8, 3, 6, 6).double(),
    ),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True),
        torch.randn(8, 4, 8).double(),
    ),
    "tied and frozen": tied,
}


def train(model, optimizer, inputs, steps=10):
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for part in inputs.chunk(2):
            (model(part) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [param.detach() for param in model.parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_models_with_accumulation_and_clipping(make, peer, name):
    model, inputs = MODELS[name]()
    twin = copy.deepcopy(model.double())
    mine = train(model, make(model.named_parameters(), lr=0.01), inputs)
    assert_close(mine, train(twin, peer(twin.parameters(), lr=0.01), inputs))


def test_autocast(make, peer):
    model, inputs = nn.Linear(5, 2), torch.randn(8, 5)
    results = []
    for each, own in ((peer, copy.deepcopy(model)), (make, model)):
        with torch.autocast("cpu"):
            results.append(train(own, each(own.parameters(), lr=0.01), inputs, steps=1))
    assert_close(*results)


@pytest.mark.parametrize("whole_step", [False, True])
def test_torch_compile_does_not_recompile(backend, whole_step):
    torch.compiler.reset()
    model, inputs = nn.Linear(5, 2), torch.randn(8, 5)
    twin, graphs, counts = copy.deepcopy(model), [], set()

    def counting_backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    def run(own, compile_):
        optimizer = AdamW(own.parameters(), lr=0.01, max_grad_norm=1.0, backend=backend)
        forward = own if whole_step else compile_(own)

        def step():
            optimizer.zero_grad()
            forward(inputs).square().mean().backward()
            optimizer.step()

        step = compile_(step) if whole_step else step
        for number in range(12):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + number)
            step()
            counts.add(len(graphs))
        return list(own.parameters())

    assert_close(run(model, lambda f: torch.compile(f, backend=counting_backend)), run(twin, lambda f: f))
    assert graphs and len(counts) == 1


def test_accelerate(make, peer):
    from accelerate import Accelerator

    model, inputs = MODELS["mlp"]()
    twin = copy.deepcopy(model.double())
    model, optimizer = Accelerator(cpu=True).prepare(model, make(model.parameters(), lr=0.01))
    assert_close(train(model, optimizer, inputs), train(twin, peer(twin.parameters(), lr=0.01), inputs))


def test_a_compiled_function_may_change_the_step_size():
    torch.compiler.reset()
    x, y = torch.ones(2), torch.ones(2)
    x.grad = y.grad = torch.ones(2)
    mine, theirs = AdamW([x], lr=0.1), torch.optim.AdamW([y], lr=0.1)

    def step(optimizer):
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
        optimizer.step()

    for _ in range(3):
        torch.compile(step, backend="eager")(mine), step(theirs)
    assert_close(x, y)
    assert mine.state_dict()["param_groups"][0]["capturable"] is False
