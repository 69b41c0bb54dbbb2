"""A trace's page, driven in a real browser."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from torchhw.landscape import trace
from torchhw.optim import RuleOptimizer

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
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
    tabs, requests, errors = [], [], []
    address = Path("page.html").resolve().as_uri()

    def open_page(html, **device):
        Path("page.html").write_text(html, encoding="utf-8")
        tab = browser.new_page(offline=True, **device)
        tabs.append(tab)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
        tab.goto(address)
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert (set(requests), errors) == ({address}, [])


def slide(tab, slider, label):
    """With the keyboard, from the left end until the slider shows this label."""
    tab.locator(f"#{slider}").press("Home")
    for _ in range(60):
        if tab.inner_text(f"output[for={slider}]") == label:
            return
        tab.keyboard.press("ArrowRight")
    pytest.fail(f"the slider {slider} has no stop at {label}")


def drawn(tab, panel):
    """The points of each line that plotly shows."""
    lines = tab.evaluate(f"{panel}.data.filter(line => line.visible !== false).map(line => [line.x, line.y])")
    return [np.array(line, float).T for line in lines]


def frame(tab, panel="paths"):
    return tab.evaluate(f"[{panel}.layout.xaxis.range, {panel}.layout.yaxis.range]")


def centre(tab, panel):
    box = tab.locator(f"#{panel} .nsewdrag").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag_to_zoom(tab, panel):
    before, (x, y) = frame(tab, panel), centre(tab, panel)
    tab.mouse.move(x - 60, y - 60)
    tab.mouse.down()
    tab.mouse.move(x + 60, y + 60, steps=3)
    tab.mouse.up()
    tab.wait_for_timeout(400)  # or plotly would take the next click for a double click
    assert np.ptp(frame(tab, panel)[0]) < np.ptp(before[0]) / 2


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


def test_on_a_phone_everything_fits_and_a_swipe_scrolls(show):
    tab = show(trace("rosenbrock", steps=20).page().html, **PHONE)
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert all(slider.bounding_box()["width"] > 320 for slider in tab.locator("form input").all())
    for part in ("#legend", "#paths"):
        box = tab.locator(part).bounding_box()
        assert box["y"] + box["height"] <= 640 and box["x"] + box["width"] <= 360

    before, (x, y) = frame(tab), centre(tab, "paths")
    screen = tab.context.new_cdp_session(tab)
    for kind, way in [("touchStart", 0), *(("touchMove", way) for way in range(20, 121, 20))]:
        screen.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x + way / 3, "y": y - way}]}
        )
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.wait_for_timeout(400)
    assert tab.evaluate("scrollY") > 0 and frame(tab) == before
    tab.locator("#paths [data-title='Zoom in']").tap()
    assert np.ptp(frame(tab)[0]) == pytest.approx(np.ptp(before[0]) / 2)


@pytest.mark.parametrize("panel", ["paths", "losses"])
def test_a_zoom_is_kept_under_each_slider_until_the_paths_are_fitted(show, panel):
    tab = show(trace("bowl", lr=0.003, steps=12, optimizers=["momentum", "adam"]).page().html)
    as_traced = frame(tab, panel)
    drag_to_zoom(tab, panel)
    zoomed = frame(tab, panel)
    for slider in ("lr", "coefficient", "step"):
        for key in ("Home", "End", "ArrowLeft"):
            tab.locator(f"#{slider}").press(key)
            assert frame(tab, panel) == zoomed
    tab.get_by_role("checkbox", name="Momentum").uncheck()
    assert frame(tab, panel) == zoomed

    tab.click("#fit")
    fitted = frame(tab, panel)
    assert fitted not in (zoomed, as_traced)
    drag_to_zoom(tab, panel)
    tab.mouse.dblclick(*centre(tab, panel))
    tab.wait_for_timeout(400)
    assert frame(tab, panel) == fitted


def test_a_line_ends_where_the_table_says(show):
    tab = show(trace("bowl", steps=20, optimizers=["gd", "adam"]).page().html)
    assert np.isnan(drawn(tab, "paths")[1]).any()  # no stripes across the frame
    for step, point in [(2, (81, 0.64)), (6, (9**6, 0.8**6))]:
        slide(tab, "step", str(step))
        assert tab.locator("td.point").first.inner_text() == "({:g}, {:g})".format(*point)
        assert drawn(tab, "paths")[1][-1] == pytest.approx(point)
    tab.evaluate("Plotly.relayout(paths, {'xaxis.range': [-1e6, 1e6]})")
    assert drawn(tab, "paths")[1][:, 0] == pytest.approx((-9.0) ** np.arange(7))


def test_the_frame_shrinks_to_the_paths_that_are_shown_and_keeps_its_contours(show):
    tab = show(trace("bowl", steps=2, optimizers=["gd", "adam"]).page().html)

    def assert_fits():
        contours, *paths = drawn(tab, "paths")
        points, (low, high) = np.concatenate(paths), np.array(frame(tab)).T
        assert ((low < points) & (points < high)).all()
        assert (high - low).max() < 1.5 * np.ptp(points, axis=0).max()
        assert ((low < contours) & (contours < high)).all(axis=1).sum() > 100

    assert_fits()
    tab.get_by_label("GD").uncheck()
    assert_fits()
    tab.get_by_label("GD").check()
    slide(tab, "lr", "0.01")
    assert_fits()


@pytest.mark.parametrize("function", ["rosenbrock", "x^4 - 3x^2 + x"])
def test_the_page_opens_with_the_frames_of_the_picture(show, function):
    traced = trace(function, steps=20)
    tab, (paths, losses, _) = show(traced.page().html), traced.plot().axes
    assert frame(tab)[0] == pytest.approx(paths.get_xlim())
    scaled = losses.yaxis.get_transform().transform(np.array(losses.get_ylim()))
    assert frame(tab, "losses")[1] == pytest.approx(scaled)


def test_after_back_the_boxes_and_the_lines_agree(show):
    tab = show(trace(steps=2, optimizers=["gd", "adam"]).page().html)
    tab.get_by_label("GD").uncheck()
    tab.goto("about:blank")
    tab.go_back()
    tab.wait_for_timeout(400)
    ticked = [box.is_checked() for box in tab.locator("#legend input").all()]
    assert tab.evaluate("paths.data.slice(1).map(line => line.visible)") == ticked


def test_the_words_around_gds_limit(show):
    tab = show(trace("bowl", lr=0.01, steps=20, optimizers="gd").page().html)
    factor = (50 + 0.96**40) / (50 + 0.96**30)  # x swings between 1 and -1, and y shrinks
    for lr, word in [("0.02", f"f × {factor:.4g} in the last 5 steps"), ("0.0202", "diverges")]:
        slide(tab, "lr", lr)
        assert tab.inner_text("td.verdict") == word


def test_losses_below_zero_are_drawn_as_they_are(show):
    follow = partial(trace, "x^4 - 3x^2 + x", steps=20, optimizers="momentum")
    tab = show(follow().page().html)
    slide(tab, "lr", "0.5")
    values = follow(lr=0.5).runs["momentum"].values
    assert tab.evaluate("losses.layout.yaxis.type") == "linear"
    assert drawn(tab, "losses")[0][:, 1] == pytest.approx(values.clip(max=1e30))


def test_the_table_has_the_third_variable_and_the_title_the_noise(show):
    traced = trace("x^2 + y^2 + z^2", [1, 2, 3], steps=1, optimizers="gd", noise=0.5, seed=1)
    tab = show(traced.page().html)
    assert tab.inner_text("#variables") == "(x, y, z)"
    point = [float(number) for number in tab.inner_text("td.point").strip("()").split(",")]
    assert point == pytest.approx(traced.runs["gd"].points[1], rel=1e-5)
    assert tab.inner_text("h1").endswith("noise 0.5, seed 1")


def test_keys_zoom_and_move_a_view(show):
    tab = show(trace("bowl", lr=0.003, steps=12, optimizers="gd").page().html)
    before = np.array(frame(tab))
    tab.locator("#paths").press("+")
    zoomed = np.array(frame(tab))
    assert np.ptp(zoomed, axis=1) == pytest.approx(0.8 * np.ptp(before, axis=1))
    tab.keyboard.press("ArrowRight")
    tab.keyboard.press("ArrowDown")
    assert frame(tab) == pytest.approx(zoomed + np.ptp(zoomed, axis=1)[:, None] * [[0.1], [-0.1]])


def test_a_zoom_does_not_keep_negative_losses_on_a_log_axis(show):
    tab = show(trace("saddle").page().html)
    slide(tab, "lr", "0.0005")
    assert tab.evaluate("losses.layout.yaxis.type") == "log"
    tab.locator("#losses").press("-")
    slide(tab, "lr", "0.05")
    assert tab.evaluate("losses.layout.yaxis.type") == "linear" and frame(tab, "losses")[1][0] < 0


def test_contours_close_only_around_a_true_minimum(show):
    from matplotlib.path import Path as Outline

    tab = show(trace("rosenbrock", steps=2000).page().html)
    tab.evaluate("Plotly.relayout(paths, {'xaxis.range': [0.8, 1.2], 'yaxis.range': [0.8, 1.2]})")
    points = drawn(tab, "paths")[0]
    lines = [each[1:] for each in np.split(points, np.flatnonzero(np.isnan(points[:, 0])))[1:]]
    assert len(lines) > 5
    assert all(Outline(each).contains_point((1, 1)) for each in lines if (each[0] == each[-1]).all())


def test_a_phone_shows_the_whole_legend(show):
    tab = show(trace(lr=[0.001, 0.002, 0.004], steps=3, optimizers=["momentum", "adam"]).page().html, **PHONE)
    assert tab.evaluate("legend.scrollHeight <= legend.clientHeight")
