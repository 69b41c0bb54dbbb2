"""The sparse model's penalty on the summed loss: `λ sqrt(θ² + s²) + κ θ² / 2` for each weight.

At the optimum an entry's expected count is its count less the penalty's slope, so λ plays the part of
Kneser-Ney's *discount*. κ is the *precision* of a Gaussian prior. Rounding off |θ| at s lets Adam settle in a
few dozen steps. Both λ and κ are products of powers of the text's counts, which `POWERS` lists.

An entry's *variety* is the number of different tokens that come before it: Kneser-Ney's continuation count.
A repeated line adds to the counts but not to the varieties. So the penalty can tell a phrase that is common
from one that was copied, and no line has to be left out.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchhw.lm.features import BEFORE_LAST, Block, context_of
from torchhw.lm.sparse.counting import TreeLevel, varieties
from torchhw.lm.sparse.shared import Statistics

SMOOTHING = 0.55  # s
BETAS = (0.7, 0.88)  # Adam's memory is short, as there are few steps and no noise to average out
EPS = 0.2  # in events, like the gradient of the summed loss


class Law(NamedTuple):
    """An entry's λ or κ is `exp(log_factor)` times these numbers, each raised to a power."""

    log_factor: Any
    seen: Any  # how often the text has the entry
    variety: Any  # how many different tokens come before it; in the longest block, the same as `seen`
    context: Any  # how often the text has the entry's context
    context_variety: Any  # the sum of the varieties of that context's entries
    kinds: Any  # how many different outcomes follow that context
    word_variety: Any  # how many different tokens come before the entry's outcome
    # The next three are those of the same outcome in the next shorter context, which may be the empty one.
    shorter_seen: Any
    shorter_variety: Any
    shorter_kinds: Any
    rarity: Any  # Kneser-Ney's discount n1 / (n1 + 2 n2), from the entries seen once and twice
    length: Any  # the tokens of context that the block reads, over 4; and at least 1


# For each role that a block can have, the powers for (λ, κ). These numbers have no derivation:
# scripts/search_penalties.py found them on held-out text, and prints this table.
POWERS: dict[str, dict[str, tuple[float, float]]] = {
    "the only block": {
        "log_factor": (-0.62, -2.38),
        "seen": (0.96, 0.23),
        "context": (-0.33, -0.27),
        "kinds": (0.43, 0.35),
        "shorter_seen": (-0.94, 0.06),
        "rarity": (-0.95, -1.25),
    },
    "one token": {
        "rarity": (-2.31, -3.41),
        "log_factor": (-2.28, -3.56),
        "seen": (0.61, 0.13),
        "variety": (-0.01, -0.19),
        "context": (-0.27, -0.02),
        "context_variety": (-1.00, 0.02),
        "kinds": (1.57, 0.05),
        "shorter_seen": (-0.35, -0.15),
        "shorter_variety": (-0.17, 0.31),
    },
    "one token, in ngram": {
        "rarity": (-1.89, -2.64),
        "log_factor": (-1.81, -3.46),
        "seen": (0.41, 0.28),
        "variety": (0.16, -0.26),
        "context": (-0.29, -0.04),
        "context_variety": (-0.48, 0.02),
        "kinds": (0.98, 0.10),
        "shorter_seen": (-0.10, -0.24),
        "shorter_variety": (-0.39, 0.42),
    },
    "several tokens": {
        "log_factor": (-1.59, -0.52),
        "seen": (0.03, 0.34),
        "variety": (0.34, -0.39),
        "context_variety": (-0.23, -0.20),
        "kinds": (0.15, 0.68),
        "word_variety": (0.15, 0.02),
        "shorter_seen": (-0.46, -0.09),
        "shorter_variety": (0.60, 0.13),
        "shorter_kinds": (0.05, -0.28),
        "length": (2.30, -2.26),
    },
    "two tokens": {"log_factor": (-0.26, 0.00)},
    "the longest block": {
        "log_factor": (0.51, -1.10),
        "seen": (0.03, 0.35),
        "kinds": (0.00, 0.27),
        "rarity": (1.01, -0.70),
    },
    "two tokens of two": {
        "log_factor": (1.95, -0.76),
        "seen": (-0.35, 0.13),
        "context": (0.18, -0.21),
        "kinds": (0.22, 0.44),
        "word_variety": (-0.28, 0.07),
        "shorter_seen": (-0.45, -0.17),
        "shorter_variety": (1.25, 0.34),
        "shorter_kinds": (-0.55, -0.19),
        "rarity": (5.62, -1.12),
    },
    "two tokens of two, in ngram": {"log_factor": (-0.57, -0.27)},
    "one token of two": {"log_factor": (0.28, 0.08)},
    "concat": {
        "rarity": (-2.64, -3.90),
        "log_factor": (-4.30, -3.26),
        "seen": (0.18, 0.04),
        "variety": (0.06, 0.06),
        "context": (-0.06, 0.12),
        "context_variety": (-0.09, -0.27),
        "kinds": (0.23, 0.21),
        "shorter_seen": (0.12, -0.25),
        "shorter_variety": (-0.06, 0.34),
    },
}


