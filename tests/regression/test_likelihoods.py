"""The logistic and Poisson losses, and robust standard errors, against statsmodels and scikit-learn."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from torch.nn import functional

from torchhw import DivergenceError, InputError
from torchhw.regression import Batch, FitWarning, RegressionModel, Regressor, bgd, fit_table, mbgd, read_table
from torchhw.regression.passes import OwnRows

FAMILIES = {"logistic": sm.families.Binomial, "poisson": sm.families.Poisson}
both_losses = pytest.mark.parametrize("loss", FAMILIES)
pytestmark = pytest.mark.filterwarnings("error")


def close(expected):
    return pytest.approx(np.asarray(expected), rel=1e-7, abs=0)


def examples(loss, rows=300):
    """A frame with a number far from 0 and a category, its terms, and targets that suit the loss."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"year": random.normal(2000, 9, rows), "shop": random.choice(list("abc"), rows)})
    terms = np.c_[np.ones(rows), frame.year, frame.shop == "b", frame.shop == "c"]
    z = terms @ [-200, 0.1, 0.5, -0.7]
    targets = {
        "logistic": 1.0 * (z + random.logistic(size=rows) > 0),
        "poisson": random.poisson(np.exp(z)),
        "squared": z + np.exp(z) * random.normal(size=rows),
    }
    return frame, terms, targets[loss]


def glm(loss, terms, y, weights=None, **options):
    return sm.GLM(y, terms, FAMILIES[loss](), var_weights=weights).fit(tol=1e-14, **options)


