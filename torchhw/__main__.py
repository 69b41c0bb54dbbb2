"""Where the `torchhw` command starts. It takes charge of Ctrl-C before it imports anything slow."""

import signal
import sys
import threading
from types import FrameType

_KILLED_BY = 128  # a shell's status for a signal is this plus its number
_RETRY_SECONDS = 0.01
# An exception that is raised inside these is lost, or comes out as another error or a crash.
_UNSAFE_TO_INTERRUPT = ("importlib._bootstrap", "llvmlite.")


def main() -> None:
    usual = (signal.default_int_handler, signal.SIG_DFL)
    handled = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) in usual]
    for number in handled:
        signal.signal(number, _unwind)
    try:
        from torchhw.cli import run

        run()
    finally:
        for number in handled:  # there is nothing left to tidy up
            signal.signal(number, signal.SIG_DFL)


def _unwind(number: int, frame: FrameType | None) -> None:
    """Exit by an exception, so that drafts are removed and logs are closed on the way out."""
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_UNSAFE_TO_INTERRUPT):
            threading.Timer(_RETRY_SECONDS, _signal_thread, [threading.get_ident(), number]).start()
            return
        frame = frame.f_back
    sys.exit(_KILLED_BY + number)


def _signal_thread(thread: int, number: int) -> None:
    """A signal that another thread took would not end this one's wait for input."""
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(thread, number)


if __name__ == "__main__":
    main()
