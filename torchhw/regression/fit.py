"""The steps of a fit, from batches of rows to a `Fitted`.

1. Reduce the rows to an R factor for each fold, at the highest degree that may be needed.
2. If asked to, score each degree by cross-validation and choose one. For least squares the R factors are
   enough for this, so the rows are read only once.
3. Solve for the weights in closed form, and for a likelihood go on by Newton's method. If the method is
   descent, then descend.
4. Measure the result.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchhw.errors import InputError, option
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.batches import HELD_OUT, Batch, deal_folds, joined
from torchhw.regression.closed_form.qr import RFactor
from torchhw.regression.closed_form.solve import Solution, solve, too_few_rows
from torchhw.regression.closed_form.streaming import NotFiniteError, StreamingQR, reduce_batches
from torchhw.regression.columns import Schema
from torchhw.regression.inference import Uncertainty, likelihood_of, why_undefined
from torchhw.regression.inputs import require_finite
from torchhw.regression.losses import r_squared
from torchhw.regression.newton import Minimum, minimise, why_separated
from torchhw.regression.passes import Misfit, OwnRows, Spool, Totals
from torchhw.regression.polynomials import distinct_names, number_of_terms
from torchhw.regression.result import DegreeScore, Fitted, Results
from torchhw.regression.settings import Settings
from torchhw.regression.targets import require_possible
from torchhw.regression.together import gather, refusing_together
from torchhw.runtime.ranks import Ranks
from torchhw.storage.files import in_temporary_folder

if TYPE_CHECKING:
    from torchhw.regression.descent.textbook import Fit

_FAINT_RIDGE = 1e-10  # too small to move a weight that the rows determine, but it makes the others unique
_STEADYING_RIDGE = 0.1  # on the summed loss of a fit whose outcomes are separated
# The default limits of the search for a degree. Each row costs terms² operations. Degree 2 is allowed more
# terms, because any curve at all is worth finding.
_HIGHEST_DEGREE = 10
_MOST_TERMS = 500
_MOST_QUADRATIC_TERMS = 2_000
_MOST_DECADES = 280  # a loss must lie between 10⁻²⁸⁰ and 10²⁸⁰
_NEGLIGIBLE_RESIDUAL = 1e-8  # residuals below this fraction of the lowest degree's are rounding errors
_ROUNDED_LIKELIHOOD = 1e-12  # the rounding error of a likelihood, as a fraction of it
_FITS_ITSELF = (
    "robust ones are not defined where a term rests on a single row, such as a level's only row. Leave that "
    "row out, or use the classical ones"
)
_MOST_SPOOLED_BYTES = 2**24  # in memory; a longer stream goes to a temporary file


def fit_stream(
    batches: Iterable[Batch], settings: Settings, compare_degrees: bool, callback: Callback
) -> Fitted:
    """Fit a stream, in which each rank gives only its own batches.

    The closed form keeps none of the batches. A likelihood and robust errors read them again from a
    temporary file. Descent needs every row, so it gathers them all.
    """
    if settings.categorical:
        raise InputError("give categorical to Batch.of or to fit_table, and not to the model")
    with refusing_together(Ranks.of(settings.distributed)):
        return _fit_stream(batches, settings, compare_degrees, callback)


def _fit_stream(
    batches: Iterable[Batch], settings: Settings, compare_degrees: bool, callback: Callback
) -> Fitted:
    ranks = Ranks.of(settings.distributed)
    if settings.chosen_method != "exact":
        # These are copies, because a stream may reuse its arrays.
        own = [batch.take(np.arange(len(batch))) for batch in batches]
        if not (everyones := [batch for theirs in gather(ranks, own) for batch in theirs]):
            raise InputError("there are no rows to fit")
        return fit_rows(joined(everyones), settings, compare_degrees, callback)
    with in_temporary_folder(), SpooledTemporaryFile(_MOST_SPOOLED_BYTES, prefix="torchhw-") as file:
        batches, spool = _with_folds(batches, settings), Spool(file)
        reads_again = settings.objective.is_likelihood or settings.errors == "robust"
        qr, totals = _reduce(spool.record(batches) if reads_again else batches, settings)
        own_rows = OwnRows(spool, qr.coordinates.schema, ranks)
        return _Fitter(settings, qr, totals, own_rows, None).fit(compare_degrees, callback)


def fit_rows(given: Batch, settings: Settings, compare_degrees: bool, callback: Callback) -> Fitted:
    """Fit rows that are in memory. Every rank is given all the rows, and reduces its share of them."""
    (rows,), ranks = _with_folds([given], settings), Ranks.of(settings.distributed)
    try:
        qr, totals = _reduce([rows.take(ranks.share(len(rows)))], settings)
    except NotFiniteError:
        require_finite(X=given.inputs.values, y=given.targets)
        raise
    schema = qr.coordinates.schema
    if settings.chosen_method != "exact" or settings.objective.is_likelihood:
        rows = replace(rows, inputs=rows.inputs.recoded(schema))
    own_rows = OwnRows([rows.take(ranks.share(len(rows)))], schema, ranks)
    return _Fitter(settings, qr, totals, own_rows, rows).fit(compare_degrees, callback)


def _with_folds(batches: Iterable[Batch], settings: Settings) -> Iterable[Batch]:
    def checked(batch: Batch) -> Batch:
        if batch.exposures is not None and settings.loss != "poisson":
            raise InputError(f"an exposure is for counts; give {option('loss', 'poisson')}")
        require_possible(batch.targets, settings.objective, batch.weights)
        return batch.counted()

    counted = map(checked, batches)
    if not settings.fold_count:
        return counted
    return deal_folds(counted, settings.fold_count, Ranks.of(settings.distributed).generator(settings.seed))


def _reduce(batches: Iterable[Batch], settings: Settings) -> tuple[StreamingQR, Totals]:
    ranks, sums = Ranks.of(settings.distributed), np.array(Totals())

    def added_up(batch: Batch) -> Batch:
        with np.errstate(all="ignore"):  # the reduction reports values that are not finite
            sums[:] += Totals.of(batch, settings.objective)
        return batch

    qr = reduce_batches(
        map(added_up, batches), partial(_highest_degree, settings), settings.fit_intercept, ranks
    )
    return qr, Totals(*np.sum(gather(ranks, sums), axis=0).tolist())


class _Estimate(NamedTuple):
    """The least-squares solution, and the results of Newton's method and of descent if they were run.

    Those need the least-squares solution too, which finds the redundant terms and makes the others
    orthonormal.
    """

    solution: Solution
    newton: Minimum | None = None
    descent: "Fit | None" = None

    @property
    def weights(self) -> np.ndarray:
        return np.asarray((self.descent or self.newton or self.solution).weights)

    @property
    def converged(self) -> bool:
        by_newton = self.newton is None or self.newton.state == "converged"
        return by_newton and (self.descent is None or self.descent.converged)


@dataclass(frozen=True)
class _Fitter:
    """Steps 2 to 4, on rows that have been reduced."""

    settings: Settings
    qr: StreamingQR
    totals: Totals
    own_rows: OwnRows
    rows: Batch | None  # every rank's, which only descent needs

    def fit(self, compare_degrees: bool, callback: Callback) -> Fitted:
        settings, training = self.settings, self.qr.training()
        degree = training.coordinates.basis.degree
        _require_both_outcomes(training, settings)
        compares = compare_degrees or settings.fold_count > 0
        scores, fold_losses, separating = self._compare_degrees(training) if compares else ([], [], None)
        if settings.chooses_degree:
            losses, folds = np.array(fold_losses), list(self.qr.folds.values())
            degree = _choose_degree(scores, losses, folds, *self._floor_and_rounding(scores[0].loss))
        solution = self._solve(training.at_degree(degree), self.qr.kept_batches)
        estimate = self._by_newton(solution) if settings.objective.is_likelihood else _Estimate(solution)
        if estimate.newton and estimate.newton.state == "separated":
            raise InputError(why_separated(solution, estimate.newton, settings.objective))
        best_loss = (estimate.newton or solution).loss if settings.can_be_exact else None
        optimum = None if best_loss is None else best_loss + solution.penalty_of(estimate.weights)
        if optimum is not None and settings.chosen_method == "exact":
            callback(Progress("exact", 0, 0, {"loss": optimum}, optimum))
        else:
            estimate = estimate._replace(descent=self._descend(solution, HELD_OUT, callback, optimum))
        warnings = _warnings(estimate, settings)
        # Some high degree separates almost any small table. That matters only if it could have been chosen.
        if separating and separating <= max(2, degree + 1):
            warnings.append(
                f"degree {separating} separates the outcomes, so the search ended there; try ridge"
            )
        return self._conclude(estimate, scores, best_loss, warnings)

    def _floor_and_rounding(self, loss: float) -> tuple[float, float]:
        """The mean loss of perfect predictions, and the rounding error to allow in a loss of this size."""
        objective = self.settings.objective
        if objective.is_likelihood:
            return self.totals.least_loss / self.qr.training().root_weight ** 2, _ROUNDED_LIKELIHOOD * abs(
                loss
            )
        return 0.0, _NEGLIGIBLE_RESIDUAL**objective.power * loss

    def _by_newton(
        self, solution: Solution, without: int = HELD_OUT, near: Minimum | None = None
    ) -> _Estimate:
        rows, settings = self.own_rows.without(without), self.settings
        return _Estimate(solution, minimise(rows, solution, settings.objective, settings.fit_intercept, near))

    def _solve(self, rows: RFactor, refine_on: list[Batch]) -> Solution:
        solution = solve(rows, self.settings.fit_intercept, self.settings.ridge, refine_on)
        if not solution.rank:
            raise InputError("there is nothing to fit: no intercept, and no input other than zeros")
        return solution

    def _descend(self, solution: Solution, without: int, callback: Callback, optimum: float | None) -> "Fit":
        # This import loads torch and numba, which the closed form does not need.
        from torchhw.regression.descent.automatic import fit_automatically

        assert self.rows is not None
        return fit_automatically(self.rows.training(without), solution, self.settings, callback, optimum)

    def _trial(self, rows: RFactor, without: int = HELD_OUT, near: Minimum | None = None) -> _Estimate:
        """A fit that is only used to compare degrees. It uses descent only if nothing else will do.

        `rows` is the R factor of the training rows, except those of the fold `without`. Newton's method
        starts from `near`.
        """
        solution = self._solve(rows, [])
        if not self.settings.can_be_exact:
            return _Estimate(solution, descent=self._descend(solution, without, silent, None))
        if without != HELD_OUT and solution.columns.dependent and not self.settings.ridge:
            # The fold that is left out may hold something that the others lack, such as a rare level. If the
            # redundant terms just had the weight 0, that fold's loss would depend on the order of the inputs
            # and the spelling of the levels. A faint ridge treats them all alike.
            solution = solve(rows, self.settings.fit_intercept, _FAINT_RIDGE)
        if not self.settings.objective.is_likelihood:
            return _Estimate(solution)
        estimate = self._by_newton(solution, without, near)
        if without == HELD_OUT or estimate.converged:
            return estimate
        # Leaving out a fold has separated the outcomes. Unbounded weights would make one wrong prediction
        # there outweigh all the others.
        ridge = max(self.settings.ridge, _STEADYING_RIDGE / rows.rows)
        return self._by_newton(solve(rows, self.settings.fit_intercept, ridge), without)

    def _loss_on(self, part: int, estimate: _Estimate) -> float:
        basis = estimate.solution.basis
        if self.settings.objective.is_least_squares:
            return self.qr.factors[part].at_degree(basis.degree).loss(estimate.weights)
        rows, root_weight = self.own_rows.part(part), self.qr.factors[part].root_weight
        return rows.measure(basis, estimate.weights, self.settings.objective, root_weight).loss

    def _measure(self, estimate: _Estimate) -> Misfit:
        """Measure a fit on the training rows."""
        solution, objective = estimate.solution, self.settings.objective
        if estimate.descent or estimate.newton:
            return self.own_rows.measure(
                solution.basis, estimate.weights, objective, solution.factor.root_weight
            )
        return Misfit(solution.loss, solution.deviation, solution.factor.gradient(solution.weights))

    def _score(self, estimate: _Estimate, loss: float) -> DegreeScore:
        basis = estimate.solution.basis
        held_out = self._loss_on(HELD_OUT, estimate) if HELD_OUT in self.qr.factors else None
        return DegreeScore(basis.degree, len(basis.terms), loss, held_out)

    def _compare_degrees(self, training: RFactor) -> tuple[list[DegreeScore], list[list[float]], int | None]:
        """Score each degree in turn, by cross-validation too if there are folds.

        Also return each degree's loss on each fold, and any degree that separates the outcomes.
        """
        settings, scores, fold_losses, lower = self.settings, list[DegreeScore](), list[list[float]](), None
        degrees = self._degrees_to_compare(training)
        folds = list(self.qr.folds.values()) if settings.fold_count else []
        all_but = dict(zip(self.qr.folds, _all_but_one(folds))) if folds else {}
        for degree in degrees:
            trial = self._trial(training.at_degree(degree), near=lower)
            if trial.newton and trial.newton.state == "separated":  # and so does every higher degree
                if degree <= 1 or not settings.chooses_degree:
                    raise InputError(why_separated(trial.solution, trial.newton, settings.objective))
                return scores, fold_losses, degree
            score, lower = self._score(trial, self._measure(trial).loss), trial.newton
            if folds:
                losses = [
                    self._loss_on(part, self._trial(others.at_degree(degree), part, near=trial.newton))
                    for part, others in all_but.items()
                ]
                mean, error = _mean_and_error(np.array(losses), folds)
                score = score._replace(cv_loss=mean, cv_error=error)
                fold_losses.append(losses)
            scores.append(score)
        return scores, fold_losses, None

    def _degrees_to_compare(self, training: RFactor) -> list[int]:
        settings, highest = self.settings, training.coordinates.basis
        if settings.fold_count and training.rows < (needed := settings.folds or 2):
            raise InputError(f"cross-validation needs {needed} rows or more; got n_samples = {training.rows}")
        degrees = list(range(min(settings.lowest_degree, highest.degree), highest.degree + 1))
        if not settings.chooses_degree:
            return degrees
        _require_comparable_losses(training.target_deviation, settings.objective.power)
        # The search stops where a degree adds no term, or a fold's fit would have too few rows.
        fewest_rows = training.rows - max(fold.rows for fold in self.qr.folds.values())
        sizes = [len(term) for term in highest.terms]
        has_too_many = len(sizes) > fewest_rows and not settings.ridge
        last = sizes[fewest_rows] - 1 if has_too_many else sizes[-1]
        if has_too_many and not last:
            raise InputError(
                f"degrees cannot be compared: degree 1 has {sizes.count(1) + 1:,} terms, and a fold's fit "
                f"only {fewest_rows:,} of the {training.rows:,} rows. Give the degree, or use ridge"
            )
        return [degree for degree in degrees if degree <= last] or degrees[:1]

    def _conclude(
        self, estimate: _Estimate, scores: list[DegreeScore], best_loss: float | None, warnings: list[str]
    ) -> Fitted:
        """Measure the final fit, and gather everything that is reported about it."""
        settings, (solution, newton, descent) = self.settings, estimate
        rows, held_out = solution.factor, self.qr.factors.get(HELD_OUT)
        loss, deviation, gradient, _ = measured = self._measure(estimate)
        likelihood = likelihood_of(settings, solution, self.totals, measured) if estimate.converged else {}
        dispersion = likelihood.get("dispersion_") if settings.chosen_errors == "quasi" else 1.0
        no_uncertainty = why_undefined(settings, solution, estimate.converged, dispersion)
        uncertainty = None if no_uncertainty else Uncertainty.of(solution, newton, dispersion or 1.0)
        if uncertainty and settings.errors == "robust":
            uncertainty = uncertainty.robust(solution, newton, self.own_rows, settings.objective)
            no_uncertainty = None if uncertainty else _FITS_ITSELF
        r2 = r_squared(deviation, rows.target_deviation, rows.target_mean)
        own_score, freedom = self._score(estimate, loss), uncertainty.freedom if uncertainty else None
        results = Results(
            method_=settings.chosen_method,
            loss_=loss,
            best_loss_=loss if newton and not descent else best_loss,
            converged_=estimate.converged,
            gradient_norm_=_gradient_norm(estimate, gradient, settings.fit_intercept),
            n_iter_=len(descent.losses) - 1 if descent else newton.steps if newton else 0,
            dependent_=_dependent_terms(solution),
            penalty_=solution.penalty_of(estimate.weights),
            n_rows_=rows.rows,
            n_held_out_=held_out.rows if held_out else 0,
            r2_=r2,
            adjusted_r2_=1 - (1 - r2) * (rows.rows - 1) / freedom if freedom else None,
            target_deviation_=rows.target_deviation,
            degrees_=[_with_final_losses(score, own_score) for score in scores] or [own_score],
            warnings_=warnings,
            no_uncertainty_=no_uncertainty,
            is_weighted_=self.totals.weighted > 0,
            exposure_name_="exposure" if self.totals.exposed else None,
            **likelihood,
        )
        schema, basis, relations = rows.coordinates.schema, solution.basis, solution.relations()
        shows_base = basis.has_categories and not settings.fit_intercept
        return Fitted(settings, schema, basis, estimate.weights, results, uncertainty, relations, shows_base)


def _with_final_losses(trial: DegreeScore, final: DegreeScore) -> DegreeScore:
    """If a trial has the degree that was fitted in the end, give it the final fit's losses."""
    if trial.degree != final.degree:
        return trial
    return trial._replace(loss=final.loss, holdout_loss=final.holdout_loss)


