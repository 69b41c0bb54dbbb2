"""Our models inside real decoders, beside Kneser-Ney: python decoders.py TRAIN VALID TEST [gpt] [speech]

The texts are WikiText-2's. It downloads distilgpt2 and wav2vec2, and needs `lmplz` and `espeak-ng` on PATH.
"""

import io
import itertools
import re
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import kenlm
import numpy as np
import pyctcdecode
import torch
import transformers
from kneser_ney import kneser_ney
from scipy import optimize, signal
from scipy.io import wavfile
from timing import print_table, versus

from torchhw import lm

GPT, WAV2VEC2 = "distilbert/distilgpt2", "facebook/wav2vec2-base-960h"
WINDOW, VALID_ARTICLES, SENTENCES = 1024, 12, 300
KINDS = {
    "default": {},
    "with classes": {"classes": True},
    "with recall": {"recall": 1000},
    "with both": {"classes": True, "recall": 1000},
}


def lmplz(lines: list[str], order: int, path: Path) -> str:
    command = ["lmplz", "-o", str(order), "-S", "1G", "--discount_fallback", "--arpa", path]
    subprocess.run(command, input="\n".join([*lines, ""]), text=True, capture_output=True, check=True)
    return str(path)


def articles(path: Path, tokenizer) -> list[list[int]]:
    texts = re.split(r"(?m)^(?= = [^=].* = $)", path.read_text())
    return tokenizer([text for text in texts if text.strip()], verbose=False)["input_ids"]


@torch.no_grad()
def network_probabilities(network, documents: list[list[int]], end: int) -> np.ndarray:
    """Each id's, and each document's end's. The network reads windows that do not overlap."""
    windows = [
        pair for ids in documents for pair in torch.tensor([[end, *ids], [*ids, end]]).split(WINDOW, dim=1)
    ]
    loss = partial(torch.nn.functional.cross_entropy, reduction="none")
    return np.exp(-np.concatenate([loss(network(x[None]).logits[0], y).double() for x, y in windows]))


def mixed_perplexity(weight: float, network: np.ndarray, model: np.ndarray) -> float:
    return float(np.exp(-np.log((1 - weight) * network + weight * model).mean()))


