"""Redraw every picture in docs/pictures: python scripts/draw_pictures.py"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from torchhw import lm
from torchhw.cli.demo import RACE_LRS
from torchhw.devices import compare_devices
from torchhw.experiments import race
from torchhw.landscape import sweep, trace
from torchhw.lm.sources import help_topics, xor_source
from torchhw.regression import Regressor, fit_table
from torchhw.report.figures import new_figure, save_figure
from torchhw.report.fit_plot import plot_fit
from torchhw.report.sweep_plot import plot_sweep
from torchhw.report.trace_plot import plot_trace
from torchhw.tables.table import Table

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"


def draw_language_models() -> None:
    figure = new_figure(10, 3.8)
    for axes, (title, source) in zip(
        figure.subplots(1, 2), {"XOR": xor_source(), "Python's help topics": help_topics()}.items()
    ):
        lm.compare(source).plot(steps=60, axes=axes)
        axes.set_title(f"{title}: Adam at lr 0.3")
    save_figure(figure, FOLDER / "features.png")
    names = lm.Corpus.from_text("anna\nhannah\nhans", "char")
    save_figure(lm.compare(names).plot_theta("onehot"), FOLDER / "theta.png")


def draw_degrees() -> None:
    random = np.random.default_rng(3)
    x = random.uniform(-2, 2, 40)
    columns = [pa.chunked_array([column]) for column in (x, x**3 - 2 * x + random.normal(0, 0.5, len(x)))]
    table = Table(["x", "y"], columns, np.arange(len(x)))
    plot_fit(
        fit_table(table, "y", model=Regressor(7), holdout=0.5, compare_degrees=True), FOLDER / "degrees.png"
    )


def draw_own_model() -> None:
    """The model and the data of docs/race.md."""
    torch.manual_seed(0)
    X = torch.randn(512, 8)
    y = (X[:, :1] * X[:, 1:2]).tanh() + X[:, 2:3]
    batches = list(zip(X.split(32), y.split(32)))
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1))

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(model(inputs), targets)

    raced = race(model, loss, batches, ["gd", "adam", torch.optim.RMSprop], [1e-3, 1e-2, 1e-1, 1], steps=200)
    save_figure(raced.plot(), FOLDER / "own-race.png")
    save_figure(compare_devices("cpu", model=model, loss=loss, batches=batches).plot(), FOLDER / "drift.png")


plot_trace(trace(lr=RACE_LRS, steps=100), FOLDER / "race.png")
plot_trace(trace(lr=0.019, steps=60, optimizers="gd"), FOLDER / "gd.png")
plot_trace(trace(lr=0.019, steps=60, optimizers=["gd", "momentum"], momentum=0.65), FOLDER / "momentum.png")
plot_trace(trace(lr=0.1, steps=80, optimizers=["adagrad", "rmsprop", "adam"]), FOLDER / "adaptive.png")
plot_sweep(sweep(), FOLDER / "sweep.png")
draw_language_models()
draw_degrees()
draw_own_model()
