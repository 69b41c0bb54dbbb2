"""One trained model: its vocabulary, weights, recall and spelling.

The rest of scoring/ reads the weights only through an `IdScorer`, of which there is one for each kind of
model. A sparse model makes its torch module only when that is asked for.
"""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from torchhw.lm.recall.weights import Recall, Window, add_recall, score_events
from torchhw.lm.scoring.spelling import Speller, Spelling, fit_spelling
from torchhw.lm.sparse.joining import FinishedPieces
from torchhw.lm.sparse.trie import ROOT
from torchhw.lm.sparse.weights import SCORE_KERNELS, SparseWeights, score_ids
from torchhw.lm.text.corpus import Corpus
from torchhw.lm.text.vocabulary import BOUNDARY_ID, Vocabulary
from torchhw.runtime.native import Native

if TYPE_CHECKING:
    import torch

    from torchhw.lm.dense.model import LinearLM
    from torchhw.lm.sparse.model import SparseLM

_fill_distributions = Native(SCORE_KERNELS, "fill_distributions")


class EventScores(NamedTuple):
    scores: np.ndarray  # log p of each event's id, which is <unk> for an unknown word
    recalled: np.ndarray | None = None  # log p of copying an unknown word from the document, under recall


class IdScorer(Protocol):
    """Computes probabilities of token ids.

    A model with recall takes *open ids*, in which each unknown word has an id of its own, beyond the
    vocabulary. For any other model, every unknown word must be <unk>.
    """

    def score_events(self, ids: np.ndarray, document_starts: np.ndarray, first: int) -> EventScores:
        """Score the ids from position `first` on. Those before it are only context."""

    def distributions(self, recent: np.ndarray, new_tokens: int, dtype: type) -> np.ndarray:
        """Return the next token's log probabilities after each row of ids.

        There is a column for each token, and then one for each of `new_tokens` unknown words.
        """

    def score_fragments(self, words: np.ndarray) -> np.ndarray:
        """Score each row's last id, when nothing is known of what came before the row."""


def _normalised(logits: np.ndarray) -> np.ndarray:
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


class SparseScorer(NamedTuple):
    sparse: SparseWeights
    recall: Recall | None
    from_arpa: bool

    def score_events(self, ids: np.ndarray, document_starts: np.ndarray, first: int) -> EventScores:
        if self.recall is None:
            start = max(0, first - self.sparse.context)
            return EventScores(score_ids(self.sparse, ids[start:])[first - start :])
        found = score_events(self.sparse, self.recall, ids, document_starts, np.arange(first, len(ids)))
        return EventScores(found.scores, found.recalled)

    def distributions(self, recent: np.ndarray, new_tokens: int, dtype: type) -> np.ndarray:
        sparse, recall, size = self.sparse, self.recall, self.sparse.trie.vocab_size
        (rows, length), open_ids = recent.shape, recent.astype(np.int32).ravel()
        logs: np.ndarray = np.empty((rows, size + new_tokens), dtype)
        logs[:, size:] = -np.inf
        ids = np.where(open_ids < size, open_ids, np.int32(recall.unknown)) if recall else open_ids
        _fill_distributions(sparse, ids, length, rows, logs.ravel())
        if recall:
            add_recall(recall, open_ids, length, rows, Window.empty(recall, new_tokens), logs.ravel())
        # The stored normalisers leave out recall, and have only the precision of float32.
        return _normalised(logs) if recall or (dtype is np.float64 and not self.from_arpa) else logs

    def score_fragments(self, words: np.ndarray) -> np.ndarray:
        """Use only the blocks that read no further back than the row goes. Recall is left out."""
        sparse, order = self.sparse, words.shape[1]
        if order == 1:
            return np.asarray(sparse.weights[words[:, 0]] - np.log(np.float64(sparse.normalisers[ROOT])))
        cross_rows = sparse.cross_rows[: 0 if order == 2 else None]  # without these, block B is skipped
        shortened = sparse._replace(context=min(sparse.context, order - 1), cross_rows=cross_rows)
        return score_ids(shortened, words.ravel())[order - 1 :: order]


