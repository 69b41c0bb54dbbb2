"""The three textbook models, each trained and set beside its optimum."""

from typing import Any, NamedTuple

import torch

from torchhw.lm.counts import Counts
from torchhw.lm.dense.closed_form import Optimum, optimum
from torchhw.lm.dense.model import LinearLM
from torchhw.lm.dense.train import train
from torchhw.lm.features import TEXTBOOK, FeatureMap
from torchhw.lm.text import Corpus
from torchhw.progress import Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device

MAX_COMPARED_CELLS = 2**22  # weights, or logits in the full batch: a thousand steps then take seconds


class Compared(NamedTuple):
    features: str
    weights: int
    loss: float | None  # None if the model is too large to train densely
    best: Optimum


def compare(
    source: Corpus | Counts,
    device: str | torch.device = "cpu",
    callback: Callback = silent,
    max_cells: int = MAX_COMPARED_CELLS,
    **options: Any,
) -> list[Compared]:
    """Train `onehot`, `concat` and `outer` with `train`'s options."""
    counts, place = Counts.of(source), resolve_device(device)

    def one(features: str) -> Compared:
        size, best = counts.vocab_size, optimum(counts, features)
        feature_map = FeatureMap.of(features, size)
        own = Counts.of(counts, feature_map.context)
        if size * max(feature_map.size, len(own.contexts)) > max_cells:
            return Compared(features, size * feature_map.size, None, best)

        def report(progress: Progress) -> None:
            callback(progress._replace(optimum=best.loss))

        loss = train(LinearLM(size, features, device=place), own, callback=report, **options)
        return Compared(features, size * feature_map.size, loss, best)

    return [one(features) for features in TEXTBOOK]
