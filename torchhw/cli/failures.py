"""Which errors are a user's to cure, and how the command words them. Any other keeps its traceback."""

import sys

from torchhw.cli.output import printable
from torchhw.errors import InputError

# torch's CPU allocator raises a plain RuntimeError, with the first on POSIX and the second on Windows.
_ALLOCATOR_MESSAGES = ("can't allocate memory", "not enough memory")


def explain(error: Exception) -> str | None:
    """The message for a mistake or an accident, and None for a bug."""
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
    torch = sys.modules.get("torch")  # a command that never imported it has none of its errors
    on_accelerator = torch is not None and isinstance(error, torch.OutOfMemoryError)
    on_cpu = isinstance(error, RuntimeError) and any(text in str(error) for text in _ALLOCATOR_MESSAGES)
    return on_accelerator or on_cpu or isinstance(error, MemoryError)
