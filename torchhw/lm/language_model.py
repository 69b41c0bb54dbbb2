"""`LanguageModel`: a model or a mixture with its vocabulary, which scores, suggests, samples and saves.

This class checks arguments and holds the documentation. The work is done in scoring/, saving.py and arpa/.
"""

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import isnan
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from torchhw.errors import InputError, require_count, require_non_negative
from torchhw.lm.arpa import END, START, holds_arpa, names_arpa
from torchhw.lm.saving import load_model, save_model
from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.scoring.results import Evaluation, ScoredText, Sums, TokenScore
from torchhw.lm.scoring.score import (
    Recent,
    State,
    advanced,
    documents_of,
    first_state,
    is_one_line,
    next_log_probabilities,
    open_ids_of,
    require_own_state,
    score_corpus,
    score_passages,
    state_after,
    tokens_of,
)
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.text.corpus import Corpus
from torchhw.lm.text.files import read_passages
from torchhw.lm.text.tokenize import encoded
from torchhw.lm.text.vocabulary import BOUNDARY, Vocabulary, visible
from torchhw.report.console import ResultTable, ShownAsTable
from torchhw.runtime.ranks import ALONE
from torchhw.storage.files import PathLike
from torchhw.storage.reading import files_of, name_of, unify_line_ends

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from torchhw.lm.dense.model import LinearLM
    from torchhw.lm.sparse.model import SparseLM

MAX_SAMPLES = 1_000_000
_MOST_BARS = 100

_MOST_IN_ONE_CALL = 20_000  # characters; a longer text is shared among threads
_MAX_STREAMED_LINE_BYTES = 2**24  # a line is scored whole, which takes about twenty times its size in memory


def _require_text(prompt: Any) -> None:
    if not isinstance(prompt, str):
        raise InputError(f"the prompt must be text, with spaces between ids; got {type(prompt).__name__}")


