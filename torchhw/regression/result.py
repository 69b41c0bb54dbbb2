"""Everything that a fit found: one immutable result, and how a model file holds it."""

import reprlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.basis import Basis
from torchhw.regression.closed_form.solve import Relations
from torchhw.regression.columns import Level, Schema, label, listed
from torchhw.regression.formulas import Formulas
from torchhw.regression.inference import InputTest, Uncertainty
from torchhw.regression.inputs import require_finite
from torchhw.regression.polynomials import Term, distinct_names
from torchhw.regression.settings import Settings
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import checked_numbers, open_model, write_model


class DegreeScore(NamedTuple):
    """How well the polynomial of one degree fits. No loss here includes a ridge penalty.

    Attributes:
        degree: The polynomial's degree.
        terms: How many terms it has, the constant included.
        loss: The mean loss on the training rows.
        holdout_loss: The mean loss on the held-out rows, or None if there are none.
        cv_loss: The mean loss on each fold of a fit to the other folds, or None if it was not measured.
        cv_error: The standard error of `cv_loss`.

    Example:
        >>> from torchhw.regression import Regressor
        >>> model = Regressor("auto", max_degree=2).fit(range(10), [x * x for x in range(10)])
        >>> [(each.degree, round(each.loss, 6)) for each in model.degrees_]
        [(0, 721.05), (1, 52.8), (2, 0.0)]
    """

    degree: int
    terms: int
    loss: float
    holdout_loss: float | None = None
    cv_loss: float | None = None
    cv_error: float | None = None


