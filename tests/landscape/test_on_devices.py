"""`trace`, `sweep` and their pictures away from the CPU: on the pretend device, and on a GPU if any."""

import numpy as np
import pytest
import torch

from torchhw.landscape import sweep, trace
from torchhw.landscape.sliders import Sliders
from torchhw.progress import silent
from torchhw.report.sweep_plot import sweep_figure
from torchhw.report.trace_plot import trace_figure


def bowl_on(device):
    scales = torch.tensor([50.0, 1.0], dtype=torch.float64).to(device)
    return lambda point: (scales * point * point).sum()


def test_a_trace_of_a_function_that_holds_a_tensor(device):
    reports, expected_reports = [], []
    traced = trace(bowl_on(device), [1, 1], 0.1, 170, ["gd", "adam"], device=device, callback=reports.append)
    expected = trace(bowl_on("cpu"), [1, 1], 0.1, 170, ["gd", "adam"], callback=expected_reports.append)
    assert len(expected.runs["gd"].points) < 170  # it overflows in the middle of a batch
    for name, run in traced.runs.items():
        for field in ("points", "values", "gradients", "effective_lrs", "diverged"):
            np.testing.assert_allclose(getattr(run, field), getattr(expected.runs[name], field), 1e-6)
    assert [(each.run, each.step) for each in reports] == [(each.run, each.step) for each in expected_reports]
    assert trace_figure(traced).axes[0].collections  # the contours


def test_a_sweep_of_a_function_that_holds_a_tensor(device):
    settings = {"start": [1, 1], "steps": 125, "optimizers": "momentum", "lrs": [0.01, 0.021, 0.05]}
    swept = sweep(bowl_on(device), device=device, **settings).maps["momentum"]
    expected = sweep(bowl_on("cpu"), **settings).maps["momentum"]
    for field in ("steps", "diverged", "theory"):
        np.testing.assert_allclose(getattr(swept, field), getattr(expected, field))


@pytest.mark.parametrize("run", [trace, sweep])
def test_a_hundred_more_steps_wait_once_more(pretend, run):
    def waits(steps):
        pretend.waits = 0
        run("50x^2 + y^2", steps=steps, optimizers="adam", device="meta", callback=lambda progress: None)
        return pretend.waits

    assert waits(150) == waits(50) + 1


@pytest.mark.parametrize("function", ["bowl", lambda x, y: 50 * x**2 + y**2])
def test_torchs_default_device_is_not_used(function):
    with torch.device("meta"):
        traced, swept = trace(function, steps=2), sweep(function, steps=2)
        trace_figure(traced)
        sweep_figure(swept)
    assert traced.runs["gd"].points[2] == pytest.approx([81, 0.64])
    assert swept.maps["gd"].theory == pytest.approx([0.02])


def test_the_curves_of_a_page(device):
    def last_points(device):
        traced = trace(bowl_on(device), [1, 1], 0.001, 5, "momentum", decay=0.1, device=device)
        explored = Sliders(traced.surface, traced.variants, traced.steps).explore(traced.runs, silent)
        return [curve.points[-1] for (curve,) in explored.curves]

    np.testing.assert_allclose(last_points(device), last_points("cpu"), 1e-6)
