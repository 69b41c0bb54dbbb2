"""Interpolated, modified Kneser-Ney as a yardstick: python kneser_ney.py TRAIN TEST [word|char]

Words that the training text has only once become <unk> in both texts, unless it has <unk> already.
So neither model has to guess how likely a new word is.
"""

import sys
from collections import Counter

import numpy as np

from torchhw import lm


def perplexity(train: lm.Corpus, test: lm.Corpus, order: int = 5) -> float:
    ids, size, events = np.append(train.ids, test.ids), len(train.vocabulary), len(train)
    history = np.hstack([train.history(order - 1), test.history(order - 1)])
    contexts, grams = [np.zeros(len(ids), np.int64)], [ids.astype(np.int64)]
    for older in history:
        for numbered in (contexts, grams):
            numbered.append(np.unique(numbered[-1] * size + older, return_inverse=True)[1])
    probabilities = np.full(len(test), 1 / size)
    for n, (context, gram) in enumerate(zip(contexts, grams)):
        counts = np.bincount(gram[:events], minlength=gram.max() + 1)
        context_of, opens_line = np.zeros(len(counts), np.int64), np.zeros(len(counts), bool)
        context_of[gram], opens_line[gram] = context, n > 0 and history[n - 1] == 0
        if n < order - 1:  # lower orders count the tokens that came before, where there are any
            firsts = np.unique(grams[n + 1][:events], return_index=True)[1]
            counts = np.where(opens_line, counts, np.bincount(gram[firsts], minlength=len(counts)))
        # A gram that reaches past the start of its line is a shorter one, which has had its turn.
        real = np.zeros(len(counts), bool)
        real[gram] = n < 2 or history[n - 2] != 0
        seen = np.bincount(counts[real], minlength=5)[1:5]
        with np.errstate(all="ignore"):
            estimates = [1, 2, 3] - np.array([2, 3, 4]) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[
                :-1
            ]
        usable = ((estimates > 0) & (estimates <= [1, 2, 3])).all()
        discounts = np.append(0, estimates if usable else [0.5, 1, 1.5])[counts.clip(max=3)]
        totals, spared = (np.bincount(context_of, x)[context[events:]] for x in (counts, discounts))
        mixed = ((counts - discounts)[gram[events:]] + spared * probabilities) / totals.clip(min=1)
        probabilities = np.where((totals > 0) & real[gram[events:]], mixed, probabilities)
    return float(np.exp(-np.log(probabilities).mean()))


def main(train_path: str, test_path: str, unit: str = "word") -> None:
    train = lm.Corpus.read(train_path, unit)
    if train.vocabulary.unknown is None:
        times = Counter(train.ids.tolist())
        kept = [token for index, token in enumerate(train.vocabulary.tokens) if times[index] > 1 or not index]
        train = lm.Corpus.read(train_path, vocabulary=lm.Vocabulary((*kept, "<unk>"), unit))
    test = lm.Corpus.read(test_path, vocabulary=train.vocabulary)
    ours, theirs = lm.fit(train).evaluate(test).perplexity, perplexity(train, test)
    print(f"| {unit} | {len(train):,} | {theirs:.5g} | {ours:.5g} | {1 - ours / theirs:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
