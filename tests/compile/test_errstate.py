"""Floating-point modes and scalar casts that raise, against plain NumPy."""

import itertools
import pickle
import warnings

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.backends.devices import Pure, events, installed

GOOD = np.array([-1.0, -2.0])
DATA = [GOOD, -GOOD, np.array([0.0, -1.0]), np.array([-1e300, -1.0]), np.array([-1e-300, -1.0])]
MODES = ["ignore", "raise", "warn"]


def raising(x):
    with np.errstate(all="raise"):
        return np.log(-x)


def ignoring(x):
    with np.errstate(all="ignore"):
        return np.log(-x)


def with_seterr(x):
    old = np.seterr(divide="raise", invalid="ignore", over="ignore")
    try:
        return np.log(-x)
    finally:
        np.seterr(**old)


def nested(x):
    with np.errstate(all="raise"):
        with np.errstate(invalid="ignore"):
            y = np.log(-x)
        return y + x * x


def unused(x):
    with np.errstate(all="raise"):
        np.sqrt(-x)
    return x.copy()


def repeated(x):
    with np.errstate(all="ignore"):
        y = np.sqrt(-x)
        with np.errstate(invalid="raise"):
            z = np.sqrt(-x)
    return y, z


def narrowing(x):
    y = np.zeros_like(x, np.float32)
    with np.errstate(all="ignore"):
        z = x * x
    with np.errstate(all="ignore", over="raise"):
        y[...] = z
    return y


def in_place(x):
    y = x.copy()
    with np.errstate(all="raise"):
        y[:1] *= x[:1]
    return y


def inherits(x):
    with np.errstate(divide="ignore"):
        return np.log(-x)


@opreg.custom_op("errstates::log(Tensor x) -> Tensor", key="Composite")
def composite(x):
    return raising(x)


leaf = opreg.leaf("errstates::leaf", raising)
PROGRAMS = [raising, ignoring, with_seterr, nested, unused, repeated, narrowing, in_place]
PROGRAMS += [lambda x: composite(x), lambda x: leaf(x)]


def outcome(fn, x, mode):
    with np.errstate(all=mode), warnings.catch_warnings(action="ignore"):
        try:
            result = np.array(fn(x))
        except FloatingPointError:
            return "raises"
        assert set(np.geterr().values()) == {mode}
        return repr(result)


def reloaded(graph, tmp_path):
    graph.save(tmp_path / "graph")
    return opreg.Graph.load(tmp_path / "graph")


def on_tape(graph):
    def run(x):
        result = graph(opreg.tensor(x, requires_grad=True))
        return xp.asarray(result).detach().numpy()

    return run


def same_call(node, read):
    return node.op(*read(node.args)) * 1 if node.op.name == "opreg::log" else None


WAYS = {
    "whole": lambda graph, _: graph,
    "tape": lambda graph, _: on_tape(graph),
    "captured again": lambda graph, _: opreg.capture(graph)(GOOD),
    "decomposed": lambda graph, _: opreg.decompose(graph),
    "tidied": lambda graph, _: opreg.remove_dead_code(opreg.merge_repeats(graph)),
    "rewritten": lambda graph, _: opreg.rewrite(graph, lambda x: np.log(x), np.log)[0],
    "replaced": lambda graph, _: opreg.replace_nodes(graph, same_call),
    "pickled": lambda graph, _: pickle.loads(pickle.dumps(graph)),
    "saved": reloaded,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fn", PROGRAMS)
def test_modes_inside_the_function_hold(fn, way, tmp_path):
    for at_capture in MODES:
        with np.errstate(all=at_capture):
            graph = WAYS[way](opreg.capture(fn)(GOOD), tmp_path)
        for x, mode in itertools.product(DATA, MODES):
            assert outcome(graph, x, mode) == outcome(fn, x, mode), (at_capture, x, mode)


@pytest.mark.parametrize("device", [None, "pure"])
@pytest.mark.parametrize("fn", [*PROGRAMS, inherits])
def test_compile_keeps_its_own_modes_and_follows_the_callers(fn, device):
    with installed(Pure()):
        for at_capture in MODES:
            compiled = opreg.compile(fn, device=device)
            for mode, x in itertools.product([at_capture, *MODES], DATA):
                assert outcome(compiled, x, mode) == outcome(fn, x, mode), (at_capture, x, mode)


def test_calls_that_cannot_raise_still_go_to_the_device():
    with installed(Pure()), events() as seen:
        opreg.compile(ignoring, device="pure")(GOOD)
    assert {event.kind for event in seen} == {"upload", "download"}


def test_warnings_follow_the_modes():
    def warning(x):
        with np.errstate(invalid="warn"):
            return np.log(x)

    with warnings.catch_warnings(action="error"):
        assert np.isnan(opreg.capture(ignoring)(GOOD)(-GOOD)).all()
    with np.errstate(all="ignore"), pytest.warns(RuntimeWarning, match="invalid value"):
        opreg.capture(warning)(GOOD)(GOOD)


def test_an_except_in_the_function_is_not_skipped_in_silence():
    def careful(x):
        try:
            return raising(x)
        except FloatingPointError:
            return x * 0

    compiled = opreg.compile(careful)
    assert compiled(GOOD).tolist() == careful(GOOD).tolist()
    with pytest.raises(opreg.FloatError, match=r"in log at .*test_errstate.py:\d+.*no `except`"):
        compiled(-GOOD)


@pytest.mark.parametrize("outside", ["ignore", "error"])
def test_warnings_that_the_function_makes_errors_are_not_skipped_in_silence(outside):
    def careful(x):
        with warnings.catch_warnings(action="error"):
            try:
                y = np.log(-x)
            except RuntimeWarning:
                y = x * 0
        return y, np.sqrt(x)

    with warnings.catch_warnings(action=outside):
        graph = opreg.capture(careful)(GOOD)
    with warnings.catch_warnings(action="ignore"):
        assert np.array_equal(graph(GOOD), careful(GOOD), equal_nan=True)
        with pytest.raises(opreg.FloatError):
            graph(-GOOD)


def test_modes_that_the_function_leaves_are_set_by_each_run():
    def sets(x):
        np.seterr(divide="raise")
        return 1 / x

    with np.errstate(all="ignore"):
        graph = opreg.decompose(opreg.capture(sets)(GOOD))
        assert np.geterr()["divide"] == "ignore"
        graph(GOOD)
        assert list(np.geterr().values()) == ["raise", "ignore", "ignore", "ignore"]


def test_bare_arrays_in_a_capture_follow_the_callers_modes():
    capture = opreg.capture(lambda x: x + np.log(np.float64(0)))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="zero"):
        capture(GOOD)
    with pytest.warns(RuntimeWarning, match="^divide by zero encountered in log$"):
        capture(GOOD)
    calls = []
    with np.errstate(divide="call", call=lambda *args: calls.append(args)):
        capture(GOOD)
        np.log(np.float64(0))
    assert calls == [("divide by zero", 1)] * 2


