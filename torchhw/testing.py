"""Check a hand-written optimizer against a rule that is known to be right.

Both are given the same parameters and gradients in a series of *situations*, and only the parameters are
compared. So it does not matter how an optimizer names or stores its state. Each situation adds one
difficulty to those before it, so the first one that fails points to the bug. A cause is named only if a
rule from `known_rules.py`, or the reference with other options, takes the same steps.
"""

import copy
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchhw.errors import InputError, describe, require_choice, require_count, require_non_negative
from torchhw.known_rules import directions
from torchhw.optim.spec import OptimizerLike, OptimizerSpec

__all__ = ["OptimizerReport", "check_optimizer"]

_LR = 0.1
_MATRIX = (3, 4)
_TINY_SCALES = np.append(10.0 ** -np.arange(1, 12), 0).reshape(_MATRIX)  # on both sides of any usual eps
_WEIGHT_SHARE = 0.01  # with the default tolerance, this allows for a weight that was rounded to float32
_TEXT_WIDTH = 100


class _Situation(NamedTuple):
    """What happens to an optimizer. The description says so to the reader of a report."""

    description: str = ""
    shapes: tuple[tuple[int, ...], ...] = (_MATRIX,)
    has_gradient: Callable[[int, int], bool] = lambda step, place: True
    tiny_gradients: bool = False
    reuses_grad: bool = False
    resumes: bool = False
    has_groups: bool = False
    decays: bool = False
    changes_options: bool = False


_SITUATIONS = {
    "one parameter": _Situation(),
    "tiny gradients": _Situation(
        "Here the gradients are near 0, where eps matters, and 0 in the second half.", tiny_gradients=True
    ),
    "a reused .grad": _Situation(
        "Here each gradient is written into the same tensor, as after zero_grad(set_to_none=False).",
        reuses_grad=True,
    ),
    "two parameters": _Situation("Here each parameter needs states of its own.", shapes=(_MATRIX, _MATRIX)),
    "other shapes": _Situation("Here the shapes are (5,), () and (2, 1, 3).", shapes=((5,), (), (2, 1, 3))),
    "a checkpoint": _Situation(
        "Halfway, a new optimizer loads the state_dict(), which has only self.state and self.param_groups.",
        resumes=True,
    ),
    "a missing gradient": _Situation(
        "Here a parameter without a gradient must keep its value, its state and its own step count.",
        shapes=(_MATRIX,) * 4,
        # The first three take turns to have none, and the last never has one.
        has_gradient=lambda step, place: place not in (step % 3, 3),
    ),
    "parameter groups": _Situation(
        f"Here parameter 1 is in a group with its own lr, {_LR / 4}.", (_MATRIX, _MATRIX), has_groups=True
    ),
    "a changing lr": _Situation(f'Here a schedule sets group["lr"] to {_LR} / k for step k.', decays=True),
    "other options": _Situation("Here both were built with other options than usual.", changes_options=True),
}


@dataclass(frozen=True, repr=False)
class OptimizerReport:
    """What `check_optimizer` found. It is true if the optimizer passed, and prints as a few sentences.

    Attributes:
        message: Those sentences: the first step and value that differ, and the cause if it is proved.
            If not, the gradients and options with which to redo the step by hand.
        situation: The name of the first situation that failed, or None.
        step: The step that failed, counted from 1, or None. It is 0 if the optimizer could not be built.
        error: The exception that the optimizer raised there, with its traceback, or None.

    Example:
        >>> import torch
        >>> from torchhw.testing import check_optimizer
        >>> report = check_optimizer(torch.optim.SGD, "momentum")  # torch's default is no momentum
        >>> report.ok, report.situation, report.step
        (False, 'one parameter', 2)
    """

    message: str
    situation: str | None = None
    step: int | None = None
    error: BaseException | None = None

    @property
    def ok(self) -> bool:
        """Whether the optimizer agreed with the reference in every situation."""
        return self.situation is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(textwrap.fill(line, _TEXT_WIDTH) for line in self.message.splitlines())


