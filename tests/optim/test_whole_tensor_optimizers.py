"""LAMB, Adafactor and Muon beside torch or their formulas, and other papers' rules as a user writes them."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import LAMB, Adafactor, Muon, RuleOptimizer, whole_tensor_rules

pytestmark = pytest.mark.filterwarnings("error::torchhw.FallbackWarning")
SHAPES = [(), (7,), (1, 5), (5, 1), (70, 33), (2, 3, 4, 5), (5000,)]


def weights(shapes=SHAPES, dtype=torch.float64):
    torch.manual_seed(1)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def by_formula(update, drive, params, steps=5):
    """`update(x, g, state, k)` changes x in place."""

    class Plain(torch.optim.Optimizer):
        def step(self):
            for x in self.param_groups[0]["params"]:
                self.state[x]["k"] = k = self.state[x].get("k", 0) + 1
                update(x, x.grad, self.state[x], k)

    return drive(Plain(params, {}), steps)


def test_lamb(backend, drive):
    def lamb(x, g, state, k):
        state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
        state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
        u = state["m"] / (1 - 0.9**k) / ((state["v"] / (1 - 0.999**k)).sqrt() + 1e-6) + 0.1 * x
        x -= 0.1 * u * (x.norm() / u.norm() if x.any() else 1)

    def start():
        return [*weights(), torch.zeros(3, dtype=torch.float64), weights([(4, 6)])[0].T]

    assert_close(
        drive(LAMB(start(), 0.1, weight_decay=0.1, backend=backend)), by_formula(lamb, drive, start())
    )


def test_lamb_without_its_ratio_is_adamw(drive):
    def groups(**options):
        return [{"params": [torch.zeros(5)], "weight_decay": 0.1, **options}]

    mine, theirs = LAMB(groups(trust_ratio=False), 0.01), torch.optim.AdamW(groups(), 0.01, eps=1e-6)
    assert_close(drive(mine), drive(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options", [{}, {"lr": 0.6, "d": 2.0, "eps": (0.5, 2.0), "weight_decay": 0.1, "maximize": True}]
)
def test_adafactor(backend, drive, dtype, options):
    mine = Adafactor(weights(dtype=dtype), backend=backend, **options)
    theirs = torch.optim.Adafactor(weights(dtype=dtype), foreach=False, **options)
    assert_close(drive(mine), drive(theirs))
    assert_close(mine.state_dict()["state"], theirs.state_dict()["state"], check_dtype=False)


@pytest.mark.parametrize("kind", [LAMB, Adafactor])
def test_reductions_are_compiled_and_threads_divide_them(kind, drive):
    mine, eager = (
        kind(weights([(700, 901), (3, 300, 400)]), 0.1, backend=name) for name in ("auto", "eager")
    )
    assert "a compiled pass between each two" in mine.explain()
    assert_close(drive(mine, 2), drive(eager, 2))


@pytest.mark.parametrize("kind", [LAMB, Adafactor])
def test_parameters_of_one_shape_keep_their_own_norms_and_counts(kind, drive):
    results = []
    for backend in ("auto", "eager"):
        shapes = [*SHAPES, (0, 3), (600, 700)] * 3
        params = [x * place for place, x in enumerate(weights(shapes))]
        params.append(params[4].view(70, 33))  # it shares its memory, so it must take a turn of its own
        optimizer = kind(params[:10], 0.1, backend=backend)
        drive(optimizer, 2)
        optimizer.param_groups[0]["params"] += params[10:]
        results.append([drive(optimizer, 2), optimizer.state_dict()["state"]])
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("kind", [LAMB, Adafactor, Muon])
@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0, "ema": 0.5}, {"state_bits": 8}])
def test_the_shared_options_and_resuming(kind, options, drive):
    def make(**more):
        return kind(weights([(20, 30), (20, 30), (6, 5)], torch.bfloat16), 0.05, **options, **more)

    first, eager = make(), make(backend="eager")
    assert_close(drive(first, 3), drive(eager, 3), rtol=0.02, atol=0.02)
    second = kind([x.clone() for x in first.param_groups[0]["params"]], **options)
    second.load_state_dict(first.state_dict())
    assert_close(drive(second, 2, seed=1), drive(first, 2, seed=1), rtol=0, atol=0)


MATRICES = [(32, 32), (32, 32), (24, 100), (24, 100), (90, 16), (1, 8)]


def assert_same_steps(mine, theirs, starts):
    """To bfloat16's rounding, which five Newton-Schulz steps amplify."""
    for x, y, start in zip(mine, theirs, starts):
        assert (x - y).norm() < 0.04 * (y - start).norm()


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 7}]
)
def test_muon(backend, precision, options, drive, monkeypatch):
    monkeypatch.setattr(whole_tensor_rules, "_quickest_dtype", lambda _: precision)
    start = partial(weights, MATRICES, torch.float32)
    mine, theirs = Muon(start(), 0.02, backend=backend, **options), torch.optim.Muon(start(), 0.02, **options)
    assert_same_steps(drive(mine), drive(theirs), start())
    assert_close(mine.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("height", [64, 515])
@pytest.mark.parametrize("rank", [1, 4])
def test_a_gradient_of_low_rank_is_orthogonalised_as_accurately_as_in_torch(rank, height):
    left, right = torch.linalg.qr(torch.randn(height, rank)).Q, torch.linalg.qr(torch.randn(1100, rank)).Q
    sizes = 0.5 ** torch.arange(rank)
    result = orthogonalised(left * sizes @ right.T).float()
    sizes = sizes / sizes.norm()
    for _ in range(5):
        sizes = 3.4445 * sizes - 4.775 * sizes**3 + 2.0315 * sizes**5
    assert_close((left.T @ result @ right).diagonal(), sizes, rtol=0, atol=0.08)
    assert torch.linalg.matrix_norm(result, 2) < 1.25


def orthogonalised(matrix, steps=5):
    return whole_tensor_rules.orthogonalised(matrix, 3.4445, -4.775, 2.0315, steps, 1e-7, False)


@pytest.mark.parametrize("steps", [3, 5, 6, 7, 10])
@pytest.mark.parametrize("height", [2, 4, 16])
def test_one_strong_direction_does_not_blow_up_a_step(steps, height):
    # The step's polynomial maps [0, 1] into [0, 1.203], and diverges above 1.264.
    for noise in torch.logspace(-3, 0, 100):
        gradient = torch.randn(height, 1) * torch.randn(64) + noise * torch.randn(height, 64)
        assert torch.linalg.matrix_norm(orthogonalised(gradient, steps), 2) < 1.26


def test_a_gradient_with_fading_singular_values_is_orthogonalised_nearly_as_accurately_as_in_torch():
    gradient = torch.randn(128, 128) * torch.logspace(0, -3, 128) @ torch.randn(128, 512)
    left, sizes, right = torch.linalg.svd(gradient / gradient.norm(), full_matrices=False)
    for _ in range(5):
        sizes = 3.4445 * sizes - 4.775 * sizes**3 + 2.0315 * sizes**5
    x = torch.zeros(128, 512)
    x.grad = gradient
    torch.optim.Muon([x], lr=1, weight_decay=0).step()
    ours, theirs = ((result - left * sizes @ right).norm() for result in (orthogonalised(gradient), -x))
    assert ours < 1.4 * theirs


def test_new_gradients_seldom_bring_a_new_factor_for_torch_to_compile(monkeypatch):
    factors, add_product = set(), whole_tensor_rules._add_product

    def noting(*operands, out):
        factors.add(operands[3:])
        return add_product(*operands, out=out)

    monkeypatch.setattr(whole_tensor_rules, "_add_product", noting)
    for _ in range(100):
        orthogonalised(torch.randn(32, 32) / torch.arange(1, 33) @ torch.randn(32, 128))
    assert len(factors) < 50


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_checkpoints_go_both_ways(name, drive):
    kinds = {"Muon": Muon, "Adafactor": Adafactor}[name], getattr(torch.optim, name)
    for save, load in (kinds, kinds[::-1]):
        first = save(weights(MATRICES, torch.float32), 0.02)
        starts = copy.deepcopy(drive(first))
        second = load(copy.deepcopy(starts), 0.5)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        assert_same_steps(drive(second, seed=1), drive(first, seed=1), starts)


def test_muon_on_a_model_is_torchs_muon_and_adamw_under_one_norm(drive):
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 9))
    twin, starts = copy.deepcopy(model), copy.deepcopy(list(model.parameters()))
    mine = Muon(model, 0.02, adamw_lr=0.005, max_grad_norm=1.0)
    others = [x for name, x in twin.named_parameters() if name != "1.weight"]
    groups = [{"params": [x], "weight_decay": 0.1 * (x.dim() > 1)} for x in others]
    theirs = torch.optim.Muon([twin[1].weight], 0.02), torch.optim.AdamW(groups, 0.005)
    for step in range(3):
        for x, y in zip(model.parameters(), twin.parameters()):
            x.grad = torch.randn_like(x) * 10**step
            y.grad = x.grad.clone()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for optimizer in (mine, *theirs):
            optimizer.step()
    assert_same_steps(model.parameters(), twin.parameters(), starts)
    assert_close(mine.param_groups[1]["params"], others)
    assert mine.explain().count("runs as a compiled loop") == 1
    again = Muon(model)
    again.load_state_dict(mine.state_dict())
    assert_close(again.state_dict()["state"], mine.state_dict()["state"])


