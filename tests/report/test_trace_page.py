"""A trace's page, driven in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from torchhw.landscape import trace
from torchhw.optim import RuleOptimizer

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "</script><b>$a$ $data &amp; <!--"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a file. Afterwards the page must have asked for nothing else, and have met no error."""
    tab, requests, errors = browser.new_page(offline=True), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    address = Path("page.html").resolve().as_uri()

    def open_page(html):
        Path("page.html").write_text(html, encoding="utf-8")
        tab.goto(address)
        return tab

    yield open_page
    tab.close()
    assert (requests, errors) == ([address], [])


def slide(tab, slider, label):
    """With the keyboard, from the left end until the slider shows this label."""
    tab.locator(f"#{slider}").press("Home")
    for _ in range(50):
        if tab.inner_text(f"output[for={slider}]") == label:
            return
        tab.keyboard.press("ArrowRight")
    pytest.fail(f"the slider {slider} has no stop at {label}")


def drawn(tab, panel):
    """The points of each line that plotly shows."""
    lines = tab.evaluate(f"{panel}.data.filter(line => line.visible !== false).map(line => [line.x, line.y])")
    return [np.array(line).T for line in lines]


def test_the_sliders_lead_to_the_points_of_a_trace(show):
    optimizers = ["gd", "momentum", "adam"]
    traced = trace("bowl", lr=0.003, steps=12, optimizers=optimizers)
    tab = show(traced.page().html)
    as_traced = [run.points for run in traced.runs.values()]
    assert tab.locator("output").all_inner_texts() == ["0.003", "0.9", "12"]
    np.testing.assert_equal(drawn(tab, "paths")[1:], as_traced)

    slide(tab, "lr", "0.012")
    slide(tab, "coefficient", "0.5")
    slide(tab, "step", "7")
    runs = trace("bowl", lr=0.012, steps=7, optimizers=optimizers, momentum=0.5, betas=(0.5, 0.999)).runs
    np.testing.assert_allclose(drawn(tab, "paths")[1:], [run.points for run in runs.values()])
    np.testing.assert_allclose(np.array(drawn(tab, "losses"))[..., 1], [run.values for run in runs.values()])
    assert tab.locator("td.point").first.inner_text() == f"(-1.28e-5, {0.976**7:.6f})"  # GD's: (-0.2)^7
    assert tab.locator("td.settings").nth(1).inner_text() == "lr 0.012, momentum 0.5"
    assert tab.locator("#paths .scatterlayer .trace").count() == 4

    tab.click("#as-traced")
    tab.get_by_label("GD").uncheck()
    np.testing.assert_equal(drawn(tab, "paths")[1:], as_traced[1:])


def test_contours_are_level_and_the_frame_grows_with_the_paths(show):
    tab = show(trace("x^2 + 3y^2 + z", [1, 2, 5], lr=0.01, steps=10, optimizers="gd").page().html)
    slide(tab, "lr", "0.1")
    contours, path = drawn(tab, "paths")
    least_x, _ = tab.evaluate("paths.layout.xaxis.range")
    assert least_x < path[-1, 0] == pytest.approx(0.8**10)
    heights = contours[:, 0] ** 2 + 3 * contours[:, 1] ** 2
    assert np.nanmax(abs(np.diff(heights))) < 1e-3 * np.nanmax(heights) < np.nanstd(heights)
    assert tab.locator("#note").is_visible()


def test_one_variable_within_limits_and_an_overflow(show):
    tab = show(trace("x^4", lr=0.125, steps=9, optimizers="gd").page(xlim=(-2, 2), ylim=(0, 3)).html)
    graph, path = drawn(tab, "paths")
    assert graph[:, 1] == pytest.approx(graph[:, 0] ** 4)
    assert path[:2].tolist() == [[1, 1], [0.5, 0.0625]]
    assert tab.locator("#coefficient").is_disabled()
    tab.locator("#lr").press("End")
    length = len(trace("x^4", lr=12.5, steps=9, optimizers="gd").runs["gd"].values)
    assert tab.inner_text("td.verdict") == f"not finite at step {length}"
    assert tab.evaluate("[paths.layout.xaxis.range, paths.layout.yaxis.range]") == [[-2, 2], [0, 3]]


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_names_stay_text(show, in_a_notebook):
    def function(x, y):
        return x**2 + y**2

    function.__name__ = f"f {MARKUP} g"
    rule = type(MARKUP, (RuleOptimizer,), {"rule": staticmethod(lambda x, g, *, lr: x - lr * g)})
    page = trace(function, steps=2, optimizers=rule).page()
    tab = show(f"<meta charset=utf-8>{page._repr_html_()}" if in_a_notebook else page.html)
    shown = tab.frame_locator("iframe") if in_a_notebook else tab
    assert shown.locator("td.point").inner_text() == "(0.64, 0.64)"
    assert shown.locator("h1").inner_text() == f"Trace of f {MARKUP} g from (1, 1)"
    assert shown.locator(".label").inner_text() == MARKUP
    assert shown.locator("b").count() == 0
