"""Drawing lines from a model, one token at a time. numpy draws on the CPU, so a seed works on any device."""

from dataclasses import dataclass

import numpy as np

from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.scoring.score import Recent, open_ids_of
from torchhw.lm.text.vocabulary import BOUNDARY_ID
from torchhw.runtime.jit import kernel

_LOGITS_PER_DRAW = 2**20  # a draw passes over them several times, so they should stay in cache
_LOWEST_TEMPERATURE = 1e-30  # a lower one may be 0 in float32


@dataclass(frozen=True)
class Sampler:
    model: Mixture
    temperature: float
    top_k: int | None
    never_unknown: bool
    random: np.random.Generator

    def continuations(self, state: Recent, count: int, max_tokens: int) -> list[list[str]]:
        """`count` runs of tokens that follow a decoder's state, each up to the end of its line."""
        model = self.model
        start, new_tokens = open_ids_of(state, len(model.vocabulary))
        tokens, memory = (*model.vocabulary.tokens, *new_tokens), model.memory
        lines: list[list[str]] = [[] for _ in range(count)]
        at_once = max(1, _LOGITS_PER_DRAW // max(len(tokens), memory))
        for first in range(0, count, at_once):
            growing = np.arange(first, min(first + at_once, count))
            recent = np.tile(start, (len(growing), 1))
            for _ in range(max_tokens):
                drawn = self._draw(model.distributions(recent, len(new_tokens), np.float32))
                goes_on = drawn != BOUNDARY_ID
                recent, growing = np.column_stack([recent, drawn])[goes_on, -memory:], growing[goes_on]
                if not len(growing):
                    break
                for line, token in zip(growing.tolist(), recent[:, -1].tolist()):
                    lines[line].append(tokens[token])
        return lines

    def _draw(self, logits: np.ndarray) -> np.ndarray:
        if self.never_unknown:
            logits[:, self.model.vocabulary.unknown] = -np.inf
        if self.temperature == 0:
            return np.asarray(logits.argmax(1))
        if self.top_k is None or self.top_k >= logits.shape[1]:
            return self._pick_columns(logits)
        top = np.argpartition(logits, -self.top_k)[:, -self.top_k :]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(logits, top, 1)), 1)
        return np.asarray(top[np.arange(len(top)), self._pick_columns(np.take_along_axis(logits, top, 1))])

    def _pick_columns(self, logits: np.ndarray) -> np.ndarray:
        logits -= logits.max(1, keepdims=True)
        with np.errstate(over="ignore"):
            logits /= max(self.temperature, _LOWEST_TEMPERATURE)
        weights = np.exp(logits, out=logits)
        return _pick(weights, self.random.random(len(weights)) * weights.sum(1))


@kernel
def _pick(weights: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Return where each row's running sum first exceeds its mark.

    Frequent tokens come first, so it is usually soon.
    """
    picks = np.zeros(len(weights), np.int64)
    for row in range(len(weights)):
        left = marks[row]
        for token in range(weights.shape[1]):
            if weights[row, token] > 0:
                picks[row], left = token, left - weights[row, token]
                if left < 0:
                    break
    return picks
