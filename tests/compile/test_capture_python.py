"""The Python around the arrays: objects among the arguments, closures, and NumPy's idioms."""

import collections
import contextlib
import copy
import numbers
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.compile.programs import check


class Box:
    scale = 1

    def __init__(self, content):
        self.content = content


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (Box, lambda box: box.content),
        (Box, lambda box: box.content * 1),
        (Slotted, lambda box: box.content),
        (lambda w: Box([Box((w,))]), lambda box: box.content[0].content[0]),
        (lambda w: Box(collections.OrderedDict(w=w)), lambda box: box.content["w"]),
        (lambda w: Box(collections.deque([w])), lambda box: box.content[0]),
        (lambda w: types.MappingProxyType({"w": w}), lambda box: box["w"]),
    ],
)
def test_a_bare_array_in_an_object_argument_is_never_stale(holder, read):
    weight, x = np.ones(20), np.zeros(20)
    box = holder(weight)
    graph = opreg.capture(lambda x, box: x + read(box))(x, box)
    compiled = opreg.compile(lambda x, box: x + read(box))
    assert graph(x, box)[-1] == compiled(x, box)[-1] == 1
    weight[-1] = 2
    with pytest.raises(opreg.GuardError, match=r"box.* has changed.*in a Tensor"):
        graph(x, box)
    assert compiled(x, box)[-1] == 2


@pytest.mark.parametrize(
    ("box", "read", "change"),
    [
        (Box(0), lambda b: b.scale, lambda b: setattr(b, "scale", 2)),
        (Slotted(1), lambda b: b.content, lambda b: setattr(b, "content", 2)),
        (Box({}), lambda b: b.content.get("k", 1), lambda b: b.content.update(k=2)),
        (Box([0]), lambda b: len(b.content), lambda b: b.content.append(0)),
        ({0}, len, lambda b: b.add(1)),
        (bytearray(b"\1"), sum, lambda b: b.append(1)),
    ],
)
def test_compile_sees_a_change_inside_an_object(box, read, change):
    compiled = opreg.compile(lambda x, box: x * read(box))
    assert compiled(np.ones(()), box) == 1
    change(box)
    assert compiled(np.ones(()), box) == 2


def test_an_array_that_is_also_an_argument_may_change():
    def step(box, cache):
        cache += 1

    box = Box(np.zeros(3))
    graph = opreg.capture(step)(box, box.content)
    graph(box, box.content)
    graph(box, box.content)
    assert box.content.tolist() == [2, 2, 2]


def test_a_pickled_graph_guards_the_arrays_of_its_objects():
    box = Box(np.ones(20))
    graph = opreg.capture(lambda x, box: x + box.content)(np.ones(20), box)
    graph, box = pickle.loads(pickle.dumps((graph, box)))
    assert graph(np.ones(20), box)[0] == 2
    box.content[0] = 5
    with pytest.raises(opreg.GuardError, match="has changed"):
        graph(np.ones(20), box)


def test_keywords_keep_their_order_where_the_function_can_see_it(tmp_path):
    def joined(*rest, **parts):
        return np.concatenate([*rest, *parts.values()])

    one, two = np.ones(1), np.full(1, 2.0)
    compiled = opreg.compile(joined)
    assert compiled(one, b=two, a=one).tolist() == [1, 2, 1]
    assert compiled(one, a=one, b=two).tolist() == [1, 1, 2]
    opreg.capture(joined)(b=two, a=one).save(tmp_path / "graph")
    assert opreg.Graph.load(tmp_path / "graph")(b=two, a=one).tolist() == [2, 1]
    named = opreg.capture(lambda *, a, b: a - b)(a=one, b=two)
    assert named(b=one, a=two) == 1


