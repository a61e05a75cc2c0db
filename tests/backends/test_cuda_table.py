"""Every built-in function on CUDA."""

import numpy as np
import pytest

from tests.backends.rows import check_row
from tests.numpy.compare import each_row
from tests.numpy.table import FEW

DTYPES = (*FEW, np.dtype("uint8"), np.dtype("float16"), np.dtype("complex128"))


@pytest.mark.slow
@each_row(lambda row: row.devices and row.args)
def test_equals_numpy(row, cupy):
    check_row(row, "cuda", DTYPES)
