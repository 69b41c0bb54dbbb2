"""The sparse model's loss on its training text, by whichever means suits the weights' device."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.sparse.counting import own_tokens
from torchhw.lm.sparse.layout import CountedTrie
from torchhw.lm.sparse.loss_tensors import TensorLoss
from torchhw.lm.sparse.softmax import Softmax
from torchhw.runtime.ranks import Ranks


class Objective:
    """Maps weights to this rank's own term of the mean cross-entropy, which supports `backward()`.

    Ranks divide the contexts by last token. Given the softmax of a `shard`, the tree and the weights are only
    this rank's, and `backward()` gives their gradient of the whole loss.
    """

    def __init__(self, text: CountedTrie, ranks: Ranks, backend: str, shard: Softmax | None = None) -> None:
        self.text, self.ranks, self.backend, self.shard = text, ranks, backend, shard
        self.is_shard = shard is not None
        self.own = own_tokens(text.tally.entries[: text.trie.vocab_size], ranks)
        self._on_device: dict[torch.device, TensorLoss] = {}

    @cached_property
    def softmax(self) -> Softmax:
        return self.shard or Softmax(self.text.trie, self.text.links, self.own)

    def __call__(self, weights: Tensor) -> Tensor:
        if weights.is_cpu and self.backend == "auto":
            find = partial(self._by_kernels, weights.detach().numpy())
            return KnownGradient.apply(weights, find)  # type: ignore[no-any-return, no-untyped-call]
        if weights.device not in self._on_device:
            self._on_device = {
                weights.device: TensorLoss(self.text, self.own, self.ranks.size, weights.device)
            }
        wide = weights.double()
        if self.is_shard and self.ranks.size > 1 and wide.requires_grad:
            wide.register_hook(self._add_up_shared)
        return self._on_device[weights.device](wide)

    def _by_kernels(self, weights: np.ndarray) -> tuple[float, Tensor]:
        trie, _, tally = self.text
        loss, gradient = self.softmax.loss_and_gradient(weights, tally, self.ranks, self.is_shard)
        if self.ranks.size > 1 and not self.is_shard:
            is_own = np.zeros(len(weights), bool)
            for entries in (trie.shared_entries, *map(trie.entries, trie.levels(self.own))):
                is_own[entries] = True
            gradient[~is_own] = 0
        return loss, torch.from_numpy(gradient)

    def _add_up_shared(self, gradient: Tensor) -> None:
        self.ranks.add_up(gradient[self.text.trie.shared_entries])


class KnownGradient(torch.autograd.Function):
    """`apply(weights, find)` hands autograd the loss and the gradient that `find()` gives."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, find: Callable[[], tuple[float, Tensor]]) -> Tensor:
        loss, gradient = find()
        ctx.save_for_backward(gradient)
        return torch.tensor(loss, dtype=torch.float64, device=weights.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient if upstream == 1 else gradient * upstream), None
