"""What `torchhw regress` prints: a fit as JSON, and the predictions. `TableFit` writes its own report.

Predictions are written batch by batch, as CSV or JSON, so that memory does not grow with the rows.
"""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO

import typer

from torchhw.cli.output import as_json_text, encoding_note, printable, show, written_note
from torchhw.storage.files import in_temporary_folder, replacing

if TYPE_CHECKING:
    from torchhw.regression import Predictions, Regressor, Table, TableFit
    from torchhw.tables.skip_log import SkipLog


def fit_json(fitted: "TableFit") -> dict[str, Any]:
    import numpy as np

    model, summary = fitted.model, fitted.model.summary()
    columns = summary.columns
    ratios = [key for key in ("odds_ratio", "rate_ratio") if f"{key}_lower" in columns]
    ratio_bounds = {key: (columns[f"{key}_lower"], columns[f"{key}_upper"]) for key in ratios}

    def by_term(values: Any) -> dict[str, Any] | None:
        return None if values is None else dict(zip(model.terms_, values.tolist()))

    return {
        "target": fitted.target,
        "scale": model.scale_,
        "outcomes": model.outcomes_,
        "rows": model.n_rows_,
        **_skip_log_json(fitted.skip_log),
        "ignored_columns": fitted.ignored,
        "merged_levels": fitted.merged_levels,
        "dependent_terms": model.dependent_,
        "equation": model.equation(),
        "degree": model.degree_,
        "coefficients": model.coefficients_,
        "standard_errors": by_term(summary.standard_errors),
        "p_values": by_term(summary.p_values),
        "intervals": by_term(summary.intervals),
        **{f"{name.replace(' ', '_')}s": by_term(values) for name, values in summary.ratios.items()},
        **{f"{key}_intervals": by_term(np.column_stack(each)) for key, each in ratio_bounds.items()},
        "covariance": None if model.covariance_ is None else model.covariance_.tolist(),
        "input_tests": {name: test._asdict() for name, test in model.input_tests_.items()},
        "errors": model._fitted().settings.chosen_errors,
        "exposure": model.exposure_name_,
        **{name: getattr(model, f"{name}_") for name in ("log_likelihood", "aic", "deviance", "dispersion")},
        "levels": model.levels_,
        "loss": model.loss_,
        "best_loss": model.best_loss_,
        "r2": model.r2_,
        "adjusted_r2": model.adjusted_r2_,
        "method": model.method_,
        "epochs": model.n_iter_,
        "gradient_norm": model.gradient_norm_,
        "converged": model.converged_,
        "warnings": model.warnings_,
        "holdout_rows": model.n_held_out_,
        "holdout_loss": fitted.holdout_loss,
        "degrees": [each._asdict() for each in fitted.degrees],
    }


def _skip_log_json(skip_log: "SkipLog") -> dict[str, Any]:
    skipped, files = skip_log.skipped.first, skip_log.files
    result: dict[str, Any] = {
        "skipped": skip_log.skipped.count,
        "skipped_reasons": dict(skip_log.reasons),
        "skipped_lines": [line for _, line in skipped],
    }
    if len(files) > 1:
        result["skipped_files"] = [files[number] for number, _ in skipped]
    notes = skip_log.notes.first.items()
    result["notes"] = {f"{line}{skip_log.of_file(number)}": note for (number, line), note in notes}
    return result | {"lines_above": skip_log.lines_above.get(0, [])}


def emit_predictions(
    batches: "Iterable[Predictions]", model: "Regressor", data: "Table", out: Path | None, as_json: bool
) -> None:
    with ExitStack() as temporary_files:
        lists, kept = _JsonLists(temporary_files), _JsonLists(temporary_files)
        with ExitStack() as output:
            file = output.enter_context(output.enter_context(replacing(out)).open("wb")) if out else None
            for number, batch in enumerate(batches):
                if file or not as_json:
                    _write_csv(batch, file or sys.stdout.buffer, header=number == 0)
                if as_json:
                    lists.extend(_results(batch))
                    kept.extend({name: cells.to_pylist() for name, cells in batch.kept.items()})
        if as_json:
            _print_json({"scale": model.scale_} | _skip_log_json(batch.skip_log), lists, kept)
            return
    sys.stdout.flush()
    scale = _scale_note(model, has_interval=batch.lower is not None)
    for note in [*encoding_note(data.files, data.encoding), *scale, *batch.skip_log.report()]:
        typer.echo(printable(note), err=True)
    if out:
        show(False, {}, written_note(out))


def _scale_note(model: "Regressor", has_interval: bool) -> Iterator[str]:
    """Say what the predictions are, unless they are simply values of a column."""
    if model.loss in ("logistic", "poisson"):
        kind = "probability" if model.loss == "logistic" else "mean"
        bounds = f". The bounds are on that {kind}, and not on a new row's target" if has_interval else ""
        yield f"Each prediction is the {'mean of' if kind == 'mean' else kind} {model.scale_}{bounds}"
    elif model.target_is_formula_:
        yield f"The predictions are on the scale of {model.scale_}; they are not transformed back"


def _write_csv(batch: "Predictions", file: BinaryIO, header: bool) -> None:
    """Write a batch. On a terminal, control characters in the cells are escaped, as it would obey them."""
    if not file.isatty():
        batch.write_csv(file, header)
        return
    batch.write_csv(written := io.BytesIO(), header)
    file.write("\n".join(map(printable, written.getvalue().decode().split("\n"))).encode())


def _results(batch: "Predictions") -> dict[str, Any]:
    files = None if batch.files is None else batch.files.to_pylist()
    bounds = {"lower": batch.lower, "upper": batch.upper}
    results = {"predictions": batch.values, **bounds, "lines": batch.lines, "files": files}
    return {key: values for key, values in results.items() if values is not None}


class _JsonLists:
    """JSON lists that grow batch by batch. Each waits in a temporary file until it is printed."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack, self.files = stack, dict[str, IO[str]]()

    def extend(self, lists: dict[str, Any]) -> None:
        for key, values in lists.items():
            if key not in self.files:
                self.files[key] = tempfile.TemporaryFile("w+")  # noqa: SIM115
                self.stack.callback(in_temporary_folder()(self.files[key].close))  # it repeats a failed write
            with in_temporary_folder():
                file = self.files[key]
                file.write((", " if file.tell() and len(values) else "") + as_json_text(values)[1:-1])

    def print_members(self) -> None:
        for number, (key, file) in enumerate(self.files.items()):
            print(", " if number else "", as_json_text(key), ": [", sep="", end="")
            file.seek(0)
            shutil.copyfileobj(file, sys.stdout)
            print("]", end="")


def _print_json(skip_log: dict[str, Any], lists: _JsonLists, kept: _JsonLists) -> None:
    print("{", end="")
    lists.print_members()
    if kept.files:
        print(', "kept": {', end="")
        kept.print_members()
        print("}", end="")
    print(",", as_json_text(skip_log).removeprefix("{"), flush=True)
