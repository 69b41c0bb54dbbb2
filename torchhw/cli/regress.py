"""`torchhw regress`."""

import csv
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from torchhw.cli.options import Device, Encoding, Json, Logdir, Lr, Model, Plot, Seed, group, lower
from torchhw.cli.output import curves_note, encoding_note, printable, show, table, written_note
from torchhw.cli.watching import check_outputs, new_run, watching
from torchhw.runtime.ranks import Ranks, torchrun_group
from torchhw.storage.files import replacing

if TYPE_CHECKING:
    from torchhw.regression.table_fit import TableFit

app = group("Regression on a table.", "torchhw regress fit cars.csv --target mpg")


def _separator(value: str | None) -> str | None:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(value or "", value)


TablePath = Annotated[Path, Argument(metavar="TABLE", help="A delimited or aligned text file, or Parquet.")]
Separator = Annotated[
    str | None, Option(help="One character, tab or space. Default: found from the file.", callback=_separator)
]
Decimal = Annotated[str | None, Option(help="The decimal mark, . or , Default: found from the file.")]
HeaderLine = Annotated[
    int | None, Option(help="The header's line, or 0 for none. Default: found from the file.")
]
_MOST_LISTED = 10


@app.command(epilog="Example: torchhw regress fit cars.csv --target mpg --inputs weight,power --degree 2")
def fit(
    path: TablePath,
    target: Annotated[str, Option(help="The column to predict: its name, or its number from 1.")],
    inputs: Annotated[
        str | None, Option(help="Columns, as A,B. Default: all the other numeric ones.")
    ] = None,
    degree: Annotated[int, Option(help="The polynomial's degree.")] = 1,
    method: Annotated[str, Option(help="auto, exact, bgd or mbgd.", callback=lower)] = "auto",
    loss: Annotated[str, Option(help="squared or quartic.", callback=lower)] = "squared",
    link: Annotated[str, Option(help="identity or exp.", callback=lower)] = "identity",
    intercept: Annotated[bool, Option(help="Fit a constant term.")] = True,
    holdout: Annotated[float, Option(help="The share of the rows to score but not fit, such as 0.2.")] = 0.0,
    compare_degrees: Annotated[bool, Option("--compare-degrees", help="Fit each lower degree too.")] = False,
    lr: Lr = None,
    epochs: Annotated[int | None, Option(help="Stop descent after this many epochs.")] = None,
    decay: Annotated[float, Option(help="Epoch t's step size is lr * exp(-decay * t).")] = 0.0,
    batch_size: Annotated[int, Option(help="Rows in each batch of mbgd.")] = 32,
    out: Annotated[Path | None, Option(help="The model file to write.")] = None,
    plot: Plot = None,
    encoding: Encoding = None,
    separator: Separator = None,
    decimal: Decimal = None,
    header_line: HeaderLine = None,
    logdir: Logdir = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Fit a polynomial to a table, and say what was left out."""
    from torchhw.regression import Regressor, fit_table, read_table

    check_outputs(out, plot, reads=(path,))
    folder = new_run(logdir, "regress-fit")
    names = (
        None
        if inputs is None
        else [x for x in next(csv.reader([inputs.replace("\n", " ")], skipinitialspace=True), []) if x]
    )
    wanted = [target, *(names or [])]
    data = read_table(
        path, wanted, encoding=encoding, separator=separator, decimal=decimal, header_line=header_line
    )
    names = [inputs] if inputs in data.names else names  # one name, with a comma in it
    with torchrun_group(device) as distributed, watching(folder) as callback:
        model = Regressor(
            degree, method, loss, link, intercept, lr, epochs, decay, batch_size, seed, device, distributed
        )
        fitted = fit_table(data, target, names, model, holdout, compare_degrees, callback)
    if out and Ranks.current().is_first:
        model.save(out)
    if plot and Ranks.current().is_first:
        from torchhw.report.fit_plot import plot_fit

        plot_fit(fitted, plot)
    r2 = model.score(*fitted.training)
    result = {
        "target": fitted.target,
        "rows": len(fitted.training.targets),
        "skipped": len(fitted.skipped),
        "skipped_lines": list(fitted.skipped),
        "ignored_columns": fitted.ignored,
        "dependent_terms": model.dependent_,
        "coefficients": model.coefficients_,
        "loss": model.loss_,
        "best_loss": model.best_loss_,
        "r2": r2,
        "method": model.method_,
        "epochs": model.n_iter_,
        "gradient_norm": model.gradient_norm_,
        "converged": model.converged_,
        "holdout_rows": len(fitted.held_out.targets) if fitted.held_out else 0,
        "holdout_loss": fitted.degrees[-1].holdout_loss,
        "degrees": [each._asdict() for each in fitted.degrees],
        "encoding": data.encoding,
        "logdir": folder,
    }
    notes = [*written_note(out, plot), *curves_note(folder)]
    show(as_json, result, chain(encoding_note(path, data.encoding), _summary(fitted, r2), notes))


def equation(fitted: "TableFit") -> list[str]:
    """On one line if it is short, and otherwise a term to a line."""
    model = fitted.model
    terms = [
        f"{'-' if weight < 0 else '+'} {abs(weight):.9g}" + f" * {name}" * bool(place)
        for place, (name, weight) in enumerate(model.coefficients_.items())
        if place or model.fit_intercept
    ]
    opening, closing = ("exp(", ")") if model.link == "exp" else ("", "")
    joined = " ".join(terms)
    line = f"{fitted.target} = {opening}{joined[0].strip('+')}{joined[2:]}{closing}"
    if len(line) <= 110:
        return [line]
    return [f"{fitted.target} = {opening}".rstrip(), *(f"  {term}" for term in terms), *closing]


def _summary(fitted: "TableFit", r2: float) -> Iterator[str]:
    model = fitted.model
    yield from equation(fitted)
    yield f"{len(fitted.training.targets):,} rows, {model.loss} loss {model.loss_:.9g}, R² {r2:.6f}"
    if model.method_ == "exact":
        yield "Method: the closed form, so the gap to it is 0"
    else:
        verdict = "converged" if model.converged_ else "has NOT converged"
        best = model.best_loss_
        gap = (
            "there is no closed form"
            if best is None
            else f"gap to the closed form {max(0, model.loss_ - best):.3g}"
        )
        yield f"Method: {model.method_}, {verdict} after {model.n_iter_:,} epochs; {gap}"
    if fitted.held_out:
        yield f"{len(fitted.held_out.targets):,} rows held out, loss {fitted.degrees[-1].holdout_loss:.9g}"
    if len(fitted.degrees) > 1:
        rows = ((*each[:2], *("-" if x is None else f"{x:.6g}" for x in each[2:])) for each in fitted.degrees)
        yield from table(("degree", "terms", "training loss", "held-out loss"), rows, left=0)
    yield from (f"Left out column {name}: {why}" for name, why in fitted.ignored.items())
    for term, parts in islice(model.dependent_.items(), _MOST_LISTED):
        yield f"Left out term {term}: it " + (f"follows from {', '.join(parts)}" if parts else "is constant")
    if len(model.dependent_) > _MOST_LISTED:
        yield f"Left out {len(model.dependent_) - _MOST_LISTED:,} more terms; --json lists them"
    yield from _skipped(fitted.skipped)


def _skipped(skipped: dict[int, str]) -> Iterator[str]:
    yield from (f"Skipped line {line}: {why}" for line, why in islice(skipped.items(), _MOST_LISTED))
    if len(skipped) > _MOST_LISTED:
        yield f"Skipped {len(skipped):,} lines in all; --json lists them"


@app.command(epilog="Example: torchhw regress predict cars.safetensors new-cars.csv --out predictions.csv")
def predict(
    model: Model,
    path: TablePath,
    out: Annotated[Path | None, Option(help="Write the CSV here, not to standard output.")] = None,
    encoding: Encoding = None,
    separator: Separator = None,
    decimal: Decimal = None,
    header_line: HeaderLine = None,
    as_json: Json = False,
) -> None:
    """Predict each row of a table, as CSV. A row that lacks an input gets an empty prediction."""
    from torchhw.regression import Regressor, predict_table, read_table

    check_outputs(out, reads=(model, path))
    loaded = Regressor.load(model)
    wanted = list(getattr(loaded, "feature_names_in_", []))
    data = read_table(
        path, wanted, encoding=encoding, separator=separator, decimal=decimal, header_line=header_line
    )
    lines, values, skipped = predictions = predict_table(loaded, data)
    if out:
        with replacing(out) as draft, draft.open("wb") as file:
            predictions.write_csv(file)
    if not as_json:
        for note in chain(encoding_note(path, data.encoding), _skipped(skipped)):
            typer.echo(printable(note), err=True)
    result = {"predictions": values, "lines": lines, "skipped": len(skipped), "skipped_lines": list(skipped)}
    if as_json or out:
        show(as_json, result, written_note(out))
    else:
        predictions.write_csv(sys.stdout.buffer)
        sys.stdout.flush()
