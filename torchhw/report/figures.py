"""What all pictures share: colours, users' text kept as text, and safe saving."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchhw.errors import InputError
from torchhw.storage.files import PathLike, replacing, require_writable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette for colour-blind readers. Markers tell the lines apart without colour, too.
BLUE, ORANGE, GREEN, PURPLE, VERMILION, SKY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9"
_OPTIMIZERS = {
    "gd": (BLUE, "o"),
    "momentum": (ORANGE, "s"),
    "adagrad": (GREEN, "^"),
    "rmsprop": (PURPLE, "D"),
    "adam": (VERMILION, "v"),
}
_OTHERS = (("#000000", "P"), (SKY, "X"), ("#777777", "*"))
PICTURES, ANIMATIONS = (".png", ".svg", ".pdf"), (".gif",)


def style_of(name: str, names: list[str]) -> dict[str, Any]:
    """An optimizer's colour and marker, the same in every picture."""
    if name in _OPTIMIZERS:
        color, marker = _OPTIMIZERS[name]
    else:
        users_own = [each for each in names if each not in _OPTIMIZERS]
        spare = [*_OTHERS, *(style for each, style in _OPTIMIZERS.items() if each not in names)]
        color, marker = spare[users_own.index(name) % len(spare)]
    return {"color": color, "marker": marker}


def literal(text: str, width: int = 60) -> str:
    """Users' text for a label: short, printable, and never read as mathematics."""
    shown = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(shown, width, max_lines=1, placeholder="…").replace("$", r"\$")


def new_figure(width: float, height: float) -> "Figure":
    """A figure of this size in inches, apart from pyplot: it opens no window, and needs no closing."""
    from torchhw.report.notebook_figure import NotebookFigure

    return NotebookFigure(figsize=(width, height), dpi=110, layout="constrained")


def require_picture_path(path: PathLike, endings: tuple[str, ...] = PICTURES) -> None:
    """Fail now, not after the work, if a picture cannot be saved to `path`."""
    if Path(path).suffix.lower() not in endings:
        raise InputError(f"{path} must end in {' or '.join(endings)}")
    require_writable(path)


def save_figure(figure: "Figure", path: PathLike) -> None:
    require_picture_path(path)
    with replacing(path) as draft:
        figure.savefig(draft)
