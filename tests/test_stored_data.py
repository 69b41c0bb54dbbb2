"""Files of every released format keep opening. They were saved once, and must never be written again."""

import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.testing import assert_close

from torchhw import InputError, optim
from torchhw.lm import LanguageModel
from torchhw.optim import OPTIMIZERS
from torchhw.regression import Regressor

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_version_1_language_models(kind):
    model = LanguageModel.load(STORED / f"{kind}-1.safetensors")
    assert model.vocabulary.tokens == ("\n", "a", "café", "c", "<unk>")
    assert model.evaluate("a café\na c").loss == pytest.approx(model.training_loss, rel=1e-6)


@pytest.mark.parametrize(("kind", "as_released"), [("sparse", -11.06115189), ("dense", -8.84608242)])
def test_version_1_keeps_its_scores_gains_spellings_and_saves_anew(kind, as_released):
    model = LanguageModel.load(STORED / f"{kind}-1.safetensors")
    model.save("new")
    for each in (model, LanguageModel.load("new")):
        assert each.score("café <unk> a a") == pytest.approx(as_released)
        assert each.score("café cafe a a") < as_released - 4


@pytest.mark.parametrize(("kind", "as_released"), [("sparse", -50.5405542), ("dense", -74.5561366)])
def test_version_2_language_models(kind, as_released):
    """Both lower the case and split off punctuation. The sparse one is pruned, and has recall."""
    model = LanguageModel.load(STORED / f"{kind}-2.safetensors")
    assert model.score("A Zoë, c\nzoë café") == pytest.approx(as_released)


def test_version_3_language_models():
    """A model with classes and recall, a dense one, and one from ARPA. The score is mixed from theirs."""
    model = LanguageModel.load(STORED / "mixture-3.safetensors")
    assert model.weights == [0.5, 0.3, 0.2]
    assert model.score("a zoë emu b\nzoë café") == pytest.approx(-55.1126288)


def test_version_4_language_models():
    """One of a tokenizer's ids, with classes and recall; and one from ARPA, whose score is summed by hand."""
    model = LanguageModel.load(STORED / "ids-4.safetensors")
    assert (model.vocabulary.end, model.score([7, 0, 11, 3])) == (9, pytest.approx(-11.6000401))
    score = LanguageModel.load(STORED / "arpa-4.safetensors").score("10\xa0km zebra")
    assert score == pytest.approx((-0.25 - 2 - 0.75) * math.log(10))


def test_a_version_1_tree_whose_levels_disagree_is_refused():
    """Its totals are worked out on loading, by kernels that would read outside their arrays."""
    path = STORED / "sparse-1.safetensors"
    arrays = load_file(path)
    arrays["outcomes"][-1] = 4  # <unk>, which no shorter context has
    save_file(arrays, "damaged", safe_open(path, "numpy").metadata())
    with pytest.raises(InputError, match=r"damaged.*shorter context"):
        LanguageModel.load("damaged")


def test_version_1_regression():
    model = Regressor.load(STORED / "regression-1.safetensors")
    assert model.coefficients_ == pytest.approx({"1": 1, "x": 2, "x^2": 3})
    assert model.predict([10]) == pytest.approx([321])


def resumed(kind, saved, **options):
    """One more step from a stored checkpoint, on the gradient x² that its first steps had."""
    params = [param.clone() for param in saved["before"]]
    optimizer = kind([{"params": params[:2]}, {"params": params[2:]}], lr=1.0, **options)
    optimizer.load_state_dict(saved["optimizer"])
    for param in params:
        param.grad = param * param
    optimizer.step()
    return optimizer, params


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("name", ["AdamW", "Momentum", "NAdam"])
def test_half_precision_checkpoints_with_an_average(name, backend):
    saved = torch.load(STORED / "optimizers-2.pt", weights_only=True)[name]
    optimizer, params = resumed(getattr(optim, name), saved, backend=backend)
    assert_close(params, saved["after"], rtol=1e-6, atol=0)
    assert_close(
        optimizer.state_dict()["state"], saved["state after"], rtol=1e-6, atol=2e-7, check_dtype=False
    )


@pytest.mark.parametrize("name", ["AdamW 8", "AdamW 16", "Adafactor 32", "LAMB 32"])
def test_checkpoints_with_fewer_bits_or_states_of_other_shapes(name):
    kind, bits = name.split()
    saved = torch.load(STORED / "optimizers-3.pt", weights_only=True)[name]
    assert_close(
        resumed(getattr(optim, kind), saved, state_bits=int(bits))[1], saved["after"], rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_first_optimizer_checkpoints(name):
    saved = torch.load(STORED / "optimizers-1.pt", weights_only=True)[name]
    assert_close(resumed(OPTIMIZERS[name], saved)[1], saved["after"], rtol=1e-7, atol=0)


@pytest.mark.parametrize("name", ["Muon", "NAdam"])
def test_checkpoints_of_a_model_whose_default_has_since_changed(name):
    """bfloat16 weights in 32 bits. Muon had left the filters to AdamW, and let the biases decay."""
    saved = torch.load(STORED / "optimizers-4.pt", weights_only=True)[name]
    layers = [torch.nn.Conv1d(2, 4, 3), torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)]
    model = torch.nn.Sequential(*layers).bfloat16()
    model.load_state_dict(saved["before"])
    optimizer = getattr(optim, name)(model if name == "Muon" else model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    for param in model.parameters():
        param.grad = param.detach() ** 2
    optimizer.step()
    for key, value in model.state_dict().items():
        # Orthogonalising rounds in bfloat16 or float32, according to the processor.
        assert_close(
            value, saved["after"][key], rtol=0, atol=0.02 if (name, key) == ("Muon", "1.weight") else 0
        )


def test_a_checkpoint_with_the_options_that_are_off_left_empty():
    saved = torch.load(STORED / "optimizers-5.pt", weights_only=True)
    for name, each in saved.items():
        assert_close(resumed(getattr(optim, name), each)[1], each["after"], rtol=1e-5, atol=0)
