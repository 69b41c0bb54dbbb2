"""Putting finished pieces away, and joining them into the arrays of the whole tree.

Every level is sorted by last token. So each array of the whole is the shared nodes' part, and then, level by
level, each piece's part in turn.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np

from torchhw.errors import InputError
from torchhw.lm.sparse.counting import TreeLevel, entries_per_node
from torchhw.lm.sparse.trie import Trie
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.runtime.native import MAX_INDEX, Index
from torchhw.storage.files import blaming
from torchhw.storage.model_file import Streamed

# A piece's part of each array of a model file, for each level. For the starts, it has each row's length.
Parts = dict[str, list[np.ndarray]]


def tree_parts(levels: Sequence[TreeLevel]) -> Parts:
    children = [
        np.bincount(below.node_parents, minlength=len(level.tokens)) for level, below in pairwise(levels)
    ]
    return {
        # The kernels expect every last node to have a row of children, even an empty one.
        "child_starts": [each.astype(Index) for each in children or [np.zeros(len(levels[0].tokens), int)]],
        "tokens": [level.tokens for level in levels],
        "entry_starts": [entries_per_node(level) for level in levels],
        "outcomes": [level.outcomes for level in levels],
    }


class FinishedPieces:
    """A model whose pieces wait in a temporary file in `folder`, or without one in memory.

    `shared` has the first part of each array. Threads may put the pieces in any order.
    """

    def __init__(self, shared: dict[str, np.ndarray], context: int, folder: Path | None = None) -> None:
        self._shared, self.context, self._folder = shared, context, folder or Path()
        self._lock = threading.Lock()
        # For each array, each level and each piece: where its part is in the file, and how long.
        self._places: dict[str, dict[tuple[int, int], tuple[int, int]]] = {name: {} for name in shared}
        with blaming(self._folder):
            self._file = tempfile.TemporaryFile(dir=folder) if folder else BytesIO()  # noqa: SIM115
        weakref.finalize(self, _close, self._file)

    @classmethod
    def under(
        cls,
        starts: np.ndarray,
        outcomes: np.ndarray,
        context: int,
        folder: Path | None = None,
        **numbers: np.ndarray,
    ) -> "FinishedPieces":
        """Begin with the rows of the root and the skip nodes, and any further arrays for those."""
        size = len(starts) - 2
        shared = {
            "child_starts": np.full(size + 2, 1 + 2 * size, Index),
            "tokens": np.append(outcomes[:1], outcomes[:size]),
            "entry_starts": starts,
            "outcomes": outcomes,
        }
        return cls(shared | numbers, context, folder)

    def put(self, number: int, parts: Parts) -> None:
        with self._lock, blaming(self._folder):
            end = self._file.seek(0, 2)
            for name, by_level in parts.items():
                for depth, part in enumerate(by_level):
                    self._places[name][depth, number] = end, len(part)
                    end += self._file.write(np.ascontiguousarray(part, self._shared[name].dtype).data)
            self._file.flush()

    def parts_of(self, number: int) -> Parts:
        """Read back a piece that was put."""
        return {
            name: [
                self._read(name, depth, number) for depth in range(self.context) if (depth, number) in places
            ]
            for name, places in self._places.items()
        }

    @property
    def weight_count(self) -> int:
        return self._length("outcomes")

    @property
    def bias(self) -> np.ndarray:
        return self._shared["weight"][: len(self._shared["tokens"]) - 1]

    def streamed(self) -> dict[str, Streamed]:
        """The arrays of the model's file, each of which is read a part at a time."""
        if self.weight_count > MAX_INDEX:
            raise InputError(
                f"the model would have {self.weight_count:,} weights; the limit is {MAX_INDEX:,}"
            )
        return {
            name: Streamed(x.dtype, self._length(name), self._stream(name))
            for name, x in self._shared.items()
        }

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: each.whole() for name, each in self.streamed().items()}

    def load(self) -> SparseWeights:
        arrays = self.arrays()
        trie = Trie(*(arrays[name] for name in Trie._fields))
        return SparseWeights.of(trie, arrays["weight"], arrays["totals"], self.context)

    def _length(self, name: str) -> int:
        return len(self._shared[name]) + sum(length for _, length in self._places[name].values())

    def _stream(self, name: str) -> Iterator[np.ndarray]:
        yield (last := self._shared[name])
        for depth, number in sorted(self._places[name]):
            if len(part := self._read(name, depth, number)):
                yield (last := last[-1] + part.cumsum(dtype=Index) if name.endswith("starts") else part)

    def _read(self, name: str, depth: int, number: int) -> np.ndarray:
        start, length = self._places[name][depth, number]
        part = np.empty(length, self._shared[name].dtype)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(part.data)
        return part


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
