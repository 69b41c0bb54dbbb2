"""`torchhw lm fit` and `lm mix`, the two commands that write a model."""

from pathlib import Path
from tempfile import gettempdir
from typing import Annotated, Any

from typer import Argument, Option

from torchhw.cli.lm_texts import Field, Texts, Unit, text_files, unit_hints
from torchhw.cli.options import RUNS, Device, Encoding, Json, Logdir, Lr, Seed, lower, numbers
from torchhw.cli.output import (
    check_outputs,
    curves_note,
    encoding_note,
    new_run,
    reporting,
    show,
    table,
    written_note,
)
from torchhw.errors import InputError
from torchhw.progress import Progress
from torchhw.runtime.ranks import Ranks, torchrun_group

_FEATURES_HELP = "onehot, concat, outer, ngram or all. Default: all; ngram for ARPA; outer if dense."
_PRUNE_HELP = "Drop runs of three or more tokens seen at most N times. Or an N for each order, as 0,1,2."
Out = Annotated[Path, Option(help="The model file to write. A name ending in .arpa gets that format.")]


def fit(
    texts: Texts,
    out: Out,
    unit: Unit = "word",
    features: Annotated[str | None, Option(help=_FEATURES_HELP, callback=lower)] = None,
    context: Annotated[int | None, Option(help="Tokens of context for ngram and all. Default: 4.")] = None,
    recall: Annotated[int, Option(help="Also expect the words among a document's last N tokens.")] = 0,
    classes: Annotated[bool, Option("--classes", help="Mix in two models of word classes.")] = False,
    prune: Annotated[str, Option(metavar="N", help=_PRUNE_HELP)] = "0",
    max_vocabulary: Annotated[int | None, Option(help="Keep only the N most frequent tokens.")] = None,
    word_list: Annotated[
        Path | None,
        Option("--vocabulary", help="The words to know, one on each line. Others count as <unk>."),
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore letter case.")] = False,
    split_punctuation: Annotated[bool, Option("--split-punctuation", help="Make each mark a word.")] = False,
    paragraphs: Annotated[bool, Option("--paragraphs", help="Join wrapped lines.")] = False,
    valid: Annotated[Path | None, Option(help="Held-out text, whose loss is logged.")] = None,
    dense: Annotated[bool, Option("--dense", help="Train an nn.Linear, not the sparse model.")] = False,
    steps: Annotated[int | None, Option(help="How many steps to take.")] = None,
    lr: Lr = None,
    penalty: Annotated[float, Option(help="Scales the penalties on the weights.")] = 1.0,
    encoding: Encoding = None,
    field: Field = None,
    logdir: Logdir = RUNS,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a model that is meant for new text, and save it."""
    files, valid_files = text_files(texts), text_files([valid]) if valid else []
    by_order: list[Any] = [int(x) if x.is_integer() else x for x in numbers(prune, "--prune") or ()]
    thresholds = by_order[0] if len(by_order) == 1 else by_order
    check_outputs(out, reads=(*files, *valid_files, *([word_list] if word_list else [])))
    from torchhw.lm.arpa import names_arpa

    if as_arpa := names_arpa(out):
        from torchhw.lm.arpa import write as arpa

        features = features or "ngram"
        arpa.require_arpa_form(features, context, dense, recall > 0, classes)
    folder = new_run(logdir, "lm-fit")
    with reporting(folder) as callback, torchrun_group(device) as distributed:
        import numpy as np

        from torchhw.lm import Corpus, Vocabulary
        from torchhw.lm.fit_options import FitOptions
        from torchhw.lm.fitting import fit_in_pieces
        from torchhw.lm.text.corpus import in_vocabulary

        tidying = {"lowercase": lowercase, "split_punctuation": split_punctuation, "paragraphs": paragraphs}
        listed = Vocabulary.read(word_list, unit, encoding, **tidying) if word_list else None
        corpus = Corpus.read(files, unit, listed, encoding, field=field, **tidying)
        if as_arpa:
            arpa.require_arpa_tokens(corpus.with_unknown(max_vocabulary).vocabulary)
        held_out = None
        if valid:
            held_out = Corpus.read(valid_files, unit, corpus.with_unknown().vocabulary, encoding, field=field)
        valid_losses = []

        def report(progress: Progress) -> None:
            if progress.run == "validation":
                valid_losses.append(progress.values["loss"])
            callback(progress)

        # The pieces wait beside the model, because the usual temporary folder may be small, or in memory.
        ranks, features = Ranks.of(distributed), features or ("outer" if dense else "all")
        waiting_in = out.resolve().parent if ranks.is_first else Path(gettempdir())
        options = FitOptions(
            features, context, thresholds, steps, lr, penalty, device, "auto", ranks, waiting_in
        )
        model = fit_in_pieces(corpus, options, recall, classes, max_vocabulary, held_out, dense, report)
        if ranks.is_first:
            model.save(out)

    valid_loss = valid_losses[-1] if held_out else None
    if held_out and (recall or classes):  # which the curve leaves out
        valid_loss = model.evaluate(in_vocabulary(held_out, model.vocabulary)).loss
    perplexity = None if valid_loss is None else float(np.exp(valid_loss))
    hints = unit_hints(corpus)
    result = {
        "events": len(corpus),
        "vocabulary": len(model.vocabulary),
        "unlisted": int((corpus.open_ids >= len(corpus.vocabulary)).sum()),
        "weights": model.weight_count,
        "loss": model.training_loss,
        "valid_perplexity": perplexity,
        "encoding": corpus.encoding,
        "hints": hints,
        "logdir": folder,
    }
    lines = [
        *encoding_note(files, corpus.encoding),
        *hints,
        f"{len(corpus):,} events, {len(model.vocabulary):,} tokens, {model.weight_count:,} weights",
        f"Training loss {model.training_loss:.4f}" + (", without the classes" if classes else ""),
    ]
    if listed and corpus.new_tokens:
        lines.append(
            f"{result['unlisted']:,} tokens of the text are not in {word_list}, and were counted as <unk>"
        )
    if held_out:
        lines.append(f"Validation loss {valid_loss:.4f}, perplexity {perplexity:.2f}")
    show(as_json, result, lines + written_note(out) + curves_note(folder))


def mix(
    models: Annotated[
        list[Path], Argument(metavar="MODEL...", help="Two or more saved models or ARPA files.")
    ],
    out: Out,
    valid: Annotated[Path | None, Option(help="Held-out text, on which the weights are fitted.")] = None,
    weights: Annotated[str | None, Option(help="The weights themselves, such as 0.7,0.3.")] = None,
    encoding: Encoding = None,
    field: Field = None,
    as_json: Json = False,
) -> None:
    """Mix models, such as a large general one with a small one of your own domain."""
    if (valid is None) == (weights is None):
        raise InputError("give either --valid TEXT, on which the weights are fitted, or --weights")
    if valid is None and (encoding or field):
        raise InputError("--encoding and --field describe the text of --valid, and there is none")
    given, valid_files = numbers(weights, "--weights"), text_files([valid]) if valid else []
    check_outputs(out, reads=(*models, *valid_files))
    import numpy as np

    from torchhw import lm
    from torchhw.lm.arpa import names_arpa
    from torchhw.lm.scoring.score import score_corpus
    from torchhw.lm.text.corpus import in_vocabulary

    as_arpa, loaded = names_arpa(out), [lm.LanguageModel.load(path) for path in models]
    vocabulary = loaded[0].vocabulary._composed()  # only its way of splitting text matters
    held_out = lm.Corpus.read(valid_files, "word", vocabulary, encoding, field=field) if valid else None
    mixture = lm.mix(loaded, given, valid=held_out)
    mixture.save(out)

    texts = [(x, in_vocabulary(held_out, x.vocabulary)) for x in (*loaded, mixture) if held_out]
    scores = np.array([score_corpus(x._mixture, text).log_probabilities for x, text in texts], ndmin=2)
    is_known = np.all([text.ids != (x.vocabulary.unknown or -1) for x, text in texts], axis=0)
    known, whole = (
        (np.exp(-x.mean(axis=1)).tolist() for x in (scores[:, is_known], scores)) if held_out else ([], [])
    )
    result = {
        "weights": mixture.weights,
        "vocabulary": len(mixture.vocabulary),
        "valid_perplexity_known": known[-1] if held_out else None,
        "model_perplexities_known": known[:-1] or None,
        "valid_perplexity": whole[-1] if held_out else None,
        "model_perplexities": whole[:-1] or None,
    }
    columns = {
        "model": [*map(str, models), "the mixture"],
        "weight": [f"{x:.4f}" for x in (*mixture.weights, 1)],
    }
    if held_out:
        columns["perplexity on words that all know"] = [f"{x:.5g}" for x in known]
        columns["with each one's price for the rest"] = [f"{x:.5g}" for x in whole]
    lines = encoding_note(valid_files, held_out.encoding) if held_out else []
    lines += table(list(columns), zip(*columns.values()))
    if as_arpa:
        lines.append("An ARPA file is close to the mixture, but not exact. A .safetensors file is exact.")
    show(as_json, result, lines + written_note(out))
