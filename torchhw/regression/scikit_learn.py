"""scikit-learn's conventions, without needing it: it is imported only where it is the caller."""

import sys
import warnings
from functools import cache
from typing import Any, Self

import numpy as np

from torchhw.errors import InputError


class NotFittedError(InputError, AttributeError):
    """A `Regressor` was used before `fit`."""

    def __reduce__(self) -> Any:
        return NotFittedError, self.args  # a class made by `_also` cannot be found by its name


def not_fitted_error() -> NotFittedError:
    """In a program that uses scikit-learn, it is scikit-learn's error too."""
    theirs = sys.modules.get("sklearn.exceptions")
    kind = _also(theirs.NotFittedError) if theirs else NotFittedError
    return kind("this Regressor is not fitted yet: call fit first")


@cache
def _also(theirs: type) -> type[NotFittedError]:
    return type("NotFittedError", (NotFittedError, theirs), {})


def warn_of_a_column(y: Any) -> None:
    """scikit-learn's users expect this warning, since the predictions will be a vector."""
    theirs = sys.modules.get("sklearn.exceptions")
    if theirs and isinstance(y, np.ndarray) and y.ndim == 2:
        message = "A column-vector y was passed when a 1d array was expected. It is taken as y.ravel()"
        warnings.warn(message, theirs.DataConversionWarning, stacklevel=3)


class Conventions:
    """What pipelines and searches ask of a regressor, beyond its parameters."""

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())

    def get_metadata_routing(self) -> Any:
        """Which of `fit` and `score` are to be given `sample_weight`, for scikit-learn's routing."""
        from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

        if hasattr(self, "_metadata_request"):  # the name under which `clone` keeps it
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
