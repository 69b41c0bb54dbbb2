"""Drawing lines from a model, one token at a time. The draws are numpy's, on the CPU, for every device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchhw.lm.dense.model import LOGITS_AT_ONCE, LinearLM
from torchhw.lm.sparse.model import SparseLM
from torchhw.lm.vocabulary import BOUNDARY_ID
from torchhw.runtime.jit import kernel

_LOGITS_PER_DRAW = LOGITS_AT_ONCE // 4  # a draw passes over them several times, so they should stay in cache
_LOWEST_TEMPERATURE = 1e-30  # a lower one may be 0 in float32


@torch.no_grad()
def logits_on_cpu(module: LinearLM | SparseLM, contexts: Tensor) -> Tensor:
    """Logits for contexts that are on the CPU, where a sparse model reads them."""
    if isinstance(module, LinearLM):
        contexts = contexts.to(module.weight.device)
    return module(contexts).cpu()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Sampler:
    module: LinearLM | SparseLM
    temperature: float
    top_k: int | None
    never_unknown: bool  # the unknown word is then the last token
    random: np.random.Generator

    def continuations(self, context: Tensor, count: int, max_tokens: int) -> list[list[int]]:
        """`count` runs of ids that follow `context`, each up to the end of its line."""
        lines: list[list[int]] = [[] for _ in range(count)]
        at_once = max(1, _LOGITS_PER_DRAW // self.module.vocab_size)
        for growing in torch.arange(count, device="cpu").split(at_once):
            contexts = context.expand(len(growing), -1)
            for _ in range(max_tokens):
                tokens = self._draw(contexts)
                goes_on = tokens != BOUNDARY_ID
                contexts, growing = torch.column_stack([contexts[:, 1:], tokens])[goes_on], growing[goes_on]
                if not len(growing):
                    break
                for line, token in zip(growing.tolist(), contexts[:, -1].tolist()):
                    lines[line].append(token)
        return lines

    def _draw(self, contexts: Tensor) -> Tensor:
        logits = logits_on_cpu(self.module, contexts)
        if self.never_unknown:
            logits[:, -1].fill_(-math.inf)
        if self.temperature == 0:
            return logits.argmax(1)
        if self.top_k is None or self.top_k >= logits.shape[1]:
            return self._pick_columns(logits)
        top = logits.topk(self.top_k)
        return top.indices.gather(1, self._pick_columns(top.values)[:, None])[:, 0]

    def _pick_columns(self, logits: Tensor) -> Tensor:
        logits -= logits.amax(1, keepdim=True)
        weights = logits.div_(max(self.temperature, _LOWEST_TEMPERATURE)).exp_().numpy()
        return torch.from_numpy(_pick(weights, self.random.random(len(weights)) * weights.sum(1)))


@kernel
def _pick(weights: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Where each row's running sum passes its mark. Frequent tokens come first, so that is usually soon."""
    picks = np.zeros(len(weights), np.int64)
    for row in range(len(weights)):
        left = marks[row]
        for token in range(weights.shape[1]):
            if weights[row, token] > 0:
                picks[row], left = token, left - weights[row, token]
                if left < 0:
                    break
    return picks