@both_losses
@pytest.mark.parametrize("errors", ["classical", "robust"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_everything_matches_statsmodels(loss, errors, is_weighted, is_streamed):
    frame, terms, y = examples(loss)
    weights = np.linspace(0.5, 3, len(y)) if is_weighted else np.ones(len(y))
    theirs = glm(loss, terms, y, weights, cov_type="HC0" if errors == "robust" else "nonrobust")
    model = Regressor(loss=loss, errors=errors)
    if is_streamed:  # the base level comes last
        parts = np.array_split(np.argsort(frame.shop.to_numpy())[::-1], 7)
        model.fit_batches(Batch.of(frame.iloc[rows], y[rows], weights[rows]) for rows in parts)
    else:
        model.fit(frame, y, weights if is_weighted else None)
    assert list(model.coefficients_.values()) == close(theirs.params)
    assert model.standard_errors_ == close(theirs.bse)
    assert model.p_values_ == pytest.approx(theirs.pvalues, rel=1e-5, abs=0)
    assert model.intervals(0.9) == close(theirs.conf_int(0.1))
    assert model.predict(frame) == close(theirs.fittedvalues)
    assert model.predict_interval(frame) == close(theirs.get_prediction().conf_int())
    assert next(iter(model.summary().ratios.values())) == pytest.approx(np.exp(theirs.params), rel=1e-6)
    z = terms @ theirs.params
    expected = np.average((np.logaddexp(0, z) if loss == "logistic" else np.exp(z)) - y * z, weights=weights)
    assert [model.loss_, model.mean_loss(frame, y, weights)] == close([expected] * 2)
    assert model.r2_ == pytest.approx(model.score(frame, y, weights))
    assert model.converged_ and model.gradient_norm_ < 1e-8


@pytest.mark.parametrize("weights", [np.ones(300), np.linspace(0.5, 3, 300)])
def test_robust_least_squares_is_hc3(weights):
    frame, terms, y = examples("squared")
    theirs = sm.WLS(y, terms, weights).fit(cov_type="HC3", use_t=True)
    halves = (Batch.of(frame[rows], y[rows], weights[rows]) for rows in (slice(100), slice(100, None)))
    for model in (
        Regressor(errors="robust").fit(frame, y, weights),
        Regressor(errors="robust").fit_batches(halves),
    ):
        assert model.standard_errors_ == close(theirs.bse)
        assert model.intervals() == close(theirs.conf_int())
        assert "robust (HC3)" in repr(model.summary())


def test_robust_errors_say_why_they_are_not_defined():
    lone = Regressor(errors="robust").fit(pd.DataFrame({"shop": list("aaabbc")}), [1, 2, 4, 3, 5, 9])
    assert lone.standard_errors_ is None and "single row" in lone.no_uncertainty_
    with pytest.warns(FitWarning, match="robust.*ridge"):
        Regressor(errors="robust", ridge=1).fit([1, 2, 3], [1, 3, 4])
    with pytest.raises(InputError, match="classical, quasi, robust"):
        Regressor(errors="HC3").fit([1, 2, 3], [1, 3, 4])


@both_losses
def test_without_an_intercept_or_with_a_redundant_term(loss):
    frame, terms, y = examples(loss)
    x = terms[:, 1] - 2000
    assert Regressor(loss=loss, fit_intercept=False).fit(x, y).coef_ == close(glm(loss, x, y).params)
    every_level = np.c_[terms[:, 1], frame.shop == "a", terms[:, 2:]]
    model = Regressor(loss=loss, fit_intercept=False, errors="classical").fit(frame, y)
    assert model.standard_errors_[1:] == close(glm(loss, every_level, y).bse)
    model = Regressor(loss=loss, errors="classical").fit(frame.assign(twice=2 * frame.year), y)
    assert model.dependent_ == {"twice": ["year"]}
    assert model.standard_errors_[:4] == close(glm(loss, terms, y).bse)


def test_proportions_with_their_trials_as_weights():
    dose, trials, deaths = np.arange(5.0), np.array([10, 12, 9, 20, 11]), np.array([0, 3, 4, 15, 11])
    theirs = glm("logistic", sm.add_constant(dose), np.c_[deaths, trials - deaths])
    assert Regressor(loss="logistic").fit(dose, deaths / trials, trials).standard_errors_ == close(theirs.bse)


@both_losses
@pytest.mark.parametrize("method", ["exact", "bgd", "mbgd"])
def test_ridge_and_every_method_match_scikit_learn(loss, method):
    _, terms, y = examples(loss)
    X, how = terms[:, 1:], {"solver": "newton-cholesky", "tol": 1e-12}
    standard = (X - X.mean(0)) / X.std(0)
    theirs = (
        LogisticRegression(C=1 / (0.1 * len(y)), **how)
        if loss == "logistic"
        else PoissonRegressor(alpha=0.1, **how)
    )
    model = Regressor(loss=loss, method=method, ridge=0.05).fit(X, y)
    expected = theirs.fit(standard, y).coef_.ravel()
    assert model.coef_ * X.std(0) == pytest.approx(expected, abs=0.01 if method == "mbgd" else 1e-7)
    assert model.converged_ and model.loss_ == pytest.approx(model.best_loss_, abs=1e-3)


@pytest.mark.parametrize("method", ["exact", "bgd", "mbgd"])
def test_large_counts(method):
    """The loss is then far below 0, which must not loosen the test of convergence."""
    x = np.linspace(0, 10, 200)
    y = np.random.default_rng(0).poisson(np.exp(8 + x))
    theirs, model = glm("poisson", sm.add_constant(x), y), Regressor(loss="poisson", method=method).fit(x, y)
    assert model.converged_ and abs(model.coef_[0] - theirs.params[1]) < 0.2 * theirs.bse[1]


@both_losses
def test_many_rows_start_from_a_sample_that_may_lack_a_level(loss):
    frame, terms, y = examples(loss, 250_000)
    frame.loc[[1, 2, 3], "shop"], y[1:4] = "d", [0, 1, 1]
    terms = np.c_[terms[:, :2], *(frame.shop == level for level in "bcd")]
    model, theirs = Regressor(loss=loss).fit(frame, y), glm(loss, terms, y, maxiter=12)
    assert model.coef_ == close(theirs.params[1:]) and model.standard_errors_ == close(theirs.bse)


def test_a_stream_is_not_kept_in_memory():
    def batches():
        random = np.random.default_rng(0)
        for _ in range(100):  # 88 MB
            X = random.normal(size=(10_000, 10))
            yield Batch.of(X, X[:, 0] + random.logistic(size=10_000) > 0)

    tracemalloc.start()
    model = Regressor(loss="logistic").fit_batches(batches())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40e6 and model.coef_ == pytest.approx(np.eye(10)[0], abs=0.01)


@both_losses
@pytest.mark.parametrize("degree", [0, 1, 2])
def test_the_degree_is_chosen(loss, degree):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 1000)
    z = 2 * x**degree - 1
    y = z + random.logistic(size=1000) > 0 if loss == "logistic" else random.poisson(np.exp(z + 5))
    assert Regressor("auto", loss=loss, max_degree=4).fit(x, y).degree_ == degree


@both_losses
def test_each_degrees_loss_when_one_row_at_a_time_is_left_out(loss, monkeypatch):
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, 40)
    y = 1.0 * (x + random.logistic(size=40) > 0) if loss == "logistic" else random.poisson(np.exp(x / 2))
    passes, weighted_qr = [], OwnRows.weighted_qr
    monkeypatch.setattr(OwnRows, "weighted_qr", lambda *given: passes.append(1) or weighted_qr(*given))
    scores = Regressor("auto", loss=loss, max_degree=3, folds=40).fit(x, y).degrees_
    for score in scores:
        terms = np.vander(x, score.degree + 1)
        fits = (glm(loss, np.delete(terms, row, 0), np.delete(y, row)) for row in range(40))
        z = np.array([own @ fit.params for own, fit in zip(terms, fits)])
        assert score.cv_loss == close(
            np.mean((np.logaddexp(0, z) if loss == "logistic" else np.exp(z)) - y * z)
        )
    assert len(scores) == 4 and len(passes) < 4.5 * 4 * 40  # each fold starts from the fit to all the rows


