"""Training a model that is meant for new text."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from torchhw.errors import InputError, require_count, require_non_negative
from torchhw.hardware import Ranks, resolve_device
from torchhw.lm.dense import LinearLM
from torchhw.lm.language_model import LanguageModel
from torchhw.lm.penalty import PenalisedAdam, penalties
from torchhw.lm.sparse import NEVER, SparseLM
from torchhw.lm.text import Corpus
from torchhw.lm.training import descend, require_finite_loss
from torchhw.optim import Adam, RuleOptimizer
from torchhw.progress import Callback, Progress, silent


class _Recipe(NamedTuple):
    steps: int
    lr: float
    total_decay: float  # the last step size is lr * exp(-total_decay)


_SPARSE, _DENSE = _Recipe(36, 1.0, 1.8), _Recipe(150, 0.5, 4.0)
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
    frequencies = np.bincount(corpus.ids, minlength=size)

    recipe = _DENSE if dense else _SPARSE
    steps, lr = recipe.steps if steps is None else steps, recipe.lr if lr is None else lr
    require_count("steps", steps, 0)
    # eps is a twentieth of one event's share of the gradient, whatever the length of the text.
    settings: dict[str, Any] = {"lr": lr, "betas": (0.65, 0.88), "eps": 0.05 / events, "backend": backend}
    model: LinearLM | SparseLM
    optimizer: RuleOptimizer
    if dense:
        model = LinearLM(size, features or "outer", context, bias=True, device=place)
        model.bias.data.copy_(torch.from_numpy(frequencies / events).log().clamp(min=NEVER))
        penalised = {"params": model.weight, "weight_decay": penalty / (_DENSE_VARIANCE * events)}
        optimizer = Adam([penalised, {"params": model.bias}], **settings)
        loss_of = model.objective(corpus, ranks)
    else:
        model = SparseLM(corpus, features or "all", context).to(place)
        optimizer = PenalisedAdam(model.parameters(), **settings)
        optimizer.state[model.weight].update(penalties(model, penalty / events))
        loss_of = model.objective(corpus, ranks, backend)

    @torch.no_grad()
    def set_unknown(usable: bool) -> None:
        """An unknown word is as likely as all the words seen once together: Good and Turing's estimate."""
        if added_unknown:
            known, once = model.bias[:-1], torch.from_numpy(frequencies[:-1] == 1)
            estimate = known[once].logsumexp(0) if once.any() else known.min() - math.log(2 * frequencies[:-1].min())
            model.bias[-1] = estimate if usable else NEVER

    best_loss, best_state = math.inf, None

    def report(step: int, loss: float) -> None:
        nonlocal best_loss, best_state
        callback(Progress("training", step, steps, {"loss": loss}))
        if valid and (step == steps or step % math.ceil(steps / _VALIDATIONS) == 0):
            set_unknown(usable=True)
            valid_loss = -float(model.log_probabilities(valid).mean())
            if valid_loss < best_loss:
                best_loss, best_state = valid_loss, {k: x.clone() for k, x in model.state_dict().items()}
            set_unknown(usable=False)
            callback(Progress("validation", step, steps, {"loss": valid_loss}))

    for step, loss in descend(loss_of, optimizer, recipe.total_decay / max(1, steps), steps):
        report(step, loss)
    optimizer.zero_grad()
    if valid:
        with torch.no_grad():
            report(steps, float(loss_of()))
    if best_state:
        model.load_state_dict(best_state)
    set_unknown(usable=True)
    with torch.no_grad():
        loss = require_finite_loss(float(loss_of()), lr)
    if not valid:
        callback(Progress("training", steps, steps, {"loss": loss}))
    return LanguageModel(model, corpus.vocabulary, added_unknown, loss)
