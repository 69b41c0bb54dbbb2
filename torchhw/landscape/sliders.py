"""The sliders of a trace's page: where they stop, and each run's curve at every pair of stops."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from torchhw.errors import InputError
from torchhw.landscape.columns import USUAL_COEFFICIENTS
from torchhw.landscape.retracing import Retracer, Setting
from torchhw.landscape.stepping import MAX_COORDINATES
from torchhw.landscape.surface import Surface
from torchhw.landscape.variants import Variant
from torchhw.progress import Callback, Progress
from torchhw.report.protocols import RunLike
from torchhw.report.trace_page import Curve, Exploration, Slider

# A point is three float64s, or 32 bytes of text. With plotly and the contours, a page stays under 20 MB.
MAX_POINTS = 300_000
_POINTS_PER_PATH = 10  # what its settings and its entries in the page's index take, in the same unit
MAX_REAL_STEPS = 50_000  # of optimizers that have no recorded rule, and so are stepped one at a time

# Ten round numbers that are evenly spaced on a log scale, so a step size on the page is easy to type.
_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)
_FACTORS = (*(digits * 10.0**power for power in range(-2, 2) for digits in _DECADE), 100.0)


class _Stops(NamedTuple):
    factors: Sequence[float]  # on each run's traced step size
    coefficients: Sequence[float | None]  # None leaves each run its own


_FINE_TO_COARSE = (
    (_FACTORS, (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)),
    (_FACTORS[::2], (0, 0.3, 0.5, 0.7, 0.9, 0.99)),
    (_FACTORS[::5], (0, 0.5, 0.9, 0.99)),
    (_FACTORS[10:31:5], (0, 0.5, 0.9)),
)


class Sliders:
    """The finest stops at which the page keeps within its limits. Making them takes no step yet."""

    def __init__(
        self, surface: Surface, variants: Mapping[str, Variant], steps: int, coefficient: str | None = None
    ) -> None:
        wanted = USUAL_COEFFICIENTS if coefficient is None else [coefficient]
        self._surface, self._steps = surface, steps
        self._runs = {name: Retracer(surface, variant, wanted) for name, variant in variants.items()}
        self._traced = {run.traced.coefficient for run in self._runs.values() if run.coefficient}
        if coefficient == "lr" or (coefficient is not None and not self._traced):
            raise InputError(f"coefficient must name a hyperparameter other than lr; got {coefficient!r}")
        # Where the runs' coefficients differ, no one number is the traced position.
        self._common_coefficient = next(iter(self._traced)) if len(self._traced) == 1 else None
        self._stops = self._finest_stops()

    def explore(self, paths: Mapping[str, RunLike], callback: Callback) -> Exploration:
        """Follow every run at every pair of stops. At the traced ones, its curve is its path in `paths`."""
        by_run = []
        for name, run in self._runs.items():
            settings = _settings(run, self._stops)
            curves = run.curves([each for each in dict.fromkeys(settings) if each != run.traced], self._steps)
            path = paths[name]
            curves[run.traced] = Curve(
                run.shown_settings(run.traced), path.points[:, :2], path.values, path.diverged
            )
            by_run.append([curves[each] for each in settings])
            callback(Progress("page", len(by_run), len(self._runs), {"paths": len(curves)}))
        return Exploration(self._lr_slider(), self._coefficient_slider(), self._steps, list(zip(*by_run)))

    def _finest_stops(self) -> _Stops:
        for factors, coefficients in _FINE_TO_COARSE:
            stops = _Stops(factors, self._with_traced(coefficients))
            most_steps = self._most_steps(stops)
            if self._steps <= most_steps:
                return stops
        if most_steps < 0:
            raise InputError(f"the page's runs would hold more than {MAX_COORDINATES:,} coordinates at once")
        raise InputError(f"a page of these runs holds at most {most_steps:,} steps; got {self._steps:,}")

    def _with_traced(self, coefficients: Sequence[float]) -> list[float | None]:
        if not self._traced:
            return [None]
        if self._common_coefficient is None:
            return [None, *coefficients]
        return [*sorted({*coefficients, self._common_coefficient})]

    def _most_steps(self, stops: _Stops) -> int:
        """That a page with these stops can have; -1 if the function has too many variables for them."""
        paths = {run: len(set(_settings(run, stops))) for run in self._runs.values()}
        if max(paths.values()) * len(self._surface.start) > MAX_COORDINATES:
            return -1
        most = MAX_POINTS // sum(paths.values()) - _POINTS_PER_PATH - 1
        stepped = sum(count for run, count in paths.items() if not run.is_replayed)
        return min(most, MAX_REAL_STEPS // stepped) if stepped else most

    def _lr_slider(self) -> Slider:
        factors = self._stops.factors
        lr, *others = {run.traced.lr for run in self._runs.values()}
        labels = [f"{factor:g} × traced" if others else f"{_scaled(lr, factor):.12g}" for factor in factors]
        return Slider("step size", labels, factors.index(1))

    def _coefficient_slider(self) -> Slider:
        values = self._stops.coefficients
        names = dict.fromkeys(run.coefficient.name for run in self._runs.values() if run.coefficient)
        if not names:
            return Slider("coefficient", ["none"], 0)
        labels = ["as traced" if value is None else f"{value:.12g}" for value in values]
        return Slider(f"coefficient ({', '.join(names)})", labels, values.index(self._common_coefficient))


def _settings(run: Retracer, stops: _Stops) -> list[Setting]:
    """The run's setting at each pair of stops. The coefficient's changes fastest."""
    own = run.traced.coefficient
    coefficients = [own if value is None or not run.coefficient else value for value in stops.coefficients]
    lrs = [_scaled(run.traced.lr, factor) for factor in stops.factors]
    return [Setting(lr, float(value)) for lr, value in product(lrs, coefficients)]


def _scaled(lr: float, factor: float) -> float:
    """The number that one would type: 0.1 × 3.2 is 0.32, not 0.32000000000000006."""
    return lr if factor == 1 else float(f"{lr * factor:.12g}")
