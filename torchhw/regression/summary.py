"""A fit written out for people: as a table of weights, and as an equation.

The equation has enough digits that a calculator gives the model's own predictions. Raw powers of an input far
from zero have huge weights that cancel, and no sensible number of digits is enough for them. Such an equation
is written in powers of `(x - centre)` instead.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from torchhw.regression.columns import label, listed
from torchhw.regression.inference import InputTest
from torchhw.regression.polynomials import spell
from torchhw.regression.result import Fitted
from torchhw.report.console import ResultTable, ShownAsTable

_LEAST_P_VALUE = 1e-300  # a smaller one may have been rounded to 0
_TOLERANCE = 1e-8  # the error allowed in a prediction, as a fraction of the target's deviation
_DIGITS = range(9, 18)  # 17 digits give any float64 exactly
_CALCULATOR_ROUNDING = 5e-13  # a calculator works to about 13 digits
_WORTH_CENTRING = 10  # centring is used only if it makes the terms this many times smaller
_CENTRE_STEPS = 8  # a centre is rounded to a power of ten no larger than the scale divided by this
_RATIOS = {"logistic": ["odds ratio"], "poisson": ["rate ratio"]}
_PLAIN_NAME = re.compile(r"[^\W\d][\w. ]*")
_NUMBER = re.compile(r"[\d.eE+\- ]*\d[\d.eE+\- ]*")


@dataclass(frozen=True, repr=False, eq=False)
class Summary(ShownAsTable):
    """What `Regressor.summary` returns. It shows as a table, in a terminal and in a notebook.

    A long table is shown without its middle rows. The attributes hold all of them.

    Attributes:
        title: What was fitted.
        terms: The terms' names.
        weights: Each term's weight.
        standard_errors: The weights' standard errors, or None where they are not defined.
        intervals: Each weight's lower and upper bound, in a row, or None.
        p_values: The weights' p-values, or None.
        level: The confidence level of the intervals.
        notes: The lines below the table.
        ratios: The exponential of each weight, by the name "odds ratio" under the logistic loss and "rate
            ratio" under the Poisson loss. Under the other losses it is empty.
        input_tests: The `InputTest` of each input that has several terms.
        statistic: The name of those tests' statistic.

    Example:
        >>> from torchhw.regression import Regressor
        >>> Regressor().fit([1, 2, 3, 4], [3, 5, 7, 12]).summary()
        Fit to 4 rows, method exact
        term  weight  std. error      2.5%    97.5%       p
        1       -0.5     1.42302  -6.62278  5.62278   0.759
        x1       2.9    0.519615  0.664276  5.13572  0.0306
        Mean squared loss 0.675, R² 0.939665, adjusted R² 0.909497, 2 degrees of freedom.
        Log-likelihood -4.88967, AIC 13.7793.
    """

    title: str
    terms: list[str]
    weights: np.ndarray
    standard_errors: np.ndarray | None
    intervals: np.ndarray | None
    p_values: np.ndarray | None
    level: float
    notes: list[str]
    ratios: dict[str, np.ndarray]
    input_tests: dict[str, InputTest]
    statistic: str

    @property
    def columns(self) -> dict[str, Any]:
        """The table of weights by column, for `pandas.DataFrame` or `polars.DataFrame`.

        They are `term` and `weight`; where defined `standard_error`, `lower`, `upper` and `p_value`; and
        `odds_ratio` or `rate_ratio`, with its own `_lower` and `_upper`.
        """
        columns: dict[str, Any] = {"term": list(self.terms), "weight": self.weights.copy()}
        bounds = {} if self.intervals is None else dict(zip(("lower", "upper"), self.intervals.T.copy()))
        if bounds:
            columns |= {"standard_error": self.standard_errors, **bounds, "p_value": self.p_values}
        with np.errstate(over="ignore"):
            for name, ratios in self.ratios.items():
                key = name.replace(" ", "_")
                columns |= {key: ratios} | {f"{key}_{side}": np.exp(each) for side, each in bounds.items()}
        return columns

    def _table(self) -> ResultTable:
        return self.as_table()

    def as_table(self) -> ResultTable:
        """The table with its cells as text. Where there are ratios, the intervals are theirs."""
        columns, tail = self.columns, 100 * (1 - self.level) / 2
        ratio = next(iter(self.ratios), "")
        key = ratio.replace(" ", "_")
        bounds = {
            f"{key}_lower".lstrip("_"): f"{tail:.8g}%",
            f"{key}_upper".lstrip("_"): f"{100 - tail:.8g}%",
        }
        last = {"p_value": "p", key: ratio, **bounds} if ratio else {**bounds, "p_value": "p"}
        headings = {"weight": "weight", "standard_error": "std. error", **last}
        cells = {"term": self.terms} | {
            heading: list(map(_p_value, columns[name])) if name == "p_value" else _cells(columns[name])
            for name, heading in headings.items()
            if name in columns
        }
        tests = [
            (name, f"{x.statistic:.6g}", str(x.df), _p_value(x.p)) for name, x in self.input_tests.items()
        ]
        header = ("input", self.statistic, "terms", "p")
        more = [ResultTable("Whether each input with several terms matters", header, tests)] if tests else []
        return ResultTable(self.title, list(cells), list(zip(*cells.values())), [*self.notes, *more])


def summarise(fitted: Fitted, level: float) -> Summary:
    errors = intervals = p_values = None
    if fitted.uncertainty is not None:
        errors, intervals = fitted.standard_errors.copy(), fitted.intervals(level)
        p_values = fitted.uncertainty.p_values(fitted.raw_weights, errors)
    title, notes, weights = _title_of(fitted), list(_notes_on(fitted)), fitted.raw_weights.copy()
    with np.errstate(over="ignore"):
        ratios = {name: np.exp(weights) for name in _RATIOS.get(fitted.settings.loss, ())}
    tests = {name: test for name, test in fitted.input_tests.items() if test.df > 1}
    statistic = "χ²" if fitted.settings.objective.is_likelihood else "F"
    terms = list(fitted.terms)
    return Summary(title, terms, weights, errors, intervals, p_values, level, notes, ratios, tests, statistic)


def _cells(numbers: np.ndarray) -> list[str]:
    return ["-" if math.isnan(number) else f"{number:.6g}" for number in numbers]


def _p_value(p: float) -> str:
    if math.isnan(p):
        return "-"
    return f"<{_LEAST_P_VALUE:g}" if p < _LEAST_P_VALUE else f"{p:.3g}"


def _title_of(fitted: Fitted) -> str:
    results = fitted.results
    target = f" of {results.target_name_}" if results.target_name_ else ""
    rows = f" to {results.n_rows_:,} rows" if results.n_rows_ else ""
    return f"Fit{target}{rows}, method {results.method_}"


def _notes_on(fitted: Fitted) -> Iterator[str]:
    settings, results, schema = fitted.settings, fitted.results, fitted.sources
    yield ", ".join(_measures(fitted)) + "."
    if results.aic_ is not None:
        deviance = f", deviance {results.deviance_:.6g}" if settings.objective.is_likelihood else ""
        yield f"Log-likelihood {results.log_likelihood_:.6g}, AIC {results.aic_:.6g}{deviance}."
    if results.method_ != "exact":
        yield _verdict_on_descent(fitted)
    if results.exposure_name_:
        yield f"The prediction is a rate, for one unit of {results.exposure_name_}."
    if settings.objective.logistic:
        target, (no, yes) = results.target_name_ or "y", results.outcomes_ or ("0", "1")
        yield f"The prediction is the probability that {target} is {yes}, rather than {no}."
    if settings.objective.exp_link:
        yield "The prediction is the exponential of the weighted terms' sum."
    if settings.ridge:
        yield f"Ridge {settings.ridge:g} adds {results.penalty_:.6g} to that loss."
    if settings.chooses_degree:
        highest = results.degrees_[-1].degree
        yield f"Degree {fitted.basis.degree} was chosen by cross-validation, of those up to {highest}."
    without_base = fitted.formulas.without_base if fitted.formulas else []
    firsts = ((schema.name(place), levels[0]) for place, levels in sorted(schema.levels.items()))
    bases = [f"{name}={label(level)}" for name, level in firsts if name not in without_base]
    # At a higher degree, that level is still the base in the products.
    if fitted.shows_base and fitted.basis.degree == 1:
        bases = [each for each in bases if each != fitted.variable_names[-1]]
    if bases and fitted.basis.degree:
        yield f"Base levels: {listed(bases)}."
    if without_base:
        yield f"No base level for {listed(without_base)}: the products have a term for every level."
    if schema.dates:
        yield f"In days since 1970-01-01: {listed(list(map(schema.name, sorted(schema.dates))))}."
    if results.dependent_:
        yield f"Left out as redundant: {listed(list(results.dependent_))}."
    yield from _notes_on_errors(fitted)
    yield from (f"Warning: {message}." for message in results.warnings_)


def _verdict_on_descent(fitted: Fitted) -> str:
    results, gap = fitted.results, "there is no closed form"
    verdict = "converged" if results.converged_ else "has NOT converged"
    if results.best_loss_ is not None:
        best = "the closed form" if fitted.settings.loss == "squared" else "Newton's method"
        gap = f"gap to {best} {max(0, results.loss_ - results.best_loss_):.3g}"
    return f"Method: {results.method_}, {verdict} after {results.n_iter_:,} epochs; {gap}."


def _notes_on_errors(fitted: Fitted) -> Iterator[str]:
    settings, results, errors = fitted.settings, fitted.results, fitted.settings.chosen_errors
    if results.no_uncertainty_:
        yield f"No standard errors: {results.no_uncertainty_}."
        return
    if settings.loss == "poisson" and results.dispersion_ is not None:
        allow = "assume that it is 1" if errors == "classical" else "allow for it"
        yield f"The dispersion is {results.dispersion_:.6g}, and the {errors} standard errors {allow}."
    if errors == "robust":
        yield f"The standard errors are robust ({'HC3' if settings.loss == 'squared' else 'sandwich'})."
    if results.is_weighted_ and (errors == "robust" or not settings.objective.is_likelihood):
        yield "For the errors, each row counts as one observation, whatever its weight."
    elif results.is_weighted_:
        yield "For the errors, a row of weight c counts as c such rows."


def _measures(fitted: Fitted) -> Iterator[str]:
    results = fitted.results
    yield f"Mean {fitted.settings.loss} loss {results.loss_:.6g}"
    if results.r2_ is not None:
        about = "" if fitted.settings.fit_intercept else " about the mean"
        kind = "" if fitted.settings.objective.is_least_squares else "Efron's "
        yield f"{kind}R²{about} {results.r2_:.6f}"
    if fitted.uncertainty is not None and (freedom := fitted.uncertainty.freedom):
        yield f"adjusted R² {results.adjusted_r2_:.6f}"
        yield f"{freedom:,} {'degree' if freedom == 1 else 'degrees'} of freedom"


class _ShiftedPolynomial(NamedTuple):
    """The fitted polynomial, written in powers of `x - origin`."""

    origin: np.ndarray
    weights: np.ndarray
    sizes: np.ndarray  # how large each term gets on the data

    @classmethod
    def of(cls, fitted: Fitted, origin: np.ndarray) -> "_ShiftedPolynomial":
        basis = fitted.basis
        reaches = basis.by_variable(abs(basis.centres - origin) + basis.scales)
        reaches = np.append(reaches, 1.0)  # for the base level's indicator, if it is shown
        sizes = np.array([reaches[list(term)].prod() for term in fitted.shown_terms])
        return cls(origin, fitted.shown(basis.raw_weights(fitted.weights, origin)), sizes)

    @property
    def magnitude(self) -> float:
        """The total size of the terms that a calculator adds up, or infinity if a weight overflowed."""
        return float(np.nan_to_num(abs(self.weights) @ self.sizes, nan=np.inf))

    def digits_for(self, tolerance: float) -> int:
        """The fewest digits of the weights that keep every prediction within `tolerance`."""

        def error(digits: int) -> float:
            rounded = np.array([float(f"{weight:.{digits}g}") for weight in self.weights])
            return float(abs(rounded - self.weights) @ self.sizes)

        return next((digits for digits in _DIGITS if error(digits) <= tolerance), _DIGITS[-1])


def write_equation(fitted: Fitted, width: int | None) -> str:
    """Write `target = …` on one line, or with a line for each term if that would exceed `width`."""
    terms = _signed_terms(fitted)
    first, *others = terms
    polynomial = " ".join([first.removeprefix("+ ").replace("- ", "-", first.startswith("-")), *others])
    indented = [f"  {term}" for term in terms]
    loss, target = fitted.settings.objective, fitted.scale
    if loss.exp_link or loss.logistic:
        before, after = ("1 / (1 + exp(-(", ")))") if loss.logistic else ("exp(", ")")
        line, lines = f"{target} = {before}{polynomial}{after}", [f"{target} = {before}", *indented, after]
    else:
        line, lines = f"{target} = {polynomial}", [f"{target} =", *indented]
    return line if width is None or len(line) <= width else "\n".join(lines)


def _signed_terms(fitted: Fitted) -> list[str]:
    # Under a link, an error in the sum is at most that relative error in the prediction.
    loss = fitted.settings.objective
    unit = 1.0 if loss.exp_link or loss.logistic else fitted.results.target_deviation_
    tolerance = _TOLERANCE * (fitted.results.loss_**0.5 if unit is None else unit)
    with np.errstate(all="ignore"):
        form = _choose_origin(fitted, tolerance)
        digits = form.digits_for(tolerance)
    variables = _variables(fitted, form.origin)
    signed = [
        f"{'-' if weight < 0 else '+'} {abs(weight):.{digits}g}"
        + (f" * {spell(term, variables)}" if term else "")
        for term, weight in zip(fitted.shown_terms, form.weights)
    ]
    return signed if fitted.settings.fit_intercept else signed[1:]


def _choose_origin(fitted: Fitted, tolerance: float) -> _ShiftedPolynomial:
    """Write the polynomial in x itself, unless that loses digits and centring it helps."""
    basis = fitted.basis
    raw = _ShiftedPolynomial.of(fitted, np.zeros(len(basis.centres)))
    if _CALCULATOR_ROUNDING * raw.magnitude <= tolerance:
        return raw
    places = (-np.floor(np.log10(basis.scales / _CENTRE_STEPS))).astype(int).tolist()
    origin = np.array([round(centre, place) for centre, place in zip(basis.centres.tolist(), places)])
    centred = _ShiftedPolynomial.of(fitted, origin)
    return centred if _WORTH_CENTRING * centred.magnitude < raw.magnitude else raw


def _variables(fitted: Fitted, origin: np.ndarray) -> list[str]:
    spelled = fitted.formulas.in_equation if fitted.formulas else {}
    names = (spelled.get(name) or _as_one_word(name) for name in fitted.variable_names)
    return [
        f"({name} {'-' if centre > 0 else '+'} {label(abs(centre))})" if centre else name
        for name, centre in zip_longest(names, fitted.basis.by_variable(origin).tolist())
    ]


def _as_one_word(name: str) -> str:
    """Quote or bracket a name such as `2020` or `a-b`, so that it is not read as arithmetic."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    return f'"{name}"' if _NUMBER.fullmatch(name) else f"({name})"
