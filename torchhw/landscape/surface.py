"""A function to minimise, with a start: named, typed, or given in Python."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchhw.errors import InputError
from torchhw.landscape.formula import Formula

Function = str | Callable[..., Tensor]

# name: (formula, start, a step size at which the five optimizers can be told apart)
NAMED = {
    "bowl": ("50x^2 + y^2", (1.0, 1.0), 0.1),
    "rosenbrock": ("(1 - x)^2 + 100(y - x^2)^2", (-1.2, 1.0), 0.001),
    "saddle": ("x^2 - y^2", (1.0, 0.01), 0.05),
    "himmelblau": ("(x^2 + y - 11)^2 + (x + y^2 - 7)^2", (0.0, 0.0), 0.01),
}


@dataclass(frozen=True)
class Surface:
    title: str
    variables: tuple[str, ...]
    start: tuple[float, ...]
    lr: float
    function: Callable[[Tensor], Tensor]  # from points, as (variable, point), to their values

    @classmethod
    def of(cls, function: Function, start: Sequence[float] | None = None) -> "Surface":
        """A Python function takes one tensor for each variable, or one vector of them all."""
        usual_start, lr = None, 0.1
        if isinstance(function, str):
            title, usual_start, lr = NAMED.get(function.strip().lower(), (function.strip(), None, lr))
            try:
                formula = Formula.parse(title)
            except InputError as error:
                if title.isalpha():
                    raise InputError(
                        f"unknown name {title!r}; give a formula, or one of {', '.join(NAMED)}"
                    ) from error
                raise
            variables, on_points = formula.variables, lambda points: formula(*points.unbind())
        else:
            title = getattr(function, "__name__", "f").strip("<>")
            variables, on_points = _python_function(function, start)
        point = tuple(map(float, (usual_start or [1.0] * len(variables)) if start is None else start))
        if len(point) != len(variables):
            raise InputError(
                f"the start has {len(point)} coordinates, but the function has {len(variables)} "
                f"variables: {', '.join(variables)}"
            )
        surface = cls(title, variables, point, lr, on_points)
        value, gradient = surface.value_and_gradient(surface.starts(1))
        if not (all(map(math.isfinite, point)) and value.isfinite().all() and gradient.isfinite().all()):
            raise InputError(
                f"the function or its gradient is not finite at the start {point}; choose another"
            )
        return surface

    def starts(self, count: int, device: torch.device | None = None) -> Tensor:
        return torch.tensor(self.start, dtype=torch.float64, device=device)[:, None].repeat(1, count)

    def value_and_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            values = self.function(points)
            if not values.requires_grad:
                raise InputError(
                    "the function has no gradient: build its value from its arguments with torch"
                )
            (gradients,) = torch.autograd.grad(values.sum(), points)
        return values.detach(), gradients

    def curvatures(self) -> tuple[float, float] | None:
        """The least and greatest curvature, μ and L, if the function is a convex quadratic."""
        start = self.starts(1)
        if len(start) > 200:
            return None
        probes = torch.randn(len(start), 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        moves = torch.column_stack(
            [torch.eye(len(start)), probes * torch.logspace(-2, 4, 64) * (1 + start.abs())]
        )
        changes = self.value_and_gradient(start + moves)[1] - self.value_and_gradient(start)[1]
        hessian = changes[:, : len(start)]
        if not ((changes - hessian @ moves).norm(dim=0) <= 1e-8 * hessian.norm() * moves.norm(dim=0)).all():
            return None
        least, greatest = map(float, torch.linalg.eigvalsh(hessian).aminmax())
        return (max(least, 0.0), greatest) if greatest > 0 and least >= -1e-9 * greatest else None


def _python_function(
    function: Callable[..., Tensor], start: Sequence[float] | None
) -> tuple[tuple[str, ...], Callable[[Tensor], Tensor]]:
    arguments = inspect.signature(function).parameters.values()
    names = tuple(each.name for each in arguments if each.default is each.empty)
    numbered = len(names) == 1 and start is not None and len(start) > 1
    starred = any(each.kind is each.VAR_POSITIONAL for each in arguments)

    def at(point: Tensor) -> Tensor:
        value = function(point) if numbered and not starred else function(*point)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError("the function must return one number, as a tensor")
        return value.reshape(())

    def on_points(points: Tensor) -> Tensor:
        if points.shape[1] > 1:
            try:
                return torch.vmap(at, in_dims=1)(points)
            except RuntimeError:
                pass  # it branches on a value, so it has to see the points one by one
        return torch.stack([at(point) for point in points.T])

    return (tuple(f"{names[0]}{i + 1}" for i in range(len(start or ()))) if numbered else names), on_points
