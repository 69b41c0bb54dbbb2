"""The picture of a comparison of devices."""

from itertools import cycle

from torchhw.devices import Measurement
from torchhw.report.figures import BLUE, GREEN, ORANGE, PURPLE, new_figure, save_figure
from torchhw.storage.files import PathLike


def plot_devices(measurements: list[Measurement], path: PathLike) -> None:
    jobs = list(dict.fromkeys(each.job for each in measurements))
    targets = list(dict.fromkeys(each.target for each in measurements))
    figure = new_figure(10, 1.5 + 0.32 * len(measurements))
    axes, height = figure.subplots(), 0.8 / len(targets)
    for place, (target, color) in enumerate(zip(targets, cycle((BLUE, ORANGE, GREEN, PURPLE)))):
        own = [each for each in measurements if each.target == target]
        rows = [jobs.index(each.job) - 0.4 + (place + 0.5) * height for each in own]
        bars = axes.barh(rows, [each.seconds for each in own], height, color=color, label=target)
        if place:
            notes = [
                f"{each.speed_ratio:.2g}× the speed; differs by {each.largest_difference:.1g}" for each in own
            ]
            axes.bar_label(bars, notes, padding=4, fontsize=9)
    seconds = [each.seconds for each in measurements]
    axes.set(xscale="log", xlim=(min(seconds) / 2, max(seconds) * 100), xlabel="seconds (shorter is faster)")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.invert_yaxis()
    axes.set_title("The same jobs on each device")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)
