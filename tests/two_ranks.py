"""Run by test_distributed.py under torchrun. With arguments: that command, in which rank 1 dies."""

import copy
import os
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

from torchhw import InputError, lm
from torchhw.__main__ import main
from torchhw.lm.sources import random_source
from torchhw.lm.sparse.training import Problem
from torchhw.optim import LAMB, OPTIMIZERS, Adafactor, Adam, Momentum, Muon, RuleOptimizer
from torchhw.optim.engine.cpu import CpuStep
from torchhw.regression import Regressor, mbgd


def train(model, optimizer, inputs):
    for step in range(4):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        if step == 1 and not isinstance(optimizer, ZeroRedundancyOptimizer):
            optimizer.load_state_dict(optimizer.state_dict())
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


def check_optimizers():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()  # uneven and empty shards
    inputs = torch.randn(8, 4).double()
    own = inputs.chunk(2)[dist.get_rank()]
    for kind in OPTIMIZERS.values():
        alone, ddp, zero, sharded = (copy.deepcopy(start) for _ in range(4))
        expected = train(alone, kind(alone.parameters(), lr=0.05), inputs)
        ddp, zero = map(nn.parallel.DistributedDataParallel, (ddp, zero))
        assert_close(train(ddp, kind(ddp.parameters(), lr=0.05), own), expected)
        assert_close(train(zero, ZeroRedundancyOptimizer(zero.parameters(), kind, lr=0.05), own), expected)
        fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
        optimizer = kind(sharded.parameters(), lr=0.05)
        assert_close(train(sharded, optimizer, own), expected)
        buckets = optimizer._stepper.plans[0].buckets
        assert all(isinstance(bucket.inner.backend, CpuStep) for bucket, _ in buckets)


def check_clipping_and_the_average():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    inputs = torch.randn(8, 4).double()
    for backend in ("auto", "tensor", "eager"):
        alone, sharded = copy.deepcopy(start), copy.deepcopy(start)
        fully_shard(
            sharded, mesh=init_device_mesh("cpu", (2,))
        )  # the root stays gathered after a forward pass
        results = []
        for model, rows in ((alone, inputs), (sharded, inputs.chunk(2)[dist.get_rank()])):
            optimizer = Momentum(model.parameters(), 0.5, max_grad_norm=0.01, ema=0.5, backend=backend)
            weights = train(model, optimizer, rows)
            with torch.no_grad():
                before = model(inputs)
                with optimizer.averaged():
                    averaged = model(inputs)
                    saved = model.state_dict()
                    model(inputs)
                after = model(inputs)
            saved = {name: x.full_tensor() if model is sharded else x for name, x in saved.items()}
            results.append((weights, optimizer.grad_norm, before, averaged, after, saved))
        assert_close(*results)
        assert results[0][1] > 0.01
    with pytest.raises(InputError, match="only one rank"):
        ZeroRedundancyOptimizer(start.parameters(), Momentum, lr=0.1, max_grad_norm=1.0)


class Normalised(RuleOptimizer):
    @staticmethod
    def rule(x, g, m, *, lr):
        m = 0.5 * m + g / g.norm()
        return x - lr * m, m


def check_a_rule_that_looks_at_the_whole_tensor():
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    sharded, inputs = copy.deepcopy(alone), torch.randn(8, 4).double()
    fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
    pairs = ((alone, inputs), (sharded, inputs.chunk(2)[dist.get_rank()]))
    for kind in (Normalised, LAMB, Adafactor):
        assert_close(*(train(model, kind(model.parameters(), 0.1), rows) for model, rows in pairs))
    assert_close(*(train(model, Muon(model, 0.01), rows) for model, rows in pairs), rtol=0, atol=1e-3)


def check_fewer_bits_and_steps_in_backward():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(40, 15), nn.Tanh(), nn.Linear(15, 1))
    inputs = torch.randn(8, 40)
    own = inputs.chunk(2)[dist.get_rank()]

    def sharded(**options):
        model = copy.deepcopy(start)
        for module in (model[0], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        return model, Adam(model.parameters(), lr=0.01, ema=0.5, **options)

    expected = train(*sharded(), own)
    for options in ({"state_bits": 16}, {"state_bits": 8}, {"state_bits": 8, "backend": "eager"}):
        first, second = sharded(**options), sharded(**options)
        assert_close(train(*first, own), expected, rtol=0, atol=0.004)
        dcp.save(dict(zip("mo", get_state_dict(*first))), checkpoint_id="dcp")
        dcp.load(state := dict(zip("mo", get_state_dict(*second))), checkpoint_id="dcp")
        set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
        for _ in range(4):
            with second[1].step_in_backward():
                second[0](own).square().mean().backward()
        assert_close([x.full_tensor() for x in second[0].parameters()], train(*first, own), rtol=0, atol=0)
        sharded()[1].load_state_dict(first[1].state_dict())

    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(start).bfloat16())
    optimizer = Adam(ddp.parameters(), lr=0.01, state_bits=8)
    weights = train(ddp, optimizer, own.bfloat16())[0].detach().float()
    dist.broadcast(first_ranks := weights.clone(), 0)
    assert weights.equal(first_ranks)
    for options in (
        {},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ):
        ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(start), **options)
        with pytest.raises(InputError, match="DDP"), Adam(ddp.parameters()).step_in_backward():
            ddp(own).sum().backward()

    # Under FSDP2 a placeholder stops clipping, and gives way to a pass that accumulates.
    (first, ordinary), (second, optimizer) = sharded(), sharded()
    for _ in range(2):
        for model in (first, first, second):
            model(own).square().mean().backward()
        ordinary.step(), ordinary.zero_grad()
        with optimizer.step_in_backward():
            second(own).square().mean().backward()
    assert_close(*([x.full_tensor() for x in model.parameters()] for model in (first, second)))
    with pytest.raises(InputError, match="already stepped"):
        nn.utils.clip_grad_norm_(second.parameters(), 1.0)


