import gc
import inspect
import math
import operator
import threading
import weakref

import numpy as np
import pytest

from opreg._context import Context, context
from opreg._errors import CallError, CaptureError, ShapeError
from opreg._symbolic import (
    Dim,
    ShapeEnv,
    as_symbol,
    bounds,
    broadcast_size,
    data_symbol,
    evaluate,
    example,
    expect,
    known,
    same,
    simplify,
    sym_and,
    sym_min,
    sym_not,
    sym_or,
    symbol_of,
)


def guards(env):
    return [str(guard.condition) for guard in env.guards]


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def message(kind, function, *args):
    with pytest.raises(kind) as caught:
        function(*args)
    return str(caught.value)


@pytest.mark.parametrize(
    "convert",
    [int, float, operator.index, hash, range, np.asarray, np.zeros, "{:03d}".format, complex],
)
def test_conversions_pin_the_size(env, convert):
    n = env.input_symbol("n", 4)
    assert repr(convert(n)) == repr(convert(4))
    assert guards(env) == ["n == 4"]
    assert (type(n + 1), n + 1) == (int, 5)


def test_a_guard_names_the_users_line_and_is_recorded_once(env):
    n = env.input_symbol("n", 4)
    _, line = np.ones((n, 2)), here()
    int(n)
    assert [guard.location for guard in env.guards] == [line]


def test_a_branch_guards_no_more_than_it_needs(env):
    n, m = env.input_symbol("n", 4), env.input_symbol("m", 5)
    assert n
    assert bounds(n) == (1, None)
    assert not n == 3  # noqa: SIM201
    assert (known(n == 3), known(2 * n != 6), known(n == 4)) == (False, True, None)
    assert int(m / 2) == 2
    assert guards(env) == ["n != 0", "n != 3", "trunc(m / 2) == 2"]


@pytest.mark.parametrize(("value", "other"), [(0.0, -0.0), (math.nan, 1.0), (1.5, math.nan)])
def test_a_float_is_pinned_by_its_bits(env, value, other):
    x = env.input_symbol("x", value, kind="float")
    assert repr(float(x)) == repr(simplify(x)) == repr(value)
    (guard,) = env.guards
    assert evaluate(guard.condition, {as_symbol(x): value}) is True
    assert evaluate(guard.condition, {as_symbol(x): other}) is False


def test_a_bool_input(env):
    flag = env.input_symbol("flag", False, kind="bool")
    count = flag + 1
    assert not flag
    assert (guards(env), simplify(count)) == (["not flag"], 1)


def test_refusals_name_symbol_origin_and_cure(env):
    u, line = data_symbol(min=0), here()
    assert message(CaptureError, bool, u > 2) == (
        f"Cannot tell whether u0 >= 3: u0, from {line}, depends on data. "
        "If it always holds, or never, say so first with opreg.require; else use np.where."
    )
    assert message(CaptureError, range, 2 * symbol_of("batch")) == (
        "Cannot turn 2*batch into a Python number: batch, from the shape of an abstract tensor, "
        "has no example value. Keep it symbolic (x.shape[0] for len(x), and no text made from "
        "it), or fix its value with opreg.require."
    )
    assert message(CaptureError, expect, u > 2, ValueError) == (
        "u0 >= 3 depends on data, and nothing can check it here."
    )
    assert env.guards == []


def test_a_leaked_symbol_is_refused(env):
    ended = ShapeEnv()
    n, line = ended.input_symbol("n", 4), here()
    ended.closed = True
    expected = (
        f"The symbolic value n, from an input of the capture at {line}, was used after its "
        "capture ended. Return it from the captured function instead of storing it."
    )
    assert message(CaptureError, int, n) == expected
    assert message(CaptureError, expect, n > 1, ValueError) == expected
    assert ended.guards == env.guards == []


def test_a_thread_without_the_context_still_guards(env):
    thread = threading.Thread(target=int, args=[env.input_symbol("n", 4)])
    thread.start()
    thread.join()
    assert guards(env) == ["n == 4"]


def test_an_env_is_freed():
    env = ShapeEnv()
    assert int(env.input_symbol("n", 4) + 1) == 5
    reference = weakref.ref(env)
    del env
    gc.collect()
    assert reference() is None


def test_expect_raises_or_guards(env):
    n, m, k = (env.input_symbol(name, value) for name, value in zip("nmk", (3, 3, 4), strict=True))
    for false in (False, n < 0, n == k):
        assert message(KeyError, expect, false, lambda: KeyError("no")) == "'no'"
    expect(n >= 0, KeyError)
    expect(m == n, KeyError)
    expect(symbol_of("free") < 9, KeyError)
    assert guards(env) == ["m == n", "free <= 8"]
    assert simplify(m) is n


def test_expect_without_an_env_learns_nothing():
    n = symbol_of("n")
    expect(n == 3, KeyError)
    assert known(n == 3) is None
    assert message(KeyError, expect, n < 0, KeyError) == ""


