"""`watch`: what an optimizer does to each parameter of a user's own model, in TensorBoard.

A `_Watcher` hooks into the optimizer, counts its steps, and has some of them measured by watch_measures.py.
It writes the results to a `_Log`, which it shares with any other watcher of the same folder or writer.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchhw.errors import InputError, require_count
from torchhw.optim.recorded import is_sharded
from torchhw.report.tensorboard import EventFile, Histogram
from torchhw.report.watch_measures import MeasuredStep, steps_taken
from torchhw.runtime.ranks import Ranks
from torchhw.runtime.torch_private import uncompiled
from torchhw.storage.files import PathLike, require_writable

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

# Logging a step takes about as long on any device, so it is done less often where iterations are short.
EVERY_ON_THE_CPU, EVERY_ELSEWHERE = 100, 500

# The attributes in which torch.compile, FSDP1 and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # those of a call of `step`, starting with the optimizer


def watch(
    model: nn.Module,
    optimizer: Optimizer,
    log: "PathLike | SummaryWriter",
    every: int | None = None,
    *,
    start: int | None = None,
) -> AbstractContextManager[None]:
    """Log the optimizer's steps inside a `with` block to TensorBoard. No result of training changes.

    Each parameter that has a gradient gets three curves, and a histogram of its elements for each:

        gradient_norm/NAME    ‖g‖
        update_ratio/NAME     ‖new x - x‖ / ‖x‖
        effective_lr/NAME     the median factor on the gradient, or on Adam's corrected mean

    Each group's step size is `lr/group 0`, and so on. A logged step keeps one copy of the weights, and waits
    for the device once. The other steps are only counted. Under torchrun, enter the block on every rank;
    rank 0 writes.

    Several optimizers may be watched in one log at once. Where their curves would have the same name, those
    of the later block get its optimizer's class added, as in `lr/group 0 (AdamW)`.

    Args:
        model: Gives the parameters their names.
        optimizer: One of ours, one of torch's, or any other `torch.optim.Optimizer`.
        log: A folder, to view with `tensorboard --logdir FOLDER`, or a `SummaryWriter`, which is left open.
        every: Steps 0, `every`, 2 * `every`, … are logged. By default 100 on the CPU, and 500 on any other
            device, whose steps are so much shorter.
        start: The number of the block's first step. By default the optimizer's own count of steps, so that a
            resumed run goes on with its curves, or 0 if it keeps none.

    Raises:
        InputError: If an argument is of the wrong kind, or out of range.
        OSError: If the folder cannot be written.

    Example:
        >>> import torch
        >>> from torchhw.optim import AdamW
        >>> from torchhw.report import watch
        >>> model = torch.nn.Linear(3, 1)
        >>> optimizer = AdamW(model.parameters())
        >>> with watch(model, optimizer, "runs/mine", every=50):
        ...     for _ in range(200):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(8, 3)).square().mean().backward()
        ...         optimizer.step()
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner  # Accelerate and Lightning wrap the optimizer that really steps
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer must be a torch.optim.Optimizer; got {type(optimizer).__name__}")
    if not isinstance(log, (str, os.PathLike)) and not hasattr(log, "add_histogram_raw"):
        raise InputError(f"log must be a folder or a SummaryWriter; got {type(log).__name__}")
    if every is not None:
        require_count("every", every)
    if start is not None:
        require_count("start", start, least=0)
    return _Watcher(model, optimizer, log, every, start)