def test_muon_refuses_what_it_would_get_wrong():
    with pytest.raises(InputError, match="pass the module"):
        Muon(nn.Linear(2, 2).parameters())
    with pytest.raises(InputError, match="adamw_lr would go unused"):
        Muon([torch.ones(2, 2)], adamw_lr=0.1)
    with pytest.raises(InputError, match="use_muon=False"):
        Muon([{"params": [torch.ones(2, 2)], "betas": (0.5, 0.5)}])


class LARS(RuleOptimizer):
    @staticmethod
    def rule(x, g, v, *, lr, momentum=0.9, weight_decay=0.1, trust=0.02):
        local_lr = trust * x.norm() / (g.norm() + weight_decay * x.norm())
        v = momentum * v + lr * local_lr * (g + weight_decay * x)
        return x - v, v


def lars(x, g, state, k):
    state["v"] = 0.9 * state.get("v", 0) + 0.1 * 0.02 * (g + 0.1 * x) / (g.norm() / x.norm() + 0.1)
    x -= state["v"]


class CautiousMomentum(RuleOptimizer):
    @staticmethod
    def rule(x, g, v, *, lr):
        v = 0.9 * v + g
        mask = (v * g > 0).to(g.dtype)
        return x - lr * v * mask / mask.mean().clamp(min=1e-3), v