def test_assertions_on_data(env):
    env.on_assertion = (assertions := []).append
    u, v = data_symbol(), data_symbol()
    n = env.input_symbol("n", 6)
    expect(sym_and(u >= 4, u <= 7), KeyError)
    assert bounds(u) == (4, 7)
    expect(v == u + 1, KeyError)
    assert simplify(v) is u + 1
    expect(n == u, KeyError)
    assert (simplify(v) is n + 1, simplify(n) is n, bounds(n), example(v)) == (
        True,
        True,
        (4, 7),
        7,
    )
    assert list(map(str, assertions)) == ["u0 >= 4 and u0 <= 7", "u0 + 1 == u1", "n == u0"]
    assert (env.guards, env.data_symbols) == ([], [as_symbol(u), as_symbol(v)])


def test_an_input_is_never_defined_by_data(env):
    n, u = env.input_symbol("n", 6), data_symbol()
    env.assume(n == 2 * u)
    assert simplify(n) is n
    assert same(n + 1, 2 * u + 1)


def test_facts_answer_weaker_questions(env):
    a, b, c, d, e = (env.input_symbol(name, None) for name in "abcde")
    env.assume(sym_and(a < b, b <= c, d % 4 == 0, sym_min(d, e) >= 2, e // 3 <= 2))
    assert (a < c) is (a != b) is (b >= 1) is (4 * (d // 4) == d) is True
    assert (c <= a) is False
    assert bounds(e) == (2, 8)
    env.assume(sym_not(sym_or(a == 7, c == 9)))
    env.assume(a == e)
    assert (a != 7) is (e != 7) is (e < c) is (c != 9) is True
    assert env.guards == []


@pytest.mark.parametrize(
    ("left", "right", "result", "expected"),
    [
        ("n=3", 1, "n", []),
        ("n=1", 1, "n", []),
        ("n=3", 3, "3", ["n == 3"]),
        ("n=1", 3, "3", ["n == 1"]),
        ("n=1", 0, "0", ["n == 1"]),
        ("n=None", 3, "3", ["n == 3"]),
        ("n=3", "m=3", "n", ["m == n"]),
        ("n=1", "m=1", "n", ["m == n"]),
        ("n=1", "m=0", "m", ["n == 1"]),
        ("n=None", "m=None", "n", ["m == n"]),
        ("n=3", "m=None", "n", ["m == n"]),
        ("n=2", "m=3", None, []),
        ("n=2", 3, None, []),
        (2, 3, None, []),
        (1, 0, "0", []),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_broadcasting(env, left, right, result, expected, order):
    sizes = [
        env.input_symbol(size[0], eval(size[2:])) if isinstance(size, str) else size
        for size in (left, right)
    ][::order]
    if result is None:
        assert message(ShapeError, broadcast_size, *sizes, lambda: ShapeError("no")) == "no"
    else:
        assert str(broadcast_size(*sizes, ShapeError)) == result
    assert guards(env) == expected


def test_a_nested_env_knows_its_parent_and_keeps_its_own_guards(env):
    n, u = env.input_symbol("n", 4), data_symbol()
    assert n > 2
    inner = ShapeEnv(env)
    token = context.set(Context(shape_env=inner))
    assert known(n > 1)
    assert int(n) == 4
    expect(u > 0, KeyError)
    assert (str(inner.input_symbol("n", 1)), str(data_symbol())) == ("n_1", "u1")
    context.reset(token)
    assert (guards(inner), guards(env)) == (["n == 4", "u0 >= 1"], ["n >= 3"])
    assert known(n == 4) is known(u > 0) is None


def test_dims(env):
    assert symbol_of("n") is symbol_of(Dim("n", np.int64(0)))
    assert bounds(symbol_of(Dim("n", min=1, max=64))) == (1, 64)
    env.adopt(2 * symbol_of("n"))
    env.adopt(symbol_of("n"))
    assert message(ShapeError, env.adopt, symbol_of("a") + symbol_of(Dim("n", 1))) == (
        "The size 'n' is declared with min=0, max=None and with min=1, max=None. "
        "Use one Dim for both, or two names."
    )
    assert env.input_symbols == [as_symbol(symbol_of("n"))]


@pytest.mark.parametrize(
    ("function", "args", "kind", "text"),
    [
        (Dim, [3], CallError, "The name of a Dim must be a str, not 3."),
        (Dim, ["2*n"], ShapeError, "The name of a Dim must be an identifier, not '2*n'."),
        (Dim, ["n", 1.5], CallError, "Dim 'n': min must be an int, not 1.5."),
        (Dim, ["n", 3, 2], ShapeError, "Dim 'n' needs 0 <= min <= max, but has min=3, max=2."),
        (Dim, ["n", -1], ShapeError, "Dim 'n' needs 0 <= min <= max, but has min=-1, max=None."),
        (data_symbol, ["int", 3, 2], ShapeError, "No size lies between min=3 and max=2."),
        (data_symbol, ["float", 0], CallError, "Only an integer has bounds, not a float."),
        (
            data_symbol,
            ["int", 0, 2.5],
            CallError,
            "The max of a size must be an int or a symbolic size, not 2.5.",
        ),
    ],
)
def test_bad_declarations(function, args, kind, text):
    assert message(kind, function, *args) == text
