"""`sweep` and `trace` beside a loop over torch.optim, and the cost of pictures and logs."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from optimizers import PEERS, Maker
from timing import Row, print_table, versus
from torch.utils.tensorboard import SummaryWriter

from torchhw.landscape import sweep, trace
from torchhw.optim import OPTIMIZERS
from torchhw.report import Progress, TensorBoardLog
from torchhw.report.sweep_plot import plot_sweep
from torchhw.report.trace_plot import animate_trace, plot_trace

RUNS, STEPS = 10_000, 200
COEFFICIENTS = 20  # that a sweep tries with each step size


def one_run(make: Maker) -> None:
    point = torch.ones(2, dtype=torch.float64, requires_grad=True)
    optimizer = make([point], lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        x, y = point
        (50 * x**2 + y**2).backward()
        optimizer.step()


def sweeps() -> Iterator[Row]:
    for name, kind in OPTIMIZERS.items():
        has_coefficient = name not in ("gd", "adagrad")
        lrs = np.geomspace(1e-4, 10, RUNS // COEFFICIENTS if has_coefficient else RUNS)
        ours = partial(sweep, steps=STEPS, optimizers=name, lrs=lrs)
        row = versus(kind.__name__, ours, {"torch.optim loop": partial(one_run, PEERS[kind])})
        yield row._replace(peer_seconds=row.peer_seconds * RUNS)


def reports(folder: Path) -> Iterator[Row]:
    def our_log() -> None:
        with TensorBoardLog(folder) as log:
            for step in range(1000):
                log(Progress("run", step, 1000, {"loss": 1.0}))

    def torchs_log() -> None:
        with SummaryWriter(folder) as writer:
            for step in range(1000):
                writer.add_scalar("loss", 1.0, step)

    ours = partial(trace, lr=0.01, steps=STEPS, optimizers="adam")
    yield versus(
        f"trace of Adam, {STEPS} steps", ours, {"torch.optim loop": partial(one_run, torch.optim.Adam)}
    )
    yield versus("logging 1,000 points", our_log, {"SummaryWriter": torchs_log})
    yield versus("picture of a trace", partial(plot_trace, trace(), folder / "t.png"), {}, 3)
    yield versus("animation of a trace", partial(animate_trace, trace(), folder / "t.gif"), {}, 3)
    yield versus("page of a trace", lambda: trace().page().save(folder / "t.html"), {}, 3)
    yield versus("picture of a sweep", partial(plot_sweep, sweep(), folder / "s.png"), {}, 3)


def main() -> None:
    print_table(
        f"A sweep of {RUNS:,} runs of {STEPS} steps (the peer's time is one run's, times {RUNS:,})",
        sweeps(),
        mean=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        print_table("Traces, logs and pictures", reports(Path(folder)))


if __name__ == "__main__":
    main()
