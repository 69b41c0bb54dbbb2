"""The models of `fit` whose weights are all trained together: a dense one, and the sparse one for `concat`.

Both take full-batch Adam on the module's own loss. The optimizer adds the penalty's gradient itself, so the
losses that are reported never include the penalty.
"""

from typing import Any, TypeVar

import numpy as np
import torch

from torchhw.lm.calibration import Calibration
from torchhw.lm.dense.model import LinearLM
from torchhw.lm.features import blocks_of
from torchhw.lm.fit_options import FitOptions, HeldOut
from torchhw.lm.sparse.adam import PenalisedAdam
from torchhw.lm.sparse.counting import Text
from torchhw.lm.sparse.model import SparseLM
from torchhw.lm.sparse.penalty import BETAS, EPS, penalties
from torchhw.lm.sparse.shared import Pairs, statistics_of
from torchhw.lm.sparse.training import MOST_STEPS, Schedule, schedule_for
from torchhw.lm.sparse.whole_tree import WholeTree
from torchhw.lm.text.corpus import Corpus, starting_bias
from torchhw.lm.training_loop import losses_on_divergence, read_losses, take_steps
from torchhw.optim import Adam, RuleOptimizer
from torchhw.progress import Callback, Progress
from torchhw.runtime.device_choice import resolve_device

_DENSE_LR, _DENSE_LAST_LR_TIMES_STEPS, _DENSE_EPS = 0.5, 6, 0.05  # eps is in events
_DENSE_VARIANCE = 4.0  # of the Gaussian prior on a dense model's weights
_SKIP_DISCOUNT, _SKIP_PRECISION = 16.0, 0.64  # in concat, block B's λ and κ over those of A

Model = TypeVar("Model", LinearLM, SparseLM)


def fit_dense(
    corpus: Corpus, calibration: Calibration, options: FitOptions, valid: HeldOut | None, callback: Callback
) -> tuple[LinearLM, float]:
    """The trained model, and its loss on the corpus."""
    device, events = resolve_device(options.device), len(corpus)
    model = LinearLM(len(corpus.vocabulary), options.features, options.context, bias=True, device=device)
    model.bias.data.copy_(torch.from_numpy(starting_bias(corpus)))
    lr, steps = (
        _DENSE_LR if options.lr is None else options.lr,
        MOST_STEPS if options.steps is None else options.steps,
    )
    groups: list[dict[str, Any]] = [
        {"params": model.weight, "weight_decay": options.penalty / (_DENSE_VARIANCE * events)},
        {"params": model.bias},
    ]
    optimizer = Adam(groups, lr, BETAS, _DENSE_EPS / events, backend=options.backend)
    schedule = Schedule.of(lr, steps, _DENSE_LAST_LR_TIMES_STEPS)
    return model, _train(model, corpus, optimizer, schedule, calibration, options, valid, callback)


def fit_concat(
    corpus: Corpus, calibration: Calibration, options: FitOptions, valid: HeldOut | None, callback: Callback
) -> tuple[SparseLM, float]:
    """The same for the sparse model with `concat` features, whose whole point is to train block B."""
    size, blocks, events = len(corpus.vocabulary), blocks_of("concat"), len(corpus)
    tree, text = WholeTree.counted(corpus.ids, size, blocks, options.thresholds), Text(corpus.ids, size)
    model = SparseLM(tree.trie, "concat", device=options.device)
    model.corpus, model.vocabulary, model._tree = corpus, corpus.vocabulary, tree
    model.bias.data.copy_(torch.from_numpy(starting_bias(corpus)))

    # Block B has A's law, as if its token were the last.
    statistics, law = statistics_of(text, Pairs.of(text), 1), [["concat"]]
    least = int(tree.shared_counts[size:].min(initial=events + 1))
    skips = Text(corpus.ids, size, lag=1).count(slice(0, size), [least])
    of_b, of_a = (
        penalties(each, statistics, law, options.penalty)[:, 1:] for each in (skips, tree.levels[:1])
    )
    strengths = np.hstack([np.zeros((2, size)), of_b * [[_SKIP_DISCOUNT], [_SKIP_PRECISION]], of_a])
    count, discount, precision = (
        np.vstack([np.append(tree.shared_counts, tree.levels[0].counts), strengths]) / events
    )
    statistics.entries.append(len(tree.shared_counts))  # these are trained too
    schedule = schedule_for(statistics, blocks, options.lr, options.steps)
    optimizer = PenalisedAdam(model.parameters(), schedule.lr, eps=EPS / events, backend=options.backend)
    optimizer.fix(model.weight, count=count, discount=discount, precision=precision)
    return model, _train(model, corpus, optimizer, schedule, calibration, options, valid, callback)


def _train(
    model: Model,
    corpus: Corpus,
    optimizer: RuleOptimizer,
    schedule: Schedule,
    calibration: Calibration,
    options: FitOptions,
    valid: HeldOut | None,
    callback: Callback,
) -> float:
    """Train the model and calibrate its bias. Returns its loss then."""
    local_loss, steps, validated = (
        model.objective(corpus, options.ranks),
        schedule.steps,
        schedule.validated_steps,
    )

    def calibrate_and_validate(step: int) -> None:
        model.bias.data.copy_(torch.from_numpy(calibration(model.bias.detach().cpu().numpy())))
        if valid:
            loss = valid.spelling_loss - float(model.log_probabilities(valid.corpus).mean())
            callback(Progress("validation", step, steps, {"loss": loss}))

    with losses_on_divergence(callback, "training") as report:
        read_every = 1 if model.weight.is_cpu else max(1, validated[min(1, steps)])
        for step, loss in take_steps(
            local_loss,
            optimizer,
            steps=steps,
            decay=schedule.decay,
            ranks=options.ranks,
            read_every=read_every,
        ):
            report(Progress("training", step, steps, {"loss": loss}))
            if valid and step in validated:
                trained = model.bias.detach().clone()
                calibrate_and_validate(step)
                model.bias.data.copy_(trained)
        optimizer.zero_grad()
        calibrate_and_validate(steps)
        with torch.no_grad():
            (loss,) = read_losses([local_loss()], options.ranks, schedule.lr)
    callback(Progress("training", steps, steps, {"loss": loss}))
    return loss
