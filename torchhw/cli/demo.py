"""`torchhw demo`: the whole product on built-in data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from torchhw.cli.lm import comparison_json
from torchhw.cli.options import RUNS, Device, Json, Seed
from torchhw.cli.output import curves_note, new_run, removed_if_empty, reporting, show, table
from torchhw.progress import silent
from torchhw.report.figures import new_figure, save_figure
from torchhw.report.tensorboard import log_pictures
from torchhw.runtime.device_choice import resolve_device

if TYPE_CHECKING:
    from torchhw.tables.table import Table

# Step sizes at which each optimizer gets near the bottom of the bowl in the race.
RACE_LRS = {"gd": 0.018, "momentum": 0.003, "adagrad": 0.3, "rmsprop": 0.02, "adam": 0.05}
_RACE_STEPS = 200  # RMSProp's loss dips to 1e-39 near step 110, and is back above 1e-3 by then
_DRAWN_STEPS = 60  # after this many steps, each language model's loss has reached its optimum


class _Part(NamedTuple):
    """What one part of the demo found, as JSON and as lines for a person."""

    json: dict[str, Any]
    lines: list[str]


def demo(
    logdir: Annotated[Path, Option(help="Write curves and pictures to a new folder under this one.")] = RUNS,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Show everything on built-in data, with curves and pictures."""
    resolve_device(device)
    folder = new_run(logdir, "demo")
    if folder is None:  # under torchrun, on every rank but the first
        return
    with removed_if_empty(folder):
        parts = {
            "optimizers": _race(folder, device),
            "language_models": _language_models(folder, device, seed),
            "sparse_model": _sparse_model(folder, device, seed),
            "regression": _regression(folder, device, seed),
        }
    pictures = sorted(folder.glob("*.png"))
    log_pictures(folder / "pictures", pictures)
    lines = [line for part in parts.values() for line in (*part.lines, "")]
    lines += [f"Pictures: {', '.join(path.name for path in pictures)} in {folder}", *curves_note(folder)]
    results = {name: part.json for name, part in parts.items()}
    show(as_json, {**results, "pictures": pictures, "logdir": folder}, lines)


def _race(folder: Path, device: str) -> _Part:
    from torchhw.landscape import sweep, trace
    from torchhw.report.sweep_plot import plot_sweep
    from torchhw.report.trace_plot import plot_trace

    with reporting(folder / "bowl", "bowl") as callback:
        race = trace("bowl", lr=RACE_LRS, steps=_RACE_STEPS, device=device, callback=callback)
        swept = sweep("bowl", device=device)
        plot_trace(race, folder / "trace.png")
        plot_sweep(swept, folder / "sweep.png")
    result = {
        name: {"lr": RACE_LRS[name], "loss": run.values[-1], "best": swept.maps[name].best}
        for name, run in race.runs.items()
    }
    rows = ((run.label, RACE_LRS[name], f"{run.values[-1]:.2e}") for name, run in race.runs.items())
    return _Part(result, table(("on the bowl", "lr", f"loss after {_RACE_STEPS} steps"), rows))


def _language_models(folder: Path, device: str, seed: int) -> _Part:
    from torchhw.lm import Corpus, Counts, compare, sources
    from torchhw.lm.dense.compare import COMPARISON_HEADER, COMPARISON_NOTE, comparison_row

    named: dict[str, Corpus | Counts] = {
        "known source": sources.random_source(seed=seed),
        "XOR": sources.xor_source(),
        "help topics": sources.help_topics(),
    }
    result, rows = {}, []
    figure = new_figure(5 * len(named), 4.2)
    for (name, source), axes in zip(named.items(), figure.subplots(1, len(named))):
        # TensorBoard gets one run for each model, and one section of curves for each source.
        with reporting(folder / "lm", name, optimum_runs=False) as callback:
            models = compare(source, device, callback)
        models.plot(_DRAWN_STEPS, axes)
        axes.set_title(name)
        result[name] = comparison_json(models)
        rows += [[name, *comparison_row(model)] for model in models]
    save_figure(figure, folder / "language-models.png")
    return _Part(result, [*table(("source", *COMPARISON_HEADER), rows, left=2), COMPARISON_NOTE])


def _sparse_model(folder: Path, device: str, seed: int) -> _Part:
    from torchhw.lm import fit, sources

    with reporting(folder / "sparse", "sparse model") as callback:
        model = fit(sources.help_topics("word"), device=device, callback=callback)
    line = max(
        model.sample(5, "the function", top_k=20, seed=seed, max_tokens=14), key=len
    )  # one may end at once
    result = {"loss": model.training_loss, "sample": line}
    return _Part(result, [f"A sparse word model of the help topics says: {line}"])


def _regression(folder: Path, device: str, seed: int) -> _Part:
    from torchhw.regression import Regressor, fit_table
    from torchhw.report.fit_plot import plot_fit

    data = _stopping_distances(seed)
    losses = {}
    with reporting(folder / "regression", "regression", optimum_runs=False) as callback:
        for method in ("bgd", "mbgd", "exact"):  # only the last fit is drawn and printed
            model = Regressor(degree=2, method=method, seed=seed, device=device)
            is_exact = method == "exact"
            fitted = fit_table(
                data,
                "distance",
                model=model,
                holdout=0.2,
                compare_degrees=is_exact,
                callback=silent if is_exact else callback,
            )
            losses[method] = model.loss_
        plot_fit(fitted, folder / "regression.png")
    summary = ", ".join(f"{method} {loss:.5f}" for method, loss in losses.items())
    lines = ["Regression on 0.3 * speed + 0.006 * speed^2 + noise:", model.equation(), f"Loss: {summary}"]
    return _Part({"coefficients": model.coefficients_, "losses": losses}, lines)


def _stopping_distances(seed: int) -> "Table":
    """Made-up stopping distances of cars. The reaction adds a linear term, and braking a quadratic one."""
    import numpy as np
    import pyarrow as pa

    from torchhw.tables.table import Table

    random = np.random.default_rng(seed)
    speed = random.uniform(20, 130, 400)
    distance = 0.3 * speed + 0.006 * speed**2 + random.normal(0, 4, len(speed))
    columns = [pa.chunked_array([speed]), pa.chunked_array([distance])]
    return Table(["speed", "distance"], columns, np.arange(len(speed)))
