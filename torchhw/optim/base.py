"""The base class that turns an update rule into a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from torchhw.errors import InputError
from torchhw.optim import checkpoints, options
from torchhw.optim.averaging import averages_of, holding
from torchhw.optim.compiler.calling import Rule, plain, signature_of
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.compiler.shared_options import SHARED_DEFAULTS
from torchhw.optim.engine.backends import require_backend
from torchhw.optim.explaining import explanation
from torchhw.optim.in_backward import BackwardPass, Block, has_nothing_left, params_of
from torchhw.optim.stepping import Stepper, require_whole_gradient
from torchhw.optim.used_gradient import clear_used
from torchhw.runtime import torch_private
from torchhw.runtime.torch_private import optimizer_method


class RuleOptimizer(Optimizer):
    """An optimizer made from one function of tensors.

    A subclass sets `rule` to a function `rule(x, g, *states, *, k, lr, **hyperparameters)` that returns the
    new `x` and the new states. States start at zero, and `k`, which is optional, counts the parameter's own
    updates from 1. An elementwise rule runs as one fused pass on the CPU and on a GPU. On the CPU, so does
    what lies between norms, sums, means and extremes. Any other rule is called on each parameter at every
    step, with one `FallbackWarning` that says why.

    Args:
        params: The tensors to optimize, or groups of them with options of their own, as in torch.
        lr: The step size: a number or a tensor of one. By default the rule's own.
        weight_decay: Adds `weight_decay * x` to the gradient, unless the rule names it and applies it itself.
        maximize: Step uphill.
        max_grad_norm: Multiplies every gradient by `min(1, max_grad_norm / (norm + 1e-6))`, with the 2-norm
            over all groups and shards. It equals `clip_grad_norm_`, but leaves `.grad` as it was.
        ema: Keeps an average of the weights with this decay, for `averaged`. It is x after the first step,
            and `ema * average + (1 - ema) * x` after each later one.
        lazy: With a sparse gradient, update only the rows that it has; the others stand still.
        state_bits: 32, 16 or 8: the bits in which each element of a state is stored. Below 32, the states and
            any half-precision weights are rounded stochastically. By default it is 16 for such weights,
            unless the rule cannot bear that or a loaded checkpoint has 32, and 32 for any others.
        backend: "auto" is a compiled loop on the CPU and a Triton kernel on a GPU. "eager" calls the rule
            itself at every step, so that a breakpoint in it stops there. "tensor" uses torch's operations on
            lists of tensors. "triton" asks for the kernel, and runs CPU tensors under Triton's interpreter.
        foreach, fused: Accepted for scripts written for torch. They change no result, here or there.
        **hyperparameters: The rule's other arguments. Their defaults are those in its signature.

    Attributes:
        state_names: The keys of the rule's states in `state` and in checkpoints; by default its own names.
        number_states: Those of the rule's states that are one number for each parameter, with their starts.
        averaged_weights: For a rule that has weights of its own for evaluation, a static method
            `averaged_weights(x, *states, **hyperparameters)`. `averaged` puts its result in place.
        ranges: The range of each hyperparameter that has one.
        torch_options: What torch's optimizer for the same rule needs to find in a checkpoint's groups.

    Raises:
        RuleError: If the rule has the wrong signature, or fails on tensors.
        InputError: If an option is out of range, or is one that the rule would not honour. Also if
            `state_bits` is below 32, and a rounding error in a state could make a step NaN or huge.

    Example:
        >>> import torch
        >>> from torchhw.optim import RuleOptimizer
        >>> class SignGD(RuleOptimizer):
        ...     @staticmethod
        ...     def rule(x, g, *, lr=0.25):
        ...         return x - lr * torch.sign(g)
        >>> x = torch.ones(2)
        >>> x.grad = torch.tensor([300.0, -0.002])
        >>> SignGD([x]).step()
        >>> x.tolist()
        [0.75, 1.25]
    """

    rule: ClassVar[Rule]
    state_names: ClassVar[tuple[str, ...]] = ()
    number_states: ClassVar[Mapping[str, float]] = {}
    averaged_weights: ClassVar[Callable[..., Tensor] | None] = None
    ranges: ClassVar[Mapping[str, options.Range]] = options.USUAL_RANGES
    torch_options: ClassVar[Mapping[str, Any]] = {}
    _checkpoints_count_steps: ClassVar[bool] = True
    _always_counts_steps: ClassVar[bool] = False
    # The options that torch's class of the same name lacks, and their usual values.
    _beyond_torch: ClassVar[Mapping[str, Any]] = {}

    _blocks_since_step = 0  # those of `step_in_backward`, since the last call of `step` from outside one
    _holds_average = False
    _is_under_way = False  # whether it has taken a real step, or loaded the states of one
    _is_template = False  # for a distributed checkpoint: see checkpoints.py

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        constructor: Any = vars(cls).get("__init__")
        if (
            constructor
            and getattr(constructor, "__annotations__", {}).get("shared") == Unpack[options.Shared]
        ):
            constructor.__signature__ = options.with_shared_spelt_out(constructor)  # for `help`

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        *,
        weight_decay: float | None = None,
        maximize: bool | None = None,
        max_grad_norm: float | None = None,
        ema: float | None = None,
        lazy: bool | None = None,
        state_bits: int | None = None,
        backend: str = "auto",
        foreach: bool | None = None,
        fused: bool | None = None,
        **hyperparameters: Any,
    ) -> None:
        require_backend(backend)
        shared = {"weight_decay": weight_decay, "maximize": maximize, "max_grad_norm": max_grad_norm}
        shared |= {"ema": ema, "lazy": lazy, "state_bits": state_bits}
        given = {name: value for name, value in {"lr": lr, **shared}.items() if value is not None}
        defaults = self._defaults_with(given | hyperparameters)
        self.check(defaults)
        self._stepper = Stepper(type(self), backend)
        super().__init__(params, defaults)

    @classmethod
    def _defaults_with(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        signature = signature_of(cls.rule)
        known = {*SHARED_DEFAULTS, *signature.hyperparameters}
        if unknown := given.keys() - known - options.TORCH_OPTIONS:
            raise TypeError(f"{cls.__name__} has no hyperparameter {', '.join(sorted(unknown))}")
        options.require_honoured(given, known, cls.__name__, is_new=True)
        defaults = {**SHARED_DEFAULTS, **signature.defaults, **given}
        if missing := [name for name in signature.hyperparameters if name not in defaults]:
            raise TypeError(f"{cls.__name__} needs a value for {', '.join(missing)}")
        return {name: plain(value) for name, value in defaults.items() if name in known}

    @classmethod
    def check(cls, group: Mapping[str, Any]) -> None:
        """Raise InputError for an option that is out of range or not honoured. A subclass may add checks.

        Args:
            group: A parameter group, with the defaults filled in.
        """
        signature = signature_of(cls.rule)
        own = signature.hyperparameters
        options.require_honoured(group, own, cls.__name__)
        for name in own:
            options.require_numbers(
                name, group[name], options.range_in(group, name, cls.ranges), signature.defaults.get(name, 0)
            )
        options.require_shared_ranges(group, own)

    @staticmethod
    def initial_states(x: Tensor, **settings: Any) -> Mapping[str, Tensor | None]:
        """Override this for states that do not start as zeros in the shape of `x`.

        It returns their starts by name. A state may have any shape, such as one number for each row. One that
        is None is not kept for this parameter, and the rule gets None for it. `"k": None` says the same of
        the count of steps.

        Args:
            x: The parameter, as the rule gets it.
            **settings: The hyperparameters.
        """
        return {}

    @staticmethod
    def effective_lr(*states: Tensor, **settings: Any) -> Tensor | float | None:
        """Override this to tell `trace` the factor on the gradient. By default it is read off the rule.

        Args:
            *states: The rule's states after a step.
            **settings: The hyperparameters, and `k`.
        """
        return None

    @property
    def backend(self) -> str:
        """The name of the back end that was asked for."""
        return self._stepper.backend

    @property
    def has_average(self) -> bool:
        """Whether `averaged` can be used: a group has `ema`, or the rule has `averaged_weights`."""
        return bool(type(self).averaged_weights or self._stepper.averaging(self.param_groups))

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on its device. None without `max_grad_norm`."""
        return self._stepper.grad_norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: Computes the loss and its gradients first, if given.

        Returns:
            What `closure` returns.
        """
        loss = None
        if closure is not None:
            if isinstance(closure, BackwardPass):
                return self._step(closure)
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            self._step_outside_graph()
        else:
            self._step()
        return loss

    def _step(self, backward: BackwardPass | None = None) -> None:
        if self._holds_average:
            raise InputError("the parameters hold their average: step outside averaged()")
        if blocks := self._blocks_since_step:
            self._blocks_since_step = 0
            if has_nothing_left(self.param_groups, blocks):
                return None
            clear_used(params_of(self.param_groups))
        if self._is_under_way and backward is None:
            return self._stepper.step(self.param_groups, self.state)
        self._undo_template()
        if backward:
            self._is_under_way = True
            return backward.step(self._stepper, self.param_groups, self.state)
        self._stepper.step(self.param_groups, self.state)
        self._is_template = checkpoints.is_dummy_step(self.param_groups)
        self._is_under_way = not self._is_template
        if self._is_template:
            checkpoints.make_template(self.state)

    def _undo_template(self) -> None:
        if self._is_template:
            checkpoints.undo_template(self.state)
            self._is_template = False

    # If torch.compile traced the step, it would compile again for each new step size.
    _step_outside_graph = torch_private.uncompiled(_step)

    def step_in_backward(self) -> AbstractContextManager[None]:
        """The backward pass inside this block steps each parameter as soon as its gradient is complete.

        That gradient is then freed, so the model's gradients are never in memory all at once. The block takes
        the place of `step` and `zero_grad`, and gives their result. To accumulate gradients, put only the
        last backward pass inside it. A framework's own `step()` after the block does nothing.

        Raises:
            InputError: With `max_grad_norm`; from `step()` after several blocks; and from whatever computes
                with a freed gradient, such as clipping, a `GradScaler` or DDP.

        Example:
            >>> import torch
            >>> from torchhw.optim import GD
            >>> x = torch.ones(1, requires_grad=True)
            >>> optimizer = GD([x], lr=0.25)
            >>> with optimizer.step_in_backward():
            ...     (x**2).backward()
            >>> x.item(), x.grad
            (0.5, UsedGradient(shape=(1,)))
        """
        return Block(self)

    def explain(self) -> str:
        """How each group is stepped and why, the bytes that it takes for each weight, and the generated code.

        Example:
            >>> import torch
            >>> from torchhw.optim import Momentum
            >>> print(Momentum([torch.zeros(1000)], lr=0.1).explain())
            Group 0: 1,000 weights of float32 on cpu
              runs as a compiled loop
              takes 12 bytes for each weight: weight 4, gradient 4, momentum_buffer 4
            ...
        """
        choices = list(map(self._choice_for, self.param_groups))
        return explanation(self.param_groups, choices, self._stepper.recorder, self.backend)

    def _choice_for(self, group: Mapping[str, Any]) -> str:
        """For `explain`: the rule that the group follows, if the optimizer has several."""
        return ""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients.

        Args:
            set_to_none: Drop them, so that a parameter without a new one is skipped. Otherwise zero them.
        """
        # If torch.compile traced the loop below, it would compile again for each new step size.
        if torch.compiler.is_compiling() or not set_to_none or torch_private.may_be_profiling():
            optimizer_method("zero_grad")(self, set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this block the parameters hold their average. Afterwards they are exactly as before.

        A model's `state_dict()` that is taken inside keeps the average, even if it is written out later.

        Raises:
            InputError: If no group has `ema`. So do a step inside the block, and saving or loading the
                optimizer there: a run would resume from the average, not from the weights that it trained.

        Example:
            >>> import torch
            >>> from torchhw.optim import GD
            >>> x = torch.zeros(1)
            >>> optimizer = GD([x], lr=1.0, ema=0.75)
            >>> for _ in range(2):
            ...     x.grad = torch.ones(1)
            ...     optimizer.step()
            >>> with optimizer.averaged():
            ...     x.item()
            -1.25
            >>> x.item()
            -2.0
        """
        if not self.has_average:
            raise InputError("there is no average: give the optimizer ema, such as ema=0.999")
        self._undo_template()
        held_before = self._holds_average
        with (
            nullcontext()
            if held_before
            else holding(averages_of(self._stepper, self.param_groups, self.state))
        ):
            self._holds_average = True
            try:
                yield
            finally:
                self._holds_average = held_before

    def _require_trained_weights(self) -> None:
        if self._holds_average:
            raise InputError(
                "the parameters hold their average, from which training cannot resume: save or load the "
                "optimizer outside averaged(), and only the model inside it"
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, for instance those of a layer that was frozen until now.

        Args:
            param_group: `"params"`, and any options that differ from the optimizer's.
        """
        if isinstance(param_group, dict):
            param_group |= {name: plain(x) for name, x in param_group.items() if name in self.defaults}
            options.require_honoured(
                param_group,
                self._stepper.recorder.signature.hyperparameters,
                type(self).__name__,
                is_new=True,
            )
            self.check(self.defaults | param_group)
        optimizer_method("add_param_group")(self, param_group)
        try:
            self._check_parameters(param_group)
        except Exception:
            self.param_groups.pop()
            raise

    def _check_parameters(self, group: Mapping[str, Any]) -> None:
        """Refuse now what would fail or go wrong in the first step."""
        if self._stepper.clips([group]):
            require_whole_gradient(group["params"])
        if group["state_bits"] == 8 and any(map(torch_private.is_flat_shard, group["params"])):
            raise InputError("the first FSDP cannot save states of 8 bits; use FSDP2, or state_bits=16")
        self._stepper.recorder.try_on(group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, from which torch's optimizer for the same rule can go on too."""
        self._require_trained_weights()
        numbers = [node.name for node in self._stepper.recorder.states.values() if node.op == "scalar_state"]

        def write(_: Optimizer, saved: dict[str, Any]) -> None:
            for place, (own, group) in enumerate(zip(self.param_groups, saved["param_groups"])):
                saved["param_groups"][place] = checkpoints.written_group(
                    group, self._beyond_torch, self.torch_options
                )
                for param, key in zip(own["params"], group["params"]):
                    if key in saved["state"]:
                        saved["state"][key] = checkpoints.written_state(
                            saved["state"][key], param, ["step", *numbers]
                        )

        with self.register_state_dict_post_hook(write, prepend=True):
            saved: dict[str, Any] = optimizer_method("state_dict")(self)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a checkpoint. On an error nothing changes.

        Args:
            state_dict: From this class, or from torch's optimizer for the same rule. If both it and this
                optimizer have named parameters, they are matched by name.

        Raises:
            InputError: If it was written for another rule, or for parameters of other shapes.
        """
        self._require_trained_weights()
        states: dict[Tensor, dict[str, Any]] = {}
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        # A checkpoint needs the states that a recording would keep, whichever back end wrote it.
        recorder = Recorder(type(self)) if self.backend == "eager" else self._stepper.recorder

        # torch would cast float32 state down to a half-precision parameter's dtype. So the states are
        # taken out after the user's pre-hooks, and put back before the user's post-hooks.
        def take_states(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            others, groups = dict(saved["state"]), list(saved["param_groups"])
            for place, own in enumerate(self.param_groups[: len(groups)]):
                group = checkpoints.read_group(groups[place], self._beyond_torch)
                groups[place] = group = self._adopt_group(
                    checkpoints.in_order_of_names(group, own, names), own
                )
                self.check(group)
                found = {
                    x: state
                    for x, key in zip(own["params"], group["params"])
                    if (state := others.pop(key, None))
                }
                if group["state_bits"] is None and any(
                    checkpoints.has_32_bits(state, recorder.program(group, x)) for x, state in found.items()
                ):
                    group["state_bits"] = 32
                for param, state in found.items():
                    states[param] = checkpoints.adopt_state(
                        state, param, group, recorder, self._checkpoints_count_steps
                    )
            return {"state": others, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            optimizer_method("load_state_dict")(self, state_dict)
        self._is_template, self._is_under_way = False, bool(states)

    def _adopt_group(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """Read a saved group. A subclass adds the checks that tell its checkpoints from a similar rule's."""
        return checkpoints.adopt_group(
            saved, own, self._stepper.recorder.signature.hyperparameters, type(self).__name__
        )

    def __getstate__(self) -> dict[str, Any]:
        self._require_trained_weights()
        self._undo_template()
        return super().__getstate__() | {"_backend": self.backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only a pickled or copied optimizer has this key. torch's `load_state_dict` calls this method too.
        if "_backend" in state:
            self._stepper = Stepper(type(self), state.pop("_backend"))
            self._is_under_way = bool(state["state"])
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch adds it, and would copy it into later groups

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `step` for hooks and the profiler, but only while they are in use: that outlasts a small step.

        Args:
            func: The method to wrap. torch calls this.
        """
        hooked = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: RuleOptimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = torch_private.step_may_be_observed(self)
            if is_observed and (blocks := self._blocks_since_step) and not any((*args, *kwargs.values())):
                is_observed = not has_nothing_left(self.param_groups, blocks)
            return (hooked if is_observed else func)(self, *args, **kwargs)

        return step
