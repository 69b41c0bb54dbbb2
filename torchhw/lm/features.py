"""The feature maps ψ. Each is a row of blocks, and each block is one-hot in a few context tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice, require_count

TEXTBOOK = ("onehot", "concat", "outer")
FEATURES = (*TEXTBOOK, "all")
MAX_CONTEXT = 12

Block = tuple[int, ...]  # the lags that it reads: 0 is the last token, 1 the one before it


@dataclass(frozen=True)
class FeatureMap:
    name: str
    vocab_size: int
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, name: str, vocab_size: int, context: int | None = None) -> "FeatureMap":
        require_choice("features", name, FEATURES)
        require_count("vocab_size", vocab_size)
        if name == "all":
            context = 4 if context is None else context
            require_count("context", context, 1, MAX_CONTEXT)
            products = (tuple(range(length)) for length in range(2, context + 1))
            return cls(name, int(vocab_size), (*((0,), (1,))[:context], *products))
        textbook = {"onehot": ((0,),), "concat": ((0,), (1,)), "outer": ((0, 1),)}
        features = cls(name, int(vocab_size), textbook[name])
        if context not in (None, features.context):
            raise InputError(
                f"{name} features have a context of {features.context}, not {context}; "
                "features 'all' can have any"
            )
        return features

    @property
    def context(self) -> int:
        return 1 + self.blocks[-1][-1]

    @property
    def size(self) -> int:
        return sum(self.vocab_size ** len(block) for block in self.blocks)

    def recent(self, contexts: Tensor) -> Tensor:
        """Check ids of shape (..., context or more) in reading order; return them as (lag, example)."""
        if contexts.is_floating_point() or contexts.dim() == 0 or contexts.shape[-1] < self.context:
            raise InputError(
                f"contexts must be integer ids of shape (..., {self.context}); "
                f"got {contexts.dtype} of shape {tuple(contexts.shape)}"
            )
        contexts = contexts.long()
        if contexts.numel() and not torch.compiler.is_compiling():
            low, high = map(int, contexts.aminmax())
            if low < 0 or high >= self.vocab_size:
                raise InputError(
                    f"token id {low if low < 0 else high} is out of range "
                    f"for a vocabulary of {self.vocab_size} (0 to {self.vocab_size - 1})"
                )
        return contexts.reshape(-1, contexts.shape[-1]).T.flip(0)[: self.context]

    def indices(self, contexts: Tensor) -> list[Tensor]:
        """For each block, where each example's ψ has its one."""
        recent = self.recent(contexts)
        indices, start = [], 0
        for first, *rest in self.blocks:
            index = recent[first]
            for lag in rest:
                index = index * self.vocab_size + recent[lag]
            indices.append(index + start if start else index)
            start += self.vocab_size ** (1 + len(rest))
        return indices

    def explicit(self, contexts: Tensor) -> Tensor:
        """ψ itself, of shape (..., size). Models never build it."""
        ones = torch.stack(self.indices(contexts), 1)
        psi = torch.zeros(len(ones), self.size, device=contexts.device).scatter_(1, ones, 1.0)
        return psi.reshape(*contexts.shape[:-1], self.size)
