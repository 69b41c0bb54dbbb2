"""`torchhw lm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from torchhw.cli.options import RUNS, Device, Encoding, Json, Logdir, Lr, Model, Seed, Steps, group, lower
from torchhw.cli.output import curves_note, encoding_note, show, table, written_note
from torchhw.cli.watching import check_outputs, new_run, watching
from torchhw.runtime.ranks import Ranks, torchrun_group

if TYPE_CHECKING:
    from torchhw.lm import Compared, Evaluation

app = group("Linear language models.", "torchhw lm fit book.txt --out book.safetensors")

Text = Annotated[Path, Argument(help="A text file. Each non-blank line is one sequence.")]
Unit = Annotated[str, Option(help="word or char.", callback=lower)]


@app.command(epilog="Example: torchhw lm compare names.txt --unit char")
def compare(
    text: Text,
    unit: Unit = "word",
    steps: Steps = 1000,
    lr: Annotated[float, Option(help="The step size.")] = 0.3,
    optimizer: Annotated[str, Option(help="gd, momentum, adagrad, rmsprop, adam, adamw, …")] = "adam",
    batch_size: Annotated[
        int | None, Option(help="Train on random batches, not exactly on the counts.")
    ] = None,
    encoding: Encoding = None,
    logdir: Logdir = RUNS,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train the onehot, concat and outer models, and set each beside its optimum."""
    text.stat()  # a missing file needs no torch to be reported
    folder = new_run(logdir, "lm-compare")
    with watching(folder) as callback, torchrun_group(device) as distributed:
        from torchhw import lm
        from torchhw.lm.dense.comparison_result import COMPARISON_HEADER, comparison_row

        corpus = lm.Corpus.read(text, unit, encoding=encoding)
        counts = lm.Counts.of(corpus)
        models = lm.compare(
            counts,
            device,
            callback,
            steps=steps,
            lr=lr,
            batch_size=batch_size,
            optimizer=optimizer,
            seed=seed,
            distributed=distributed,
        )
    too_large = [model.loss is None for model in models]
    curves = None if all(too_large) else folder
    result = {
        "events": len(corpus),
        "vocabulary": len(corpus.vocabulary),
        "entropy": counts.entropy(),
        "models": comparison_json(models),
        "encoding": corpus.encoding,
        "logdir": curves,
    }
    lines = [
        *encoding_note(text, corpus.encoding),
        f"{len(corpus):,} events, {len(corpus.vocabulary):,} tokens, entropy {result['entropy']:.6f}",
        *table(COMPARISON_HEADER, map(comparison_row, models)),
    ]
    if any(too_large):
        lines.append("A model too large to train densely has no loss; `torchhw lm fit` trains a sparse one.")
    show(as_json, result, lines + curves_note(curves))


def comparison_json(models: list["Compared"]) -> dict[str, Any]:
    return {
        model.features: {
            "loss": model.loss,
            "best_loss": model.best.loss,
            "approximation_error": model.best.approximation_error,
            "upper_bound": not model.best.exact,
            "too_large": model.loss is None,
            "weights": model.weights,
        }
        for model in models
    }


