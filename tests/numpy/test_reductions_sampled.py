"""Random mixes of the reductions' options, eagerly and captured, against NumPy."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.numpy.compare import CAUGHT, case

OPTIONS = {
    "sum prod nansum nanprod": "axis keepdims dtype where initial out",
    "max min nanmax nanmin": "axis keepdims where initial out",
    "any all": "axis keepdims where",
    "mean nanmean": "axis keepdims dtype where out",
    "var std nanvar nanstd": "axis keepdims dtype where ddof out",
    "argmax argmin nanargmax ptp count_nonzero median nanmedian average": "axis keepdims",
    "cumsum cumprod nancumsum": "axis dtype out",
}
NAMES = {name: options.split() for names, options in OPTIONS.items() for name in names.split()}


def sample(rng, name):
    shape = tuple(rng.integers(1, 4, rng.integers(0, 4)))
    x = rng.uniform(-3, 3, shape).astype(rng.choice(["?", "i1", "i8", "f4", "f8", "c8"]))
    if x.dtype.kind == "f":
        x[rng.random(shape) < 0.1] = np.nan
    axes = [int(axis) - x.ndim * int(rng.integers(2)) for axis in rng.permutation(x.ndim)]
    choices = {
        "axis": axes[0] if axes and rng.random() < 0.6 else tuple(axes[: rng.integers(4)]),
        "keepdims": True,
        "dtype": rng.choice(["f8", "c16"][x.dtype.kind == "c" :]),
        "where": rng.random(shape[rng.integers(len(shape) + 1) :]) < 0.7,
        "initial": int(rng.integers(-2, 3)),
        "ddof": int(rng.integers(3)),
        "out": None,
    }
    return x, {key: choices[key] for key in NAMES[name] if rng.random() < 0.5}


def outcome(function, x):
    try:
        result = function(x)
    except CAUGHT as error:
        return error
    return np.asarray(result.numpy() if isinstance(result, opreg.Tensor) else result)


@pytest.mark.parametrize("name", NAMES)
def test_options_combine_as_in_numpy(name):
    rng, compared = np.random.default_rng(list(name.encode())), 0
    for _ in range(30):
        x, options = sample(rng, name)

        def function(x, options=options):
            result = getattr(np, name)(x, **options)
            if "out" in options:
                out = np.zeros_like(x, np.result_type(result, np.float64), shape=result.shape)
                result = getattr(np, name)(x, **{**options, "out": out})
                assert result is out
            return result

        with case((x, options)):
            want = outcome(function, x)
            eager = outcome(function, xp.asarray(x))
            for got in (eager, outcome(lambda x: opreg.capture(function)(x)(x), x)):
                if isinstance(want, Exception):
                    assert isinstance(got, opreg.OpregError), (got, want)
                    continue
                assert not isinstance(got, Exception), repr(got)
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
                compared += 1
    assert compared >= 10
