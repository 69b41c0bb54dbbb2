import math

import numpy as np
import pytest

from torchhw.lm import Corpus
from torchhw.lm.sparse.calibration import Calibration


def test_a_word_that_is_crowded_into_one_passage_becomes_less_likely():
    """There are 256 passages, here of one line each. Both words occur 9 times."""
    lines = ["topic " * 9, *["spread" + " the" * 8] * 9, *["the " * 9] * 246]
    corpus = Corpus.from_text("\n".join(lines))
    bias, ids = Calibration(corpus, np.bincount(corpus.ids))(np.zeros(4)), corpus.vocabulary.ids
    passages_by_chance = 256 * (1 - (255 / 256) ** 9)
    assert bias[ids["topic"]].item() == pytest.approx(-0.3 * math.log(passages_by_chance))
    assert bias[ids["spread"]] == 0


@pytest.mark.parametrize(("text", "odds"), [("a b c\na", 3 + 5), ("a b c\na b c", 1 / 4)])
def test_the_unknown_word_is_as_likely_as_all_that_are_seen_once(text, odds):
    """With none, it is as if seen half a time, where the rarest token is seen twice."""
    corpus = Corpus.from_text(text).with_unknown()
    bias = Calibration(corpus, np.bincount(corpus.ids, minlength=5))(np.log([1.0, 2, 3, 5, 100]))
    assert np.exp(bias).tolist() == pytest.approx([1, 2, 3, 5, odds])
