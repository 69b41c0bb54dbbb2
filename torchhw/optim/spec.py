"""Which optimizer to run: the one parser for every function and command that makes its own optimizers.

A user may give a name such as "adam", any class of optimizer, a `functools.partial` that sets some of its
options, or a function `make(params, lr=lr)`. Each becomes an `OptimizerSpec`. Where several optimizers are
compared, `specs_of` also reads a list of these, or a dict that gives them names.
"""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchhw.errors import FallbackWarning, InputError, require_choice
from torchhw.optim.base import RuleOptimizer
from torchhw.optim.compiler.calling import RuleError, signature_of
from torchhw.optim.recorded import RecordedRule
from torchhw.optim.textbook import GD, AdaGrad, Adam, Momentum, RMSProp
from torchhw.optim.torch_optimizers import SGD, Adadelta, Adagrad, Adamax, AdamW, Lion, NAdam, RAdam, RMSprop
from torchhw.optim.whole_tensor_optimizers import LAMB, Adafactor, Muon

OPTIMIZERS: dict[str, type[RuleOptimizer]] = {
    kind.__name__.lower(): kind for kind in (GD, Momentum, AdaGrad, RMSProp, Adam)
}
_BY_NAME = OPTIMIZERS | {
    kind.__name__.lower(): kind
    for kind in (SGD, AdamW, NAdam, RAdam, Adamax, Adadelta, Lion, LAMB, Adafactor, Muon)
}
# In any other letter case, these two names mean the textbook's rules.
_BY_EXACT_NAME = {kind.__name__: kind for kind in (Adagrad, RMSprop)}

OptimizerLike: TypeAlias = "str | Callable[..., Optimizer] | OptimizerSpec"
OptimizersLike: TypeAlias = "OptimizerLike | Iterable[OptimizerLike] | Mapping[str, OptimizerLike]"


@dataclass(frozen=True)
class OptimizerSpec:
    """How to make an optimizer, given its parameters and its step size.

    Attributes:
        make: A class of optimizer, or a function that returns an optimizer.
        options: Its other keyword arguments.
        name: What results call it, such as "adam" or "torch.SGD(momentum=0.9)".
    """

    make: Callable[..., Optimizer]
    options: Mapping[str, Any]
    name: str
    # Specs that are derived from this one share the set, so that a hundred runs give a warning only once.
    _warnings_given: set[str] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def of(cls, optimizer: OptimizerLike, options: Mapping[str, Any] | None = None) -> "OptimizerSpec":
        """Read one optimizer as the user gave it, together with any `optimizer_options`."""
        spec = optimizer if isinstance(optimizer, OptimizerSpec) else cls._parse(optimizer)
        options = options or {}
        if "lr" in options:
            raise InputError("optimizer_options fixes lr, which is an argument of its own; leave it out")
        if twice := sorted(options.keys() & spec.options.keys()):
            raise InputError(f"{spec.name} already sets {', '.join(twice)}; give each option only once")
        return spec.with_options(options)

    @classmethod
    def _parse(cls, optimizer: object) -> "OptimizerSpec":
        if isinstance(optimizer, str) and optimizer in _BY_EXACT_NAME:
            optimizer = _BY_EXACT_NAME[optimizer]
        elif isinstance(optimizer, str):
            require_choice("optimizer", optimizer.lower(), _BY_NAME)
            optimizer = _BY_NAME[optimizer.lower()]
        if not callable(optimizer):
            raise InputError(
                "an optimizer must be a name, a class or a functools.partial, since each run makes its own;"
                f" got an object of type {type(optimizer).__name__}"
            )
        make: Callable[..., Optimizer] = optimizer
        options = {}
        if isinstance(optimizer, partial):
            options = dict(optimizer.keywords)
            make = partial(optimizer.func, *optimizer.args) if optimizer.args else optimizer.func
        name = _with_brackets(_name_of(make), options)
        if "lr" in options:
            raise InputError(f"{name} fixes lr, which is an argument of its own; leave it out")
        return cls(make, options, name)

    def with_options(self, options: Mapping[str, Any]) -> "OptimizerSpec":
        """The same optimizer under the same name, with these options added or replaced."""
        return replace(self, options={**self.options, **options})

    def name_with(self, varied: Mapping[str, Any]) -> str:
        """The name of one of this optimizer's runs, such as "gd(lr=0.01)"."""
        base = _name_of(self.make)
        if self.name == _with_brackets(base, self.options):
            return _with_brackets(base, {**self.options, **varied})
        return _with_brackets(self.name, varied)

    @property
    def label(self) -> str:
        """The name of its class, such as "Adam" or "torch.Adam"."""
        return self.rule_class.__name__ if self.rule_class else _name_of(self.make)

    @property
    def rule_class(self) -> type[RuleOptimizer] | None:
        """Its class, if that is a subclass of `RuleOptimizer`. Only those have rules and back ends."""
        return self.make if isinstance(self.make, type) and issubclass(self.make, RuleOptimizer) else None

    @property
    def hyperparameters(self) -> Collection[str]:
        """The names of the options that it takes."""
        if self.rule_class:
            return dict.fromkeys([*signature_of(self.rule_class.rule).hyperparameters, "weight_decay"]).keys()
        return inspect.signature(self.make).parameters.keys()

    def leaves_open(self, name: str) -> bool:
        """Whether it takes this hyperparameter and has not been given a value for it."""
        return name in self.hyperparameters and name not in self.options

    def build(self, params: Iterable[Tensor] | nn.Module, lr: float) -> Optimizer:
        """A new optimizer of these parameters, or of a module's trainable ones, which Muon sorts itself."""
        if isinstance(params, nn.Module) and not (self.rule_class and issubclass(self.rule_class, Muon)):
            params = [param for param in params.parameters() if param.requires_grad]
        try:
            with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
                optimizer: object = self.make(params, lr=lr, **self.options)
        except (InputError, RuleError):
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot make {self.name} with lr={lr}: {error}") from error
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"{self.name} must give a torch.optim.Optimizer; got {type(optimizer).__name__}")
        for warning in caught or ():
            if str(warning.message) not in self._warnings_given:
                self._warnings_given.add(str(warning.message))
                warnings.warn(warning.message, stacklevel=2)
        return optimizer

    def settings(self, lr: float) -> dict[str, Any]:
        """All its options, checked and with the defaults filled in, as a trial optimizer reports them."""
        optimizer = self.build([torch.zeros(1, device="cpu", requires_grad=True)], lr)
        require_no_average(optimizer)
        return {"lr": lr, **self.options, **optimizer.defaults}

    def recorded(self, settings: Mapping[str, Any]) -> RecordedRule | None:
        """Its rule under these settings, which callers can replay or compile.

        It is None for an optimizer that has to be built and stepped: one without an elementwise rule that can
        be recorded, and one for which the user has chosen a back end or fewer bits.
        """
        is_usual = self.options.get("backend", "auto") == "auto" and settings.get("state_bits") in (None, 32)
        return RecordedRule.of(self.rule_class, settings) if self.rule_class and is_usual else None


