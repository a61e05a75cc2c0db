"""pad's Composite against NumPy, on random widths that often exceed the array."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp

MODES = [
    *[(mode, {}) for mode in ("edge", "wrap", "reflect", "symmetric", "median")],
    *[(mode, {"reflect_type": "odd"}) for mode in ("reflect", "symmetric")],
    *[(mode, {"stat_length": (2, 1)}) for mode in ("mean", "maximum", "minimum")],
    ("linear_ramp", {"end_values": (7, 1)}),
    ("constant", {"constant_values": (7, 1)}),
]


class ByComposite(opreg.Mode):
    def dispatch(self, op, args, kwargs):
        return (op.kernel("Composite") if op.name == "opreg::pad" else op)(*args, **kwargs)


@pytest.mark.parametrize("dtype", ["float64", "int32", "uint8"])
@pytest.mark.parametrize(("mode", "options"), MODES)
def test_composite_equals_numpy(mode, options, dtype):
    rng = np.random.default_rng(0)
    for _ in range(25):
        x = rng.uniform(0, 200, rng.integers(1, 5, rng.integers(1, 3))).astype(dtype)
        widths = rng.integers(0, 12, (x.ndim, 2))
        with ByComposite():
            got = xp.pad(xp.asarray(x), widths, mode, **options).numpy()
        want = np.pad(x, widths, mode, **options)
        np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-9, strict=True)
