"""The losses and links, on numbers or arrays: numpy and the kernels share them."""

from typing import Any

import numpy as np

from torchhw.errors import require_choice

POWERS = {"squared": 2, "quartic": 4}
LINKS = ("identity", "exp")


def check_loss(loss: str, link: str) -> None:
    require_choice("loss", loss, POWERS)
    require_choice("link", link, LINKS)


def loss_and_slope(prediction: Any, target: Any, quartic: bool, exp: bool) -> tuple[Any, Any]:
    """A row's loss, and its derivative by φ(x)ᵀw, which is the prediction or with `exp` its logarithm."""
    r = prediction - target
    loss, slope = (r * r * r * r, 4 * r * r * r) if quartic else (r * r, 2 * r)
    return loss, slope * prediction if exp else slope


def curvature(linear: np.ndarray, target: np.ndarray, quartic: bool, exp: bool) -> np.ndarray:
    """Each row's second derivative by φ(x)ᵀw, without the exp link's term where that is negative."""
    prediction = np.exp(linear) if exp else linear
    bend = 12 * (prediction - target) ** 2 if quartic else np.full(len(linear), 2.0)
    if not exp:
        return bend
    return np.asarray(
        bend * prediction**2 + np.maximum(loss_and_slope(prediction, target, quartic, exp)[1], 0)
    )
