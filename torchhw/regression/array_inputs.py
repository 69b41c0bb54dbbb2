"""Tensors, arrays and data frames as checked numpy arrays, and back."""

import sys
from typing import Any

import numpy as np

from torchhw.errors import InputError

_COMPLEX_AND_TIME_KINDS = "cmM"  # of dtypes that numpy would turn into floats, losing their meaning


def is_tensor(data: Any) -> bool:
    """Without importing torch: a program that has a tensor has done that."""
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def device_of(data: Any) -> Any:
    return data.device if is_tensor(data) else "cpu"


def as_array(data: Any, name: str, keep_float32: bool = False) -> np.ndarray:
    """`data` in float64, without a copy if it is that already. `name` is for the error."""
    if is_tensor(data):
        data = data.detach().cpu()
        is_narrow_float = data.is_floating_point() and data.element_size() < 4  # numpy lacks most of them
        data = (data.float() if is_narrow_float else data).numpy()
    try:
        if hasattr(data, "toarray"):
            raise TypeError("it is a sparse matrix; pass its .toarray()")
        array = np.asarray(data)
        if array.dtype.kind in _COMPLEX_AND_TIME_KINDS:
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype == object and hasattr(data, "isna"):  # pandas' NA does not convert by itself
            array = np.where(data.isna(), np.nan, array)
        return array if keep_float32 and array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers: {error}") from error


def as_inputs(X: Any, keep_float32: bool = False) -> np.ndarray:
    """X as (rows, inputs). A vector is one input."""
    inputs = as_array(X, "X", keep_float32)
    if inputs.ndim not in (1, 2):
        raise InputError(f"X must have shape (rows, inputs); got {inputs.shape}")
    return inputs[:, None] if inputs.ndim == 1 else inputs


def as_examples(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """X as (rows, inputs), and y as (rows,)."""
    inputs, targets = as_inputs(X), as_array(y, "y")
    if targets.shape not in ((len(inputs),), (len(inputs), 1)):
        raise InputError(
            f"y must have one value for each of X's {len(inputs)} rows; got shape {targets.shape}"
        )
    if not len(inputs):
        raise InputError("there are no rows to fit")
    return inputs, np.ascontiguousarray(targets.reshape(-1))


def require_finite(**arrays: np.ndarray) -> None:
    """A pass over the data, so callers run it only once a result has come out non-finite."""
    for name, array in arrays.items():
        if len(bad := np.argwhere(~np.isfinite(array))):
            row, *column = bad[0]
            place = f"row {row}, column {column[0]}" if column else f"row {row}"
            raise InputError(
                f"{name} has a missing or infinite value ({array[tuple(bad[0])]}) at {place}, "
                "counting from 0; drop or fill that row"
            )


def column_names(X: Any) -> list[str] | None:
    """A data frame's column names, if they are all text."""
    columns = list(getattr(X, "columns", []))
    return columns if columns and all(isinstance(name, str) for name in columns) else None


def in_column_order(X: Any, names: list[str]) -> Any:
    """The columns of a data frame that have these names. Anything else is taken to be in order."""
    given = column_names(X)
    if given is None or given == names:
        return X
    if missing := [name for name in names if name not in given]:
        raise InputError(f"X has no column {missing[0]!r}; its columns are {', '.join(given)}")
    return X[names]


def like(X: Any, result: np.ndarray) -> Any:
    """`result` as a tensor on X's device if X is a tensor, and otherwise as it is."""
    if not is_tensor(X):
        return result
    tensor = sys.modules["torch"].from_numpy(result)
    try:
        return tensor.to(X.device)
    except TypeError:  # how a device without float64, such as Apple's, refuses it
        return tensor.float().to(X.device)
