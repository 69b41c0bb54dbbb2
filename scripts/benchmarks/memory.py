"""What `state_bits` and `step_in_backward` save, and what they cost.

    python scripts/benchmarks/memory.py                 peak memory and speed
    python scripts/benchmarks/memory.py TRAIN VALID     validation losses of pretraining on these texts

torchao and bitsandbytes are compared if they are installed.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from optimizers import MODELS, parameters
from small_transformer import Transformer, batches, characters, next_token_loss
from timing import Row, print_table, process, race
from torch import Tensor, nn

from torchhw import optim

LAYERS, WIDTH = 100, 1024
TRAINING = f"""
import sys, torch
from torchhw import optim
layers, dtype, make, in_backward = int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3], sys.argv[4]
model = torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}, False, dtype=dtype) for _ in range(layers)))
optimizer = (
    torch.optim.AdamW(model.parameters(), fused=True)
    if make == "torch"
    else optim.AdamW(model.parameters(), state_bits=int(make))
)
for _ in range(3):
    loss = model(torch.ones(1, {WIDTH}, dtype=dtype)).sum()
    if in_backward == "True":
        with optimizer.step_in_backward():
            loss.backward()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def peak_bytes(*choice: object) -> float:
    """How much the process's peak memory grows with each weight, from one large model to twice its depth."""
    depths = (1, LAYERS, 2 * LAYERS)  # the first run only compiles, which takes memory of its own
    _, small, large = (process([sys.executable, "-c", TRAINING, n, *choice], runs=1) for n in depths)
    return (large.megabytes - small.megabytes) * 2**20 / (LAYERS * WIDTH**2)


def print_memory() -> None:
    print("\n| weights | AdamW | bytes a weight | stepping in backward |\n|---|---|--:|--:|")
    for dtype in ("float32", "bfloat16"):
        print(f"| {dtype} | torch's fused | {peak_bytes(dtype, 'torch', False):.2f} | |")
        for bits in (32, 16, 8):
            figures = " | ".join(
                f"{peak_bytes(dtype, bits, in_backward):.2f}" for in_backward in (False, True)
            )
            print(f"| {dtype} | `state_bits={bits}` | {figures} |", flush=True)


def speeds() -> Iterator[Row]:
    others = {x: import_module(f"{x}.optim").AdamW8bit for x in ("torchao", "bitsandbytes") if find_spec(x)}
    for dtype in (torch.float32, torch.bfloat16):
        makers = {f"{bits} bits": partial(optim.AdamW, state_bits=bits) for bits in (32, 16, 8)}
        makers |= {"torch fused": partial(torch.optim.AdamW, fused=True)}
        for rounds, group in ((31, makers), (3, {"8 bits": makers["8 bits"], **others})):
            steps = {
                name: make(parameters(MODELS["40 million"], "cpu", dtype)).step
                for name, make in group.items()
            }
            times = race(steps, rounds)
            for ours in (name for name in times if name.endswith("bits")):
                for peer in (name for name in times if not name.endswith("bits")):
                    yield Row(f"{str(dtype).removeprefix('torch.')}, {ours}", times[ours], peer, times[peer])


def validation_loss(
    model: nn.Module, train: list[Tensor], valid: list[Tensor], lr: float, bits: int
) -> float:
    """After a warm-up and a linear decay. It is computed in float32, whatever the weights were trained in."""
    optimizer = optim.AdamW(model.parameters(), lr, state_bits=bits)
    steps = len(train)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: min(10 * (k + 1), steps - k) / steps)
    for batch in train:
        with optimizer.step_in_backward():
            next_token_loss(model, batch).backward()
        schedule.step()
    with torch.no_grad():
        return statistics.fmean(next_token_loss(model.float(), batch).item() for batch in valid)


def print_losses(
    title: str, start: Callable[[], nn.Module], draw: Callable, valid: list[Tensor], lr: float
) -> None:
    print(f"\n### {title}\n\n| weights | `state_bits` | mean of three seeds | each seed |\n|---|--:|--:|---|")
    choices = [
        (torch.float32, 32),
        (torch.float32, 16),
        (torch.float32, 8),
        (torch.bfloat16, 16),
        (torch.bfloat16, 8),
    ]
    for dtype, bits in choices:
        losses = []
        for seed in range(3):
            torch.manual_seed(seed)
            losses.append(validation_loss(start().to(dtype), draw(seed), valid, lr, bits))
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        name = str(dtype).removeprefix("torch.")
        print(f"| {name} | {bits} | {statistics.fmean(losses):.4f} | {each} |", flush=True)


def main(*texts: str) -> None:
    if not texts:
        print_memory()
        print_table("One step of AdamW on 40 million weights", speeds())
        return
    train, valid = map(characters, texts)
    print_losses("Pretraining", Transformer, partial(batches, train, 600), batches(valid, 30, 0), lr=5e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])
