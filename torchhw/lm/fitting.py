"""Training a model that is meant for new text."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchhw.errors import InputError, require_count, require_non_negative
from torchhw.lm.dense.model import LinearLM
from torchhw.lm.language_model import LanguageModel
from torchhw.lm.sparse.calibration import Calibration
from torchhw.lm.sparse.model import SparseLM, starting_bias
from torchhw.lm.sparse.penalty import PenalisedAdam, penalised_state
from torchhw.lm.text import Corpus
from torchhw.lm.training_loop import losses_on_divergence, read_losses, take_steps
from torchhw.optim import Adam, RuleOptimizer
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks

_DENSE_LR, _SPARSE_LR = 0.5, 1.5
_BETAS = (0.7, 0.88)  # a short memory, as there are few steps and no noise to average out
_EPS_IN_EVENTS = 0.05  # as a part of one event's share of the gradient, whatever the length of the text
_LAST_LR_TIMES_STEPS = 6  # the step size decays to lr * 6 / steps
_FEWEST_STEPS, _MOST_STEPS = 40, 250
_WEIGHT_UPDATES = 60_000_000  # a small model can afford more steps, and characters need them
_DENSE_VARIANCE = 4.0  # of the Gaussian prior on a dense model's weights
_VALIDATIONS = 9  # and one more after the last step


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
    """Train a model that is meant for new text.

    Full-batch Adam minimises the summed cross-entropy plus a penalty on each weight θ but the bias:
    `λ sqrt(θ² + 0.55²) + κ θ² / 2` in the sparse model, with λ and κ set from the counts, and `θ² / 8` in a
    dense one. The bias is then corrected for unknown words and for words that belong to a topic.
    Nothing is random.

    Args:
        corpus: The training text. Its vocabulary gains `<unk>` if it has none.
        features: "onehot", "concat", "outer" or "all". The default is "all", or "outer" if `dense`.
        context: How many tokens the features "all" read, from 1 to 12. The default is 4.
        valid: Held-out text, read with the vocabulary of `corpus.with_unknown()`. It is scored up to ten
            times, and the weights that score it best are kept.
        dense: Whether to train a `LinearLM` with a bias in place of a `SparseLM`.
        steps: How many steps to take. The default is 40 for a large model, and up to 250 for a small one.
        lr: The step size before its decay. The default is 1.5, or 0.5 if `dense`.
        penalty: Scales the penalty.
        device: Where to train. The model stays there.
        backend: "auto" uses compiled kernels on the CPU, and "tensor" the operations that a GPU runs.
        distributed: Whether the ranks of torch's default process group share the work.
        callback: Gets a `Progress` for each step of the run "training", and for each of "validation".

    Returns:
        The trained model with its vocabulary.

    Raises:
        InputError: If a setting is out of range, or `valid` has another vocabulary.
        DivergenceError: If the loss stops being finite. It has the training `losses` so far.

    Example:
        >>> from torchhw import lm
        >>> model = lm.fit(lm.Corpus.from_text("the cat sat on the mat\\nthe dog sat on the rug"))
        >>> round(model.evaluate("the dog sat on the sofa").perplexity, 1)
        2.4
    """
    require_non_negative("penalty", penalty)
    place, ranks = resolve_device(device), Ranks.of(distributed)
    added_unknown = corpus.vocabulary.unknown is None
    corpus = corpus.with_unknown()
    if valid and valid.vocabulary != corpus.vocabulary:
        raise InputError("valid must be read with the vocabulary of corpus.with_unknown()")
    if lr is None:
        lr = _DENSE_LR if dense else _SPARSE_LR

    adam = {"lr": lr, "betas": _BETAS, "eps": _EPS_IN_EVENTS / len(corpus), "backend": backend}
    if dense:
        model = LinearLM(len(corpus.vocabulary), features or "outer", context, bias=True, device=place)
        job = _dense_job(model, corpus, penalty, adam, ranks)
    else:
        job = _sparse_job(SparseLM(corpus, features or "all", context, place), corpus, penalty, adam, ranks)
    steps = job.default_steps if steps is None else steps
    require_count("steps", steps, 0)

    with losses_on_divergence(callback, "training") as report:
        _train(job, steps, Calibration(corpus, added_unknown), valid, report)
        with torch.no_grad():
            (loss,) = read_losses([job.own_term()], ranks, lr)
    callback(Progress("training", steps, steps, {"loss": loss}))
    return LanguageModel(job.model, corpus.vocabulary, added_unknown, loss)


class _Job(NamedTuple):
    """A model that is ready to train. The penalty is the optimizer's business."""

    model: LinearLM | SparseLM
    optimizer: RuleOptimizer
    own_term: Callable[[], Tensor]
    ranks: Ranks
    default_steps: int


