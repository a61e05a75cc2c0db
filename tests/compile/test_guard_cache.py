"""A call that repeats an earlier one skips the guards. No call that differs may pass for one."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opreg
from opreg._compile import guards


@pytest.fixture
def full_checks(monkeypatch):
    """A list that grows each time that a call is held against all the guards."""
    seen, bind = [], guards.bind
    monkeypatch.setattr(guards, "bind", lambda *args: seen.append(1) or bind(*args))
    return seen


def frozen(x):
    x.flags.writeable = False
    return x


def step(buffer, x, scale, options):
    buffer.reshape(-1)[:2] += x[0, :2] * scale
    return buffer if options["mode"] == "all" else x, options["at"] + 1


def call(**changed):
    options = {"mode": "all", "at": np.int32(3), "flag": True, "n": 1, "cast": np.float32}
    usual = {"buffer": np.ones((2, 3)), "x": np.full((2, 3), 2.0), "scale": 0.0}
    options |= {key: changed.pop(key) for key in list(changed) if key not in usual}
    return [*(usual | changed).values(), options]


SHARED = np.ones((3, 3))
DIFFERENT = {
    "shape": call(x=np.ones((3, 2))),
    "rank": call(x=np.ones((2, 3, 1))),
    "dtype": call(x=np.ones((2, 3), np.int64)),
    "byte order": call(x=np.ones((2, 3), np.dtype(float).newbyteorder())),
    "masked": call(x=np.ma.ones((2, 3))),
    "list": call(x=[[1.0] * 3] * 2),
    "layout": call(buffer=np.ones((2, 3), order="F")),
    "read-only": call(buffer=frozen(np.ones((2, 3)))),
    "overlap": call(buffer=SHARED[:2], x=SHARED[1:]),
    "the same array": call(buffer=SHARED[:2], x=SHARED[:2]),
    "negative zero": call(scale=-0.0),
    "int for float": call(scale=0),
    "text": call(mode="alL"),
    "0-d for scalar": call(at=np.array(3, np.int32)),
    "scalar dtype": call(at=np.uint32(3)),
    "int for bool": call(flag=1),
    "bool for int": call(n=True),
    "huge int": call(n=2**64 + 1),
    "object": call(cast=np.float16),
    "further key": call(more=None),
}


@pytest.mark.parametrize("what", DIFFERENT)
def test_a_call_that_differs_is_still_refused(what, full_checks):
    graph = opreg.capture(step)(*call())
    graph(*call())
    graph(*call())
    assert len(full_checks) == 1
    buffer = DIFFERENT[what][0]
    for _ in range(2):
        with pytest.raises(opreg.GuardError):
            graph(*DIFFERENT[what])
    assert_array_equal(buffer, np.ones((2, 3)))


@pytest.mark.parametrize("wrap", [opreg.compile, lambda fn: opreg.capture(fn)(*call(scale=0.5))])
def test_a_repeat_uses_its_own_data(wrap, full_checks):
    graph = wrap(step)
    for i in range(3):
        ours, plain = (call(x=np.full((2, 3), i + 1.0), at=np.int32(i), scale=0.5) for _ in "ab")
        got, want = graph(*ours), step(*plain)
        assert got[0] is ours[0]
        assert_array_equal(got[0], want[0], strict=True)
        assert (type(got[1]), got[1]) == (np.int32, want[1])
    assert len(full_checks) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.complex64, ml_dtypes.bfloat16])
def test_each_size_and_number_has_its_own_bindings(dtype, full_checks):
    def fn(x, n):
        return x[x != 1] * n, x.shape[0] + n

    graph = opreg.capture(fn, dynamic=True)(np.ones(4, dtype), 2)
    for start in range(3):
        for size, n in [(3, 2), (3, 5), (0, 2), (6, 2)]:
            x = np.arange(start, start + size).astype(dtype)
            got, want = graph(x, n=n), fn(x, n)
            assert_array_equal(got[0], want[0], strict=True)
            assert got[1] == want[1]
    assert len(full_checks) == 4


def test_a_repeat_sees_a_changed_attribute(full_checks):
    class Layer:
        gain = None

    layer = Layer()
    layer.gain = 2.0
    fast = opreg.compile(lambda layer, x: x * layer.gain)
    assert [fast(layer, np.ones(1))[0] for _ in range(2)] == [2, 2]
    assert len(full_checks) == 1
    layer.gain = 3.0
    assert fast(layer, np.ones(1))[0] == 3


def test_a_record_and_a_generator_are_read_each_time():
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

    with opreg.Library("repeats") as library:
        draw = library.define("draw(Tensor x, Generator rng) -> Tensor")
        draw.impl("CPU")(lambda x, rng: x + rng.random())
        draw.impl("Abstract")(lambda x, rng: np.empty_like(x))
        batch = Batch(np.zeros(2))
        double = opreg.capture(lambda batch: batch.x * 2)(batch)
        noisy = opreg.capture(draw)(batch.x, np.random.default_rng(0))
        for i in range(3):
            batch.x = np.full(2, float(i))
            assert double(batch)[0] == 2 * i
            want = i + np.random.default_rng(i).random()
            assert noisy(batch.x, np.random.default_rng(i))[0] == want


def test_a_repeat_minds_modes_and_the_tape():
    class Count(opreg.Mode):
        calls = 0

        def dispatch(self, op, args, kwargs):
            self.calls += 1
            return op(*args, **kwargs)

    w, x = opreg.tensor([2.0, 3.0], requires_grad=True), np.array([5.0, 7.0])
    graph = opreg.capture(lambda x: x * w)(x)
    with opreg.no_grad():
        for _ in range(2):
            assert_array_equal(graph(x), [10, 21])
        with Count() as mode:
            graph(x)
    assert mode.calls == 1
    assert_array_equal(opreg.grad(graph(x).sum(), w)[0].numpy(), x)


def test_a_repeat_that_writes_a_parameter_spoils_what_was_saved_of_it(full_checks):
    state, w = opreg.tensor([1.0]), opreg.tensor([2.0], requires_grad=True)

    def advance(x):
        state[...] += x

    graph = opreg.capture(advance)(np.ones(1))
    graph(np.ones(1))
    loss = (state * w).sum()
    graph(np.ones(1))
    assert (len(full_checks), state.item()) == (1, 3)
    with pytest.raises(opreg.GradientError, match="overwritten"):
        loss.backward()
    with pytest.raises(opreg.GuardError, match="overlaps"):
        graph(state.numpy())
