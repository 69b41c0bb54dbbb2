"""`Regressor`, the estimator that fits a polynomial to raw data.

The class checks its arguments and presents the results. `fit.py` does the fitting and returns a `Fitted`,
which holds everything that was found. After that, every method reads the `Fitted` and never the constructor's
arguments, because `set_params` may have changed them since.
"""

import copy
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from typing import Any, Self

import numpy as np

from torchhw.errors import InputError, require_choice
from torchhw.progress import Callback, silent
from torchhw.regression.batches import Batch
from torchhw.regression.columns import Level, Schema, columns_to_predict
from torchhw.regression.errors import not_fitted_error, warn, warn_of_a_column
from torchhw.regression.fit import fit_rows, fit_stream
from torchhw.regression.inference import InputTest
from torchhw.regression.inputs import (
    as_matrix,
    as_row_weights,
    as_vector,
    like,
    require_finite,
    require_same_order,
    wants_gradient,
)
from torchhw.regression.losses import r_squared, root_mean_square
from torchhw.regression.polynomials import polynomial_features
from torchhw.regression.result import Fitted, Results
from torchhw.regression.settings import DEFAULT_BATCH_SIZE, Settings
from torchhw.regression.summary import Summary, summarise, write_equation
from torchhw.regression.targets import as_targets, require_possible
from torchhw.storage.files import PathLike

_RESULTS = [each.name for each in fields(Results)]


