"""All that a fit found, and how a model file holds it."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from torchhw.errors import InputError
from torchhw.regression.array_inputs import require_finite
from torchhw.regression.columns import Schema
from torchhw.regression.degree_choice import DegreeScore
from torchhw.regression.polynomials.scaled import Basis
from torchhw.regression.polynomials.terms import distinct_names
from torchhw.regression.settings import Settings
from torchhw.regression.uncertainty import Uncertainty
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import open_model, write_model


@dataclass(frozen=True)
class Results:
    """Each becomes the `Regressor`'s attribute of that name. The defaults are for a version 1 file."""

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


@dataclass(frozen=True, eq=False)
class Fitted:
    """The weights stay on their scaled basis, because raw powers of inputs far from zero would cancel."""

    settings: Settings
    schema: Schema
    basis: Basis
    weights: np.ndarray
    results: Results
    uncertainty: Uncertainty | None

    @cached_property
    def terms(self) -> list[str]:
        return distinct_names(self.basis.terms, self.schema.variable_names())

    @cached_property
    def raw_weights(self) -> np.ndarray:
        return self.basis.raw_weights(self.weights)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """`inputs` has the codes of `schema`."""
        with np.errstate(all="ignore"):
            linear = np.concatenate([self.weights @ block for block in self.basis.blocks(inputs)])
            if not np.isfinite(linear).all():
                require_finite(X=inputs)
            return np.asarray(self.settings.objective.predict(linear))

    def required_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InputError(f"this fit has no standard errors or intervals: {self.results.no_uncertainty_}")
        return self.uncertainty

    def save(self, path: PathLike) -> None:
        schema, uncertainty = self.schema, self.uncertainty
        described: dict[str, Any] = {
            "params": asdict(replace(self.settings, device="cpu", distributed=False)),
            "results": asdict(self.results),
            "degree": self.basis.degree,
            "inputs": schema.names,
            "levels": dict(schema.levels),
            "dates": sorted(schema.dates),
        }
        arrays = {"centres": self.basis.centres, "scales": self.basis.scales, "weights": self.weights}
        if uncertainty is not None:
            described["uncertainty"] = {"deviation": uncertainty.deviation, "freedom": uncertainty.freedom}
            arrays |= {
                "covariance_root": uncertainty.root,
                "estimated": uncertainty.estimated.astype(np.uint8),
            }
        write_model(path, "regression", described, arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Fitted":
        with open_model(path, "regression") as (version, described, mapped):
            if version == 1:
                described |= {"degree": described["params"]["degree"], "levels": {}, "dates": []}
            arrays = {name: array.copy() for name, array in mapped.items()}  # the file may be overwritten
            schema, basis = _stored_inputs(described, arrays)
            results = Results(**described["results"])
            results = replace(results, degrees_=[DegreeScore(*each) for each in results.degrees_])
            uncertainty = None
            if "uncertainty" in described:
                root, estimated = arrays["covariance_root"], arrays["estimated"].astype(bool)
                uncertainty = Uncertainty(basis, root, estimated, **described["uncertainty"])
            by_term = [arrays[name] for name in ("weights", "covariance_root", "estimated") if name in arrays]
            if arrays["weights"].ndim != 1 or any(len(array) != len(basis.terms) for array in by_term):
                raise ValueError("its weights do not match its terms")
            return cls(
                Settings.of(described["params"]), schema, basis, arrays["weights"], results, uncertainty
            )


def _stored_inputs(described: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Schema, Basis]:
    centres, scales, names = arrays["centres"], arrays["scales"], described["inputs"]
    levels = {int(place): tuple(each) for place, each in dict(described["levels"]).items()}
    schema = Schema(len(centres), tuple(names) if names else None, levels, frozenset(described["dates"]))
    are_places = {*levels, *schema.dates} <= set(range(schema.width))
    if scales.shape != centres.shape or not are_places or (names and len(names) != schema.width):
        raise ValueError("its inputs do not match one another")
    return schema, Basis(centres, scales, described["degree"], schema.indicators)
