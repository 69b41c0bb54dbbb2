"""The same training on every device present: how far the results differ, and how fast each is."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor, nn

from torchhw import lm
from torchhw.errors import InputError, require_count
from torchhw.experiments.across_devices import TIMED_RUNS, DeviceComparison, DeviceRun, Placement, compare_on
from torchhw.experiments.racing import step_sizes_of
from torchhw.experiments.replicas import Loss, Task
from torchhw.lm.sources import help_topics
from torchhw.optim import Adam
from torchhw.optim.spec import OptimizerLike, OptimizerSpec
from torchhw.progress import PIECES, Callback, Progress, silent
from torchhw.regression import mbgd
from torchhw.runtime.device_choice import present_devices, resolve_device

__all__ = ["DeviceComparison", "DeviceRun", "Measurement", "compare_devices"]

_WEIGHT_COUNTS = (1_000, 100_000, 4_000_000)  # overhead limits the first, and memory the last
_ADAM_STEPS = 10
_LARGEST_SEED = 2**64 - 1  # torch takes no larger seed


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


Run = Callable[[Callback], Tensor]  # runs a prepared job; only this part is timed
Job = Callable[[Placement, int], Run]  # prepares a job for a target and a seed


@overload
def compare_devices(
    device: str | None = None, seed: int = 0, callback: Callback = silent
) -> list[Measurement]: ...
@overload
def compare_devices(
    device: str | None = None,
    seed: int = 0,
    callback: Callback = silent,
    *,
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Any],
    steps: int = 20,
    optimizer: OptimizerLike = "adam",
    lr: float = 1e-3,
) -> DeviceComparison: ...
def compare_devices(
    device: str | None = None,
    seed: int = 0,
    callback: Callback = silent,
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
    batches: Iterable[Any] | None = None,
    steps: int = 20,
    optimizer: OptimizerLike = "adam",
    lr: float = 1e-3,
) -> list[Measurement] | DeviceComparison:
    """Run the same training on the CPU and on other devices, and compare their speed and their results.

    If you give a model, copies of it are trained, and the model stays as it was. Otherwise built-in jobs are
    run: Adam steps at three sizes, a dense and a sparse language model, and mini-batch regression. Each job
    runs once to warm up and give its result, and is then timed three times. If there is only a CPU, its
    compiled kernels are compared with the tensor operations that other devices run.

    Every device draws random numbers of its own. So a model's dropout layers are off in the first run, which
    measures the drift, and on in the timed ones.

    Args:
        device: The one device to compare with the CPU. By default every one present.
        seed: Seeds the jobs' data, or the random numbers that a model and its batches draw on the CPU.
        callback: Is given each loss of the first run, and a model's drift, with the device as the run's name.
        model: A model of your own, on any device.
        loss: `loss(model, batch)` gives one number as a tensor, on the device of its arguments.
        batches: As for `race`. Their tensors, in tuples, lists or dicts, are moved to each device beforehand.
        steps: How many steps the model takes.
        optimizer: What trains it: a name, an optimizer class or a `functools.partial`, as for `race`.
        lr: Its step size.

    Returns:
        For a model, a `DeviceComparison`, with `runs` and `plot()`. Otherwise a `Measurement` for each job
        and device, by job. The CPU comes first.

    Raises:
        InputError: The device is absent, or the model, loss or batches are ones that `race` refuses.

    Example:
        >>> from torchhw.devices import compare_devices
        >>> rows = compare_devices("cpu")
        >>> [row.target for row in rows if row.job == "mini-batch regression"]
        ['cpu', 'cpu (tensor back end)']
        >>> import torch
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> result = compare_devices(model=torch.nn.Linear(2, 1), loss=loss, batches=[torch.ones(4, 2)])
        >>> result.runs[1].largest_difference < 1e-5
        True
    """
    chosen = targets(device)
    if model is None and loss is None and batches is None:
        return _compare_own_jobs(chosen, seed, callback)
    if model is None or loss is None or batches is None:
        raise InputError("model, loss and batches go together: give all three, or none")
    require_count("steps", steps)
    require_count("seed", seed, 0, _LARGEST_SEED)
    (lr,) = step_sizes_of([lr])
    task, spec = Task(model, loss), OptimizerSpec.of(optimizer)
    return compare_on(
        chosen, task, batches, spec, lr=lr, steps=steps, seed=seed, clock=_clock, callback=callback
    )


def _compare_own_jobs(chosen: list[Placement], seed: int, callback: Callback) -> list[Measurement]:
    measurements = []
    for name, job in _jobs().items():
        outcomes = [_measure(name, job, target, seed, callback) for target in chosen]
        on_cpu = outcomes[0]
        for target, outcome in zip(chosen, outcomes):
            speed_ratio = on_cpu.seconds / outcome.seconds
            difference = float((outcome.result - on_cpu.result).abs().max())
            measurements.append(Measurement(name, str(target), outcome.seconds, speed_ratio, difference))
    return measurements


def targets(device: str | None = None) -> list[Placement]:
    """The CPU, then the given device or all others. If there is no other, the CPU's tensor back end."""
    names = present_devices() if device is None else [str(resolve_device(device))]
    others = [Placement(name) for name in names if name != "cpu"]
    return [Placement("cpu"), *(others or [Placement("cpu", "tensor")])]


def _measure(name: str, job: Job, target: Placement, seed: int, callback: Callback) -> _Outcome:
    def report(progress: Progress) -> None:
        if progress.run != PIECES:
            callback(Progress(str(target), progress.step, progress.total, {name: progress.values["loss"]}))

    run = job(target, seed)
    result = run(report).detach().cpu().clone()  # a copy, since the timed runs may go on changing it
    times = []
    for _ in range(TIMED_RUNS):
        start = _clock(target.device)
        run(silent)
        times.append(_clock(target.device) - start)
    return _Outcome(statistics.median(times), result)


def _clock(device: str) -> float:
    """Wait until the device has finished its work, and return the time."""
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


def _adam(size: int, target: Placement, seed: int) -> Run:
    # The numbers are drawn on the CPU, because each device's generator would give different ones.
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


def _dense(target: Placement, seed: int) -> Run:
    counts = lm.Counts.of(help_topics("char"))

    def run(callback: Callback) -> Tensor:
        model = lm.LinearLM(counts.vocab_size, "concat", device=target.device)
        lm.train(model, counts, steps=200, optimizer_options={"backend": target.backend}, callback=callback)
        return model(counts.contexts.to(target.device)).softmax(-1)  # type: ignore[no-any-return]

    return run


def _sparse(target: Placement, seed: int) -> Run:
    corpus = help_topics("word")

    def run(callback: Callback) -> Tensor:
        model = lm.fit(corpus, steps=30, device=target.device, backend=target.backend, callback=callback)
        return torch.from_numpy(model.module.log_probabilities(corpus.with_unknown())).exp()

    return run


def _regression(target: Placement, seed: int) -> Run:
    random = np.random.default_rng(seed)
    X = random.normal(size=(20_000, 20))
    y = X @ random.normal(size=20) + random.normal(size=len(X))
    descend = partial(mbgd, X, y, lr=0.05, epochs=5, batch_size=256, seed=seed)

    def run(callback: Callback) -> Tensor:
        fit = descend(device=target.device, backend=target.backend, callback=callback)
        return torch.from_numpy(fit.weights)

    return run
