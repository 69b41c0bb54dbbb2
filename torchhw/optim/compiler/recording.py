"""Turning a rule into the program that the back ends run.

The rule is called on symbols, which gives the graph of what it did. Every kernel is written from that graph.
(Compiling the function itself would turn float32 arithmetic into float64, and serve only one back end.)

A recording is used only if it passes the trials of trials.py, and only for as long as the variables that the
rule reads from outside leave it the same. Otherwise the program is one that calls the rule.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchhw.errors import FallbackWarning, InputError, describe
from torchhw.optim.compiler import graph, trials
from torchhw.optim.compiler.calling import Rule, RuleCall, RuleError, form_of, plain, signature_of
from torchhw.optim.compiler.graph import (
    ANY_SHAPE,
    COLUMNS,
    ONE,
    ROWS,
    STEPS_TAKEN,
    G,
    K,
    Level,
    Node,
    Program,
    X,
)
from torchhw.optim.compiler.outside import (
    is_constant,
    is_from_a_library,
    outside_values,
    undoing_random_draws,
)
from torchhw.optim.compiler.rounding_trials import RoundingTrials
from torchhw.optim.compiler.shared_options import (
    HALF_PRECISION,
    SharedOptions,
    with_narrow_states,
    with_shared_options,
)
from torchhw.optim.compiler.stand_ins import (
    real_shape,
    sample_values,
    shape_of,
    stand_in_for,
    state_dtype,
    trial_shape,
)
from torchhw.optim.compiler.symbols import CannotRecord, Option, ParameterForm, Symbol, node_of, recorded_form

Group = Mapping[str, Any]
_VECTOR = torch.zeros(2, dtype=torch.float64, device="cpu")
_checked: set[tuple[Rule, Program, Any]] = set()  # the recordings that have passed in this process


class KeptStates(NamedTuple):
    """The states that a rule keeps for one parameter."""

    states: tuple[Node | None, ...]  # in the rule's order; None for one that is not kept
    needs_k: bool
    starts_at_zero: bool


class Rounding(NamedTuple):
    """What storing a rule's states in fewer bits would do."""

    # Each state that may have fewer bits, its place among the rule's states, and whether it is a divisor.
    narrow_states: tuple[tuple[Node, int, bool], ...]
    too_sensitive: list[str]  # the names of those in which a rounding error can make a step NaN or huge


@dataclass
class Recording:
    """A program, and the cases in which it holds."""

    settings: Group  # the hyperparameters with which it was recorded
    kept: KeptStates
    form: ParameterForm
    # The hyperparameters that the rule used in an `if`, and whether each was true.
    branches: dict[str, bool] = field(default_factory=dict)
    program: Program = field(init=False)
    obstacle: str = ""  # why the rule could not be recorded, if it could not
    rounding: Rounding | None = None  # found when it is first needed

    def holds_for(self, other: "Recording") -> bool:
        return (
            self.kept == other.kept
            and all(form_of(value) == form_of(other.settings[x]) for x, value in self.settings.items())
            and all(bool(other.settings[name]) == was for name, was in self.branches.items())
            and (not self.form.was_asked or replace(other.form, was_asked=True) == self.form)
        )