def test_separation_does_not_mislead_the_choice_of_degree():
    x, model = np.arange(-15, 15), Regressor("auto", loss="logistic")
    with pytest.raises(InputError, match="separated"):
        model.fit(x, x > 0)
    with pytest.warns(FitWarning, match="degree 2 separates"):
        model.fit(x, abs(x) > 7)
    for seed in range(5):  # leaving out a fold separates these
        assert model.set_params(seed=seed).fit(x, (x > 0) | (x == -1)).degree_ == 1


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=2, max_size=12))
def test_one_input_separates_exactly_when_the_outcomes_do_not_overlap(rows):
    x, y = map(np.array, zip(*rows))
    assume(y.any() and not y.all() and np.ptp(x))
    if x[y].min() >= x[~y].max() or x[~y].min() >= x[y].max():
        with pytest.raises(InputError, match=r"separated.*by x1"):
            Regressor(loss="logistic").fit(x, y)
    else:
        model = Regressor(loss="logistic").fit(x, y)
        assert (model.predict(x) - y) @ np.c_[np.ones(len(x)), x] == pytest.approx([0, 0], abs=1e-9)


@pytest.mark.parametrize(("loss", "value"), [("logistic", 0), ("logistic", 1), ("poisson", 0)])
@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize("method", ["exact", "mbgd"])
def test_a_level_with_one_outcome_is_named_and_ridge_fits_it(loss, value, level, method):
    frame, _, y = examples(loss)
    y[frame.shop == level] = value
    with pytest.raises(InputError, match=rf"separated.*with shop={level} have.*ridge"):
        Regressor(loss=loss, method=method).fit(frame, y)
    assert Regressor(loss=loss, method=method, ridge=0.01).fit(frame, y).converged_


def test_an_outlier_or_a_slight_overlap_is_no_separation():
    for x in ([1, 2, 3, 4, 5, 1e7], [1, 2, 3, 3.0001, 5, 6]):
        y = np.array([0, 0, 1, 0, 1, 1])
        model = Regressor(loss="logistic").fit(x, y)
        assert model.converged_ and (model.predict(x) - y) @ np.minimum(x, 9) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("loss", "y", "cause"),
    [
        ("poisson", [1, -2, 3], "y is -2 at row 1.*negative"),
        ("poisson", [0, 0, 0], "count above 0"),
        ("poisson", [1, np.nan, 3], "missing"),
        ("logistic", [1, 2, 1], "y is 2 at row 1.*y == 2"),
        ("logistic", [1, 1, 1], "two outcomes"),
        ("logistic", ["a", "b", "c"], "two outcomes.*'a', 'b', 'c'"),
        ("logistic", ["yes", None, "no"], "y is missing at row 1"),
        ("squared", ["yes", "no", "no"], "loss='logistic'"),
    ],
)
def test_impossible_targets(loss, y, cause):
    with pytest.raises(InputError, match=cause):
        Regressor(loss=loss).fit([1, 2, 3], y)


