"""A dense or sparse model with its vocabulary: one path for scoring, sampling, saving and loading."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice, require_count, require_non_negative
from torchhw.lm.dense.model import LOGITS_AT_ONCE, LinearLM
from torchhw.lm.sparse.model import SparseLM
from torchhw.lm.sparse.trie import Trie
from torchhw.lm.text import BOUNDARY, UNITS, UNKNOWN, Corpus, Vocabulary, composed
from torchhw.runtime.jit import kernel
from torchhw.runtime.ranks import ALONE
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import open_model, write_model

MAX_SAMPLES = 1_000_000


class Evaluation(NamedTuple):
    events: int
    unknown: int  # the events scored as the unknown word
    loss: float
    perplexity: float
    perplexity_known: float  # without those events
    line_numbers: np.ndarray  # of the non-blank lines
    line_events: np.ndarray
    line_log_probabilities: np.ndarray


@dataclass(frozen=True)
class LanguageModel:
    module: LinearLM | SparseLM
    vocabulary: Vocabulary
    added_unknown: bool = False  # the training text had no <unk>, so samples have none either
    training_loss: float | None = None

    def __post_init__(self) -> None:
        if len(self.vocabulary) != self.module.vocab_size:
            raise InputError(
                f"the vocabulary has {len(self.vocabulary)} tokens, and the model {self.module.vocab_size}"
            )

    def evaluate(self, text: str | Corpus) -> Evaluation:
        """Score a string, or a corpus read with this model's vocabulary."""
        corpus = Corpus.from_text(text, vocabulary=self.vocabulary) if isinstance(text, str) else text
        if corpus.vocabulary != self.vocabulary:
            raise InputError("the corpus has another vocabulary; read it with vocabulary=model.vocabulary")
        scores = self.module.log_probabilities(corpus)
        known = scores[corpus.ids != self.vocabulary.ids.get(UNKNOWN, -1)]
        ends = np.flatnonzero(corpus.ids == 0) + 1
        with np.errstate(over="ignore"):
            perplexities = np.exp([-scores.mean(), -known.mean()]).tolist()
        by_line = (
            corpus.line_numbers,
            np.diff(ends, prepend=0),
            np.add.reduceat(scores, np.append(0, ends[:-1])),
        )
        return Evaluation(
            len(scores), len(scores) - len(known), -float(scores.mean()), *perplexities, *by_line
        )  # type: ignore[call-arg]

    def _context(self, prompt: str) -> tuple[list[str], Tensor]:
        if "\n" in prompt or "\r" in prompt:
            raise InputError("a prompt must be one line")
        tokens = self.vocabulary.split(prompt)
        ids = [0] * self.module.context + self.vocabulary.encode(
            composed(token, self.vocabulary.unit) for token in tokens
        ).tolist()
        return tokens, torch.tensor(ids[-self.module.context :])

    @torch.no_grad()
    def _logits(self, contexts: Tensor) -> Tensor:
        return self.module(contexts.to(self.module.weight.device)).cpu()  # type: ignore[no-any-return]

    def most_likely(self, prompt: str = "", k: int = 10) -> list[tuple[str, float]]:
        """The `k` most likely next tokens and their probabilities. "\\n" is the end of the line."""
        require_count("k", k)
        top = self._logits(self._context(prompt)[1]).double().softmax(0).topk(min(k, len(self.vocabulary)))
        return [(self.vocabulary.tokens[i], p) for i, p in zip(top.indices.tolist(), top.values.tolist())]

    def sample(
        self,
        n: int = 1,
        prompt: str = "",
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        max_tokens: int = 1000,
    ) -> list[str]:
        """`n` lines that start with `prompt`. A temperature of 0 always takes the most likely token."""
        require_count("n", n, 1, MAX_SAMPLES)
        require_count("max_tokens", max_tokens)
        require_non_negative("temperature", temperature)
        if top_k is not None:
            require_count("top_k", top_k)
        random = ALONE.generator(seed)
        start, context = self._context(prompt)
        lines = [list(start) for _ in range(n)]
        for growing in torch.arange(n).split(max(1, LOGITS_AT_ONCE // 4 // len(self.vocabulary))):
            contexts = context.expand(len(growing), -1)
            for _ in range(max_tokens):
                tokens = self._draw(contexts, temperature, top_k, random)
                contexts = torch.column_stack([contexts[:, 1:], tokens])[tokens != 0]
                growing = growing[tokens != 0]
                if not len(growing):
                    break
                for line, token in zip(growing.tolist(), contexts[:, -1].tolist()):
                    lines[line].append(self.vocabulary.tokens[token])
        return [self.vocabulary.join(line) for line in lines]

    def _draw(
        self, contexts: Tensor, temperature: float, top_k: int | None, random: np.random.Generator
    ) -> Tensor:
        logits = self._logits(contexts)
        if self.added_unknown:
            logits[:, -1] = -math.inf
        if temperature == 0:
            return logits.argmax(1)
        candidates = None
        if top_k is not None and top_k < logits.shape[1]:
            logits, candidates = logits.topk(top_k)
        logits -= logits.amax(1, keepdim=True)
        weights = logits.div_(max(temperature, 1e-30)).exp_().numpy()
        picks = torch.from_numpy(_pick(weights, random.random(len(weights)) * weights.sum(1)))
        return picks if candidates is None else candidates.gather(1, picks[:, None])[:, 0]

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whole or not at all."""
        module = self.module
        arrays = {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        arrays |= module.trie._asdict() if isinstance(module, SparseLM) else {}
        arrays["vocabulary"] = np.frombuffer("\n".join(self.vocabulary.tokens[1:]).encode(), np.uint8)
        settings = {
            "sparse": isinstance(module, SparseLM),
            "features": module.features,
            "context": int(module.context),
            "unit": self.vocabulary.unit,
            "added_unknown": self.added_unknown,
            "training_loss": self.training_loss,
        }
        write_model(path, "lm", settings, arrays)

    @classmethod
    def load(cls, path: PathLike) -> "LanguageModel":
        with open_model(path, "lm") as (settings, arrays):
            require_choice("unit", settings["unit"], UNITS)
            tokens = (BOUNDARY, *arrays.pop("vocabulary").tobytes().decode().split("\n"))
            shape = (settings["features"], settings["context"])
            module: LinearLM | SparseLM
            if settings["sparse"]:
                module = SparseLM(Trie(*(arrays.pop(name) for name in Trie._fields)), *shape)
            else:
                module = LinearLM(len(tokens), *shape, bias="bias" in arrays)
            if not all(array.dtype.kind == "f" and array.max() < math.inf for array in arrays.values()):
                raise ValueError("its weights are not all numbers")
            module.load_state_dict(
                {name: torch.from_numpy(array) for name, array in arrays.items()}, assign=True
            )
            vocabulary = Vocabulary(tokens, settings["unit"])
            return cls(module, vocabulary, settings["added_unknown"], settings["training_loss"])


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