def _gradient_norm(estimate: _Estimate, gradient: np.ndarray, intercept: bool) -> float:
    """The length of the gradient of the loss and penalty, with respect to the raw weights."""
    penalty, basis = estimate.solution.penalty, estimate.solution.basis
    with np.errstate(all="ignore"):  # raw powers may overflow where scaled ones do not
        raw = (gradient + 2 * (penalty @ estimate.weights) @ penalty) @ basis.from_raw()
        if not intercept:  # the first category's base level, if there is one, takes the constant's place
            raw[0] = (
                raw[0] - raw[1:][basis.variables[min(basis.indicators)]].sum() if basis.has_categories else 0
            )
    return math.hypot(*raw)


def _dependent_terms(solution: Solution) -> dict[str, list[str]]:
    if solution.minimum_norm is not None or not solution.columns.dependent:
        return {}
    names = distinct_names(solution.basis.terms, solution.factor.coordinates.schema.variable_names())
    return {
        names[term]: [names[part] for part in parts if part != 0]  # 0 is the constant
        for term, parts in solution.columns.dependent.items()
    }


def _warnings(estimate: _Estimate, settings: Settings) -> list[str]:
    solution, newton, descent = estimate
    messages = [] if solution.minimum_norm is None else [too_few_rows(solution.factor.rows)]
    messages += [
        f"{name} has both {one!r} and {other!r}, which are fitted as two levels; if they are one, respell it"
        for name, one, other in solution.factor.coordinates.schema.look_alikes()
    ]
    messages += settings.unused_options()
    if newton and newton.state != "converged":
        messages.append(
            f"Newton's method has not converged after {newton.steps} steps. The outcomes may be separated, "
            "or nearly so; use ridge, fewer inputs or a lower degree"
        )
    if descent is not None and not descent.converged:
        is_tuned = settings.lr is not None or settings.epochs is not None
        advice = (
            "allow more epochs, or leave lr and epochs unset" if is_tuned else "try a lower degree, or ridge"
        )
        messages.append(f"descent has not converged after {len(descent.losses) - 1:,} epochs; {advice}")
    return messages


