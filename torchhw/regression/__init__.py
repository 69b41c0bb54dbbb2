"""Regression by batch and mini-batch descent, beside its closed form.

Names load on first use: the closed form needs neither torch nor numba, which are slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchhw.regression.descent import Fit as Fit
    from torchhw.regression.descent import bgd as bgd
    from torchhw.regression.descent import mbgd as mbgd
    from torchhw.regression.estimator import Regressor as Regressor
    from torchhw.regression.exact import least_squares as least_squares
    from torchhw.regression.expansion import polynomial_features as polynomial_features
    from torchhw.regression.module import RegressionModel as RegressionModel
    from torchhw.regression.table import read_table as read_table
    from torchhw.regression.tabular import fit_table as fit_table
    from torchhw.regression.tabular import predict_table as predict_table
    from torchhw.regression.terms import term_names as term_names

_HOMES = {
    "Fit": "descent",
    "bgd": "descent",
    "mbgd": "descent",
    "Regressor": "estimator",
    "least_squares": "exact",
    "polynomial_features": "expansion",
    "RegressionModel": "module",
    "read_table": "table",
    "fit_table": "tabular",
    "predict_table": "tabular",
    "term_names": "terms",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
