"""The optimizers of an experiment, however they were given: a name for each, and a way to make it."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from torchhw.errors import InputError
from torchhw.optim import RuleOptimizer
from torchhw.optim.choice import optimizer_class, optimizer_name

OptimizerChoice = str | Callable[..., Optimizer]
OptimizerChoices = OptimizerChoice | Iterable[OptimizerChoice] | Mapping[str, OptimizerChoice]


def _is_ours(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, RuleOptimizer) and kind is not RuleOptimizer


class Contender(NamedTuple):
    name: str
    make: Callable[..., Optimizer]  # called as make(parameters, lr=lr)

    @classmethod
    def of(cls, choice: OptimizerChoice) -> "Contender":
        if isinstance(choice, str):
            return cls(choice.lower(), optimizer_class(choice))
        if not callable(choice):
            raise InputError(
                "an optimizer must be a name, a class or a functools.partial, since each run makes its own;"
                f" got an object of type {type(choice).__name__}"
            )
        if isinstance(choice, partial) and "lr" in choice.keywords:
            raise InputError(f"{_name_of(choice)} fixes lr, which the experiment sets; leave it out")
        return cls(_name_of(choice), choice)

    @property
    def has_back_ends(self) -> bool:
        return _is_ours(self.make.func if isinstance(self.make, partial) else self.make)

    @property
    def options(self) -> dict[str, Any]:
        """What a `partial` has set."""
        return dict(self.make.keywords) if isinstance(self.make, partial) else {}

    def on(self, model: nn.Module, lr: float, **options: Any) -> Optimizer:
        """A new optimizer of the model's trainable parameters."""
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            optimizer: object = self.make(trainable, lr=lr, **options)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot make {self.name} with lr={lr:g}: {error}") from error
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"{self.name} must give a torch.optim.Optimizer; got {type(optimizer).__name__}")
        return optimizer


def contenders_of(choices: OptimizerChoices) -> list[Contender]:
    """In the order given, each under a name of its own."""
    if isinstance(choices, Mapping):
        found = [Contender(str(name), Contender.of(choice).make) for name, choice in choices.items()]
    elif isinstance(choices, Iterable) and not isinstance(choices, str):
        found = [Contender.of(choice) for choice in choices]
    else:
        found = [Contender.of(choices)]
    if not found:
        raise InputError("optimizers is empty")
    names = [each.name for each in found]
    repeats = [names[:place].count(name) for place, name in enumerate(names)]
    return [
        Contender(f"{name} ({earlier + 1})" if earlier else name, make)
        for (name, make), earlier in zip(found, repeats)
    ]


def step_sizes_of(lrs: Any) -> list[float]:
    """One number or several, in the order given."""
    given = lrs.tolist() if hasattr(lrs, "tolist") else lrs  # an array or a tensor
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise InputError("lrs is empty")
    for lr in listed:
        if not (isinstance(lr, Real) and 0 <= float(lr) < math.inf):
            raise InputError(f"a step size must be a finite number of at least 0; got {lr!r}")
    return [float(lr) for lr in listed]


def _name_of(make: Callable[..., Optimizer]) -> str:
    """With what a `partial` has set, in brackets."""
    if isinstance(make, partial):
        options = ", ".join(f"{key}={value!r}" for key, value in make.keywords.items())
        return f"{_name_of(make.func)}({options})" if options else _name_of(make.func)
    return optimizer_name(make)
