import pytest

from tests.backends.cupy_stand_in import as_cupy


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy's stand-in, and under `make test-gpu` CuPy itself."""
    if request.param == "gpu":
        import cupy

        yield cupy
    else:
        with as_cupy() as module:
            yield module
