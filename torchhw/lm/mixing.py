"""`mix`: several language models as one. scoring/mixture.py explains how a mixture is held and scored."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from torchhw.errors import InputError, require_count
from torchhw.lm.language_model import LanguageModel
from torchhw.lm.scoring.mixture import MAX_PARTS, Mixture, Part
from torchhw.lm.scoring.score import score_corpus
from torchhw.lm.text.corpus import Corpus, in_vocabulary
from torchhw.lm.text.vocabulary import TIDYING, Vocabulary

_ROUNDING = 0.011  # given weights may miss 1 by this much, as 0.33, 0.33 and 0.33 do
_MOST_ROUNDS, _SETTLED = 1000, 1e-6


def mix(
    models: Sequence[LanguageModel],
    weights: Sequence[float] | None = None,
    *,
    valid: str | Path | Corpus | None = None,
) -> LanguageModel:
    """Mix models: `p(w | h) = Σ weight × p(w | h)` over them.

    Their vocabularies may differ. The mixture knows the words of all of them, and a model that lacks a word
    scores it as it would any unknown word.

    Args:
        models: Two or more, of any kind, that split text in the same way. They are not changed.
        weights: One for each model. They must add up to 1.
        valid: In place of `weights`, held-out text on which they are fitted: a string that is the text
            itself, a `Path` to a file or folder, or a `Corpus`.

    Returns:
        The mixture, with its `weights`.

    Raises:
        InputError: If the models split text differently, or unless one of `weights` and `valid` is given.

    Example:
        >>> from torchhw import lm
        >>> general = lm.fit(lm.Corpus.from_text("the cat sat on the mat\\nthe dog sat on the rug"))
        >>> domain = lm.fit(lm.Corpus.from_text("the pump is on\\nthe valve is off"))
        >>> model = lm.mix([general, domain], valid="the pump is off\\nthe valve is on\\nthe cat sat")
        >>> [round(weight, 1) for weight in model.weights], "pump" in model.vocabulary
        ([0.2, 0.8], True)
    """
    models = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if others := [model for model in models if not isinstance(model, LanguageModel)]:
        raise InputError(f"mix takes a list of models, from fit or LanguageModel.load; got {others[0]!r}")
    require_count("the number of models", len(models), 2, MAX_PARTS)
    if (count := sum(len(model._mixture.parts) for model in models)) > MAX_PARTS:
        raise InputError(
            f"with those of classes and mixtures, there are {count} models; the limit is {MAX_PARTS}"
        )
    if (weights is None) == (valid is None):
        raise InputError("give either the weights, or a held-out text (valid) on which to fit them")

    mixtures = [model._mixture.snapshot(model.vocabulary._composed()) for model in models]
    vocabulary = _union([mixture.vocabulary for mixture in mixtures])
    each = [Mixture(vocabulary, _parts_in(vocabulary, mixture)) for mixture in mixtures]
    if valid is None:
        weights = _checked(weights, len(models))
    else:
        weights = fit_weights(each, _corpus_of(valid, vocabulary))
    parts = [replace(x, weight=weight * x.weight) for weight, one in zip(weights, each) for x in one.parts]
    added_unknown = all(model.added_unknown for model in models)
    return LanguageModel._of(Mixture(vocabulary, parts, weights), added_unknown, None)


def fit_weights(models: Sequence[Mixture], corpus: Corpus) -> list[float]:
    """Find the weights that make a text likeliest, by expectation-maximisation.

    Each round sets a model's weight to the mean share that it has of the events' mixed probabilities.
    """
    scores = np.array([score_corpus(model, corpus).log_probabilities for model in models])
    scores = scores[:, scores.max(axis=0) > -np.inf]  # what every model rules out favours none
    probabilities, weights = np.exp(scores - scores.max(axis=0)), np.full(len(models), 1 / len(models))
    for _ in range(_MOST_ROUNDS if scores.size else 0):
        earlier, mixed = weights, weights @ probabilities
        weights = earlier * (probabilities @ (1 / mixed)) / len(mixed)
        if np.abs(weights - earlier).max() < _SETTLED:
            break
    return list(map(float, weights / weights.sum()))


def _checked(weights: object, count: int) -> list[float]:
    try:
        given = np.array(weights, float)
    except (TypeError, ValueError):
        raise InputError(f"the weights must be a list of numbers; got {weights!r}") from None
    if given.shape != (count,):
        raise InputError(f"there are {count} models, so there must be {count} weights; got {given.tolist()}")
    if not (given.min() >= 0 and abs(given.sum() - 1) < _ROUNDING):
        raise InputError(f"the weights must be at least 0, and add up to 1; got {given.tolist()}")
    return list(map(float, given / given.sum()))


def _corpus_of(valid: object, vocabulary: Vocabulary) -> Corpus:
    if isinstance(valid, Corpus):
        _require_same_splitting(vocabulary, valid.vocabulary, "the models", "the held-out text")
        return in_vocabulary(valid, vocabulary)
    if isinstance(valid, os.PathLike):
        return Corpus.read(valid, vocabulary=vocabulary)
    return Corpus.from_text(valid, vocabulary=vocabulary)  # type: ignore[arg-type]


def _require_same_splitting(one: Vocabulary, other: Vocabulary, name: str, other_name: str) -> None:
    for option in ("unit", "end", *TIDYING):
        if (mine := getattr(one, option)) != (theirs := getattr(other, option)):
            raise InputError(
                f"text must be split in one way throughout a mixture, but {option} is {mine!r} for {name} "
                f"and {theirs!r} for {other_name}"
            )


def _union(vocabularies: list[Vocabulary]) -> Vocabulary:
    first = vocabularies[0]
    for number, other in enumerate(vocabularies[1:], 2):
        _require_same_splitting(first, other, "model 1", f"model {number}")
        if first.end is not None and len(other) != len(first):
            raise InputError(f"model 1 has {len(first):,} ids, and model {number} has {len(other):,}")
    written_forms = {}
    for token in chain.from_iterable(each.written_forms for each in vocabularies):
        forms = [each.written_forms.get(token, [token]) for each in vocabularies if token in each]
        written_forms[token] = list(dict.fromkeys(chain(*forms)))
    tokens = tuple(dict.fromkeys(chain(*vocabularies)))
    # A form that one model has as a token of its own cannot also stand for another token.
    if written_forms:
        taken = set(tokens)
        written_forms = {
            token: [form for form in forms if form == token or form not in taken] or [token]
            for token, forms in written_forms.items()
        }
    return replace(first, tokens=tokens, written_forms=written_forms)


def _parts_in(vocabulary: Vocabulary, mixture: Mixture) -> list[Part]:
    """Restate a model's parts for a larger vocabulary."""
    ids, unknown = mixture.vocabulary.encode(vocabulary.tokens), vocabulary.unknown
    lacked = np.flatnonzero(ids == mixture.vocabulary.unknown)
    lacked = lacked[lacked != unknown]
    words, parts = [vocabulary.tokens[i] for i in lacked.tolist()], []
    for part in mixture.parts:
        log_shares = part.log_shares[np.append(ids, -1)]
        if words:
            # These words were among those that <unk> stood for. It keeps what their spellings leave.
            log_shares[lacked] = log_shares[-1] + part.model.speller.log_probabilities(words)
            log_shares[unknown] += np.log1p(-np.exp(log_shares[lacked] - log_shares[unknown]).sum())
        parts.append(Part(part.model, part.weight, part.ids[ids], log_shares))
    return parts