X, YES = [1, 2, 3, 4, 5, 6], np.array([0, 1, 0, 0, 1, 1])
SPELLINGS = [
    "no yes no NO Yes y",
    "False TRUE false false True True",
    "F M f F m M",
    "female Male Female female male MALE",
    "0 1 0 0 1 1",
    "N 1 no 0 yes Y",
]


@pytest.mark.parametrize("words", SPELLINGS)
@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, pl.Series, Path])
def test_words_give_the_fit_of_zeros_and_ones(words, form):
    model, words = Regressor(loss="logistic"), words.split()
    if form is Path:
        pd.DataFrame({"x": X, "y": words}).to_csv("t.csv", index=False)
        assert fit_table(read_table("t.csv"), "y", model=model).n_skipped == 0
    else:
        model.fit(X, form(words))
    model.save("m")
    for each in (model, Regressor.load("m")):
        assert each.predict(X) == close(glm("logistic", sm.add_constant(X), YES).fittedvalues)
        assert each.mean_loss(X, words) == each.mean_loss(X, YES) == pytest.approx(model.loss_)
        assert each.scale_.removeprefix("P(y=").removesuffix(")") in np.array(words)[YES == 1]


@both_losses
@pytest.mark.parametrize("backend", ["auto", "tensor"])
def test_the_textbook_steps_and_the_module_follow_torchs_losses(loss, backend):
    _, terms, y = examples(loss, 59)
    inputs, targets = torch.tensor(terms[:, 2:]), torch.tensor(y).double()
    their_loss = (
        functional.binary_cross_entropy_with_logits if loss == "logistic" else functional.poisson_nll_loss
    )
    fit = mbgd(inputs, y, 0.3, 2, 7, drop_last=False, loss=loss, seed=0, history=True, backend=backend)
    for step, rows in enumerate(fit.history.rows):
        rows, weights = rows.astype(int), torch.tensor(fit.history.weights[step], requires_grad=True)
        expected = their_loss(weights[0] + inputs[rows] @ weights[1:], targets[rows])
        expected.backward()
        assert fit.history.weights[step + 1] == close((weights - 0.3 * weights.grad).detach())
        module = RegressionModel(2, loss, dtype=torch.float64).load_weights(weights.detach())
        ours = module.loss(inputs[rows], targets[rows])
        ours.backward()
        assert [fit.history.losses[step], ours.item()] == close([expected.item()] * 2)
        assert module.weight.grad[0].numpy() == close(weights.grad[1:])
    final = bgd(inputs, y, 0.5, 3000, loss=loss, seed=0)
    assert final.converged and not fit.converged
    assert final.weights.numpy() == pytest.approx(glm(loss, terms[:, [0, 2, 3]], y).params, abs=1e-8)


def test_the_textbook_names_what_is_wrong():
    with pytest.warns(FitWarning, match="separated"):
        assert not bgd([0, 0, 1], ["no", "yes", "yes"], 2.0, 100_000, loss="logistic").converged
    with pytest.raises(InputError, match="negative"):
        bgd([1, 2], [3, -1], 0.1, 1, loss="poisson")
    with pytest.raises(InputError, match="negative"):
        RegressionModel(1, "poisson").loss(torch.ones(2, 1), torch.tensor([3, -1]))
    with pytest.raises(DivergenceError, match="Try lr=") as caught:
        bgd(X, 100 * np.array(X), 1.0, 100, loss="poisson")
    advised = float(str(caught.value).split("Try lr=")[1].split(",")[0])
    losses = bgd(X, 100 * np.array(X), advised, 100, loss="poisson").losses
    assert losses[-1] == losses.min()


def test_the_module_keeps_its_digits_when_it_is_sure_and_wrong():
    module = RegressionModel(1, "logistic").load_weights([0, 200])
    assert module.loss(torch.tensor([[1.0], [-1.0]]), torch.tensor([False, True])).item() == 200


