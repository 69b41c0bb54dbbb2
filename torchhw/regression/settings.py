"""`Regressor`'s arguments, checked and frozen, so that changing them later cannot change a fitted model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from torchhw.errors import InputError, option, require_choice, require_count, require_non_negative
from torchhw.regression.losses import Loss
from torchhw.regression.polynomials import MAX_DEGREE
from torchhw.runtime.device_choice import resolve_device

METHODS = ("auto", "exact", "bgd", "mbgd")
ERRORS = ("auto", "classical", "quasi", "robust")
MAX_FOLDS = 100  # every fold keeps its own R factor in memory
DEFAULT_BATCH_SIZE = 32
_DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class Settings:
    """The arguments of `Regressor`, which documents them. Older model files lack those with defaults."""

    degree: int | str
    method: str
    loss: str
    link: str
    fit_intercept: bool
    lr: float | None
    epochs: int | None
    decay: float
    batch_size: int
    seed: int | None
    device: str
    distributed: bool
    ridge: float = 0.0
    categorical: tuple[str | int, ...] = ()
    folds: int | None = None
    max_degree: int | None = None
    errors: str = "classical"

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Settings":
        plain = {name: _plain(value) for name, value in params.items()}
        listed = plain.get("categorical")
        is_one = listed is not None and (isinstance(listed, str) or not isinstance(listed, Iterable))
        plain["categorical"] = () if listed is None else tuple(map(_plain, [listed] if is_one else listed))
        return cls(**plain)

    @classmethod
    def of_model(cls, model: object) -> "Settings":
        return cls.of({each.name: getattr(model, each.name) for each in fields(cls)})

    def __post_init__(self) -> None:
        self._check_degree()
        require_choice("method", self.method, METHODS)
        require_choice("errors", self.errors, ERRORS)
        if self.errors == "quasi" and self.loss != "poisson":
            raise InputError(
                f"quasi errors are for the poisson loss; give {option('errors', 'robust')} instead"
            )
        if not self.can_be_exact and self.method == "exact":
            raise InputError(
                "the quartic loss and the exp link have no closed form, and need descent; use "
                + option("method", "auto")
            )
        if self.fit_intercept not in (True, False):
            raise InputError(f"fit_intercept must be True or False; got {self.fit_intercept!r}")
        if not isinstance(self.ridge, Real):
            raise InputError(f"ridge must be a number; got {self.ridge!r}")
        require_non_negative("ridge", self.ridge)
        require_count("batch_size", self.batch_size)
        if self.epochs is not None:
            require_count("epochs", self.epochs, 0)
        if self.decay and self.lr is None:
            raise InputError(f"decay needs a step size to decay: give {option('lr')} too")
        if self.device != "cpu":  # checking any other device needs torch, which is slow to import
            resolve_device(self.device)

    def _check_degree(self) -> None:
        if not isinstance(self.degree, str):
            require_count("degree", self.degree, 0, MAX_DEGREE)
        elif not self.chooses_degree:
            raise InputError(f"degree must be a whole number or 'auto'; got {self.degree!r}")
        if self.folds is not None:
            require_count("folds", self.folds, 2, MAX_FOLDS)
        if self.max_degree is not None:
            require_count("max_degree", self.max_degree, 1, MAX_DEGREE)
            if not self.chooses_degree:
                raise InputError("max_degree limits the search for a degree: give degree='auto' too")

    @property
    def objective(self) -> Loss:
        return Loss.named(self.loss, self.link)

    @property
    def can_be_exact(self) -> bool:
        """Whether the closed form or Newton's method can find the minimum."""
        return self.objective.is_least_squares or self.objective.is_likelihood

    @property
    def chooses_degree(self) -> bool:
        return self.degree == "auto"

    @property
    def lowest_degree(self) -> int:
        return 0 if self.fit_intercept else 1  # degree 0 is the intercept alone

    @property
    def fold_count(self) -> int:
        """The number of folds, or 0 if there is no cross-validation."""
        return self.folds or (_DEFAULT_FOLDS if self.chooses_degree else 0)

    @property
    def chosen_method(self) -> str:
        if self.method != "auto":
            return self.method
        asks_for_descent = self.lr is not None or self.epochs is not None
        return "exact" if self.can_be_exact and not asks_for_descent else "bgd"

    @property
    def chosen_errors(self) -> str:
        return self.errors if self.errors != "auto" else "quasi" if self.loss == "poisson" else "classical"

    def unused_options(self) -> list[str]:
        """A sentence for each option that the method has no use for.

        They are not refused, since a search over the methods gives each method the same options.
        """
        given = {"lr": self.lr is not None, "epochs": self.epochs is not None, "decay": bool(self.decay)}
        needs = {name: "bgd or mbgd" for name in given if given[name] and self.chosen_method == "exact"}
        if self.batch_size != DEFAULT_BATCH_SIZE and self.chosen_method != "mbgd":
            needs["batch_size"] = "mbgd"
        unused = [
            f"the method {self.chosen_method} does not use {name}; leave it out, or choose {method}"
            for name, method in needs.items()
        ]
        if self.errors in ("quasi", "robust") and (self.ridge or not self.can_be_exact):
            unused.append(f"there are no {self.errors} errors with ridge, the quartic loss or the exp link")
        return unused


def _plain(value: Any) -> Any:
    """Turn a numpy scalar, which a grid search may pass, into a Python one that JSON can save."""
    return value.item() if isinstance(value, np.generic) else value
