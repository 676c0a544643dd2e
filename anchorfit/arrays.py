"""Array types. Docstrings give shapes: N boxes, M images, K anchor shapes, L levels, B bins."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Pair = tuple[float, float]
type Size = tuple[int, int]  # width, height
type Row = tuple[float, ...]
type Rows = tuple[Row, ...]
type Integers = tuple[int, ...]
type Names = tuple[str, ...]
type Fields = dict[str, Any]  # options, settings or JSON values, by name


def factorize_integers(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in order, and each value's index among them."""
    if not 0 <= values.min(initial=0) <= values.max(initial=0) < 20 * len(values):
        return np.unique(values, return_inverse=True)
    is_present = np.bincount(values) > 0  # For dense values, a table is faster than sorting.
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[values]