def _require_both_outcomes(rows: RFactor, settings: Settings) -> None:
    """Refuse targets for which a likelihood's intercept would be infinite, even under ridge."""
    loss, mean = settings.objective, rows.target_mean
    if loss.is_likelihood and settings.fit_intercept and (mean <= 0 or (loss.logistic and mean >= 1)):
        needs = "two outcomes" if loss.logistic else "a count above 0"
        raise InputError(
            f"the {settings.loss} loss needs {needs}, but the target is {mean:g} in every fitted row"
        )


def _highest_degree(settings: Settings, schema: Schema) -> int:
    """The degree that was asked for, or the highest that the search tries."""
    if isinstance(settings.degree, int):
        return settings.degree
    if settings.max_degree is not None:
        return settings.max_degree
    indicators = list(schema.indicators.values())

    def is_affordable(degree: int) -> bool:
        terms = number_of_terms(schema.width - len(indicators), degree, indicators)
        return terms <= (_MOST_QUADRATIC_TERMS if degree == 2 else _MOST_TERMS)

    return max(filter(is_affordable, range(2, _HIGHEST_DEGREE + 1)), default=1)


def _require_comparable_losses(target_deviation: float, power: int) -> None:
    """Refuse targets so large or small that every degree's loss would be infinite, or 0."""
    if target_deviation and power * abs(math.log10(target_deviation)) > _MOST_DECADES:
        raise InputError(
            "the loss is beyond float64's range, so degrees cannot be compared; rescale the target"
        )


