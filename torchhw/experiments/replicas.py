"""Repeating one training run fairly, without touching the user's model.

Every run of an experiment needs the same three things: the same batches (`Batches`), the same random
numbers (`rewinding`), and a fresh copy of the model (`Task`).
"""

import copy
import math
import random
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, cycle, islice
from operator import length_hint
from types import FunctionType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchhw.errors import InputError
from torchhw.optim.spec import needs_closure

_MOST_BATCHES_OF_UNKNOWN_NUMBER = 10_000  # a generator that gives more is taken to be endless


class Batches:
    """One batch for each of `steps` steps, round and round. Every loop over it gives the same ones.

    A loss may change its batch, as `batch.pop("labels")` and `x /= 255` do, so each step gets its own copy.
    """

    def __init__(self, kept: list[Any], steps: int) -> None:
        self._kept = kept
        self.steps = steps

    @classmethod
    def draw(cls, source: Iterable[Any], steps: int, argument: str = "batches") -> Self:
        """Go through the source once, and no further than `steps` batches."""
        looks_like_one_batch = isinstance(source, (Tensor, np.ndarray, Mapping, str))
        is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if looks_like_one_batch or not is_iterable:
            raise InputError(
                f"{argument} must be a list, a DataLoader or a generator of batches;"
                f" got {type(source).__name__}. For a single batch, write [batch]"
            )
        drawn: Iterable[Any] = islice(source, steps)
        if not isinstance(source, (list, tuple)):  # a generator may fill the same array again and again
            drawn = map(_copied, drawn)
        kept = list(drawn)
        if not kept:
            raise InputError(f"{argument} is empty; a generator can be used only once")
        return cls(kept, steps)

    @classmethod
    def draw_all(cls, source: Iterable[Any], argument: str) -> Self:
        """Keep every batch of the source. A loop then gives each of them once."""
        most = max(length_hint(source), _MOST_BATCHES_OF_UNKNOWN_NUMBER)
        kept = cls.draw(source, most + 1, argument)._kept
        if len(kept) > most:
            raise InputError(f"{argument} has not ended after {most:,} batches; give a list of them")
        return cls(kept, len(kept))

    def shuffled(self) -> "Batches":
        """The same batches in an order that Python's generator chooses."""
        return Batches(random.sample(self._kept, len(self._kept)), self.steps)

    def to(self, device: torch.device) -> "Batches":
        return Batches([_moved(batch, device) for batch in self._kept], self.steps)

    def __iter__(self) -> Iterator[Any]:
        return map(_copied, islice(cycle(self._kept), self.steps))


def _copied(batch: Any) -> Any:
    try:
        with _CloningTensors():
            return copy.deepcopy(batch)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"copy.deepcopy cannot copy a batch, and each step needs its own: {error}. "
            "Leave that object out of the batches, and let the loss refer to it"
        ) from error


class _CloningTensors(TorchFunctionMode):
    """Makes `deepcopy` clone a tensor. Otherwise it copies all of the tensor that a batch is a slice of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        if tensor.requires_grad and tensor.is_leaf:  # no gradient may reach the user's own tensor
            return tensor.detach().clone().requires_grad_()
        return tensor.clone()


def map_tensors(change: Callable[[Tensor], Any], batch: Any) -> Any:
    """The batch with each tensor changed, in new tuples, lists and dicts. Anything else stays as it is."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, PackedSequence):  # its `batch_sizes` must stay on the CPU
        data, sizes, *orders = batch
        return PackedSequence(change(data), sizes, *map_tensors(change, orders))
    if isinstance(batch, (tuple, list)):
        parts = [map_tensors(change, part) for part in batch]
        is_named_tuple = hasattr(batch, "_fields")
        return type(batch)(*parts) if is_named_tuple else type(batch)(parts)
    if isinstance(batch, (dict, UserDict)):  # Hugging Face's tokenizers give a UserDict
        changed = copy.copy(batch)
        for key, part in batch.items():
            changed[key] = map_tensors(change, part)
        return changed
    return batch


def _moved(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)


class RandomState:
    """Where the generators stand now: Python's, numpy's, and torch's on the CPU and on these devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        accelerator = torch.accelerator.current_accelerator()
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._on_devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if accelerator is not None and device.type == accelerator.type
        }

    def restore(self, seed: int = 0) -> None:
        """Put the generators back. Any other seed than 0 then sends them off on a sequence of its own."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        states = self._on_devices
        if seed:
            # Drawn from torch's generator, so that the user's `torch.manual_seed` fixes every repeat.
            number = int(torch.randint(2**31, (), device="cpu")) + seed
            random.seed(number)
            np.random.seed(number)
            torch.default_generator.manual_seed(number)
            states = {device: torch.Generator(device).manual_seed(number).get_state() for device in states}
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def same_on_the_cpu(self, other: "RandomState") -> bool:
        """Whether torch drew nothing on the CPU between the two."""
        return torch.equal(self._cpu, other._cpu)


