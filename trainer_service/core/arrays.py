"""Names for the array types in use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def positions_in_segments(lengths: Ints) -> Ints:
    """Number the items of groups that lie end to end, so that [2, 3] gives [0, 1, 0, 1, 2].

    Args:
        lengths: How many items each group has.
    """
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
