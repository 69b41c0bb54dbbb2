"""The same linear model at word scale: a weight only where its (feature, outcome) occurs in training."""

import threading
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from torchhw.errors import InputError
from torchhw.lm.dense.feature_map import FeatureMap
from torchhw.lm.dense.model import LOGITS_AT_ONCE, LinearLM
from torchhw.lm.features import BEFORE_LAST, last_tokens
from torchhw.lm.sparse.loss import KnownGradient, TreeSums
from torchhw.lm.sparse.search import Links, find_nodes, link, spread_entries
from torchhw.lm.sparse.trie import FIRST_SKIP_NODE, Trie
from torchhw.lm.sparse.weights import SparseWeights, score_ids
from torchhw.lm.sparse.whole_tree import WholeTree
from torchhw.lm.text.corpus import Corpus, starting_bias
from torchhw.lm.text.vocabulary import Vocabulary
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import ALONE, Ranks
from torchhw.runtime.torch_private import seems_unwritten, watch_for_writes

_comparing = threading.Lock()  # so that no thread reads the weights while another marks them


class SparseLM(nn.Module):
    """A linear language model with a weight only for each (feature, outcome) that a text has.

        logit(w) = bias[w] + Σ θ[feature, w] over the context's features

    Every other θ is 0. The softmax is exact, yet the loss on the training text makes no pass over the
    vocabulary. A new model predicts the tokens' frequencies; `fit` builds one and trains it.

    Args:
        corpus: The training text, which decides what weights exist. A `LanguageModel` passes its tree
            of contexts instead.
        features: "onehot", "concat", "outer", "ngram" or "all".
        context: How many tokens the features "ngram" and "all" read, from 1 to 12. The default is 4.
        device: Where the weights are put.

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
        self.vocabulary: Vocabulary | None = None
        self._sums: TreeSums | None = None
        if isinstance(corpus, Trie):
            self.trie = corpus
        else:
            self.corpus, self.vocabulary = corpus, corpus.vocabulary
            self._tree = WholeTree.counted(corpus.ids, self.vocab_size, self.feature_map.blocks)
            self.trie = self._tree.trie
        weights = np.zeros(len(self.trie.outcomes), np.float32)
        if self.corpus:
            weights[: self.vocab_size] = starting_bias(self.corpus)
        self.weight = nn.Parameter(torch.tensor(weights, device=place))
        self._last_scored: SparseWeights | None = None
        self._watched: Tensor | None = None

    @property
    def bias(self) -> Tensor:
        """Each token's bias: a view of the start of `weight`."""
        return self.weight[: self.vocab_size]

    @cached_property
    def links(self) -> Links:
        """The ways back up the tree of contexts, found on first use."""
        return link(self.trie)

    @cached_property
    def _tree(self) -> WholeTree:
        return WholeTree.uncounted(self.trie)

    def _sums_on(self, device: torch.device) -> TreeSums:
        if self._sums is None or self._sums.device != device:
            self._sums = TreeSums(self._tree, device)
        return self._sums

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
        logits = self._logits(contexts.shape[:-1].numel(), *self._cells_and_entries(contexts))
        return logits.view(*contexts.shape[:-1], self.vocab_size)

    def _cells_and_entries(self, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """Find the entries that these contexts use, and where each belongs in their flattened logits."""
        history = np.ascontiguousarray(self.feature_map.recent(contexts.cpu()).numpy(), np.int32)
        nodes = find_nodes(self.trie, history)
        if self.context > 1:
            nodes = np.vstack([nodes, FIRST_SKIP_NODE + history[1]])
        cells, entries = (
            torch.from_numpy(x).to(self.weight.device) for x in spread_entries(self.trie, nodes)
        )
        return cells, entries

    def _logits(self, examples: int, cells: Tensor, entries: Tensor) -> Tensor:
        return self.bias.repeat(examples).index_add_(0, cells, self.weight.index_select(0, entries))

    def loss(self, corpus: Corpus) -> Tensor:
        """The mean cross-entropy, `-mean(log p(next | context))`, without any penalty.

        Args:
            corpus: A text in the model's vocabulary. On the one that the model was built from, the gradient
                needs no logits, which is far faster.

        Returns:
            A scalar that supports `backward()`.

        Raises:
            InputError: If the text has another vocabulary.

        Example:
            >>> from torchhw.lm import Corpus, SparseLM
            >>> corpus = Corpus.from_text("a b\\na c")
            >>> round(SparseLM(corpus).loss(corpus).item(), 4)
            1.3297
        """
        return self.objective(corpus)()

    def objective(self, corpus: Corpus, ranks: Ranks = ALONE) -> Callable[[], Tensor]:
        """`loss` as a function of no arguments, prepared once for a training loop.

        Args:
            corpus: As for `loss`.
            ranks: The processes that share the work. Each gets its own term of the loss: `ranks.backward`
                then sums the gradients, and `ranks.add_up` the terms.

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
        self._require_own_vocabulary(corpus)
        if self.corpus and np.array_equal(corpus.ids, self.corpus.ids):
            return lambda: self._sums_on(self.weight.device).mean_loss(self.weight) / ranks.size

        def on_other_text() -> Tensor:
            with_gradient = torch.is_grad_enabled() and self.weight.requires_grad
            find = partial(self._from_logits, corpus, ranks, with_gradient)
            return KnownGradient.apply(self.weight, find)  # type: ignore[no-any-return, no-untyped-call]

        return on_other_text

    def _require_own_vocabulary(self, corpus: Corpus) -> None:
        if len(corpus.vocabulary) != self.vocab_size:
            raise InputError(
                f"the text has a vocabulary of {len(corpus.vocabulary)}, and the model {self.vocab_size}"
            )
        if self.vocabulary and self.vocabulary.tokens != corpus.vocabulary.tokens:
            raise InputError("the text has another vocabulary than the model; read it with the model's")

    def _from_logits(self, corpus: Corpus, ranks: Ranks, with_gradient: bool) -> tuple[float, Tensor]:
        """Compute this rank's part of the loss on any text.

        Its gradient comes from logits, a batch at a time.
        """
        own, at_once = ranks.share(len(corpus)), max(1, LOGITS_AT_ONCE // self.vocab_size)
        loss = -float(self.log_probabilities(corpus)[own].sum()) / len(corpus)
        gradient = self.weight.new_zeros(len(self.weight) if with_gradient else 0)
        if with_gradient:
            contexts, outcomes = corpus.examples(self.context)
            for batch, observed in zip(
                contexts[own].split(at_once), outcomes[own].to(gradient.device).split(at_once)
            ):
                cells, entries = self._cells_and_entries(batch)
                d_logits = self._logits(len(batch), cells, entries).view(-1, self.vocab_size).softmax(1)
                d_logits[torch.arange(len(observed), device=observed.device), observed] -= 1
                gradient[: self.vocab_size] += d_logits.sum(0)
                gradient.index_add_(0, entries, d_logits.view(-1).index_select(0, cells))
        return loss, gradient / len(corpus)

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
        self._require_own_vocabulary(corpus)
        return score_ids(self._sparse_weights(), corpus.ids)

    def _sparse_weights(self) -> SparseWeights:
        """Return the weights in the form that scoring reads. It is rebuilt only if they have changed."""
        sparse, weight = self._last_scored, self.weight
        if sparse and self._watched is weight and seems_unwritten(weight):
            return sparse
        with _comparing:
            weights = weight.detach().cpu().to(torch.promote_types(weight.dtype, torch.float32)).numpy()
            if (
                not sparse
                or sparse.weights.dtype != weights.dtype
                or not np.array_equal(weights, sparse.weights)
            ):
                sums = self._sums_on(weight.device).normalisers(weight.detach()).cpu().numpy()
                sparse = SparseWeights.of(self.trie, weights.copy(), sums.astype(weights.dtype), self.context)
            vars(self).update(_last_scored=sparse, _watched=weight)  # torch would register a parameter
            watch_for_writes(weight)
        return sparse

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


def module_of(
    sparse: SparseWeights, features: str, vocabulary: Vocabulary, device: str | torch.device
) -> SparseLM:
    """A trained model's module, with a copy of its weights."""
    module = SparseLM(sparse.trie, features, sparse.context)
    module.weight = nn.Parameter(torch.tensor(sparse.weights, device=device))
    module.vocabulary, module._last_scored = vocabulary, sparse
    return module
