"""A trace as one web page with sliders.

All numbers are computed in Python and packed into the page: the curve of each run at each stop of the
sliders, and the function's heights on a grid. `page/page.js` frames the curves that the reader has chosen,
and draws them over contours that it takes from the grid.
"""

from __future__ import annotations

import base64
import html
import json
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from torchhw.errors import InputError
from torchhw.report.console import printable
from torchhw.report.trace_layout import (
    FAR,
    FRAMING,
    Frame,
    Limits,
    heights_on,
    layers_above,
    points_in_scale,
    settings_text,
    start_text,
    styles_of,
)
from torchhw.storage.files import PathLike, replacing, require_writable

if TYPE_CHECKING:
    from torchhw.landscape import Path as RunPath
    from torchhw.landscape import Surface, Trace

    AnyCurve: TypeAlias = "RunPath | Curve"  # a traced path, or what a page keeps of one

PAGE_COORDINATES = 6  # the page's table shows this many of a point's coordinates
_OUTER_TICKS = 401  # along each axis of the grid, beside the even ticks of the traced frame
_OUTER_REACH = 10_000  # the grid reaches this many times the size of a typical path from the start
_PAGE_PIXELS, _ROW_PIXELS, _MOST_ROWS = 740, 29, 10  # in a notebook, the page's height and that of a row


class Curve(NamedTuple):
    """What the page keeps of a path. `outcome` is as in `Path`."""

    settings: Mapping[str, Any]
    points: np.ndarray
    values: np.ndarray
    outcome: str

    @classmethod
    def of(cls, settings: Mapping[str, Any], points: np.ndarray, values: np.ndarray, outcome: str) -> Curve:
        """Copy the coordinates that the page shows, so that the memory of the others can be freed."""
        return cls(settings, points[:, :PAGE_COORDINATES].copy(), values, outcome)

    @classmethod
    def refused(cls, settings: Mapping[str, Any]) -> Curve:
        """The empty curve of settings that the optimizer does not accept."""
        return cls(settings, np.empty((0, 2)), np.empty(0), "refuses these settings")

    @property
    def diverged(self) -> bool:
        return self.outcome == "diverges"


class Slider(NamedTuple):
    name: str
    labels: Sequence[str]  # one for each stop
    start: int  # the stop of the traced settings


class Exploration(NamedTuple):
    """All that the sliders can show. `curves` has each run's curve for each pair of stops.

    The pairs are in order of the step size, and within one step size in order of the coefficient.
    """

    lr: Slider
    coefficient: Slider
    steps: int
    curves: Sequence[Sequence[Curve]]


class Page:
    """A web page that needs no other file and no network. A notebook shows it inline.

    Attributes:
        html: Its text.
        height: The pixels that a notebook gives it.

    Example:
        >>> from torchhw.landscape import trace
        >>> page = trace("bowl", steps=10, optimizers="momentum").page()
        >>> page.html.startswith("<!doctype html>")
        True
        >>> page.save("bowl.html")
    """

    def __init__(self, html: str, height: int) -> None:
        self.html, self.height = html, height

    def save(self, path: PathLike) -> None:
        """Write the page.

        Args:
            path: An .html file. It appears whole or not at all.
        """
        require_page_path(path)
        with replacing(path) as draft:
            draft.write_text(self.html, encoding="utf-8")

    def __repr__(self) -> str:
        return f"<Page of {len(self.html) / 1e6:.1f} MB: save it, or show it in a notebook>"

    def _repr_html_(self) -> str:
        """Put the page in a frame of its own, which keeps its scripts and styles out of the notebook."""
        return (
            f'<iframe title="A trace with sliders" sandbox="allow-scripts" height="{self.height}"'
            f' style="width: 100%; border: 0" srcdoc="{html.escape(self.html)}"></iframe>'
        )


def require_page_path(path: PathLike) -> None:
    """Raise if a page cannot be saved to `path`. Call this before the work that the page shows."""
    if not str(path).lower().endswith((".html", ".htm")):
        raise InputError(f"{path} must end in .html")
    require_writable(path)