def test_the_command_reports_outcomes_ratios_and_the_scale(cli):
    pd.DataFrame({"x": X, "y": np.where(YES, "won", "lost"), "code": YES + 1}).to_csv("t.csv", index=False)
    theirs = glm("logistic", sm.add_constant(X), YES)
    fit = ("regress", "fit", "t.csv", "--inputs", "x", "--out", "m")
    with pytest.raises(InputError, match="--loss logistic"):
        cli(*fit, "--target", "y")
    with pytest.raises(InputError, match=r"line 3: code is 2.*--base code=1"):
        cli(*fit, "--target", "code", "--loss", "logistic")
    for target, base, scale, sign in [("code", "code=1", "P(code=2)", 1), ("y", "y=WON", "P(y=lost)", -1)]:
        result = cli(*fit, "--target", target, "--loss", "logistic", "--base", base)
        assert (result["scale"], result["odds_ratios"]["x"]) == (
            scale,
            close(np.exp(sign * theirs.params[1])),
        )
    cli(*fit, "--target", "code", "--loss", "logistic", "--base", "code=1")
    assert Regressor.load("m").mean_loss(X, YES + 1) == pytest.approx(-theirs.llf / 6)
    report = cli(*fit, "--target", "y", "--loss", "logistic", as_json=False)
    assert "odds ratio" in report and "probability that y is won, rather than lost" in report
    result = cli("regress", "predict", "m", "t.csv", "--interval", 0.95)
    assert result["scale"] == "P(y=won)" and result["upper"] == close(
        theirs.get_prediction().conf_int()[:, 1]
    )
    Path("t.csv").write_text("x,y\n1,2\n2,-1\n3,4\n")
    with pytest.raises(InputError, match=r"line 3: y is -1.*negative.*--missing"):
        cli(*fit, "--target", "y", "--loss", "poisson")
    assert cli(*fit, "--target", "y", "--loss", "poisson", "--missing", -1)["rate_ratios"]["x"] == close(
        2**0.5
    )


@both_losses
def test_held_out_rows_are_scored_and_not_fitted(loss):
    frame, _, y = examples(loss)
    frame.assign(y=y).to_csv("t.csv", index=False)
    model = Regressor(loss=loss, folds=3, errors="classical")
    fit = fit_table(read_table("t.csv"), "y", ["year"], model, holdout=0.3)
    (inputs, targets), (held, held_targets) = fit.training, fit.held_out
    assert fit.model.standard_errors_ == close(glm(loss, sm.add_constant(inputs), targets).bse)
    assert fit.holdout_loss == pytest.approx(fit.model.mean_loss(held, held_targets))


