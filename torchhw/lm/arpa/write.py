"""Writing a sparse model, or a mixture of them, as an ARPA file.

ARPA differs from our models in three ways:

1. One <s> stands for a line's start, where we pad the whole context with boundaries. See `_fold_padding`.
2. Its readers give every unknown word the whole probability of <unk>. So we lower that from the probability
   of all unknown words to that of one.
3. Its readers compare words byte by byte. So an n-gram is written once for each Unicode form in which the
   text wrote its words. A word's forms share its probability equally.
"""

import gzip
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.arpa import END, NEVER, START
from torchhw.lm.arpa.back_off import ngram_blocks
from torchhw.lm.arpa.merge import merged
from torchhw.lm.features import are_nested, blocks_of
from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.sparse.search import Links, link
from torchhw.lm.sparse.trie import PAIR_LEVEL, ROOT, Trie
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.vocabulary import BOUNDARY_ID, TIDYING, Vocabulary
from torchhw.storage.files import PathLike, replacing

_RESERVED = {
    START: "a line's start",
    END: "a line's end",
    "<UNK>": "the unknown word, in KenLM",
    "<eps>": "the empty label, in Kaldi",
    "#0": "backing off, in Kaldi",
}
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")  # NUL ends a string in C, and UTF-8 has no surrogates
_UNKNOWN_SHARE = 0.1  # one unknown word's probability over the rarest known word's
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".arpa": partial(Path.open, mode="wb"),
    ".arpa.gz": partial(gzip.open, mode="wb", compresslevel=1),
}


def require_arpa_form(features: str, context: int | None, dense: bool, recall: bool, classes: bool) -> None:
    if dense or recall or classes or not are_nested(blocks_of(features, context)):
        raise InputError(
            "only a sparse model with ngram features, no recall and no classes, or a mixture of such models, "
            "can be written as ARPA"
        )


def require_arpa_tokens(vocabulary: Vocabulary) -> None:
    for token in vocabulary.tokens[1:]:
        if token in _RESERVED:
            raise InputError(
                f"ARPA keeps {token} for {_RESERVED[token]}, and the text has it as a word; "
                "spell it differently there, or save the model as .safetensors"
            )
        if _UNWRITABLE.search(token):
            raise InputError(f"ARPA cannot hold the token {token!r}; spell it differently in the text")
        if token.encode().split() != [token.encode()]:
            raise InputError(f"ARPA separates tokens by spaces, so it cannot hold the token {token!r}")


def _require_arpa_mixture(mixture: Mixture) -> None:
    for part in mixture.parts:
        model, tokens = part.model, part.model.vocabulary.tokens
        has_classes = not np.array_equal(part.ids[mixture.vocabulary.encode(tokens)], np.arange(len(tokens)))
        require_arpa_form(model.features, model.context, not model.is_sparse, bool(model.recall), has_classes)
    require_arpa_tokens(mixture.vocabulary)


