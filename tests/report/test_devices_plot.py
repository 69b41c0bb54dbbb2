import pytest

from torchhw.devices import Measurement
from torchhw.report.devices_plot import devices_figure


def test_each_bar_is_beside_its_job_and_only_the_other_devices_have_notes():
    seconds = {("a", "cpu"): 2, ("a", "gpu"): 1, ("b", "cpu"): 3, ("b", "gpu"): 6}
    rows = [
        Measurement(job, name, time, seconds[job, "cpu"] / time, 0) for (job, name), time in seconds.items()
    ]
    (axes,) = devices_figure(rows).axes
    assert [bar.get_width() for bar in axes.patches] == [2, 3, 1, 6]
    assert [bar.get_center()[1] for bar in axes.patches] == pytest.approx([-0.2, 0.8, 0.2, 1.2])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "b"]
    assert [note.get_text().split()[0] for note in axes.texts] == ["2×", "0.5×"]
