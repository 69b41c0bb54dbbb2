"""The textbook's rules and their well-known mistakes, by which `check_optimizer` tells what a step does."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np


def directions(g: np.ndarray, options: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each rule that has these options, and the d in its `x -= lr * d`. g and d have a row a step."""
    yield "plain gradient descent", g
    if momentum := options.get("momentum"):
        v = _decayed_sums(g, momentum)
        yield "Momentum", v
        yield "Momentum with Nesterov's step, which moves along g + momentum * v", g + momentum * v
        yield "Momentum that moves along the old velocity, before updating it", np.vstack([0 * v[:1], v[:-1]])
        yield "Momentum with (1 - momentum) * g in its velocity, in place of g", (1 - momentum) * v
    if not isinstance(eps := options.get("eps"), float):
        return
    fractions = {"AdaGrad": (g, _decayed_sums(g**2, 1)), "AdaGrad that never adds to its sum": (g, g**2)}
    if gamma := options.get("gamma") or options.get("alpha"):
        fractions["RMSProp"] = g, _average(g**2, gamma)
        fractions["RMSProp without the factor 1 - gamma"] = g, _decayed_sums(g**2, gamma)
        fractions["RMSProp with gamma and 1 - gamma swapped"] = g, _average(g**2, 1 - gamma)
    if "betas" in options:
        (b1, b2), k = options["betas"], np.arange(1, len(g) + 1)[:, None]
        m, v = _average(g, b1), _average(g**2, b2)
        fractions["Adam"] = m / (1 - b1**k), v / (1 - b2**k)
        fractions["Adam without its bias correction"] = m, v
        fractions["Adam without the bias correction of m"] = m, v / (1 - b2**k)
        fractions["Adam without the bias correction of v"] = m / (1 - b1**k), v
        fractions["Adam whose step count stays at 1"] = m / (1 - b1), v / (1 - b2)
        fractions["Adam whose step count starts at 2"] = m / (1 - b1 ** (k + 1)), v / (1 - b2 ** (k + 1))
    for name, (top, square) in fractions.items():
        forms = {
            f"{name}, with eps inside the square root": top / np.sqrt(square + eps),
            f"{name}, with eps outside the square root": top / (np.sqrt(square) + eps),
            f"{name}, without eps": top / np.sqrt(square),
        }
        inside, outside, _ = forms.values()
        shows_eps = not np.allclose(inside, outside, rtol=1e-3, atol=0)
        yield from forms.items() if shows_eps else [(name, outside)]
        yield f"{name}, without the square root", top / (square + eps)


def _decayed_sums(rows: np.ndarray, factor: float) -> np.ndarray:
    return np.array(list(accumulate(rows, lambda total, row: factor * total + row)))


def _average(rows: np.ndarray, factor: float) -> np.ndarray:
    return _decayed_sums((1 - factor) * rows, factor)