def roles_of(length: int, blocks: tuple[Block, ...]) -> list[str]:
    """The laws that apply to the block which reads the last `length` tokens. They are multiplied together."""
    kind, longest = "" if BEFORE_LAST in blocks else ", in ngram", context_of(blocks)
    if len(blocks) == 1:
        return ["the only block"]
    if length == 1:
        return [f"one token{kind}", *["one token of two"] * (longest == 2)]
    if longest == 2:
        return ["two tokens of two", *[f"two tokens of two{kind}"] * bool(kind)]
    return ["several tokens", *["two tokens"] * (length == 2), *["the longest block"] * (length == longest)]


def laws_inputs(levels: Sequence[TreeLevel], statistics: Statistics) -> Iterator[Law]:
    """For each level, the logarithm of each number that a law reads. Most are arrays by entry."""
    shorter = None
    for depth, (level, below) in enumerate(zip(levels, [*levels[1:], None])):
        variety = varieties(level, below)
        by_node = (
            level.node_counts,
            np.bincount(level.nodes, variety - level.counts, len(level.tokens)) + level.node_counts,
            level.kinds,
        )
        context, context_variety, kinds = (_log(each).take(level.nodes) for each in by_node)
        word_variety = _log(statistics.varieties.take(level.outcomes))
        if shorter is None:
            above: tuple[Any, ...] = (
                _log(statistics.counts.take(level.outcomes)),
                word_variety,
                math.log(len(statistics.counts)),
            )
        else:
            above = tuple(each.take(level.parents) for each in shorter)
        seen, rarity, length = _log(level.counts), statistics.rarities[depth], max(1, (depth + 1) / 4)
        variety = seen if variety is level.counts else _log(variety)
        own = (seen, variety, context, context_variety, kinds, word_variety)
        yield Law._make((1.0, *own, *above, math.log(rarity), math.log(length)))
        shorter = (seen, variety, kinds) if len(seen) else None


def _log(counts: np.ndarray) -> np.ndarray:
    floats = np.maximum(counts, 1, dtype=np.float32)
    return np.asarray(np.log(floats, out=floats))


def penalties(
    levels: Sequence[TreeLevel], statistics: Statistics, roles: Sequence[list[str]], penalty: float
) -> np.ndarray:
    """A row of λ and a row of κ for a piece's entries, from each level's roles, and times `penalty`."""
    result, start = np.zeros((2, 1 + sum(len(level.counts) for level in levels)), np.float32), 1
    for level, inputs, own_roles in zip(levels, laws_inputs(levels, statistics), roles):
        logs = result[:, start : (start := start + len(level.counts))]
        for name, values in inputs._asdict().items():
            pair = np.array([POWERS[role].get(name, (0, 0)) for role in own_roles], np.float32).sum(axis=0)
            if pair.any():
                logs += pair[:, None] * values
        np.exp(logs, out=logs)
    result *= penalty
    return result