@app.command(epilog="Example: torchhw lm fit train.txt --valid valid.txt --out model.safetensors")
def fit(
    text: Text,
    out: Annotated[Path, Option(help="The model file to write.")],
    unit: Unit = "word",
    features: Annotated[
        str | None,
        Option(help="onehot, concat, outer or all. Default: all, or outer if dense.", callback=lower),
    ] = None,
    context: Annotated[int | None, Option(help="Tokens of context for features all. Default: 4.")] = None,
    valid: Annotated[
        Path | None, Option(help="Held-out text. The weights that score it best are kept.")
    ] = None,
    dense: Annotated[
        bool, Option("--dense", help="Train an nn.Linear in place of the sparse model.")
    ] = False,
    steps: Annotated[int | None, Option(help="How many steps to take.")] = None,
    lr: Lr = None,
    penalty: Annotated[float, Option(help="Scales the penalties on the weights.")] = 1.0,
    encoding: Encoding = None,
    logdir: Logdir = RUNS,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a model that is meant for new text, and save it."""
    for path in filter(None, (text, valid)):
        path.stat()
    check_outputs(out, reads=(text, valid))
    folder = new_run(logdir, "lm-fit")
    with watching(folder) as callback, torchrun_group(device) as distributed:
        from torchhw import lm

        corpus = lm.Corpus.read(text, unit, encoding=encoding)
        vocabulary = corpus.with_unknown().vocabulary
        held_out = lm.Corpus.read(valid, vocabulary=vocabulary, encoding=encoding) if valid else None
        model = lm.fit(
            corpus,
            features,
            context,
            valid=held_out,
            dense=dense,
            steps=steps,
            lr=lr,
            penalty=penalty,
            device=device,
            distributed=distributed,
            callback=callback,
        )
        if Ranks.current().is_first:
            model.save(out)
    weights = sum(parameter.numel() for parameter in model.module.parameters())
    scores = model.evaluate(held_out) if held_out else None
    result = {
        "events": len(corpus),
        "vocabulary": len(vocabulary),
        "weights": weights,
        "loss": model.training_loss,
        "valid_perplexity": scores.perplexity if scores else None,
        "encoding": corpus.encoding,
        "logdir": folder,
    }
    lines = [
        *encoding_note(text, corpus.encoding),
        f"{len(corpus):,} events, {len(vocabulary):,} tokens, {weights:,} weights",
        f"Training loss {model.training_loss:.4f}",
    ]
    if scores:
        lines.append(f"Validation loss {scores.loss:.4f}, perplexity {scores.perplexity:.2f}")
    show(as_json, result, lines + written_note(out) + curves_note(folder))


@app.command("eval", epilog="Example: torchhw lm eval model.safetensors test.txt --per-line")
def evaluate(
    model: Model,
    text: Text,
    per_line: Annotated[bool, Option("--per-line", help="Score each line too.")] = False,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Score a text: perplexity with and without unknown words."""
    model.stat()
    text.stat()
    from torchhw import lm

    loaded = lm.LanguageModel.load(model)
    corpus = lm.Corpus.read(text, vocabulary=loaded.vocabulary, encoding=encoding)
    scores = loaded.evaluate(corpus)
    result: dict[str, Any] = {
        "events": scores.events,
        "unknown": scores.unknown,
        "loss": scores.loss,
        "perplexity": scores.perplexity,
        "perplexity_known": scores.perplexity_known,
        "encoding": corpus.encoding,
    }
    lines = encoding_note(text, corpus.encoding)
    if per_line:
        result["lines"] = _line_scores(scores)
        rows = ((row["line"], row["events"], f"{row['log_probability']:.4f}") for row in result["lines"])
        lines += table(("line", "events", "log probability"), rows, left=0)
    lines += [
        f"{scores.events:,} events, {scores.unknown:,} of them unknown words",
        f"Loss {scores.loss:.4f}, perplexity {scores.perplexity:.2f} "
        f"({scores.perplexity_known:.2f} on known words)",
    ]
    show(as_json, result, lines)


def _line_scores(scores: "Evaluation") -> list[dict[str, Any]]:
    columns = (scores.line_numbers, scores.line_events, scores.line_log_probabilities)
    return [
        {"line": line, "events": events, "log_probability": log_probability}
        for line, events, log_probability in zip(*(column.tolist() for column in columns))
    ]


@app.command(epilog='Example: torchhw lm sample model.safetensors --n 5 --prompt "Alice was" --top-k 40')
def sample(
    model: Model,
    n: Annotated[int, Option("--n", "-n", help="How many lines.")] = 10,
    prompt: Annotated[str, Option(help="How each line starts.")] = "",
    temperature: Annotated[float, Option(help="Below 1 is safer; 0 takes the most likely token.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Choose among only this many of the likeliest tokens.")] = None,
    max_tokens: Annotated[int, Option(help="Cut a line off after this many new tokens.")] = 1000,
    seed: Annotated[int | None, Option(help="The same seed gives the same lines.")] = None,
    as_json: Json = False,
) -> None:
    """Generate lines."""
    model.stat()
    from torchhw import lm

    samples = lm.LanguageModel.load(model).sample(n, prompt, temperature, top_k, seed, max_tokens)
    show(as_json, {"samples": samples}, samples)
