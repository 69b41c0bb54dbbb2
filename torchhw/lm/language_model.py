"""A dense or sparse model with its vocabulary: one path for scoring, sampling, saving and loading."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchhw.errors import InputError, require_choice, require_count, require_non_negative
from torchhw.lm.dense.model import LinearLM
from torchhw.lm.sampling import Sampler, logits_on_cpu
from torchhw.lm.sparse.model import SparseLM
from torchhw.lm.sparse.trie import Trie
from torchhw.lm.text import Corpus
from torchhw.lm.vocabulary import BOUNDARY, BOUNDARY_ID, UNITS, Vocabulary, composed, visible
from torchhw.report.result_table import ResultTable, ShownAsTable
from torchhw.runtime.ranks import ALONE
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import open_model, write_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SAMPLES = 1_000_000
_MOST_BARS = 100


class Evaluation(NamedTuple):
    """How well a model predicts a text: the result of `LanguageModel.evaluate`.

    Attributes:
        events: How many predictions were scored: each token, and each line's end.
        unknown: How many of them were scored as the unknown word.
        loss: `-mean(log p)` over the events, in natural logarithms.
        perplexity: `exp(loss)`.
        perplexity_known: The same without the unknown words.
        line_numbers: The number of each non-blank line, from 1.
        line_events: How many events each of those lines has.
        line_log_probabilities: Each line's log probability, its end included.

    Example:
        >>> from torchhw import lm
        >>> scores = lm.fit(lm.Corpus.from_text("a b\\na c")).evaluate("a z\\n\\nb")
        >>> scores.events, scores.unknown, scores.line_numbers.tolist()
        (5, 1, [1, 3])
    """

    events: int
    unknown: int
    loss: float
    perplexity: float
    perplexity_known: float
    line_numbers: np.ndarray
    line_events: np.ndarray
    line_log_probabilities: np.ndarray

    def __repr__(self) -> str:
        size = f"{len(self.line_numbers):,} lines, {self.events:,} events, {self.unknown:,} unknown"
        perplexities = f"{self.perplexity:.2f} ({self.perplexity_known:.2f} on known words)"
        return f"<Evaluation of {size}: loss {self.loss:.4f}, perplexity {perplexities}>"


@dataclass(frozen=True, repr=False)
class LanguageModel(ShownAsTable):
    """A model with its vocabulary, which lets it read and write text. `fit` and `load` return one.

    Args:
        module: A `LinearLM` or a `SparseLM`.
        vocabulary: The tokens that the module's ids stand for.
        added_unknown: Whether the last token is an `<unk>` that the training text lacked. Samples then have
            none either.
        training_loss: The loss on the training text, if it is known.

    Example:
        >>> from torchhw.lm import Corpus, LanguageModel, LinearLM
        >>> corpus = Corpus.from_text("a b\\na c")
        >>> uniform = LanguageModel(LinearLM(4), corpus.vocabulary)
        >>> round(uniform.evaluate("b a").perplexity, 4)
        4.0
    """

    module: LinearLM | SparseLM
    vocabulary: Vocabulary
    added_unknown: bool = False
    training_loss: float | None = None

    def __post_init__(self) -> None:
        if len(self.vocabulary) != self.module.vocab_size:
            raise InputError(
                f"the vocabulary has {len(self.vocabulary)} tokens, and the model {self.module.vocab_size}"
            )

    def evaluate(self, text: str | Corpus) -> Evaluation:
        """Score a text. Its perplexity is `exp(-mean(log p(next | context)))`.

        Args:
            text: A string of one or more lines, or a corpus read with this model's vocabulary.

        Returns:
            The scores of the whole text and of each line.

        Raises:
            InputError: If the text is blank, or has a new token and the vocabulary has no `<unk>`.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("a b\\na c"))
            >>> model.evaluate("a b").perplexity < model.evaluate("b a").perplexity
            True
        """
        corpus = Corpus.from_text(text, vocabulary=self.vocabulary) if isinstance(text, str) else text
        if corpus.vocabulary != self.vocabulary:
            raise InputError("the corpus has another vocabulary; read it with vocabulary=model.vocabulary")
        scores = self.module.log_probabilities(corpus)
        unknown = self.vocabulary.unknown
        known = scores if unknown is None else scores[corpus.ids != unknown]
        line_ends = np.flatnonzero(corpus.ids == BOUNDARY_ID) + 1
        line_starts = np.append(0, line_ends[:-1])
        with np.errstate(over="ignore"):
            return Evaluation(
                events=len(scores),
                unknown=len(scores) - len(known),
                loss=-float(scores.mean()),
                perplexity=float(np.exp(-scores.mean())),
                perplexity_known=float(np.exp(-known.mean())),
                line_numbers=corpus.line_numbers,
                line_events=line_ends - line_starts,
                line_log_probabilities=np.add.reduceat(scores, line_starts),
            )

    def most_likely(self, prompt: str = "", k: int = 10) -> list[tuple[str, float]]:
        """The most likely next tokens.

        Args:
            prompt: The line so far.
            k: How many tokens to give.

        Returns:
            Each token and its probability, the likeliest first. The token "\\n" is the end of the line.

        Example:
            >>> from torchhw import lm
            >>> model = lm.fit(lm.Corpus.from_text("a b\\na c"))
            >>> [token for token, probability in model.most_likely("a b", k=1)]
            ['\\n']
        """
        require_count("k", k)
        probabilities = logits_on_cpu(self.module, self._context(prompt)).double().softmax(0)
        top = probabilities.topk(min(k, len(self.vocabulary)))
        return [(self.vocabulary.tokens[i], p) for i, p in zip(top.indices.tolist(), top.values.tolist())]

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
        tokens, probabilities = zip(*self.most_likely(prompt, k))
        return next_token_figure(prompt, [visible(token) for token in tokens], probabilities)

    def _table(self) -> ResultTable:
        module = self.module
        kind = "Sparse" if isinstance(module, SparseLM) else "Dense"
        weights = sum(parameter.numel() for parameter in module.parameters())
        loss = "unknown" if self.training_loss is None else f"{self.training_loss:.4f}"
        header = ("features", "unit", "context", "tokens", "weights", "training loss")
        sizes = (f"{size:,}" for size in (module.context, len(self.vocabulary), weights))
        row = (module.features, self.vocabulary.unit, *sizes, loss)
        return ResultTable(f"{kind} language model", header, [row], left=2)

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
            prompt: How each line starts.
            temperature: Below 1 favours likely tokens, and 0 always takes the most likely.
            top_k: Draw among only this many of the likeliest tokens.
            seed: The same seed gives the same lines.
            max_tokens: Cut a line off after this many new tokens.

        Returns:
            The lines, each with the prompt and without a line end.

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
        sampler = Sampler(self.module, temperature, top_k, self.added_unknown, ALONE.generator(seed))
        lines = sampler.continuations(self._context(prompt), n, max_tokens)
        start, tokens = self.vocabulary.split(prompt), self.vocabulary.tokens
        return [self.vocabulary.join(start + [tokens[i] for i in line]) for line in lines]

    def _context(self, prompt: str) -> Tensor:
        """The ids of a prompt's last tokens, padded with the boundary."""
        if "\n" in prompt or "\r" in prompt:
            raise InputError("a prompt must be one line")
        vocabulary, length = self.vocabulary, self.module.context
        ids = vocabulary.encode(composed(token, vocabulary.unit) for token in vocabulary.split(prompt))
        padded = np.append(np.full(length, BOUNDARY_ID), ids)
        return torch.from_numpy(padded[-length:])

    def save(self, path: PathLike) -> None:
        """Write the weights and the vocabulary to one safetensors file, whole or not at all.

        Args:
            path: The file to write, or to replace.

        Example:
            >>> from torchhw import lm
            >>> lm.fit(lm.Corpus.from_text("a b\\na c")).save("model.safetensors")
        """
        module = self.module
        arrays = {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        if isinstance(module, SparseLM):
            arrays |= module.trie._asdict()
        arrays["vocabulary"] = np.frombuffer("\n".join(self.vocabulary.tokens[1:]).encode(), np.uint8)
        settings = {
            "sparse": isinstance(module, SparseLM),
            "features": module.features,
            "context": int(module.context),
            "unit": self.vocabulary.unit,
            "added_unknown": self.added_unknown,
            "training_loss": self.training_loss,
        }
        write_model(path, "lm", settings, arrays)

    @classmethod
    def load(cls, path: PathLike) -> "LanguageModel":
        """Read a model that `save` or `torchhw lm fit` wrote.

        Args:
            path: The model file.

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
        with open_model(path, "lm") as (_, settings, arrays):
            require_choice("unit", settings["unit"], UNITS)
            tokens = (BOUNDARY, *arrays.pop("vocabulary").tobytes().decode().split("\n"))
            module = _saved_module(settings, arrays, len(tokens))
            vocabulary = Vocabulary(tokens, settings["unit"])
            return cls(module, vocabulary, settings["added_unknown"], settings["training_loss"])


def _saved_module(settings: dict[str, Any], arrays: dict[str, np.ndarray], size: int) -> LinearLM | SparseLM:
    features, context = settings["features"], settings["context"]
    module: LinearLM | SparseLM
    if settings["sparse"]:
        module = SparseLM(Trie(*(arrays.pop(name) for name in Trie._fields)), features, context)
    else:
        module = LinearLM(size, features, context, bias="bias" in arrays, device="cpu")
    # θ* may hold -inf, but nothing may hold +inf or NaN.
    if not all(array.dtype.kind == "f" and array.max() < math.inf for array in arrays.values()):
        raise ValueError("its weights are not all numbers")
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, assign=True)
    return module
