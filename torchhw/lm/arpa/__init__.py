"""The ARPA format, in which n-gram toolkits and speech decoders exchange back-off models.

A file lists n-grams "h w" with their probabilities p(w | h). A word that is not listed after h has its
probability after the next shorter context h', times the *back-off weight* of h.

A sparse model with nested features is exactly such a model. Its entry (h, w) is the n-gram "h w", with the
probability exp(logit) / Z(h). Every other outcome keeps its logit from h', so the back-off weight of h is
Z(h') / Z(h). write.py goes from weights to n-grams, and back_off.py, for read.py, the other way.

This file only tells ARPA from other formats, so that loading a saved model does not have to import the rest.
"""

import re
from pathlib import Path

from torchhw.errors import InputError
from torchhw.storage.files import PathLike
from torchhw.storage.reading import open_bytes

START, END = "<s>", "</s>"
NEVER = -99  # the log probability that the format gives to <s>

_SAFETENSORS = re.compile(rb"....\0\0\0\0\{", re.DOTALL)  # the length of a JSON header, and its start
_BINARY = {b"mmap lm http": "KenLM", b"blmt": "IRSTLM", b"SRILM_BINARY": "SRILM"}
_HEAD_BYTES = 2**16


def names_arpa(path: PathLike) -> bool:
    """Whether a file's name asks for ARPA. A name that promises a format which we cannot write is refused."""
    name = Path(path).name.lower()
    if name.endswith((".arpa", ".arpa.gz")):
        return True
    if name.endswith((".bin", ".binary", ".klm", ".lm", ".gz", ".bz2", ".xz", ".zst", ".zip")):
        raise InputError(f"cannot write the format of {path}; use .safetensors, .arpa or .arpa.gz")
    return False


def holds_arpa(path: PathLike) -> bool:
    """Whether a file is ARPA, by its content or else by its name. Toolkits also call it .lm."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        if _SAFETENSORS.match(file.read(_HEAD_BYTES)):
            return False
    with open_bytes(Path(path).absolute()) as file:
        head = file.read(_HEAD_BYTES)
    for signature, toolkit in _BINARY.items():
        if head.startswith(signature):
            raise InputError(
                f"{path} is in {toolkit}'s binary format; give the ARPA file that it was made from"
            )
    return b"\\data\\" in head or ".arpa" in map(str.lower, Path(path).suffixes)
