"""What `watch` measures in one step of an optimizer.

Reading a tensor from an accelerator makes the host wait, so a step is measured in three stages:

1. Before the step, `MeasuredStep` copies the weights, and takes the norms and a fixed sample of the elements
   of each parameter, its gradient and its state. These stay on the device.
2. After the step, `finish` does the same for the change in the weights. If they are rounded stochastically,
   that change is mostly noise, so the step before rounding is measured instead, in the first stage.
3. `values` brings all of it to the host at once, and works out the curves and histograms there.

The effective learning rate is the factor by which a step multiplies the gradient. To find it, the optimizer's
recorded rule is replayed on the sample. If there is no such rule, it is the step divided by the gradient.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from torchhw import optim
from torchhw.optim import RuleOptimizer
from torchhw.optim.recorded import (
    SHARED_DEFAULTS,
    RecordedRule,
    Replay,
    exact_weights,
    is_sharded,
    read_state,
    state_dtype,
    step_before_rounding,
)
from torchhw.report.tensorboard import Histogram

_SAMPLE_SIZE = 1024  # the median of so many is within about 2 percentiles of the true one
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2
_BUCKETS_PER_DECADE = 5

_Values = dict[str, float | Histogram]  # by TensorBoard's tag
_LaterArray = Callable[[], np.ndarray]  # gives a value that may still be on the device
_LaterNumber = Callable[[], float]


class MeasuredStep:
    """One step's measurements. Create it when the gradients are ready, and call `finish` after the step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._readback = optimizer, _Readback()
        # GradScaler sets these on torch's fused optimizers, which unscale and skip steps by themselves.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        self._scale = self._readback.number(1 if scale is None else scale)
        self._overflow = self._readback.number(0 if overflow is None else overflow)
        self._gradient_norm: _LaterNumber = lambda: math.nan
        self._lrs: dict[int, _LaterNumber] = {}
        self._params: dict[Tensor, _MeasuredParameter] = {}
        norms = {
            param: _norm(_dense(param.grad, like=param))
            for group in optimizer.param_groups
            for param in group["params"]
            if param.grad is not None and param.numel()
        }
        whole_norm = torch.nn.utils.get_total_norm(norms.values())
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                self._lrs[index] = self._readback.number(group["lr"])
            rates = _GroupRates(optimizer, group, self._readback)
            for param in filter(norms.__contains__, dict.fromkeys(group["params"])):
                state = optimizer.state.get(param, {})
                descent = step_before_rounding(optimizer, group, param, whole_norm)
                self._params[param] = _MeasuredParameter(
                    param, state, norms[param], descent, rates, self._readback
                )

    def finish(self) -> None:
        """Measure the update. With sharded parameters, every rank must call this."""
        for param, measured in self._params.items():
            measured.finish(param, self._optimizer.state.get(param, {}))
        if isinstance(norm := getattr(self._optimizer, "grad_norm", None), Tensor):  # set by our clipping
            self._gradient_norm = self._readback.number(norm)

    def values(self, names: Mapping[Tensor | int, str]) -> _Values:
        """All that is to be logged. `names` has each parameter's name, and each group's by its index."""
        if self._overflow():  # the step was skipped
            return {}
        values: _Values = {f"lr/{names[index]}": lr() for index, lr in self._lrs.items()}
        with np.errstate(all="ignore"):  # infinities and NaN are to be logged, not warned of
            for param, measured in self._params.items():
                own = measured.values(self._scale(), self._gradient_norm())
                values |= {f"{kind}/{names[param]}": value for kind, value in own.items()}
        return values


