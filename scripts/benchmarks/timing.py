"""Timing contenders side by side, and the rows of the results table."""

import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

TORCHHW = [sys.executable, "-m", "torchhw"]


class Row(NamedTuple):
    job: str
    seconds: float
    peer: str = ""
    peer_seconds: float = math.nan
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Median seconds a call. After a warm-up they take turns, so that drift hits all alike."""
    repeats = {}
    for name, run in contenders.items():
        run()
        repeats[name] = max(1, int(0.02 / _seconds(run, 1)))
    samples = [
        {name: _seconds(run, repeats[name]) for name, run in contenders.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def versus(
    job: str, ours: Callable[[], object], peers: Mapping[str, Callable[[], object]], rounds: int = 5
) -> Row:
    """Our time beside the fastest peer's."""
    times = race({"": ours, **peers}, rounds)
    best = min(peers, key=times.__getitem__, default="")
    return Row(job, times[""], best, times[best] if best else math.nan)


def _seconds(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


class Process(NamedTuple):
    seconds: float
    megabytes: float
    output: str


# A child's peak memory starts from its parent's, so a small parent has to do the measuring.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
print("\\n", time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status)
"""


def process(
    command: Sequence[object], runs: int = 3, env: Mapping[str, str] | None = None, check: bool = True
) -> Process:
    """The median run of a whole command, in an empty folder."""
    results = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            arguments = [sys.executable, "-c", _MEASURE, *map(str, command)]
            done = subprocess.run(arguments, cwd=Path(folder), env=env, capture_output=True, text=True)
        if check and done.returncode:
            raise RuntimeError(done.stderr)
        output, _, figures = done.stdout.rstrip().rpartition("\n")
        seconds, megabytes = map(float, figures.split())
        results.append(Process(seconds, megabytes, output))
    return sorted(results)[len(results) // 2]


def duration(seconds: float) -> str:
    unit, size = next((pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    return f"{seconds / size:.3g} {unit}"


def print_table(title: str, rows: Iterable[Row], mean: bool = False) -> None:
    print(
        f"\n### {title}\n\n| job | torchhw | peer | peer's time | ratio | note |\n|---|--:|---|--:|--:|---|"
    )
    ratios = []
    for row in rows:
        versus_peer = f"{duration(row.peer_seconds)} | {row.ratio:,.2f}×" if row.peer else " | "
        print(
            f"| {row.job} | {duration(row.seconds)} | {row.peer} | {versus_peer} | {row.note} |", flush=True
        )
        ratios.append(row.ratio)
    if mean:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×.")
