"""What only a new process can show: threads, forks, imports and other processors."""

import os

import pytest

STEP = """
import os, sys, torch
from torchhw.optim import Adam
x = torch.ones(1_000_000)
x.grad = torch.ones_like(x)
optimizer = Adam([x], lr=0.25)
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


def test_two_python_threads_step_at_once_without_numbas_pool(python):
    script = """
import numba, torch
from concurrent.futures import ThreadPoolExecutor
from torchhw.optim import Adam
def train(_):
    x = torch.ones(1_000_000)
    x.grad = torch.ones_like(x)
    optimizer = Adam([x], lr=0.01)
    for _ in range(50):
        optimizer.step()
    return round(x.max().item(), 4)
torch.set_num_threads(2)
with ThreadPoolExecutor(2) as pool:
    print(*pool.map(train, range(2)), numba.np.ufunc.parallel._is_initialized)
"""
    done = python("-c", script, env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"})
    assert done.stdout == "0.5 0.5 False\n"


def test_float16_on_an_older_processor(python):
    script = (
        STEP.replace("1_000_000", "100, dtype=torch.float16") + "optimizer.step(); print(x.unique().item())"
    )
    assert python("-c", script, env=os.environ | {"NUMBA_CPU_NAME": "generic"}).stdout == "0.75\n"
