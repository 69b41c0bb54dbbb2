"""Our models inside other libraries' decoders: pyctcdecode's beam search, and transformers' `generate`.

Neither library is a dependency. pyctcdecode is imported when it is needed, and transformers never.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchhw.errors import InputError
from torchhw.lm import kenlm
from torchhw.lm.arpa import END
from torchhw.lm.language_model import LanguageModel
from torchhw.lm.text.vocabulary import UNKNOWN
from torchhw.storage.files import PathLike

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["LogitsProcessor", "ctc_decoder"]
_LEAST_SPELT = 0.1  # of a model's words; with labels in the wrong case, only acronyms and numbers are spelt


def ctc_decoder(
    labels: Sequence[str],
    model: LanguageModel | PathLike,
    alpha: float = 0.5,
    beta: float = 1.5,
    unk_score_offset: float = -10.0,
    lm_score_boundary: bool = True,
) -> Any:
    """What pyctcdecode's `build_ctcdecoder` makes, with one of our models in place of KenLM.

    Args:
        labels: The acoustic model's characters or word pieces, in the order of its logits.
        model: A model of words, or its file.
        alpha: The weight of the model's natural log probabilities.
        beta: A bonus for each word.
        unk_score_offset: Added to the score of an unknown word, to base 10.
        lm_score_boundary: Whether the text is scored as a whole sentence, with its start and end.

    Returns:
        A `pyctcdecode.BeamSearchDecoderCTC`, which `Wav2Vec2ProcessorWithLM` also takes.

    Raises:
        InputError: If the labels cannot spell the model's words, as when their letter case differs.

    Example:
        >>> import numpy as np
        >>> from torchhw import lm
        >>> model = lm.fit(lm.Corpus.from_text("a cat\\na cat\\nact"))
        >>> heard = np.array([[0, 0, 0, 1, 0], [0, 0, 0.45, 0, 0.55], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]])
        >>> lm.decoders.ctc_decoder(["", " ", "a", "c", "t"], model).decode(heard)  # it sounded like "ctt"
        'cat'
    """
    import pyctcdecode

    scorer, alphabet = kenlm.Model(model), pyctcdecode.Alphabet.build_alphabet(list(labels))
    vocabulary = scorer._vocabulary
    words = set(vocabulary.tokens[1:]) - {UNKNOWN}
    starts = {word[:length] for word in words for length in range(len(word) + 1)}
    letters = set(vocabulary._respelt("".join(alphabet.labels)))
    if vocabulary.unit != "word" or vocabulary.end is not None:
        raise InputError("pyctcdecode scores whole words, so it needs a model of words")
    if sum(map(letters.issuperset, words)) < _LEAST_SPELT * len(words):
        raise InputError(
            f"the labels can spell hardly any of the model's words, such as {vocabulary.tokens[1]!r}. "
            "If only their case differs, fit the model with lowercase"
        )

    class Fused(pyctcdecode.LanguageModel):  # type: ignore[misc]
        """The base class would make the states of KenLM itself, which need not be installed.

        It would also keep the words in a tree, which is far slower to search than a set of their starts.
        """

        def __init__(self) -> None:
            self._kenlm_model, self.alpha, self.beta = scorer, alpha, beta
            self.unk_score_offset, self.score_boundary = unk_score_offset, lm_score_boundary

        def get_start_state(self) -> kenlm.State:
            state = kenlm.State()
            if self.score_boundary:
                scorer.BeginSentenceWrite(state)
            return state

        def score(
            self, before: kenlm.State, word: str, is_last_word: bool = False
        ) -> tuple[float, kenlm.State]:
            word = word.lower() if vocabulary.lowercase else word
            score = scorer.BaseScore(before, word, after := kenlm.State())
            if word not in words and (word.isascii() or word not in scorer):
                score += self.unk_score_offset
            if is_last_word and self.score_boundary:
                score += scorer.BaseScore(after, END, kenlm.State())
            return self.alpha * score * math.log(10) + self.beta, after

        def score_partial_token(self, start: str) -> float:
            if (start.lower() if vocabulary.lowercase else start) in starts:
                return 0.0
            return float(self.unk_score_offset * max(1, len(start) / pyctcdecode.constants.AVG_TOKEN_LEN))

        def save_to_dir(self, *folder: object) -> None:
            raise InputError(
                "pyctcdecode loads only KenLM's files; save the model, and call ctc_decoder again"
            )

    return pyctcdecode.BeamSearchDecoderCTC(alphabet, Fused())


class LogitsProcessor:
    """Mixes a model into transformers' `generate`: the scores become `log((1 - weight) p + weight q)`.

    p is the network's distribution, and q the model's. An id that an earlier processor has ruled out, as
    `bad_words_ids` and `min_length` do, stays ruled out.

    Args:
        model: A model of the network's ids, fitted to `Corpus.from_ids`.
        weight: The model's share, from 0 to 1.
        pad: The id that pads prompts on the left, if that is not the end id.

    Example:
        >>> import torch
        >>> from torchhw import lm
        >>> model = lm.fit(lm.Corpus.from_ids([[1, 2], [1, 2]], vocab_size=4, end=3))
        >>> lm.decoders.LogitsProcessor(model, weight=0.3)(torch.tensor([[1]]), torch.zeros(1, 4)).argmax()
        tensor(2)
    """

    def __init__(self, model: LanguageModel, weight: float = 0.3, pad: int | None = None) -> None:
        if not isinstance(model, LanguageModel) or model.vocabulary.end is None:
            raise InputError("the model must be one of the tokenizer's ids; fit it to Corpus.from_ids")
        if not 0 <= weight <= 1:
            raise InputError(f"weight must be from 0 to 1; got {weight!r}")
        self.model, self.weight, self.pad = model, weight, pad

    def __call__(self, input_ids: "Tensor", scores: "Tensor") -> "Tensor":
        vocabulary = self.model.vocabulary
        if scores.shape[-1] != len(vocabulary):
            raise InputError(
                f"the network scores {scores.shape[-1]:,} ids, and the model {len(vocabulary):,}; "
                "give Corpus.from_ids the vocab_size of the network's config"
            )
        if self.pad is not None:
            input_ids = input_ids.masked_fill((input_ids == self.pad).cummin(1).values, vocabulary.end or 0)
        p, q = scores.float().log_softmax(-1), self.model.next_log_probabilities(input_ids).to(scores.device)
        of_network, of_model = p.new_tensor([1 - self.weight, self.weight]).log()
        mixed: Tensor = (p + of_network).logaddexp(q + of_model)
        return mixed.masked_fill_(scores.isneginf(), -math.inf)