class _MeasuredParameter:
    """One parameter's part of a `MeasuredStep`."""

    def __init__(
        self,
        param: Tensor,
        state: Mapping[str, Any],
        gradient_norm: Tensor,
        descent: Tensor | None,
        rates: "_GroupRates",
        readback: "_Readback",
    ) -> None:
        """`descent` is `x - new x`, if that is known already."""
        self._rates, self._rule, self._readback = rates, rates.rule_for(param), readback
        self._gradient_norm = readback.number(gradient_norm)
        self._gradient = readback.array(_sample(_dense(param.grad, like=param)))
        weights = _dense(exact_weights(param.detach(), state), like=param)
        self._weight_norm, self._x = readback.number(_norm(weights)), readback.array(_sample(weights))
        self._weights = weights.clone() if descent is None else None
        if descent is not None:
            self._note(descent)
        self._states: dict[str, Callable[[], Any]] = {}
        for key in ("step", *self._rule.state_keys) if self._rule else ():
            if isinstance(value := read_state(state, key, param), Tensor) and value.dim():
                self._states[key] = readback.array(_sample(_dense(value, like=param)))
            elif value is not None:
                self._states[key] = readback.number(value)

    def finish(self, param: Tensor, state: Mapping[str, Any]) -> None:
        if self._weights is not None:
            after = _dense(exact_weights(param.detach(), state), like=param)
            self._note(self._weights.to(after.dtype).sub_(after))
            self._weights = None

    def _note(self, descent: Tensor) -> None:
        self._update_norm = self._readback.number(_norm(descent))
        self._descent = self._readback.array(_sample(descent))

    def _effective_lrs(self, gradient: np.ndarray, clipped_norm: float) -> np.ndarray:
        if self._rule:
            start = {key: later() for key, later in self._states.items()}
            replay, x = Replay(self._rule, self._rates.settings, start), torch.from_numpy(self._x())
            replay.step(x, torch.from_numpy(gradient), x.new_tensor(clipped_norm))
            if (rate := replay.effective_lr(x)) is not None:
                return np.asarray(rate)
        return np.extract(gradient != 0, self._rates.sign * self._descent() / gradient)

    def values(self, scale: float, clipped_norm: float) -> _Values:
        gradient = self._gradient() / scale
        rates = self._effective_lrs(gradient, clipped_norm)
        values: _Values = {"gradient_norm": self._gradient_norm() / scale}
        if self._weight_norm() != 0:  # biases often start at zero
            values["update_ratio"] = self._update_norm() / self._weight_norm()
        if rates.size:
            values["effective_lr"] = float(np.median(rates))
        elements = {"gradient": gradient, "update_ratio": self._descent() / self._x(), "effective_lr": rates}
        for kind, sample in elements.items():
            if histogram := _log_histogram(sample):
                values[f"log10_{kind}"] = histogram
        return values


def _dense(tensor: Any, like: Any) -> Any:
    """The tensor detached, not sparse, and sharded in the same way as `like`."""
    tensor = tensor.detach()
    if is_sharded(tensor) and tensor.placements != like.placements:
        return tensor.redistribute(placements=like.placements)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _norm(tensor: Tensor) -> Any:
    if tensor.is_cpu and tensor.dim() > 1 and not is_sharded(tensor):
        # Take the rows' norms first. The CPU's float32 norm of 30 million elements is up to 2% too small.
        tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=state_dtype(tensor.dtype))
    norm = torch.linalg.vector_norm(tensor, dtype=state_dtype(tensor.dtype))  # float16's would overflow
    return norm.full_tensor() if is_sharded(norm) else norm


def _sample(tensor: Any) -> Tensor:
    """A copy of some of this rank's elements. A complex element counts as two, as it does in a rule."""
    local: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    flat = (torch.view_as_real(local.resolve_conj()) if local.is_complex() else local).reshape(-1)
    if flat.numel() <= _SAMPLE_SIZE:
        return flat.clone()
    return flat.index_select(0, _places(flat.numel(), flat.device))


@lru_cache(maxsize=256)
def _places(size: int, device: torch.device) -> Tensor:
    """Distinct indices all over a tensor. Evenly spaced ones could all lie in one column of a matrix."""
    stride = round(size * _GOLDEN_SECTION)
    while math.gcd(stride, size) > 1:
        stride += 1
    return torch.arange(_SAMPLE_SIZE, device=device) * stride % size


def _log_histogram(sample: np.ndarray) -> Histogram | None:
    """The histogram of log10 |x|, since sizes span many decades. It leaves out zero, infinity and NaN."""
    logs = np.log10(np.abs(sample[np.isfinite(sample) & (sample != 0)]))
    if not logs.size:
        return None
    buckets = np.floor(logs * _BUCKETS_PER_DECADE).astype(np.int64)
    first = int(buckets.min())
    counts = np.bincount(buckets - first).tolist()
    edges = [(first + place + 1) / _BUCKETS_PER_DECADE for place in range(len(counts))]
    return Histogram(logs.min(), logs.max(), logs.size, logs.sum(), np.square(logs).sum(), edges, counts)


