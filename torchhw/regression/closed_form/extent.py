"""Where the rows seen so far lie, from which a basis takes its centres and scales."""

from typing import NamedTuple

import numpy as np

_SAMPLED_ROWS = 512
# How far a basis may be from the one that the rows now ask for, before it is changed.
_MOST_SHIFT = 1 / 16  # of a centre, as a share of the scale
_MOST_STRETCH = 16.0  # of a scale


class Extent(NamedTuple):
    """It has an entry for each input and, last, the target. Any centre and scale near the data will do."""

    rows: int
    centres: np.ndarray
    spreads: np.ndarray  # how far from its centre a value may lie

    @classmethod
    def of(cls, inputs: np.ndarray, targets: np.ndarray, centred: bool) -> "Extent":
        """From a sample. A centre is one of the values, so that subtracting it adds little rounding."""
        stride = max(1, len(targets) // _SAMPLED_ROWS)
        sample = np.sort(np.column_stack([inputs[::stride], targets[::stride]]), axis=0)
        centres = sample[len(sample) // 2] if centred else np.zeros(sample.shape[1])
        with np.errstate(invalid="ignore"):  # infinite cells are reported later
            spreads = np.maximum(abs(sample[0] - centres), abs(sample[-1] - centres))
        return cls(len(targets), centres.copy(), spreads)

    def as_codes(self, places: list[int]) -> "Extent":
        """With the centre 0 and the scale 1 in these columns."""
        centres, spreads = self.centres.copy(), self.spreads.copy()
        centres[places] = spreads[places] = 0
        return Extent(self.rows, centres, spreads)

    @property
    def scales(self) -> np.ndarray:
        """Powers of two, which divide without rounding."""
        _, exponents = np.frexp(self.spreads)
        return np.asarray(np.ldexp(1.0, exponents))

    def joined(self, other: "Extent") -> "Extent":
        rows = self.rows + other.rows
        with np.errstate(invalid="ignore"):
            # Written so that a constant column's centre stays exactly its value.
            centres = self.centres + (other.centres - self.centres) * (other.rows / rows)
            own, theirs = (each.spreads + abs(each.centres - centres) for each in (self, other))
        return Extent(rows, centres, np.maximum(own, theirs))

    def is_far_from(self, earlier: "Extent") -> bool:
        with np.errstate(all="ignore"):
            has_moved = abs(self.centres - earlier.centres) > _MOST_SHIFT * self.spreads
            has_stretched = abs(np.log(self.scales / earlier.scales)) > np.log(_MOST_STRETCH)
        return bool((has_moved | has_stretched).any())