@pytest.fixture
def scaled():
    """An op whose Composite closes over `w`, in the way that its second argument says."""
    w = opreg.tensor([2.0, 3.0], requires_grad=True)
    twice = w * 2
    with opreg.Library("closing") as library:
        op = library.define("scaled(Tensor x, str way) -> Tensor")

        @library.impl("scaled", "Composite")
        def _(x, way):
            return x * (w.detach() if way == "detached" else twice if way == "derived" else w)

        yield op, w


@pytest.mark.parametrize("way", ["plain", "derived"])
@pytest.mark.parametrize("has_abstract", [False, True])
def test_a_joint_graph_refuses_a_gradient_that_a_composite_hides(scaled, way, has_abstract):
    op, w = scaled
    if has_abstract:
        op.impl_abstract(lambda x, way: np.empty_like(x))

    def gradient(x):
        return opreg.grad((op(x, way) + w).sum(), w)[0]

    x = opreg.tensor([5.0, 7.0])
    assert gradient(x).tolist() == ([6, 8] if way == "plain" else [11, 15])
    for transform in (opreg.capture, opreg.functionalize):
        with pytest.raises(opreg.GradientError, match="Composite of closing::scaled closes over"):
            transform(gradient)(x)


def test_a_joint_graph_takes_a_closure_that_hides_no_gradient(scaled):
    op, w = scaled

    def gradients(x):
        for_w = opreg.grad((op(x, "detached") + w).sum(), w)[0]
        return for_w, opreg.grad(op(x, "plain").sum(), x)[0]

    x = opreg.tensor([5.0, 7.0], requires_grad=True)
    assert [g.tolist() for g in opreg.capture(gradients)(x)(x)] == [[1, 1], [2, 3]]


def test_writing_what_a_composite_closes_over_is_refused(scaled):
    op, w = scaled

    def step(x):
        with opreg.no_grad():
            w[...] += 1
        return op(x, "plain")

    for transform in (opreg.capture, opreg.functionalize):
        with pytest.raises(opreg.CaptureError, match="that the function writes"):
            transform(step)(np.ones(2))
    assert w.tolist() == [2, 3]


def test_the_refusal_that_a_factory_swallows_is_raised():
    with pytest.raises(opreg.ConversionError, match="item"):
        opreg.capture(lambda n, zeros=np.zeros: zeros(n))(np.int64(3))


@pytest.mark.parametrize("compare", [np.array_equal, np.array_equiv])
def test_numpy_never_answers_false_for_tensors_that_it_cannot_read(compare):
    def returns(x):
        same = compare([x, x], (x, x))
        with contextlib.suppress(TypeError):
            float(x[0])
        return same

    def asserts(x):
        assert compare([x], [x])

    for fn in (returns, asserts):
        with pytest.raises(opreg.ConversionError, match=f"np.{compare.__name__} answers False"):
            opreg.capture(fn)(np.ones(2))
    w = opreg.tensor([1.0, 2.0], requires_grad=True)
    assert compare([w, w], [w, w]) and not compare([w, w], [w, -w])


@pytest.mark.parametrize(
    "fn", [lambda x: slice(x.argmax()), lambda x: [{x.shape: x}], lambda x: frozenset(x.shape)]
)
def test_no_traced_value_leaves_inside_a_constant(fn):
    with pytest.raises(opreg.CaptureError, match="cannot return a"):
        opreg.capture(fn, dynamic=True)(np.ones(3))


@pytest.mark.parametrize("other", [lambda w: w, lambda w: w * 2, lambda w: w[::-1]])
@pytest.mark.parametrize("example_needs_grad", [False, True])
def test_a_joint_graph_guards_that_its_arguments_are_independent(other, example_needs_grad):
    def gradient(a, b):
        return opreg.grad((a * b).sum(), a)[0]

    w = opreg.tensor([3.0], requires_grad=True)
    example = opreg.tensor([5.0], requires_grad=example_needs_grad)
    graph = opreg.capture(gradient)(w, example)
    assert graph(w, example * 2).tolist() == [10]
    for each in (graph, opreg.decompose(graph), pickle.loads(pickle.dumps(graph))):
        with pytest.raises(opreg.GuardError, match="b is, or was computed from"):
            each(w, other(w))


