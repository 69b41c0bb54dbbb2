"""The same linear model at word scale: a weight only where its (feature, outcome) occurs in training."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from torchhw.errors import InputError
from torchhw.lm.dense.model import LOGITS_AT_ONCE, LinearLM
from torchhw.lm.features import BEFORE_LAST, FeatureMap, last_tokens
from torchhw.lm.sparse.counting import Tally, build_trie
from torchhw.lm.sparse.gradient import CountedTrie
from torchhw.lm.sparse.links import Links, link
from torchhw.lm.sparse.loss import Objective
from torchhw.lm.sparse.scoring import Scorer
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, Trie, check_trie, find_nodes, spread_entries
from torchhw.lm.text import Corpus
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import ALONE, Ranks

_NEVER = -40.0  # the starting bias of a token that the text lacks


def starting_bias(corpus: Corpus) -> Tensor:
    """Each token's log frequency."""
    counts = np.bincount(corpus.ids, minlength=len(corpus.vocabulary))
    return torch.from_numpy(counts / len(corpus)).log().clamp(min=_NEVER)


class SparseLM(nn.Module):
    """A linear language model with a weight only for each (feature, outcome) that a text has.

        logit(w) = bias[w] + Σ θ[feature, w] over the context's features

    Every other θ is 0. The softmax is exact, yet the loss on the training text makes no pass over the
    vocabulary. A new model predicts the tokens' frequencies; `fit` builds one and trains it.

    Args:
        corpus: The training text, which decides what weights exist. `LanguageModel.load` passes a saved
            model's tree of contexts instead.
        features: "onehot", "concat", "outer" or "all".
        context: How many tokens the features "all" read, from 1 to 12. The default is 4.
        device: Where the text is counted, and where the weights are put.

    Attributes:
        weight: One vector: the bias, and then the entries of θ.

    Example:
        >>> from torchhw.lm import Corpus, SparseLM
        >>> SparseLM(Corpus.from_text("a b\\na c"), "onehot")
        SparseLM(4, 'onehot', context=1, weights=9)
    """

    def __init__(
        self,
        corpus: Corpus | Trie,
        features: str = "all",
        context: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__()
        place = resolve_device(device)
        self.vocab_size = corpus.vocab_size if isinstance(corpus, Trie) else len(corpus.vocabulary)
        self.feature_map = FeatureMap.of(features, self.vocab_size, context)
        self.features, self.context = features, self.feature_map.context
        self.corpus: Corpus | None = None
        self.tally: Tally | None = None
        if isinstance(corpus, Trie):
            check_trie(corpus, self.feature_map)
            self.trie = corpus
        else:
            self.corpus = corpus
            self.trie, self.tally = build_trie(corpus, self.feature_map, place)
        self.weight = nn.Parameter(zeros(len(self.trie.outcomes), place))
        if self.corpus:
            self.bias.data.copy_(starting_bias(self.corpus))
        self._scorer: Scorer | None = None

    @property
    def bias(self) -> Tensor:
        """Each token's bias: a view of the start of `weight`."""
        return self.weight[: self.vocab_size]

    @cached_property
    def links(self) -> Links:
        """The ways back up the tree of contexts, found on first use."""
        return link(self.trie)

    def extra_repr(self) -> str:
        """The model's shape, as `repr` shows it."""
        return f"{self.vocab_size}, {self.features!r}, context={self.context}, weights={len(self.weight):,}"

    def forward(self, contexts: Tensor) -> Tensor:
        """The logits of every token after each context.

        The tree is searched on the CPU, so contexts that are given there save a wait for the device.

        Args:
            contexts: Integer ids of shape (..., context), in reading order.

        Returns:
            Logits of shape (..., vocab_size), on the weights' device.

        Raises:
            InputError: If an id is out of range, or the contexts are too short.

        Example:
            >>> from torchhw.lm import Corpus, SparseLM
            >>> corpus = Corpus.from_text("a b\\na c")
            >>> contexts, outcomes = corpus.examples(4)
            >>> SparseLM(corpus)(contexts).shape
            torch.Size([6, 4])
        """
        history = np.ascontiguousarray(self.feature_map.recent(contexts.cpu()).numpy(), np.int32)
        nodes = find_nodes(self.trie, history)
        if self.context > 1:
            nodes = np.vstack([nodes, FIRST_SKIP_NODE + history[1]])
        cells, entries = (
            torch.from_numpy(x).to(self.weight.device) for x in spread_entries(self.trie, nodes)
        )
        logits = self.bias.repeat(history.shape[1]).index_add_(0, cells, self.weight.index_select(0, entries))
        return logits.view(*contexts.shape[:-1], self.vocab_size)

    def loss(self, corpus: Corpus) -> Tensor:
        """The mean cross-entropy, `-mean(log p(next | context))`, without any penalty.

        Args:
            corpus: A text in the model's vocabulary. On the one that the model was built from, no logits
                are formed, which is far faster.

        Returns:
            A scalar that supports `backward()`.

        Example:
            >>> from torchhw.lm import Corpus, SparseLM
            >>> corpus = Corpus.from_text("a b\\na c")
            >>> round(SparseLM(corpus).loss(corpus).item(), 4)
            1.3297
        """
        return self.objective(corpus)()

    def objective(self, corpus: Corpus, ranks: Ranks = ALONE, backend: str = "auto") -> Callable[[], Tensor]:
        """`loss` as a function of no arguments, prepared once for a training loop.

        Args:
            corpus: As for `loss`.
            ranks: The processes that share the work. Each gets its own term of the loss: `ranks.backward`
                then sums the gradients, and `ranks.add_up` the terms.
            backend: "auto" uses compiled kernels on the CPU, and "tensor" the operations that a GPU runs.

        Returns:
            A function that gives the loss at the model's current weights.

        Example:
            >>> from torchhw.lm import Corpus, SparseLM
            >>> from torchhw.optim import Adam
            >>> corpus = Corpus.from_text("a b\\na c")
            >>> model = SparseLM(corpus)
            >>> loss_of, optimizer = model.objective(corpus), Adam(model.parameters(), lr=0.5)
            >>> for step in range(50):
            ...     optimizer.zero_grad()
            ...     loss_of().backward()
            ...     optimizer.step()
            >>> round(loss_of().item(), 2)
            0.23
        """
        if corpus is not self.corpus or self.tally is None:
            return lambda: self._loss_from_logits(corpus, ranks)
        objective = Objective(CountedTrie(self.trie, self.links, self.tally), ranks, backend)
        return lambda: objective(self.weight)

    def _loss_from_logits(self, corpus: Corpus, ranks: Ranks) -> Tensor:
        own, at_once = ranks.share(len(corpus)), max(1, LOGITS_AT_ONCE // self.vocab_size)
        contexts, outcomes = corpus.examples(self.context)
        batches = zip(contexts[own].split(at_once), outcomes[own].to(self.weight.device).split(at_once))
        parts = [nn.functional.cross_entropy(self(x), y, reduction="sum") for x, y in batches]
        return torch.stack(parts).sum() / len(corpus)

    def log_probabilities(self, corpus: Corpus) -> np.ndarray:
        """`log p(next | context)` for each event of a text, worked out on the CPU.

        Args:
            corpus: Any text in the model's vocabulary.

        Returns:
            A float64 array with one number for each event.

        Example:
            >>> import numpy as np
            >>> from torchhw.lm import Corpus, SparseLM
            >>> corpus = Corpus.from_text("a a a")
            >>> np.exp(SparseLM(corpus).log_probabilities(corpus)).round(2)
            array([0.75, 0.75, 0.75, 0.25])
        """
        if len(corpus.vocabulary) != self.vocab_size:
            raise InputError(f"the text has {len(corpus.vocabulary)} tokens, and the model {self.vocab_size}")
        weights = self.weight.detach().cpu()
        if self._scorer is None or not torch.equal(weights, torch.from_numpy(self._scorer.weights)):
            self._scorer = Scorer(self.trie, self.links, weights.numpy())
        return self._scorer(corpus)

    @torch.no_grad()
    def to_dense(self) -> LinearLM:
        """The equal `nn.Linear`, with a zero for each weight that this model lacks.

        Returns:
            A `LinearLM` with a bias, on the same device.

        Raises:
            InputError: If the dense model would be too large.

        Example:
            >>> from torchhw.lm import Corpus, SparseLM
            >>> SparseLM(Corpus.from_text("a b\\na c"), "outer").to_dense()
            LinearLM(in_features=16, out_features=4, bias=True)
        """
        size, trie = self.vocab_size, self.trie
        dense = LinearLM(size, self.features, self.context, True, self.weight.device, self.weight.dtype)
        dense.bias.copy_(self.bias)
        nodes_of_block = {BEFORE_LAST: trie.skip_nodes}
        place_in_block = trie.tokens.astype(np.int64)
        for length, nodes in enumerate(trie.levels(), 1):
            place_in_block[nodes] += size * place_in_block[self.links.node_parents[nodes]]
            nodes_of_block[last_tokens(length)] = nodes
        for block, start in self.feature_map.block_starts.items():
            entries = trie.entries(nodes_of_block[block])
            columns = start + place_in_block[self.links.nodes[entries]]
            dense.weight[trie.outcomes[entries].astype(np.int64), columns] = self.weight[entries]
        return dense


def zeros(size: int, device: torch.device) -> Tensor:
    """A float32 vector. On the CPU it is numpy's, whose huge pages speed up every step."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(size, np.float32))
    return torch.zeros(size, dtype=torch.float32, device=device)
