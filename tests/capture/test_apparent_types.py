"""Questions about types and text get the answers that the untraced function gets."""

import collections.abc
import functools
import numbers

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
    "namespace": lambda x: x.__array_namespace__().exp(x),
    "asarray": lambda x: np.asarray(x),
    "filled": _filled,
    "from filled": lambda x: _filled(x)[0],
    "size": lambda x: x.shape[0],
    "ratio": lambda x: x.shape[0] / 3,
    "condition": lambda x: x.shape[0] > 1,
    "ufunc of a size": lambda x: np.sqrt(x.shape[0]),
    "item": lambda x: x.sum().item(),
}
QUESTIONS = [
    *(lambda v, cls=cls: isinstance(v, cls) for cls in (np.ndarray, np.generic, np.floating)),
    *(lambda v, cls=cls: isinstance(v, cls) for cls in (float, int, bool, numbers.Real)),
    *(lambda v, name=name: hasattr(v, name) for name in ("detach", "grad", "__len__", "shape")),
    lambda v: getattr(v, "requires_grad", None) is None,
    lambda v: np.isscalar(v),
    lambda v: dispatched(v),
    lambda v: _matches_float(v),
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


def test_the_result_of_a_custom_op_follows_its_arguments():
    with opreg.Library("apparent") as library:
        op = library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", "Composite")(lambda x: 2 * x)

        def fn(x):
            return [isinstance(op(v), np.ndarray) for v in (x, np.ones(2), WEIGHT)]

        assert opreg.capture(fn)(np.ones(2))(np.ones(2)) == [True, True, False]


@pytest.mark.parametrize(
    "question",
    [lambda x: isinstance(x.sum(), collections.abc.Iterable), lambda x: hasattr(x, "base")],
)
def test_a_question_with_no_right_answer_is_refused(question):
    with pytest.raises(opreg.OpregError, match=r"cannot answer|does not have"):
        opreg.capture(question)(np.ones(2))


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
