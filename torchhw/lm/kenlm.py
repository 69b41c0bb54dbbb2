"""KenLM's Python interface, over any of our models. A script written for KenLM only changes its import.

Scores are logarithms to base 10. Under an ARPA file they are KenLM's: words are split at ASCII whitespace and
compared byte by byte, and an unknown word has the whole probability of <unk>. Any other model splits text in
its own way, and gives an unknown word the probability of its spelling as well.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from os import fsdecode, fsencode
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchhw import lm
from torchhw.errors import InputError
from torchhw.lm.arpa import END, NEVER, START, holds_arpa
from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.scoring.score import Recent, first_state, score_token, state_after
from torchhw.lm.sparse.trie import ROOT
from torchhw.lm.text.tokenize import GIVEN, TOKEN_END, decoded, encoded
from torchhw.lm.text.vocabulary import BOUNDARY, BOUNDARY_ID, UNKNOWN
from torchhw.storage.files import PathLike

__all__ = ["FullScoreReturn", "Model", "State"]
_LN_10, _BETWEEN_WORDS = math.log(10), bytes([TOKEN_END])
_MOST_IN_ONE_CALL = 2**30  # bytes


@dataclass(order=True, unsafe_hash=True, slots=True)
class State:
    """What a model remembers of the words so far. Its methods write into one. A new state has no context.

    Args:
        recent: The last tokens.
        is_fragment: Whether those are fewer than the model reads, and what came before them is not known.

    Example:
        >>> from torchhw.lm import kenlm
        >>> kenlm.State() == kenlm.State()
        True
    """

    recent: Recent = ()
    is_fragment: bool = True


class FullScoreReturn(NamedTuple):
    """A word's score, with how it was found.

    Attributes:
        log_prob: The logarithm of its probability, to base 10.
        ngram_length: The length of the longest n-gram that ends in it and that the model has.
        oov: Whether it is outside the vocabulary.

    Example:
        >>> from torchhw import lm
        >>> next(lm.kenlm.Model(lm.fit(lm.Corpus.from_text("a b"))).full_scores("z")).oov
        True
    """

    log_prob: float
    ngram_length: int
    oov: bool


class Model:
    """A language model with the methods of `kenlm.Model`.

    Args:
        path: A model's file or an ARPA file; or a `LanguageModel`, as it is now.

    Attributes:
        order: How many tokens its longest n-grams have.

    Example:
        >>> from torchhw import lm
        >>> from torchhw.lm import kenlm
        >>> lm.fit(lm.Corpus.from_text("the cat sat\\nthe dog ran")).save("model.safetensors")
        >>> model = kenlm.Model("model.safetensors")
        >>> model.order, "cat" in model, model.score("the cat sat") > model.score("cat the sat")
        (5, True, True)
    """

    def __init__(self, path: "PathLike | bytes | lm.LanguageModel") -> None:
        self._source = path if isinstance(path, lm.LanguageModel) else Path(fsdecode(path)).absolute()
        self._start_score = NEVER * _LN_10
        self.path = fsencode(self._source) if isinstance(self._source, Path) else b""
        if isinstance(self._source, lm.LanguageModel):
            mixture = self._source._mixture.snapshot(self._source.vocabulary)
        elif holds_arpa(self._source):
            from torchhw.lm.arpa.read import read_arpa  # this loads numba

            trained, _, self._start_score = read_arpa(self._source)
            mixture = Mixture.of_one(trained)
        else:
            mixture = lm.LanguageModel.load(self._source)._mixture
        self._mixture, self._vocabulary, self.order = mixture, mixture.vocabulary, mixture.context + 1
        self._score_text = mixture.text_scorers(GIVEN)

    def score(self, sentence: str | bytes, bos: bool = True, eos: bool = True) -> float:
        """The logarithm of a sentence's probability, to base 10.

        Args:
            sentence: Its words, with spaces between them.
            bos: Whether it follows <s>. Otherwise it is a fragment, and its first word has no context.
            eos: Whether </s> is scored after it.
        """
        words = self._words(sentence)
        text = _BETWEEN_WORDS.join(words) + b"\n"
        if bos and self._score_text and b"s>" not in text and len(text) < _MOST_IN_ONE_CALL:
            return self._score_text[bool(eos)](text, len(text)) / _LN_10
        state = State(first_state(self._mixture), False) if bos else State()
        return sum(self._advance(state, token) for token in self._tokens_in(words, eos)) / _LN_10

    def perplexity(self, sentence: str | bytes) -> float:
        """A sentence's perplexity, with its end.

        Args:
            sentence: As for `score`.
        """
        return float(10 ** (-self.score(sentence) / (len(self._words(sentence)) + 1)))

    def full_scores(
        self, sentence: str | bytes, bos: bool = True, eos: bool = True
    ) -> Iterator[FullScoreReturn]:
        """Yield each word's score, the length of its n-gram, and whether it is unknown.

        Args:
            sentence: As for `score`.
            bos: The same.
            eos: The same.
        """
        state = State(first_state(self._mixture), False) if bos else State()
        for token in self._tokens_in(self._words(sentence), eos):
            yield self._full_score(state, token)

    def BeginSentenceWrite(self, state: State) -> None:
        """Make a state that of a sentence's start.

        Args:
            state: The state to change.
        """
        state.recent, state.is_fragment = first_state(self._mixture), False

    def NullContextWrite(self, state: State) -> None:
        """Make a state that of a fragment's start.

        Args:
            state: The state to change.
        """
        state.recent, state.is_fragment = (), True

    def BaseScore(self, in_state: State, word: str, out_state: State) -> float:
        """Score one word.

        Args:
            in_state: The state before it.
            word: The word, or "</s>".
            out_state: This becomes the state after it.
        """
        out_state.recent, out_state.is_fragment = in_state.recent, in_state.is_fragment
        return sum([self._advance(out_state, token) for token in self._tokens_of(word)]) / _LN_10

    def BaseFullScore(self, in_state: State, word: str, out_state: State) -> FullScoreReturn:
        """`BaseScore`, with the length of the word's n-gram and whether it is unknown.

        Args:
            in_state: As for `BaseScore`.
            word: The same.
            out_state: The same.
        """
        out_state.recent, out_state.is_fragment = in_state.recent, in_state.is_fragment
        scores, lengths, are_new = zip(
            *(self._full_score(out_state, token) for token in self._tokens_of(word))
        )
        return FullScoreReturn(sum(scores), lengths[-1], any(are_new))

    def __contains__(self, word: str | bytes) -> bool:
        return not any(map(self._is_unknown, self._tokens_of(_as_text(word))))

    def __repr__(self) -> str:
        return f"<Model from {self._source.name if isinstance(self._source, Path) else 'memory'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._source,)

    def _words(self, sentence: str | bytes) -> list[bytes]:
        vocabulary, text = self._vocabulary, _as_text(sentence)
        if vocabulary.exact:
            return encoded(text).split()
        return list(map(encoded, vocabulary.split(vocabulary.tidy(text).strip("\n").replace("\n", " "))))

    def _tokens_in(self, words: list[bytes], eos: bool) -> list[str]:
        ends = END not in self._vocabulary.ids
        return [BOUNDARY if x == END and ends else x for x in map(decoded, words)] + [BOUNDARY] * bool(eos)

    def _tokens_of(self, word: str) -> list[str]:
        """The tokens of what a decoder takes for one word. A model of ours may split it, as it may "end."."""
        if self._vocabulary.ids.get(word) or word == START:
            return [word]
        if word == END:
            return [BOUNDARY]
        return [UNKNOWN] if self._vocabulary.exact else self._tokens_in(self._words(word), False) or [UNKNOWN]

    def _is_unknown(self, token: str) -> bool:
        return token == UNKNOWN or (token not in self._vocabulary.ids and token != START)

    def _advance(self, state: State, token: str) -> float:
        """Move a state on by one token, and return the token's natural log probability."""
        mixture = self._mixture
        if token == START and START not in self._vocabulary.ids:
            return self._restart(state)
        if state.is_fragment:
            score = self._extend_fragment(state, token)
        else:
            score = score_token(mixture, state.recent, token)
            state.recent = state_after(mixture, state.recent, [token])
        if token == BOUNDARY and not mixture.recall:  # no n-gram goes on after </s>
            self.NullContextWrite(state)
        return score

    def _extend_fragment(self, state: State, token: str) -> float:
        mixture, ids = self._mixture, np.append(self._ids_of(state), self._vocabulary.encode([token]))
        score, is_known = float(mixture.score_fragments(ids[None])[0]), token in self._vocabulary.ids
        if mixture.spells and not is_known:
            score += float(mixture.parts[0].model.speller.log_probabilities([token])[0])
        state.recent += (token if mixture.recall and not is_known else int(ids[-1]),)
        state.is_fragment = len(state.recent) < mixture.context
        return score

    def _restart(self, state: State) -> float:
        """Score <s>, which no context lists. The back-off weights of a context multiply to 1 / Z."""
        score, sparse = self._start_score, self._mixture.parts[0].model.sparse
        if sparse and not self._mixture.spells:
            score -= math.log(sparse.normalisers[[ROOT, *sparse.trie.path(self._ids_of(state).tolist())][-1]])
        self.BeginSentenceWrite(state)
        return score

    def _full_score(self, state: State, token: str) -> FullScoreReturn:
        ids, length = self._ids_of(state), 1
        outcome = self._vocabulary.ids.get(token, self._vocabulary.unknown or 0)
        for part in self._mixture.parts if token != START else ():
            if part.model.sparse and part.model.vocabulary.tokens[-1] in self._vocabulary:  # not of classes
                trie, own = part.model.sparse.trie, int(part.ids[outcome])
                nodes = enumerate(trie.path(part.ids[ids].tolist()), 2)
                length = max([length, *(order for order, node in nodes if trie.has_entry(node, own))])
        return FullScoreReturn(self._advance(state, token) / _LN_10, length, self._is_unknown(token))

    def _ids_of(self, state: State) -> np.ndarray:
        recent = state.recent if state.is_fragment else (BOUNDARY_ID, *state.recent)[-self._mixture.context :]
        ids = [self._vocabulary.unknown or 0 if isinstance(x, str) else x for x in recent]
        if not all(0 <= x < len(self._vocabulary) for x in ids):
            raise InputError("the state is not this model's")
        return np.array(ids, np.int32)


LanguageModel = Model  # KenLM's other name for it


def _as_text(text: str | bytes) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else text