@contextmanager
def rewinding(devices: Iterable[torch.device]) -> Iterator[None]:
    """After the block the generators stand where they stood before it."""
    before = RandomState(devices)
    try:
        yield
    finally:
        before.restore()


Loss = Callable[[Any, Any], Tensor]  # of a model and a batch
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Task:
    """The user's model and loss. It makes copies of the model, and trains a copy by one step."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module; got {type(model).__name__}")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise InputError("the model has lazy parameters; call it on one batch first, to give them values")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("the model has no parameter that requires a gradient")
        is_torchs_criterion = type(loss).__module__ == nn.MSELoss.__module__
        if not callable(loss) or is_torchs_criterion:
            raise InputError(
                "loss must be a function of the model and a batch, such as"
                f" lambda model, batch: criterion(model(batch[0]), batch[1]); got {type(loss).__name__}"
            )
        self.model, self.loss = model, loss
        self.devices = {tensor.device for tensor in _tensors_of(model)}
        self._is_checked = False

    def new_copy(self, device: torch.device | None = None) -> nn.Module:
        """A deep copy of the model, with hooks that act on the copy as they would on the model."""
        try:
            # A parameter's copy has no hooks. Copying them with the model binds its methods to the copy.
            model, hooks = copy.deepcopy((self.model, list(map(_hooks_of, self.model.parameters()))))
        except (TypeError, RuntimeError) as error:
            raise InputError(f"copy.deepcopy cannot copy the model: {error}") from error
        model = model if device is None else model.to(device)
        redirection = _Redirection(self.model, model)
        for parameter, (on_gradient, after_accumulating) in zip(model.parameters(), hooks):
            for hook in on_gradient:
                parameter.register_hook(redirection.around(hook))
            for hook in after_accumulating:
                parameter.register_post_accumulate_grad_hook(redirection.around(hook))
        for module in model.modules():
            for table in (getattr(module, name) for name in _MODULE_HOOKS):
                functions = {key: hook for key, hook in table.items() if isinstance(hook, FunctionType)}
                table.update({key: redirection.around(hook) for key, hook in functions.items()})
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()  # cuDNN is slow unless the weights are in one block again
        return model

    def step(self, model: nn.Module, optimizer: Optimizer, batch: Any) -> Tensor:
        """Train a copy on one batch. Returns the loss that drove the step, still on its device."""
        if needs_closure(optimizer):
            step: Callable[..., Tensor] = optimizer.step  # type: ignore[assignment]
            return step(lambda: self._differentiate(model, optimizer, batch))
        loss = self._differentiate(model, optimizer, batch)
        optimizer.step()
        return loss

    def loss_of(self, model: nn.Module, batch: Any) -> Tensor:
        """A copy's loss on one batch."""
        loss: object = self.loss(model, batch)
        if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
            return loss
        got = (
            f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        )
        raise InputError(f"loss must return one real number as a tensor; got {got}")

    def _differentiate(self, model: nn.Module, optimizer: Optimizer, batch: Any) -> Tensor:
        optimizer.zero_grad()
        loss = self.loss_of(model, batch)
        if not self._is_checked:
            self._check_first(loss)
        loss.backward()
        return loss.detach()

    def _check_first(self, loss: Tensor) -> None:
        """Check the loss before the first backward pass, which could write into the user's own model."""
        if not loss.requires_grad:
            raise InputError("the loss has no gradient: it is detached, or does not use the model")
        if set(map(id, self.model.parameters())) & set(map(id, _leaves_of(loss))):
            raise InputError("loss uses the original model; it must use the copy that is its first argument")
        if not math.isfinite(value := loss.item()):
            raise InputError(f"the loss is {value} on the first batch, before any step")
        self._is_checked = True


def _tensors_of(model: nn.Module) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers())


def _hooks_of(parameter: Tensor) -> list[list[Callable[..., Any]]]:
    """A parameter's gradient hooks and post-accumulate hooks. torch has no public way to list them."""
    tables = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    return [list(table.values()) if table and parameter.requires_grad else [] for table in tables]


class _Redirection(TorchFunctionMode):
    """Gives torch's operations the copy's tensors in place of the original model's.

    `deepcopy` shares functions, so a hook such as `lambda g: g + 0.1 * weight` still names the original.
    """

    def __init__(self, original: nn.Module, replica: nn.Module) -> None:
        super().__init__()
        self._replicas = dict(zip(map(id, _tensors_of(original)), _tensors_of(replica)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(
            lambda tensor: self._replicas.get(id(tensor), tensor), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def around(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def redirected(*args: Any, **kwargs: Any) -> Any:
            with self:
                return hook(*args, **kwargs)

        return redirected


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors to which `loss.backward()` would give a gradient."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def has_blown_up(model: nn.Module) -> bool:
    """Whether some weights are not finite, or so large that their squares overflow."""
    with torch.no_grad():
        return not all(weights.abs().float().square().sum().isfinite() for weights in model.parameters())
