"""A finished run for TensorBoard: its loss curve, and the settings and outcomes that the HParams tab lists.

The file is built from TensorBoard's own records, since its helpers for hyperparameters need TensorFlow.
"""

import math
import re
import time
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from torchhw.storage.files import PathLike, replacing

_MOST_POINTS = 1000  # TensorBoard shows no more of a curve
_UNSAFE_IN_A_FOLDER_NAME = re.compile(r"[^\w ()=.,+-]|^\.")
_LONGEST_NAME = 60  # characters, of up to 4 bytes each, where a file system allows 255 bytes


def log_run(
    folder: PathLike,
    name: str,
    settings: Mapping[str, str | float],
    losses: np.ndarray,
    outcomes: Mapping[str, float],
) -> None:
    """Write a run into a new folder of its own under `folder`."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    own = _new_folder(Path(folder), name)
    events = [Event(file_version="brain.Event:2"), _settings_event(settings)]
    for step, tag, value in _points(losses, outcomes):
        events.append(Event(step=step, summary={"value": [{"tag": tag, "simple_value": value}]}))
    now = time.time()
    with replacing(own / f"events.out.tfevents.{now:.0f}.race") as draft, draft.open("wb") as file:
        writer = RecordWriter(file)
        for event in events:
            event.wall_time = now
            writer.write(event.SerializeToString())


def _new_folder(parent: Path, name: str) -> Path:
    """Never an earlier run's folder, in which the two curves would be tangled."""
    safe = _UNSAFE_IN_A_FOLDER_NAME.sub("-", name)
    if len(safe) > _LONGEST_NAME:  # the end holds the step size
        safe = f"{safe[: _LONGEST_NAME // 2]}--{safe[-_LONGEST_NAME // 2 :]}"
    numbers = count(2)
    folder = parent / safe
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            folder = parent / f"{safe} ({next(numbers)})"


def _settings_event(settings: Mapping[str, str | float]) -> Any:
    """It names no group, since TensorBoard would average two races' runs of the same name."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.hparams import metadata
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    content = HParamsPluginData()
    for key, value in settings.items():
        if isinstance(value, str):
            content.session_start_info.hparams[key].string_value = value
        else:
            content.session_start_info.hparams[key].number_value = value
    event = Event()
    event.summary.value.add(
        tag=metadata.SESSION_START_INFO_TAG,
        metadata=metadata.create_summary_metadata(content),
        tensor=metadata.NULL_TENSOR,
    )
    return event


def _points(losses: np.ndarray, outcomes: Mapping[str, float]) -> Iterator[tuple[int, str, float]]:
    """Step, tag and value. A long curve is thinned out evenly, and keeps both its ends."""
    last = len(losses) - 1
    for step in np.linspace(0, last, min(len(losses), _MOST_POINTS)).round().astype(int).tolist():
        yield step, "loss", float(losses[step])
    for tag, value in outcomes.items():
        if math.isfinite(value):
            yield last, tag, value
