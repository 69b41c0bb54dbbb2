"""`watch`: what an optimizer does to each parameter of a user's own model, in TensorBoard."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torchhw.errors import require_count
from torchhw.storage.files import PathLike

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer
    from torch.utils.tensorboard import SummaryWriter


def watch(
    model: "Module",
    optimizer: "Optimizer",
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
    from torchhw.report.watcher.hooks import Watcher  # it loads torch

    if every is not None:
        require_count("every", every)
    if start is not None:
        require_count("start", start, least=0)
    return Watcher(model, optimizer, log, every, start)