def gpt(paths: list[Path], folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    network = transformers.AutoModelForCausalLM.from_pretrained(GPT).eval()
    train, valid, test = (articles(path, tokenizer) for path in paths)
    corpus_of = partial(lm.Corpus.from_ids, vocab_size=len(tokenizer), end=tokenizer.eos_token_id)
    corpus, held_out = corpus_of(train), (valid[:VALID_ARTICLES], test)
    models = {name: lm.fit(corpus, **options) for name, options in KINDS.items()}

    peer = kenlm.Model(lmplz([" ".join(map(str, ids)) for ids in train], 5, folder / "ids.arpa"))
    words, batch = (
        list(map(str, range(len(tokenizer)))),
        torch.tensor([*itertools.chain(*test)][:3200]).view(32, -1),
    )

    def in_kenlm() -> None:
        before, after, score = kenlm.State(), kenlm.State(), peer.BaseScore
        for row in batch[:, -4:].tolist():
            peer.NullContextWrite(before)
            for each in row:
                score(before, words[each], after)
                before, after = after, before
            _ = [score(before, word, after) for word in words]

    rows = [
        versus(name, partial(model.next_log_probabilities, batch), {"a loop over `BaseScore`": in_kenlm}, 9)
        for name, model in models.items()
    ]
    print_table(f"32 whole distributions over {len(words):,} ids", rows)

    of_network = [network_probabilities(network, each, tokenizer.eos_token_id) for each in held_out]
    others = {"Kneser-Ney, order 5": [kneser_ney(corpus, corpus_of(each)) for each in held_out]}
    for name, model in models.items():
        scores = ([x.log_probability for ids in each for x in model.token_scores(ids)] for each in held_out)
        others[name] = list(map(np.exp, scores))
    print("\n| mixed into distilgpt2 | alone | its weight | in the mixture |\n|---|--:|--:|--:|")
    print(f"| nothing | | 0 | {mixed_perplexity(0, of_network[1], of_network[1]):.1f} |")
    for name, each in others.items():
        on_valid, on_test = zip(of_network, each)
        weight = optimize.minimize_scalar(mixed_perplexity, bounds=(0, 1), args=on_valid).x
        alone, mixed = (mixed_perplexity(x, *on_test) for x in (1, weight))
        print(f"| {name} | {alone:.1f} | {weight:.2f} | {mixed:.1f} |", flush=True)


def sentences_of(path: Path) -> list[str]:
    """In capitals and without punctuation, as wav2vec2 writes."""
    text = re.sub(r" (?='s )", "", path.read_text()).upper()
    return list(
        filter(None, (" ".join(re.findall(r"<UNK>|\w[\w']*", x)) for x in re.split(r" \. |\n", text)))
    )


def spoken(sentence: str) -> np.ndarray:
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", sentence.lower()]
    with warnings.catch_warnings(action="ignore"):  # on a pipe, the header cannot give the true length
        rate, samples = wavfile.read(io.BytesIO(subprocess.check_output(command)))
    return signal.resample_poly(samples / 2**15, 16_000, rate)


def word_errors(expected: str, found: str) -> int:
    """The edit distance, in words."""
    row = list(range(len(found.split()) + 1))
    for number, word in enumerate(expected.split(), 1):
        above, row = row, [number]
        for place, other in enumerate(found.split()):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def speech(paths: list[Path], folder: Path) -> None:
    processor = transformers.Wav2Vec2Processor.from_pretrained(WAV2VEC2)
    network = transformers.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2).eval()
    labels = processor.tokenizer.convert_ids_to_tokens(range(network.config.vocab_size))
    speakable = [x for x in sentences_of(paths[2]) if re.fullmatch(r"([A-Z']+ ){7,15}[A-Z']+", x)]
    said = [speakable[i] for i in np.linspace(0, len(speakable) - 1, SENTENCES, dtype=int)]
    with torch.no_grad():
        sounds = (processor(spoken(x), sampling_rate=16_000, return_tensors="pt").input_values for x in said)
        logits = [network(sound).logits[0].numpy() for sound in sounds]

    lines = [line.replace("<UNK>", "_") for line in sentences_of(paths[0])]
    corpus = lm.Corpus.from_text("\n".join(lines))
    lm.fit(corpus, "ngram").save(folder / "ours.arpa")
    in_kenlm = partial(pyctcdecode.build_ctcdecoder, labels, unigrams=corpus.vocabulary.tokens[1:])
    decoders = {
        "Kneser-Ney, in KenLM": in_kenlm(lmplz(lines, 5, folder / "theirs.arpa")),
        "no language model": pyctcdecode.build_ctcdecoder(labels),
        "our ARPA file, in KenLM": in_kenlm(str(folder / "ours.arpa")),
        "Kneser-Ney, in `ctc_decoder`": lm.decoders.ctc_decoder(labels, folder / "theirs.arpa"),
        "default": lm.decoders.ctc_decoder(labels, lm.fit(corpus)),
        "with classes": lm.decoders.ctc_decoder(labels, lm.fit(corpus, classes=True)),
    }
    errors = {
        name: np.array([*map(word_errors, said, map(x.decode, logits))]) for name, x in decoders.items()
    }
    lengths = np.array([len(sentence.split()) for sentence in said])
    draws = np.random.default_rng(0).integers(SENTENCES, size=(10_000, SENTENCES))

    def rate(counts: np.ndarray, sign: str = "") -> str:
        low, high = np.percentile(counts[draws].sum(1) / lengths[draws].sum(1), [2.5, 97.5])
        return f"{counts.sum() / lengths.sum():{sign}.1%} ({low:{sign}.1%} to {high:{sign}.1%})"

    print(f"\n{SENTENCES} sentences, {lengths.sum():,} words\n")
    print("| language model | word error rate | less Kneser-Ney's |\n|---|--:|--:|")
    for name, counts in errors.items():
        print(f"| {name} | {rate(counts)} | {rate(counts - errors['Kneser-Ney, in KenLM'], '+')} |")
    runs = {name: lambda x=x: list(map(x.decode, logits[:50])) for name, x in decoders.items()}
    peer = {"KenLM": runs["Kneser-Ney, in KenLM"]}
    rows = (versus(name, run, peer) for name, run in itertools.islice(runs.items(), 3, None))
    print_table("Decoding 50 sentences with pyctcdecode", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[4:] or ("gpt", "speech"):
            {"gpt": gpt, "speech": speech}[part](list(map(Path, sys.argv[1:4])), Path(scratch))