class Regressor:
    """A polynomial fit to raw data, which needs no scaling or tuning and follows scikit-learn's conventions.

    With φ(x) the monomials of x up to `degree`, it minimises the mean of (φ(x)ᵀw - y)², or of its fourth
    power, or a logistic or Poisson loss. It works in rescaled coordinates, picks its own step size, and
    answers in the data's units. A data frame's text, booleans and categories become indicators, and its
    dates days since 1970-01-01.

    Args:
        degree: The polynomial's highest total power, or "auto" to choose it by cross-validation.
        method: "exact" is the closed form, or for the logistic and Poisson losses Newton's method. "bgd" is
            batch descent and "mbgd" mini-batch descent. "auto" is "exact" where the loss allows it, unless
            `lr` or `epochs` is given. Otherwise it is batch descent.
        loss: "squared" or "quartic". "logistic" predicts the probability of one of two outcomes, and
            "poisson" the mean of a count.
        link: "identity" predicts φ(x)ᵀw, and "exp" predicts exp(φ(x)ᵀw). The logistic and Poisson losses
            have links of their own, so leave it out for them.
        fit_intercept: Whether there is a constant term. If not, the first category keeps all its levels.
        lr: A step size to use as it is, on orthonormal terms. By default descent chooses its own.
        epochs: The most epochs of descent. By default it runs until it converges, or for 100 if given `lr`.
        decay: With `lr`, epoch t = 1, 2, … has the step size `lr * exp(-decay * t)`.
        batch_size: The rows in a batch of "mbgd". With no more rows than this, it is batch descent.
        seed: Fixes the shuffles and the folds. None draws them afresh.
        device: Where the epochs of descent run. All else is done on the CPU.
        distributed: Whether to divide the rows among the ranks of torch's default process group.
        ridge: λ, which adds λ Σ w² to the mean loss. The sum is over the weights on the terms of
            standardised inputs, except the intercept. Every level of a category counts alike.
        categorical: More columns to take as categories, by name or by position from 0.
        folds: How many folds to cross-validate each degree on. By default 5 for "auto", and otherwise none.
        max_degree: The highest degree that "auto" tries. By default 10, or less if there are many inputs.
        errors: "classical" standard errors take the rows' variance to be what the loss assumes. "quasi" ones
            let counts vary by `dispersion_` times that, and "robust" ones let each row have its own variance.
            "auto" is "quasi" for the Poisson loss, and otherwise "classical".

    Attributes:
        intercept_: The constant term's weight.
        coef_: The other terms' weights.
        terms_: The names of all the terms, "1" first. An indicator is called `column=level`.
        standard_errors_: The weights' standard errors, in the order of `terms_`, or None if not defined.
        p_values_: The weights' p-values, in the same order, or None.
        covariance_: The weights' covariance matrix, in the same order, or None.
        input_tests_: An `InputTest` for each input by name, of all the terms that are made of it alone.
        log_likelihood_: The logarithm of the likelihood. It is None under ridge, the quartic loss or the
            exp link, and so are the next three.
        aic_: 2p - 2 `log_likelihood_`, for p independent terms. Of two fits to the same rows, the lower is
            the better.
        deviance_: Twice what perfect predictions would add to a log-likelihood. For least squares, Σ c r².
        dispersion_: For counts, their variance over their mean: Σ c (y - mean)² / mean, over Σ c - p. For
            least squares, the variance of the noise. None for the logistic loss.
        no_uncertainty_: The reason why there are no standard errors, or None if there are.
        dependent_: Each term that was left out as redundant, and the terms that it is made of.
        degree_: The degree that was fitted.
        degrees_: A `DegreeScore` for that degree, and for each degree that it was compared with.
        loss_: The mean loss on the training rows, without the penalty.
        penalty_: What ridge adds to that loss.
        best_loss_: The `loss_` of the method "exact", or None where the loss does not allow it.
        r2_: `score` on the training rows.
        adjusted_r2_: 1 - (1 - R²)(n - 1) / (n - p), for least squares with standard errors, or else None.
        target_deviation_: The standard deviation of the training rows' targets.
        method_: The method that was used: never "auto".
        converged_: Whether a Newton step would lower the loss by less than 0.001% of it.
        gradient_norm_: The length of the gradient of the loss and penalty, by `intercept_` and `coef_`.
        n_iter_: How many epochs ran, or how many steps Newton's method took.
        warnings_: The message of each `FitWarning` that the fit gave.
        n_rows_: How many rows were fitted. Those of weight 0 do not count.
        n_held_out_: How many rows were held out: scored, but not fitted.
        outcomes_: The two words of a logistic fit's target, the one whose probability is predicted last.
            None if the target was numbers.
        n_features_in_: The number of inputs. If `fit_table` was given formulas, the inputs here and below are
            the columns that they read.
        feature_names_in_: The inputs' names, if they had any.
        levels_: Each category's levels, the base first.
        dates_: The inputs that are dates.
        schema_: The inputs' names, levels and dates, by column number.
        target_name_: The name of y, if it had one. You may set it, and it is saved.
        target_is_formula_: Whether that name is a formula, such as `log(y)`, whose values are predicted.
        exposure_name_: The name of the exposure, if the fit had one.
        is_weighted_: Whether any row had a weight other than 1.
        table_width_: How many columns the training table had, if it had no header.

    Example:
        >>> from torchhw.regression import Regressor
        >>> model = Regressor(degree=2).fit([0, 1, 2, 3], [1, 4, 11, 22])
        >>> model.terms_, round(model.intercept_, 6), model.coef_.round(6)
        (['1', 'x1', 'x1^2'], 1.0, array([1., 2.]))
    """

    def __init__(
        self,
        degree: int | str = 1,
        method: str = "auto",
        loss: str = "squared",
        link: str = "identity",
        fit_intercept: bool = True,
        lr: float | None = None,
        epochs: int | None = None,
        decay: float = 0.0,
        batch_size: int = DEFAULT_BATCH_SIZE,
        seed: int | None = 0,
        device: str = "cpu",
        distributed: bool = False,
        ridge: float = 0.0,
        categorical: Sequence[str | int] = (),
        folds: int | None = None,
        max_degree: int | None = None,
        errors: str = "auto",
    ) -> None:
        self.degree: Any = degree
        self.method, self.loss, self.link = method, loss, link
        self.fit_intercept, self.lr, self.epochs, self.decay = fit_intercept, lr, epochs, decay
        self.batch_size, self.seed, self.device, self.distributed = batch_size, seed, device, distributed
        self.ridge, self.categorical, self.folds, self.max_degree = ridge, categorical, folds, max_degree
        self.errors = errors

    # Fitting

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        exposure: Any = None,
        names: Sequence[str] | None = None,
        callback: Callback = silent,
    ) -> Self:
        """Fit the weights. It gives a `FitWarning` if the result should not be taken at its word.

        Args:
            X: The inputs, of shape (rows, inputs): a list, array, tensor, data frame, or one vector.
            y: The targets, one for each row. For the logistic loss they are from 0 to 1, or two words. Then
                yes or true counts as 1, and of other words the later in alphabetical order.
            sample_weight: Each row's weight c, which makes the mean loss Σ c r² / Σ c.
            exposure: For the Poisson loss, the time or size over which each count was taken. The predictions,
                the loss and the targets of `score` are then rates, for one unit of it.
            names: The names of X's columns. By default a data frame's own.
            callback: Gets a `Progress` with the loss and penalty, at the start and after each epoch.

        Returns:
            This model.

        Raises:
            InputError: If a value is missing or infinite, a setting is wrong, or the outcomes are separated.
            DivergenceError: If a given `lr` is too large.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([[1, 2], [2, 4], [4, 8]], [3, 5, 9], names=["a", "twice"]).dependent_
            {'twice': ['a']}
        """
        settings = Settings.of_model(self)
        targets, outcomes = as_targets(y, settings.objective)
        rows = Batch.of(X, targets, sample_weight, names, settings.categorical, exposure)
        require_same_order(X=X, y=y, sample_weight=sample_weight, exposure=exposure)
        if not rows.inputs.schema.width and settings.degree != 0:
            raise InputError(f"X has 0 feature(s) (shape=({len(rows)}, 0)) while a minimum of 1 is required.")
        if len(rows) and rows.weights is not None and not rows.weights.any():
            raise InputError("sample_weight is zero for every row")
        warn_of_a_column(y)
        fitted = fit_rows(rows, settings, False, callback)
        per = None if exposure is None else _name_of(exposure) or "exposure"
        self._conclude(fitted.named(target_name_=_name_of(y), outcomes_=outcomes, exposure_name_=per))
        return self

    def fit_batches(
        self, batches: Iterable[Batch], compare_degrees: bool = False, callback: Callback = silent
    ) -> Self:
        """`fit` for rows that come a batch at a time.

        The closed form takes one pass, in memory that does not grow with the rows. Newton's method and robust
        errors take as little memory, but copy the rows to a temporary file. Descent keeps them all.
        With `distributed`, each rank gives only its own batches.

        Args:
            batches: The rows. Any batch may bring new levels.
            compare_degrees: Whether to put each lower degree's losses in `degrees_` too.
            callback: As for `fit`.

        Returns:
            This model.

        Example:
            >>> from torchhw.regression import Batch, Regressor
            >>> batches = (Batch.of([x, x + 1], [2 * x, 2 * x + 2]) for x in (0, 10, 20))
            >>> Regressor().fit_batches(batches).coef_.round(6)
            array([2.])
        """
        self._conclude(fit_stream(batches, Settings.of_model(self), compare_degrees, callback))
        return self

    def _conclude(self, fitted: Fitted) -> None:
        """Keep a new fit, and give its warnings."""
        self._adopt(fitted)
        for message in self.warnings_:
            warn(message)

    def _adopt(self, fitted: Fitted) -> None:
        """Keep a fit, and set the attributes that are not simply its `results`."""
        self._fit, schema = fitted, fitted.sources
        self.intercept_, self.coef_ = float(fitted.raw_weights[0]), fitted.raw_weights[1:].copy()
        self.terms_, self.degree_ = list(fitted.terms), fitted.basis.degree
        self.schema_: Schema = schema
        self.n_features_in_ = schema.width
        self.levels_: dict[str, list[Level]] = {
            schema.name(place): list(levels) for place, levels in sorted(schema.levels.items())
        }
        self.dates_ = [schema.name(place) for place in sorted(schema.dates)]
        vars(self).pop("feature_names_in_", None)
        if schema.names is not None:
            self.feature_names_in_ = np.array(schema.names, dtype=object)

    def _fitted(self) -> Fitted:
        if not hasattr(self, "_fit"):
            raise not_fitted_error()
        return self._fit

    def __getattr__(self, name: str) -> Any:
        if name not in _RESULTS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return copy.deepcopy(getattr(self._fitted().results, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _RESULTS:
            name, value = "_fit", self._fitted().named(**{name: value})
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(_RESULTS if "_fit" in vars(self) else ())]

    # Reading the fit

    @property
    def coefficients_(self) -> dict[str, float]:
        """Each term's weight by its name, in the order of `terms_`."""
        return dict(zip(self._fitted().terms, self._fitted().raw_weights.tolist()))

    @property
    def scale_(self) -> str:
        """What `predict` gives values of, such as `price`, `log(price)` or `P(sex=male)`."""
        return self._fitted().scale

    @property
    def standard_errors_(self) -> np.ndarray | None:
        """The weights' standard errors, or None if they are not defined. A term left out has NaN."""
        fitted = self._fitted()
        return None if fitted.uncertainty is None else fitted.standard_errors.copy()

    @property
    def p_values_(self) -> np.ndarray | None:
        """Each weight's two-sided p-value for the hypothesis that it is 0, or None if not defined."""
        fitted = self._fitted()
        if fitted.uncertainty is None:
            return None
        return fitted.uncertainty.p_values(fitted.raw_weights, fitted.standard_errors)

    @property
    def covariance_(self) -> np.ndarray | None:
        """The weights' covariance matrix, or None if it is not defined."""
        fitted = self._fitted()
        return None if fitted.uncertainty is None else fitted.raw_root @ fitted.raw_root.T

    @property
    def input_tests_(self) -> dict[str, InputTest]:
        """Whether each input matters, by its name. A product of several inputs is named by its formula."""
        return dict(self._fitted().input_tests)

    def intervals(self, level: float = 0.95) -> np.ndarray:
        """Each weight's confidence interval, from Student's t, or for a likelihood the normal distribution.

        Args:
            level: The share of such intervals that hold the true weight.

        Returns:
            The lower and upper bounds, of shape (terms, 2), in the order of `terms_`.

        Raises:
            InputError: Where they are not defined, as with ridge.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([1, 2, 3, 4], [3, 5, 7, 12]).intervals()[1].round(3)
            array([0.664, 5.136])
        """
        return self._fitted().intervals(level)

    def summary(self, level: float = 0.95) -> Summary:
        """The table of weights, with standard errors, intervals and p-values where they are defined.

        Args:
            level: The confidence level of the intervals.
        """
        return summarise(self._fitted(), level)

    def equation(self, width: int | None = None) -> str:
        """The fit as `target = …`, with enough digits for a calculator to give what `predict` gives.

        Where raw powers would cancel, it is written in `(x - centre)`. `(column=level)` is 1 or 0.

        Args:
            width: An equation longer than this has each term on a line of its own.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor(2).fit([2000, 2001, 2002], [1, 3, 7], names=["year"]).equation()
            'y = 3 + 3 * (year - 2001) + 1 * (year - 2001)^2'
        """
        return write_equation(self._fitted(), width)

    # Predicting and scoring

    def predict(self, X: Any) -> Any:
        """Predict each row's mean, which for the logistic loss is a probability. `scale_` says of what.

        Args:
            X: The inputs, as for `fit`. A data frame's columns are matched by name.

        Returns:
            The predictions, of shape (rows,). If X is a tensor, a tensor on its device, through which
            gradients flow to X unless the fit has categories or formulas.

        Raises:
            InputError: If a value is missing, a category has a level that the fit never saw, a formula has
                no value, or a row breaks a relation that held in every fitted row and made a term
                redundant.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([1, 2, 3], [3, 5, 7]).predict([10, 20]).round(6)
            array([21., 41.])
        """
        predictions = self._fitted().predict(self._encode(X))
        if wants_gradient(X) and not self.levels_ and not self._fitted().formulas:
            return _with_gradients(self._fitted(), X)
        return like(X, predictions)

    def predict_codes(self, inputs: np.ndarray) -> np.ndarray:
        """`predict` for rows that are all numbers already. A row that the fit cannot estimate gets NaN.

        Args:
            inputs: A matrix. A category's cell is its level's place in `levels_`, and a date's is in days.
        """
        predictions = self._fitted().predict(inputs)
        predictions[list(self._fitted().not_estimable(inputs))] = np.nan
        return predictions

    def predict_interval(self, X: Any, level: float = 0.95, sample_weight: Any = None) -> Any:
        """Where each row's target should lie, allowing for its own noise and for the error in the weights.

        For the logistic and Poisson losses it is where the row's probability or rate should lie.

        Args:
            X: The inputs, as for `predict`.
            level: The share of such intervals that hold the target.
            sample_weight: Each new row's weight, on the scale of the fit's. By default 1.

        Returns:
            The lower and upper bounds, of shape (rows, 2).

        Raises:
            InputError: Where they are not defined, as with ridge.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([1, 2, 3, 4], [3, 5, 7, 12]).predict_interval([5], level=0.9).round(2)
            array([[ 8.64, 19.36]])
        """
        self._fitted().required_uncertainty()
        if sample_weight is not None and self._fitted().settings.objective.is_likelihood:
            raise InputError(
                "the interval of a probability or a rate does not depend on sample_weight; leave it out"
            )
        inputs = self._encode(X)
        require_same_order(X=X, sample_weight=sample_weight)
        weights = as_row_weights(sample_weight, len(inputs))
        return like(X, self._fitted().prediction_intervals(inputs, level, weights))

    def _encode(self, X: Any) -> np.ndarray:
        """X as a matrix of numbers and level codes. A row that the fit cannot estimate is refused."""
        inputs = columns_to_predict(X, self._fitted().sources).values
        if reasons := self._fitted().not_estimable(inputs):
            row = min(reasons)
            formulas = self._fitted().formulas
            is_undefined = formulas and formulas.undefined(inputs[row : row + 1])
            raise InputError(
                f"the fit cannot estimate row {row}, counting from 0: {reasons[row]}. Leave that row out"
                + ("" if is_undefined else ", or fit again with ridge or with rows like it")
            )
        return inputs

    def _compare(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Check the arguments of a score, and return the inputs, the targets and the row weights."""
        inputs, loss = self._encode(X), self._fitted().settings.objective
        if not len(inputs):
            raise InputError("there are no rows to score")
        outcomes = self.outcomes_ or (["0", "1"] if loss.logistic else None)
        targets = as_vector(as_targets(y, loss, outcomes)[0], "y", len(inputs))
        require_finite(y=targets)
        require_possible(targets, loss)
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        weights = as_row_weights(sample_weight, len(targets))
        if weights is not None and not weights.any():
            raise InputError("sample_weight is zero for every row")
        return inputs, targets, weights

    def mean_loss(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean of the loss that was fitted, such as `(prediction - y)²`.

        Args:
            X: The inputs, as for `predict`.
            y: The targets, one for each row. If the fit's target was a formula such as log(y), its values.
            sample_weight: How much each row counts.
        """
        return self._fitted().mean_loss(*self._compare(X, y, sample_weight))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² = 1 - Σ (prediction - y)² / Σ (y - mean y)², whatever the loss.

        Args:
            X: The inputs, as for `predict`.
            y: The targets, as for `mean_loss`.
            sample_weight: How much each row counts.

        Returns:
            At most 1. For a constant y it is 1 if the fit is perfect, and otherwise 0.

        Example:
            >>> from torchhw.regression import Regressor
            >>> X, y = [1, 2, 3, 4], [1, 3, 2, 4]
            >>> round(Regressor().fit(X, y).score(X, y), 6)
            0.64
        """
        inputs, targets, weights = self._compare(X, y, sample_weight)
        residuals = self._fitted().predict(inputs) - targets
        # Shifted, so that the mean of a constant y has no rounding error.
        mean = targets[0] + np.average(targets - targets[0], weights=weights)
        return r_squared(
            root_mean_square(residuals, weights), root_mean_square(targets - mean, weights), mean
        )

    # Saving

    def save(self, path: PathLike) -> None:
        """Write the model as it was fitted, as a safetensors file, which holds no code.

        Args:
            path: The file to write. One that is there is replaced only once the new one is whole.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([1, 2, 3], [3, 5, 7]).save("line.safetensors")
            >>> Regressor.load("line.safetensors").predict([10]).round(6)
            array([21.])
        """
        self._fitted().save(path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a fitted model. Its `device` is "cpu", wherever it was fitted.

        Args:
            path: A file that `save` or `torchhw regress fit --out` wrote.

        Raises:
            InputError: If the file is damaged, or holds something else.
        """
        return cls._of(Fitted.load(path))

    @classmethod
    def _of(cls, fitted: Fitted) -> Self:
        model = cls(**asdict(fitted.settings))
        model._adopt(fitted)
        return model

    # What scikit-learn's pipelines and searches need

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name.

        Args:
            deep: scikit-learn passes it. It changes nothing, as this model holds no other.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments for the next `fit`, and return this model.

        Args:
            **params: The new values, by name.
        """
        for name, value in params.items():
            require_choice("a parameter's name", name, self.get_params())
            setattr(self, name, value)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        targets = TargetTags(required=True, positive_only=self.loss == "poisson")
        return Tags("regressor", targets, regressor_tags=RegressorTags())

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn whether to pass `sample_weight` to `fit` and to `score`."""
        from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

        if hasattr(self, "_metadata_request"):  # `clone` copies an attribute of this name
            return get_routing_for_object(self._metadata_request)
        request = MetadataRequest(owner=type(self).__name__)
        for method in (request.fit, request.score):
            method.add_request(param="sample_weight", alias=None)
        return request

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Tell scikit-learn's routing whether `fit` wants row weights, and return this model.

        Args:
            sample_weight: True or False, or the name under which they are passed.
        """
        return self._request("fit", sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Tell scikit-learn's routing whether `score` wants row weights, and return this model.

        Args:
            sample_weight: True or False, or the name under which they are passed.
        """
        return self._request("score", sample_weight)

    def _request(self, method: str, alias: bool | str | None) -> Self:
        request = self.get_metadata_routing()
        getattr(request, method).add_request(param="sample_weight", alias=alias)
        self._metadata_request: Any = request
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        params = self.get_params().items()
        changed = (f"{name}={x!r}" for name, x in params if repr(x) != repr(defaults[name].default))
        return f"{type(self).__name__}({', '.join(changed)})"


def _name_of(series: Any) -> str | None:
    name = getattr(series, "name", None)
    return name if isinstance(name, str) and name else None


def _with_gradients(fitted: Fitted, X: Any) -> Any:
    """Predict with torch's operations, so that gradients flow back to X."""
    basis = fitted.basis
    centres, scales, weights = (like(X, array) for array in (basis.centres, basis.scales, fitted.weights))
    terms = polynomial_features((as_matrix(X) - centres) / scales, basis.degree)
    return fitted.settings.objective.predict(terms @ weights)
