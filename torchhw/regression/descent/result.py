"""What descent returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Fit:
    """The result of `bgd` or `mbgd`.

    Attributes:
        weights: w in float64, the intercept first. If X was a tensor, a tensor on its device.
        losses: The mean loss on all rows at the start, and then after each epoch.
        gradient_norm: The length of the mean loss's gradient at `weights`.
        converged: Whether a Newton step from `weights` would lower the loss by less than 0.001% of it.
        steps: How many steps the optimizer took: one for each batch of each epoch.

    Example:
        >>> from torchhw.regression import bgd
        >>> fit = bgd([-1, 1], [-1, 3], lr=0.25, epochs=2, init=[0, 0])
        >>> fit.weights, fit.losses
        (array([0.75, 1.5 ]), array([5.    , 1.25  , 0.3125]))
        >>> fit.steps, fit.converged
        (2, False)
    """

    weights: Any
    losses: np.ndarray
    gradient_norm: float
    converged: bool
    steps: int

    @property
    def loss(self) -> float:
        """The mean loss at `weights`: the last of `losses`."""
        return float(self.losses[-1])
