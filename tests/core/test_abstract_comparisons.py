"""`np.array_equal` answers False for all that it cannot convert, so the refusal must come later."""

import numpy as np
import pytest

import opreg


@pytest.mark.parametrize("compare", [np.array_equal, np.array_equiv])
def test_abstract_tensors_in_lists_are_not_called_unequal(compare):
    x = opreg.abstract((2, 3), "float32")
    y = opreg.abstract(("n", 3), "float32")
    for pair in (([x], [x]), ([x], np.zeros((1, 2, 3))), ([y], [y])):
        with pytest.raises(opreg.ConversionError, match="no data"):
            compare(*pair)
