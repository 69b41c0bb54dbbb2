"""Rules that look at a whole tensor: LAMB and Adafactor take its norms, and Muon treats it as a matrix."""

import math
from typing import Any

import torch
from torch import Tensor, minimum, sqrt, where

from torchhw.optim import rules
from torchhw.optim.compiler.symbols import matrix_function
from torchhw.optim.rules import Updated
from torchhw.optim.torch_rules import Betas, Number, Starts
from torchhw.runtime.scratch import scratch
from torchhw.runtime.torch_private import has_fast_bfloat16_products

_BLOCK_ROWS = 256  # a symmetric product is cut into blocks, but smaller ones cost more than they save
# The values of Muon's `matrices`. For filters, the number is the dimension of the output channels.
CHANNELS_AT = {None: -1, "stack": -1, "filters": 0, "transposed filters": 1}


def lamb(
    x: Tensor,
    g: Tensor,
    m: Tensor,
    v: Tensor,
    *,
    k: int,
    lr: float,
    betas: Betas,
    eps: float,
    weight_decay: float,
    trust_ratio: bool,
) -> Updated:
    b1, b2 = betas
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    u = (m / (1 - b1**k)) / (sqrt(v / (1 - b2**k)) + eps) + weight_decay * x
    trust = where((x.norm() > 0) & (u.norm() > 0), x.norm() / u.norm(), 1) if trust_ratio else 1
    return x - lr * trust * u, m, v


def adafactor(
    x: Tensor,
    g: Tensor,
    rows: Tensor,
    columns: Tensor,
    v: Tensor,
    *,
    k: Number,
    lr: Number,
    beta2_decay: float,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float,
    weight_decay: float,
) -> Updated:
    tiny, least_scale = torch.finfo(x.dtype).eps if eps[0] is None else eps[0], eps[1]
    share = k**beta2_decay
    if x.dim() > 1:
        rows = rows + share * ((g**2).mean(-1, keepdim=True) - rows)
        columns = columns + share * ((g**2).mean(-2, keepdim=True) - columns)
        estimate = rows / rows.mean(-2, keepdim=True).clamp(min=tiny) * columns
    else:
        estimate = v = v + share * (g**2 - v)
    u = g / sqrt(estimate.clamp(min=tiny**2))
    size = _rms(x).clamp(min=least_scale) * minimum(lr, 1 / sqrt(k)) / (_rms(u) / d).clamp(min=1)
    return x * (1 - lr * weight_decay) - size * u, rows, columns, v


def adafactor_states(x: Tensor, **settings: Any) -> Starts:
    if x.dim() < 2:
        return {"rows": None, "columns": None}
    *stack, height, width = x.shape
    return {"rows": x.new_zeros(*stack, height, 1), "columns": x.new_zeros(*stack, 1, width), "v": None}


def _rms(x: Tensor) -> Tensor:
    return sqrt((x**2).mean())


def muon(
    x: Tensor,
    g: Tensor,
    velocity: Tensor,
    m: Tensor,
    v: Tensor,
    *,
    k: int,
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: float,
    ns_steps: int,
    adjust_lr_fn: str | None = None,
    use_muon: bool = True,
    matrices: str | None = None,
    betas: Betas = (0.9, 0.999),
    decay_vectors: bool = True,
) -> Updated:
    if decay_vectors or x.dim() > 1:
        x = x * (1 - lr * weight_decay)
    if not use_muon:
        x, m, v = rules.adam(x, g, m, v, k=k, lr=lr, betas=betas, eps=eps)
        return x, velocity, m, v
    velocity = momentum * velocity + (1 - momentum) * g
    direction = momentum * velocity + (1 - momentum) * g if nesterov else velocity
    like_adamw = adjust_lr_fn == "match_rms_adamw"
    step = orthogonalised(direction, *ns_coefficients, ns_steps, eps, like_adamw, CHANNELS_AT[matrices])
    return x - lr * step, velocity, m, v


def muon_states(x: Tensor, **settings: Any) -> Starts:
    return {"m": None, "v": None, "k": None} if settings["use_muon"] else {"velocity": None}


