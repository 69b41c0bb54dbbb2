"""What `watch` adds to a small transformer's iteration: python scripts/benchmarks/watching.py [DEVICE]

Timing whole intervals would lose 1% in the noise. So a logged iteration and one between are each timed beside
an unwatched one, and then weighted by how often they occur.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from optimizers import Maker, finished
from timing import Row, duration, print_table, race
from training import transformer

from torchhw import optim
from torchhw.report import watch
from torchhw.report.watcher.hooks import EVERY_ELSEWHERE, EVERY_ON_THE_CPU

NEVER = 10**9


def overhead(job: str, make: Maker, device: str, rounds: int = 61) -> Row:
    model, draw = transformer()
    model.to(device)

    def iteration(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
        def run() -> None:
            model.zero_grad()
            model(draw(device=device)).square().mean().backward()
            optimizer.step()

        return finished(run, device)

    optimizers = {name: make(model.parameters()) for name in ("unwatched", "between", "logged")}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as watching:
        watching.enter_context(watch(model, optimizers["between"], folder, every=NEVER, start=1))
        watching.enter_context(watch(model, optimizers["logged"], folder, every=1))
        times = race({name: iteration(optimizer) for name, optimizer in optimizers.items()}, rounds)

    every = EVERY_ON_THE_CPU if device == "cpu" else EVERY_ELSEWHERE
    mean = (times["logged"] + (every - 1) * times["between"]) / every
    added, logging = mean / times["unwatched"] - 1, times["logged"] - times["unwatched"]
    note = f"{added:+.1%} in all; one step in {every} takes {duration(logging)} longer"
    return Row(job, mean, "unwatched", times["unwatched"], note)


def overheads(device: str) -> Iterator[Row]:
    yield overhead("transformer, AdamW", optim.AdamW, device)
    yield overhead("transformer, torch's fused AdamW", partial(torch.optim.AdamW, fused=True), device)


def main(device: str = "cpu") -> None:
    print_table("An iteration under `watch`, at its default interval", overheads(device))


if __name__ == "__main__":
    main(*sys.argv[1:])