def steps_taken(optimizer: Optimizer) -> int:
    """The most steps that any parameter has taken, as far as the optimizer's state tells."""
    readback = _Readback()
    steps = [state.get("step") for state in optimizer.state.values() if isinstance(state, dict)]
    counts = [readback.number(step) for step in steps if _is_a_number(step)]
    return int(max((count() for count in counts), default=0))


def _is_a_number(value: object) -> bool:
    """Another library's optimizer may keep anything under the name "step"."""
    return isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.shape in ((), (1,)))


# For these of torch's optimizers we replay our own rule, which has the same options and state names.
# torch's AdamW is covered too: it is a subclass of its Adam, with one option set.
_EQUAL_RULES: dict[type[Optimizer], type[RuleOptimizer]] = {
    torch.optim.SGD: optim.SGD,
    torch.optim.Adam: optim.Adam,
    torch.optim.NAdam: optim.NAdam,
    torch.optim.RAdam: optim.RAdam,
    torch.optim.Adamax: optim.Adamax,
    torch.optim.Adadelta: optim.Adadelta,
}
_ONLY_OURS = ("max_grad_norm", "lazy")  # torch's optimizers ignore these keys in a group


class _GroupRates:
    """What a group's effective learning rates depend on, as it is before the step."""

    def __init__(self, optimizer: Optimizer, group: Mapping[str, Any], readback: "_Readback") -> None:
        self.sign, self._kind = -1 if group.get("maximize") else 1, _rule_of(optimizer)
        ignored = (
            "params",
            "param_names",
            "ema",
            *(() if isinstance(optimizer, RuleOptimizer) else _ONLY_OURS),
        )
        self._group = SHARED_DEFAULTS | {name: value for name, value in group.items() if name not in ignored}
        self._later = {
            name: _as_it_is_now(value, readback) for name, value in self._group.items() if self._kind
        }
        self._rules: dict[tuple[int, torch.dtype], RecordedRule | None] = {}

    def rule_for(self, param: Tensor) -> RecordedRule | None:
        """The rule to replay on a sample of the parameter, if there is one that can be."""
        key = param.dim(), param.dtype
        if key not in self._rules:
            self._rules[key] = RecordedRule.of(self._kind, self._group, param) if self._kind else None
        return self._rules[key]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {name: later() for name, later in self._later.items()}


def _rule_of(optimizer: Optimizer) -> type[RuleOptimizer] | None:
    if isinstance(optimizer, RuleOptimizer):
        return type(optimizer)
    step = inspect.unwrap(type(optimizer).step)  # a subclass with a step of its own may do anything
    return next((ours for theirs, ours in _EQUAL_RULES.items() if inspect.unwrap(theirs.step) is step), None)


def _as_it_is_now(setting: Any, readback: "_Readback") -> Callable[[], Any]:
    """Note a hyperparameter's present value. It may be a tensor on the device, or a tuple of them."""
    if isinstance(setting, (tuple, list)):
        parts = [_as_it_is_now(part, readback) for part in setting]
        return lambda: tuple(part() for part in parts)
    return (
        readback.number(setting) if isinstance(setting, Tensor) and setting.numel() == 1 else lambda: setting
    )


class _Readback:
    """Brings many small tensors to the host, with one wait for each device.

    `array` and `number` return a function that gives the value later. The first such call reads them all.
    """

    def __init__(self) -> None:
        self._waiting: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        self._arrays: list[np.ndarray | None] = []

    def array(self, vector: Tensor) -> _LaterArray:
        """A vector, in float64. Nothing may change it until it is read."""
        place = len(self._arrays)
        self._arrays.append(None)
        self._waiting[vector.device][place] = vector
        return partial(self._read, place)

    def number(self, value: Any) -> _LaterNumber:
        """A number, or a tensor of one, as it is now."""
        if not isinstance(value, Tensor) or value.is_cpu:
            known = float(value.item() if isinstance(value, Tensor) else value)
            return lambda: known
        later = self.array(value.detach().reshape(1).clone())
        return lambda: float(later()[0])

    def _read(self, place: int) -> np.ndarray:
        while self._waiting:
            _, vectors = self._waiting.popitem()
            joined = torch.cat(list(vectors.values())).cpu().double().numpy()
            start = 0
            for own_place, vector in vectors.items():
                end = start + vector.numel()
                self._arrays[own_place], start = joined[start:end], end
        array = self._arrays[place]
        assert array is not None
        return array