class Recorder:
    """One optimizer's programs for its rule: one for each way through the rule's branches."""

    def __init__(self, kind: Any, eager: bool = False) -> None:
        """`kind` is a subclass of `RuleOptimizer`. With `eager` the rule never sees a symbol."""
        self.kind, self.rule, self.signature, self.eager = kind, kind.rule, signature_of(kind.rule), eager
        own_names = self.signature.states
        if kind.state_names and len(kind.state_names) != len(own_names):
            raise RuleError(f"state_names must have one name for each of the rule's {len(own_names)} states")
        if unknown := kind.number_states.keys() - set(own_names):
            raise RuleError(f"number_states names {', '.join(unknown)}, which is not a state of the rule")
        self.states = {
            name: graph.scalar_state(key, kind.number_states[name])
            if name in kind.number_states
            else graph.state(key)
            for name, key in zip(own_names, kind.state_names or own_names)
        }
        self._is_ours = is_from_a_library(self.rule)
        self.call = RuleCall(self.rule, copies=not self._is_ours)
        self.outside_values = [] if eager else list(outside_values(self.rule, set()))
        self._recordings: list[Recording] = []
        self._obstacle = ""  # set once the rule can no longer be recorded at all
        self._has_warned = False

    def recording(self, group: Group, param: Tensor = _VECTOR) -> Recording:
        """The recording that holds for a group's hyperparameters, and a parameter of this shape and dtype."""
        settings = {name: plain(group[name]) for name in self.signature.hyperparameters}
        form = ParameterForm(len(real_shape(param)), state_dtype(param.dtype).to_real())
        new = Recording(settings, self._kept_states(settings, param), form, obstacle=self._obstacle)
        if known := next((each for each in self._recordings if each.holds_for(new)), None):
            return known
        if not (self.eager or new.obstacle):
            try:
                new.program = self._checked_program(new)
            except CannotRecord as error:
                new.obstacle = str(error)
        if self.eager or new.obstacle:
            new.program = self._calling_program(new.kept)
        self._recordings.append(new)
        return new

    def program(self, group: Group, param: Tensor) -> Program:
        """The recording for a parameter, with its states in as many bits as the group asks for.

        By default that is 16 for half-precision weights, if the rule can bear it, and otherwise 32.
        """
        recording = self.recording(group, param)
        asked = None if "state_bits" in self.signature.hyperparameters else group.get("state_bits")
        is_half = param.dtype in HALF_PRECISION
        if asked == 32 or not (asked or is_half):
            return recording.program
        recording.rounding = rounding = recording.rounding or self._rounding(recording, param)
        if not rounding.too_sensitive:
            return with_narrow_states(recording.program, int(asked or 16), rounding.narrow_states, is_half)
        if asked:
            raise InputError(
                f"{self.kind.__name__} needs state_bits=32 with these options: a rounding error in "
                f"{' or '.join(rounding.too_sensitive)} can make a step NaN or huge, as when a rule divides "
                "by a difference or takes its root"
            )
        return recording.program

    def step_program(self, group: Group, param: Tensor) -> Program:
        """The program of a whole step, which is `program` with the group's shared options around it."""
        shared = SharedOptions.of(group, self.signature.hyperparameters)
        return with_shared_options(self.program(group, param), shared, param.dtype.to_real())

    def starts(self, settings: Group, x: Tensor) -> dict[str, Tensor | None]:
        """What `initial_states` gives, by the rule's names for its states."""
        try:
            starts = dict(
                self.kind.initial_states(
                    x, **{name: settings[name] for name in self.signature.hyperparameters}
                )
            )
        except Exception as error:
            raise RuleError(f"initial_states fails: {describe(error)}") from error
        if unknown := starts.keys() - {*self.states, "k"} | starts.keys() & self.kind.number_states.keys():
            raise RuleError(
                f"initial_states names {', '.join(unknown)}, which is no tensor state of the rule"
            )
        return starts

    def starts_by_key(
        self, settings: Group, param: Tensor, weights: Callable[[], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The states that do not start as zeros like x, by their keys in the optimizer's state.

        `weights` makes a copy of the parameter, which is large. So it is called only if a start may need it,
        and none of ours does.
        """
        starts = self.starts(settings, stand_in_for(param))
        has_any = any(start is not None for start in starts.values())
        if weights and has_any and not is_from_a_library(self.kind.initial_states):
            starts = self.starts(settings, weights())
        return {self.states[name].name: start for name, start in starts.items() if start is not None}

    def try_on(self, group: Group) -> None:
        """Record the rule for a group. Raise an error if it cannot step tensors like the group's."""
        # Try the smallest parameter, but avoid one of a single element, since `if g > 0` would work on that.
        trained = [param for param in group["params"] if param.requires_grad] or group["params"]
        param = min(trained, key=lambda param: (param.numel() < 2, param.numel()), default=None)
        if param is None:
            return
        if (recording := self.recording(group, param)).obstacle:
            x, g = (sample_values(param, seed) for seed in range(2))
            with undoing_random_draws(), torch.no_grad():
                self.call([x, g, *self._first_states(group, x), 1], group)
            self.warn_of(recording)
        self.program(group, param)  # which refuses fewer bits than the rule needs

    def is_outdated(self) -> bool:
        """Whether something outside the rule has changed what it does. From then on the rule is called."""
        if all(read() is value and is_constant(value) for read, value in self.outside_values):
            return False
        self.outside_values = list(outside_values(self.rule, set()))
        with suppress(CannotRecord):
            if all(each.obstacle or self._record(each) == each.program for each in self._recordings):
                return False
        self._obstacle = "it reads a variable from outside itself, which has changed"
        self._recordings, self.outside_values = [], []
        return True

    def warn_of(self, recording: Recording) -> None:
        """Say why the rule could not be recorded, if so, but only once for an optimizer."""
        if recording.obstacle and not self._has_warned:
            self._has_warned = True
            slower = f"{self.signature.name} is called on tensors at every step, which is slower"
            message = f'{slower}: {recording.obstacle}. With backend="eager" there is no warning.'
            warnings.warn(message, FallbackWarning, stacklevel=5)

    def _kept_states(self, settings: Group, param: Tensor) -> KeptStates:
        shape = real_shape(param)
        starts = self.starts(settings, stand_in_for(param))

        def kept(node: Node, start: Tensor | None) -> Node | None:
            if start is None or start.shape == shape:
                return None if start is None else node
            forms = [
                graph.reduced_state(node.name, axes) for axes in (0, *[ROWS, COLUMNS] * (len(shape) > 1))
            ]
            alike = (each for each in forms if shape_of(each, shape) == start.shape)
            return next(alike, graph.reduced_state(node.name, ANY_SHAPE))

        states = tuple(
            kept(node, starts[name]) if name in starts else node for name, node in self.states.items()
        )
        return KeptStates(states, "k" not in starts, all(start is None for start in starts.values()))

    def _first_states(self, settings: Group, x: Tensor) -> list[Any]:
        usual = {
            name: node.value if node.op == "scalar_state" else torch.zeros_like(x)
            for name, node in self.states.items()
        }
        starts = usual | self.starts(settings, x)
        return [start.to(x) if isinstance(start, Tensor) else start for start in map(starts.get, self.states)]

    def _rounding(self, recording: Recording, param: Tensor) -> Rounding:
        states = {
            place: node
            for place, node in enumerate(recording.kept.states)
            if node and node in recording.program.states and node.level == Level.ELEMENT
        }

        def tried_on(like: Tensor) -> Rounding:
            ask = RoundingTrials(self.call, self._first_states, like, recording.settings, recording.branches)
            narrow = {place: node for place, node in states.items() if not ask.holds_weights(place)}
            return Rounding(
                tuple((node, place, ask.is_divisor(place)) for place, node in narrow.items()),
                [node.name for place, node in narrow.items() if ask.is_too_sensitive(place)],
            )

        if not states:
            return Rounding((), [])
        with undoing_random_draws(), torch.no_grad():
            try:
                return tried_on(torch.empty(trial_shape(param.dim() or 1, columns=512), device="cpu"))
            except RuleError:  # the rule works only on the shape of its own parameter
                return tried_on(param)

    def _calling_program(self, kept: KeptStates) -> Program:
        counts_steps = (self.signature.takes_k and kept.needs_k) or self.kind._always_counts_steps
        olds = [X, *kept.states]
        operands = [X, G, *(node or graph.NOTHING for node in kept.states), K if counts_steps else ONE]
        news = graph.call(self.call, operands, [(old or X).level for old in olds])
        updates = [(old, new) for old, new in zip(olds, news) if old]
        return Program((*updates, *([(STEPS_TAKEN, K)] if counts_steps else [])))

    def _checked_program(self, recording: Recording) -> Program:
        if self._is_ours:  # it draws nothing, and reading the generators' states takes longer than recording
            program = self._record(recording)
        else:
            with undoing_random_draws() as has_drawn:
                program = self._record(recording)
                if has_drawn():
                    raise CannotRecord("it draws random numbers")
        form = recording.form if recording.form.was_asked else ParameterForm(1, torch.float64)
        key = self.rule, program, (form.dtype, *map(form_of, recording.settings.values()))
        if key not in _checked:
            states = recording.kept.states
            trials.check_recording(program, self.call, states, form, recording.settings, recording.branches)
            _checked.add(key)
        return program

    def _record(self, recording: Recording) -> Program:
        states = recording.kept.states
        if any(node and node.axes == ANY_SHAPE for node in states):
            raise CannotRecord("a state has a shape of its own")
        recording.form.was_asked |= any(node and node.level == Level.REDUCED for node in states)
        named = {name: _stand_in(recording, name) for name in recording.settings}
        if self.signature.takes_k:
            named["k"] = Symbol(K)
        token = recorded_form.set(recording.form)
        try:
            returned = self.rule(Symbol(X), Symbol(G), *(node and Symbol(node) for node in states), **named)
        except CannotRecord:
            raise
        except Exception as error:
            raise CannotRecord(f"it cannot be recorded ({describe(error)})") from error
        finally:
            recorded_form.reset(token)

        results = returned if isinstance(returned, (tuple, list)) else [returned]
        if len(results) != 1 + len(states) or node_of(results[0]).level != Level.ELEMENT:
            raise CannotRecord("it does not return a new x and new states")
        updates = [(old, node_of(new)) for old, new in zip([X, *states], results) if old]
        if any(old.level < new.level for old, new in updates):
            raise CannotRecord("a state gets more values than it holds")
        needed = [X, STEPS_TAKEN] if self.kind._always_counts_steps else [X]
        program = _without_idle_states([*updates, (STEPS_TAKEN, K)], needed)
        return replace(program, ndim=recording.form.ndim) if recording.form.was_asked else program


def _stand_in(recording: Recording, name: str) -> Any:
    """What the rule gets for a hyperparameter. Whatever it learns of the value is noted in `branches`."""
    value = recording.settings[name]

    def is_true() -> bool:
        return recording.branches.setdefault(name, bool(value))

    def is_fixed(part: Any) -> bool:
        return part is None or isinstance(part, str)

    if isinstance(value, tuple):
        return tuple(
            x if is_fixed(x) else Symbol(graph.setting(name, index)) for index, x in enumerate(value)
        )
    if isinstance(value, bool):
        return is_true()
    return value if is_fixed(value) else Option(graph.setting(name), is_true)


def _without_idle_states(updates: list[tuple[Node, Node]], needed: list[Node]) -> Program:
    """A state that an option has switched off takes no memory, and steps are counted only if `k` is used."""
    changed = {old: new for old, new in updates if new is not old and old is not STEPS_TAKEN}
    in_use = {*needed, *changed, *graph.in_order(changed.values())}
    return Program(tuple((old, new) for old, new in updates if old in in_use))
