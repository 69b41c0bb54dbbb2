"""Newton's method for the logistic and Poisson losses, and the test for separated outcomes.

With the row weights c and each row's curvature W, the Hessian is ΦᵀcWΦ. So a step is a weighted least-squares
fit: one pass reduces the rows √(cW) φ(x) to an R factor, and adds up the gradient on the way. A step that
raises the loss is shortened.

The steps are taken on the orthonormal terms that the least-squares solution gives. That leaves out the
redundant terms, and makes a step's length the root mean square of its change in z = φ(x)ᵀw.

The outcomes are *separated* if some change of the weights improves the prediction of some rows and harms
none. The loss then has no minimum. It shows when the loss has stopped falling but the steps are no shorter.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from torchhw.regression.batches import Batch, joined
from torchhw.regression.closed_form.qr import stacked
from torchhw.regression.closed_form.solve import Solution, solve_arrays
from torchhw.regression.columns import Columns, Schema, label, listed
from torchhw.regression.losses import Loss
from torchhw.regression.passes import OwnRows
from torchhw.regression.polynomials import distinct_names
from torchhw.regression.together import gather
from torchhw.runtime.ranks import ALONE

_MOST_PASSES = 200
_FLAT = 1e-12  # a gain or a rise below this share of the loss's scale is as good as none
# The method ends with a step this short, as a share of the weights' length.
_SHORT_STEP = 1e-8
_ROUNDED_STEP = 1e-5  # the same, if rounding errors keep the steps from getting shorter
_GROWTH = 4
_UNMOVED = 1e-4  # a row or a term that moves by less than this share of the largest move counts as fixed
_LEAST_ROOT = 1e-100  # on the R factor's diagonal, it keeps the Hessian invertible where W has underflowed
_SAMPLED_CELLS = 2**20
_LEAST_STRIDE = 8  # a start from a sample is worth finding only if there are this many times its rows
_LEAST_ROWS_FOR_A_TERM = 20  # in that sample

Ending = Literal["converged", "separated", "stopped"]


class Minimum(NamedTuple):
    """Where Newton's method ended."""

    weights: np.ndarray  # on the basis
    loss: float  # the mean loss, without the penalty
    root: np.ndarray  # times its transpose, it is the inverse of the Hessian of the summed loss
    steps: int
    state: Ending
    last_step: np.ndarray  # on the basis


class _Point(NamedTuple):
    position: np.ndarray
    loss: float  # with the penalty
    gradient: np.ndarray
    upper: np.ndarray  # the Hessian is its transpose times itself


def minimise(
    rows: OwnRows, solution: Solution, loss: Loss, intercept: bool, near: Minimum | None = None
) -> Minimum:
    """Minimise a likelihood on these rows, of which `solution` is the least-squares fit.

    It starts from `near`, if given: the minimum on similar rows, or of a lower degree.
    """
    origin, mean = np.zeros(len(solution.weights)), solution.factor.target_mean
    if intercept and 0 < mean < (1 if loss.logistic else math.inf):
        origin[0] = loss.linear_for(mean)
    to_terms = solution.orthonormal_terms()
    scale = float(loss.curvature(origin[:1], np.zeros(1))[0]) if intercept or loss.logistic else mean or 1.0
    penalty, total = solution.penalty @ to_terms, solution.factor.root_weight**2
    newton = _Newton(rows, total, solution, loss, origin, to_terms, penalty, scale)
    start = newton.start_from(near.weights) if near else newton.start_from_sample()
    # The loss is linear in y, so at the origin, where every row has one z, it is that of the mean y.
    if start is None or not start.loss <= loss.value(origin[:1], mean)[0]:
        start = newton.at(np.zeros(solution.rank))
    return newton.run(start)


