"""Fitting the sparse model: count this rank's contexts, train their weights, and join the ranks' parts."""

import numpy as np

from torchhw.lm.blocks import blocks_of, context_of
from torchhw.lm.recipe import HeldOut, Recipe
from torchhw.lm.scoring.predictors import score_ids
from torchhw.lm.scoring.tables import Tables
from torchhw.lm.sparse.calibration import Calibration, starting_bias
from torchhw.lm.sparse.counting import own_tokens
from torchhw.lm.sparse.layout import count_text, whole_model
from torchhw.lm.sparse.penalty import penalties
from torchhw.lm.sparse.softmax import Softmax
from torchhw.lm.text import Corpus
from torchhw.progress import Callback


def fit_sparse(
    corpus: Corpus, calibration: Calibration, recipe: Recipe, valid: HeldOut | None, callback: Callback
) -> tuple[Tables, float]:
    """The whole trained model, and its loss on the corpus."""
    size, ranks, blocks = len(corpus.vocabulary), recipe.ranks, blocks_of(recipe.features, recipe.context)
    text, context = count_text(corpus.ids, size, blocks, recipe.prune, ranks), context_of(blocks)
    trie, own = text.trie, own_tokens(text.tally.entries[:size], ranks)
    softmax = Softmax(trie, text.links, own)
    state = penalties(text, blocks, recipe.penalty, ranks)
    weights = np.zeros(len(trie.outcomes), np.float32)
    weights[:size] = starting_bias(corpus)

    def validation_loss(candidate: np.ndarray) -> float:
        assert valid
        scores = score_ids(Tables.of(trie, candidate, softmax.totals(candidate), context), valid.corpus.ids)
        last_tokens = valid.corpus.history(1)[0]
        own_sum = scores[(last_tokens >= own.start) & (last_tokens < own.stop)].sum()
        return valid.spelling_loss - float(sum(ranks.gather(own_sum))) / len(scores)

    from torchhw.lm.penalised import train_sparse  # and with it torch

    weights, loss = train_sparse(
        text, softmax, weights, state, calibration, recipe, validation_loss if valid else None, callback
    )
    totals = softmax.totals(weights)
    text = softmax = None  # type: ignore[assignment]  # room for the other ranks' parts
    return Tables.of(*whole_model(trie, weights, totals, context, own, ranks), context), loss
