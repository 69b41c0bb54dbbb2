"""Importing slow libraries late, or while other work goes on."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

_SWITCH_SECONDS = 2e-4  # how long a thread that returns from a kernel waits for the GIL


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for names whose modules `homes` gives under `torchhw`."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"torchhw.{homes[name]}"), name)

    return find, lambda: list(homes)


@contextmanager
def importing_meanwhile(module: str) -> Iterator[None]:
    """Import a module on another thread, while the block runs kernels. The block may import it too."""
    usual_interval = sys.getswitchinterval()

    def load() -> None:
        with suppress(Exception):  # the block's own import then raises it
            import_module(module)
        sys.setswitchinterval(usual_interval)

    sys.setswitchinterval(_SWITCH_SECONDS)
    thread = threading.Thread(target=load)
    thread.start()
    try:
        yield
    finally:
        thread.join()
