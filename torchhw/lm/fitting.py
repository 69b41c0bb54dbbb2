"""Training a model that is meant for new text."""

import math
from typing import Any

import torch

from torchhw.errors import InputError, require_count, require_non_negative
from torchhw.lm.dense.model import LinearLM
from torchhw.lm.dense.train import descend, require_finite_loss
from torchhw.lm.language_model import LanguageModel
from torchhw.lm.sparse.calibration import Calibration
from torchhw.lm.sparse.model import SparseLM, starting_bias
from torchhw.lm.sparse.penalty import PenalisedAdam, penalised_state
from torchhw.lm.text import Corpus
from torchhw.optim import Adam, RuleOptimizer
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks

_FEWEST_STEPS, _MOST_STEPS = 40, 250
_WEIGHT_UPDATES = 60_000_000  # a small model can afford more steps, and characters need them
_DENSE_VARIANCE = 4.0  # of the Gaussian prior on a dense model's weights
_VALIDATIONS = 9


def fit(
    corpus: Corpus,
    features: str | None = None,
    context: int | None = None,
    *,
    valid: Corpus | None = None,
    dense: bool = False,
    steps: int | None = None,
    lr: float | None = None,
    penalty: float = 1.0,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    distributed: bool = False,
    callback: Callback = silent,
) -> LanguageModel:
    """Train a penalised model by full-batch Adam. Nothing is random.

    `features` defaults to "all", or to "outer" if `dense`. `penalty` scales the penalties. `valid` must be
    read with the vocabulary of `corpus.with_unknown()`; the weights that score it best are kept.
    """
    require_non_negative("penalty", penalty)
    place, ranks = resolve_device(device), Ranks.of(distributed)
    added_unknown = corpus.vocabulary.unknown is None
    corpus = corpus.with_unknown()
    if valid and valid.vocabulary != corpus.vocabulary:
        raise InputError("valid must be read with the vocabulary of corpus.with_unknown()")
    size, events = len(corpus.vocabulary), len(corpus)

    lr = (0.5 if dense else 1.5) if lr is None else lr
    # eps is a twentieth of one event's share of the gradient, whatever the length of the text.
    settings: dict[str, Any] = {"lr": lr, "betas": (0.7, 0.88), "eps": 0.05 / events, "backend": backend}
    model: LinearLM | SparseLM
    optimizer: RuleOptimizer
    if dense:
        model = LinearLM(size, features or "outer", context, bias=True, device=place)
        model.bias.data.copy_(starting_bias(corpus))
        penalised = {"params": model.weight, "weight_decay": penalty / (_DENSE_VARIANCE * events)}
        groups: list[dict[str, Any]] = [penalised, {"params": model.bias}]
        optimizer = Adam(groups, **settings)
        loss_of = model.objective(corpus, ranks)
    else:
        model = SparseLM(corpus, features or "all", context).to(place)
        optimizer = PenalisedAdam(model.parameters(), **settings)
        optimizer.state[model.weight].update(penalised_state(model, penalty))
        loss_of = model.objective(corpus, ranks, backend)

    if steps is None:
        steps = (
            _MOST_STEPS
            if dense
            else min(max(_WEIGHT_UPDATES // model.weight.numel(), _FEWEST_STEPS), _MOST_STEPS)
        )
    require_count("steps", steps, 0)
    decay = math.log(max(1, steps / 6)) / max(1, steps)  # the last step size is lr * 6 / steps
    calibrate, bias = Calibration(corpus, added_unknown), model.bias.detach()
    best_loss, best_state = math.inf, None

    def validate(step: int) -> None:
        nonlocal best_loss, best_state
        if not valid:
            return
        trained = bias.clone()
        bias.copy_(calibrate(trained))
        loss = -float(model.log_probabilities(valid).mean())
        bias.copy_(trained)
        if loss < best_loss:
            best_loss, best_state = loss, {name: x.clone() for name, x in model.state_dict().items()}
        callback(Progress("validation", step, steps, {"loss": loss}))

    for step, loss in descend(loss_of, optimizer, decay, steps):
        callback(Progress("training", step, steps, {"loss": loss}))
        if step % math.ceil(steps / _VALIDATIONS) == 0:
            validate(step)
    optimizer.zero_grad()
    validate(steps)
    if best_state:
        model.load_state_dict(best_state)
    bias.copy_(calibrate(bias))
    loss = require_finite_loss(loss_of().item(), lr)
    callback(Progress("training", steps, steps, {"loss": loss}))
    return LanguageModel(model, corpus.vocabulary, added_unknown, loss)
