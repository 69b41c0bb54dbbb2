"""The `torchhw` command. Each command imports the library when it runs, so that `--help` is quick."""

import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from torchhw import __version__
from torchhw.cli import demo, devices, landscape, lm, regress
from torchhw.cli.options import group
from torchhw.cli.output import printable
from torchhw.errors import Caller, InputError

# torch's CPU allocator raises a plain RuntimeError. It has the first text on POSIX, the second on Windows.
_ALLOCATOR_MESSAGES = ("can't allocate memory", "not enough memory")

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
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    Caller.is_command = True
    context.call_on_close(lambda: setattr(Caller, "is_command", False))


def run() -> None:
    """Run the command line. An error that the user can mend ends it with a message, not a traceback."""
    gc.set_threshold(100_000)  # collect less often: importing torch makes many objects, but no garbage
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *where, **line: f"warning: {message}\n"
    try:
        app(prog_name="torchhw")
    except Exception as error:
        message = _explain(error)
        if message is None:
            raise
        # Writing to standard output may be what failed. Python would try it again at exit, so close it off.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"error: {message}")
    finally:
        gc.freeze()  # Python then skips a slow garbage collection at exit


def _explain(error: Exception) -> str | None:
    """The message for a wrong input, a failed file or a lack of memory. None for a bug of ours."""
    if _is_out_of_memory(error):
        detail, _, _ = str(error).partition("\n")  # torch may append a C++ stack
        message = f"out of memory; use less data or a smaller model. {detail}"
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, (InputError, OSError)):
        message = str(error)
    else:
        return None
    return "\n".join(map(printable, message.split("\n")))


def _is_out_of_memory(error: Exception) -> bool:
    torch = sys.modules.get("torch")  # if torch was never imported, the error cannot be one of torch's
    on_accelerator = torch is not None and isinstance(error, torch.OutOfMemoryError)
    on_cpu = isinstance(error, RuntimeError) and any(text in str(error) for text in _ALLOCATOR_MESSAGES)
    return on_accelerator or on_cpu or isinstance(error, MemoryError)