def write_arpa(path: PathLike, mixture: Mixture, added_unknown: bool) -> None:
    """Write a model of nested features. `added_unknown` says that its text had no literal <unk>."""
    _require_arpa_mixture(mixture)
    vocabulary, only = mixture.vocabulary, mixture.only
    if options := " and ".join(name for name in TIDYING if getattr(vocabulary, name)):
        message = f"an ARPA file cannot keep {options}: prepare the text that it scores in the same way"
        warnings.warn(message, stacklevel=3)
    sparse = only.sparse if only and only.sparse else merged(mixture)
    trie, links = sparse.trie, link(sparse.trie)
    grams, words = _grams(sparse, links), _Words.of(vocabulary)
    unknown = vocabulary.unknown
    # A saved model may have `added_unknown` false only because its given vocabulary listed <unk>.
    stands_for_many = added_unknown or unknown not in trie.outcomes[trie.vocab_size :]
    if unknown is not None and stands_for_many and not (only and only.from_arpa):
        _price_as_one_word(grams.probabilities, trie, unknown)
    if not words.has_one_form_each:
        grams.probabilities[:] -= np.log10(np.diff(words.starts)).take(trie.outcomes)
    levels = [
        nodes for nodes in trie.levels() if not grams.is_padding[links.nodes[trie.entries(nodes)]].all()
    ]
    written = [np.arange(trie.vocab_size)]
    for entries in map(trie.entries, levels):
        written.append(entries.start + np.flatnonzero(~grams.is_padding[links.nodes[entries]]))

    opener = next(opener for ending, opener in _OPENERS.items() if Path(path).name.lower().endswith(ending))
    with replacing(path) as draft, opener(draft) as file:
        counts = [_row_count(trie, links, words, each, order) for order, each in enumerate(written, 1)]
        counts[0] += 1  # <s>
        file.write(b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % each for each in enumerate(counts, 1)))
        start_back_off = grams.node_back_offs[trie.last_nodes.start + BOUNDARY_ID]
        for order, of_order in enumerate(written, 1):
            file.write(b"\n\\%d-grams:\n" % order)
            if order == 1:
                file.write(f"{NEVER}\t{START}\t{start_back_off:.9g}\n".encode())
            for rows in _rows(trie, links, grams, words, of_order, order, order < len(written)):
                file.write(rows)
        file.write(b"\n\\end\\\n")


class _Grams(NamedTuple):
    """The numbers of an ARPA file, as logarithms to base 10."""

    probabilities: np.ndarray  # by entry
    node_back_offs: np.ndarray
    as_context: np.ndarray  # by entry: the node whose context is this whole n-gram, or ROOT if there is none
    is_padding: np.ndarray  # by node


def _grams(sparse: SparseWeights, links: Links) -> _Grams:
    trie, normalisers = sparse.trie, sparse.normalisers.astype(np.float64)
    logits = sparse.weights.astype(np.float64)
    for entries in map(trie.entries, trie.levels()):  # a logit is the entry's weight plus its parent's logit
        logits[entries] += logits[links.parents[entries]]
    is_padding = _fold_padding(trie, links, logits, normalisers)

    normalisers[trie.skip_nodes] = 1  # nested features do not use these, and 0 has no logarithm
    log_normalisers = np.log10(normalisers)
    return _Grams(
        probabilities=np.minimum(logits / np.log(10) - log_normalisers[links.nodes], 0),
        node_back_offs=log_normalisers[links.node_parents] - log_normalisers,
        as_context=_as_contexts(trie, links),
        is_padding=is_padding,
    )


def _fold_padding(trie: Trie, links: Links, logits: np.ndarray, normalisers: np.ndarray) -> np.ndarray:
    """Give each context that opens a line the numbers of its longest padded form. Return the padded nodes.

    With ¶ for the boundary, the model predicts the word after a line's first word from "¶ ¶ ¶ a". ARPA calls
    that context "<s> a". So the numbers of "¶ ¶ ¶ a" are copied to its parent "¶ ¶ a", and then to "¶ a".
    """
    is_padding = np.zeros(len(trie.tokens), bool)
    for nodes in reversed(trie.levels()[PAIR_LEVEL:]):
        # If a node's parent already begins with the boundary, the node only adds another one.
        is_padding[nodes] = trie.tokens[links.node_parents[nodes]] == BOUNDARY_ID
        padded_nodes = nodes.start + np.flatnonzero(is_padding[nodes])
        normalisers[links.node_parents[padded_nodes]] = normalisers[padded_nodes]
        entries = trie.entries(nodes)
        padded_entries = entries.start + np.flatnonzero(is_padding[links.nodes[entries]])
        logits[links.parents[padded_entries]] = logits[padded_entries]
    return is_padding


def _price_as_one_word(probabilities: np.ndarray, trie: Trie, unknown: int) -> None:
    """Make <unk> less likely than the rarest known word, by the same factor after every context."""
    rarest = np.delete(probabilities[: trie.vocab_size], unknown).min()
    probabilities[trie.outcomes == unknown] += min(
        0, rarest + np.log10(_UNKNOWN_SHARE) - probabilities[unknown]
    )


