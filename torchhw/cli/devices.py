"""`torchhw devices`."""

from typing import Annotated

from typer import Option

from torchhw.cli.options import RUNS, Json, Logdir, Plot, Seed
from torchhw.cli.output import curves_note, show, table, written_note
from torchhw.cli.watching import check_outputs, new_run, watching
from torchhw.runtime.device_choice import present_devices


def devices(
    device: Annotated[str | None, Option(help="Compare only this device with the CPU. Default: all.")] = None,
    plot: Plot = None,
    logdir: Logdir = RUNS,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Run the same training on every device present: agreement and speed."""
    check_outputs(plot=plot)
    folder = new_run(logdir, "devices")
    with watching(folder) as callback:
        from torchhw.devices import compare_devices
        from torchhw.report.devices_plot import plot_devices

        measurements = compare_devices(device, seed, callback)
    if plot := plot or (folder and folder / "devices.png"):
        plot_devices(measurements, plot)
    present = present_devices()
    rows = (
        (
            each.job,
            each.target,
            f"{each.seconds * 1000:.3f}",
            f"{each.speed_ratio:.2f}×",
            f"{each.largest_difference:.1e}",
        )
        for each in measurements
    )
    lines = [
        *["Only a CPU is present, so this compares its two back ends: compiled kernels and tensors."]
        * (len(present) == 1),
        *table(("job", "device", "ms", "speed", "largest difference"), rows, left=2),
        *written_note(plot),
        *curves_note(folder),
    ]
    result = {
        "devices": present,
        "jobs": [each._asdict() for each in measurements],
        "plot": plot,
        "logdir": folder,
    }
    show(as_json, result, lines)
