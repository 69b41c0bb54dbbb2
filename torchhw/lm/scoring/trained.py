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
from torchhw.lm.sparse.weights import SCORE_KERNELS, SparseWeights, score_ids
from torchhw.lm.text.corpus import Corpus
from torchhw.lm.text.vocabulary import BOUNDARY_ID, Vocabulary
from torchhw.runtime.native import Native

if TYPE_CHECKING:
    import torch

    from torchhw.lm.dense.model import LinearLM
    from torchhw.lm.sparse.model import SparseLM

_fill_logits = Native(SCORE_KERNELS, "fill_logits")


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

    def logits(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        """Return the logits after each row of ids.

        There is a column for each token, and then one for each of `new_tokens` unknown words.
        """


class SparseScorer(NamedTuple):
    sparse: SparseWeights
    recall: Recall | None

    def score_events(self, ids: np.ndarray, document_starts: np.ndarray, first: int) -> EventScores:
        if self.recall is None:
            start = max(0, first - self.sparse.context)
            return EventScores(score_ids(self.sparse, ids[start:])[first - start :])
        found = score_events(self.sparse, self.recall, ids, document_starts, np.arange(first, len(ids)))
        return EventScores(found.scores, found.recalled)

    def logits(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        sparse, recall, size = self.sparse, self.recall, self.sparse.trie.vocab_size
        (rows, length), open_ids = recent.shape, recent.astype(np.int32).ravel()
        logits = np.empty((rows, size + new_tokens), sparse.weights.dtype)
        logits[:, :size], logits[:, size:] = sparse.weights[:size], -np.inf
        ids = np.where(open_ids < size, open_ids, np.int32(recall.unknown)) if recall else open_ids
        _fill_logits(sparse, ids, length, rows, logits.ravel())
        if recall:
            add_recall(recall, open_ids, length, rows, Window.empty(recall, new_tokens), logits.ravel())
        return logits


class DenseScorer(NamedTuple):
    module: "LinearLM"
    vocabulary: Vocabulary

    def score_events(self, ids: np.ndarray, document_starts: np.ndarray, first: int) -> EventScores:
        start = max(0, first - self.module.context)
        text = Corpus(ids[start:], self.vocabulary, line_numbers=np.zeros(0, np.int64))
        return EventScores(self.module.log_probabilities(text)[first - start :])

    def logits(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        import torch

        # Beside a model with recall, a row may be shorter than the context, or reach into an earlier line.
        length = self.module.context
        contexts = np.pad(recent, ((0, 0), (length, 0)))[:, -length:]
        contexts *= np.logical_and.accumulate(contexts[:, ::-1] != BOUNDARY_ID, axis=1)[:, ::-1]
        with torch.no_grad():
            logits = self.module(torch.from_numpy(contexts).to(self.module.weight.device)).cpu()
        return np.asarray(logits.to(torch.promote_types(logits.dtype, torch.float32)).numpy())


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
        """Pick up any change to a sparse module's weights, and say whether there was one.

        They are compared, as a write to `.data` leaves no trace.
        """
        if self.live_module is None or not self.is_sparse:
            return False
        earlier, self.sparse = self.sparse, self.live_module._sparse_weights()  # type: ignore[operator]
        if self.sparse is earlier:
            return False
        self.from_arpa = False  # the module's softmax has replaced the file's probabilities
        return True

    def snapshot(self) -> "Trained":
        """Return a copy that further training of the module does not change."""
        self.follow_module()
        result = copy.copy(self)
        result.live_module = None if self.is_sparse else copy.deepcopy(self.live_module)
        return result

    @property
    def scorer(self) -> IdScorer:
        if self.sparse:
            return SparseScorer(self.sparse, self.recall)
        return DenseScorer(self.module, self.vocabulary)  # type: ignore[arg-type]

    def probabilities(self, recent: np.ndarray, new_tokens: int) -> np.ndarray:
        """Return the probabilities that go with `scorer.logits`."""
        logits = self.scorer.logits(recent, new_tokens).astype(np.float64)
        if self.sparse and self.from_arpa:
            # A softmax would rescale the file's probabilities. The score of a line's end gives their scale.
            ended = np.pad(recent, ((0, 0), (0, 1)), constant_values=BOUNDARY_ID)
            of_ends = score_ids(self.sparse, ended.ravel()).reshape(ended.shape)[:, -1:]
            return np.asarray(np.exp(logits - logits[:, [BOUNDARY_ID]] + of_ends))
        logits -= logits.max(1, keepdims=True)
        masses: np.ndarray = np.exp(logits, out=logits)
        masses *= 1 / masses.sum(1, keepdims=True)
        return masses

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
