"""NumPy helpers for items that lie in groups, one group after another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def divide_rounding_up(counts: NDArray[Any], divisor: int) -> NDArray[Any]:
    return np.asarray((counts + (divisor - 1)) // divisor)


def group_starts(sizes: NDArray[Any]) -> NDArray[Any]:
    """The sizes [2, 3, 1] give [0, 2, 5]."""
    return np.asarray(sizes.cumsum() - sizes)


def places_in_groups(sizes: NDArray[Any]) -> NDArray[Any]:
    """The sizes [2, 3, 1] give [0, 1, 0, 1, 2, 0]."""
    return np.asarray(np.arange(sizes.sum()) - np.repeat(group_starts(sizes), sizes))
