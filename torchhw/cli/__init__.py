"""The `torchhw` command. Each command imports the library when it runs, so that `--help` is quick."""

import gc
import os
import sys
from typing import Annotated

import typer

from torchhw import __version__
from torchhw.cli import demo, devices, landscape, lm, regress
from torchhw.cli.failures import explain
from torchhw.cli.options import group

app = group("Textbook optimizers and linear models for PyTorch.", "torchhw demo")
app.command(epilog="Example: torchhw demo --logdir runs")(demo.demo)
app.command(epilog='Example: torchhw trace "50x^2 + y^2" --start 1,1 --lr 0.1 --steps 3')(landscape.trace)
app.command(epilog="Example: torchhw sweep bowl --optimizer momentum --plot sweep.png")(landscape.sweep)
app.command(epilog="Example: torchhw devices --plot devices.png")(devices.devices)
app.add_typer(lm.app, name="lm")
app.add_typer(regress.app, name="regress")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"torchhw {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def run() -> None:
    gc.set_threshold(100_000)  # importing torch makes many objects and no garbage
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="torchhw")
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # it may be what failed
        sys.exit(f"error: {message}")
    finally:
        gc.freeze()  # spares the collection at exit