def cautious(x, g, state, k):
    state["v"] = v = 0.9 * state.get("v", 0) + g
    agrees = v.sign() == g.sign()
    x -= 0.1 * v.where(agrees, 0) * x.numel() / max(1, agrees.sum().item())


class ScheduleFreeAdamW(RuleOptimizer):
    @staticmethod
    def initial_states(x, **settings):
        return {"z": x}

    @staticmethod
    def rule(y, g, z, v, *, k, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1):
        b1, b2 = betas
        x = (y - (1 - b1) * z) / b1
        v = b2 * v + (1 - b2) * g**2
        z = z - lr * (g / (torch.sqrt(v / (1 - b2**k)) + eps) + weight_decay * y)
        x = x + (z - x) / k
        return (1 - b1) * z + b1 * x, z, v

    @staticmethod
    def averaged_weights(y, z, v, *, betas, **settings):
        return (y - (1 - betas[0]) * z) / betas[0]


def schedule_free(y, g, state, k, evaluated=None):
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    iterates = state.setdefault("z", [y.clone()])
    iterates.append(iterates[-1] - 0.1 * (g / ((state["v"] / (1 - 0.999**k)).sqrt() + 1e-8) + 0.1 * y))
    mean = torch.stack(iterates[1:]).mean(0)
    y.copy_(mean if k == evaluated else 0.1 * iterates[-1] + 0.9 * mean)


@pytest.mark.parametrize(
    ("kind", "formula"), [(LARS, lars), (CautiousMomentum, cautious), (ScheduleFreeAdamW, schedule_free)]
)
def test_a_papers_rule_is_recorded(kind, formula, backend, drive):
    assert_close(drive(kind(weights(), 0.1, backend=backend)), by_formula(formula, drive, weights()))


@pytest.mark.parametrize("bits", [32, 8])
def test_a_rules_own_weights_for_evaluation(bits, drive):
    optimizer = ScheduleFreeAdamW(params := weights(), 0.1, state_bits=bits)
    trained = copy.deepcopy(drive(optimizer))
    expected = by_formula(partial(schedule_free, evaluated=5), drive, weights())
    with optimizer.averaged(), optimizer.averaged():
        assert_close(params, expected, rtol=0, atol=1e-9 if bits == 32 else 0.06)
    assert_close(params, trained, rtol=0, atol=0)
    assert optimizer.state[params[0]]["z"].dtype == torch.float64


class SOAP(RuleOptimizer):
    @staticmethod
    def initial_states(x, **settings):
        left, right = (torch.eye(size) for size in x.shape)
        return {"L": 0 * left, "R": 0 * right, "QL": left, "QR": right}

    @staticmethod
    def rule(x, g, m, v, L, R, QL, QR, *, k, lr, betas=(0.9, 0.99), eps=1e-8, every=2):
        b1, b2 = betas
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (QL.T @ g @ QR) ** 2
        step = QL @ ((QL.T @ m @ QR) / (1 - b1**k) / (torch.sqrt(v / (1 - b2**k)) + eps)) @ QR.T
        L, R = b2 * L + (1 - b2) * g @ g.T, b2 * R + (1 - b2) * g.T @ g
        if k % every == 0:
            QL, QR = torch.linalg.qr(L @ QL).Q, torch.linalg.qr(R @ QR).Q
        return x - lr * step, m, v, L, R, QL, QR


def test_soap_is_adam_until_it_rotates_and_then_resumes(drive):
    start = partial(weights, [(3, 5), (4, 4)])
    optimizer = SOAP(start(), 0.1, backend="eager")
    assert_close(drive(optimizer, 2), drive(torch.optim.Adam(start(), 0.1, (0.9, 0.99)), 2))
    (x, _), saved = optimizer.param_groups[0]["params"], optimizer.state_dict()
    rotation = optimizer.state[x]["QR"]
    assert_close(rotation.T @ rotation, torch.eye(5).double())
    assert rotation.diagonal().abs().min() < 0.9
    second = SOAP(copy.deepcopy(optimizer.param_groups[0]["params"]), 1.0, backend="eager")
    second.load_state_dict(saved)
    assert_close(drive(second, seed=1), drive(optimizer, seed=1), rtol=0, atol=0)
