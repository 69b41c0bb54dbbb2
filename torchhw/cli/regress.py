"""`torchhw regress`."""

import csv
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from torchhw.cli.options import Device, Encoding, Json, Logdir, Lr, Model, Plot, Seed, group, lower
from torchhw.cli.output import curves_note, encoding_note, printable, show, table, written_note
from torchhw.cli.watching import check_outputs, new_run, watching
from torchhw.errors import InputError
from torchhw.runtime.ranks import Ranks, torchrun_group
from torchhw.storage.files import replacing

if TYPE_CHECKING:
    from torchhw.regression.estimator import Regressor
    from torchhw.regression.table_fit import DegreeLoss, TableFit

app = group("Regression on a table.", "torchhw regress fit cars.csv --target mpg")


def _separator(value: str | None) -> str | None:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(value or "", value)


TablePath = Annotated[
    Path,
    Argument(metavar="TABLE", help="Delimited or aligned text, a workbook or Parquet; - is standard input."),
]
Separator = Annotated[
    str | None, Option(help="One character, tab or space. Default: found from the file.", callback=_separator)
]
Decimal = Annotated[str | None, Option(help="The decimal mark, . or , Default: found from the file.")]
HeaderLine = Annotated[
    int | None, Option(help="The header's line, or 0 for none. Default: found from the file.")
]
Lines = Annotated[str | None, Option(metavar="A-B", help="Read only these lines, such as 5-80 or 81-.")]
RowNames = Annotated[
    bool | None, Option(help="Under a short header, whether the first column is the one without a name.")
]
Quotes = Annotated[
    bool | None, Option(help='Whether " encloses cells. Default: yes, unless it takes in rows.')
]
Missing = Annotated[
    list[str] | None,
    Option(metavar="CODE", help="A code for a missing value, such as -999. Repeat for more."),
]
Sheet = Annotated[str | None, Option(help="A workbook's sheet: its name, or its number from 1.")]
_MOST_LISTED = 10  # of the skipped lines, and of the terms left out
_LONGEST_EQUATION = 110  # characters on one line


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
    lines: Lines = None,
    row_names: RowNames = None,
    quotes: Quotes = None,
    missing: Missing = None,
    sheet: Sheet = None,
    logdir: Logdir = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Fit a polynomial to a table, and say what was left out."""
    from torchhw.regression import Regressor, fit_table, read_table

    check_outputs(out, plot, reads=(path,))
    names = None if inputs is None else _split_names(inputs)
    wanted = [target, *(names or [])]
    folder = new_run(logdir, "regress-fit")
    with watching(folder) as callback, torchrun_group(device) as distributed:
        data = read_table(
            path,
            wanted,
            encoding=encoding,
            separator=separator,
            decimal=decimal,
            header_line=header_line,
            lines=_line_range(lines),
            row_names=row_names,
            quotes=quotes,
            missing=missing or (),
            sheet=sheet,
        )
        if inputs in data.names:  # one name, with a comma in it
            names = [inputs]
        model = Regressor(
            degree=degree,
            method=method,
            loss=loss,
            link=link,
            fit_intercept=intercept,
            lr=lr,
            epochs=epochs,
            decay=decay,
            batch_size=batch_size,
            seed=seed,
            device=device,
            distributed=distributed,
        )
        fitted = fit_table(data, target, names, model, holdout, compare_degrees, callback)
    if out and Ranks.current().is_first:
        model.save(out)
    if plot and Ranks.current().is_first:
        from torchhw.report.fit_plot import plot_fit

        plot_fit(fitted, plot)
    r2 = model.score(*fitted.training)
    result = _result(fitted, r2) | {
        "lines_above": data.lines_above,
        "encoding": data.encoding,
        "logdir": folder,
    }
    notes = [*written_note(out, plot), *curves_note(folder)]
    show(
        as_json,
        result,
        chain(encoding_note(path, data.encoding), _summary(fitted, r2), _above(data.lines_above), notes),
    )


def _line_range(text: str | None) -> tuple[int, int | None] | None:
    if text is None:
        return None
    if not (ends := re.fullmatch(r"(\d*)-(\d*)", text.strip())):
        raise InputError(f"--lines must be two line numbers, such as 5-80 or 81-; got {text!r}")
    return int(ends[1] or 1), int(ends[2]) if ends[2] else None


def _split_names(names: str) -> list[str]:
    """`A,B` as a row of CSV, so that a name with a comma can be put in quotes."""
    cells = next(csv.reader([names.replace("\n", " ")], skipinitialspace=True), [])
    return [cell for cell in cells if cell]


def _result(fitted: "TableFit", r2: float) -> dict[str, Any]:
    model = fitted.model
    return {
        "target": fitted.target,
        "rows": len(fitted.training.targets),
        "skipped": len(fitted.skipped),
        "skipped_lines": list(fitted.skipped),
        "notes": {str(line): note for line, note in fitted.notes.items()},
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
    }


def equation(fitted: "TableFit") -> list[str]:
    """The fit as `target = …`: on one line if it is short, and otherwise a term to a line."""
    model = fitted.model
    terms = [_signed(model.intercept_)] if model.fit_intercept else []
    terms += [f"{_signed(weight)} * {name}" for name, weight in zip(model.terms_[1:], model.coef_)]
    first, *others = terms
    leading = first.removeprefix("+ ") if first.startswith("+") else "-" + first.removeprefix("- ")
    polynomial = " ".join([leading, *others])
    indented = [f"  {term}" for term in terms]
    if model.link == "exp":
        line, lines = f"{fitted.target} = exp({polynomial})", [f"{fitted.target} = exp(", *indented, ")"]
    else:
        line, lines = f"{fitted.target} = {polynomial}", [f"{fitted.target} =", *indented]
    return [line] if len(line) <= _LONGEST_EQUATION else lines


def _signed(weight: float) -> str:
    sign = "-" if weight < 0 else "+"
    return f"{sign} {abs(weight):.9g}"


def _summary(fitted: "TableFit", r2: float) -> Iterator[str]:
    model = fitted.model
    yield from equation(fitted)
    yield f"{len(fitted.training.targets):,} rows, {model.loss} loss {model.loss_:.9g}, R² {r2:.6f}"
    yield f"Method: {_method(model)}"
    if fitted.held_out:
        yield f"{len(fitted.held_out.targets):,} rows held out, loss {fitted.degrees[-1].holdout_loss:.9g}"
    if len(fitted.degrees) > 1:
        headings = ("degree", "terms", "training loss", "held-out loss")
        yield from table(headings, map(_degree_row, fitted.degrees), left=0)
    yield from (f"Left out column {name}: {why}" for name, why in fitted.ignored.items())
    yield from _dependent(model.dependent_)
    yield from _skipped(fitted.skipped)
    yield from _notes(fitted.notes)


def _method(model: "Regressor") -> str:
    if model.method_ == "exact":
        return "the closed form, so the gap to it is 0"
    verdict = "converged" if model.converged_ else "has NOT converged"
    if model.best_loss_ is None:
        gap = "there is no closed form"
    else:
        gap = f"gap to the closed form {max(0, model.loss_ - model.best_loss_):.3g}"
    return f"{model.method_}, {verdict} after {model.n_iter_:,} epochs; {gap}"


def _degree_row(result: "DegreeLoss") -> tuple[int, int, str, str]:
    holdout_loss = "-" if result.holdout_loss is None else f"{result.holdout_loss:.6g}"
    return result.degree, result.terms, f"{result.loss:.6g}", holdout_loss


def _dependent(dependent: dict[str, list[str]]) -> Iterator[str]:
    for term, parts in islice(dependent.items(), _MOST_LISTED):
        why = f"it follows from {', '.join(parts)}" if parts else "it is constant"
        yield f"Left out term {term}: {why}"
    if len(dependent) > _MOST_LISTED:
        yield f"Left out {len(dependent) - _MOST_LISTED:,} more terms; --json lists them"


def _skipped(skipped: dict[int, str]) -> Iterator[str]:
    yield from (f"Skipped line {line}: {why}" for line, why in islice(skipped.items(), _MOST_LISTED))
    if len(skipped) > _MOST_LISTED:
        yield f"Skipped {len(skipped):,} lines in all; --json lists them"


def _notes(notes: dict[int, str]) -> Iterator[str]:
    yield from (f"Line {line}: {note}" for line, note in islice(notes.items(), _MOST_LISTED))
    if len(notes) > _MOST_LISTED:
        yield f"There are notes on {len(notes):,} lines in all; --json lists them"


def _above(lines: list[int]) -> Iterator[str]:
    if lines:
        span = f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}"
        yield f"Skipped {span}: above the table"


@app.command(epilog="Example: torchhw regress predict cars.safetensors new-cars.csv --out predictions.csv")
def predict(
    model: Model,
    path: TablePath,
    out: Annotated[Path | None, Option(help="Write the CSV here, not to standard output.")] = None,
    encoding: Encoding = None,
    separator: Separator = None,
    decimal: Decimal = None,
    header_line: HeaderLine = None,
    lines: Lines = None,
    row_names: RowNames = None,
    quotes: Quotes = None,
    missing: Missing = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Predict each row of a table, as CSV. A row that lacks an input gets an empty prediction."""
    from torchhw.regression import Regressor, predict_table, read_table

    check_outputs(out, reads=(model, path))
    loaded = Regressor.load(model)
    wanted = list(getattr(loaded, "feature_names_in_", []))
    data = read_table(
        path,
        wanted,
        encoding=encoding,
        separator=separator,
        decimal=decimal,
        header_line=header_line,
        lines=_line_range(lines),
        row_names=row_names,
        quotes=quotes,
        missing=missing or (),
        sheet=sheet,
    )
    predicted_lines, values, skipped = predictions = predict_table(loaded, data)
    if out:
        with replacing(out) as draft, draft.open("wb") as file:
            predictions.write_csv(file)
    if not as_json:
        for note in chain(encoding_note(path, data.encoding), _skipped(skipped), _above(data.lines_above)):
            typer.echo(printable(note), err=True)
    result = {
        "predictions": values,
        "lines": predicted_lines,
        "skipped": len(skipped),
        "skipped_lines": list(skipped),
    }
    if as_json or out:
        show(as_json, result, written_note(out))
    else:
        predictions.write_csv(sys.stdout.buffer)
        sys.stdout.flush()
