"""Questions about types and text get the answers that the untraced function gets."""

import collections.abc
import functools
import numbers
import threading
import typing
import warnings

import numpy as np
import pytest

import opreg
import opreg.numpy as xp

WEIGHT = opreg.tensor(np.ones((2, 2)))


@functools.singledispatch
def dispatched(value):
    return False


dispatched.register(np.ndarray, lambda value: True)


def _filled(x):
    y = np.zeros(2)
    y[:] = np.asarray(x)[0]
    return y


def _matches_float(value):
    match value:
        case float():
            return True
    return False


VALUES = {
    "itself": lambda x: x,
    "operators": lambda x: -(2 * x) @ x.T,
    "ufunc": lambda x: np.maximum(np.tanh(x), 0, where=True),
    "function": lambda x: np.concatenate([x, np.ones((1, 2))]),
    "tuple": lambda x: np.split(x, 2)[1],
    "sum": lambda x: x.sum(),
    "narrow": lambda x: x.astype(np.float32)[0, 0],
    "row": lambda x: next(iter(x)),
    "index": lambda x: x.argmax(),
    "with a Tensor": lambda x: x * WEIGHT,
    "Tensor first": lambda x: np.add(WEIGHT, x).sum(),
    "opreg.numpy": lambda x: xp.sinc(x),
    "opreg.numpy.asarray": lambda x: xp.asarray(x) + 1,
    "opreg.numpy.squeeze": lambda x: xp.squeeze(x),
    "squeeze": lambda x: np.squeeze(x),
    "namespace": lambda x: x.__array_namespace__().exp(x),
    "asarray": lambda x: np.asarray(x),
    "filled": _filled,
    "from filled": lambda x: _filled(x)[0],
    "size": lambda x: x.shape[0],
    "ratio": lambda x: x.shape[0] / 3,
    "condition": lambda x: x.shape[0] > 1,
    "ufunc of a size": lambda x: np.sqrt(x.shape[0]),
    "item": lambda x: x.sum().item(),
    "allclose": lambda x: np.allclose(x, 1),
    "array_equal": lambda x: np.array_equal(x, x.T),
    "zeros": lambda x: np.zeros(2),
}
QUESTIONS = [
    *(lambda v, cls=cls: isinstance(v, cls) for cls in (np.ndarray, np.generic, np.floating)),
    *(lambda v, cls=cls: isinstance(v, cls) for cls in (float, int, bool, numbers.Real)),
    *(lambda v, name=name: hasattr(v, name) for name in ("detach", "grad", "__len__", "shape")),
    lambda v: getattr(v, "requires_grad", None) is None,
    lambda v: hasattr(v, "__index__"),
    lambda v: np.isscalar(v),
    lambda v: dispatched(v),
    lambda v: _matches_float(v),
    lambda v: v.__class__.__name__,
]
# These go by the real class of an object, so they need the watch of `capture` or `compile`.
REAL_CLASS_QUESTIONS = [
    lambda v: type(v) is np.ndarray,
    lambda v: type([v][0]).__name__,
    lambda v: [cls.__name__ for cls in map(type, [v])],
    lambda v: isinstance(v, (str, (int,))),
    *(lambda v, cls=cls: isinstance(v, cls) for cls in (collections.abc.Sized, typing.Iterable)),
    lambda v: functools.partial(isinstance, v)(opreg.Tensor),
    lambda v: isinstance(v, list | opreg.Tensor),
]
RUNNERS = {
    "static": lambda fn, x: opreg.capture(fn)(x)(x),
    "dynamic": lambda fn, x: opreg.capture(fn, dynamic=True)(x)(x),
    "functionalize": lambda fn, x: opreg.functionalize(fn)(x),
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("given", [np.array, opreg.tensor])
@pytest.mark.parametrize("name", VALUES)
def test_a_value_answers_as_it_does_untraced(name, given, runner):
    def fn(x):
        value = VALUES[name](x)
        return [question(value) for question in QUESTIONS]

    x = given([[1.0, 2], [3, 4]])
    assert RUNNERS[runner](fn, x) == fn(x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", VALUES)
def test_type_and_isinstance_see_no_stand_in(name, dynamic):
    def fn(x):
        value = VALUES[name](x)
        return [question(value) for question in REAL_CLASS_QUESTIONS]

    compiled = opreg.compile(fn, dynamic=dynamic)
    with warnings.catch_warnings(action="error"):
        for given in (np.array, opreg.tensor, np.array):
            x = given([[1.0, 2], [3, 4]])
            for _ in range(50):  # Python takes shortcuts for these calls in code that is warm.
                want = fn(x)
            assert compiled(x) == want
            # A snapshot may be called on Tensors too, so `isinstance` shows it the Tensor.
            assert opreg.capture(fn, dynamic=dynamic)(x)(x)[:-2] == want[:-2]


def test_an_installed_package_gets_the_same_answers():
    source = "def scale(x, table):\n    return x * table.get(type(x), 1) * table.get(id(x), 1)"
    package = {"__name__": "helpers"}
    exec(compile(source, "/lib/site-packages/helpers.py", "exec"), package)
    x = np.ones(1)
    table = {np.ndarray: 2, id(x): 3}
    with pytest.warns(UserWarning, match=r"calls id\(\)"):
        assert opreg.compile(lambda x: package["scale"](x, table))(x) == 6
    assert opreg.capture(lambda x: package["scale"](x, {np.ndarray: 2}))(x)(x) == 2


def test_other_threads_and_later_code_get_the_real_type():
    seen = []

    def fn(x):
        thread = threading.Thread(target=lambda: seen.append(type(x)))
        thread.start()
        thread.join()
        return x

    opreg.capture(fn)(np.ones(1))
    assert set(seen) == {opreg.Tensor} and type(opreg.tensor(1.0)) is opreg.Tensor


@pytest.mark.parametrize(
    "use",
    [
        lambda same, x: (same, same + same, same & same, same ^ True, -same),
        lambda same, x: np.where(same, 1.0, 2.0),
        lambda same, x: (np.bool_(same), np.float32(same), np.all([same, True]), np.bool_(x)),
        lambda same, x: np.where(same, x, np.zeros(2)) * same,
        lambda same, x: np.stack([same, x.sum() > 1, x.shape[0] > 1]),
        lambda same, x: np.stack([same, x.shape[0] > 1]),
        lambda same, x: np.array([same, np.logical_not(same)]),
        lambda same, x: np.where(x.shape[0] > 1, 1.0, 2.0),
    ],
)
def test_allclose_of_arrays_computes_as_a_python_bool(use):
    def fn(x):
        return use(np.allclose(x, 1), x)

    compiled = opreg.compile(fn, dynamic=True)
    for x in (np.ones(2), np.zeros(2)):
        assert repr(compiled(x)) == repr(fn(x))


def test_the_result_of_a_custom_op_follows_its_arguments():
    with opreg.Library("apparent") as library:
        op = library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", "Composite")(lambda x: 2 * x)

        def fn(x):
            return [isinstance(op(v), np.ndarray) for v in (x, np.ones(2), WEIGHT)]

        assert opreg.capture(fn)(np.ones(2))(np.ones(2)) == [True, True, False]


@pytest.mark.parametrize(
    ("transform", "question"),
    [
        (opreg.functionalize, lambda x: isinstance(x.sum(), collections.abc.Iterable)),
        (opreg.capture, lambda x: hasattr(x, "base")),
    ],
)
def test_a_question_with_no_right_answer_is_refused(transform, question):
    with pytest.raises(opreg.OpregError, match=r"cannot answer|does not have"):
        transform(question)(np.ones(2))


def test_an_int_argument_is_an_int():
    def fn(x, axis):
        return x.sum(axis=0) * axis if isinstance(axis, int) else x

    assert opreg.capture(fn, dynamic=True)(np.ones(2), 3)(np.ones(4), 2) == 8


@pytest.mark.parametrize(
    "text",
    [
        lambda i: f"w{i}",
        lambda i: "w" + str(i),
        lambda i: "w" + repr(i),
        lambda i: "w%s" % i,  # noqa: UP031
        lambda i: "w%d" % i,  # noqa: UP031
        lambda i: "w{}".format(i),  # noqa: UP032
        lambda i: "w" + str([i])[1],
        lambda i: f"w{np.abs(i)}",
    ],
)
def test_text_pins_a_symbolic_number(text):
    params = {"w1": 10.0, "w2": 20.0}
    graph = opreg.capture(lambda x, i: x * params.get(text(i), 0), dynamic=True)(np.ones(1), 1)
    assert graph(np.ones(2), 1).tolist() == [10, 10]
    with pytest.raises(opreg.GuardError):
        graph(np.ones(2), 2)


def test_a_number_with_no_value_may_only_be_shown(capsys):
    def shows(x):
        print(f"kept {x[x > 0].shape[0]}", x)
        return x

    assert opreg.capture(shows, dynamic=True)(np.ones(2))(np.ones(3)).shape == (3,)
    assert capsys.readouterr().out.startswith("kept u0")
    with pytest.raises(opreg.CaptureError, match="no text made from it"):
        opreg.capture(lambda x: {"w1": 1}.get(f"w{x.item()}", 0))(np.array(1))
    with pytest.raises(opreg.ConversionError, match="cannot make text"):
        opreg.capture(lambda x: {"w1": 1}.get(f"w{x.argmax()}", 0))(np.ones(2))


def test_a_mode_that_prints_pins_nothing():
    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            lines.append(f"{args[0].shape}")
            return op(*args, **kwargs)

    lines = []
    with Log():
        graph = opreg.capture(np.exp, dynamic=True)(np.zeros(2))
    assert len(lines) == 1 and graph(np.zeros(3)).shape == (3,)


def test_a_mode_gets_the_device_of_a_traced_array():
    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            devices.append(args[0].device)
            return op(*args, **kwargs)

    devices = []
    with Log():
        opreg.capture(lambda x: np.exp(x))(np.zeros(2))
    assert devices == [opreg.Device("cpu")]