def _as_contexts(trie: Trie, links: Links) -> np.ndarray:
    """For each entry, find the node whose context is the entry's whole n-gram, or ROOT if there is none.

    An entry's n-gram is its parent's with one older token in front. So its node is a child of its parent's
    node.
    """
    found, size, levels = np.full(len(trie.outcomes), ROOT), trie.vocab_size, trie.levels()
    found[BOUNDARY_ID + 1 : size] = np.arange(trie.last_nodes.start + 1, trie.last_nodes.stop)
    for nodes, longer in pairwise(levels):
        entries = trie.entries(nodes)
        # One sorted key, made of its parent and its token, stands for each node of the next level.
        keys = links.node_parents[longer].astype(np.int64) * size + trie.tokens[longer]
        wanted = found[links.parents[entries]] * size + trie.tokens[links.nodes[entries]]
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        found[entries] = np.where(keys[places] == wanted, longer.start + places, ROOT)
    return found


class _Words(NamedTuple):
    """Token t is written as each of `forms[starts[t]:starts[t + 1]]`. Nearly all have one form."""

    forms: list[str]
    starts: np.ndarray

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "_Words":
        by_token = [vocabulary.written_forms.get(token, [token]) for token in vocabulary.tokens]
        return cls(list(chain.from_iterable(by_token)), np.cumsum([0, *map(len, by_token)]))

    @property
    def has_one_form_each(self) -> bool:
        return len(self.forms) == len(self.starts) - 1

    def in_every_form(self, entries: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Repeat each n-gram once for every combination of its words' forms.

        `tokens` has a column for each of `entries`. In the result, its ids have become positions in `forms`.
        """
        for position in range(0 if self.has_one_form_each else len(tokens)):
            ways = np.diff(self.starts)[tokens[position]]
            entries, tokens = entries.repeat(ways), tokens.repeat(ways, axis=1)
            way = np.arange(len(entries)) - (ways.cumsum() - ways).repeat(ways)
            tokens[position] = self.starts[tokens[position]] + way
        return entries, tokens


def _ngrams(
    trie: Trie, links: Links, words: _Words, entries: np.ndarray, order: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the file's rows in blocks. A block is the rows' entries, and a column of words for each row."""
    for some, tokens in ngram_blocks(trie, links, entries, order):
        yield words.in_every_form(some, np.ascontiguousarray(tokens.T))


def _row_count(trie: Trie, links: Links, words: _Words, entries: np.ndarray, order: int) -> int:
    if words.has_one_form_each:
        return len(entries)
    return sum(len(some) for some, _ in _ngrams(trie, links, words, entries, order))


def _rows(
    trie: Trie,
    links: Links,
    grams: _Grams,
    words: _Words,
    entries: np.ndarray,
    order: int,
    backs_off: bool,
) -> Iterator[memoryview]:
    """Yield the text of the rows of one order.

    pyarrow formats whole columns, far faster than Python could.
    """
    import pyarrow as pa
    from pyarrow import compute

    def text(numbers: np.ndarray) -> pa.Array:
        return pa.array(numbers.astype(np.float32)).cast(pa.string())

    before, after = (pa.array([edge, *words.forms[1:]]) for edge in (START, END))
    for some, (*context, outcomes) in _ngrams(trie, links, words, entries, order):
        columns = [text(grams.probabilities[some]), "\t"]
        for places in context:
            columns += [before.take(places), " "]
        columns.append(after.take(outcomes))
        if backs_off:
            columns += ["\t", text(grams.node_back_offs[grams.as_context[some]])]
        rows = compute.binary_join_element_wise(*columns, "\n", "")
        yield memoryview(rows.buffers()[2])[: compute.sum(compute.binary_length(rows)).as_py()]
