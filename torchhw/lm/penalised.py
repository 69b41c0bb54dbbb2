"""The steps of `fit`: full-batch Adam on the loss plus a penalty, which is the optimizer's business."""

import copy
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.dense.model import LinearLM
from torchhw.lm.recipe import HeldOut, Recipe
from torchhw.lm.sparse.calibration import Calibration, starting_bias
from torchhw.lm.sparse.layout import CountedTrie
from torchhw.lm.sparse.loss import Objective
from torchhw.lm.sparse.penalised_adam import PenalisedAdam
from torchhw.lm.sparse.softmax import Softmax
from torchhw.lm.text import Corpus
from torchhw.lm.training_loop import losses_on_divergence, read_losses, take_steps
from torchhw.optim import Adam, RuleOptimizer
from torchhw.progress import Callback, Progress
from torchhw.runtime.device_choice import resolve_device

_DENSE_LR, _SPARSE_LR = 0.5, 1.5
_BETAS = (0.7, 0.88)  # a short memory, as there are few steps and no noise to average out
_EPS_IN_EVENTS = 0.05  # as a part of one event's share of the gradient, whatever the length of the text
_LAST_LR_TIMES_STEPS = 6  # the step size decays to lr * 6 / steps
_FEWEST_STEPS, _MOST_STEPS = 40, 250
_WEIGHT_UPDATES = 60_000_000  # a small model can afford more steps, and characters need them
_DENSE_VARIANCE = 4.0  # of the Gaussian prior on a dense model's weights
_VALIDATIONS = 9  # and one more after the last step

Model = TypeVar("Model")


class _Job(NamedTuple, Generic[Model]):
    """A model that is ready to train."""

    optimizer: RuleOptimizer
    own_term: Callable[[], Tensor]
    default_steps: int
    calibrated_copy: Callable[[], Model]
    own_term_of: Callable[[Model], Tensor]
    validation_loss: Callable[[Model], float] | None
    sharded: bool


def fit_dense(
    corpus: Corpus, calibration: Calibration, recipe: Recipe, valid: HeldOut | None, callback: Callback
) -> tuple[LinearLM, float]:
    """The trained model, and its loss on the corpus."""
    device = resolve_device(recipe.device)
    model = LinearLM(len(corpus.vocabulary), recipe.features, recipe.context, bias=True, device=device)
    model.bias.data.copy_(torch.from_numpy(starting_bias(corpus)))
    groups: list[dict[str, Any]] = [
        {"params": model.weight, "weight_decay": recipe.penalty / (_DENSE_VARIANCE * len(corpus))},
        {"params": model.bias},
    ]

    def calibrated_copy() -> LinearLM:
        result = copy.deepcopy(model)
        result.bias.data.copy_(torch.from_numpy(calibration(model.bias.detach().cpu().numpy())))
        return result

    def validation_loss(candidate: LinearLM) -> float:
        assert valid
        return valid.spelling_loss - float(candidate.log_probabilities(valid.corpus).mean())

    job = _Job(
        optimizer=Adam(groups, **_adam_settings(recipe, _DENSE_LR, len(corpus))),
        own_term=model.objective(corpus, recipe.ranks),
        default_steps=_MOST_STEPS,
        calibrated_copy=calibrated_copy,
        own_term_of=lambda result: result.objective(corpus, recipe.ranks)(),
        validation_loss=validation_loss if valid else None,
        sharded=False,
    )
    return _train(job, recipe, callback)


def train_sparse(
    text: CountedTrie,
    softmax: Softmax,
    start: np.ndarray,
    state: dict[str, np.ndarray],
    calibration: Calibration,
    recipe: Recipe,
    validation_loss: Callable[[np.ndarray], float] | None,
    callback: Callback,
) -> tuple[np.ndarray, float]:
    """This rank's trained weights, and the whole loss. It takes `state` over, so that its memory is freed."""
    device, trie = resolve_device(recipe.device), text.trie
    weight = torch.from_numpy(start).to(device).requires_grad_()
    optimizer = PenalisedAdam([weight], **_adam_settings(recipe, _SPARSE_LR, text.tally.events))
    optimizer.state[weight].update(
        {name: torch.from_numpy(state.pop(name)).to(device) for name in list(state)}
    )
    objective = Objective(text, recipe.ranks, recipe.backend, shard=softmax)
    weights = trie.shared_entries.stop + sum(recipe.ranks.gather(len(start) - trie.shared_entries.stop))

    def calibrated_copy() -> np.ndarray:
        result = weight.detach().cpu().numpy().copy()
        result[: trie.vocab_size] = calibration(result[: trie.vocab_size])
        return result

    job = _Job(
        optimizer=optimizer,
        own_term=lambda: objective(weight),
        default_steps=min(max(_WEIGHT_UPDATES // weights, _FEWEST_STEPS), _MOST_STEPS),
        calibrated_copy=calibrated_copy,
        own_term_of=lambda result: objective(torch.from_numpy(result).to(device)),
        validation_loss=validation_loss,
        sharded=True,
    )
    return _train(job, recipe, callback)


def _adam_settings(recipe: Recipe, default_lr: float, events: int) -> dict[str, Any]:
    lr = default_lr if recipe.lr is None else recipe.lr
    return {"lr": lr, "betas": _BETAS, "eps": _EPS_IN_EVENTS / events, "backend": recipe.backend}


def _train(job: _Job[Model], recipe: Recipe, callback: Callback) -> tuple[Model, float]:
    """The last weights or, given a validation text, the best; calibrated in either case. And their loss."""
    steps, lr = job.default_steps if recipe.steps is None else recipe.steps, job.optimizer.defaults["lr"]
    validate_every = math.ceil(steps / _VALIDATIONS)
    best, best_loss = None, math.inf

    def validate(step: int) -> None:
        nonlocal best, best_loss
        if job.validation_loss:
            loss = job.validation_loss(candidate := job.calibrated_copy())
            callback(Progress("validation", step, steps, {"loss": loss}))
            if loss < best_loss:
                best, best_loss = candidate, loss

    with losses_on_divergence(callback, "training") as report:
        for step, loss in take_steps(
            job.own_term,
            job.optimizer,
            steps=steps,
            decay=math.log(max(1, steps / _LAST_LR_TIMES_STEPS)) / max(1, steps),
            ranks=recipe.ranks,
            read_every=1 if resolve_device(recipe.device).type == "cpu" else validate_every,
            sharded=job.sharded,
        ):
            report(Progress("training", step, steps, {"loss": loss}))
            if step % validate_every == 0:
                validate(step)
        job.optimizer.zero_grad()
        job.optimizer.state.clear()
        validate(steps)
        result = job.calibrated_copy() if best is None else best
        with torch.no_grad():
            (loss,) = read_losses([job.own_term_of(result)], recipe.ranks, lr)
    callback(Progress("training", steps, steps, {"loss": loss}))
    return result, loss