def specs_of(optimizers: "OptimizersLike | None") -> list[OptimizerSpec]:
    """Read one optimizer or several, in the order given. None means the five of the textbook.

    Their names are distinct: a second "adam" is called "adam (2)".
    """
    if optimizers is None:
        optimizers = list(OPTIMIZERS)
    if isinstance(optimizers, Mapping):
        specs = [replace(OptimizerSpec.of(each), name=str(name)) for name, each in optimizers.items()]
    elif isinstance(optimizers, Iterable) and not isinstance(optimizers, str):
        specs = [OptimizerSpec.of(each) for each in optimizers]
    else:
        specs = [OptimizerSpec.of(optimizers)]
    if not specs:
        raise InputError("optimizers is empty")
    seen: Counter[str] = Counter()
    for place, spec in enumerate(specs):
        seen[spec.name] += 1
        if seen[spec.name] > 1:
            specs[place] = replace(spec, name=f"{spec.name} ({seen[spec.name]})")
    return specs


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` must be given a function that computes the loss again, as that of L-BFGS must."""
    return _requires_closure(type(optimizer).step)


@lru_cache(maxsize=64)  # reading a signature takes longer than a small step
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def require_no_average(optimizer: Optimizer) -> None:
    """Refuse `ema` in a function that returns the trained weights, and so never reads their average."""
    if isinstance(optimizer, RuleOptimizer) and optimizer._stepper.averaging([optimizer.defaults]):
        raise InputError("ema would go unused: only a loop of your own can ask the optimizer for its average")


def _name_of(make: object) -> str:
    """Our optimizers are in lower case, as users ask for them. torch's have a prefix, to tell them apart."""
    if isinstance(make, partial):
        return _name_of(make.func)
    name: str = getattr(make, "__name__", type(make).__name__)
    if isinstance(make, type) and issubclass(make, RuleOptimizer):
        return name if make in (Adagrad, RMSprop) else name.lower()  # the textbook's have those names
    return f"torch.{name}" if getattr(make, "__module__", "").startswith("torch.optim") else name


def _with_brackets(name: str, options: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return f"{name}({listed})" if listed else name