def trace_page(trace: Trace, explored: Exploration, xlim: Limits, ylim: Limits) -> Page:
    """Fill the template with plotly, the data and our script."""
    from plotly.offline import get_plotlyjs

    data = json.dumps(_data(trace, explored, xlim, ylim), separators=(",", ":"), allow_nan=False)
    parts = files("torchhw.report") / "page"
    text = Template((parts / "page.html").read_text(encoding="utf-8")).substitute(
        plotly=get_plotlyjs(),
        data=data.replace("<", r"\u003c"),  # so that no text in it can end its element
        script=(parts / "page.js").read_text(encoding="utf-8"),
    )
    return Page(text, _PAGE_PIXELS + _ROW_PIXELS * min(len(trace.runs), _MOST_ROWS))


def _data(trace: Trace, explored: Exploration, xlim: Limits, ylim: Limits) -> dict[str, Any]:
    """Everything that page.js reads. A view is what one pair of stops shows."""
    surface, traced = trace.surface, list(trace.runs.values())
    curves = {id(curve): curve for at_stop in explored.curves for curve in at_stop}  # stops may share one
    places = {key: place for place, key in enumerate(curves)}

    def view(at_stop: Sequence[Curve]) -> dict[str, Any]:
        drawn: Sequence[AnyCurve] = [curve for curve in at_stop if len(curve.values)] or traced
        frame = Frame.around(points_in_scale(drawn))
        return {
            "curves": [places[id(curve)] for curve in at_stop],
            "layers": layers_above(at_stop, frame.joined(frame.limited(xlim, ylim))),
        }

    traced_frame = Frame.around(points_in_scale(traced)).limited(xlim, ylim)
    ticks = _grid_ticks(surface, traced_frame, curves.values())
    return {
        "title": f"Trace of {printable(surface.title)} {start_text(surface)}",
        "variables": list(map(printable, surface.variables[:PAGE_COORDINATES])),
        "hasHiddenVariables": len(surface.variables) > PAGE_COORDINATES,
        "limits": {"x": xlim, "y": ylim},
        "framing": FRAMING,
        "lr": explored.lr._asdict(),
        "coefficient": explored.coefficient._asdict(),
        "steps": explored.steps,
        "runs": [
            {"label": printable(run.label), "color": style["color"], "marker": style["marker"]}
            for run, style in zip(traced, styles_of(trace))
        ],
        "ticks": list(map(_packed, ticks)),
        "heights": _packed(heights_on(surface, *np.meshgrid(*ticks)).clip(-FAR, FAR).ravel()),
        "views": list(map(view, explored.curves)),
        "curves": [
            {
                "settings": printable(settings_text(curve.settings)),
                "outcome": curve.outcome,
                "columns": _packed(curve.values, *curve.points.T),
            }
            for curve in curves.values()
        ],
    }


def _grid_ticks(surface: Surface, frame: Frame, curves: Iterable[Curve]) -> list[np.ndarray]:
    """The grid's ticks along each drawn variable, for contours at any zoom.

    The traced frame has even ticks. The others grow further apart with their distance from the start. Every
    path begins there, so a frame that fits any of them holds some dozens of ticks.
    """
    sizes = [
        np.ptp(each.points[:, :2], axis=0).max() for each in curves if len(each.values) and not each.diverged
    ]
    typical = np.median(sizes) if sizes else 0
    unit = min(typical or np.inf, (frame.high - frame.low).max()) / 2
    offsets = unit * np.sinh(np.linspace(-1, 1, _OUTER_TICKS) * np.arcsinh(2 * _OUTER_REACH))
    return [np.union1d(even, start + offsets) for even, start in zip(frame.ticks(), surface.start)]


def _packed(*columns: np.ndarray) -> str:
    """Write columns of equal length one after another, as little-endian float64s in base 64."""
    return base64.b64encode(np.array(columns, "<f8").tobytes()).decode()
