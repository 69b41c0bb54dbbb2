"""The same linear model at word scale: a weight only where its (feature, outcome) occurs in training."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from torchhw.errors import InputError
from torchhw.lm.dense.model import LOGITS_AT_ONCE, LinearLM
from torchhw.lm.features import Block, FeatureMap
from torchhw.lm.sparse.loss import Objective
from torchhw.lm.sparse.scoring import Scorer
from torchhw.lm.sparse.trie import Links, Tally, Trie, build_trie, check_trie, descend, link, spread_entries
from torchhw.lm.text import Corpus
from torchhw.runtime.ranks import ALONE, Ranks

_NEVER = -40.0  # the starting bias of a token that the text lacks


def starting_bias(corpus: Corpus) -> Tensor:
    """Each token's log frequency."""
    counts = np.bincount(corpus.ids, minlength=len(corpus.vocabulary))
    return torch.from_numpy(counts / len(corpus)).log().clamp(min=_NEVER)


class SparseLM(nn.Module):
    """`logit(w) = bias[w] + Σ θ[feature, w]` over the context's features, with an exact softmax.

    `weight` is one vector: the bias, which starts at the log frequencies, and then θ's entries.
    """

    def __init__(self, corpus: Corpus | Trie, features: str = "all", context: int | None = None) -> None:
        super().__init__()
        self.vocab_size = corpus.vocab_size if isinstance(corpus, Trie) else len(corpus.vocabulary)
        self.feature_map = FeatureMap.of(features, self.vocab_size, context)
        self.features, self.context = features, self.feature_map.context
        self.corpus: Corpus | None = None
        self.tally: Tally | None = None
        if isinstance(corpus, Trie):  # a saved model's
            check_trie(corpus, self.feature_map)
            self.trie = corpus
        else:
            self.corpus = corpus
            self.trie, self.tally = build_trie(corpus, self.feature_map)
        self.weight = nn.Parameter(torch.from_numpy(np.zeros(len(self.trie.outcomes), np.float32)))
        if self.corpus:
            self.bias.data.copy_(starting_bias(self.corpus))
        self._scorer: Scorer | None = None

    @property
    def bias(self) -> Tensor:
        return self.weight[: self.vocab_size]

    @cached_property
    def links(self) -> Links:
        return link(self.trie)

    def extra_repr(self) -> str:
        return f"{self.vocab_size}, {self.features!r}, context={self.context}, weights={len(self.weight):,}"

    def forward(self, contexts: Tensor) -> Tensor:
        """Logits of shape (..., vocab_size) for integer contexts of shape (..., context) in reading order."""
        history = np.ascontiguousarray(self.feature_map.recent(contexts).cpu().numpy(), np.int32)
        nodes = descend(self.trie, history)
        if self.context > 1:
            nodes = np.vstack([nodes, 1 + history[1]])
        cells, entries = map(torch.from_numpy, spread_entries(self.trie, nodes))
        active = self.weight.index_select(0, entries.to(self.weight.device))
        logits = self.bias.repeat(history.shape[1]).index_add_(0, cells.to(active.device), active)
        return logits.view(*contexts.shape[:-1], self.vocab_size)

    def loss(self, corpus: Corpus) -> Tensor:
        """The mean cross-entropy. On the corpus that the model was built from, it never forms logits."""
        return self.objective(corpus)()

    def objective(self, corpus: Corpus, ranks: Ranks = ALONE, backend: str = "auto") -> Callable[[], Tensor]:
        """`loss` with the preparation done once. Ranks share the work, and each gets the whole result."""
        if corpus is not self.corpus or self.tally is None:
            return lambda: self._loss_from_logits(corpus)
        objective = Objective(self.trie, self.links, self.tally, ranks)
        return lambda: objective(self.weight, backend)

    def _loss_from_logits(self, corpus: Corpus) -> Tensor:
        size = max(1, LOGITS_AT_ONCE // self.vocab_size)
        contexts, outcomes = (
            tensor.to(self.weight.device).split(size) for tensor in corpus.examples(self.context)
        )
        parts = [nn.functional.cross_entropy(self(x), y, reduction="sum") for x, y in zip(contexts, outcomes)]
        return torch.stack(parts).sum() / len(corpus)

    def log_probabilities(self, corpus: Corpus) -> np.ndarray:
        """The log probability of each event, worked out on the CPU."""
        if len(corpus.vocabulary) != self.vocab_size:
            raise InputError(f"the text has {len(corpus.vocabulary)} tokens, and the model {self.vocab_size}")
        weights = self.weight.detach().cpu()
        if self._scorer is None or not torch.equal(weights, torch.from_numpy(self._scorer.weights)):
            self._scorer = Scorer(self.trie, self.links, weights.numpy())
        return self._scorer(corpus)

    @torch.no_grad()
    def to_dense(self) -> LinearLM:
        """The equal `nn.Linear`, if it fits."""
        size, trie = self.vocab_size, self.trie
        dense = LinearLM(size, self.features, self.context, True, self.weight.device, self.weight.dtype)
        dense.bias.copy_(self.bias)
        nodes_of_block: dict[Block, np.ndarray] = {(1,): np.arange(1, 1 + size)}
        index = trie.tokens.astype(np.int64)  # each node's place in its block
        for level, (start, stop) in enumerate(trie.levels()):
            index[start:stop] += size * index[self.links.node_parents[start:stop]]
            nodes_of_block[tuple(range(level + 1))] = np.arange(start, stop)
        offset = 0
        for block in self.feature_map.blocks:
            nodes = nodes_of_block[block]
            cells, entries = spread_entries(trie, nodes[None])
            dense.weight[cells % size, offset + index[nodes][cells // size]] = self.weight[entries]
            offset += size ** len(block)
        return dense
