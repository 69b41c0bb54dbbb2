"""The sparse model beside KenLM: python language_models.py [TRAIN TEST [LARGE]]

With LARGE, it also fits 10 and 100 million tokens that are recombined from TRAIN.
KenLM's `lmplz` and `build_binary` must be on PATH. Without them the rows have no peer.
"""

import compileall
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import kenlm
import numpy as np
from kneser_ney import lines_of
from timing import TORCHHW, Process, Row, print_table, process, versus

from torchhw import lm
from torchhw.lm.sources import help_topics

FIT = ["lm", "fit", "--json", "--out"]


def write_text(path: Path, words: int, seed: int = 0) -> Path:
    """Made-up text with Zipf's frequencies, in which half the words follow from the one before."""
    random = np.random.default_rng(seed)
    ids = random.zipf(1.25, words) % 30_000
    follows = np.flatnonzero(random.random(words - 1) < 0.5) + 1
    ids[follows] = (ids[follows - 1] * 31 + random.zipf(1.8, len(follows))) % 30_000
    path.write_text("\n".join(" ".join(f"w{i}" for i in line) for line in ids.reshape(-1, 25).tolist()))
    return path


def write_recombined(path: Path, source: Path, tokens: int) -> Path:
    """A long text with the words and short phrases of a real one, but mostly new runs of five words.

    Each line copies from the source. After half its words it jumps to another use of that word, and after
    one in ten it jumps anywhere.
    """
    corpus, random = lm.Corpus.read(source), np.random.default_rng(0)
    ids = corpus.ids[corpus.ids > 0]
    words, by_word, counts = np.array(corpus.vocabulary.tokens, object), ids.argsort(), np.bincount(ids)
    with path.open("w") as file:
        for _ in range(tokens // 1_000_000):
            places, columns = random.integers(len(ids), size=10_000), []
            for _ in range(99):
                columns.append(word := ids[places])
                other_use = by_word[counts.cumsum()[word] - 1 - random.integers(counts[word])]
                chance, anywhere = random.random(len(word)), random.integers(len(ids), size=len(word))
                places = (np.select([chance < 0.1, chance < 0.6], [anywhere, other_use], places) + 1) % len(
                    ids
                )
            file.writelines(" ".join(line) + "\n" for line in words[np.transpose(columns)])
    return path


def for_kenlm(text: str) -> str:
    """lmplz refuses a literal <unk>, so an ordinary word takes its place. Blank lines are dropped."""
    return "\n".join(line for line in text.replace("<unk>", "_unk_").split("\n") if line.strip()) + "\n"


def kenlm_fit(train: Path, out: Path, runs: int = 3) -> Process | None:
    if not shutil.which("lmplz"):
        return None
    text, arpa = out.with_suffix(".txt"), out.with_suffix(".arpa")
    text.write_text(for_kenlm(train.read_text()))
    memory = f"{max(600, 20 * train.stat().st_size >> 20)}M"  # about where it is quickest
    estimate = ["lmplz", "-o", 5, "-S", memory, "--discount_fallback", "--text", text, "--arpa", arpa]
    both = " && ".join(shlex.join(map(str, words)) for words in (estimate, ["build_binary", arpa, out]))
    return process(["sh", "-c", both], runs)


def fit_row(job: str, ours: Process, theirs: Process | None = None, note: str = "") -> Row:
    if theirs is None:
        return Row(job, ours.seconds, note=f"{ours.megabytes:,.0f} MB{note}")
    memory = f"{ours.megabytes:,.0f} MB against {theirs.megabytes:,.0f}"
    return Row(job, ours.seconds, "`lmplz`, `build_binary`", theirs.seconds, memory + note)


def fitting_rows(train: Path, test: Path, large: Path | None, folder: Path) -> Iterator[Row]:
    """Leaves each kind of model in `folder`."""
    process(
        [*TORCHHW, *FIT, folder / "model", test, "--recall", 9, "--classes"], runs=1
    )  # fills the kernel cache
    kinds = {
        "model": [],
        "ngram": ["--features", "ngram"],
        "pruned": ["--prune", "1"],
        "recall": ["--recall", "1000"],
        "classes": ["--classes"],
        "both": ["--classes", "--recall", "1000"],
    }
    fits = {}
    for name, options in kinds.items():
        fits[name] = process([*TORCHHW, *FIT, folder / name, train, *options])
        theirs = None if options else kenlm_fit(train, folder / "kenlm.bin")
        perplexity = lm.LanguageModel.load(folder / name).evaluate_files(test).perplexity
        note = f"; a file of {(folder / name).stat().st_size / 1e6:.1f} MB; perplexity {perplexity:.2f}"
        job = (
            f"with `{' '.join(options)}`"
            if options
            else f"`lm fit`, {json.loads(fits[name].output)['events']:,} tokens"
        )
        yield fit_row(job, fits[name], theirs, note)

    as_arpa = process([*TORCHHW, *FIT, folder / "ngram.arpa", train], runs=1)
    lines = [line for line in test.read_text().split("\n") if line.strip()]
    log10 = sum(map(kenlm.Model(str(folder / "ngram.arpa")).score, lines))
    perplexity = 10 ** (-log10 / sum(len(line.split()) + 1 for line in lines))
    yield fit_row("with `--out model.arpa`", as_arpa, note=f"; perplexity {perplexity:.2f} in KenLM")

    tiny, flat, out = folder / "tiny.txt", folder / "flat.txt", folder / "other"
    tiny.write_text("a b")
    empty = process([*TORCHHW, *FIT, out, tiny], runs=1).megabytes

    def large_row(job: str, text: Path, *options: object, with_peer: bool = False) -> Row:
        ours = process([*TORCHHW, *FIT, out, text, *options], runs=1)
        events = json.loads(ours.output)["events"]
        note = f"; {(ours.megabytes - empty) * 1e6 / events:.0f} bytes a token"
        theirs = kenlm_fit(text, folder / "large.bin", runs=1) if with_peer else None
        return fit_row(job.format(events), ours, theirs, note)

    np.savetxt(flat, np.random.default_rng(0).integers(2000, size=(80_000, 25)), "w%d")
    yield large_row("2,000,000 words drawn evenly from 2,000", flat)
    if large:
        process([*TORCHHW, *FIT, out, large, "--steps", 0], runs=1)  # a large vocabulary has its own kernels
        yield large_row("`lm fit`, {:,} tokens", large, with_peer=True)
        yield large_row("with `--prune 1`", large, "--prune", 1)
        for tokens in (10**7, 10**8):
            text = write_recombined(folder / "recombined.txt", train, tokens)
            yield large_row("{:,} recombined tokens", text, with_peer=tokens == 10**7)


def scoring_rows(test: Path, folder: Path) -> Iterator[Row]:
    text = test.read_text()
    sentences = [" ".join(words[:20]) for words in map(str.split, text.split("\n")) if len(words) >= 20]
    their_text, their_sentences = for_kenlm(text), for_kenlm("\n".join(sentences)).splitlines()
    peer = kenlm.Model(str(folder / "kenlm.bin")) if (folder / "kenlm.bin").exists() else None

    def beside_kenlm(
        job: str, ours: Callable[[], object], theirs: Callable[[], object], calls: int = 1
    ) -> Row:
        row = versus(job, ours, {"KenLM": theirs} if peer else {}, rounds=15)
        return row._replace(seconds=row.seconds / calls, peer_seconds=row.peer_seconds / calls)

    for name, label in (("model", ""), ("ngram", ", `ngram`")):
        model = lm.LanguageModel.load(folder / name)
        events = model.evaluate(text).events
        yield beside_kenlm(
            f"splitting and scoring {events:,} tokens{label}",
            partial(model.evaluate, text),
            lambda: list(map(peer.score, their_text.splitlines())),
        )
        for job, calls in (
            ("a sentence of 20 words, each new", len(sentences)),
            ("one sentence over and over", 1),
        ):
            ours, theirs = (each[:calls] * (len(sentences) // calls) for each in (sentences, their_sentences))
            yield beside_kenlm(
                job + label,
                lambda score=model.score, ours=ours: list(map(score, ours)),
                lambda theirs=theirs: list(map(peer.score, theirs)),
                len(ours),
            )
    model, recalling = (lm.LanguageModel.load(folder / name) for name in ("model", "recall"))
    words, their_words = (each.split()[:20_000] for each in (text, their_text))
    yield beside_kenlm(
        "`advance`, a word",
        partial(decode, model, words),
        lambda: decode_in_kenlm(peer, their_words),
        len(words),
    )
    row = versus("`advance` with recall", partial(decode, recalling, words[:5000]), {}, 3)
    yield row._replace(seconds=row.seconds / 5000)
    row = versus("scoring with recall", partial(recalling.evaluate, text), {}, 3)
    yield row._replace(note=f"{events / row.seconds:,.0f} tokens a second")

    (folder / "small.txt").write_text("\n".join(sentences[:20]))
    command = [*TORCHHW, "lm", "eval", folder / "model"]
    small, importing = (
        process([*command, folder / "small.txt"], 5),
        process([sys.executable, "-c", "import torch"], 5),
    )
    yield Row(
        "`lm eval`, 400 words",
        small.seconds,
        "`import torch`",
        importing.seconds,
        f"{small.megabytes:,.0f} MB",
    )
    (folder / "long.txt").write_text(text * 100)
    yield fit_row(f"`lm eval`, {100 * events:,} tokens", process([*command, folder / "long.txt"], 1))
    yield versus("loading the model", partial(lm.LanguageModel.load, folder / "model"), {}, 3)
    tokens = sum(len(line.split()) + 1 for line in model.sample(100, seed=0))
    row = versus("sampling 100 lines", partial(model.sample, 100, seed=0), {}, 3)
    yield row._replace(note=f"{tokens / row.seconds:,.0f} tokens a second")
    yield versus("`compare` on Python's help topics, by character", partial(lm.compare, help_topics()), {}, 1)


def mixing_rows(train: Path, test: Path, folder: Path) -> Iterator[Row]:
    """The general model is of `train`, and the domain is Python's help, cut into blocks of 50 lines."""
    lines = lines_of(help_topics("word"))
    own, valid, held_out = (
        "\n".join(line for number, line in enumerate(lines) if number // 50 % 10 in tenths)
        for tenths in (range(8), [8], [9])
    )
    parts = [lm.LanguageModel.load(folder / "ngram"), lm.fit(lm.Corpus.from_text(own), "ngram")]
    mixture, text = lm.mix(parts, valid=valid), test.read_text()
    sentences = [" ".join(words[:20]) for words in map(str.split, text.split("\n")) if len(words) >= 20]
    words = text.split()[:20_000]
    for job, calls, score in (
        ("a mixture of two: a whole text", 1, lambda model: model.evaluate(text)),
        ("a sentence of 20 words", len(sentences), lambda model: list(map(model.score, sentences))),
        ("`advance`, a word", len(words), lambda model: decode(model, words)),
    ):
        row = versus(job, partial(score, mixture), {"its two parts": lambda f=score: list(map(f, parts))}, 15)
        yield row._replace(seconds=row.seconds / calls, peer_seconds=row.peer_seconds / calls)

    joined = lm.fit(lm.Corpus.from_text(f"{train.read_text()}\n{own}"), "ngram")
    models = {"the domain's model": parts[1], "texts joined": joined, "mixture": mixture}
    note = ", ".join(f"{name} {model.evaluate(held_out).perplexity:.1f}" for name, model in models.items())
    row = versus("fitting its weights", partial(lm.mix, parts, valid=valid), {}, 3)
    yield row._replace(
        note=f"weights {mixture.weights[0]:.2f} and {mixture.weights[1]:.2f}; perplexity: {note}"
    )
    row = versus("writing it as ARPA", partial(mixture.save, folder / "mixture.arpa"), {}, 1)
    peer = kenlm.Model(str(folder / "mixture.arpa"))
    known = [score for line in held_out.split("\n") for score, _, new in peer.full_scores(line) if not new]
    ours = mixture.evaluate(held_out).perplexity_known
    yield row._replace(
        note=f"perplexity on known words {10 ** -np.mean(known):.2f} in KenLM, against {ours:.2f}"
    )

    path = str(folder / "kenlm.arpa" if (folder / "kenlm.arpa").exists() else folder / "ngram.arpa")
    job = f"loading an ARPA file of {Path(path).stat().st_size / 1e6:.0f} MB"
    yield versus(job, partial(lm.LanguageModel.load, path), {"KenLM": partial(kenlm.Model, path)}, 3)
    ours, theirs = (
        process([sys.executable, "-c", f"{code}({path!r})"], 5)
        for code in ("from torchhw import lm; lm.LanguageModel.load", "import kenlm; kenlm.Model")
    )
    memory = f"{ours.megabytes:,.0f} MB against {theirs.megabytes:,.0f}"
    yield Row("the same in a new process, with the imports", ours.seconds, "KenLM", theirs.seconds, memory)


def decode(model: lm.LanguageModel, words: list[str]) -> None:
    state = model.start()
    for word in words:
        state, _ = model.advance(state, word)


def decode_in_kenlm(model: kenlm.Model, words: list[str]) -> None:
    state = kenlm.State()
    model.BeginSentenceWrite(state)
    for word in words:
        earlier, state = state, kenlm.State()
        model.BaseScore(earlier, word, state)


def main(*paths: str) -> None:
    compileall.compile_dir(Path(lm.__file__).parents[1], quiet=1)  # as installing it would
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        given = [Path(path).resolve() for path in paths]
        texts = given or [
            write_text(folder / "train", 2_000_000),
            write_text(folder / "test", 200_000, seed=1),
        ]
        large = given[2] if given[2:] else None
        print_table("Fitting a language model", fitting_rows(texts[0], texts[1], large, folder))
        print_table("Using a language model", scoring_rows(texts[1], folder))
        print_table("Mixtures and ARPA files", mixing_rows(texts[0], texts[1], folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
