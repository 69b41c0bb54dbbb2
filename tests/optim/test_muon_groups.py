"""`Muon(model)` on the kinds of model that people train."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import Muon, whole_tensor_rules

pytestmark = pytest.mark.filterwarnings("error::torchhw.FallbackWarning")


def hidden(model, **patterns):
    groups = Muon(model, **patterns).param_groups
    return [name for group in groups if group["use_muon"] for name in group["param_names"]]


def mixed_model():
    return nn.ModuleDict(
        {
            "conv": nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last),
            "line": nn.Conv1d(4, 6, 5),
            "up": nn.ConvTranspose2d(8, 5, 2),
            "experts": nn.ParameterDict({"weight": torch.randn(3, 12, 8), "bias": torch.randn(3, 12)}),
            "tokens": nn.ParameterDict({"cls": torch.randn(1, 1, 8), "pos_embed": torch.randn(7, 8)}),
            "norm": nn.LayerNorm((4, 4)),
            "head": nn.Linear(8, 4),
        }
    )


AS_MATRICES = {
    "conv.weight": lambda x: [x.flatten(1)],
    "line.weight": lambda x: [x.flatten(1)],
    "up.weight": lambda x: [x.transpose(0, 1).flatten(1)],
    "experts.weight": list,
}


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_filters_and_experts_step_as_torchs_muon_steps_their_matrices(backend):
    model = mixed_model()
    assert sorted(hidden(model)) == sorted(AS_MATRICES)
    starts = copy.deepcopy(model.state_dict())
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    Muon(model, lr=0.1, backend=backend).step()
    for name, view in AS_MATRICES.items():
        param = model.get_parameter(name)
        for start, gradient, result in zip(view(starts[name]), view(param.grad), view(param.detach())):
            matrix = start.clone()
            matrix.grad = gradient
            torch.optim.Muon([matrix], lr=0.1).step()
            assert (result - matrix).norm() < 0.05 * (start - matrix).norm(), name


def test_norms_and_biases_do_not_decay():
    model = mixed_model()
    for param in model.parameters():
        param.data.fill_(1)
        param.grad = torch.zeros_like(param)
    Muon(model, lr=0.5, weight_decay=0.5).step()
    for name, param in model.named_parameters():
        assert param.unique().tolist() == [1 if "bias" in name or "norm" in name else 0.75], name


def test_a_recurrent_layer_is_no_output_layer():
    assert hidden(nn.LSTM(4, 5)) == ["weight_ih_l0", "weight_hh_l0"]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_mixtral(transformers):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    )
    expected = [name for name, x in model.named_parameters() if "layers" in name and x.dim() > 1]
    assert hidden(model) == expected and any("experts" in name for name in expected)


@pytest.mark.parametrize("order", [list, reversed])
def test_both_heads_of_a_wrapped_language_model_take_adamw(transformers, order):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, tie_word_embeddings=False)
    parts = [("lm", transformers.GPT2LMHeadModel(config)), ("value", nn.Linear(8, 2))]
    names = hidden(nn.ModuleDict(order(parts)))
    assert len(names) == 4 and all(name.startswith("lm.transformer.h.0") for name in names)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base_layer = nn.Linear(8, 8).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)


def test_adapters_take_the_rule_of_the_layer_that_they_wrap():
    assert hidden(nn.Sequential(LoRA(), LoRA())) == [
        "0.base_layer.weight",
        "0.lora_A.weight",
        "0.lora_B.weight",
    ]


def test_explain_shows_the_choice_and_patterns_change_it():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    first, second, *_ = Muon(model).explain().split("\n\n")
    assert first.endswith("follows Muon's rule for:\n    0.weight\n    1.weight")
    assert second.endswith("follows AdamW's rule (no decay for vectors) for:\n    2.weight")
    assert hidden(model, adamw=["0.*"], muon="2.*") == ["1.weight", "2.weight"]


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        ({"adamw": ["haed.*"]}, "matches no parameter"),
        ({"adamw": ["*"]}, "would be AdamW"),
        ({"adamw": ["head.*"], "muon": ["head.weight"]}, "both"),
        ({"muon": ["head.bias"]}, "no matrix"),
    ],
)
def test_patterns_that_cannot_be_followed_are_refused(patterns, cause):
    with pytest.raises(InputError, match=cause):
        Muon(mixed_model(), **patterns)


def test_muon_refuses_to_be_adamw():
    frozen = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    for model in (nn.Linear(4, 4), frozen):
        with pytest.raises(InputError, match="would be AdamW"):
            Muon(model)
    with pytest.raises(InputError, match="pass the module"):
        Muon([torch.ones(2, 2)], adamw=["*"])


def test_a_checkpoint_of_another_choice_is_refused():
    model = mixed_model()
    with pytest.raises(ValueError, match="group"):
        Muon(model, adamw=["conv.*"]).load_state_dict(Muon(model).state_dict())


def test_only_the_cpu_cuts_stacks_to_the_size_of_its_cache():
    for device, stacks in (("cpu", 2), ("meta", 1)):
        params = [torch.zeros(1024, 8, device=device) for _ in range(256)]
        for param in params:
            param.grad = param.clone()
        (optimizer := Muon(params, ns_steps=0)).step()
        assert len(optimizer._stepper.plans[0].buckets) == stacks


def test_products_are_float32_where_bfloat16_would_be_emulated():
    gradient = torch.randn(16, 64)
    left, sizes, right = torch.linalg.svd(gradient / gradient.norm(), full_matrices=False)
    for _ in range(5):
        sizes = 3.4445 * sizes - 4.775 * sizes**3 + 2.0315 * sizes**5
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        result = whole_tensor_rules.orthogonalised(gradient, 3.4445, -4.775, 2.0315, 5, 1e-7, False)
    assert_close(result, left * sizes @ right, rtol=0, atol=1e-4)