def test_a_joint_graph_takes_a_history_that_it_cuts():
    w = opreg.tensor([3.0], requires_grad=True)

    def step(state):
        state = state.detach() * w
        return state, opreg.grad(state.sum(), w)[0]

    compiled, state = opreg.compile(step), opreg.tensor([1.0])
    for want in (1, 3, 9):
        state, gradient = compiled(state)
        assert gradient.tolist() == [want]


def test_an_element_of_a_bare_array_takes_no_gradient():
    w, bare = opreg.tensor([2.0], requires_grad=True), np.zeros(2)
    with pytest.raises(ValueError, match=r"sequence|needs a gradient") as raised:
        bare[0] = w.sum()
    assert "needs a gradient" in str(raised.value.__cause__ or raised.value)
    bare[1] = w.sum().item()
    assert bare.tolist() == [0, 2]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_keep_layout_and_scalars(duplicate):
    def fn(x):
        twin, total = duplicate(x.T), duplicate(x.sum())
        twin.T.reshape(-1)[0] = 9
        old = total
        total += 1
        return twin, old, total

    check(fn, lambda: [np.arange(6.0).reshape(2, 3)])
    assert fn(opreg.tensor(np.ones((2, 3))))[0].tolist()[0] == [9, 1]


def test_a_deep_copy_of_a_parameter_is_made_on_each_run():
    w = opreg.tensor([1.0])
    graph = opreg.capture(lambda: copy.deepcopy(w))()
    w[0] = 2
    assert graph().tolist() == [2]


def test_an_integer_scalar_repeats_a_list():
    n = xp.asarray([2, 0])[0]
    assert ([1] * n, n * (0,)) == ([1, 1], (0, 0))
    assert (xp.asarray(2) * [1, 2]).tolist() == [2, 4]
    with pytest.raises(opreg.ConversionError):
        opreg.capture(lambda n: [1] * n)(np.int64(2))


def test_symbolic_numbers_are_numbers():
    def kinds(x, rate):
        n = x.shape[0]
        return [
            np.isscalar(n),
            np.isscalar(rate),
            *(isinstance(v, numbers.Integral) for v in (n, rate)),
        ]

    assert opreg.capture(kinds, dynamic=True)(np.ones(2), 0.5)(np.ones(3), 1.0) == kinds(
        np.ones(3), 1.0
    )


def test_flags_tell_the_order_and_guard_it():
    def fn(x):
        return x * (1 if x.flags.c_contiguous else 2 if x.flags["F_CONTIGUOUS"] else 3)

    compiled = opreg.compile(fn)
    for x in (np.ones((4, 4)), np.ones((4, 4)).T, np.ones((4, 8))[:, ::2]):
        assert compiled(x)[0, 0] == fn(xp.asarray(x))[0, 0] == fn(x)[0, 0]
    with pytest.raises(opreg.UnsupportedError, match="owndata"):
        _ = xp.ones(1).flags.owndata


def test_a_convolution_refuses_weights_that_would_spoil_its_ends():
    weights = np.array([1, np.inf])
    assert xp.convolve(np.ones(3), weights, "valid").tolist() == [np.inf] * 2
    with pytest.raises(opreg.UnsupportedError, match="not finite"):
        xp.convolve(np.ones(3), weights)


def test_a_dtype_argument_may_name_bfloat16_before_ml_dtypes_is_loaded():
    script = """if True:
        import sys, numpy, opreg
        op = opreg.define("a::cast(Tensor x, ScalarType to) -> Tensor")
        op.impl("CPU")(lambda x, to: x.astype(to))
        assert "ml_dtypes" not in sys.modules
        assert op(numpy.ones(1), "bfloat16").dtype.name == "bfloat16"
    """
    subprocess.run([sys.executable, "-c", script], check=True)