def check_the_first_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for keeps_parameters in (False, True):
        layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model = FullyShardedDataParallel(
            layers, device_id=torch.device("cpu"), use_orig_params=keeps_parameters
        )
        with pytest.raises(InputError, match="FSDP2"):
            Muon(model)
        with pytest.raises(InputError, match="8 bits"):
            Adam(model.parameters(), state_bits=8)
        with pytest.raises(InputError, match="FSDP2"), Adam(model.parameters()).step_in_backward():
            pass


def check_sharded_language_models():
    """Each rank trains only its own pieces, and all end with the model of one process, bit for bit."""
    ids = np.random.default_rng(0).zipf(1.3, (300, 12)) % 90
    corpus = lm.Corpus.from_tokens(ids[:280])
    valid = lm.Corpus.from_tokens(ids[280:], corpus.with_unknown().vocabulary)
    flat = lm.Corpus.from_tokens(np.random.default_rng(0).integers(700, size=(3000, 100)))
    for text, options in [
        (corpus, {"prune": 1, "valid": valid}),
        (corpus, {"features": "ngram", "prune": 9, "recall": 9}),
        (corpus, {"features": "outer"}),
        (corpus, {"features": "onehot"}),
        (corpus, {"backend": "tensor"}),
        (lm.Corpus.from_text("a"), {}),
        (flat, {}),
    ]:
        seen = {"alone": [], "shared": []}
        for name, progress in seen.items():
            model = lm.fit(text, steps=6, distributed=name == "shared", callback=progress.append, **options)
            model.save(f"{name}{dist.get_rank()}")
        alone, shared = (load_file(f"{name}{dist.get_rank()}") for name in seen)
        for name in alone:
            tolerance = 1e-5 if "recall" in options else 0
            np.testing.assert_allclose(shared[name], alone[name], tolerance, tolerance, err_msg=name)
    assert seen["shared"][0].total < 0.6 * seen["alone"][0].total
    assert seen["shared"][-7:] == seen["alone"][-7:]
    with pytest.raises(InputError, match="same corpus"):
        lm.fit(lm.Corpus.from_text("a b" + " a" * dist.get_rank()), distributed=True)


def check_models():
    X = np.random.default_rng(0).normal(size=(41, 3))
    corpus = lm.Corpus.from_text("a b c\na c")
    jobs = [
        lambda **how: lm.train(lm.LinearLM(4, "concat", dtype=torch.float64), random_source(4), 20, **how),
        lambda **how: lm.train(
            lm.LinearLM(4, dtype=torch.float64), random_source(4), 20, batch_size=9, **how
        ),
        lambda **how: lm.fit(corpus, steps=5, **how).training_loss,
        lambda **how: lm.fit(corpus, steps=5, backend="tensor", **how).training_loss,
        lambda **how: lm.fit(corpus, "concat", steps=5, **how).training_loss,
        lambda **how: lm.fit(corpus, steps=5, dense=True, **how).training_loss,
        lambda **how: mbgd(X[:, 1:], X[:, 0], 0.1, 3, 8, drop_last=False, seed=0, **how).weights,
        lambda **how: Regressor(2, **how).fit(X[:, 1:], X[:, 0]).coef_,
    ]
    for job in jobs:
        np.testing.assert_allclose(job(distributed=True), job(), rtol=1e-5)


if sys.argv[1:]:
    if os.environ["RANK"] == "1":
        Problem.__init__ = lambda *_, **__: os._exit(9)
    main()
else:
    dist.init_process_group("gloo")
    check_optimizers()
    check_clipping_and_the_average()
    check_a_rule_that_looks_at_the_whole_tensor()
    check_fewer_bits_and_steps_in_backward()
    check_the_first_fsdp()
    check_models()
    check_sharded_language_models()
    print("all equal", flush=True)
    dist.barrier()
    dist.destroy_process_group()