@dataclass(frozen=True)
class Results:
    """A fit's measures. Each field becomes the attribute of `Regressor` that has the same name.

    The defaults stand in for what an older model file lacks.
    """

    method_: str
    loss_: float
    best_loss_: float | None
    converged_: bool
    gradient_norm_: float
    n_iter_: int
    dependent_: dict[str, list[str]]
    penalty_: float = 0.0
    n_rows_: int | None = None
    n_held_out_: int = 0
    r2_: float | None = None
    adjusted_r2_: float | None = None
    target_deviation_: float | None = None
    degrees_: list[DegreeScore] = field(default_factory=list)
    warnings_: list[str] = field(default_factory=list)
    no_uncertainty_: str | None = "the model's file is of version 1, which lacks what they need; fit it again"
    target_name_: str | None = None
    table_width_: int | None = None
    outcomes_: list[str] | None = None
    target_is_formula_: bool = False
    is_weighted_: bool = False
    exposure_name_: str | None = None
    log_likelihood_: float | None = None
    aic_: float | None = None
    deviance_: float | None = None
    dispersion_: float | None = None


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fitted model, which can predict and be saved.

    Attributes:
        weights: The weights on `basis`. Predictions use these, because raw powers would lose digits.
        relations: The relation behind each term of `results.dependent_`, which a new row must obey, or None.
        shows_base: Whether the constant is reported as part of the weight of every level of the first
            category, the base included. That is how a fit without an intercept is shown.
        formulas: How the columns of `schema` are made from those that the user gives, or None if they are
            the same.
    """

    settings: Settings
    schema: Schema
    basis: Basis
    weights: np.ndarray
    results: Results
    uncertainty: Uncertainty | None
    relations: Relations | None
    shows_base: bool
    formulas: Formulas | None = None

    def named(self, formulas: Formulas | None = None, **labels: Any) -> "Fitted":
        """The same fit with what only its caller knows: its formulas, and names among its `results`."""
        return replace(self, results=replace(self.results, **labels), formulas=formulas or self.formulas)

    @property
    def sources(self) -> Schema:
        """The columns that a row needs in order to be predicted. The methods here take rows of these."""
        return self.formulas.sources if self.formulas else self.schema

    def _computed(self, inputs: np.ndarray) -> np.ndarray:
        return self.formulas.compute(inputs) if self.formulas else inputs

    @property
    def scale(self) -> str:
        """What a prediction is a value of."""
        target, outcomes = self.results.target_name_ or "y", self.results.outcomes_
        if exposure := self.results.exposure_name_:
            return f"{target} / {exposure}"
        return f"P({target}={outcomes[1] if outcomes else 1})" if self.settings.objective.logistic else target

    @cached_property
    def variable_names(self) -> list[str]:
        """The names of the basis's variables, followed by the base level's if `shows_base` is set."""
        names = self.schema.variable_names()
        if self.shows_base:
            place = min(self.schema.levels)
            names.append(f"{self.schema.name(place)}={label(self.schema.levels[place][0])}")
        return names

    @property
    def _first_levels(self) -> slice:
        """The positions of the first category's levels in `shown_terms`, the base included."""
        variables = self.basis.variables[min(self.schema.levels)]
        return slice(1 + variables.start, 2 + variables.stop)

    @cached_property
    def shown_terms(self) -> list[Term]:
        """The terms that the user sees: those of the basis, and the base level if `shows_base` is set."""
        terms = list(self.basis.terms)
        if self.shows_base:
            terms.insert(self._first_levels.start, (len(self.variable_names) - 1,))
        return terms

    def shown(self, raw_weights: np.ndarray) -> np.ndarray:
        """Convert raw weights to the same function's weights on `shown_terms`, or each column of a matrix."""
        if not self.shows_base:
            return raw_weights
        shown = np.insert(raw_weights, self._first_levels.start, 0.0, axis=0)
        shown[self._first_levels] += shown[0]
        shown[0] = 0.0
        return shown

    @cached_property
    def terms(self) -> list[str]:
        return distinct_names(self.shown_terms, self.variable_names)

    @cached_property
    def raw_weights(self) -> np.ndarray:
        return self.shown(self.basis.raw_weights(self.weights))

    @cached_property
    def raw_root(self) -> np.ndarray:
        """Times its transpose, it is the raw weights' covariance. A term that was left out has NaN."""
        uncertainty = self.required_uncertainty()
        root = self.shown(self.basis.raw_weights(uncertainty.root))
        return np.where(self.shown(uncertainty.estimated.astype(float))[:, None] > 0, root, np.nan)

    @cached_property
    def standard_errors(self) -> np.ndarray:
        return np.asarray(np.hypot.reduce(self.raw_root, axis=1))

    @cached_property
    def input_tests(self) -> dict[str, InputTest]:
        if self.uncertainty is None:
            return {}
        inputs = (
            self.formulas.origins if self.formulas else list(map(self.schema.name, range(self.schema.width)))
        )
        with_constant = inputs[min(self.schema.levels)] if self.shows_base else None
        by_variable = [name for name, span in zip(inputs, self.basis.variables) for _ in span]
        return self.uncertainty.tests(self.weights, by_variable, with_constant)

    def intervals(self, level: float) -> np.ndarray:
        """The confidence interval of each raw weight, as a row of two bounds."""
        margins = self.required_uncertainty().quantile(level) * self.standard_errors
        return _around(self.raw_weights, margins)

    def prediction_intervals(
        self, inputs: np.ndarray, level: float, weights: np.ndarray | None
    ) -> np.ndarray:
        """The bounds for each new row's target, or under a likelihood for its probability or rate.

        `weights` are the new rows' weights.
        """
        uncertainty, loss = self.required_uncertainty(), self.settings.objective
        linear, errors = self._linear(inputs), uncertainty.errors_of_means(self._computed(inputs))
        with np.errstate(all="ignore"):  # a row of weight 0 has infinite noise
            if not loss.is_likelihood:
                errors = np.hypot(
                    uncertainty.deviation / np.sqrt(1.0 if weights is None else weights), errors
                )
            return np.asarray(loss.predict(_around(linear, uncertainty.quantile(level) * errors)))

    def not_estimable(self, inputs: np.ndarray) -> dict[int, str]:
        """The rows that the fit cannot estimate, as a dictionary from row number to reason."""
        undefined = self.formulas.undefined(inputs) if self.formulas else {}
        if self.relations is None:
            return undefined
        blocks = self.basis.blocks(self._computed(inputs))
        broken = np.concatenate([self.relations.first_broken(block) for block in blocks])
        reasons = [
            f"{term} followed from {listed(parts)} in every fitted row, and here it does not"
            if parts
            else f"{term} was the same in every fitted row, and here it differs"
            for term, parts in self.results.dependent_.items()
        ]
        return {row: reasons[broken[row]] for row in np.flatnonzero(broken >= 0).tolist()} | undefined

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Predict rows whose categories already have the codes of `sources`."""
        with np.errstate(all="ignore"):
            return np.asarray(self.settings.objective.predict(self._linear(inputs)))

    def mean_loss(self, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        with np.errstate(all="ignore"):
            return float(
                np.average(self.settings.objective.value(self._linear(inputs), targets), weights=weights)
            )

    def _linear(self, inputs: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            linear = np.concatenate(
                [self.weights @ block for block in self.basis.blocks(self._computed(inputs))]
            )
        if not np.isfinite(linear).all():
            require_finite(X=inputs)
        return linear

    def required_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InputError(f"this fit has no standard errors or intervals: {self.results.no_uncertainty_}")
        return self.uncertainty

    def save(self, path: PathLike) -> None:
        schema, uncertainty, formulas = self.sources, self.uncertainty, self.formulas
        described: dict[str, Any] = {
            "params": asdict(replace(self.settings, device="cpu", distributed=False)),
            "results": asdict(self.results),
            "degree": self.basis.degree,
            "inputs": schema.names,
            "levels": dict(schema.levels),
            "dates": sorted(schema.dates),
            "shows_base": self.shows_base,
            "formulas": formulas and formulas.inputs,
        }
        arrays = {"centres": self.basis.centres, "scales": self.basis.scales, "weights": self.weights}
        if uncertainty is not None:
            described["uncertainty"] = {"deviation": uncertainty.deviation, "freedom": uncertainty.freedom}
            arrays |= {
                "covariance_root": uncertainty.root,
                "estimated": uncertainty.estimated.astype(np.uint8),
            }
        if self.relations is not None:
            arrays |= {"relations": self.relations.matrix, "slack": self.relations.slack}
        write_model(path, "regression", described, arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Fitted":
        with open_model(path, "regression") as (version, described, arrays):
            if version == 1:
                described |= {"degree": described["params"]["degree"], "levels": {}, "dates": []}
            settings, results = Settings.of(dict(described["params"])), Results(**described["results"])
            schema, basis, formulas = _stored_inputs(described, arrays, settings)
            results = replace(results, degrees_=[DegreeScore(*each) for each in results.degrees_])
            terms, shows_base = len(basis.terms), described.get("shows_base", False)
            if shows_base not in (False, basis.has_categories):
                raise ValueError(f"shows_base is {shows_base!r}")
            uncertainty = relations = None
            if "uncertainty" in described or "covariance_root" in arrays:
                estimated = checked_numbers(arrays["estimated"].astype(float), (terms,)) > 0
                root = checked_numbers(arrays["covariance_root"], (terms, estimated.sum()))
                uncertainty = Uncertainty(basis, root, estimated, **described["uncertainty"])
                is_normal = uncertainty.freedom is None and settings.objective.is_likelihood
                if not (uncertainty.deviation >= 0 and (is_normal or (uncertainty.freedom or 0) >= 1)):
                    raise ValueError(f"its uncertainty is {described['uncertainty']}")
            if "relations" in arrays:
                count = len(results.dependent_)
                matrix = checked_numbers(arrays["relations"], (count, terms))
                relations = Relations(matrix, checked_numbers(arrays["slack"], (count,)))
            for record in (settings, results, *results.degrees_):
                for name, kind in get_type_hints(type(record)).items():
                    _require_type(name, getattr(record, name), kind)
            if results.outcomes_ is not None and len(results.outcomes_) != 2:
                raise ValueError("it does not have two outcomes")
            weights = checked_numbers(arrays["weights"], (terms,))
            return cls(
                settings, schema, basis, weights, results, uncertainty, relations, shows_base, formulas
            )


def _around(centres: np.ndarray, margins: np.ndarray) -> np.ndarray:
    return np.column_stack([centres - margins, centres + margins])


def _stored_inputs(
    described: dict[str, Any], arrays: dict[str, np.ndarray], settings: Settings
) -> tuple[Schema, Basis, Formulas | None]:
    """Rebuild the schema, the basis and the formulas from a model file, and check that they agree."""
    kinds = {"inputs": list[str] | None, "levels": dict[str, list[Level]], "dates": list[int], "degree": int}
    for name, kind in kinds.items():
        _require_type(name, described[name], kind)
    names, typed = described["inputs"], described.get("formulas")
    _require_type("formulas", typed, list[int | str] | None)
    width = len(names or arrays["centres"])
    levels = {int(place): tuple(each) for place, each in described["levels"].items()}
    schema = Schema(width, tuple(names) if names else None, levels, frozenset(described["dates"]))
    are_places = {*levels, *schema.dates} <= set(range(width))
    if not are_places or not all(0 < len(each) == len(set(map(label, each))) for each in levels.values()):
        raise ValueError("its inputs do not match one another")
    formulas = None if typed is None else Formulas(schema, typed, settings)
    schema = formulas.schema if formulas else schema
    centres, scales = (checked_numbers(arrays[name], (schema.width,)) for name in ("centres", "scales"))
    if not (scales > 0).all():
        raise ValueError("its scales are not all positive")
    return schema, Basis(centres, scales, described["degree"], schema.indicators), formulas


def _require_type(name: str, value: Any, kind: Any) -> None:
    if not _is_of_type(value, kind):
        raise TypeError(f"{name} is of the wrong type: {reprlib.repr(value)}")


def _is_of_type(value: Any, kind: Any) -> bool:
    """Whether a value from JSON fits an annotation. An int may stand for a float, and 0 or 1 for a bool."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_is_of_type(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(_is_of_type(each, parts[1]) for each in value.values())
    if origin is not None:  # a list or a tuple
        return isinstance(value, origin) and all(_is_of_type(each, parts[0]) for each in value)
    return value in (0, 1) if kind is bool else isinstance(value, (int, float) if kind is float else kind)
