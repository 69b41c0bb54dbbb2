"""The commands `torchhw regress fit` and `predict`. `regress_report.py` has what they print."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchhw.cli.options import Device, Json, Logdir, Model, Plot, Seed, group, lower
from torchhw.cli.output import (
    check_outputs,
    curves_note,
    encoding_note,
    new_run,
    reporting,
    show,
    written_note,
)
from torchhw.cli.regress_report import emit_predictions, fit_json
from torchhw.cli.table_options import InSections, TablePaths, reads_a_table, split_names
from torchhw.errors import InputError
from torchhw.runtime.ranks import Ranks, torchrun_group

if TYPE_CHECKING:
    from torchhw.regression import Table

app = group("Regression on a table.", "torchhw regress fit cars.csv --target mpg")
_of_descent = partial(Option, rich_help_panel="Gradient descent")


@app.callback()
def _before_numpy_loads() -> None:
    # After numpy or scipy loads, OpenBLAS's idle threads spin for 0.1 s on the cores that should be parsing
    # the table. This setting cuts that to 2¹⁶ cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


@app.command(
    cls=InSections,
    epilog="Example: torchhw regress fit cars.csv --target mpg --inputs weight,power --degree 2",
)
@reads_a_table
def fit(
    reading: dict[str, Any],
    paths: TablePaths,
    target: Annotated[
        str, Option(help="The column to predict: its name, its number from 1, or a formula such as log(y).")
    ],
    inputs: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Columns or formulas, as A,log(B),A*B. Default: the other numbers, categories and booleans.",
        ),
    ] = None,
    categorical: Annotated[
        list[str] | None, Option(metavar="A,B", help="Columns to take as categories whatever they hold.")
    ] = None,
    base: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=LEVEL", help="The level that the others are compared with. Repeat for more."),
    ] = None,
    weights: Annotated[str | None, Option(help="The column of each row's weight.")] = None,
    exposure: Annotated[
        str | None, Option(help="For poisson, the column of each count's time or size.")
    ] = None,
    degree: Annotated[
        str, Option(metavar="N|auto", help="The polynomial's degree; auto cross-validates.", callback=lower)
    ] = "1",
    folds: Annotated[
        int | None, Option(help="Cross-validate on this many folds. Default: 5 for --degree auto.")
    ] = None,
    ridge: Annotated[float, Option(help="The penalty on the squared weights of standardised inputs.")] = 0.0,
    loss: Annotated[
        str,
        Option(help="squared, quartic, logistic for two outcomes, or poisson for counts.", callback=lower),
    ] = "squared",
    link: Annotated[
        str | None, Option(help="identity or exp. Default: identity, or the loss's own.", callback=lower)
    ] = None,
    errors: Annotated[
        str,
        Option(
            help="The standard errors: classical, quasi, or robust if the noise differs between rows. "
            "auto is quasi for poisson, and otherwise classical.",
            callback=lower,
        ),
    ] = "auto",
    intercept: Annotated[bool, Option(help="Fit a constant term.")] = True,
    holdout: Annotated[float, Option(help="The share of the rows to score but not fit, such as 0.2.")] = 0.0,
    compare_degrees: Annotated[bool, Option("--compare-degrees", help="Fit each lower degree too.")] = False,
    method: Annotated[str, _of_descent(help="auto, exact, bgd or mbgd.", callback=lower)] = "auto",
    lr: Annotated[float | None, _of_descent(help="The step size.")] = None,
    epochs: Annotated[int | None, _of_descent(help="Stop descent after this many epochs.")] = None,
    decay: Annotated[float, _of_descent(help="Epoch t's step size is lr * exp(-decay * t).")] = 0.0,
    batch_size: Annotated[int, _of_descent(help="Rows in each batch of mbgd.")] = 32,
    out: Annotated[Path | None, Option(help="The model file to write.")] = None,
    plot: Plot = None,
    logdir: Logdir = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Fit a polynomial to a table, and say how sure it is and what was left out."""
    from torchhw.regression import FitWarning, Regressor, fit_table, read_table

    check_outputs(out, plot, reads=tuple(paths))
    if link == "identity" and loss in ("logistic", "poisson"):
        raise InputError(f"the {loss} loss has a link of its own, and not the identity; leave out --link")
    wanted = [target, *split_names(inputs), *split_names(categorical), *filter(None, (weights, exposure))]
    data = read_table(paths, wanted, **reading)
    folder = new_run(logdir, "regress-fit")
    reported_below = warnings.catch_warnings(action="ignore", category=FitWarning)
    with reporting(folder) as callback, torchrun_group(device) as distributed, reported_below:
        model = Regressor(
            degree=int(degree) if degree.isdecimal() else degree,
            method=method,
            loss=loss,
            link=link or "identity",
            fit_intercept=intercept,
            lr=lr,
            epochs=epochs,
            decay=decay,
            batch_size=batch_size,
            seed=seed,
            device=device,
            distributed=distributed,
            ridge=ridge,
            folds=folds,
            errors=errors,
        )
        names = None if inputs is None else _inputs(inputs, data)
        categories = split_names(categorical, data)
        fitted = fit_table(
            data,
            target,
            names,
            model,
            holdout,
            compare_degrees,
            callback,
            categories,
            weights,
            _bases(base or [], data),
            exposure,
        )
    if not Ranks.current().is_first:
        return
    if out:
        model.save(out)
    if plot:
        from torchhw.report.fit_plot import plot_fit

        plot_fit(fitted, plot)
    if as_json:
        show(True, fit_json(fitted) | {"encoding": data.encoding, "logdir": folder}, [])
    else:
        notes = [*written_note(out, plot), *curves_note(folder)]
        show(False, {}, [*encoding_note(paths, data.encoding), *repr(fitted).split("\n"), *notes])