class LanguageModel(ShownAsTable):
    """A model with its vocabulary, which lets it read and write text. `fit`, `mix` and `load` return one.

    Args:
        module: A `LinearLM` or a `SparseLM`.
        vocabulary: The tokens that the module's ids stand for.
        added_unknown: Whether the training text lacked a literal `<unk>`. Samples then have none either.
        training_loss: The loss on the training text, if it is known.

    Example:
        >>> from torchhw.lm import Corpus, LanguageModel, LinearLM
        >>> corpus = Corpus.from_text("a b\\na c")
        >>> uniform = LanguageModel(LinearLM(4), corpus.vocabulary)
        >>> round(uniform.evaluate("b a").perplexity, 4)
        4.0
    """

    def __init__(
        self,
        module: "LinearLM | SparseLM",
        vocabulary: Vocabulary,
        added_unknown: bool = False,
        training_loss: float | None = None,
    ) -> None:
        if len(vocabulary) != module.vocab_size:
            raise InputError(
                f"the vocabulary has {len(vocabulary)} tokens, and the model {module.vocab_size}"
            )
        self._set(Mixture.of_one(Trained(vocabulary, module, module.features)), added_unknown, training_loss)
        self._has_module = True

    def _set(self, mixture: Mixture, added_unknown: bool, training_loss: float | None) -> None:
        self._mixture, self.vocabulary = mixture, mixture.vocabulary
        self.added_unknown, self.training_loss = added_unknown, training_loss
        self._has_module = False  # whether the user holds a module, whose weights may change

    @classmethod
    def _of(cls, mixture: Mixture, added_unknown: bool, training_loss: float | None) -> "LanguageModel":
        model = cls.__new__(cls)
        model._set(mixture, added_unknown, training_loss)
        return model

    @property
    def module(self) -> "LinearLM | SparseLM":
        """The `nn.Module`, without recall. Scores follow its weights if you train it further.

        A mixture, such as a model with word classes, has no module.
        """
        if self._mixture.only is None:
            raise InputError("this model is a mixture of several, so it has no single module")
        self._has_module = True
        return self._mixture.only.module

    @property
    def recall(self) -> int:
        """How many of a document's last tokens the model recalls, or 0."""
        return self._mixture.recall

    @property
    def weights(self) -> list[float]:
        """The weight of each model in a mixture. They add up to 1, so an ordinary model has `[1.0]`."""
        return list(self._mixture.weights)

    @property
    def weight_count(self) -> int:
        """How many trained weights the model has, apart from those that spell unknown words."""
        return sum(part.model.weight_count for part in self._mixture.parts)

    @overload
    def score(self, text: str | Sequence[int], end: bool = True) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Iterable[str | Sequence[Any]], end: bool = True) -> np.ndarray: ...
    def score(self, text: Any, end: bool = True) -> float | np.ndarray:
        """The natural log probability of a line.

        Args:
            text: A line, or a tokenizer's ids for one; or a list of lines, each a string or a list of tokens.
                Each is a document of its own. A blank one is scored as a line that ends at once, and a string
                of several lines as the sum of those that are not blank.
            end: Whether the line's end is scored too. Leave it out to compare lines that are not finished. In
                a string of several lines, this applies to the last.

        Returns:
            A number, or for a list an array with one for each item.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("the cat sat\\nthe dog ran"))
            >>> model.score("the cat sat") > model.score("the kat sat")
            True
            >>> model.score(["the cat", "", "a dog"]).shape
            (3,)
            >>> model.score("the cat", end=False) > model.score("the cat") + 1
            True
        """
        if self._has_module:
            self._mixture.follow_module()
        is_short, vocabulary = type(text) is str and len(text) < _MOST_IN_ONE_CALL, self.vocabulary
        if is_short and (in_one_call := self._mixture.score_text):
            is_tidy = text.isascii() and vocabulary._leaves_ascii_alone
            content = (text + "\n").encode() if is_tidy else encoded(vocabulary.tidy(text) + "\n")
            return in_one_call[1 if end else 0](content, len(content))
        if is_one_line(text):
            return float(self._score_each([text], end)[0])
        return self._score_each(list(text), end)

    def _score_each(self, texts: list[Any], end: bool) -> np.ndarray:
        are_short = all(type(text) is str for text in texts) and sum(map(len, texts)) < _MOST_IN_ONE_CALL
        if not texts or (are_short and self._mixture.score_text):  # these are quickest one by one
            return np.array([self.score(text, end) for text in texts])
        corpus = documents_of(self._mixture, texts)
        scores = score_corpus(self._mixture, corpus).log_probabilities
        if not end:
            scores[corpus.document_starts - 1] = 0  # the first document's index is -1, the last one's end
        return np.add.reduceat(scores, corpus.document_starts)

    def token_scores(self, text: str | Sequence[Any]) -> list[TokenScore]:
        """The score of each token, and of each line's end. They add up to `score([text])`.

        Args:
            text: One document: a string, or a line as a list of tokens or ids.

        Returns:
            A `TokenScore` for each event.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("the cat sat\\nthe dog ran"))
            >>> [(each.token, each.unknown) for each in model.token_scores("the emu")]
            [('the', False), ('emu', True), ('\\n', False)]
        """
        self._mixture.follow_module()
        return score_corpus(self._mixture, documents_of(self._mixture, [text])).token_scores()

    def start(self) -> Hashable:
        """The state at the start of a document, for `advance`, `next_probabilities` and `most_likely`.

        Returns:
            A tuple of the last few tokens, which under recall grows to its length. Equal states give equal
            scores from there on, so a beam search can merge them.
        """
        return first_state(self._mixture)

    def advance(self, state: Any, token: str | int | Sequence[Any]) -> tuple[Hashable, float]:
        """Score one more token, as a decoder does.

        Args:
            state: What `start` or `advance` returned. It is not changed, so it can be advanced again.
            token: The next token or id, or "\\n" to end the line, as "</s>" does unless that is a known word.
                Text that the model splits in several, as it may "end." or "two words", takes a step for each.
                The tokens of a list are never split.

        Returns:
            The new state, and the token's natural log probability.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("the cat sat\\nthe dog ran"))
            >>> state, total = model.start(), 0.0
            >>> for token in ["the", "cat", "\\n"]:
            ...     state, log_probability = model.advance(state, token)
            ...     total += log_probability
            >>> abs(total - model.score("the cat")) < 1e-12
            True
        """
        mixture = self._mixture
        if self._has_module:
            mixture.follow_module()
        known = self.vocabulary.ids.get(token) if isinstance(token, str) else None
        if known and type(state) is State and (score_last := mixture.score_last):
            # This is `score_token` for the usual case, a known word. A call would add a fifth to its time.
            ids: Any = state + (known,)  # noqa: RUF005, as unpacking is slower
            try:
                packed = mixture.pack(*ids)
            except struct.error:
                pass  # the general path will refuse this state
            else:
                if not isnan(score := score_last(packed, len(packed))):
                    return State(ids[1:]), score
        if type(state) is not State:
            raise InputError(f"the state must come from start or advance; got {type(state).__name__}")
        if known is None and isinstance(token, str) and self.vocabulary.unit == "word":
            if token == START:
                raise InputError(f"{START} is never predicted; start() gives the state that follows it")
            token = BOUNDARY if token == END else token
        return advanced(mixture, state, tokens_of(mixture, token, state) if known is None else [str(token)])

    def next_log_probabilities(self, ids: Any) -> "Tensor":
        """The whole distribution of the next token, for a batch.

        Args:
            ids: A tensor, an array or lists, of shape (batch, time). Each row begins a document, and may be
                padded on the left with the end id. For a model of text, they are `vocabulary.ids`.

        Returns:
            A float32 tensor of shape (batch, vocabulary size), on the device of `ids`. Column i is id i.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_ids([[7, 0, 3], [7, 0, 3], [5, 2]], vocab_size=10, end=9))
            >>> model.next_log_probabilities([[7, 0], [9, 7], [0, 3]]).argmax(1)
            tensor([3, 0, 9])
        """
        import torch

        self._mixture.follow_module()
        logs = torch.from_numpy(next_log_probabilities(self._mixture, ids))
        return logs.to(ids.device) if isinstance(ids, torch.Tensor) else logs

    def next_probabilities(self, prompt: str | Sequence[Any] | Hashable = "") -> np.ndarray:
        """The whole distribution of the next token.

        Args:
            prompt: A state from `start` or `advance`, or the line so far, as for `most_likely`.

        Returns:
            A float64 array in the order of `vocabulary.tokens`. The first number is for the end of the line,
            and that of `<unk>` is for all the words outside the vocabulary together. In a model of a
            tokenizer's ids, number i is for id i.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("the cat sat\\nthe dog ran"))
            >>> probabilities = model.next_probabilities("the cat")
            >>> model.vocabulary.tokens[probabilities.argmax()], round(float(probabilities.sum()), 6)
            ('sat', 1.0)
        """
        probabilities, recalled_words = self._probabilities_after(prompt)
        size = len(self.vocabulary)
        if recalled_words:
            probabilities[self.vocabulary.unknown] += probabilities[size:].sum()
        return probabilities.take(self.vocabulary._swap_end(np.arange(size)))

    def _probabilities_after(self, prompt: Any) -> tuple[np.ndarray, list[str]]:
        """Return the probability of each token and then of each unknown word in recall, and those words."""
        recent, new_tokens = open_ids_of(self._state_after(prompt), len(self.vocabulary))
        return np.exp(self._mixture.distributions(recent[None], len(new_tokens), np.float64)[0]), new_tokens

    def evaluate(self, text: str | Corpus) -> Evaluation:
        """Score a text. Its perplexity is `exp(-mean(log p(next | context)))`.

        Args:
            text: A string of one or more lines, or a corpus read with this model's vocabulary.

        Returns:
            The scores of the whole text and of each non-blank line.

        Raises:
            InputError: If the text is blank, is the name of a file, or has a new token and the vocabulary has
                no `<unk>`.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("a b\\na c"))
            >>> model.evaluate("a b").perplexity < model.evaluate("b a").perplexity
            True
        """
        corpus = text if isinstance(text, Corpus) else Corpus.from_text(text, vocabulary=self.vocabulary)
        if corpus.vocabulary != self.vocabulary:
            raise InputError("the corpus has another vocabulary; read it with vocabulary=model.vocabulary")
        self._mixture.follow_module()
        return score_corpus(self._mixture, corpus).evaluation()

    def evaluate_files(
        self,
        path: PathLike | Iterable[PathLike],
        encoding: str | None = None,
        field: str | None = None,
        each: Callable[[ScoredText], object] | None = None,
    ) -> Evaluation:
        """Score text of any size, a few megabytes at a time, as `torchhw lm eval` does.

        Args:
            path: A file, a folder, "-" for standard input, or a list of these.
            encoding: As for `Corpus.read`.
            field: The same.
            each: Is given each stretch of the text as a `ScoredText`, which has its lines' scores.

        Returns:
            The scores of the whole text. Its arrays by line are empty.

        Raises:
            InputError: If the files are blank, or one is not text or has a line of over 16 MB. `evaluate`
                takes longer lines, in a corpus from `Corpus.read`.

        Example:
            >>> from pathlib import Path
            >>> from torchhw import lm
            >>> _ = Path("new.txt").write_text("a b\\nb z\\n")
            >>> lm.fit(lm.Corpus.from_text("a b\\na c")).evaluate_files("new.txt").unknown
            1
        """
        self._mixture.follow_module()
        files, sums = files_of(path), Sums()
        for file in files:
            passages = read_passages(
                file, encoding, field, self.vocabulary.paragraphs, _MAX_STREAMED_LINE_BYTES
            )
            for part in score_passages(self._mixture, passages):
                sums = sums.plus(part._sums)
                if each:
                    each(part)
        if not sums.events:
            raise InputError(
                f"{name_of(files[0]) if len(files) == 1 else 'every file'} is empty, or has only blank lines"
            )
        return sums.evaluation()

    def most_likely(
        self, prompt: str | Sequence[Any] | Hashable = "", k: int = 10, prefix: str = ""
    ) -> list[tuple[str | int, float]]:
        """Suggest the next token. `<unk>` is never among the suggestions.

        Args:
            prompt: The line so far, as text or a list of tokens or ids, or as a state from `start` or
                `advance`. Under recall, text may have the document's earlier lines too.
            k: How many tokens to give.
            prefix: What has been typed of the next token. Only tokens that begin so are given.

        Returns:
            Each token, or tokenizer's id, and its probability after the prompt, the likeliest first. "\\n"
            ends the line.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("the cat\\nthe cat\\nthe cow\\nthe dog"))
            >>> [token for token, probability in model.most_likely("the", prefix="c")]
            ['cat', 'cow']
        """
        require_count("k", k)
        vocabulary, prefix = self.vocabulary, self.vocabulary._respelt(prefix)
        probabilities, new_tokens = self._probabilities_after(prompt)
        tokens = vocabulary.tokens + tuple(new_tokens)
        offered = np.flatnonzero([x.startswith(prefix) for x in tokens]) if prefix else np.arange(len(tokens))
        offered = offered[offered != vocabulary.unknown]
        if len(offered) > k:
            offered = np.sort(offered[np.argpartition(probabilities[offered], -k)[-k:]])
        best = offered[np.argsort(-probabilities[offered], kind="stable")]
        return [(vocabulary._as_given(tokens[i]), float(probabilities[i])) for i in best.tolist()]

    def plot(self, prompt: str = "", k: int = 15) -> "Figure":
        """Draw `most_likely` as bars. A model keeps no loss curve: give `fit` a callback for that.

        Args:
            prompt: The line so far.
            k: How many tokens to draw, at most 100.

        Returns:
            The matplotlib Figure. ↵ is the end of the line, and ␣ a space.

        Example:
            >>> from torchhw import lm
            >>> lm.fit(lm.Corpus.from_text("a b\\na c")).plot("a").savefig("next.png")
        """
        from torchhw.report.token_plot import next_token_figure

        require_count("k", k, 1, _MOST_BARS)
        _require_text(prompt)
        tokens, probabilities = zip(*self.most_likely(prompt, k))
        return next_token_figure(prompt, [visible(token) for token in tokens], probabilities)

    def _table(self) -> ResultTable:
        notes = [f"It recalls a document's last {self.recall:,} tokens."] if self.recall else []
        unit, header = self.vocabulary.unit, ("features", "unit", "context", "tokens", "weights")

        def described(model: Trained) -> tuple[str, ...]:
            sizes = (model.context, len(model.vocabulary), model.weight_count)
            return (model.features, unit, *(f"{size:,}" for size in sizes))

        if only := self._mixture.only:
            title = f"{'Sparse' if only.is_sparse else 'Dense'} language model"
            loss = "unknown" if self.training_loss is None else f"{self.training_loss:.4f}"
            return ResultTable(title, (*header, "training loss"), [(*described(only), loss)], notes, 2)
        rows = [(*described(part.model), f"{part.weight:.3f}") for part in self._mixture.parts]
        title = f"Mixture of language models, with {len(self.vocabulary):,} tokens"
        return ResultTable(title, (*header, "share of the mixture"), rows, notes, 2)

    def sample(
        self,
        n: int = 1,
        prompt: str = "",
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        max_tokens: int = 1000,
    ) -> list[str]:
        """Generate lines, drawing each token from `softmax(logits / temperature)`.

        Args:
            n: How many lines.
            prompt: How each line starts. Under recall, the document's earlier lines may come first.
            temperature: Below 1 favours likely tokens, and 0 always takes the most likely.
            top_k: Draw among only this many of the likeliest tokens.
            seed: The same seed gives the same lines.
            max_tokens: Cut a line off after this many new tokens.

        Returns:
            The lines, each with the prompt's last line and without a line end.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("the cat sat\\nthe dog ran"))
            >>> model.sample(prompt="the cat", temperature=0)
            ['the cat sat']
        """
        require_count("n", n, 1, MAX_SAMPLES)
        require_count("max_tokens", max_tokens)
        require_non_negative("temperature", temperature)
        if top_k is not None:
            require_count("top_k", top_k)
        _require_text(prompt)
        from torchhw.lm.scoring.sampling import Sampler

        state, vocabulary = self._state_after(prompt), self.vocabulary
        sampler = Sampler(self._mixture, temperature, top_k, self.added_unknown, ALONE.generator(seed))
        start = vocabulary.split(unify_line_ends(prompt).rpartition("\n")[2])
        return [vocabulary.join(start + line) for line in sampler.continuations(state, n, max_tokens)]

    def _state_after(self, prompt: Any) -> Recent:
        has_line_end = isinstance(prompt, str) and ("\n" in prompt or "\r" in prompt)
        if has_line_end and not self.recall:
            raise InputError("a prompt must be one line, unless the model has recall")
        mixture = self._mixture
        mixture.follow_module()
        if isinstance(prompt, State):
            require_own_state(mixture, prompt)
            return prompt
        return state_after(mixture, first_state(mixture), tokens_of(mixture, prompt))

    def save(self, path: PathLike) -> None:
        """Write the model to one safetensors file, or as ARPA, whole or not at all.

        Args:
            path: The file to write, or to replace. A name that ends in .arpa or .arpa.gz gets that format.

        Raises:
            InputError: If the name asks for ARPA, and the model has no form in it.

        Example:
            >>> from torchhw import lm
            >>> lm.fit(lm.Corpus.from_text("a b\\na c")).save("model.safetensors")
        """
        self._mixture.follow_module()
        if names_arpa(path):
            from torchhw.lm.arpa.write import write_arpa  # this loads numba, which scoring does without

            write_arpa(path, self._mixture, self.added_unknown)
        else:
            facts = {"added_unknown": self.added_unknown, "training_loss": self.training_loss}
            save_model(path, self._mixture, facts)

    @classmethod
    def load(cls, path: PathLike, mmap: bool = False) -> "LanguageModel":
        """Read a model that torchhw saved, or an ARPA file. Only a dense model needs torch.

        Args:
            path: The model file. An ARPA file may have any name, and may be compressed.
            mmap: Map a sparse model from its file, so that processes share its memory. Nothing may then
                write into the file, as `cp` does, while the model is in use: that can crash the program.

        Returns:
            The model, on the CPU.

        Raises:
            InputError: If the file is damaged, holds something else, or has a newer format.

        Example:
            >>> from torchhw import lm
            >>> lm.fit(lm.Corpus.from_text("a b\\na c")).save("model.safetensors")
            >>> lm.LanguageModel.load("model.safetensors").vocabulary.tokens
            ('\\n', 'a', 'b', 'c', '<unk>')
        """
        if not holds_arpa(path):
            return cls._of(*load_model(path, mmap))
        if mmap:
            raise InputError(
                f"{path} is ARPA text, which cannot be mapped; load it, and save it as .safetensors"
            )
        from torchhw.lm.arpa.read import read_arpa

        trained, added_unknown, _ = read_arpa(path)
        return cls._of(Mixture.of_one(trained), added_unknown, None)