@dataclass(frozen=True, eq=False)
class _Newton:
    """The problem in the coordinates v, where the weights on the basis are `origin + to_terms @ v`."""

    rows: OwnRows
    total_weight: float
    solution: Solution
    loss: Loss
    origin: np.ndarray  # the best constant, or 0 if there is no intercept
    to_terms: np.ndarray
    penalty: np.ndarray  # |penalty · v|² is added to the mean loss
    scale: float  # a typical row's curvature

    def at(self, position: np.ndarray) -> _Point:
        """One pass over the rows."""
        weights = self.origin + self.to_terms @ position

        def weigh(terms: np.ndarray, y: np.ndarray, row_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, slopes, curvatures = self.loss.likelihood(weights @ terms, y)
            return np.sqrt(row_weights * curvatures), np.append(
                terms @ (row_weights * slopes), row_weights @ values
            )

        of_rows, sums = self.rows.weighted_qr(self.solution.basis, weigh)
        penalised = self.penalty @ position
        with np.errstate(all="ignore"):
            means, of_rows = sums / self.total_weight, of_rows @ self.to_terms / math.sqrt(self.total_weight)
            upper = stacked(
                _LEAST_ROOT * np.eye(len(position)), np.vstack([of_rows, math.sqrt(2) * self.penalty])
            )
            gradient = means[:-1] @ self.to_terms + 2 * penalised @ self.penalty
            return _Point(position, float(means[-1] + penalised @ penalised), gradient, upper)

    def start_from(self, weights: np.ndarray) -> _Point:
        """Start at these weights. A lower degree's terms come first, so the others start at 0."""
        change = np.pad(weights, (0, len(self.origin) - len(weights))) - self.origin
        columns, root_weight = self.solution.columns, self.solution.factor.root_weight
        return self.at(columns.upper / root_weight @ change[columns.kept])

    def start_from_sample(self) -> _Point | None:
        """Start at the minimum for every n-th row, which saves about half of the passes over all the rows."""
        rows, terms = self.solution.factor.rows, len(self.origin)
        stride = max(math.ceil(rows * terms / _SAMPLED_CELLS), _LEAST_STRIDE)
        if rows * terms < _SAMPLED_CELLS or rows // stride < _LEAST_ROWS_FOR_A_TERM * terms:
            return None
        own = [batch.take(np.arange(0, len(batch), stride)) for batch in self.rows]
        sample = joined([batch for theirs in gather(self.rows.ranks, own) for batch in theirs])
        assert sample.weights is not None
        # A penalty as strong as one row gives the sample a minimum, even if it lacks a rare level.
        steadying = math.sqrt(self.scale / len(sample)) * np.eye(self.solution.rank)
        on_sample = replace(
            self,
            rows=OwnRows([sample], self.rows.schema, ALONE),
            total_weight=float(sample.weights.sum()),
            penalty=np.vstack([self.penalty, steadying]),
        )
        point = on_sample.at(np.zeros(self.solution.rank))
        return self.at(on_sample.descend(point)[0].position)

    def descend(self, point: _Point) -> tuple[_Point, np.ndarray, int, Ending]:
        """Take steps. Return the last point, the step from it, the number of steps, and how they ended.

        Each pass tries a share of Newton's step, and keeps it unless the loss rises.
        """
        steps, share, last_length = 1, 1.0, math.inf
        for _ in range(_MOST_PASSES):
            with np.errstate(all="ignore"):
                inverse = np.linalg.inv(point.upper)
                whitened = point.gradient @ inverse
                step = -inverse @ whitened
                length, is_flat = math.hypot(*step), whitened @ whitened <= _FLAT * self.scale
            # Near a minimum each step is far shorter than the last. If one is not, the method has stalled.
            size, has_stalled = max(1.0, math.hypot(*point.position)), length > last_length / 2
            if is_flat and has_stalled and not len(self.penalty) and self._separates(point.position, step):
                return point, step, steps, "separated"
            # The length averages over the rows, so it understates the move of a rare level's weight.
            largest_move, largest = (abs(self.to_terms @ each).max() for each in (step, point.position))
            move = max(length / size, largest_move / max(1.0, largest))
            if is_flat and move <= (_ROUNDED_STEP if has_stalled else _SHORT_STEP):
                return point, step, steps, "converged"
            trial = self.at(point.position + share * step)
            if trial.loss <= point.loss + _FLAT * (abs(point.loss) + self.scale):
                point, steps, last_length = trial, steps + 1, length
                # After a shortened step a whole one would likely fail again, so the share grows back slowly.
                share = min(1.0, _GROWTH * share)
            else:
                # A step may be too long by many powers of ten, which halving alone would be slow to undo. So
                # the next try is also at most a few times as long as the weights themselves.
                share = min(share / 2, _GROWTH * size / length)
        return point, np.zeros(len(step)), steps, "stopped"

    def run(self, start: _Point) -> Minimum:
        point, step, steps, state = self.descend(start)
        root = self.to_terms @ np.linalg.inv(point.upper) / math.sqrt(self.total_weight)
        loss = point.loss - float(np.sum((self.penalty @ point.position) ** 2))
        weights = self.origin + self.to_terms @ (point.position + step)
        return Minimum(weights, loss, root, steps, state, self.to_terms @ step)

    def _separates(self, position: np.ndarray, step: np.ndarray) -> bool:
        """Whether going on along the step, or scaling up the weights, would make no prediction worse."""
        directions = np.array([self.to_terms @ step, self.origin + self.to_terms @ position])
        largest, harm = np.zeros((2, 2))
        for terms, targets, _ in self.rows.blocks(self.solution.basis):
            moves = directions @ terms
            # z may rise without end only for the outcome 1, and fall without end only for the target 0.
            may_rise = (targets == 1) & self.loss.logistic
            harms = np.where(moves > 0, moves * ~may_rise, -moves * (targets > 0))
            largest, harm = np.maximum(largest, abs(moves).max(axis=1)), np.maximum(harm, harms.max(axis=1))
        largest, harm = np.max(gather(self.rows.ranks, (largest, harm)), axis=0)
        return bool((harm < _UNMOVED * largest).any())


def separation_in(inputs: np.ndarray, targets: np.ndarray, loss: Loss, intercept: bool) -> str | None:
    """The message of `why_separated` if the outcomes in these arrays are separated, and otherwise None."""
    solution, schema = solve_arrays(inputs, targets, intercept), Schema(inputs.shape[1])
    if not solution.rank:
        return None
    rows = OwnRows([Batch(Columns(inputs, schema), targets)], schema, ALONE)
    minimum = minimise(rows, solution, loss, intercept)
    if minimum.state != "separated":
        return None
    return why_separated(solution, minimum, loss, "Regressor with ridge")


def why_separated(solution: Solution, minimum: Minimum, loss: Loss, ridge: str = "ridge") -> str:
    """A message that names the level or the terms which separate the outcomes."""
    schema, basis, upper = solution.factor.coordinates.schema, solution.basis, solution.factor.upper
    same = "the same outcome" if loss.logistic else "the count 0"
    opening = "the outcomes are separated, so the loss has no minimum and the weights would grow without end"
    # Find each level's mean target. The R factor gives each indicator's total weight, and its sum of targets.
    weights, totals = upper[:, 0] @ upper[:, :-1], upper[:, -1] @ upper[:, :-1]
    pure = []
    for place, levels in sorted(schema.levels.items()) if basis.degree else ():
        own, sums = (each[1:][basis.variables[place]] for each in (weights, totals))
        means = np.append(totals[0] - sums.sum(), sums) / np.append(weights[0] - own.sum(), own)
        means += solution.factor.coordinates.offset
        is_pure = (np.minimum(means, 1 - means) if loss.logistic else means) < _SHORT_STEP
        pure += [f"{schema.name(place)}={label(level)}" for level, flag in zip(levels, is_pure) if flag]
    sizes = abs(minimum.last_step[1:]) * np.linalg.norm(upper[1:, 1:-1], axis=0)
    names = distinct_names(basis.terms, schema.variable_names())[1:]
    terms = [name for name, size in zip(names, sizes) if size > _UNMOVED * sizes.max()]
    if pure:
        cause = f"the rows with {listed(pure)} have {same} throughout"
        cure = "Join such a level to another, leave out its column, or use"
    else:
        cause = f"by {listed(terms) or 'the constant'}, some rows or all can be predicted perfectly"
        cure = "Use fewer inputs, a lower degree, or"
    return f"{opening}: {cause}. {cure} {ridge}, such as 0.01"