def _all_but_one(folds: Sequence[RFactor]) -> Iterator[RFactor]:
    """For each fold, yield the R factor of all the other folds, from running sums in both directions."""
    before = list(accumulate(folds[:-1]))
    after = list(accumulate(folds[:0:-1]))[::-1]
    yield after[0]
    yield from (earlier + later for earlier, later in zip(before, after[1:]))
    yield before[-1]


def _mean_and_error(losses: np.ndarray, folds: Sequence[RFactor]) -> tuple[float, float]:
    """The mean of a value for each fold, weighted by the folds' rows, and its standard error."""
    with np.errstate(all="ignore"):
        mean = np.average(losses, weights=[fold.root_weight**2 for fold in folds])
        unit = abs(losses).max() or 1  # dividing by this keeps the squares from overflowing
        error = np.std(losses / unit, ddof=1) * unit / math.sqrt(len(losses))
    return (float(mean), float(error)) if np.isfinite(mean) else (math.inf, 0.0)


def _choose_degree(
    scores: Sequence[DegreeScore], losses: np.ndarray, folds: Sequence[RFactor], floor: float, rounding: float
) -> int:
    """The lowest degree that no higher degree clearly beats. `losses` has the shape (degrees, folds).

    Some folds are harder than others for every degree, so two degrees are compared by their differences, fold
    by fold. The mean gain must exceed its standard error. A few folds can agree by chance, so the gain must
    also exceed ln(n) / n of the loss for each extra degree. That is the price which the Bayesian information
    criterion sets on one term. The loss counts from `floor`, and a gain below `rounding` is none.
    """
    rows = sum(fold.rows for fold in folds)
    means = [_mean_and_error(of_degree, folds)[0] for of_degree in losses]

    def beats(higher: int, lower: int) -> bool:
        if means[higher] >= means[lower]:
            return False
        gain, error = _mean_and_error(losses[lower] - losses[higher], folds)
        by_chance = (higher - lower) * (means[higher] - floor) * math.log(rows) / rows
        return gain > max(error, by_chance, rounding)

    unbeaten = (
        score.degree
        for lower, score in enumerate(scores)
        if not any(beats(higher, lower) for higher in range(lower + 1, len(scores)))
    )
    return next(unbeaten)
