"""Files of every released format keep opening. They were saved once, and must never be written again."""

from pathlib import Path

import pytest

from torchhw.lm import LanguageModel
from torchhw.regression import Regressor

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_version_1_language_models(kind):
    model = LanguageModel.load(STORED / f"{kind}-1.safetensors")
    assert model.vocabulary.tokens == ("\n", "a", "café", "c", "<unk>")
    assert model.evaluate("a café\na c").loss == pytest.approx(model.training_loss, rel=1e-6)


def test_version_1_regression():
    model = Regressor.load(STORED / "regression-1.safetensors")
    assert model.coefficients_ == pytest.approx({"1": 1, "x": 2, "x^2": 3})
    assert model.predict([10]) == pytest.approx([321])
