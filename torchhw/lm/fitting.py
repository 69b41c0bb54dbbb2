"""`fit`: from a corpus to a trained `LanguageModel`.

It fits the spelling of unknown words, and then the model: the sparse one piece by piece (sparse/training.py),
and a dense one or `concat` with all its weights together (training.py). Only the latter imports torch.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from torchhw.errors import InputError, require_finite_loss
from torchhw.lm.calibration import Calibration
from torchhw.lm.features import DEFAULT_CONTEXT, blocks_of
from torchhw.lm.fit_options import FitOptions, HeldOut
from torchhw.lm.language_model import LanguageModel
from torchhw.lm.mixing import fit_weights
from torchhw.lm.recall.weights import Recall
from torchhw.lm.scoring.mixture import Mixture
from torchhw.lm.scoring.spelling import Speller, fit_spelling
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.sparse.joining import FinishedPieces
from torchhw.lm.sparse.training import Problem, schedule_for, train_pieces
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.corpus import Corpus, in_vocabulary, token_counts
from torchhw.lm.text.vocabulary import BOUNDARY_ID
from torchhw.progress import PIECES, Callback, Progress, silent
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks

if TYPE_CHECKING:
    import torch

    from torchhw.lm.dense.model import LinearLM

_CLASS_STEPS = 20


def fit(
    corpus: Corpus,
    features: str | None = None,
    context: int | None = None,
    *,
    recall: int = 0,
    classes: bool = False,
    prune: int | Sequence[int] = 0,
    max_vocabulary: int | None = None,
    valid: Corpus | None = None,
    dense: bool = False,
    steps: int | None = None,
    lr: float | None = None,
    penalty: float = 1.0,
    device: "str | torch.device" = "cpu",
    backend: str = "auto",
    distributed: bool = False,
    callback: Callback = silent,
) -> LanguageModel:
    """Train a model that is meant for new text.

    Full-batch Adam minimises the summed cross-entropy plus a penalty on each weight θ but the bias:
    `λ sqrt(θ² + 0.55²) + κ θ² / 2` in the sparse model, with λ and κ set from the counts, and `θ² / 8` in a
    dense one. The sparse model's bias and block B are set beforehand in closed form, except for "concat".
    Tokens that the text lacks, such as `<unk>`, get a bias by Good and Turing's estimate. Every line counts,
    in any order, and nothing is random.

    Args:
        corpus: The training text. Its vocabulary gains `<unk>` if it has none, unless it is a tokenizer's.
        features: "onehot", "concat", "outer", "ngram" or "all". The default is "all", or "outer" if `dense`.
            "ngram" can be saved as ARPA.
        context: How many tokens the features "ngram" and "all" read, from 1 to 12. The default is 4.
        recall: Also learn to expect the words among a document's last `recall` tokens, up to 10,000.
        classes: Also sort the words into classes, and mix in two models of those. Their weights are fitted on
            `valid` if it is given.
        prune: Give no weight to a run of three or more tokens that occurs at most this often. A list has
            a threshold for each order from 1, as lmplz takes it, and its last repeats. The first turns rare
            words into `<unk>`, and the second also holds for block B.
        max_vocabulary: Keep this many of the most frequent tokens, and train `<unk>` on the rest.
        valid: Held-out text, read with the vocabulary of `corpus.with_unknown()`. It is scored up to ten
            times, without recall or classes, for the callback.
        dense: Whether to train a `LinearLM` with a bias in place of a `SparseLM`.
        steps: How many steps to take. The default is 24 to 48 for a large model, more at a context above
            4, and up to 250 for a small one.
        lr: The step size before its decay. The default is 1.1, less at a context above 4, and
            0.5 if `dense`.
        penalty: Scales the penalty.
        device: Where to train. The model's `module` is there.
        backend: "auto" uses compiled kernels on the CPU, and "tensor" the operations that a GPU runs.
        distributed: Whether the ranks of torch's default process group share the work.
        callback: Gets a `Progress` for each step of the run "training", and for each of "validation". In
            the sparse model those come at the end, after a run "pieces" that counts the finished pieces. With
            `recall`, the runs "training without some passages" and "recall" come first. With `classes`,
            the runs "few classes" and "many classes" come last.

    Returns:
        The trained model with its vocabulary.

    Raises:
        InputError: If a setting is out of range, or `valid` has another vocabulary.
        DivergenceError: If the loss stops being finite. It has the training `losses` so far.

    Example:
        >>> from torchhw import lm
        >>> model = lm.fit(lm.Corpus.from_text("the cat sat on the mat\\nthe dog sat on the rug"))
        >>> round(model.evaluate("the dog sat on the mat").perplexity, 1)
        2.1
    """
    features = features or ("outer" if dense else "all")
    options = FitOptions(features, context, prune, steps, lr, penalty, device, backend, Ranks.of(distributed))
    model = fit_in_pieces(corpus, options, recall, classes, max_vocabulary, valid, dense, callback)
    for part in model._mixture.parts:
        _ = part.model.sparse  # which joins its pieces
    return model


def fit_in_pieces(
    corpus: Corpus,
    options: FitOptions,
    recall: int,
    classes: bool,
    max_vocabulary: int | None,
    valid: Corpus | None,
    dense: bool,
    callback: Callback,
) -> LanguageModel:
    """`fit`, but the pieces are not yet joined. The model can be saved without ever being in memory."""
    if not isinstance(corpus, Corpus):
        raise InputError(f"fit takes a Corpus, from Corpus.read or .from_text; got {type(corpus).__name__}")
    options.check(dense, recall, classes)
    if options.ranks.size > 1 and len(set(options.ranks.gather(zlib.crc32(corpus.ids.data)))) > 1:
        raise InputError("with distributed=True, every rank must be given the same corpus")
    unknown = corpus.vocabulary.unknown
    added_unknown = corpus.vocabulary.end is None and not (unknown and (corpus.open_ids == unknown).any())
    if valid and valid.vocabulary != corpus.with_unknown().vocabulary:
        raise InputError("valid must be read with the vocabulary of corpus.with_unknown()")
    corpus = _without_rare_tokens(corpus.with_unknown(max_vocabulary), options.thresholds[0])
    vocabulary = corpus.vocabulary
    spelling = fit_spelling(vocabulary)
    speller = Speller.of(*spelling, vocabulary.unit)
    calibration = Calibration(corpus, speller)
    held_out = _held_out(in_vocabulary(valid, vocabulary), speller) if valid else None

    recalling = _fit_recall(corpus, recall, options, callback) if recall else None
    source: LinearLM | SparseWeights | FinishedPieces
    if dense:
        from torchhw.lm.training import fit_dense  # this imports torch

        source, loss = fit_dense(corpus, calibration, options, held_out, callback)
    else:
        source, loss = _fit_sparse(corpus, calibration, options, held_out, callback)
    device = "cpu" if options.is_compiled else resolve_device(options.device)
    trained = Trained(vocabulary, source, options.features, recalling, spelling, device)
    mixture = (
        _with_classes(corpus, trained, options, held_out, callback) if classes else Mixture.of_one(trained)
    )
    return LanguageModel._of(mixture, added_unknown, loss)


def _without_rare_tokens(corpus: Corpus, threshold: int) -> Corpus:
    if not threshold:
        return corpus
    if corpus.vocabulary.end is not None:
        raise InputError("a tokenizer's ids have no <unk>, so the first threshold of prune must be 0")
    tokens = corpus.vocabulary.tokens
    is_kept = token_counts(corpus.ids, len(tokens)) > threshold
    is_kept[[BOUNDARY_ID, corpus.vocabulary.unknown or 0]] = True
    return in_vocabulary(corpus, replace(corpus.vocabulary, tokens=tuple(compress(tokens, is_kept))))


def _held_out(corpus: Corpus, speller: Speller) -> HeldOut:
    _, spellings = speller.of_events(corpus)
    return HeldOut(corpus, -float(spellings.sum()) / len(corpus))


def _fit_recall(corpus: Corpus, length: int, options: FitOptions, callback: Callback) -> Recall:
    from torchhw.lm.recall.train import fit_recall

    def fit_first(part: Corpus) -> SparseWeights:
        report = _as_run("training without some passages", callback)
        model = _fit_sparse(part, Calibration(part), options, None, report)[0]
        return model.load() if isinstance(model, FinishedPieces) else model

    return fit_recall(corpus, length, fit_first, callback)


def _with_classes(
    corpus: Corpus, words: Trained, options: FitOptions, valid: HeldOut | None, callback: Callback
) -> Mixture:
    from torchhw.lm.classes import class_parts  # this imports numba

    # A class model gains very little from block B, a longer context or more steps, and those take time.
    steps = _CLASS_STEPS if options.steps is None else options.steps
    options = options._replace(features="ngram", context=min(words.context, DEFAULT_CONTEXT), steps=steps)
    runs = iter(("few classes", "many classes"))

    def fit_classes(text: Corpus) -> FinishedPieces | SparseWeights:
        return _fit_sparse(text, Calibration(text), options, None, _as_run(next(runs), callback))[0]

    parts = class_parts(corpus, words, fit_classes)
    if valid:
        each = [Mixture(corpus.vocabulary, [replace(part, weight=1.0)]) for part in parts]
        parts = [replace(part, weight=x) for part, x in zip(parts, fit_weights(each, valid.corpus))]
    return Mixture(corpus.vocabulary, parts)


def _as_run(name: str, callback: Callback) -> Callback:
    return lambda progress: callback(progress if progress.run == PIECES else progress._replace(run=name))


def _fit_sparse(
    corpus: Corpus, calibration: Calibration, options: FitOptions, valid: HeldOut | None, callback: Callback
) -> tuple[FinishedPieces | SparseWeights, float]:
    """The trained model, and its loss on the corpus."""
    if options.features == "concat":
        from torchhw.lm.training import fit_concat  # this imports torch

        module, loss = fit_concat(corpus, calibration, options, valid, callback)
        return module._sparse_weights(), loss
    in_tensors = None
    if not options.is_compiled:
        from torchhw.lm.sparse.loss import TensorPiece

        in_tensors = partial(TensorPiece, device=resolve_device(options.device), backend=options.backend)

    def report(done: int, total: int, loss: float) -> None:
        callback(Progress(PIECES, done, total, {"loss": loss}))

    blocks, valid_ids = blocks_of(options.features, options.context), valid.corpus.ids if valid else None
    problem = Problem(corpus.ids, len(corpus.vocabulary), blocks, options.thresholds, calibration)
    schedule = schedule_for(problem.statistics, blocks, options.lr, options.steps)
    penalty = options.penalty * calibration.penalty_factor
    pieces, curves = train_pieces(
        problem, schedule, penalty, valid_ids, in_tensors, options.ranks, options.folder, report
    )
    for step, loss in enumerate(curves.training.tolist()):
        require_finite_loss(loss, schedule.lr, curves.training[:step])
        callback(Progress("training", step, schedule.steps, {"loss": loss}))
    for step, valid_loss in zip(schedule.validated_steps, curves.validation.tolist()):
        assert valid
        callback(Progress("validation", step, schedule.steps, {"loss": valid.spelling_loss + valid_loss}))
    return pieces, loss