def _dense_job(model: LinearLM, corpus: Corpus, penalty: float, adam: dict[str, Any], ranks: Ranks) -> _Job:
    model.bias.data.copy_(starting_bias(corpus))
    groups: list[dict[str, Any]] = [
        {"params": model.weight, "weight_decay": penalty / (_DENSE_VARIANCE * len(corpus))},
        {"params": model.bias},
    ]
    return _Job(model, Adam(groups, **adam), model.objective(corpus, ranks), ranks, _MOST_STEPS)


def _sparse_job(model: SparseLM, corpus: Corpus, penalty: float, adam: dict[str, Any], ranks: Ranks) -> _Job:
    optimizer = PenalisedAdam(model.parameters(), **adam)
    optimizer.state[model.weight].update(penalised_state(model, penalty))
    if ranks.size > 1:
        _round_after_summing(model.weight, optimizer)
    steps = min(max(_WEIGHT_UPDATES // model.weight.numel(), _FEWEST_STEPS), _MOST_STEPS)
    return _Job(model, optimizer, model.objective(corpus, ranks, adam["backend"]), ranks, steps)


def _round_after_summing(weight: Tensor, optimizer: RuleOptimizer) -> None:
    """Let ranks add up a float64 gradient and round it once, so that they get what one process gets.

    Training magnifies a difference in the gradient's last bit to a few hundredths in some weights.
    """

    def round_gradient(*_: object) -> None:
        assert weight.grad is not None
        weight.grad = weight.grad.to(weight.dtype)

    weight.grad_dtype = None  # any
    optimizer.register_step_pre_hook(round_gradient)


def _train(job: _Job, steps: int, calibration: Calibration, valid: Corpus | None, callback: Callback) -> None:
    """Leave the model with its last weights or, given `valid`, its best; calibrated in either case."""
    validation = _Validation(job.model, valid, calibration) if valid else None
    validate_every = math.ceil(steps / _VALIDATIONS)

    def validate(step: int) -> None:
        if validation:
            callback(Progress("validation", step, steps, {"loss": validation.score(job.model)}))

    for step, loss in take_steps(
        job.own_term,
        job.optimizer,
        steps=steps,
        decay=math.log(max(1, steps / _LAST_LR_TIMES_STEPS)) / max(1, steps),
        ranks=job.ranks,
        read_every=1 if job.model.weight.is_cpu else validate_every,
    ):
        callback(Progress("training", step, steps, {"loss": loss}))
        if step % validate_every == 0:
            validate(step)
    job.optimizer.zero_grad()
    validate(steps)
    if validation and validation.best_state:
        job.model.load_state_dict(validation.best_state)
    else:
        _calibrate(job.model, calibration)


class _Validation:
    """Scores held-out text with a calibrated copy of the weights, and remembers the best copy."""

    def __init__(self, model: LinearLM | SparseLM, text: Corpus, calibration: Calibration) -> None:
        self.text, self.calibration = text, calibration
        self.copy: LinearLM | SparseLM
        if isinstance(model, SparseLM):  # on the CPU, where it is scored; the tree is shared
            self.copy = SparseLM(model.trie, model.features, model.context)
            self.copy.links = model.links
        else:
            self.copy = copy.deepcopy(model)
        self.best_loss = math.inf
        self.best_state: dict[str, Tensor] | None = None

    def score(self, model: LinearLM | SparseLM) -> float:
        self.copy.load_state_dict(model.state_dict())
        _calibrate(self.copy, self.calibration)
        loss = -float(self.copy.log_probabilities(self.text).mean())
        if loss < self.best_loss:
            self.best_loss, self.best_state = loss, copy.deepcopy(self.copy.state_dict())
        return loss


@torch.no_grad()
def _calibrate(model: LinearLM | SparseLM, calibration: Calibration) -> None:
    model.bias.copy_(calibration(model.bias))
