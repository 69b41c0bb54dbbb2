"""The same seeded jobs on every device present: how far their results differ, and how fast each is."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw import lm
from torchhw.lm.sources import help_topics
from torchhw.optim import Adam
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.descent.textbook import mbgd
from torchhw.runtime.device_choice import present_devices, resolve_device

STEP_SIZES = (1_000, 100_000, 4_000_000)
_REPEATS = 3


class Target(NamedTuple):
    device: str
    backend: str = "auto"

    def __str__(self) -> str:
        return self.device if self.backend == "auto" else f"{self.device} (tensor back end)"


class Measurement(NamedTuple):
    job: str
    target: str
    seconds: float
    speed_ratio: float  # above 1 if faster than the CPU's default path
    largest_difference: float  # from that path's results


Run = Callable[[Callback], Tensor]  # a prepared job: only this part is timed
Job = Callable[[Target, int], Run]


def targets(device: str | None = None) -> list[Target]:
    """The CPU, then the given device or all the others. With no other, the CPU's second back end."""
    names = present_devices() if device is None else [str(resolve_device(device))]
    return [Target("cpu"), *([Target(name) for name in names if name != "cpu"] or [Target("cpu", "tensor")])]


def compare_devices(
    device: str | None = None, seed: int = 0, callback: Callback = silent
) -> list[Measurement]:
    """Each job runs once to warm up and draw its curve, then three more times by the clock."""
    jobs: dict[str, Job] = {f"10 Adam steps, {size:,} weights": partial(_adam, size) for size in STEP_SIZES}
    jobs |= {
        "dense language model": _dense,
        "sparse language model": _sparse,
        "mini-batch regression": _regression,
    }
    measurements, chosen = [], targets(device)
    for name, job in jobs.items():
        outcomes = [_measure(name, job, target, seed, callback) for target in chosen]
        for target, (seconds, result) in zip(chosen, outcomes):
            difference = float((result - outcomes[0][1]).abs().max())
            measurements.append(Measurement(name, str(target), seconds, outcomes[0][0] / seconds, difference))
    return measurements


def _measure(name: str, job: Job, target: Target, seed: int, callback: Callback) -> tuple[float, Tensor]:
    def report(progress: Progress) -> None:
        callback(Progress(str(target), progress.step, progress.total, {name: progress.values["loss"]}))

    def clock() -> float:
        if target.device != "cpu":
            torch.cuda.synchronize(target.device)
        return time.perf_counter()

    run = job(target, seed)
    result = run(report).detach().cpu().clone()
    times = []
    for _ in range(_REPEATS):
        start = clock()
        run(silent)
        times.append(clock() - start)
    return statistics.median(times), result


def _adam(size: int, target: Target, seed: int) -> Run:
    random = torch.Generator().manual_seed(seed)
    weights, gradient = torch.randn(2, size, generator=random).to(target.device).unbind()
    weights.grad = gradient
    optimizer = Adam([weights], backend=target.backend)

    def run(callback: Callback) -> Tensor:
        for step in range(1, 11):
            optimizer.step()
            if callback is not silent:
                callback(Progress("", step, 10, {"loss": float(weights @ gradient) / size}))
        return weights

    return run


def _dense(target: Target, seed: int) -> Run:
    counts = lm.Counts.of(help_topics("char"))

    def run(callback: Callback) -> Tensor:
        model = lm.LinearLM(counts.vocab_size, "concat", device=target.device)
        lm.train(model, counts, 200, optimizer_options={"backend": target.backend}, callback=callback)
        return model(counts.contexts.to(target.device)).softmax(-1)  # type: ignore[no-any-return]

    return run


def _sparse(target: Target, seed: int) -> Run:
    corpus = help_topics("word")

    def run(callback: Callback) -> Tensor:
        model = lm.fit(corpus, steps=30, device=target.device, backend=target.backend, callback=callback)
        return torch.from_numpy(model.module.log_probabilities(corpus.with_unknown())).exp()

    return run


def _regression(target: Target, seed: int) -> Run:
    random = np.random.default_rng(seed)
    X = random.normal(size=(20_000, 20))
    y = X @ random.normal(size=20) + random.normal(size=len(X))
    descent = partial(mbgd, X, y, 0.05, 5, 256, seed=seed, device=target.device, backend=target.backend)
    return lambda callback: torch.from_numpy(descent(callback=callback).weights)
