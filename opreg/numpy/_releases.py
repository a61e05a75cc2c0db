"""Where the NumPy releases that opreg admits differ. A Tensor follows the installed one."""

from __future__ import annotations

from functools import cache

import numpy as np

# Until 2.4, `round` of integers gave its argument itself, and an element could be assigned an
# array of size 1.
BEFORE_2_4 = np.__version__.startswith("2.3.")


@cache
def ranks_empty_matrices() -> bool:
    """Whether `matrix_rank` of a matrix with no elements is 0. It was an error into 2.4."""
    try:
        np.linalg.matrix_rank(np.empty((0, 0)))
    except ValueError:
        return False
    return True
