"""A compiled backward that runs a Composite again is held to its own forward.

These Composites branch on data, and so are not traced.
"""

import types

import numpy as np
import pytest

import opreg

pytestmark = pytest.mark.peer


@pytest.fixture(params=["aot_eager", "aot_eager_decomp_partition"])
def scaled(request):
    import torch

    import opreg.torch

    state = types.SimpleNamespace(factor=2.0)
    with opreg.Library("recomputed") as library:
        op = library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", "Composite")(lambda x: x * x * state.factor if x.all() else x)
        library.impl("scaled", "Abstract")(lambda x: np.empty_like(x))
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: op(x).sum(), backend=request.param, fullgraph=True)
        yield compiled, state, torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("with_grad", [True, False])
def test_a_later_forward_does_not_hide_a_change(scaled, with_grad):
    import torch

    compiled, state, x = scaled
    first = compiled(x)
    state.factor = 5.0
    with torch.set_grad_enabled(with_grad):
        compiled(x)
    last = compiled(x)
    with pytest.raises(opreg.GradientError, match="factor, and that has changed since"):
        first.backward()
    last.backward()
    assert x.grad.tolist() == [10, 10]


def test_state_may_change_between_steps(scaled):
    compiled, state, x = scaled
    for state.factor in (1.0, 3.0, 4.0):
        x.grad = None
        (compiled(x) + compiled(x)).backward()
        assert x.grad.tolist() == [4 * state.factor] * 2


def test_a_change_with_no_later_forward_is_refused(scaled):
    compiled, state, x = scaled
    y = compiled(x)
    state.factor = 5.0
    with pytest.raises(opreg.GradientError, match="changed since the forward"):
        y.backward()
