"""The options that several commands share, so that each has one name and one meaning."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchhw.errors import InputError

RUNS = Path("runs")

Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Logdir = Annotated[Path | None, Option(help="Write TensorBoard curves to a new folder under this one.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds whatever is random.")]
Encoding = Annotated[str | None, Option(help="The file's encoding, if not UTF-8, UTF-16 or Windows-1252.")]
Plot = Annotated[Path | None, Option(help="Draw a picture to this .png, .svg or .pdf file.")]
Lr = Annotated[float | None, Option(help="The step size.")]
Steps = Annotated[int, Option(help="How many steps to take.")]
Model = Annotated[Path, Argument(help="A model saved by fit.")]


def group(summary: str, example: str) -> typer.Typer:
    """Make a group of commands. Its help is plain text, and it leaves errors for `cli.run` to report."""
    return typer.Typer(
        help=summary,
        epilog=f"Example: {example}",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def lower(value: str | None) -> str | None:
    """Put an option's value in lower case. Options whose values are names use this as their callback."""
    return value and value.lower()


def numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    """Read an option's numbers. They have commas or spaces between them, and may be in brackets."""
    if text is None:
        return None
    try:
        return tuple(map(float, text.strip("()[] ").replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them; got {text!r}") from None
