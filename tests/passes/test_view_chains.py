"""Writes through chains of windows, dtype views and complex parts, byte for byte as in NumPy."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opreg
from opreg._core.registry import all_ops
from tests.backends.devices import Pure, installed

DTYPES = ["uint8", "int16", "float16", "int32", "float32", "float64", "complex64", "complex128"]


def windows(x, width):
    return np.lib.stride_tricks.sliding_window_view(x, width, axis=-1, writeable=True)


def random_step(rng, x):
    """The source of one view of `x`, which NumPy may refuse."""
    start, width = rng.randrange(x.shape[-1]), rng.choice([2, 4])
    steps = [f"x.view('{rng.choice(DTYPES)}')"] * 3 + [
        f"x[..., {start}:{start + rng.randint(1, 4)}]",
        f"x[{rng.choice(['::2', '::-1', '1:'])}]",
        "x.T",
    ]
    if x.dtype.kind == "c":
        steps += ["x.real", "x.imag"] * 2
    if x.ndim < 3:
        steps += [f"windows(x, {width})"] * 4
    return rng.choice(steps)


def random_write(seed):
    """The lines of a function that writes through a chain of views, and its argument."""
    rng = random.Random(seed)
    dtype = np.dtype(rng.choice(DTYPES))
    x = base = np.frombuffer(rng.randbytes(8 * dtype.itemsize), dtype).copy()
    lines = []
    for _ in range(rng.randint(2, 6)):
        step = random_step(rng, x)
        try:
            view = eval(step, {"x": x, "windows": windows})
        except ValueError:
            continue
        if view.size:
            x = view
            lines.append(f"x = {step}")
    # All bytes alike, since NumPy leaves open which of several values a byte shown twice keeps.
    value = np.frombuffer(b"A" * x.itemsize, x.dtype).item()
    return [*lines, f"x[...] = {value}"], base


def as_graph(fn, x):
    opreg.capture(fn)(x)(x)
    return x


def decomposed(fn, x):
    opreg.decompose(opreg.capture(fn)(x))(x)
    return x


def on_a_device(fn, x):
    tensor = opreg.tensor(x, device="pure")
    fn(tensor)
    return tensor.to("cpu").numpy()


def check(run, lines, base):
    names = {"windows": windows}
    exec("def fn(x): " + "; ".join(lines), names)
    want = base.copy()
    names["fn"](want)
    assert_array_equal(run(names["fn"], base.copy()).view("u1"), want.view("u1"), str(lines))


@pytest.fixture(params=[as_graph, decomposed, on_a_device])
def run(request):
    with installed(Pure()):
        yield request.param


@pytest.mark.slow
def test_random_chains(run):
    for seed in range(300):
        check(run, *random_write(seed))


def test_two_windows_write_different_bytes_of_one_element(run):
    check(run, ["windows(x, 2).view('u1')[:, 3:5] = 7"], np.arange(8, dtype=np.int32))


@pytest.mark.parametrize("part", ["real", "imag"])
def test_a_write_to_one_part_keeps_an_infinity_in_the_other(run, part):
    check(run, [f"x.{part}[1:] = 2"], np.full(3, complex(np.inf, -np.inf)))


def test_a_write_to_a_part_opens_to_primitives_for_any_size():
    def fn(z, value):
        z.imag = value

    graph = opreg.decompose(opreg.capture(fn, dynamic=True)(np.ones((2, 3), complex), np.ones(3)))
    assert {node.op for node in graph.nodes} <= set(opreg.primitives())
    for shape in [(0, 2), (1, 1), (4, 5)]:
        z = np.ones(shape, complex)
        graph(z, np.arange(shape[1], dtype=float))
        assert_array_equal(z, np.ones(shape) + 1j * np.arange(shape[1]))


def test_the_parts_of_a_byte_swapped_array_are_lowered():
    def fn(z):
        z.imag[0] = 5
        return z.real * 2

    ours, theirs = ((np.arange(6) + 1j).astype(">c16").reshape(2, 3).T for _ in range(2))
    assert_array_equal(opreg.decompose(opreg.capture(fn)(ours))(ours), fn(theirs))
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize("part", ["real", "imag"])
def test_a_part_stays_a_view_on_the_tape(part):
    z, want = opreg.tensor(np.arange(3.0), requires_grad=True) * 1j, np.arange(3.0) * 1j
    view = getattr(z, part)
    view[0] = getattr(want, part)[0] = 5
    z[1] = want[1] = 6 + 7j
    assert_array_equal(z.detach().numpy(), want)
    assert_array_equal(view.detach().numpy(), getattr(want, part))
    with pytest.raises(opreg.GradientError, match="on complex values"):
        view.sum().backward()


def test_the_tape_never_opens_a_built_in_view():
    """It opens a Composite where there is no Autograd impl, and a view's Composite may copy."""
    views = [op for op in all_ops() if op._builtin and "-> Tensor(a)" in str(op.schema)]
    lowered = [op for op in views if "Composite" in op._impls]
    assert lowered and [op.name for op in lowered if "Autograd" not in op._impls] == []