class DenseScorer(NamedTuple):
    module: "LinearLM"
    vocabulary: Vocabulary

    def score_events(self, ids: np.ndarray, document_starts: np.ndarray, first: int) -> EventScores:
        start = max(0, first - self.module.context)
        text = Corpus(ids[start:], self.vocabulary, line_numbers=np.zeros(0, np.int64))
        return EventScores(self.module.log_probabilities(text)[first - start :])

    def distributions(self, recent: np.ndarray, new_tokens: int, dtype: type) -> np.ndarray:
        import torch

        # Beside a model with recall, a row may be shorter than the context, or reach into an earlier line.
        length = self.module.context
        contexts = np.pad(recent, ((0, 0), (length, 0)))[:, -length:]
        contexts *= np.logical_and.accumulate(contexts[:, ::-1] != BOUNDARY_ID, axis=1)[:, ::-1]
        with torch.no_grad():
            logits = self.module(torch.from_numpy(contexts).to(self.module.weight.device)).cpu()
        return _normalised(logits.double().numpy()).astype(dtype, copy=False)

    def score_fragments(self, words: np.ndarray) -> np.ndarray:
        """A dense model has no shorter contexts, so <unk> stands for what came before."""
        before = (self.module.context, 0)
        padded = np.pad(words[:, :-1], ((0, 0), before), constant_values=self.vocabulary.unknown or 0)
        return np.asarray(self.distributions(padded, 0, np.float64)[np.arange(len(words)), words[:, -1]])


class Trained:
    """A trained model's parts.

    `source` is a module, sparse weights, or pieces, which are joined in memory only if they are scored. A
    module made later goes on `device`. A model `from_arpa` has the probabilities that its file gave, which
    need not add up to exactly 1.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        source: "LinearLM | SparseLM | SparseWeights | FinishedPieces",
        features: str,
        recall: Recall | None = None,
        spelling: Spelling | None = None,
        device: "str | torch.device" = "cpu",
        from_arpa: bool = False,
    ) -> None:
        self.vocabulary, self.features, self.context = vocabulary, features, source.context
        self.recall, self._spelling, self._device, self.from_arpa = recall, spelling, device, from_arpa
        self.pieces = source if isinstance(source, FinishedPieces) else None
        if isinstance(source, SparseWeights):
            self.sparse = source
        # A module's weights may yet change.
        self.live_module = None if isinstance(source, (SparseWeights, FinishedPieces)) else source
        self.is_sparse = self.live_module is None or hasattr(source, "trie")

    @cached_property
    def sparse(self) -> SparseWeights | None:
        pieces, self.pieces = self.pieces, None
        return pieces.load() if pieces else None

    @property
    def module(self) -> "LinearLM | SparseLM":
        if self.live_module is None:
            from torchhw.lm.sparse.model import module_of

            assert self.sparse
            self.live_module = module_of(self.sparse, self.features, self.vocabulary, self._device)
        return self.live_module

    def follow_module(self) -> bool:
        """Pick up any change to a sparse module's weights, and say whether there was one."""
        if self.live_module is None or not self.is_sparse:
            return False
        earlier, self.sparse = self.sparse, self.live_module._sparse_weights()  # type: ignore[operator]
        if self.sparse is earlier:
            return False
        self.from_arpa = False  # the module's softmax has replaced the file's probabilities
        return True

    def snapshot(self, vocabulary: Vocabulary) -> "Trained":
        """Return a copy that further training of the module does not change."""
        self.follow_module()
        result = copy.copy(self)
        result.vocabulary = vocabulary
        result.live_module = None if self.is_sparse else copy.deepcopy(self.live_module)
        return result

    @property
    def scorer(self) -> IdScorer:
        if self.sparse:
            return SparseScorer(self.sparse, self.recall, self.from_arpa)
        return DenseScorer(self.module, self.vocabulary)  # type: ignore[arg-type]

    @cached_property
    def spelling(self) -> Spelling:
        if self._spelling is None:
            return fit_spelling(self.vocabulary)
        return self._spelling

    @cached_property
    def speller(self) -> Speller:
        return Speller.of(*self.spelling, self.vocabulary.unit)

    @property
    def weight_count(self) -> int:
        if self.live_module is not None:
            own = sum(parameter.numel() for parameter in self.live_module.parameters())
        else:
            own = self.pieces.weight_count if self.pieces else len(self.sparse.weights)  # type: ignore[union-attr]
        return own + (len(self.recall.weights) if self.recall else 0)
