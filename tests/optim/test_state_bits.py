"""States in 16 and 8 bits: small, unbiased, repeatable, and close to float32."""

import copy
import io
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import GD, LAMB, Adadelta, AdaGrad, Adam, AdamW, Momentum, RMSprop, RuleOptimizer
from torchhw.report import watch

pytestmark = pytest.mark.filterwarnings("error::torchhw.FallbackWarning")
exactly = partial(assert_close, rtol=0, atol=0, equal_nan=True)
fewer = pytest.mark.parametrize("bits", [16, 8])


@pytest.fixture
def make(make):
    return partial(make, centered=False) if make.func is RMSprop else make


def state_in_float32(optimizer):
    """By way of a checkpoint, which is how a user gets it."""
    params = optimizer.param_groups[0]["params"]
    wide = type(optimizer)(params, lr=1.0, state_bits=32)
    wide.load_state_dict(optimizer.state_dict())
    return wide.state[params[0]]


def stored(values, bits, backend="auto"):
    """Without momentum, the velocity is the gradient."""
    x = torch.zeros_like(values)
    x.grad = values
    optimizer = Momentum([x], lr=0.0, momentum=0.0, state_bits=bits, backend=backend)
    optimizer.step()
    return state_in_float32(optimizer)["momentum_buffer"]


@pytest.mark.parametrize(("bits", "most"), [(16, 8.001), (8, 6.04)])
def test_bytes_for_each_weight(bits, most, drive):
    optimizer = AdamW([x := torch.ones(300, 333, dtype=torch.bfloat16)], state_bits=bits)
    drive(optimizer, 1)
    assert sum(each.nbytes for each in (x, x.grad, *optimizer.state[x].values())) / x.numel() < most
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() / x.numel() < most - 4 + 0.05
    assert f"takes {8 if bits == 16 else 6.031} bytes" in optimizer.explain()


@fewer
@pytest.mark.parametrize("value", [1.2345, -3e-20, 0.999])
def test_a_stored_state_has_the_exact_mean(bits, value):
    values = torch.full((50_000,), value)
    values[::64] *= -100  # which makes the blocks coarse
    kept = stored(values, bits).view(-1)[values == value]
    low, high = kept.unique()
    assert low < value < high
    assert kept.double().mean() == pytest.approx(value, abs=0.005 * float(high - low))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("start", "lr"), [(1.0, 1e-5), (0.0, 1e-9), (-2.0, 3e-3)])
def test_half_precision_weights_add_up_small_updates_without_a_remainder(dtype, start, lr):
    x = torch.full((20_000,), start, dtype=dtype)
    x.grad = torch.ones_like(x)
    optimizer = GD([x], lr=lr, state_bits=16)
    for _ in range(200):
        optimizer.step()
    assert start - x.double().mean() == pytest.approx(200 * lr, rel=0.01)
    assert set(optimizer.state[x]) == {"step"}


@given(
    st.lists(st.floats(width=32, min_value=-(2.0**120), max_value=2.0**120), min_size=1, max_size=300),
    st.booleans(),
)
def test_a_code_is_near_its_number_and_never_far_larger(numbers, positive):
    values = torch.tensor(numbers).abs() if positive else torch.tensor(numbers)
    kept = stored(values, 8)
    floor = values.abs().max() * (2.0**-62 if positive else 2.0**-30) + 2.0**-125
    assert ((kept - values).abs() <= values.abs() / 4 + floor).all()
    assert not kept[values == 0].any()
    assert (kept.abs() <= 1.25 * values.abs() + 2.0**-125).all()


@given(st.lists(st.floats(width=32, min_value=2.0**-60, max_value=2.0**60), min_size=1, max_size=300))
def test_a_divisor_is_never_zero(numbers):
    x = torch.zeros(len(numbers))
    x.grad, optimizer = torch.tensor(numbers), AdaGrad([x], lr=0.0, state_bits=8)
    optimizer.step()
    assert (state_in_float32(optimizer)["sum"] >= 0.74 * x.grad**2).all()


