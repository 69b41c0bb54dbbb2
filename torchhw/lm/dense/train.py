"""Training a model on its cross-entropy, with autograd and our optimizers."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchhw.errors import DivergenceError, InputError, require_count
from torchhw.lm.counts import Counts
from torchhw.lm.dense.model import LinearLM, pooled
from torchhw.lm.text import Corpus
from torchhw.optim import Adam, ExponentialDecay
from torchhw.optim.optimizers import OptimizerLike, optimizer_class
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.ranks import Ranks

# Where a frequency is 0 the gradient dies away. A short memory of it keeps Adam's steps from dying too.
_ADAM = {"betas": (0.9, 0.95), "eps": 1e-10}


def descend(
    loss_of: Callable[[], Tensor], optimizer: torch.optim.Optimizer, decay: float, steps: int
) -> Iterator[tuple[int, float]]:
    """Yield (steps taken, loss) before each step."""
    lr = optimizer.param_groups[0]["lr"]
    schedule = ExponentialDecay(optimizer, decay)
    for step in range(steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = loss_of()
            loss.backward()
        yield step, require_finite_loss(loss.item(), lr)
        optimizer.step()
        schedule.step()


def require_finite_loss(loss: float, lr: float) -> float:
    if not math.isfinite(loss):
        raise DivergenceError(f"training diverged: the loss is {loss} with the step size lr={lr:g}; lower it")
    return loss


def train(
    model: LinearLM,
    source: Corpus | Counts,
    steps: int = 1000,
    lr: float = 0.3,
    decay: float | None = None,
    *,
    batch_size: int | None = None,
    optimizer: OptimizerLike = Adam,
    optimizer_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    distributed: bool = False,
    callback: Callback = silent,
) -> float:
    """Train a dense model in place, and return its loss on the whole source.

    Without `batch_size` every step is exact, on the source's counts. With it, a step takes that many events,
    drawn at random. The step size decays by `exp(-decay)` a step; by default to a twentieth in all.
    """
    require_count("steps", steps, 0)
    ranks, counts = Ranks.of(distributed), Counts.of(source, model.context)
    kind = optimizer_class(optimizer)
    options: dict[str, Any] = dict(_ADAM if kind is Adam else {}, **(optimizer_options or {}))
    if batch_size is None:
        loss_of = model.objective(counts, ranks)
    else:
        loss_of = pooled(_sampler(model, counts, batch_size, seed, ranks), model, ranks)
    rate = 3 / max(1, steps) if decay is None else decay
    for step, loss in descend(loss_of, kind(model.parameters(), lr=lr, **options), rate, steps):
        callback(Progress(model.features, step, steps, {"loss": loss}))
    scores = model.score(counts.contexts[counts.rows], counts.outcomes).cpu()
    loss = require_finite_loss(float(-(scores @ counts.weights) / counts.weights.sum()), lr)
    callback(Progress(model.features, steps, steps, {"loss": loss}))
    return loss


def _sampler(
    model: LinearLM, counts: Counts, batch_size: int, seed: int, ranks: Ranks
) -> Callable[[], Tensor]:
    require_count("batch_size", batch_size, 1, 2**24)
    if counts.vocab_size != model.vocab_size:
        raise InputError(f"the source has {counts.vocab_size} tokens, and the model {model.vocab_size}")
    random = torch.Generator().manual_seed(seed)
    ends = counts.weights.cumsum(0)

    def batch_loss() -> Tensor:
        draws = torch.rand(batch_size, generator=random, dtype=torch.float64)[ranks.share(batch_size)]
        cells = torch.searchsorted(ends, draws * ends[-1])
        contexts, outcomes = (
            x.to(model.weight.device) for x in (counts.contexts[counts.rows[cells]], counts.outcomes[cells])
        )
        return nn.functional.cross_entropy(model(contexts), outcomes, reduction="sum") / batch_size

    return batch_loss
