"""`torchhw trace` and `torchhw sweep`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from torchhw.cli.options import Device, Json, Logdir, Lr, Plot, Seed, Steps
from torchhw.cli.output import curves_note, show, table, written_note
from torchhw.cli.watching import check_outputs, new_run, watching
from torchhw.errors import InputError, require_count
from torchhw.report.figures import ANIMATIONS, require_picture_path

if TYPE_CHECKING:
    from torchhw.landscape import Path as RunPath
    from torchhw.landscape import Sweep, Trace

Formula = Annotated[str, Argument(help="A formula, or bowl, rosenbrock, saddle or himmelblau.")]
Start = Annotated[str | None, Option(help="A number for each variable, in alphabetical order, as 1,1.")]
Optimizers = Annotated[
    list[str] | None,
    Option("--optimizer", help="gd, momentum, adagrad, rmsprop or adam; repeat it for more."),
]
Eps = Annotated[float | None, Option(help="The eps of AdaGrad, RMSProp and Adam.")]


def _numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.strip("()[] ").replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them; got {text!r}") from None


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def trace(
    formula: Formula = "bowl",
    start: Start = None,
    lr: Lr = None,
    steps: Steps = 20,
    optimizers: Optimizers = None,
    momentum: Annotated[float | None, Option(help="Momentum's coefficient.")] = None,
    gamma: Annotated[float | None, Option(help="RMSProp's coefficient.")] = None,
    betas: Annotated[str | None, Option(help="Adam's coefficients, as 0.9,0.999.")] = None,
    eps: Eps = None,
    plot: Plot = None,
    animate: Annotated[Path | None, Option(help="Draw the paths step by step to this .gif file.")] = None,
    logdir: Logdir = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Follow optimizers step by step on a function."""
    check_outputs(plot=plot)
    if animate:
        require_picture_path(animate, ANIMATIONS)
    options = _given(momentum=momentum, gamma=gamma, betas=_numbers(betas, "--betas"), eps=eps)
    point, folder = _numbers(start, "--start"), new_run(logdir, "trace")
    with watching(folder) as callback:
        from torchhw import landscape

        traced = landscape.trace(
            formula, point, lr, steps, optimizers, device=device, callback=callback, **options
        )
    if plot or animate:
        from torchhw.report.trace_plot import animate_trace, plot_trace

        for draw, path in ((plot_trace, plot), (animate_trace, animate)):
            if path:
                draw(traced, path)
    runs = {name: vars(run) for name, run in traced.runs.items()}
    result = {
        "function": traced.surface.title,
        "variables": traced.surface.variables,
        "runs": runs,
        "logdir": folder,
    }
    show(as_json, result, _trace_lines(traced, [*written_note(plot, animate), *curves_note(folder)]))


def _trace_lines(traced: "Trace", notes: list[str]) -> Iterator[str]:
    variables = ", ".join(traced.surface.variables)
    yield f"f({variables}) = {traced.surface.title}"
    yield "A row's gradient drives the next step. Its states and rates are from the step that led to it."
    for run in traced.runs.values():
        settings = ", ".join(f"{name} {value}" for name, value in run.settings.items())
        yield ""
        yield f"{run.label} ({settings})" + ": DIVERGED" * run.diverged
        header = ["step", f"({variables})", "f", "gradient", *run.states, "effective lr"]
        yield from table(header, _steps(run), left=len(header))
    yield from notes


def _steps(run: "RunPath") -> Iterator[list[object]]:
    def vector(numbers: Iterable[float], digits: int = 6) -> str:
        return "(" + ", ".join(f"{number:.{digits}g}" for number in numbers) + ")"

    for step, point in enumerate(run.points):
        states = [vector(state[step]) for state in run.states.values()]
        rates = vector(run.effective_lrs[step]) if step else ""
        yield [
            step,
            vector(point, 12),
            f"{run.values[step]:.6g}",
            vector(run.gradients[step]),
            *states,
            rates,
        ]


def sweep(
    formula: Formula = "bowl",
    start: Start = None,
    steps: Steps = 500,
    optimizers: Optimizers = None,
    lr_range: Annotated[str, Option(help="The least and the greatest step size.")] = "1e-4,10",
    lr_count: Annotated[int, Option(help="How many step sizes, evenly spaced on a log scale.")] = 501,
    tolerance: Annotated[
        float, Option(help="Converged: the gradient stays below this share of its first size.")
    ] = 1e-4,
    eps: Eps = None,
    plot: Plot = None,
    logdir: Logdir = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Map which hyperparameters converge on a function, and how fast."""
    check_outputs(plot=plot)
    require_count("--lr-count", lr_count, 1, 1_000_000)
    ends = _numbers(lr_range, "--lr-range") or ()
    if len(ends) != 2 or not 0 < ends[0] <= ends[1] < float("inf"):
        raise InputError(f"--lr-range takes two rising numbers above 0, as 1e-4,10; got {lr_range!r}")
    point, folder = _numbers(start, "--start"), new_run(logdir, "sweep")
    with watching(folder) as callback:
        import numpy as np

        from torchhw import landscape

        lrs = np.geomspace(ends[0], ends[1], lr_count)
        swept = landscape.sweep(
            formula, point, steps, optimizers, lrs=lrs, tolerance=tolerance,
            device=device, callback=callback, **_given(eps=eps),
        )  # fmt: skip
    if plot:
        from torchhw.report.sweep_plot import plot_sweep

        plot_sweep(swept, plot)
    result = {
        "function": swept.surface.title,
        "best": {name: each.best for name, each in swept.maps.items()},
        "limits": {
            name: {"coefficients": each.coefficients, "measured": each.limits, "theory": each.theory}
            for name, each in swept.maps.items()
        },
        "logdir": folder,
    }
    header = ("optimizer", "runs", "converged", "diverged", "best lr", "with", "steps")
    title = f"{swept.surface.title}: steps until the gradient stays below {tolerance:g} of its start"
    show(
        as_json,
        result,
        [title, *table(header, _sweep_rows(swept)), *written_note(plot), *curves_note(folder)],
    )


def _sweep_rows(swept: "Sweep") -> Iterator[list[object]]:
    for each in swept.maps.values():
        best = each.best
        counts = [f"{count:,}" for count in (each.steps.size, (each.steps > 0).sum(), each.diverged.sum())]
        if best["lr"] is None:
            yield [each.label, *counts, "-", "", "-"]
        else:
            other = f"{each.coefficient} {best[each.coefficient]:g}" if each.coefficient else ""
            yield [each.label, *counts, f"{best['lr']:.4g}", other, best["steps"]]