@pytest.mark.parametrize("huge", [1e10, 1e18, 1e30, -1e30])
@pytest.mark.parametrize("kind", [AdamW, Momentum, Adadelta, LAMB])
def test_one_huge_gradient_does_not_lengthen_its_neighbours_steps(kind, huge, backend):
    wide, narrow = torch.zeros(256), torch.zeros(256)
    options = {"trust_ratio": False} if kind is LAMB else {}
    optimizer = kind(
        [{"params": [wide]}, {"params": [narrow], "state_bits": 8}], 0.01, backend=backend, **options
    )
    for step in range(6):
        wide.grad = narrow.grad = torch.ones(256)
        wide.grad[0] = huge if step == 1 else 1
        optimizer.step()
    assert narrow[1:].abs().max() <= 1.1 * wide[1:].abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_takes_16_bits_by_default(make, dtype, drive):
    default, asked = (make([torch.ones(300, dtype=dtype)], lr=0.1, state_bits=each) for each in (None, 16))
    exactly(drive(default), drive(asked))
    exactly(default.state_dict()["state"], asked.state_dict()["state"])


def test_the_default_goes_by_each_parameter_and_by_what_the_rule_can_bear(drive):
    def dtypes(optimizer):
        return [
            [x.dtype for x in optimizer.state[param].values() if x.dim()] for param in drive(optimizer, 1)
        ]

    def params():
        return [torch.ones(3), torch.ones(3, dtype=torch.bfloat16)]

    assert dtypes(RMSprop(params())) == [[torch.float32], [torch.bfloat16]]
    assert dtypes(RMSprop(params(), centered=True)) == [[torch.float32] * 2, [torch.float32] * 3]


@pytest.mark.parametrize("says_so", [True, False])
def test_the_default_goes_back_to_32_bits_with_a_checkpoint_that_has_them(make, says_so, drive):
    first = make([torch.ones(300, dtype=torch.bfloat16)], lr=0.01, state_bits=32)
    second, saved = make([drive(first)[0].clone()], lr=0.01), copy.deepcopy(first.state_dict())
    if not says_so:
        del saved["param_groups"][0]["state_bits"]
    second.load_state_dict(saved)
    exactly(drive(second, seed=1), drive(first, seed=1))
    exactly(second.state_dict()["state"], first.state_dict()["state"])


@pytest.mark.parametrize(
    "earlier", [torch.optim.AdamW, partial(AdamW, ema=0.5), partial(AdamW, state_bits=8)]
)
def test_the_default_stays_at_16_bits_with_any_other_checkpoint(earlier, drive):
    first = earlier([torch.ones(300, dtype=torch.bfloat16)])
    second = AdamW([x := drive(first)[0].clone()])
    second.load_state_dict(first.state_dict())
    drive(second, 1)
    assert second.state[x]["exp_avg"].dtype == torch.bfloat16


