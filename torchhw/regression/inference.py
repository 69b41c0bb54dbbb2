"""How sure a fit is: the covariance of its weights, tests of its inputs, and its likelihood."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from torchhw.errors import InputError, option
from torchhw.regression.basis import Basis
from torchhw.regression.closed_form.qr import stacked
from torchhw.regression.closed_form.solve import Solution
from torchhw.regression.losses import Loss
from torchhw.regression.newton import Minimum
from torchhw.regression.passes import Misfit, OwnRows, Totals
from torchhw.regression.polynomials import Term
from torchhw.regression.settings import Settings

# Above these leverages, a row's residual is only an error of rounding, or of Newton's last step.
_FULL_LEVERAGE, _FULL_LEVERAGE_BY_NEWTON = 1 - 1e-10, 1 - 1e-6


class InputTest(NamedTuple):
    """Wald's test of the hypothesis that all the terms which are made of one input alone have the weight 0.

    Attributes:
        statistic: F for least squares, and χ² for the logistic and Poisson losses.
        df: The degrees of freedom: how many terms are tested.
        p: The p-value.

    Example:
        >>> from torchhw.regression import Regressor
        >>> test = Regressor(degree=2).fit([1, 2, 3, 4, 5], [1, 5, 8, 17, 24]).input_tests_["x1"]
        >>> round(test.statistic, 1), test.df, round(test.p, 4)
        (104.6, 2, 0.0095)
    """

    statistic: float
    df: int
    p: float


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The covariance of the weights, assuming that the rows are independent.

    For least squares with p independent terms and row weights c, s² = Σ c r² / (n - p), and the weights have
    the covariance s² (ΦᵀCΦ)⁻¹ = s² R⁻¹R⁻ᵀ. So a linear function aᵀw of the weights has the standard error
    |aᵀ s R⁻¹|. For a likelihood each row's c is multiplied by its curvature, and s is 1, or for quasi
    errors the root of the dispersion if that is more.
    """

    basis: Basis
    root: np.ndarray  # times its transpose, it is the covariance. It has a row for each of the basis's terms
    estimated: np.ndarray  # false for each term that was left out
    deviation: float  # s, the standard deviation of the error in a row of weight 1
    freedom: int | None  # the degrees of freedom of Student's t, n - p, or None for the normal distribution

    @classmethod
    def of(cls, solution: Solution, newton: Minimum | None, dispersion: float) -> "Uncertainty":
        estimated = np.isin(np.arange(len(solution.weights)), solution.columns.kept)
        if newton:
            return cls(solution.basis, newton.root * math.sqrt(max(1.0, dispersion)), estimated, 1.0, None)
        freedom = solution.factor.rows - solution.rank
        per_weight = solution.deviation / math.sqrt(freedom)
        deviation = per_weight * solution.factor.root_weight
        return cls(solution.basis, per_weight * solution.orthonormal_terms(), estimated, deviation, freedom)

    def robust(
        self, solution: Solution, newton: Minimum | None, rows: OwnRows, loss: Loss
    ) -> "Uncertainty | None":
        """The sandwich H⁻¹ Φᵀ diag(c r)² Φ H⁻¹, which lets each row have a variance of its own.

        For least squares it is HC3: each residual r is first divided by 1 - h, where h is the row's leverage.
        A row of leverage 1 has no residual under any loss, so its variance is unknown, and this returns None.
        """
        weights = (newton or solution).weights
        bread = newton.root if newton else solution.orthonormal_terms() / solution.factor.root_weight

        def weigh(terms: np.ndarray, y: np.ndarray, row_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            linear, leverages = weights @ terms, row_weights * np.square(bread.T @ terms).sum(axis=0)
            if newton:
                _, slopes, curvatures = loss.likelihood(linear, y)
                return row_weights * slopes, np.sum(leverages * curvatures > _FULL_LEVERAGE_BY_NEWTON)[None]
            return row_weights * (linear - y) / (1 - leverages), np.sum(leverages > _FULL_LEVERAGE)[None]

        filling, fully_leveraged = rows.weighted_qr(self.basis, weigh)
        if fully_leveraged.any():
            return None
        return replace(self, root=bread @ stacked(np.zeros((solution.rank,) * 2), filling @ bread).T)

    def p_values(self, weights: np.ndarray, standard_errors: np.ndarray) -> np.ndarray:
        """The two-sided p-values for the hypothesis that each weight is 0."""
        from scipy.special import ndtr, stdtr

        with np.errstate(all="ignore"):  # the standard errors of a perfect fit are 0
            ratios = -abs(weights) / standard_errors
        return np.asarray(2 * (ndtr(ratios) if self.freedom is None else stdtr(self.freedom, ratios)))

    def quantile(self, level: float) -> float:
        """How many standard errors an interval extends to either side."""
        from scipy.special import ndtri, stdtrit

        if not isinstance(level, Real) or not 0 < level < 1:
            raise InputError(f"an interval's level is above 0 and below 1, such as 0.95; got {level!r}")
        tail = (1 - level) / 2
        return -float(ndtri(tail) if self.freedom is None else stdtrit(self.freedom, tail))

    def tests(
        self, weights: np.ndarray, inputs: Sequence[str], with_constant: str | None
    ) -> dict[str, InputTest]:
        """Test each input. `inputs` has that of each variable, and one input may also own the constant."""
        from scipy.special import chdtrc, fdtrc

        tests = {}
        for name, rows in self._own_terms(np.column_stack([weights, self.root]), inputs, with_constant):
            with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):  # a perfect fit has no test
                whitened = np.linalg.solve(np.transpose(np.linalg.qr(rows[:, 1:].T, mode="r")), rows[:, 0])
                wald, count = float(whitened @ whitened), len(rows)
                statistic = wald if self.freedom is None else wald / count
                p = chdtrc(count, wald) if self.freedom is None else fdtrc(count, self.freedom, statistic)
                tests[name] = InputTest(statistic, count, float(p))
        return tests

    def _own_terms(
        self, by_term: np.ndarray, inputs: Sequence[str], with_constant: str | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """For each input, the rows of the polynomial that is left when all the other inputs are 0.

        The input itself stays centred. That tests what its raw powers would, and keeps the digits.
        """
        basis, places = self.basis, self.basis.places
        at_zero = basis.by_variable(-basis.centres / basis.scales)
        sums: dict[str, dict[Term, Any]] = {name: defaultdict(float) for name in inputs}
        always = {with_constant} if with_constant else set()
        for term, row in zip(basis.terms, by_term):
            for name in {inputs[variable] for variable in term} | always:
                own = tuple(variable for variable in term if inputs[variable] == name)
                if self.estimated[places[own]]:
                    sums[name][own] += row * math.prod(at_zero[x] for x in term if inputs[x] != name)
        return ((name, np.array(list(rows.values()))) for name, rows in sums.items() if rows)

    def errors_of_means(self, inputs: np.ndarray) -> np.ndarray:
        """The standard error of each row's z = φ(x)ᵀw."""
        unit = self.deviation or 1.0  # dividing by this keeps the squares from overflowing
        root = self.root.T / unit
        errors = np.concatenate([np.linalg.norm(root @ block, axis=0) for block in self.basis.blocks(inputs)])
        return np.asarray(unit * errors)


def why_undefined(
    settings: Settings, solution: Solution, converged: bool, dispersion: float | None
) -> str | None:
    """Why a fit has no standard errors, or None if it has."""
    if not settings.can_be_exact:
        return f"they are not defined for the {'exp link' if settings.objective.exp_link else 'quartic loss'}"
    if settings.ridge:
        return "ridge biases the weights"
    needs_spare_row = settings.objective.is_least_squares or settings.errors == "robust"
    if (needs_spare_row and solution.factor.rows <= solution.rank) or solution.minimum_norm is not None:
        return "there are no more rows than terms, which leaves no degrees of freedom"
    method = "Newton's method" if settings.chosen_method == "exact" else "descent"
    if converged and dispersion is None:
        return f"the rows are too few to show the dispersion; give {option('errors', 'classical')}"
    return None if converged else f"{method} has not converged"


def likelihood_of(settings: Settings, solution: Solution, totals: Totals, measured: Misfit) -> dict[str, Any]:
    """The measures of a fit at its minimum, by their names in `Results`. They follow statsmodels."""
    if settings.ridge or not settings.can_be_exact or solution.minimum_norm is not None:
        return {}
    rows, rank, root_weight = solution.factor.rows, solution.rank, solution.factor.root_weight
    summed = measured.loss * root_weight * root_weight
    if settings.objective.is_likelihood:
        log_likelihood, deviance = totals.constant - summed, max(0.0, 2 * (summed - totals.least_loss))
        squares, freedom = measured.pearson, totals.weight - rank if settings.loss == "poisson" else 0
    else:
        with np.errstate(divide="ignore"):  # a perfect fit has an infinite likelihood
            log_variance = 2 * float(np.log(measured.deviation * root_weight)) - math.log(rows)
        log_likelihood = (totals.log_weights - rows * (math.log(2 * math.pi) + log_variance + 1)) / 2
        deviance, squares, freedom = summed, summed, rows - rank
    return {
        "log_likelihood_": log_likelihood,
        "aic_": 2 * rank - 2 * log_likelihood,
        "deviance_": deviance,
        "dispersion_": squares / freedom if freedom > 0 else None,
    }
