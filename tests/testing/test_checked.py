"""`opreg.checked()`, and the pytest plug-in that runs tests under it."""

import os
import subprocess
import sys
import tomllib
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import opreg
from tests.backends.devices import Thrifty, installed
from tests.testing.samples import UNARY, VIEW, WRITE, assign, like, normal, shaped, some, then
from tests.testing.test_honest_ops import OPS

ROOT = Path(__file__).parents[2]
BUFFER = np.empty(8)

LIES = {
    "write": (
        UNARY,
        lambda x: then(assign(x, x[0] + 0.005, 0), x * 2),
        like,
        r"\(Tensor\(a!\) x\)",
    ),
    "alias": (UNARY, lambda x: x[::-1], like, r"\(Tensor\(a\) x\) -> Tensor\(a\)"),
    "second_alias": (
        "(Tensor x) -> (Tensor, Tensor)",
        lambda x: (x + 1, x),
        None,
        "result 1 is fresh",
    ),
    "copy": (VIEW, lambda x: x.copy(), lambda x: x[...], "returned a copy"),
    "copy_with_no_abstract": (VIEW, lambda x: x.copy(), None, "returned a copy"),
    "view": (VIEW, lambda x: x[1:], lambda x: x[:-1], "at byte 0 .* at byte 8"),
    "shape": (UNARY, lambda x: x + 1, lambda x: shaped(x, 7), r"float64\[7\] .* float64\[8\]"),
    "dtype": (UNARY, lambda x: x > 0, like, "another dtype"),
    "count": ("(Tensor x) -> Tensor[]", lambda x: [x + 1], lambda x: [], "another count"),
    "bound": (UNARY, lambda x: x + 1, lambda x: some(x, 0, 4), "at most 4"),
    "reuse": (UNARY, lambda x: np.add(x, 1, out=BUFFER), like, "the same buffer"),
}


@pytest.mark.parametrize("hold", [np.asarray, opreg.tensor])
@pytest.mark.parametrize("name", LIES)
def test_a_lie_is_caught_at_its_call(make, name, hold):
    op, x = make(*LIES[name][:3]), hold(normal(8))
    with opreg.checked(), pytest.raises(opreg.OpCheckError, match=LIES[name][3]) as raised:
        [op(x), op(x)]
    assert str(raised.value).startswith(f"{op.name} broke its word under opreg.checked()")
    assert f"input: {__file__}:" in str(raised.value)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_honest_ops_pass(make):
    for signature, args, kernel, abstract, more in OPS.values():
        op = make(signature, kernel, abstract, **more)
        args = opreg._C.map_leaves(lambda a: a.copy("K"), args, np.ndarray)
        with opreg.checked():
            [op(*args), op(*args)]


def test_a_write_that_never_happens_is_not_reported_and_each_kernel_runs_once(make):
    calls = []
    with opreg.checked():
        make(WRITE, calls.append)(normal(3))
    assert len(calls) == 1


def test_overlapping_arguments_reach_the_kernel_as_they_are(make):
    op = make(
        "(Tensor(a!) out, Tensor x) -> ()",
        lambda out, x: (assign(out, out + 1), assign(out, out + x))[0],
    )
    y = np.ones(1)
    with opreg.checked():
        op(y, y)
    assert y[0] == 4


def test_a_write_beside_an_overlap_is_caught(make):
    op, b = make("(Tensor(a!) out, Tensor x) -> ()", lambda out, x: x.fill(0)), np.ones(4)
    with opreg.checked(), pytest.raises(opreg.OpCheckError, match=r"2 of 3 elements, first at \[1"):
        op(b[:2], b[1:])


def test_calls_inside_a_composite_a_backward_and_a_graph_are_checked(make):
    liar = make(UNARY, lambda x: then(y := x * 2, then(x.fill(7), y)), like)
    outer = make(UNARY, Composite=lambda x: liar(x + 1))
    smooth = make(UNARY, lambda x: x * 2, like, backward=lambda ctx, g: liar(g + 0))
    writer = make("(Tensor(a!) out, Tensor x) -> ()", lambda out, x: (out.fill(1), x.fill(7))[0])
    x = opreg.tensor(normal(3), requires_grad=True)
    for op, program in [
        (liar, lambda: outer(normal(3))),
        (liar, lambda: smooth(x).sum().backward()),
        (liar, lambda: opreg.compile(lambda x: liar(x + 1))(normal(3))),
        (writer, lambda: opreg.compile(lambda x: writer(x, x + 1))(normal(3))),
    ]:
        with opreg.checked(), pytest.raises(opreg.OpCheckError, match=f"^{op.name} broke"):
            program()


def test_a_device_kernel_is_checked(make):
    with installed(Thrifty()) as backend:
        x = opreg.tensor(normal(8), device="thrifty")
        writer = make(UNARY, thrifty=backend.kernel(lambda x: then(x.fill(0), x + 1)))
        with opreg.checked():
            np.testing.assert_array_equal((x[1:] + 1).numpy(), normal(8)[1:] + 1)
            with pytest.raises(opreg.OpCheckError, match=r"the thrifty kernel at .* changed"):
                writer(x)


def test_gradients_and_graphs_are_what_they_are_without_it(tiny_gpt2):
    def run():
        model = tiny_gpt2.map(lambda w: opreg.tensor(w, requires_grad=True))
        tokens = np.array([[1, 2, 3]])
        (gradient,) = opreg.grad(
            model.forward(opreg.tensor(tokens)).sum(), model.weights["wpe.weight"]
        )
        cache = tiny_gpt2.new_cache(4)
        return (
            gradient.numpy(),
            opreg.compile(tiny_gpt2.map(opreg.tensor).step)(cache, tokens[:, 0], np.int64(0)),
            cache,
        )

    with opreg.checked():
        results = run()
    for have, want in zip(results, run(), strict=True):
        np.testing.assert_allclose(have, want, rtol=1e-6)


USERS_TESTS = """
import sys

import pytest


def test_nothing_is_loaded():
    assert "numpy" not in sys.modules and "opreg" not in sys.modules


@pytest.fixture
def doubled():
    import numpy as np
    import opreg

    @opreg.custom_op("user::double(Tensor x) -> Tensor")
    def double(x):
        x *= 2
        return x.copy()

    return double(np.ones(2))


def test_double(doubled):
    assert doubled.tolist() == [2, 2]
"""


def test_a_broadcast_argument_costs_only_its_own_memory(make):
    row = np.arange(1000.0)
    wide = np.broadcast_to(row, (10_000, 1000))
    honest = make(UNARY, lambda x: x[0] + 1)
    liar = make(UNARY, lambda x: then(assign(row, -1, 7), x[0] + 1))
    tracemalloc.start()
    try:
        with opreg.checked():
            honest(wide)
        assert tracemalloc.get_traced_memory()[1] < wide.nbytes / 20
    finally:
        tracemalloc.stop()
    with opreg.checked(), pytest.raises(opreg.OpCheckError, match=r"first at \[0, 7\]"):
        liar(wide)


def test_the_pytest_plug_in(tmp_path):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (tmp_path / "test_user.py").write_text(USERS_TESTS)

    def run(*flags):
        line = [sys.executable, "-m", "pytest", "-p", points["pytest11"]["opreg"], *flags]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    assert " 2 passed" in run()
    output = run("--opreg-check", "-k", "double")
    assert "1 error" in output
    assert "corrected schema: user::double(Tensor(a!) x) -> Tensor" in output
