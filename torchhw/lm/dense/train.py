"""Training a dense model on its cross-entropy alone, exactly or in mini-batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchhw.errors import InputError, require_count, require_finite_loss
from torchhw.lm.dense.counts import Counts
from torchhw.lm.dense.model import LinearLM, require_same_vocabulary
from torchhw.lm.text.corpus import Corpus
from torchhw.lm.training_loop import losses_on_divergence, take_steps
from torchhw.optim import Adam
from torchhw.optim.spec import OptimizerLike, OptimizerSpec, needs_closure, require_no_average
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks

DEFAULT_STEPS, DEFAULT_LR = 1000, 0.3
# For an outcome that never occurs, the gradient keeps shrinking. A low β₂ lets Adam forget the earlier,
# larger gradients, so that its steps do not shrink too.
_ADAM = {"betas": (0.9, 0.95), "eps": 1e-10}
_TOTAL_DECAY = 3  # exp(-3) is about a twentieth
_MAX_BATCH_SIZE = 2**24
_DRAWS_AT_ONCE = 2**18  # 2 MB for each copy to a device
_STEPS_PER_DEVICE_WAIT = 100


def train(
    model: LinearLM,
    source: Corpus | Counts,
    steps: int = DEFAULT_STEPS,
    lr: float = DEFAULT_LR,
    decay: float | None = None,
    *,
    batch_size: int | None = None,
    optimizer: OptimizerLike = Adam,
    optimizer_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    distributed: bool = False,
    callback: Callback = silent,
) -> float:
    """Train a dense model in place on `-mean(log p(next | context))`, with no penalty.

    By default each step is exact, on the source's counts, and costs the same however long the text is.

    Args:
        model: The model. It is trained on the device where it lies.
        source: A corpus, or counts.
        steps: How many steps to take.
        lr: The step size before its decay: step t = 1, 2, … has `lr * exp(-decay * t)`.
        decay: The default is `3 / steps`, which ends at a twentieth of `lr`.
        batch_size: If given, each step takes this many events, drawn at random with replacement.
        optimizer: A name, a class (ours, torch's or your own), or a `functools.partial` of one.
        optimizer_options: More arguments for it. Adam gets `betas=(0.9, 0.95)` and `eps=1e-10` by default.
        seed: Fixes the batches, which are the same on every device.
        distributed: Whether the ranks of torch's default process group share the work.
        callback: Gets a `Progress` for each step. From a GPU they come a hundred at a time.

    Returns:
        The trained model's loss on the whole source.

    Raises:
        InputError: If the vocabularies differ in size, or the model's device has no float64.
        DivergenceError: If the loss stops being finite. It has the `losses` so far.

    Example:
        >>> from torchhw.lm import Corpus, LinearLM, train
        >>> corpus = Corpus.from_text("a b\\na c")
        >>> round(train(LinearLM(4, "outer"), corpus, steps=200), 3)
        0.231
    """
    require_count("steps", steps, 0)
    resolve_device(model.weight.device)
    ranks, counts = Ranks.of(distributed), Counts.of(source, model.context)
    spec = OptimizerSpec.of(optimizer, optimizer_options)
    if spec.make is Adam:
        spec = spec.with_options({**_ADAM, **spec.options})
    built = spec.build(model.parameters(), lr)
    require_no_average(built)
    if needs_closure(built):
        raise InputError(f"{spec.name} needs a closure, which train does not give; use a loop of your own")
    if batch_size is None:
        local_loss = model.objective(counts, ranks)
    else:
        local_loss = _batch_objective(model, counts, batch_size, _draws(batch_size, steps, seed), ranks)
    with losses_on_divergence(callback, model.features) as report:
        for step, loss in take_steps(
            local_loss,
            built,
            steps=steps,
            decay=_TOTAL_DECAY / max(1, steps) if decay is None else decay,
            ranks=ranks,
            read_every=1 if model.weight.is_cpu else _STEPS_PER_DEVICE_WAIT,
        ):
            report(Progress(model.features, step, steps, {"loss": loss}))
        scores = model.score(counts.contexts[counts.rows], counts.outcomes).cpu()
        loss = require_finite_loss(float(-(scores @ counts.weights) / counts.weights.sum()), lr)
    callback(Progress(model.features, steps, steps, {"loss": loss}))
    return loss


def _draws(batch_size: int, steps: int, seed: int) -> Iterator[Tensor]:
    """Yield uniform numbers of shape (some steps, batch_size). They are drawn on the CPU for every device."""
    random = torch.Generator().manual_seed(seed)
    at_once = max(1, _DRAWS_AT_ONCE // batch_size)
    for done in range(0, steps, at_once):
        shape = (min(at_once, steps - done), batch_size)
        yield torch.rand(shape, generator=random, dtype=torch.float64, device="cpu")


def _batch_objective(
    model: LinearLM, counts: Counts, batch_size: int, draws: Iterator[Tensor], ranks: Ranks
) -> Callable[[], Tensor]:
    """Return a function that computes this rank's part of the next batch's loss."""
    require_count("batch_size", batch_size, 1, _MAX_BATCH_SIZE)
    require_same_vocabulary(model, counts)
    device, own = model.weight.device, ranks.share(batch_size)
    contexts, outcomes = counts.contexts[counts.rows].to(device), counts.outcomes.to(device)
    ends = counts.weights.cumsum(0).to(device)
    # Each uniform number selects a (context, outcome) by where it falls in the cumulative counts.
    batches = (
        cells for some in draws for cells in torch.searchsorted(ends, some[:, own].to(device) * ends[-1])
    )

    def local_loss() -> Tensor:
        cells = next(batches)
        logits = model(contexts.index_select(0, cells))
        return (
            nn.functional.cross_entropy(logits, outcomes.index_select(0, cells), reduction="sum") / batch_size
        )

    return local_loss
