"""What only a new process can show: threads, forks, imports and the kernel cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

STEP = """
import os, sys, torch
from torchhw.optim import Adam
x = torch.ones(1_000_000)
x.grad = torch.ones_like(x)
optimizer = Adam([x], lr=0.25)
"""
OWN_RULE = """
import sys, torch
from torchhw.optim import RuleOptimizer
def factor():
    return int(sys.argv[1])
class Own(RuleOptimizer):
    def rule(x, g, *, lr=1.0):
        return x - factor() * lr * g
x = torch.zeros(1)
x.grad = torch.ones(1)
Own([x]).step()
print(-x.item())
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_torchs_thread_count_is_left_alone(python, threads):
    script = f"{STEP}torch.set_num_threads({threads}); optimizer.step(); optimizer.zero_grad()\n"
    report = "print(torch.get_num_threads(), x.unique().tolist(), 'torch._dynamo' in sys.modules)"
    assert (
        python("-c", script + report, env=os.environ | {"NUMBA_NUM_THREADS": "6"}).stdout
        == f"{threads} [0.75] False\n"
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("before", ["optimizer.step()", "x -= 0.25"])
def test_a_forked_child_can_step(python, before):
    fork = """
if not (child := os.fork()):
    optimizer.step()
    os._exit(0 if abs(x[-1].item() - 0.5) < 1e-6 else 1)
print(os.waitpid(child, 0)[1])
"""
    script = STEP + before + fork
    assert python("-c", script, timeout=60).stdout == "0\n"


def test_the_cache_is_shared_safely_and_never_stale(python):
    def run(factor):
        return float(python("-c", OWN_RULE, factor, env=os.environ | {"NUMBA_CACHE_DIR": "cache"}).stdout)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, [2, 2, 3])) == [2, 2, 3]
    stamps = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.kernel")}
    assert run(3) == 3
    assert len(stamps) > 2
    assert stamps == {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.kernel")}
    for path in stamps:
        path.write_bytes(path.read_bytes()[:100])
    assert run(2) == 2


def test_an_unwritable_cache_only_costs_time(python):
    Path("file").touch()
    assert python("-c", OWN_RULE, 2, env=os.environ | {"NUMBA_CACHE_DIR": "file/cache"}).stdout == "2.0\n"