@fewer
def test_watch_reports_the_step_before_rounding(bits, curve):
    model = torch.nn.Linear(300, 2, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(model.weight)
    optimizers = {
        "adam": (AdamW(model.parameters(), 1e-5, weight_decay=0, state_bits=bits), 1e-5),
        "lamb": (LAMB(model.parameters(), 1e-5, state_bits=bits), 1e-5),
        "clipped": (GD(model.parameters(), 1e-4, max_grad_norm=600**0.5, state_bits=bits), 1e-4),
    }
    for name, (optimizer, ratio) in optimizers.items():
        with watch(model, optimizer, name, every=2):
            for _ in range(3):
                model.weight.grad = torch.full_like(model.weight, 2.0)
                optimizer.step()
        assert curve(name, "update_ratio/weight") == pytest.approx({0: ratio, 2: ratio}, rel=0.02)


@fewer
def test_a_nan_or_an_infinity_harms_no_neighbour(bits, backend):
    values = torch.linspace(1, 2, 300)
    values[:3] = torch.tensor([0x7FFFFFFF, -1, 0x7F800000], dtype=torch.int32).view(torch.float32)
    kept = stored(values, bits, backend)
    assert not kept[:3].isfinite().any()
    assert_close(kept[3:], values[3:], rtol=2**-6, atol=0)


@fewer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_every_back_end_and_layout_gets_the_same_random_bits(bits, dtype, backend, drive):
    """Momentum in halves is exact arithmetic on every back end, so only the rounding could differ."""
    results = []
    for name, transposed in (("auto", False), (backend, False), (backend, True)):
        params = [torch.ones(47, 33, dtype=dtype), torch.ones(5, dtype=dtype), torch.ones(0, dtype=dtype)]
        params[0] = params[0].T.contiguous().T if transposed else params[0]
        optimizer = Momentum(params, lr=0.125, momentum=0.5, ema=0.5, state_bits=bits, backend=name)
        results.append([drive(optimizer, 3), optimizer.state_dict()["state"]])
    exactly(results[1:], results[:2])


def test_threads_divide_the_work_between_blocks(drive):
    optimizers = [
        Momentum(
            [torch.ones(n) for n in (100_001, 200_003)],
            0.125,
            0.5,
            max_grad_norm=1e9,
            state_bits=8,
            backend=name,
        )
        for name in ("auto", "eager")
    ]
    exactly(*(drive(each, 2) for each in optimizers))
    assert_close(*(each.grad_norm for each in optimizers))


@fewer
def test_every_rule_stays_close_to_float32(make, bits, drive):
    wide, narrow = (drive(make([torch.zeros(2000)], lr=0.1, state_bits=each), 20)[0] for each in (32, bits))
    assert (narrow - wide).norm() < (0.1 if bits == 8 else 0.03) * wide.norm()


def with_moments(step, decay):
    """A rule that steps by `step(g, m, s)`, where m and s are moving averages of g and its square."""

    class Own(RuleOptimizer):
        @staticmethod
        def rule(x, g, m, s, *, lr=1e-3):
            m, s = torch.lerp(m, g, 1 - decay), torch.lerp(s, g**2, 1 - decay)
            return x - lr * step(g, m, s), m, s

    return Own


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("decay", [0.9, 0.999])
@pytest.mark.parametrize(
    "step",
    [
        lambda g, m, s: g / (s - m**2 + 1e-8).sqrt(),
        lambda g, m, s: m / ((s - m**2).clamp(min=0).sqrt() + 1e-8),
        lambda g, m, s: m / ((s - m**2).abs().sqrt() + 1e-8),
        lambda g, m, s: g / (s.sqrt() - m.abs() + 1e-8),
        lambda g, m, s: g * (1 - m**2 / (s + 1e-8)).rsqrt(),
    ],
    ids=["root", "clamped", "absolute", "divisor", "ratio"],
)
def test_a_rule_that_rounding_could_blow_up_is_refused(step, decay, backend):
    kind = with_moments(step, decay)
    for shape, bits, lr in [((), 16, 1e-3), ((4,), 8, 0.0), ((4, 5), 16, 1.0)]:
        kind([torch.zeros(shape)], lr, backend=backend)
        with pytest.raises(InputError, match=r"Own needs state_bits=32 .* in (m or s|m) can make"):
            kind([torch.zeros(shape)], lr, state_bits=bits, backend=backend)


def test_an_error_that_reaches_x_one_step_later_is_refused():
    class Late(RuleOptimizer):
        @staticmethod
        def rule(x, g, m, s, last, *, lr):
            return x - lr * last, 0.9 * m + 0.1 * g, 0.9 * s + 0.1 * g**2, g / (s - m**2 + 1e-8).sqrt()

    with pytest.raises(InputError, match="a rounding error in m or s can"):
        Late([torch.zeros(4)], 0.1, state_bits=16)


def test_centered_rmsprop_is_refused_before_any_weight_moves(drive):
    with pytest.raises(InputError, match="RMSprop needs state_bits=32"):
        RMSprop([torch.zeros(4)], centered=True, state_bits=16)
    optimizer = RMSprop([x := torch.zeros(4)], centered=True)
    optimizer.param_groups[0]["state_bits"] = 8
    with pytest.raises(InputError, match="RMSprop needs state_bits=32"):
        drive(optimizer)
    assert not x.any()


def adabelief(x, g, m, s, *, lr, b2):
    m = 0.9 * m + 0.1 * g
    s = torch.lerp(s, (g - m) ** 2, 1 - b2)
    return x - lr * m / (s.sqrt() + 1e-16), m, s


def yogi(x, g, m, s, *, lr, b2):
    m, s = 0.9 * m + 0.1 * g, s - (1 - b2) * torch.sign(s - g**2) * g**2
    return x - lr * m / (s.sqrt() + 1e-8), m, s


def difference_of_averages(x, g, fast, slow, *, lr, b2):
    fast, slow = torch.lerp(fast, g, 0.5), torch.lerp(slow, g, 1 - b2)
    return x - lr * (2 * fast - slow), fast, slow


@pytest.mark.parametrize("b2", [0.9, 0.999])
@pytest.mark.parametrize("rule", [adabelief, yogi, difference_of_averages])
def test_a_harmless_difference_is_allowed(rule, b2, drive):
    kind = type("Own", (RuleOptimizer,), {"rule": staticmethod(rule)})
    wide, narrow = (drive(kind([torch.zeros(2000)], 0.1, b2=b2, state_bits=x), 20)[0] for x in (32, 16))
    assert (narrow - wide).norm() < 0.03 * wide.norm()


def test_a_rule_that_gives_nan_on_the_trial_values_stays_compiled():
    class Odd(RuleOptimizer):
        @staticmethod
        def rule(x, g, m, *, lr):
            return x - lr * m, m + g.sqrt()

    x = torch.zeros(300)
    x.grad, optimizer = torch.ones(300), Odd([x], 0.1, state_bits=8)
    optimizer.step()
    assert "runs as a compiled loop" in str(optimizer.explain())


@fewer
def test_a_fading_gradient(bits):
    x = torch.zeros(512)
    x.grad, optimizer = torch.ones(512), AdamW([x], weight_decay=0, state_bits=bits)
    for step in range(4000):
        if step == 1000:
            x.grad[1::2] = 0.1
        optimizer.step()
    assert x[1::2].tolist() == pytest.approx([-1.80] * 256, rel=0.05)


@fewer
@pytest.mark.parametrize(
    ("kind", "steps", "gradient"),
    [
        (AdaGrad, 10_000, lambda step: torch.logspace(-2, 0, 512)),
        (Adam, 300, lambda step: torch.where(torch.arange(512) % 256 == 0, 1e4, 1e-4)),
        (Adam, 2000, lambda step: torch.where(torch.arange(512) < 64, 0.1 * (step % 400 == 0), 1.0)),
    ],
    ids=["a long sum", "huge beside tiny", "a rare row"],
)
def test_hard_cases_stay_close_to_float32(bits, kind, steps, gradient):
    wide, narrow = torch.zeros(512), torch.zeros(512)
    optimizer = kind([{"params": [wide]}, {"params": [narrow], "state_bits": bits}], lr=0.01)
    for step in range(steps):
        wide.grad = narrow.grad = gradient(step)
        optimizer.step()
    ratios = narrow / wide
    assert ratios[:64].mean() == pytest.approx(1, abs=0.03)
    assert (ratios - 1).abs().max() < 0.25


@fewer
@pytest.mark.parametrize(("kind", "lazy"), [(AdaGrad, False), (Adam, False), (Adam, True)])
def test_a_sparse_gradient_means_the_dense_one(bits, kind, lazy):
    results = []
    for backend in ("auto", "eager"):  # which makes the gradient dense
        x = torch.ones(50, 23, dtype=torch.bfloat16)
        optimizer = kind([x], lr=0.125, lazy=lazy, max_grad_norm=1e9, state_bits=bits, backend=backend)
        for rows in ([3, 49, 3], [20], [], [49, 0]):
            values = torch.arange(1.0, 1 + 23 * len(rows)).view(-1, 23).bfloat16()
            x.grad = torch.sparse_coo_tensor([rows], values, x.shape, check_invariants=True)
            optimizer.step()
        results.append([x, optimizer.grad_norm])
    assert_close(*results, rtol=0, atol=0)
    assert (x[20] != 1).all() and (x[21] == 1).all()


@fewer
def test_resuming_is_bit_for_bit(bits, ours, drive):
    first = ours([torch.ones(3, 99, dtype=torch.bfloat16), torch.ones(7)], lr=0.1, ema=0.5, state_bits=bits)
    second = ours([param.clone() for param in drive(first, 2)], lr=1.0, state_bits=bits)
    torch.save(first.state_dict(), "saved")
    second.load_state_dict(torch.load("saved", weights_only=True))
    exactly(drive(second, 2, seed=1), drive(first, 2, seed=1))


@pytest.mark.parametrize("saved_bits", [32, 16, 8])
@pytest.mark.parametrize("bits", [32, 16, 8])
def test_a_checkpoint_loads_into_any_number_of_bits(saved_bits, bits, drive):
    first = AdamW([torch.ones(300, dtype=torch.bfloat16)], state_bits=saved_bits)
    second = AdamW([x := drive(first)[0].clone()], state_bits=bits)
    second.load_state_dict(first.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        error = 0 if bits >= saved_bits else 0.25
        assert_close(state_in_float32(second)[key], state_in_float32(first)[key], rtol=error, atol=0)
    fresh = AdamW([y := x.clone()], state_bits=bits)
    drive(second, 1), drive(fresh, 1)
    assert {key: each.dtype for key, each in second.state[x].items()} == {
        key: each.dtype for key, each in fresh.state[y].items()
    }


def test_a_group_may_change_its_bits_and_go_back_to_torch(drive):
    optimizer = AdamW([x := torch.ones(300)], state_bits=8)
    drive(optimizer)
    optimizer.param_groups[0]["state_bits"] = 32
    drive(optimizer, 1)
    theirs = torch.optim.AdamW([x.clone()])
    theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(drive(theirs), drive(optimizer))


class Lookahead(RuleOptimizer):
    @staticmethod
    def rule(x, g, m, slow, *, k, lr):
        m = 0.9 * m + g
        slow = torch.where(k == 1, x, slow)
        return torch.lerp(slow, x - lr * m, 0.9), m, torch.lerp(slow, x, 0.1)


def test_a_state_that_holds_weights_keeps_its_precision(backend, drive):
    optimizer = Lookahead([x := torch.ones(9)], lr=0.1, ema=0.9, state_bits=8, backend=backend)
    drive(optimizer, 1)
    dtypes = {key: value.dtype for key, value in optimizer.state[x].items() if key != "step"}
    assert dtypes == {"m_8bit": torch.uint8, "slow": torch.float32, "ema_average": torch.float32}


@fewer
def test_watch_reads_the_states(bits, curve):
    model = torch.nn.Linear(300, 1, bias=False)
    with watch(model, optimizer := AdaGrad(model.parameters(), lr=1.0, state_bits=bits), "log", every=3):
        for _ in range(4):
            model.weight.grad = torch.full((1, 300), 2.0)
            optimizer.step()
    assert curve("log", "effective_lr/weight") == pytest.approx({0: 1 / 2, 3: 1 / 4})


def test_refusals(drive):
    with pytest.raises(InputError, match="state_bits must be 32, 16 or 8"):
        Adam([torch.ones(1)], state_bits=4)
    with pytest.raises(InputError, match="complex"):
        drive(Adam([torch.ones(1, dtype=torch.complex64)], state_bits=8))
    drive(small := Adam([torch.ones(256)], state_bits=8))
    with pytest.raises(InputError, match="shape"):
        Adam([torch.ones(257)], state_bits=8).load_state_dict(small.state_dict())