@matrix_function
def orthogonalised(
    stack: Tensor,
    a: float,
    b: float,
    c: float,
    steps: int,
    eps: float,
    like_adamw: bool,
    channels_at: int = -1,
) -> Tensor:
    """Each matrix with its singular values brought near 1, and scaled for its shape.

    A convolution's filters are one matrix, with a row for each output channel.
    """
    are_filters = channels_at >= 0 and stack.dim() > 3
    channels = 1 + int(channels_at) if are_filters else 1
    stack = stack.movedim(channels, 1)
    matrices = stack.flatten(2) if are_filters else stack.flatten(0, -3)
    height, width = matrices.shape[1:]
    scale = 0.2 * math.sqrt(max(height, width)) if like_adamw else math.sqrt(max(1, height / width))
    x = scratch("x", matrices.shape, _quickest_dtype(stack.device), stack.device).copy_(matrices)
    x /= torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=eps).to(x.dtype)
    result = _newton_schulz(x.squeeze(0), a, b, c, int(steps), scale) if steps else x.mul_(scale)
    return result.view(stack.shape).movedim(1, channels)


def _newton_schulz(x: Tensor, a: float, b: float, c: float, steps: int, scale: float) -> Tensor:
    """Take steps `X = (a + bR + cR²) X`, where R = X Xᵀ is the Gram matrix, and then multiply by `scale`.

    For a wide X, R is far smaller. So two steps in a row are taken on R alone, and only their product is
    applied to X. With three in a row, rounding errors can carry a singular value so far above 1 that the
    later steps blow it up.
    """
    height, width = x.shape[-2:]
    side, spare = min(height, width), scratch("next x", x.shape, x.dtype, x.device)
    gram, factor, other = scratch("squares", (3, *x.shape[:-2], side, side), x.dtype, x.device)

    def polynomial(out: Tensor, centred: bool) -> float:
        """`aI + bR + cR²` is the result times I, plus `out`. A diagonal near 0 loses least to rounding."""
        diagonal = _symmetric_product(out, gram, gram, c, plus=b).diagonal(dim1=-2, dim2=-1)
        if not centred:
            return a
        # torch's CPU product compiles a kernel for each new factor, so the mean is rounded to a quarter.
        mean = round(4 * diagonal.mean().nan_to_num(0, 0, 0).item()) / 4
        diagonal -= mean
        return a + mean

    # Reading that mean would make a GPU wait, so there the steps are taken one by one.
    is_long = x.is_cpu and max(height, width) >= 2 * side
    while steps:
        is_pair = is_long and steps > 1
        _symmetric_product(gram, *((x.mT, x) if height > width else (x, x.mT)))
        identity, product = polynomial(factor, centred=is_pair), factor
        if is_pair:
            _symmetric_product(other, gram, factor, plus=identity)  # X's factor enters R once on each side
            _symmetric_product(gram, other, factor, plus=identity)
            second_identity = polynomial(other, centred=True)
            product = _symmetric_product(gram, factor, other, plus=second_identity).add_(
                other, alpha=identity
            )
            identity *= second_identity
        steps -= 1 + is_pair
        times = 1 if steps else scale
        left, right = (x, product) if height > width else (product, x)
        x, spare = _add_product(x, left, right, times, times * identity, out=spare), x
    return x


def _add_product(
    added: Tensor, left: Tensor, right: Tensor, times: float, plus: float, out: Tensor
) -> Tensor:
    """`times * left @ right + plus * added`, rounded once."""
    if times == 1 and not plus:
        return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out=out)
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(
        added, left, right, beta=plus, alpha=times, out=out
    )


def _symmetric_product(out: Tensor, left: Tensor, right: Tensor, times: float = 1, plus: float = 0) -> Tensor:
    """`times * left @ right + plus * left`, which is known to be symmetric.

    Of a large one on the CPU, only the upper triangle of blocks is computed, and the rest is mirrored.
    """
    size = left.shape[-2]
    if left.dim() > 2 or not left.is_cpu or size < 2 * _BLOCK_ROWS:
        return _add_product(left, left, right, times, plus, out=out)
    height = -(-size // (size // _BLOCK_ROWS))
    for first in range(0, size, height):
        rows, later = slice(first, first + height), slice(first + height, None)
        _add_product(left[rows, first:], left[rows], right[:, first:], times, plus, out=out[rows, first:])
        out[later, rows] = out[rows, later].mT
    return out


def _quickest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, as in torch, unless its products would be emulated."""
    return torch.bfloat16 if device.type != "cpu" or has_fast_bfloat16_products() else torch.float32
