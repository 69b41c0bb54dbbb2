"""The sparse model's penalty on the summed loss: `λ sqrt(θ² + s²) + κ θ² / 2` for each weight.

At the optimum a pair's expected count is its count less the penalty's slope, so λ plays the part of
Kneser-Ney's discount. Rounding off |θ| at s lets Adam settle in a few dozen steps.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.model import SparseLM
from torchhw.optim import RuleOptimizer, rules
from torchhw.optim.rules import Updated

SMOOTHING = 0.55
_LEAST_RARITY = 0.2
# Adam's eps grows by this share of a pair's count. Without it the weights of frequent pairs never stop
# swinging, and rounding errors grow until two devices, or two thread counts, disagree.
_DAMPING = 0.1


class _Law(NamedTuple):
    """A strength is `factor` times five counts, each raised to the power given here."""

    factor: float
    pair: float  # of the (feature, outcome) pair
    context: float  # of the feature
    kinds: float  # of distinct outcomes seen with the feature
    word: float  # of the outcome
    rarity: float  # n1 / (n1 + 2 n2), from the pairs of this order seen once and twice


# Rows: the token before last, the last token, and the last two, three, and four or more together.
# They come from a coordinate search on held-out text; docs/sparse-model.md says which.
_LAWS = {
    "words": {
        "discount": (
            *(_Law(factor, -0.125, -0.36, 0.60, 0.25, 1.9) for factor in (0.11, 0.026)),
            *(_Law(factor, 0.0, -0.41, 0.65, 0.09, 1.9) for factor in (0.45, 0.45, 0.32)),
        ),
        "precision": (
            *(_Law(factor, -0.15, 0.075, 0.0, 0.09, -0.7) for factor in (0.095, 0.06)),
            *(_Law(factor, -0.175, 0.075, 0.0, 0.075, -0.7) for factor in (0.15, 0.1, 0.1)),
        ),
    },
    "letters": {
        "discount": (
            *(_Law(factor, -0.125, -0.36, 0.60, 0.25, 1.9) for factor in (0.08, 0.02)),
            *(_Law(factor, 0.1, -0.41, 1.0, -0.04, 1.9) for factor in (0.8, 1.46, 0.68)),
        ),
        "precision": (
            *(_Law(factor, -0.15, 0.075, 0.0, 0.09, -0.7) for factor in (0.052, 0.033)),
            *(_Law(factor, -0.235, -0.075, 0.2, -0.025, -0.7) for factor in (0.25, 0.22, 0.22)),
        ),
    },
}


class PenalisedAdam(RuleOptimizer):
    """Adam on the loss plus the penalty, in one pass. Each weight's λ, κ and extra eps are state."""

    @staticmethod
    def rule(
        x: Tensor,
        g: Tensor,
        m: Tensor,
        v: Tensor,
        discount: Tensor,
        precision: Tensor,
        damping: Any,
        *,
        k: int,
        lr: float,
        betas: Any,
        eps: float,
    ) -> Updated:
        g = g + x * (discount / torch.sqrt(x**2 + SMOOTHING**2) + precision)
        return (
            *rules.adam(x, g, m, v, k=k, lr=lr, betas=betas, eps=eps + damping),
            discount,
            precision,
            damping,
        )


def penalised_state(model: SparseLM, penalty: float) -> dict[str, Tensor]:
    """`PenalisedAdam`'s state for the mean loss, with λ and κ times `penalty`. The bias has neither."""
    assert model.tally, "only a model built from a corpus has counts"
    trie, size = model.trie, model.vocab_size
    outcomes, owners, counts, node_counts = (
        torch.from_numpy(array.view(np.int32)) for array in (trie.outcomes, model.links.nodes, *model.tally)
    )
    events = int(node_counts[0])
    all_laws = _LAWS["letters" if _like_letters(counts[:size]) else "words"]
    log_words = counts[:size].clamp(min=1).log()
    strengths = {name: torch.from_numpy(np.zeros(len(counts), np.float32)) for name in all_laws}
    strengths["damping"] = counts * (_DAMPING / events)
    for level, (first, last) in enumerate([(1, 1 + size), *trie.levels().tolist()]):
        entries = slice(*trie.entry_starts[[first, last]].tolist())
        once, twice = (int((counts[entries] == times).count_nonzero()) for times in (1, 2))
        rarity = max(once / max(1, once + 2 * twice), _LEAST_RARITY)
        log_counts, log_contexts = counts[entries].log(), node_counts[first:last].log()
        log_kinds = torch.from_numpy(np.diff(trie.entry_starts[first : last + 1]).view(np.int32)).log()
        # A model of one block is penalised as pairs are, but less: no other block shares its work.
        row, alone = (2, 0.5) if len(model.feature_map.blocks) == 1 else (min(level, 4), 1.0)
        for name, laws in all_laws.items():
            law = laws[row]
            by_node = law.context * log_contexts + law.kinds * log_kinds
            logs = strengths[name][entries]
            torch.index_select(by_node, 0, owners[entries] - first, out=logs)
            logs.add_(log_counts, alpha=law.pair).add_(
                log_words.index_select(0, outcomes[entries]), alpha=law.word
            )
            logs.exp_().mul_(penalty / events * alone * law.factor * rarity**law.rarity)
    return {name: strength.to(model.weight.device) for name, strength in strengths.items()}


def _like_letters(counts: Tensor) -> bool:
    """Whether a few tokens make up the text, each seen often. Chinese characters behave like words."""
    perplexity = torch.special.entr(counts / counts.sum()).sum().exp()
    return bool(perplexity < 100 and counts.sum() >= 300 * len(counts))