def check_optimizer(
    optimizer: OptimizerLike,
    reference: OptimizerLike,
    optimizer_options: Mapping[str, Any] | None = None,
    *,
    situations: str | Iterable[str] | None = None,
    steps: int = 20,
    tolerance: float = 1e-4,
) -> OptimizerReport:
    """Run an optimizer beside a reference, and report the first step and value at which they differ.

    Each is built as `make(params, lr=0.1)`, so its other hyperparameters have its own defaults. While the
    check runs, torch's default dtype is float64.

    Args:
        optimizer: The class to check, a `functools.partial` of one, or a function that makes an optimizer.
        reference: The rule that it should follow: a name such as "adam", or a class, ours or torch's.
        optimizer_options: More arguments for both, such as `{"betas": (0.5, 0.9)}`.
        situations: Which to run. By default all: "one parameter", "tiny gradients", "a reused .grad",
            "two parameters", "other shapes", "a checkpoint", "a missing gradient", "parameter groups",
            "a changing lr" and "other options". The report names any that had to be left out.
        steps: How many steps to take in each situation.
        tolerance: How far an element's step may be from the reference's, as a share of that element's longest
            step so far plus a hundredth of its value. The default allows for arithmetic in float32.

    Returns:
        An `OptimizerReport`. An exception or `sys.exit` in the optimizer is reported there, and not raised.

    Raises:
        InputError: If a setting is wrong, or the reference can run none of the situations.

    Example:
        >>> import torch
        >>> from torchhw.testing import check_optimizer
        >>> check_optimizer(torch.optim.Adam, "adam")
        torch.Adam agrees with adam in 10 situations of 20 steps.
        >>> check_optimizer(torch.optim.Adagrad, "adagrad", {"eps": 1e-8}).situation  # eps outside the root
        'tiny gradients'
    """
    require_count("steps", steps, 2)
    require_non_negative("tolerance", tolerance)
    names = _chosen(situations)
    checked, trusted = (OptimizerSpec.of(each, optimizer_options) for each in (optimizer, reference))
    if trusted.rule_class and "backend" not in trusted.options:
        trusted = trusted.with_options({"backend": "eager"})  # the rule itself, with nothing to compile

    left_out = {}
    for name in names:
        situation = _SITUATIONS[name]
        options = _unusual_options(checked, trusted) if situation.changes_options else {}
        expected = _run(trusted.with_options(options), situation._replace(resumes=False), steps)
        if expected.error or (situation.changes_options and not options):
            left_out[name] = (
                f'{trusted.name} cannot run "{name}": {describe(expected.error)}'
                if expected.error
                else f'{trusted.name} shares no option but lr with {checked.name}, so "{name}" was left out.'
            )
            continue
        found = _run(checked.with_options(options), situation, steps)
        if difference := _first_difference(found, expected, tolerance):
            step, at = difference
            heading = f'{checked.name} differs from {trusted.name} with "{name}", at step {step}.'
            if isinstance(at, str):
                lines = [at]
            else:
                cause = _proved_cause(found, expected, trusted, situation, tolerance)
                how = _how_it_differs(found, expected, situation, step, at)
                lines = [how, *([cause] if cause else _for_working_by_hand(found, expected, step, at))]
            error = found.error if step == len(found.points) else None
            message = "\n".join(filter(None, [heading, situation.description, *lines]))
            return OptimizerReport(message, name, step, error)
    if len(left_out) == len(names):
        raise InputError(f"the reference {left_out[names[0]]}")
    count = len(names) - len(left_out)
    heading = f"{checked.name} agrees with {trusted.name} in {count} situation{'s' * (count > 1)}"
    return OptimizerReport("\n".join([f"{heading} of {steps} steps.", *left_out.values()]))


def _chosen(situations: str | Iterable[str] | None) -> list[str]:
    """The names that were asked for, from the simplest situation on."""
    if situations is None:
        return list(_SITUATIONS)
    wanted = [situations] if isinstance(situations, str) else list(situations)
    if not wanted:
        raise InputError("situations is empty")
    for name in wanted:
        require_choice("each situation", name, _SITUATIONS)
    return [name for name in _SITUATIONS if name in wanted]