class _Watcher:
    """The context manager that `watch` returns. It follows the optimizer through its step hooks."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, log: Any, every: int | None, start: int | None
    ) -> None:
        self._model, self._optimizer, self._destination = model, optimizer, log
        on_the_cpu = all(param.is_cpu for param in self._params())
        self._every = every or (EVERY_ON_THE_CPU if on_the_cpu else EVERY_ELSEWHERE)
        self._step = start  # the number of the step that is running, or else of the next
        self._is_stepping = False
        self._measured: MeasuredStep | None = None
        self._log: _Log | None = None  # only the first rank has one
        self._closing = ExitStack()

    def __enter__(self) -> None:
        if Ranks.current().is_first:
            self._log = self._closing.enter_context(_Log.shared(self._destination, self))
            self._names(self._log)  # reserve them now, so that they do not depend on who steps first
        self._closing.enter_context(self._optimizer.register_step_pre_hook(uncompiled(self._before_step)))
        self._closing.enter_context(self._optimizer.register_step_post_hook(uncompiled(self._after_step)))

    def __exit__(self, *error: object) -> None:
        self._measured = None
        self._closing.close()

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        if self._step is None:  # read this late, because a checkpoint may be loaded inside the block
            self._step = steps_taken(self._optimizer)
        self._is_stepping, self._measured = True, None
        if self._step % self._every or not self._takes_part():
            return None
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._measuring_after(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._measuring_after(args[1]), *args[2:]), kwargs
        self._measure()
        return None

    def _takes_part(self) -> bool:
        """Whether this rank measures the step. One that does not write is needed only for sharded norms."""
        params = self._params()
        if any(param.is_cuda for param in params) and torch.cuda.is_current_stream_capturing():
            return False  # nothing can be read while a CUDA graph is recorded
        return self._log is not None or any(map(is_sharded, params))

    def _measuring_after(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """With a closure, the gradients appear only inside the step, so measure after its first call."""

        def measuring(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if self._is_stepping and self._measured is None:  # the closure may have stepped in backward
                uncompiled(self._measure)()
            return loss

        return measuring

    def _measure(self) -> None:
        self._measured = MeasuredStep(self._optimizer)

    def _after_step(self, *_: Any) -> None:
        if not self._is_stepping:  # a subclass's `step` that calls its parent's runs the hooks twice
            return
        assert self._step is not None
        step, measured = self._step, self._measured
        self._step, self._is_stepping, self._measured = step + 1, False, None
        if measured is None:
            return
        measured.finish()
        if self._log is not None:
            self._log.write(step, measured.values(self._names(self._log)))

    def _names(self, log: "_Log") -> dict[Tensor | int, str]:
        """The name in the log of each parameter, and of each group by its index."""
        names: dict[Tensor | int, str] = {
            index: f"group {index}" for index in range(len(self._optimizer.param_groups))
        }
        names.update(_parameter_names(self._model, self._optimizer).items())
        return {key: log.reserve(name, self, type(self._optimizer).__name__) for key, name in names.items()}


class _Log:
    """A folder or a `SummaryWriter`, and which watcher writes under which names there.

    Watchers of one folder share one event file, because TensorBoard follows only a folder's newest file.
    """

    _open: ClassVar[dict[Any, "_Log"]] = {}  # by the folder's real path, or by the writer's id

    def __init__(self, destination: Any) -> None:
        if isinstance(destination, (str, os.PathLike)):
            require_writable(Path(destination) / "probe")
            destination = EventFile(Path(destination))
        self._output = destination
        self._watchers = 0
        self._given: dict[tuple[_Watcher, str], str] = {}  # by who asked, and for which name
        self._taken: set[str] = set()

    @classmethod
    @contextmanager
    def shared(cls, destination: Any, watcher: _Watcher) -> Iterator["_Log"]:
        """Open the log, or join it if it is open. After the block, all that was written is on disk."""
        is_folder = isinstance(destination, (str, os.PathLike))
        key = os.path.realpath(destination) if is_folder else id(destination)
        log = cls._open[key] = cls._open.get(key) or cls(destination)
        log._watchers += 1
        try:
            yield log
        finally:
            log._taken -= {log._given.pop(asked) for asked in list(log._given) if asked[0] is watcher}
            log._watchers -= 1
            if not log._watchers:
                del cls._open[key]
            log._output.flush()

    def reserve(self, name: str, watcher: _Watcher, label: str) -> str:
        """The first of "name", "name (label)", "name (label 2)" and so on that no other watcher has."""
        if (watcher, name) not in self._given:
            numbered = (f"{name} ({label} {number})" for number in count(2))
            candidates = chain([name, f"{name} ({label})"], numbered)
            self._given[watcher, name] = next(each for each in candidates if each not in self._taken)
            self._taken.add(self._given[watcher, name])
        return self._given[watcher, name]

    def write(self, step: int, values: Mapping[str, float | Histogram]) -> None:
        if isinstance(self._output, EventFile):
            self._output.add(step, values)
            self._output.flush()  # the next logged step may be minutes away
            return
        for tag, value in values.items():
            if isinstance(value, Histogram):
                self._output.add_histogram_raw(tag, *value, global_step=step)
            else:
                self._output.add_scalar(tag, value, step)


def _parameter_names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    """A distinct name for each parameter: the model's, or else the optimizer's, or else its position."""
    in_model: dict[Tensor, str] = {}
    for name, param in _without_wrappers(model, ""):
        in_model.setdefault(param, name)  # a tied parameter keeps its first name
    names: dict[Tensor, str] = {}
    taken = set(in_model.values())
    for index, group in enumerate(optimizer.param_groups):
        given = dict(zip(group["params"], group.get("param_names", ())))
        for place, param in enumerate(group["params"]):
            if param in in_model:
                names[param] = in_model[param]
            elif param not in names:
                is_free = param in given and given[param] not in taken
                names[param] = given[param] if is_free else f"group {index} parameter {place}"
                taken.add(names[param])
    # A name taken from a file's name may contain lone surrogates, which an event file's UTF-8 cannot hold.
    return {param: name.encode(errors="backslashreplace").decode() for param, name in names.items()}


def _without_wrappers(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The parameters under the names that they had before the model was wrapped, so that runs compare."""
    for name, param in nn.Module.named_parameters(module, recurse=False):
        yield prefix + name, param
    for name, child in module.named_children():
        is_wrapped = name in _WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
        yield from _without_wrappers(child, prefix if is_wrapped else f"{prefix}{name}.")
