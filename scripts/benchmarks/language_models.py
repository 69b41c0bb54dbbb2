"""The sparse model beside IRSTLM, and its parts: python language_models.py [TRAIN TEST [LARGE]]"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from timing import TORCHHW, Row, print_table, process, versus

from torchhw import lm
from torchhw.lm.sources import help_topics


def write_text(path: Path, words: int, seed: int = 0) -> Path:
    """Made-up text with Zipf's frequencies, in which half the words follow from the one before."""
    random = np.random.default_rng(seed)
    ids = random.zipf(1.25, words) % 30_000
    follows = np.flatnonzero(random.random(words - 1) < 0.5) + 1
    ids[follows] = (ids[follows - 1] * 31 + random.zipf(1.8, len(follows))) % 30_000
    path.write_text("\n".join(" ".join(f"w{i}" for i in line) for line in ids.reshape(-1, 25).tolist()))
    return path


def rows(train: Path, test: Path, large: Path | None, folder: Path) -> Iterator[Row]:
    saved = folder / "model"
    fit = [*TORCHHW, "lm", "fit", "--json", "--out"]
    process([*fit, saved, test], runs=1)  # fills the kernel cache
    ours = process([*fit, saved, train])
    facts = json.loads(ours.output)
    row = Row(f"`lm fit`, {facts['events']:,} tokens", ours.seconds, note=f"{ours.megabytes:,.0f} MB")
    if shutil.which("irstlm"):
        lines = (f"<s> {line.strip()} </s>\n" for line in train.read_text().split("\n") if line.strip())
        (folder / "marked").write_text("".join(lines))
        theirs = process(
            ["irstlm", "tlm", f"-tr={folder / 'marked'}", "-n=5", "-lm=ikn", "-ps=no"], check=False
        )
        row = row._replace(peer="IRSTLM, order 5", peer_seconds=theirs.seconds)
    yield row
    if large:
        big = process([*fit, folder / "large", large], runs=1)
        growth = (
            f"{big.seconds / ours.seconds:.1f}× the time, {big.megabytes / ours.megabytes:.1f}× the memory"
        )
        yield Row(
            f"`lm fit`, {json.loads(big.output)['events']:,} tokens",
            big.seconds,
            note=f"{big.megabytes:,.0f} MB; {growth}",
        )
    scored = process([*TORCHHW, "lm", "eval", saved, test, "--json"])
    yield Row(
        "`lm eval`",
        scored.seconds,
        note=f"{scored.megabytes:,.0f} MB; perplexity {json.loads(scored.output)['perplexity']:.2f}",
    )

    model = lm.LanguageModel.load(saved)
    for path in (test, train):
        text = path.read_text()
        events = model.evaluate(text).events
        row = versus(f"splitting and scoring {events:,} tokens", partial(model.evaluate, text), {})
        yield row._replace(note=f"{events / row.seconds / 1e6:.1f} million a second")
    yield versus("reading the training text", partial(lm.Corpus.read, train), {}, 3)
    yield versus(f"saving {facts['weights']:,} weights", partial(model.save, folder / "copy"), {}, 3)
    yield versus("loading them", partial(lm.LanguageModel.load, saved), {}, 3)
    tokens = sum(len(line.split()) + 1 for line in model.sample(100, seed=0))
    row = versus("sampling 100 lines", partial(model.sample, 100, seed=0), {}, 3)
    yield row._replace(note=f"{tokens / row.seconds:,.0f} tokens a second")
    yield versus("`compare` on Python's help topics, by character", partial(lm.compare, help_topics()), {}, 1)


def main(*paths: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        given = [Path(path).resolve() for path in paths]
        texts = given or [
            write_text(folder / "train", 2_000_000),
            write_text(folder / "test", 200_000, seed=1),
        ]
        print_table("Language models", rows(texts[0], texts[1], given[2] if given[2:] else None, folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
