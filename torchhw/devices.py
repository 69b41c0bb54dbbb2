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
from torchhw.regression import mbgd
from torchhw.runtime.device_choice import present_devices, resolve_device

__all__ = ["Measurement", "compare_devices"]

_WEIGHT_COUNTS = (1_000, 100_000, 4_000_000)  # from all overhead to all memory traffic
_ADAM_STEPS = 10
_TIMED_RUNS = 3


class Target(NamedTuple):
    """Where a job runs."""

    device: str
    backend: str = "auto"

    def __str__(self) -> str:
        return self.device if self.backend == "auto" else f"{self.device} (tensor back end)"


class Measurement(NamedTuple):
    """One job on one device, beside the same job on the CPU.

    Attributes:
        job: What was run.
        target: The device, and the optimizer's back end if that is not the default.
        seconds: The median time of three runs.
        speed_ratio: The CPU's time over this one, so above 1 is faster.
        largest_difference: The greatest absolute difference from the CPU's result: among the weights, or for
            a language model among the probabilities.

    Example:
        >>> from torchhw.devices import Measurement
        >>> row = Measurement("a job", "cuda:0", seconds=0.1, speed_ratio=2.0, largest_difference=1e-7)
        >>> f"{row.target} has {row.speed_ratio:g} times the CPU's speed"
        "cuda:0 has 2 times the CPU's speed"
    """

    job: str
    target: str
    seconds: float
    speed_ratio: float
    largest_difference: float


class _Outcome(NamedTuple):
    seconds: float
    result: Tensor  # on the CPU


Run = Callable[[Callback], Tensor]  # a prepared job: only this part is timed
Job = Callable[[Target, int], Run]  # prepares itself for a target, from a seed


def compare_devices(
    device: str | None = None, seed: int = 0, callback: Callback = silent
) -> list[Measurement]:
    """Run the same seeded jobs on the CPU and on other devices, and compare their speed and their results.

    The jobs are Adam steps at three sizes, a dense and a sparse language model, and mini-batch regression.
    Each runs once to warm up and give its result, then three more times by the clock. With only a CPU, its
    compiled kernels are compared with the tensor operations that other devices run.

    Args:
        device: The one device to compare with the CPU. By default every one present.
        seed: Seeds the jobs' data.
        callback: Is given each job's loss during its first run, with the device as the run's name.

    Returns:
        A `Measurement` for each job and device, by job, with the CPU first.

    Raises:
        InputError: The device is absent.

    Example:
        >>> from torchhw.devices import compare_devices
        >>> rows = compare_devices("cpu")
        >>> [row.target for row in rows if row.job == "mini-batch regression"]
        ['cpu', 'cpu (tensor back end)']
    """
    chosen = targets(device)
    measurements = []
    for name, job in _jobs().items():
        outcomes = [_measure(name, job, target, seed, callback) for target in chosen]
        on_cpu = outcomes[0]
        for target, outcome in zip(chosen, outcomes):
            speed_ratio = on_cpu.seconds / outcome.seconds
            difference = float((outcome.result - on_cpu.result).abs().max())
            measurements.append(Measurement(name, str(target), outcome.seconds, speed_ratio, difference))
    return measurements


def targets(device: str | None = None) -> list[Target]:
    """The CPU, then the given device or all the others. With no other, the CPU's second back end."""
    names = present_devices() if device is None else [str(resolve_device(device))]
    others = [Target(name) for name in names if name != "cpu"]
    return [Target("cpu"), *(others or [Target("cpu", "tensor")])]


def _measure(name: str, job: Job, target: Target, seed: int, callback: Callback) -> _Outcome:
    def report(progress: Progress) -> None:
        callback(Progress(str(target), progress.step, progress.total, {name: progress.values["loss"]}))

    run = job(target, seed)
    result = run(report).detach().cpu().clone()  # a copy, since the timed runs may go on changing it
    times = []
    for _ in range(_TIMED_RUNS):
        start = _clock(target.device)
        run(silent)
        times.append(_clock(target.device) - start)
    return _Outcome(statistics.median(times), result)


def _clock(device: str) -> float:
    """The time once the device has done all that it was given."""
    if device != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _jobs() -> dict[str, Job]:
    return {
        **{f"{_ADAM_STEPS} Adam steps, {size:,} weights": partial(_adam, size) for size in _WEIGHT_COUNTS},
        "dense language model": _dense,
        "sparse language model": _sparse,
        "mini-batch regression": _regression,
    }


def _adam(size: int, target: Target, seed: int) -> Run:
    # Drawn on the CPU, since each device's generator gives numbers of its own.
    random = torch.Generator("cpu").manual_seed(seed)
    weights, gradient = torch.randn(2, size, generator=random, device="cpu").to(target.device).unbind()
    weights.grad = gradient
    optimizer = Adam([weights], backend=target.backend)

    def run(callback: Callback) -> Tensor:
        for step in range(1, _ADAM_STEPS + 1):
            optimizer.step()
            if callback is not silent:  # reading the loss waits for the device
                callback(Progress("", step, _ADAM_STEPS, {"loss": float(weights @ gradient) / size}))
        return weights

    return run


def _dense(target: Target, seed: int) -> Run:
    counts = lm.Counts.of(help_topics("char"))

    def run(callback: Callback) -> Tensor:
        model = lm.LinearLM(counts.vocab_size, "concat", device=target.device)
        lm.train(model, counts, steps=200, optimizer_options={"backend": target.backend}, callback=callback)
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
    descend = partial(mbgd, X, y, lr=0.05, epochs=5, batch_size=256, seed=seed)

    def run(callback: Callback) -> Tensor:
        fit = descend(device=target.device, backend=target.backend, callback=callback)
        return torch.from_numpy(fit.weights)

    return run