def test_two_ranks_fit_what_one_does(cli, python, monkeypatch):
    frame, _, y = examples("logistic", 120_000)
    frame.assign(y=np.where(y, "yes", "no")).sort_values("shop").to_csv("t.csv", index=False)
    arguments = ["regress", "fit", "t.csv", "--target", "y", "--inputs", "year,shop,year*shop,log(year-1900)"]
    arguments += ["--loss", "logistic", "--errors", "robust", "--base", "shop=c", "--holdout", "0.1"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "torchhw"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    two, one = json.loads(python(*launch, *arguments, "--json").stdout), cli(*arguments)
    for key in ("coefficients", "standard_errors", "holdout_loss", "r2"):
        assert two[key] == pytest.approx(one[key], rel=1e-6)


def test_a_table_of_words_alone(cli):
    rows = ["north;Ja"] * 3 + ["north;nein"] + ["south;ja"] + ["south;Nein"] * 2
    Path("t.csv").write_text("\n".join(["site;came", *rows]))
    result = cli("regress", "fit", "t.csv", "--target", "came", "--loss", "logistic", "--base", "came=nein")
    assert result["odds_ratios"] == pytest.approx({"1": 3, "site=south": 1 / 6})


@pytest.mark.parametrize("second", ["no,Yes,N,FALSE,true,y", "0,1,no,0,yes,1"])
def test_words_among_zeros_and_ones_are_read_and_not_skipped(second, cli):
    pd.DataFrame({"x": X, "y": YES}).to_csv("a.csv", index=False)
    pd.DataFrame({"x": [*X, 7], "y": [*second.split(","), "maybe"]}).to_csv("b.csv", index=False)
    result = cli("regress", "fit", "a.csv", "b.csv", "--target", "y", "--loss", "logistic")
    assert (result["rows"], result["skipped_lines"]) == (12, [8])
    assert list(result["coefficients"].values()) == close(glm("logistic", sm.add_constant(X), YES).params)


def test_a_letter_among_shares_is_not_an_outcome(cli):
    Path("t.csv").write_text("x,y\n1,0.2\n2,F\n3,0.5\n4,0.6\n")
    assert cli("regress", "fit", "t.csv", "--target", "y", "--loss", "logistic")["skipped_lines"] == [3]


def test_least_squares_refuses_words_among_zeros_and_ones(cli):
    Path("t.csv").write_text("x,y\n1,0\n2,1\n3,yes\n4,0\n5,1\n")
    with pytest.raises(InputError, match="--loss logistic"):
        cli("regress", "fit", "t.csv", "--target", "y")


@pytest.mark.parametrize("form", [list, pd.Series])
def test_outcomes_of_mixed_types(form):
    model = Regressor(loss="logistic").fit(X, form([False, "yes", 0, "No", 1.0, True]))
    assert model.predict(X) == close(glm("logistic", sm.add_constant(X), YES).fittedvalues)
    with pytest.raises(InputError, match="missing at row 2"):
        model.fit(X, form([False, "yes", np.nan, "No", 1.0, True]))


@pytest.mark.parametrize("words", ["F M N F M M", "F T F N T T", "F M F 0 M M", "N Y N N T Y"])
def test_a_third_outcome_is_not_taken_for_a_spelling_of_another(words, cli):
    with pytest.raises(InputError, match="has 3"):
        Regressor(loss="logistic").fit(X, words.split())
    pd.DataFrame({"x": X, "y": words.split()}).to_csv("t.csv", index=False)
    command = ("regress", "fit", "t.csv", "--target", "y", "--loss", "logistic")
    with pytest.raises(InputError, match=r"has 3.*--missing"):
        cli(*command)
    assert cli(*command, "--missing", min(words.split(), key=words.count), "--ridge", 1)["rows"] == 5


def test_two_initials_that_could_both_mean_no_are_two_levels():
    pd.DataFrame({"x": X, "y": np.where(YES, "N", "F")}).to_csv("t.csv", index=False)
    model = fit_table(read_table("t.csv"), "y", model=Regressor(loss="logistic")).model
    assert model.predict(X) == close(glm("logistic", sm.add_constant(X), YES).fittedvalues)
    Path("t.csv").write_text("g,y\nT,1\nT,1\nF,2\nF,2\nN,7\nN,7\n")
    assert fit_table(read_table("t.csv"), "y").model.coefficients_ == pytest.approx(
        {"1": 2, "g=N": 5, "g=T": -1}
    )


@both_losses
def test_the_command_refuses_a_link_that_it_would_not_use(loss, cli):
    pd.DataFrame({"x": X, "y": YES}).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match="leave out --link"):
        cli("regress", "fit", "t.csv", "--target", "y", "--loss", loss, "--link", "identity")


def test_far_outliers_in_a_cubic_are_no_separation():
    # Along x the outcomes change five times, which the sign of a cubic cannot follow.
    x = np.array([-3e3, -2, -1, 0, 1, 2, 3, 5e2, 1e4])
    y = np.array([0, 0, 1, 0, 1, 0, 1, 1, 1])
    model = Regressor(3, loss="logistic").fit(x, y)
    assert model.converged_
    assert (model.predict(x) - y) @ np.vander(x, 4) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_a_polynomial_separates_the_outcomes_if_they_change_no_more_often_than_its_sign_can(degree):
    for seed in range(40):
        random = np.random.default_rng(seed)
        x = np.sort(random.lognormal(size=12))
        y = np.arange(12) - 5.5 + 2 * random.logistic(size=12) > 0
        if np.count_nonzero(np.diff(y)) <= degree:
            with pytest.raises(InputError, match="separated"):
                Regressor(degree, loss="logistic").fit(x, y)
        else:
            assert Regressor(degree, loss="logistic").fit(x, y).converged_