def _unusual_options(checked: OptimizerSpec, trusted: OptimizerSpec) -> dict[str, Any]:
    """Other values for the options between 0 and 1 that both leave open: 0.65 for 0.9, and 0.2 for 1e-8."""
    options: dict[str, Any] = {}
    for name, value in _run(trusted, _Situation(), 0).defaults.items():
        values = value if isinstance(value, tuple) else (value,)
        is_open = name != "lr" and checked.leaves_open(name) and trusted.leaves_open(name)
        if is_open and all(isinstance(each, float) and 0 < each < 1 for each in values):
            others = tuple(round(0.2 + each / 2, 2) for each in values)
            options[name] = others if isinstance(value, tuple) else others[0]
    return options


@dataclass
class _Run:
    """A point has all the parameters' elements in a row. There is one for the start and one for each step."""

    points: list[np.ndarray] = field(default_factory=list)
    gradients: list[np.ndarray] = field(default_factory=list)  # NaN where a parameter had none
    defaults: Mapping[str, Any] = field(default_factory=dict)
    error: BaseException | None = None  # what ended the run early
    changed_grad: int | None = None  # the first step that changed .grad
    keeps_grad: bool = False  # whether a state is the very tensor in .grad


def _run(spec: OptimizerSpec, situation: _Situation, steps: int) -> _Run:
    random, run = np.random.default_rng(0), _Run()
    params = [nn.Parameter(torch.tensor(random.uniform(-1, 1, shape))) for shape in situation.shapes]
    try:
        with _float64_by_default():
            optimizer = _build(spec, params, situation)
            run.defaults = optimizer.defaults
            run.points.append(_elements(params))
            for step in range(1, steps + 1):
                if situation.resumes and step == steps // 2 + 1:
                    saved = copy.deepcopy(optimizer.state_dict())
                    params = [nn.Parameter(param.detach().clone()) for param in params]
                    optimizer = _build(spec, params, situation)
                    optimizer.load_state_dict(saved)
                for place, param in enumerate(params):
                    gradient = _gradient(param, random, situation, is_second_half=step > steps // 2)
                    param.grad = gradient if situation.has_gradient(step, place) else None
                given = [torch.full_like(x, torch.nan) if x.grad is None else x.grad for x in params]
                run.gradients.append(_elements(given))
                optimizer.step()
                run.points.append(_elements(params))
                if not np.array_equal(_elements(given), run.gradients[-1], equal_nan=True):
                    run.changed_grad = run.changed_grad or step
                if isinstance(state := optimizer.state.get(params[0]), dict):
                    run.keeps_grad |= any(each is given[0] for each in state.values())
                if situation.decays:
                    optimizer.param_groups[0]["lr"] = _LR / (1 + step)
    except (Exception, SystemExit) as error:  # any fault of the optimizer's is a finding
        run.error = error
    return run


@contextmanager
def _float64_by_default() -> Iterator[None]:
    """A state made by `torch.zeros(shape)` then suits the parameters, as it does in a float32 model."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _build(spec: OptimizerSpec, params: list[nn.Parameter], situation: _Situation) -> Optimizer:
    groups: Any = [{"params": params[:1]}, {"params": params[1:], "lr": _LR / 4}]
    return spec.build(groups if situation.has_groups else list(params), _LR)


def _gradient(
    param: nn.Parameter, random: np.random.Generator, situation: _Situation, is_second_half: bool
) -> torch.Tensor:
    """An ordinary gradient's elements are between 0.5 and 16 in size, so that eps makes no difference."""
    shape = tuple(param.shape)
    values = random.choice([-1, 1], shape) * 2 ** random.uniform(-1, 4, shape)
    if situation.tiny_gradients:
        values = values * (0 if is_second_half else _TINY_SCALES)
    gradient = torch.tensor(values, dtype=torch.float64)
    return param.grad.copy_(gradient) if situation.reuses_grad and param.grad is not None else gradient


def _elements(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    return torch.cat([each.detach().reshape(-1) for each in tensors]).cpu().numpy()


def _first_difference(found: _Run, expected: _Run, tolerance: float) -> tuple[int, int | str] | None:
    """The first step that differs, with the place of an element that does, or else a sentence."""
    longest = np.zeros_like(expected.points[0])
    for step in range(1, len(found.points)):
        value, right_value = found.points[step], expected.points[step]
        if value.shape != right_value.shape:
            return step, "The step changed the shape of a parameter."
        with np.errstate(all="ignore"):
            move, right_move = value - found.points[step - 1], right_value - expected.points[step - 1]
            longest = np.maximum(longest, abs(right_move))
            is_close = abs(move - right_move) <= tolerance * (longest + _WEIGHT_SHARE * abs(right_value))
        if len(wrong := np.flatnonzero(~is_close & np.isfinite(right_value))):
            return step, int(wrong[0])
    if found.error:
        return len(found.points), f"It raised {describe(found.error)}"
    if found.changed_grad and not expected.changed_grad:
        return found.changed_grad, "The step changed .grad, which the caller may still need."
    return None


def _how_it_differs(found: _Run, expected: _Run, situation: _Situation, step: int, at: int) -> str:
    places = [(place, index) for place, shape in enumerate(situation.shapes) for index in np.ndindex(shape)]
    place, index = places[at]
    name = f"Element {list(index)} of parameter {place}" if index else f"Parameter {place}"
    value, right = found.points[step][at], expected.points[step][at]
    move, right_move = value - found.points[step - 1][at], right - expected.points[step - 1][at]
    moved = f"it moved by {move:.6g}, and not by {right_move:.6g}"
    return f"{name} is {value:.8g}, and should be {right:.8g}: {moved}."


def _proved_cause(
    found: _Run, expected: _Run, trusted: OptimizerSpec, situation: _Situation, tolerance: float
) -> str | None:
    """What the optimizer does instead, if that is known to give every one of its steps."""

    def reproduces(points: Iterable[np.ndarray]) -> bool:
        other = _Run(list(points))
        if len(other.points) != len(found.points) or _first_difference(_Run(found.points), other, tolerance):
            return False
        return np.array_equal(np.isfinite(other.points), np.isfinite(found.points))

    if situation.reuses_grad and found.keeps_grad:
        return "One of its states is the tensor .grad itself. Store a clone."
    own = _other_options(found, expected)
    if own and reproduces(_run(trusted.with_options(own), situation, len(expected.gradients)).points):
        return f"Its steps are the reference's with its own options, {_listed(own)}."
    if situation.changes_options and reproduces(_run(trusted, situation, len(expected.gradients)).points):
        return "Its steps are those of the default options, so it ignores the ones that it is given."
    with np.errstate(all="ignore"):
        for name, direction in directions(np.array(expected.gradients), expected.defaults):
            for lr, words in ((_LR, ""), (-_LR, ", with the sign of the step flipped")):
                if reproduces(np.vstack([expected.points[0], -lr * direction]).cumsum(axis=0)):
                    return f"Its steps are those of {name}{words}."
    return None


def _for_working_by_hand(found: _Run, expected: _Run, step: int, at: int) -> Iterator[str]:
    gradients = ", ".join(f"{row[at]:.8g}".replace("nan", "None") for row in expected.gradients[:step])
    options = {name: x for name, x in expected.defaults.items() if x and isinstance(x, float | tuple)}
    yield f"To redo it by hand: it began at {expected.points[0][at]:.8g}, and its gradients were {gradients}."
    yield f"The reference has {_listed(options)}."
    if own := _other_options(found, expected):
        yield f"The optimizer has {_listed(own)}."


def _other_options(found: _Run, expected: _Run) -> dict[str, Any]:
    numbers = {name: x for name, x in found.defaults.items() if isinstance(x, int | float | tuple)}
    return {name: x for name, x in numbers.items() if x != expected.defaults.get(name, x) and name != "lr"}


def _listed(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
