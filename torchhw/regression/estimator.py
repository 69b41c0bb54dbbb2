"""`Regressor`: a polynomial fit to raw data, with scikit-learn's conventions."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from torchhw.errors import InputError, require_choice, require_count
from torchhw.progress import Callback, Progress, silent
from torchhw.regression.array_inputs import as_examples, as_inputs, column_names, like, require_finite
from torchhw.regression.closed_form.solve import Solution, solve
from torchhw.regression.losses import POWERS, check_loss
from torchhw.regression.polynomials.scaled import Basis
from torchhw.regression.polynomials.terms import MAX_FITTED_TERMS, count_terms, term_names
from torchhw.runtime.device_choice import resolve_device
from torchhw.runtime.ranks import Ranks
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import open_model, write_model

if TYPE_CHECKING:
    from torchhw.regression.descent.textbook import Fit

METHODS = ("auto", "exact", "bgd", "mbgd")
_SAVED_RESULTS = ("method_", "loss_", "best_loss_", "converged_", "gradient_norm_", "n_iter_", "dependent_")


class NotFittedError(InputError, AttributeError):
    pass


class Regressor:
    """Fits in rescaled coordinates, picks its own step size, and answers in the data's units.

    `method="auto"` is the closed form where there is one, and otherwise batch descent until it converges.
    `epochs` cuts descent short. A given `lr`, with its `decay`, is used as it is, on orthonormal terms.

    After `fit`: `coef_`, `intercept_`, `terms_` (their names, "1" first), `loss_`, `best_loss_` (the closed
    form's, or None), `converged_`, `gradient_norm_`, `n_iter_`, and `dependent_`, which maps each
    term that was left out as redundant to the terms that it is made of.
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
        """`names` names X's columns; a data frame's own are used by default."""
        self._check_settings()
        inputs, targets = as_examples(X, y)
        names = column_names(X) if names is None else list(names)
        if names is not None and len(names) != inputs.shape[1]:
            raise InputError(f"there are {len(names)} names for {inputs.shape[1]} columns")
        closed = self.loss == "squared" and self.link == "identity"
        if self.method == "exact" and not closed:
            raise InputError(
                "only the squared loss with the identity link has a closed form; use method auto"
            )
        exact = solve(inputs, targets, self.degree, self.fit_intercept, Ranks.of(self.distributed))
        if not exact.kept:
            raise InputError("there is nothing to fit: no intercept, and no input other than zeros")
        method = self.method if self.method != "auto" else "exact" if closed else "bgd"
        if method == "exact":
            weights, loss, converged, gradient_norm, epochs = exact.weights, exact.loss, True, 0.0, 0
            callback(Progress("exact", 0, 0, {"loss": loss}, loss))
        else:
            fit = self._descend(inputs, targets, exact, method, callback)
            weights, loss, converged, gradient_norm = fit.weights, fit.loss, fit.converged, fit.gradient_norm
            epochs = len(fit.losses) - 1
        self._adopt(exact.basis, weights, names)
        self.method_, self.loss_, self.best_loss_ = method, loss, exact.loss if closed else None
        self.converged_, self.gradient_norm_, self.n_iter_ = converged, gradient_norm, epochs
        self.dependent_ = {
            self.terms_[term]: [self.terms_[part] for part in parts if part]
            for term, parts in exact.dependent.items()
        }
        return self

    def _check_settings(self) -> None:
        require_choice("method", self.method, METHODS)
        check_loss(self.loss, self.link)
        require_count("batch_size", self.batch_size)
        if self.epochs is not None:
            require_count("epochs", self.epochs, 0)
        if self.decay and self.lr is None:
            raise InputError("decay needs a step size to decay: give lr too")
        if self.device != "cpu":
            resolve_device(self.device)

    def _descend(
        self, inputs: np.ndarray, targets: np.ndarray, exact: Solution, method: str, callback: Callback
    ) -> "Fit":
        from torchhw.regression.descent.preconditioned import Settings, descend
        from torchhw.regression.descent.textbook import Descent, batching_of

        ranks = Ranks.of(self.distributed)
        size = min(self.batch_size, len(inputs)) if method == "mbgd" else None
        batching = batching_of(len(inputs), size, True, ranks.generator(self.seed))
        shape = (self.loss == "quartic", self.link == "exp", self.fit_intercept)
        settings = Settings(*shape, self.lr, self.epochs, self.decay)
        return descend(
            inputs, targets, exact, settings, Descent(batching, resolve_device(self.device), ranks), callback
        )

    def _adopt(self, basis: Basis, weights: np.ndarray, names: list[str] | None) -> None:
        # Predictions use the basis: raw powers of inputs far from zero would cancel.
        self._basis, self._weights, self._exp = basis, weights, self.link == "exp"
        raw = basis.raw_weights(weights)
        self.intercept_, self.coef_ = float(raw[0]), raw[1:]
        self.n_features_in_ = len(basis.centres)
        self.terms_ = term_names(names or self.n_features_in_, basis.degree)
        vars(self).pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)

    @property
    def coefficients_(self) -> dict[str, float]:
        """Each term's weight, in feature order."""
        return dict(zip(self.terms_, [self.intercept_, *self.coef_.tolist()]))

    def predict(self, X: Any) -> Any:
        """One prediction for each row. A data frame's columns are matched by name."""
        self._require_fitted()
        if (given := column_names(X)) and hasattr(self, "feature_names_in_"):
            if missing := [name for name in self.feature_names_in_ if name not in given]:
                raise InputError(f"X has no column {missing[0]!r}; its columns are {', '.join(given)}")
            X = X if given == list(self.feature_names_in_) else X[list(self.feature_names_in_)]
        inputs = as_inputs(X)
        if inputs.shape[1] != self.n_features_in_:
            raise InputError(f"X has {inputs.shape[1]} features, but the fit had {self.n_features_in_}")
        with np.errstate(all="ignore"):
            linear = np.concatenate([self._weights @ block for block in self._basis.blocks(inputs)])
            if not np.isfinite(linear).all():
                require_finite(X=inputs)
            return like(X, np.exp(linear) if self._exp else linear)

    def _residuals(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        predictions, targets = as_examples(self.predict(X), y)
        require_finite(y=targets)
        return predictions[:, 0] - targets, targets

    def mean_loss(self, X: Any, y: Any) -> float:
        with np.errstate(over="ignore"):
            return float(np.mean(self._residuals(X, y)[0] ** POWERS[self.loss]))

    def score(self, X: Any, y: Any) -> float:
        """R². For a constant y it is 1 if the fit is perfect, and otherwise 0."""
        residuals, targets = self._residuals(X, y)
        if not (spread := np.ptp(targets)):
            return float(abs(residuals).max() <= 1e-12 * abs(targets[0]))
        with np.errstate(over="ignore"):
            return float(1 - np.mean((residuals / spread) ** 2) / np.var(targets / spread))

    def _require_fitted(self) -> None:
        if not hasattr(self, "coef_"):
            raise NotFittedError("this Regressor is not fitted yet: call fit first")

    def save(self, path: PathLike) -> None:
        self._require_fitted()
        params = self.get_params() | {"device": "cpu", "distributed": False}
        settings = {
            "params": {name: x.item() if isinstance(x, np.generic) else x for name, x in params.items()},
            "results": {name: getattr(self, name) for name in _SAVED_RESULTS},
            "inputs": list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None,
        }
        arrays = {"centres": self._basis.centres, "scales": self._basis.scales, "weights": self._weights}
        write_model(path, "regression", settings, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with open_model(path, "regression") as (settings, arrays):
            model = cls(**settings["params"])
            model._check_settings()
            centres, scales, weights = arrays["centres"], arrays["scales"], arrays["weights"]
            terms = count_terms(len(centres), model.degree, MAX_FITTED_TERMS)
            if weights.shape != (terms,) or scales.shape != centres.shape:
                raise ValueError("its weights do not match its terms")
            model._adopt(Basis(centres, scales, model.degree), weights, settings["inputs"])
            vars(model).update({name: settings["results"][name] for name in _SAVED_RESULTS})
        return model

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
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
