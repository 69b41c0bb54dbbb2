"""`Regressor`: a polynomial fit to raw data, with scikit-learn's conventions."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from torchhw.errors import InputError, require_choice, require_count
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.array_inputs import (
    as_examples,
    as_inputs,
    column_names,
    in_column_order,
    like,
    require_finite,
)
from torchhw.regression.closed_form.solve import Solution, solve
from torchhw.regression.losses import Loss
from torchhw.regression.polynomials.fitted import Polynomial
from torchhw.regression.polynomials.terms import term_names
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import open_model, write_model

if TYPE_CHECKING:
    from torchhw.regression.descent.result import Fit

METHODS = ("auto", "exact", "bgd", "mbgd")
_SAVED_RESULTS = ("method_", "loss_", "best_loss_", "converged_", "gradient_norm_", "n_iter_", "dependent_")
_PERFECT_FIT = 1e-12  # residuals below this share of a constant target are rounding


class NotFittedError(InputError, AttributeError):
    """A `Regressor` was used before `fit`."""


class Regressor:
    """A polynomial fit to raw data, which needs no scaling or tuning and follows scikit-learn's conventions.

    With φ(x) the monomials of x up to `degree`, it minimises the mean of (φ(x)ᵀw - y)², or of its fourth
    power. It works in rescaled coordinates, picks its own step size, and answers in the data's units.

    Args:
        degree: The polynomial's highest total power.
        method: "exact" is the closed form, "bgd" batch descent and "mbgd" mini-batch descent.
            "auto" is the closed form where there is one, and otherwise batch descent.
        loss: "squared" or "quartic".
        link: "identity" predicts φ(x)ᵀw, and "exp" predicts exp(φ(x)ᵀw).
        fit_intercept: Whether there is a constant term.
        lr: A step size to use as it is, on orthonormal terms. By default descent chooses its own.
        epochs: The most epochs of descent. By default it runs until it converges, or for 100 if given `lr`.
        decay: With `lr`, epoch t = 1, 2, … has the step size `lr * exp(-decay * t)`.
        batch_size: The rows in a batch of "mbgd". With no more rows than this, it is batch descent.
        seed: Fixes the shuffles. None draws them afresh.
        device: Where the epochs of descent run. All else is done on the CPU.
        distributed: Whether to divide the rows among the ranks of torch's default process group.

    Attributes:
        intercept_: The constant term's weight.
        coef_: The other terms' weights.
        terms_: The names of all the terms, "1" first.
        dependent_: Each term that was left out as redundant, and the terms that it is made of.
        loss_: The mean loss on the training rows.
        best_loss_: The closed form's loss, or None where there is no closed form.
        method_: The method that was used: never "auto".
        converged_: Whether a Newton step would lower the loss by less than 0.001% of it.
        gradient_norm_: The length of the last gradient, in the rescaled coordinates.
        n_iter_: How many epochs ran.
        n_features_in_: The number of inputs.
        feature_names_in_: The inputs' names, if they had any.

    Example:
        >>> from torchhw.regression import Regressor
        >>> model = Regressor(degree=2).fit([0, 1, 2, 3], [1, 4, 11, 22])
        >>> model.terms_, round(model.intercept_, 6), model.coef_.round(6)
        (['1', 'x1', 'x1^2'], 1.0, array([1., 2.]))
    """

    def __init__(
        self,
        degree: int = 1,
        method: str = "auto",
        loss: str = "squared",
        link: str = "identity",
        fit_intercept: bool = True,
        lr: float | None = None,
        epochs: int | None = None,
        decay: float = 0.0,
        batch_size: int = 32,
        seed: int | None = 0,
        device: str = "cpu",
        distributed: bool = False,
    ) -> None:
        self.degree, self.method, self.loss, self.link = degree, method, loss, link
        self.fit_intercept, self.lr, self.epochs, self.decay = fit_intercept, lr, epochs, decay
        self.batch_size, self.seed, self.device, self.distributed = batch_size, seed, device, distributed

    def fit(self, X: Any, y: Any, names: Sequence[str] | None = None, callback: Callback = silent) -> Self:
        """Fit the weights.

        Args:
            X: The inputs, of shape (rows, inputs): a list, array, tensor or data frame, or one vector.
            y: The targets, one for each row.
            names: The names of X's columns. By default a data frame's own.
            callback: Is given a `Progress` with the loss at the start and after each epoch.

        Returns:
            This model.

        Raises:
            InputError: If a value is missing or infinite, or a setting is wrong.
            DivergenceError: If a given `lr` is too large.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([[1, 2], [2, 4], [4, 8]], [3, 5, 9], names=["a", "twice"]).dependent_
            {'twice': ['a']}
        """
        self._check_settings()
        inputs, targets = as_examples(X, y)
        names = column_names(X) if names is None else list(names)
        if names is not None and len(names) != inputs.shape[1]:
            raise InputError(f"there are {len(names)} names for {inputs.shape[1]} columns")
        method = self._choose_method()
        # Descent needs the closed form too: it tells the redundant terms, and makes the others orthonormal.
        exact = solve(inputs, targets, self.degree, self.fit_intercept, Ranks.of(self.distributed))
        if not exact.kept:
            raise InputError("there is nothing to fit: no intercept, and no input other than zeros")

        if method == "exact":
            callback(Progress("exact", 0, 0, {"loss": exact.loss}, exact.loss))
            self._adopt(Polynomial(exact.basis, exact.weights), names)
            self.loss_, self.converged_, self.gradient_norm_, self.n_iter_ = exact.loss, True, 0.0, 0
        else:
            fit = self._fit_by_descent(inputs, targets, exact, method, callback)
            self._adopt(Polynomial(exact.basis, fit.weights), names)
            self.loss_, self.converged_, self.gradient_norm_ = fit.loss, fit.converged, fit.gradient_norm
            self.n_iter_ = len(fit.losses) - 1
        self.method_ = method
        self.best_loss_ = exact.loss if self._loss().is_least_squares else None
        self.dependent_ = {
            self.terms_[term]: [self.terms_[part] for part in parts if part != 0]  # 0 is the constant
            for term, parts in exact.dependent.items()
        }
        return self

    def _check_settings(self) -> None:
        require_choice("method", self.method, METHODS)
        Loss.named(self.loss, self.link)
        require_count("batch_size", self.batch_size)
        if self.epochs is not None:
            require_count("epochs", self.epochs, 0)
        if self.decay and self.lr is None:
            raise InputError("decay needs a step size to decay: give lr too")
        if self.device != "cpu":  # any other name needs torch, which is slow to import
            resolve_device(self.device)

    def _loss(self) -> Loss:
        return Loss.named(self.loss, self.link)

    def _choose_method(self) -> str:
        has_closed_form = self._loss().is_least_squares
        if self.method == "auto":
            return "exact" if has_closed_form else "bgd"
        if self.method == "exact" and not has_closed_form:
            raise InputError(
                "only the squared loss with the identity link has a closed form; use method auto"
            )
        return self.method

    def _fit_by_descent(
        self, inputs: np.ndarray, targets: np.ndarray, exact: Solution, method: str, callback: Callback
    ) -> "Fit":
        # These load torch and numba, which the closed form does without.
        from torchhw.regression.descent.batching import Batching
        from torchhw.regression.descent.loop import Descent
        from torchhw.regression.descent.preconditioned import Settings, fit_preconditioned

        ranks = Ranks.of(self.distributed)
        size = min(self.batch_size, len(inputs)) if method == "mbgd" else None
        batching = Batching.of(len(inputs), size, drop_last=True, random=ranks.generator(self.seed))
        descent = Descent(batching, resolve_device(self.device), ranks)
        settings = Settings(self._loss(), self.fit_intercept, self.lr, self.epochs, self.decay)
        return fit_preconditioned(inputs, targets, exact, settings, descent, callback)

    def _adopt(self, polynomial: Polynomial, names: list[str] | None) -> None:
        self._polynomial, self._fitted_loss = polynomial, self._loss()
        raw = polynomial.basis.raw_weights(polynomial.weights)
        self.intercept_, self.coef_ = float(raw[0]), raw[1:]
        self.n_features_in_ = len(polynomial.basis.centres)
        self.terms_ = term_names(names or self.n_features_in_, polynomial.basis.degree)
        vars(self).pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)

    @property
    def coefficients_(self) -> dict[str, float]:
        """Each term's weight by its name, in the order of `terms_`."""
        return dict(zip(self.terms_, [self.intercept_, *self.coef_.tolist()]))

    def predict(self, X: Any) -> Any:
        """Predict each row.

        Args:
            X: The inputs, as for `fit`. A data frame's columns are matched by name.

        Returns:
            The predictions, of shape (rows,). If X is a tensor, a tensor on its device.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([1, 2, 3], [3, 5, 7]).predict([10, 20]).round(6)
            array([21., 41.])
        """
        return like(X, self._predict_array(X))

    def _predict_array(self, X: Any) -> np.ndarray:
        self._require_fitted()
        if hasattr(self, "feature_names_in_"):
            X = in_column_order(X, list(self.feature_names_in_))
        inputs = as_inputs(X)
        if inputs.shape[1] != self.n_features_in_:
            raise InputError(f"X has {inputs.shape[1]} features, but the fit had {self.n_features_in_}")
        with np.errstate(all="ignore"):
            linear = self._polynomial.values(inputs)
            if not np.isfinite(linear).all():
                require_finite(X=inputs)
            return np.asarray(self._fitted_loss.predict(linear))

    def _residuals_and_targets(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        predictions, targets = as_examples(self._predict_array(X), y)
        require_finite(y=targets)
        return predictions[:, 0] - targets, targets

    def mean_loss(self, X: Any, y: Any) -> float:
        """The mean of `(prediction - y)²`, or for the quartic loss of its fourth power.

        Args:
            X: The inputs, as for `predict`.
            y: The targets, one for each row.
        """
        residuals, _ = self._residuals_and_targets(X, y)
        with np.errstate(over="ignore"):
            return float(np.mean(residuals ** self._loss().power))

    def score(self, X: Any, y: Any) -> float:
        """R² = 1 - Σ (prediction - y)² / Σ (y - mean y)², whatever the loss.

        Args:
            X: The inputs, as for `predict`.
            y: The targets, one for each row.

        Returns:
            At most 1. For a constant y it is 1 if the fit is perfect, and otherwise 0.

        Example:
            >>> from torchhw.regression import Regressor
            >>> X, y = [1, 2, 3, 4], [1, 3, 2, 4]
            >>> round(Regressor().fit(X, y).score(X, y), 6)
            0.64
        """
        residuals, targets = self._residuals_and_targets(X, y)
        spread = np.ptp(targets)  # in units of this, the targets' squares cannot overflow
        if not spread:
            return float(abs(residuals).max() <= _PERFECT_FIT * abs(targets[0]))
        with np.errstate(over="ignore"):
            return float(1 - np.mean((residuals / spread) ** 2) / np.var(targets / spread))

    def _require_fitted(self) -> None:
        if not hasattr(self, "coef_"):
            raise NotFittedError("this Regressor is not fitted yet: call fit first")

    def save(self, path: PathLike) -> None:
        """Write the fitted model as a safetensors file, which holds no code.

        Args:
            path: The file to write. One that is there is replaced only once the new one is whole.

        Example:
            >>> from torchhw.regression import Regressor
            >>> Regressor().fit([1, 2, 3], [3, 5, 7]).save("line.safetensors")
            >>> Regressor.load("line.safetensors").predict([10]).round(6)
            array([21.])
        """
        self._require_fitted()
        params = self.get_params() | {"device": "cpu", "distributed": False}
        settings = {
            "params": {name: x.item() if isinstance(x, np.generic) else x for name, x in params.items()},
            "results": {name: getattr(self, name) for name in _SAVED_RESULTS},
            "inputs": list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None,
        }
        write_model(path, "regression", settings, self._polynomial.to_arrays())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a fitted model. Its `device` is "cpu", wherever it was fitted.

        Args:
            path: A file that `save` or `torchhw regress fit --out` wrote.

        Raises:
            InputError: If the file is damaged, or holds something else.
        """
        with open_model(path, "regression") as (_, settings, arrays):
            model = cls(**settings["params"])
            model._check_settings()
            model._adopt(Polynomial.from_arrays(arrays, model.degree), settings["inputs"])
            vars(model).update({name: settings["results"][name] for name in _SAVED_RESULTS})
        return model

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

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (f"{name}={x!r}" for name, x in self.get_params().items() if x != defaults[name].default)
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags  # only scikit-learn calls this

        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())