def _inputs(typed: list[str], table: "Table") -> list[str]:
    """The names and formulas in `A,B`. The comma in a formula such as max(A,B) does not split it."""
    names: list[str] = []
    for name in split_names(typed, table):
        if names and names[-1].count("(") > names[-1].count(")") and names[-1] not in table.names:
            name = f"{names.pop()},{name}"
        names.append(name)
    return names


def _bases(settings: list[str], table: "Table") -> dict[str, str]:
    """Split each COLUMN=LEVEL. Either may itself hold an equals sign."""
    bases: dict[str, str] = {}
    for typed in settings:
        if "=" not in typed:
            raise InputError(f"--base takes COLUMN=LEVEL, such as species=Gentoo; got {typed!r}")
        end = next((len(name) for name in table.names if typed.startswith(f"{name}=")), typed.index("="))
        column, level = typed[:end], typed[end + 1 :].strip()
        if bases.setdefault(table.names[table.find(column)], level) != level:
            raise InputError(f"--base gives {column} two levels; leave one out")
    return bases


@app.command(
    cls=InSections,
    epilog="Example: torchhw regress predict cars.safetensors new-cars.csv --out predictions.csv",
)
@reads_a_table
def predict(
    reading: dict[str, Any],
    model: Model,
    paths: TablePaths,
    keep: Annotated[list[str] | None, Option(metavar="A,B", help="Columns to carry over.")] = None,
    interval: Annotated[
        float | None, Option(help="Add the bounds of an interval of this level, such as 0.95.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write the CSV here, not to standard output.")] = None,
    as_json: Json = False,
) -> None:
    """Predict each row of a table, as CSV. A row that cannot be predicted gets an empty prediction."""
    if not Ranks.current().is_first:
        return
    from torchhw.regression import Regressor, predict_batches, read_table

    check_outputs(out, reads=(model, *paths))
    loaded = Regressor.load(model)
    wanted = [*getattr(loaded, "feature_names_in_", []), *split_names(keep)]
    # The model's own levels are data, even one such as NA that looks like a missing value.
    levels = {str(level).strip() for each in loaded.levels_.values() for level in each}
    reading["literal"] = [*reading["literal"], *(levels - {"", *reading["missing"], *reading["skip"]})]
    data = read_table(paths, wanted, **reading)
    batches = predict_batches(loaded, data, split_names(keep, data), interval)
    emit_predictions(batches, loaded, data, out, as_json)
