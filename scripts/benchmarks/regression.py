"""Descent, least squares and polynomial features beside scikit-learn."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.preprocessing import PolynomialFeatures
from timing import Row, print_table, versus

from torchhw.regression import least_squares, mbgd, polynomial_features

SHAPES = [(20_000, 8), (200_000, 50), (1_000_000, 20), (200_000, 200)]
EXPANSIONS = [(20_000, 8, 2), (20_000, 8, 3), (200_000, 20, 2), (20_000, 20, 3), (1_000_000, 5, 3)]


def problem(rows: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, inputs))
    return X, X @ random.normal(size=inputs) + random.normal(size=rows)


def descent() -> Iterator[Row]:
    for shape in SHAPES:
        X, y = problem(*shape)
        ours, theirs = (
            partial(mbgd, X, y, 0.005, 5, 32, seed=0),
            SGDRegressor(max_iter=5, tol=None, penalty=None),
        )
        row = versus("{:,} × {}".format(*shape), ours, {"SGDRegressor": partial(theirs.fit, X, y)})
        yield row._replace(note=f"loss {ours().loss:.3f} against {np.mean((theirs.predict(X) - y) ** 2):.3f}")


def closed_form() -> Iterator[Row]:
    for shape in SHAPES:
        X, y = problem(*shape)
        yield versus(
            "{:,} × {}".format(*shape),
            partial(least_squares, X, y),
            {"LinearRegression": partial(LinearRegression().fit, X, y)},
        )


def features() -> Iterator[Row]:
    for rows, inputs, degree in EXPANSIONS:
        X = problem(rows, inputs)[0]
        theirs = {"PolynomialFeatures": partial(PolynomialFeatures(degree).fit_transform, X)}
        yield versus(f"{rows:,} × {inputs}, degree {degree}", partial(polynomial_features, X, degree), theirs)


def main() -> None:
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's, that five epochs are few
        print_table("Five epochs of `mbgd` at batch size 32", descent(), mean=True)
    print_table("Least squares", closed_form(), mean=True)
    print_table("Polynomial features", features(), mean=True)


if __name__ == "__main__":
    main()
