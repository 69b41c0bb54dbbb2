"""A tensor made without naming its device would land on `meta`, where it has no values."""

import pytest
import torch

from torchhw import lm
from torchhw.lm.sources import random_source, xor_source


def fit_and_use(**options):
    corpus = lm.Corpus.from_text("a b\na c a")
    valid = lm.Corpus.from_text("a z", vocabulary=corpus.with_unknown().vocabulary)
    lm.fit(corpus, steps=3, valid=valid, **options).save("model")
    model = lm.LanguageModel.load("model")
    dense = model.module if options.get("dense") else model.module.to_dense()
    samples = model.sample(3, "a", top_k=2, seed=0)
    return model.evaluate("a b").loss, model.most_likely("a"), samples, dense.weight.tolist()


def tensor_gradient():
    corpus = lm.Corpus.from_text("a b\na c a")
    model = lm.SparseLM(corpus)
    model.loss(corpus).backward()
    return model.weight.grad.tolist()


JOBS = {
    "kernels": fit_and_use,
    "tensors": tensor_gradient,
    "dense": lambda: fit_and_use(dense=True),
    "compare": lambda: lm.compare(xor_source(), steps=3),
    "batches": lambda: lm.compare(random_source(3), steps=3, batch_size=5),
    "theta_star": lambda: [lm.theta_star(random_source(3), f).tolist() for f in ("concat", "outer")],
}


@pytest.mark.parametrize("job", JOBS)
def test_the_default_device_changes_nothing(job):
    expected = JOBS[job]()
    with torch.device("meta"):
        assert JOBS[job]() == expected
