"""`checked` and `profile` on torch tensors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opreg
from tests.torch.torch_library_ops import FAULTS, HONEST, MAKERS, Spec, example

pytestmark = pytest.mark.peer


def by_torch_ops(spec):
    return getattr(torch.ops.planted, MAKERS["opreg"](spec).__name__)


WAYS = {**MAKERS, "torch.ops": by_torch_ops}
SEEN = ["write", "alias", "kept result", "shape", "dtype", "strides", "device", "other view"]


@pytest.mark.parametrize(
    ("way", "name"),
    [(w, n) for w in WAYS for n in SEEN if (w, n) != ("custom_op", "alias")],  # It refuses that.
)
def test_a_fault_is_found_at_its_call(way, name):
    spec, check, words = FAULTS[name]
    op = WAYS[way](spec)
    with opreg.checked(), pytest.raises(opreg.OpCheckError) as caught:
        [op(example(torch.float32)) for _ in range(2)]
    (fault,) = caught.value.faults
    assert fault.check == check and words in str(fault) and Path(__file__).name in fault.input


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", HONEST)
def test_results_and_gradients_stay(way, name):
    spec = HONEST[name]
    op = WAYS[way](spec)

    def run():
        args = spec.example(torch.bfloat16)
        if spec.backward is None:
            return [op(*args) for _ in range(3)], args
        y = op(args[0].requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), args[0])

    with opreg.checked():
        found = run()
    torch.testing.assert_close(found, run(), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("way", WAYS)
def test_calls_inside_a_kernel_a_backward_and_compiled_code(way):
    liar = WAYS[way](FAULTS["write"][0])
    outer = MAKERS["Library"](Spec(lambda x: liar(x.clone())))
    in_backward = MAKERS["custom_op"](Spec(lambda x: x * 2, backward=lambda x, g: liar(g.clone())))
    graphs = []
    fast = torch.compile(lambda x: liar(x + 1), backend=lambda g, _: graphs.append(g) or g)
    for run in (outer, lambda x: in_backward(x.requires_grad_()).sum().backward(), fast):
        with opreg.checked(), pytest.raises(opreg.OpCheckError, match=r"\[writes\]"):
            run(example(torch.float32))
    assert len(graphs) == 1


@pytest.mark.parametrize(("key", "arrays"), [("CPU", "numpy"), ("Composite", "torch")])
def test_a_numpy_kernel_and_a_composite(key, arrays):
    def double(x):
        x *= 2
        return x + 0

    name = f"watched::{key.lower()}"
    op = opreg.custom_op(f"{name}(Tensor x) -> Tensor", key=key, arrays=arrays)(double)
    for call in (op, getattr(torch.ops.watched, key.lower())):
        with opreg.checked(), pytest.raises(opreg.OpCheckError, match=Path(__file__).name):
            call(torch.ones(2))
        with opreg.profile() as profile:
            call(torch.ones(2))
        assert [(row.op, row.kernel.split()[0], row.calls) for row in profile.rows] == [
            (name, key, 1)
        ]


def test_the_rest_of_pytorch_works_as_before():
    op, x = MAKERS["custom_op"](HONEST["sine"]), example(torch.float32)
    with opreg.checked():
        found = [
            torch.vmap(op)(x),
            torch.cond(x.sum() > 0, op, torch.cos, (x,)),
            torch.compile(op, backend="aot_eager", fullgraph=True)(x),
            torch.fx.experimental.proxy_tensor.make_fx(lambda x: op(x), tracing_mode="fake")(x)(x),
            op(x.to_sparse()).to_dense(),
        ]
        assert op(x.to("meta")).is_meta
        with torch.inference_mode():
            found.append(op(x))
        with FlopCounterMode(display=False) as counter:
            op(x @ x.T)
    torch.testing.assert_close(found, [x.sin()] * len(found))
    assert counter.get_total_flops() == 2 * 3 * 4 * 3


def test_it_ends_with_its_block_even_beneath_a_mode_that_goes_on():
    liar, counter = MAKERS["Library"](FAULTS["write"][0]), FlopCounterMode(display=False)
    with opreg.checked():
        counter.__enter__()
    assert liar(torch.ones(2, 2) @ torch.ones(2)).tolist() == [4, 4]
    counter.__exit__(None, None, None)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_profile():
    op = MAKERS["opreg"](HONEST["sine"])
    x = example(torch.float32).requires_grad_()
    with opreg.profile() as profile:
        (op(x) + getattr(torch.ops.planted, op.__name__)(x)).sum().backward()
    assert [(row.op, row.kernel.split()[0], row.calls) for row in profile.rows] == [
        (op.name, "Default", 2)
    ]
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())


USERS_TESTS = """
import sys


def test_torch_is_not_loaded():
    assert "torch" not in sys.modules


def test_that_loads_torch():
    import torch

    @torch.library.custom_op("user::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x.mul_(2).clone()

    double(torch.ones(2))


def test_a_later_one():
    sys.modules["torch"].ops.user.double(sys.modules["torch"].ones(2))
"""


def test_the_pytest_plug_in(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    root = str(Path(__file__).parents[2])
    env = {**os.environ, "PYTHONPATH": root, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    line = [sys.executable, "-m", "pytest", "-p", "opreg_pytest", "--opreg-check"]
    output = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed" in output
    assert output.count("corrected schema: user::double(Tensor(a!) x) -> Tensor") >= 2
