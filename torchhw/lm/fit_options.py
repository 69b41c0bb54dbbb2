"""The arguments of `fit`, in the form that fitting.py and training.py pass around."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torchhw.errors import InputError, require_choice, require_count, require_non_negative
from torchhw.lm.features import blocks_of, context_of
from torchhw.lm.recall.weights import MAX_RECALL
from torchhw.lm.text.corpus import Corpus
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks

if TYPE_CHECKING:
    import torch

_MOST_PRUNED = 1_000_000_000


class FitOptions(NamedTuple):
    features: str
    context: int | None
    prune: int | Sequence[int]
    steps: int | None
    lr: float | None
    penalty: float
    device: "str | torch.device"
    backend: str
    ranks: Ranks
    folder: Path | None = None  # where finished pieces wait; by default they stay in memory

    @property
    def thresholds(self) -> tuple[int, ...]:
        """`prune` for each order from 1, with at least two. The last also holds for all higher orders."""
        listed = tuple(self.prune) if isinstance(self.prune, Iterable) else (0, 0, self.prune)
        return listed + listed[-1:]

    @property
    def is_compiled(self) -> bool:
        """Whether pieces are trained by the CPU's kernel, which needs no torch."""
        return self.backend == "auto" and (self.device == "cpu" or resolve_device(self.device).type == "cpu")

    def check(self, dense: bool, recall: int, classes: bool) -> None:
        """Refuse a bad setting before any work is done."""
        context = context_of(blocks_of(self.features, self.context))
        thresholds = self.thresholds
        for threshold in thresholds or [self.prune]:
            require_count("prune", threshold, 0, _MOST_PRUNED)
        if list(thresholds) != sorted(thresholds):
            raise InputError(f"prune must not fall from one order to the next; got {self.prune}")
        require_count("recall", recall, 0, MAX_RECALL)
        require_count("steps", self.steps or 0, 0)
        require_non_negative("lr", self.lr or 0)
        require_non_negative("penalty", self.penalty)
        require_choice("backend", self.backend, ("auto", "tensor", "triton"))
        if dense and (any(thresholds) or recall or classes):
            raise InputError("prune, recall and classes are for the sparse model, not a dense one")
        highest = 2 if self.features == "concat" else context + 1
        if len(set(thresholds[highest - 1 :])) > 1:
            raise InputError(
                f"prune has a threshold for runs of over {highest} tokens, and these features have none"
            )
        if self.device != "cpu":
            resolve_device(self.device)


class HeldOut(NamedTuple):
    """A validation text."""

    corpus: Corpus
    spelling_loss: float  # what its unknown words' spellings add to its mean loss
