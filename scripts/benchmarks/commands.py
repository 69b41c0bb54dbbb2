"""Whole commands, start-up included: at a usual size, at ten times that, and with an empty kernel cache."""

import compileall
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from language_models import write_text
from timing import TORCHHW, Row, duration, print_table, process

import torchhw as package

ADAM_STEP = "import torch; from {} import Adam; x = torch.ones(9); x.grad = x.clone(); Adam([x]).step()"
SCIKIT_LEARN = """
import sys, pandas; from sklearn.linear_model import LinearRegression
table = pandas.read_csv(sys.argv[1]); y = table.pop("y"); print(LinearRegression().fit(table, y).coef_)
"""
STATSMODELS = """
import sys, pandas, statsmodels.formula.api as smf
table = pandas.read_csv(sys.argv[1])
print(smf.ols("y ~ " + " + ".join(table.columns.drop("y")), table).fit().summary())
"""
DISTINCT_ROWS = 100_000  # a longer table repeats them, since numpy writes slowly


def write_table(path: Path, rows: int, levels: int = 0) -> Path:
    """Ten inputs and a target, after a column of text if it has `levels`."""
    random, text = np.random.default_rng(0), io.StringIO()
    np.savetxt(text, random.normal(size=(min(rows, DISTINCT_ROWS), 11)), "%.6f", ",")
    names, lines = [*(f"x{index}" for index in range(10)), "y"], text.getvalue().splitlines(keepends=True)
    if levels:
        names, lines = ["group", *names], [f"level {random.integers(levels)},{line}" for line in lines]
    with path.open("w") as file:
        file.write(",".join(names) + "\n")
        file.writelines(["".join(lines)] * (rows // len(lines)))
    return path


def rows(folder: Path) -> Iterator[Row]:
    def timed(
        job: str,
        command: list[object],
        peer: str = "",
        theirs: list[object] | None = None,
        cold: bool = False,
    ) -> Row:
        process(command, runs=1)
        ours = process(command)
        note = f"{ours.megabytes:,.0f} MB"
        if cold:
            with tempfile.TemporaryDirectory() as empty:
                first = process(command, 1, os.environ | {"NUMBA_CACHE_DIR": empty})
            note += f"; first run {duration(first.seconds)}"
        if not theirs:
            return Row(job, ours.seconds, note=note)
        their = process(theirs)
        row = Row(job, ours.seconds, note=f"{note}; theirs {their.megabytes:,.0f} MB")
        return row._replace(peer=peer, peer_seconds=their.seconds)

    def python(*arguments: object) -> list[object]:
        return [sys.executable, "-c", *arguments]

    def torchhw(words: str, *arguments: object) -> list[object]:
        return [*TORCHHW, *words.split(), *arguments]

    model = folder / "model"
    yield timed("`--help`", torchhw("--help"), "`import torch`", python("import torch"))
    yield timed(
        "a script with one Adam step",
        python(ADAM_STEP.format("torchhw.optim")),
        "with torch's Adam",
        python(ADAM_STEP.format("torch.optim")),
        cold=True,
    )
    table = write_table(folder / "table.csv", 300)
    yield timed(
        "`regress fit`, 300 rows",
        torchhw("regress fit --target y", table),
        "`import torch`",
        python("import torch"),
    )
    yield timed("the same by `mbgd`", torchhw("regress fit --target y --method mbgd", table), cold=True)
    for size in (100_000, 1_000_000, 10_000_000):
        write_table(table, size)
        fit = torchhw("regress fit --target y --out", model, table)
        yield timed(
            f"`regress fit`, {size:,} × 11", fit, "pandas and scikit-learn", python(SCIKIT_LEARN, table)
        )
        yield timed(f"`regress predict`, {size:,} rows", torchhw("regress predict", model, table))
    write_table(table, 1_000_000, levels=20)
    yield timed(
        "`regress fit`, 1,000,000 × 11 and 20 levels",
        torchhw("regress fit --target y", table),
        "pandas and statsmodels",
        python(STATSMODELS, table),
    )
    for scale in (1, 10):
        text, first = write_text(folder / "text", 50_000 * scale), scale == 1
        yield timed(
            f"`lm compare --unit char`, {text.stat().st_size:,} characters",
            torchhw("lm compare --unit char", text),
            cold=first,
        )
        yield timed(f"`lm fit`, {50_000 * scale:,} words", torchhw("lm fit --out", model, text), cold=first)
        yield timed(f"`lm eval`, {50_000 * scale:,} words", torchhw("lm eval", model, text), cold=first)
        yield timed(f"`lm sample --n {10 * scale}`", torchhw(f"lm sample --seed 0 --n {10 * scale}", model))
        yield timed(f"`trace --steps {100 * scale}`", torchhw(f"trace --steps {100 * scale}"))
        yield timed(f"`sweep --lr-count {500 * scale}`", torchhw(f"sweep --lr-count {500 * scale}"))
    yield timed("`devices`", torchhw("devices"))
    yield timed("`demo`", torchhw("demo"), cold=True)


def main() -> None:
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)  # as pip has compiled the peers
    with tempfile.TemporaryDirectory() as folder:
        print_table("Whole commands", rows(Path(folder)))


if __name__ == "__main__":
    main()
