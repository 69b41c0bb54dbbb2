"""θ*, the best possible loss of each feature map, and its approximation error."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice, require_non_negative
from torchhw.lm.counts import Counts
from torchhw.lm.dense.model import require_dense_fits
from torchhw.lm.features import TEXTBOOK, FeatureMap
from torchhw.lm.text import Corpus

# Stands for -inf in concat's θ*, where two tokens never seen together could rule out every outcome.
_NEVER = -1000.0


class Optimum(NamedTuple):
    loss: float
    approximation_error: float
    exact: bool  # if not, both are upper bounds


def optimum(source: Corpus | Counts, features: str) -> Optimum:
    """The lowest loss of a feature map, and how far that lies above the source's entropy."""
    require_choice("features", features, TEXTBOOK)
    counts = Counts.of(source)
    entropy = counts.entropy()
    if features == "concat":
        from torchhw.lm.dense.concat_optimum import fit_concat

        loss, exact, *_ = fit_concat(counts)
    else:
        loss, exact = Counts.of(counts, 1).entropy() if features == "onehot" else entropy, True
    loss = max(loss, entropy)  # rounding aside, it is already
    return Optimum(loss, loss - entropy, exact)


def theta_star(source: Corpus | Counts, features: str, add_k: float = 0.0) -> Tensor:
    """The weights with the lowest loss, of shape (features, outcomes), for `LinearLM.load_theta`.

    They are log frequencies, after adding `add_k` to every count. A context never seen is uniform.
    `concat` has no closed form: its weights come from iterative proportional fitting.
    """
    require_choice("features", features, TEXTBOOK)
    require_non_negative("add_k", add_k)
    counts = Counts.of(source, 1 if features == "onehot" else 2)
    feature_map = FeatureMap.of(features, counts.vocab_size)
    require_dense_fits(feature_map)
    theta = torch.zeros(feature_map.size, counts.vocab_size, dtype=torch.float64)
    if features == "concat":
        from torchhw.lm.dense.concat_optimum import fit_concat

        if add_k:
            raise InputError("add-k smoothing needs a closed form, and concat has none")
        fit = fit_concat(counts)
        theta[fit.features.unique()] = _NEVER
        return theta.index_put_((fit.features, fit.outcomes), fit.weights)
    table = counts.table() + add_k
    theta -= torch.tensor(counts.vocab_size, dtype=torch.float64).log()
    theta[feature_map.indices(counts.contexts)[0]] = (table / table.sum(1, keepdim=True)).log()
    return theta
