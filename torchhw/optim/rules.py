"""The five update rules. Every back end, regression's loop, `trace` and `sweep` run these definitions.

A rule maps the parameter `x`, its gradient `g` and its state to the new `x` and the new state,
elementwise. State starts at zero, and `k` counts the parameter's own updates from 1.
"""

from torch import Tensor, sqrt

Updated = tuple[Tensor, ...]


def gd(x: Tensor, g: Tensor, *, lr: float) -> Updated:
    return (x - lr * g,)


def momentum(x: Tensor, g: Tensor, v: Tensor, *, lr: float, momentum: float) -> Updated:
    v = momentum * v + g
    return x - lr * v, v


def adagrad(x: Tensor, g: Tensor, s: Tensor, *, lr: float, eps: float) -> Updated:
    s = s + g**2
    return x - lr * g / sqrt(s + eps), s


def rmsprop(x: Tensor, g: Tensor, s: Tensor, *, lr: float, gamma: float, eps: float) -> Updated:
    s = gamma * s + (1 - gamma) * g**2
    return x - lr * g / sqrt(s + eps), s


def adam(
    x: Tensor, g: Tensor, m: Tensor, v: Tensor, *, k: int, lr: float, betas: tuple[float, float], eps: float
) -> Updated:
    b1, b2 = betas
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    return x - lr * (m / (1 - b1**k)) / (sqrt(v / (1 - b2**k)) + eps), m, v
