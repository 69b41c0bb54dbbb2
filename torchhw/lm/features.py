"""The feature maps ψ. Each is a row of blocks, and each block is one-hot in a few context tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchhw.errors import InputError, require_count
from torchhw.lm.blocks import Block, blocks_of, context_of


@dataclass(frozen=True)
class FeatureMap:
    """A model's ψ for a vocabulary of a given size."""

    name: str
    vocab_size: int
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, name: str, vocab_size: int, context: int | None = None) -> "FeatureMap":
        blocks = blocks_of(name, context)
        require_count("vocab_size", vocab_size)
        return cls(name, int(vocab_size), blocks)

    @property
    def context(self) -> int:
        """How many tokens ψ reads."""
        return context_of(self.blocks)

    @property
    def size(self) -> int:
        """The length of ψ."""
        return sum(self.vocab_size ** len(block) for block in self.blocks)

    @property
    def block_starts(self) -> dict[Block, int]:
        """Where each block begins in ψ."""
        starts, start = {}, 0
        for block in self.blocks:
            starts[block] = start
            start += self.vocab_size ** len(block)
        return starts

    def recent(self, contexts: Tensor) -> Tensor:
        """Check ids of shape (..., context or more) in reading order; return them as (lag, example)."""
        if contexts.is_floating_point() or contexts.dim() == 0 or contexts.shape[-1] < self.context:
            raise InputError(
                f"contexts must be integer ids of shape (..., {self.context}); "
                f"got {contexts.dtype} of shape {tuple(contexts.shape)}"
            )
        ids = self._checked(contexts.long())
        return ids.reshape(-1, contexts.shape[-1]).T.flip(0)[: self.context]

    def _checked(self, ids: Tensor) -> Tensor:
        """An id out of range must fail: it would find another context's weights, or another block's."""
        if not ids.is_cpu or torch.compiler.is_compiling():
            # Reading the ids would wait for the device. `gather` checks them there, as nn.Embedding does.
            every_id = torch.arange(self.vocab_size, device=ids.device)
            return every_id.gather(0, ids.reshape(-1)).view(ids.shape)
        if ids.numel():
            low, high = map(int, ids.aminmax())
            if low < 0 or high >= self.vocab_size:
                raise InputError(
                    f"token id {low if low < 0 else high} is out of range "
                    f"for a vocabulary of {self.vocab_size} (0 to {self.vocab_size - 1})"
                )
        return ids

    def indices(self, contexts: Tensor) -> list[Tensor]:
        """For each block, where each example's ψ has its one."""
        recent = self.recent(contexts)
        indices = []
        for (first, *rest), start in self.block_starts.items():
            index = recent[first]
            for lag in rest:
                index = index * self.vocab_size + recent[lag]
            indices.append(index + start if start else index)
        return indices

    def explicit(self, contexts: Tensor) -> Tensor:
        """ψ itself. Models never build it.

        Args:
            contexts: Integer ids of shape (..., context), in reading order.

        Returns:
            Zeros and ones, of shape (..., size).

        Example:
            >>> import torch
            >>> from torchhw.lm import LinearLM
            >>> LinearLM(3, "concat").feature_map.explicit(torch.tensor([2, 0]))
            tensor([1., 0., 0., 0., 0., 1.])
        """
        ones = torch.stack(self.indices(contexts), 1)
        psi = torch.zeros(len(ones), self.size, device=contexts.device).scatter_(1, ones, 1.0)
        return psi.reshape(*contexts.shape[:-1], self.size)