def test_a_callback_inside_the_function_is_refused():
    with pytest.raises(opreg.CaptureError, match="callback"):
        opreg.capture(np.errstate(all="call", call=print)(lambda x: -x))(GOOD)


def test_a_match_across_two_modes_is_skipped():
    def half(x):
        y = -x
        with np.errstate(all="raise"):
            return np.log(y)

    counts = [
        opreg.rewrite(opreg.capture(fn)(GOOD), lambda x: np.log(-x), np.exp)[1]
        for fn in (raising, half)
    ]
    assert counts == [1, 0]


def test_a_pass_gives_no_node_the_modes_of_its_caller():
    graph = opreg.capture(lambda x: x[1:][None].T.reshape(1, 1) ** 2)(GOOD)
    with np.errstate(all="raise"):
        assert {node.errstate for node in opreg.decompose(graph).nodes} == {()}


def test_a_printed_node_shows_its_modes():
    assert "opreg::log(%0) [divide=ignore]" in str(opreg.capture(inherits)(GOOD))


@pytest.mark.peer
def test_onnx_refuses_a_mode_that_raises(tmp_path):
    opreg.onnx.export(opreg.capture(ignoring)(GOOD), tmp_path / "model.onnx")
    for fn in (raising, unused, lambda x: composite(x)):
        with pytest.raises(opreg.ExportError, match=r"under an np\.errstate"):
            opreg.onnx.export(opreg.capture(fn)(GOOD), tmp_path / "model.onnx")


def storing(key):
    def store(a, x):
        a[key] = x.sum(dtype=x.dtype)
        return a

    return store


def filling(a, x):
    a.fill(x[0])
    return a


def by_list(a, x):
    a[[0, 1]] = [x[0], x[0]]
    return a


def by_flat(a, x):
    a.flat[1] = x[0]
    return a


STORES = [*map(storing, [0, slice(None), ..., np.array(1), [0], True]), filling]
STORES += [lambda a, x: np.pad(a, 1, constant_values=x[0])]
STORES += [by_list, by_flat, lambda a, x: a.max(initial=x[0])]
NUMBERS = {
    "int64": [300, 127, 128, -128, -129, 2**63 - 1],
    "uint64": [127, 128, 2**63 - 1, 2**63],
    "float64": [300, 127.9, 128, -128.9, -129, 2.0**63, -(2.0**63), np.nan, np.inf],
    "float16": [300, -128.5, -np.inf],
}


@pytest.mark.parametrize("source", NUMBERS)
@pytest.mark.parametrize("store", STORES)
def test_a_scalar_that_does_not_fit_raises_where_numpy_does(store, source):
    for dtype in ("int8", "int64", "uint8"):
        graph = opreg.capture(store)(np.zeros(2, dtype), np.ones(1, source))
        lowered = opreg.decompose(graph)
        exact = [graph, opreg.compile(store), lambda a, x: store(xp.asarray(a), xp.asarray(x))]
        exact += [lambda a, x: store(xp.asarray(a), x)]
        for number, fn in itertools.product(NUMBERS[source], [*exact, lowered]):
            a, x = np.zeros(2, dtype), np.array([number], source)
            try:
                with np.errstate(invalid="raise"):
                    want = store(a.copy(), x)
            except FloatingPointError:
                continue  # NumPy casts it as an array, to a value that it leaves open.
            except (OverflowError, ValueError) as error:
                # NumPy's `flat` hides either of the other two behind a ValueError.
                if store is by_flat and dtype == "uint8":
                    continue
                kind = opreg.OpregError if store is by_flat else type(error)
                with pytest.raises(opreg.RequirementError if fn is lowered else kind):
                    fn(a, x)
                assert not a.any()
            else:
                assert fn(a, x).tolist() == want.tolist()
