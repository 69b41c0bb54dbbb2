"""The warning about a fit that should not be taken at its word."""

import inspect
import warnings
from itertools import takewhile


class FitWarning(UserWarning):
    """A fit has not converged, or had more terms than rows, or two levels that look like one.

    Example:
        >>> import warnings
        >>> from torchhw.regression import FitWarning, Regressor
        >>> with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
        ...     model = Regressor(method="bgd", epochs=2).fit([0, 1, 2], [1, 3, 4])
        >>> print(caught[0].message)
        descent has not converged after 2 epochs; allow more epochs, or leave lr and epochs unset
    """


def warn(message: str) -> None:
    """Blame the first line outside the package, so that Python shows the warning once for each such line."""
    own_frames = takewhile(
        lambda call: call.frame.f_globals.get("__name__", "").startswith("torchhw."), inspect.stack(0)
    )
    warnings.warn(message, FitWarning, stacklevel=1 + len(list(own_frames)))
