"""The runs of a trace: one for each optimizer and each combination of the values that it was given."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

from torchhw.errors import InputError, require_non_negative
from torchhw.landscape.runners import ReplayedRule, Runner, SteppedOptimizer, require_used
from torchhw.landscape.surface import Surface
from torchhw.optim.spec import OptimizerSpec

MAX_RUNS = 64  # more cannot be told apart in a picture; `sweep` is made for thousands
_MAY_BE_SEVERAL = ("lr", "momentum", "gamma", "betas", "eps", "decay")  # any other tuple is one value


class Variant(NamedTuple):
    """Everything that is needed to start one run of a trace."""

    spec: OptimizerSpec
    lr: float
    decay: float

    def runner(self, surface: Surface) -> Runner:
        """A new runner at the surface's start. Making it checks the settings."""
        settings = self.spec.settings(self.lr)
        if rule := self.spec.recorded(settings):
            return ReplayedRule(self.spec, rule, settings)
        return SteppedOptimizer(self.spec, self.lr, surface)

    def shown_settings(self, runner: Runner) -> dict[str, Any]:
        return runner.shown_settings() | ({"decay": self.decay} if self.decay else {})


def variants(
    specs: Mapping[str, OptimizerSpec],
    surface: Surface,
    lr: Any,
    decay: Any,
    hyperparameters: Mapping[str, Any],
) -> dict[str, Variant]:
    """The runs by name. If an optimizer has several, their names include the settings that differ."""
    lrs = _step_sizes(lr, list(specs), surface.lr)
    decays = {} if decay is None else {"decay": decay}
    grids = {}
    for name, spec in specs.items():
        own = {setting: given for setting, given in hyperparameters.items() if spec.leaves_open(setting)}
        settings = {"lr": lrs[name], **own, **decays}
        grids[name] = {setting: _values(setting, given) for setting, given in settings.items()}
    require_used(hyperparameters, {setting for grid in grids.values() for setting in grid})
    count = sum(math.prod(map(len, grid.values())) for grid in grids.values())
    if count > MAX_RUNS:
        raise InputError(f"these settings make {count:,} runs; the limit is {MAX_RUNS}, so use sweep")

    found = {}
    for name, grid in grids.items():
        for combination in product(*grid.values()):
            settings = dict(zip(grid, combination))
            varied = {setting: value for setting, value in settings.items() if len(grid[setting]) > 1}
            found[specs[name].name_with(varied)] = _variant(specs[name], settings)
    return found


def _variant(spec: OptimizerSpec, settings: Mapping[str, Any]) -> Variant:
    options = dict(settings)
    lr = options.pop("lr")
    has_own_decay = spec.leaves_open("decay")
    decay = 0.0 if has_own_decay else options.pop("decay", 0.0)
    if not isinstance(decay, Real):
        raise InputError(f"decay must be a number; got {decay!r}")
    require_non_negative("decay", float(decay))
    return Variant(spec.with_options(options), lr, float(decay))


def _step_sizes(lr: Any, names: list[str], default: float) -> dict[str, Any]:
    """Each optimizer's step size or sizes, whether `lr` is one for all or a dict by name."""
    if not isinstance(lr, Mapping):
        return dict.fromkeys(names, default if lr is None else lr)
    by_lower_case = {name.lower(): name for name in names}
    found = {}
    for key, value in lr.items():
        name = by_lower_case.get(str(key).lower())
        if name is None:
            raise InputError(f"lr names {key!r}, but the chosen optimizers are {', '.join(names)}")
        if name in found:
            raise InputError(f"lr names {name} twice")
        found[name] = value
    return dict.fromkeys(names, default) | found


def _values(setting: str, given: Any) -> list[Any]:
    """One value or several, in the order given and without repeats. One value of `betas` is a pair."""
    if setting not in _MAY_BE_SEVERAL:
        return [given]
    plain = _plain(given)
    if plain == ():
        raise InputError(f"{setting} is empty")
    is_list = isinstance(plain, tuple)
    is_one_pair = setting == "betas" and is_list and not isinstance(plain[0], tuple)
    if is_one_pair or not is_list:
        return [plain]
    return [value for place, value in enumerate(plain) if value not in plain[:place]]


def _plain(value: Any) -> Any:
    """Convert lists, arrays and tensors to tuples of Python numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return tuple(map(_plain, value)) if is_sequence else value
