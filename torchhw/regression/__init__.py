"""Regression by batch and mini-batch descent, beside its closed form.

Names load on first use: the closed form needs neither torch nor numba, which are slow to import.
"""

from typing import TYPE_CHECKING

from torchhw.runtime.imports import on_first_use

if TYPE_CHECKING:
    from torchhw.regression.batches import Batch as Batch
    from torchhw.regression.closed_form.solve import least_squares as least_squares
    from torchhw.regression.descent.textbook import Fit as Fit
    from torchhw.regression.descent.textbook import History as History
    from torchhw.regression.descent.textbook import bgd as bgd
    from torchhw.regression.descent.textbook import mbgd as mbgd
    from torchhw.regression.errors import FitWarning as FitWarning
    from torchhw.regression.from_table.fit import fit_table as fit_table
    from torchhw.regression.from_table.predict import Predictions as Predictions
    from torchhw.regression.from_table.predict import predict_batches as predict_batches
    from torchhw.regression.from_table.predict import predict_table as predict_table
    from torchhw.regression.from_table.table_fit import Rows as Rows
    from torchhw.regression.from_table.table_fit import TableFit as TableFit
    from torchhw.regression.inference import InputTest as InputTest
    from torchhw.regression.model import RegressionModel as RegressionModel
    from torchhw.regression.polynomials import polynomial_features as polynomial_features
    from torchhw.regression.polynomials import term_names as term_names
    from torchhw.regression.regressor import Regressor as Regressor
    from torchhw.regression.result import DegreeScore as DegreeScore
    from torchhw.regression.summary import Summary as Summary
    from torchhw.tables.table import Table as Table
    from torchhw.tables.table import read_table as read_table

__getattr__, __dir__, __all__ = on_first_use(__name__)
