"""A source as weights on (context, next token): all that a loss depends on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.lm.text import Corpus


def distinct_pairs(
    major: Tensor, minor: Tensor, size: int, inverse: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct (major, minor) in order, how often each occurs, and which of them each given pair is.

    Without `inverse` the last is left empty, which is faster.
    """
    keys = torch.add(minor, major.long(), alpha=size)
    if inverse:
        keys, order = keys.sort()
        keys, groups, times = keys.unique_consecutive(return_inverse=True, return_counts=True)
        which = torch.empty_like(order).scatter_(0, order, groups)
    else:
        keys.numpy().sort()
        keys, times = keys.unique_consecutive(return_counts=True)
        which = keys.new_empty(0)
    major = keys // size
    return major, keys.sub_(major, alpha=size), times, which


@dataclass(frozen=True, eq=False)
class Counts:
    """`contexts[rows[i]]` is followed by `outcomes[i]` with weight `weights[i]` > 0, sorted by row."""

    contexts: Tensor  # distinct, in reading order
    rows: Tensor
    outcomes: Tensor
    weights: Tensor  # float64
    vocab_size: int

    @classmethod
    def of(cls, source: "Corpus | Counts", context: int = 2) -> "Counts":
        """A corpus's counts with `context` tokens, or given counts with only their last `context`."""
        if isinstance(source, Corpus):
            contexts, outcomes = source.examples(context)
            return cls._merged(contexts, outcomes, None, len(source.vocabulary))
        if source.contexts.shape[1] < context:
            raise InputError(f"these counts have {source.contexts.shape[1]} tokens of context, not {context}")
        if source.contexts.shape[1] == context:
            return source
        return source.given(list(range(-context, 0)))

    @classmethod
    def from_table(cls, table: Any, context_weights: Any = None) -> "Counts":
        """The source f*: `table[b, a, w]` is f*(w | b, a), in reading order, or `table[a, w]` is f*(w | a).

        `context_weights[b, a]` or `[a]` is the distribution over contexts, uniform by default.
        """
        table = torch.as_tensor(table, dtype=torch.float64)
        if table.dim() not in (2, 3) or len(set(table.shape)) != 1 or not table.numel():
            raise InputError(f"f* must have shape (m, m) or (m, m, m); got {tuple(table.shape)}")
        totals = table.sum(-1, keepdim=True)
        if not ((table >= 0).all() and ((totals - 1).abs() < 1e-5).all()):
            raise InputError("f* must hold probabilities that sum to 1 along its last dimension")
        shares = torch.ones(table.shape[:-1]) if context_weights is None else context_weights
        shares = torch.as_tensor(shares, dtype=torch.float64)
        if shares.shape != table.shape[:-1] or not ((shares >= 0).all() and 0 < shares.sum() < torch.inf):
            raise InputError(f"context_weights must be non-negative, of shape {tuple(table.shape[:-1])}")
        size = len(table)
        joint = (shares[..., None] * table / totals).expand(size, size, size)
        cells = joint.nonzero()
        return cls._merged(cells[:, :2], cells[:, 2], joint[joint > 0] / joint.sum(), size)

    @classmethod
    def _merged(cls, contexts: Tensor, outcomes: Tensor, weights: Tensor | None, size: int) -> "Counts":
        rows, distinct = torch.zeros_like(outcomes), contexts.new_empty(1, 0)
        for tokens in contexts.T.flip(0):  # so that contexts with one last token are neighbours
            shorter, older, _, rows = distinct_pairs(rows, tokens, size)
            distinct = torch.column_stack([older, distinct[shorter]])
        rows, outcomes, times, merged = distinct_pairs(rows, outcomes, size)
        return cls(
            distinct, rows, outcomes, times.double() if weights is None else merged.bincount(weights), size
        )

    def given(self, columns: list[int]) -> "Counts":
        """The counts that remain when only these columns of the contexts are known."""
        return self._merged(
            self.contexts[:, columns][self.rows], self.outcomes, self.weights, self.vocab_size
        )

    @property
    def context_totals(self) -> Tensor:
        return self.rows.bincount(self.weights)

    def entropy(self) -> float:
        """The conditional entropy of the next token: the lowest loss of any model of these contexts."""
        surprise = (self.context_totals[self.rows] / self.weights).log()
        return float(self.weights @ surprise / self.weights.sum())

    def table(self) -> Tensor:
        """The weights as a dense (context, next token) matrix."""
        table = self.weights.new_zeros(len(self.contexts), self.vocab_size)
        return table.index_put_((self.rows, self.outcomes), self.weights)
