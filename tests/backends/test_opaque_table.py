"""Every built-in function on a device that has the primitives and nothing else."""

import pytest

from tests.backends.devices import Pure, installed
from tests.backends.rows import check_row
from tests.numpy.compare import each_row
from tests.numpy.table import FEW


@pytest.fixture(scope="module")
def pure():
    with installed(Pure()) as backend:
        yield backend


@pytest.mark.slow
@each_row(lambda row: row.devices and row.args and not row.opaque)
def test_equals_numpy(row, pure):
    check_row(row, "pure", FEW)
