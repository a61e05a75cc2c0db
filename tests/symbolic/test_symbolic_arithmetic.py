import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from opreg._errors import CallError, RequirementError
from opreg._symbolic import (
    SymBool,
    SymFloat,
    SymInt,
    as_symbol,
    bounds,
    data_symbol,
    evaluate,
    evaluator,
    example,
    fold,
    known,
    same,
    same_shape,
    set_ufunc_handler,
    solve,
    structure_key,
    sym_and,
    sym_max,
    sym_min,
    sym_not,
    sym_or,
    sym_prod,
    sym_where,
    symbol_of,
    symbols_of,
)


@pytest.fixture
def run(env):
    """Evaluates source over sizes n, m, b and t, a size p >= 1, and a count u <= n."""
    names = {name: env.input_symbol(name, 5) for name in "nmbt"}
    names["p"] = env.input_symbol("p", 5, min=1)
    names["u"] = data_symbol(min=0, max=names["n"])
    names |= {"min": sym_min, "max": sym_max, "math": math, "sym_and": sym_and, "sym_or": sym_or}
    yield lambda source: eval(source, names)
    assert env.guards == []


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("min(n, n + 1)", "n"),
        ("max(p - 1, 0)", "p - 1"),
        ("max(n - 1, 0)", "max(n - 1, 0)"),
        ("min(2*n, n)", "n"),
        ("min(n*p, n)", "n"),
        ("min(n // 2, n)", "n // 2"),
        ("min(min(n, 3), n)", "min(n, 3)"),
        ("min(min(n, 3), 2)", "min(n, 2)"),
        ("max(n - min(n, 3), 0)", "n - min(n, 3)"),
        ("min(max(n - 3, 0), n)", "max(n - 3, 0)"),
        ("min(u, n)", "u0"),
        ("(n*m) // m", "n"),
        ("(b*t*768) // (b*t)", "768"),
        ("(b*t*768) // (64*b)", "12*t"),
        ("(b*t*768) % (64*b)", "0"),
        ("(b*t) // (2*b)", "t // 2"),
        ("(n + 1)*(m + t) // (n + 1)", "m + t"),
        ("(2*n + 1) // 2", "n"),
        ("(2*n + 1) % 2", "1"),
        ("n // 2 // 3", "n // 6"),
        ("n % 1", "0"),
        ("n % 6 % 3", "n % 3"),
        ("(p - 1) % p", "p - 1"),
        ("-1 % p", "p - 1"),
        ("min(n, 3) + max(n - 3, 0)", "n"),
        ("min(n, m) + max(n, m)", "m + n"),
        ("abs(n)", "n"),
        ("n - n", "0"),
        ("2*n + 1", "2*n + 1"),
        ("3 - n*n*m", "3 - m*n**2"),
        ("-(n // 2)", "-(n // 2)"),
        ("2*(n // 2)", "2*(n // 2)"),
        ("(n + 1) / 2", "(n + 1) / 2"),
        ("n ** -0.5", "float(n) ** (-0.5)"),
        ("n > 3", "n >= 4"),
        ("n < m", "n < m"),
        ("2*n != 2*m", "m != n"),
        ("sym_or(n == 1, sym_and(m <= 2, t == 0))", "n == 1 or m <= 2 and t == 0"),
    ],
)
def test_normal_forms(run, source, text):
    assert repr(run(source)) == str(run(source)) == f"{run(source)}" == text


@pytest.mark.parametrize(
    "source",
    [
        "n - min(n, 3) >= 0",
        "n - n // 2 >= 0",
        "4*(n // 4) + n % 4 == n",
        "n // 2 + (n + 1) // 2 == n",
        "(n + 1) // 2 <= n",
        "n // p <= n",
        "n % p < p",
        "2*n != 2*m + 1",
        "n*p >= n",
        "u <= n",
        "u*m <= n*m",
        "n - min(n, 1) == max(n - 1, 0)",
        "max(n, m) >= min(n, m)",
        "math.ceil(n / 2) >= 0",
    ],
)
def test_provable_conditions_are_plain_bools(run, source):
    assert run(source) is True


@pytest.mark.parametrize("source", ["n == m", "n == 0", "n == 1", "n != 5", "n*m >= n", "u < n"])
def test_open_conditions_stay_open(run, source):
    assert isinstance(run(source), SymBool)
    assert known(run(source)) is None


def test_plain_numbers_pass_through():
    assert (sym_min(2, 3), sym_max(2, 3.5), sym_prod([2, 3]), sym_prod([])) == (2, 3.5, 6, 1)
    assert (sym_and(), sym_or(), sym_not(0), sym_where(0, 1, 2)) == (True, False, True, 2)
    assert (known(np.True_), bounds(3), example(3), symbols_of(3)) == (True, (3, 3), 3, frozenset())
    assert same_shape((2, 3), [2, 3])
    assert not same_shape((2, 3), (2,))


def test_queries_never_guard(env):
    n, m = env.input_symbol("n", 3), env.input_symbol("m", 3, min=2, max=8)
    assert not same(n, m)
    assert same_shape((n + m, 2), (m + n, 2))
    assert (bounds(n), bounds(3 - 2 * m), bounds(n % m)) == ((0, None), (-13, -1), (0, 7))
    assert (example(n * m), example(n / 2), example(n + symbol_of("k"))) == (9, 1.5, None)
    assert symbols_of(n // m) == {as_symbol(n), as_symbol(m)}
    assert as_symbol(n + 1) is None
    keys = [n, m, (n, 1), (n, 1.0), (n, True), n * 0.0, n * -0.0]
    assert len({structure_key(key) for key in keys * 2}) == len(keys)
    assert env.guards == []


@pytest.mark.parametrize("value", [0.0, -0.0, 2.5, -1.5, math.inf, math.nan])
def test_floats_are_not_rearranged(env, value):
    x = env.input_symbol("x", 1.0, kind="float")
    functions = [
        lambda x: x - x,
        lambda x: x * 0,
        lambda x: x + 0,
        lambda x: x + 1e17 - 1e17,
        lambda x: x == x,
        lambda x: sym_not(x < 1),
        lambda x: sym_min(x, 1.0),
        lambda x: sym_max(1.0, x),
        lambda x: round(x, 1),
        lambda x: x.is_integer(),
    ]
    for function in functions:
        assert repr(evaluate(function(x), {as_symbol(x): value})) == repr(function(value))


def test_powers_keep_pythons_type(env):
    n, k = env.input_symbol("n", 2), env.input_symbol("k", -1, min=None)
    assert [type(x) for x in (n**2, n**-1, 2**n, n**0)] == [SymInt, SymFloat, SymInt, int]
    assert example(n**k) == 0.5
    assert [str(guard.condition) for guard in env.guards] == ["k < 0"]
    with pytest.raises(RequirementError, match=r"\(-1.0\) \*\* 0.5 is complex"):
        evaluate(k**0.5, {as_symbol(k): -1})


def test_division_by_zero_raises_as_python_does(env):
    n, m = env.input_symbol("n", 2), env.input_symbol("m", 2)
    for divide in (operator.floordiv, operator.mod, operator.truediv):
        with pytest.raises(ZeroDivisionError):
            evaluator(divide(n, m))({as_symbol(n): 1, as_symbol(m): 0})
        with pytest.raises(ZeroDivisionError):
            divide(n, 0)


def test_unknown_operands_get_their_turn(env):
    class Other:
        def __rmul__(self, other):
            return "reflected"

    n = env.input_symbol("n", 2)
    assert n * Other() == "reflected"
    assert (n == "two") is False
    assert env.guards == []
    assert (n * 1j, Fraction(1, 3) + n, [0] * n) == (2j, Fraction(7, 3), [0, 0])


def test_numpy_operands_go_to_the_handler_from_either_side(env, no_ufunc_handler):
    n = env.input_symbol("n", 2)
    set_ufunc_handler(lambda ufunc, method, inputs, kwargs: (ufunc, [x is n for x in inputs]))
    for other in (np.float32(2), np.float64(2), np.int8(2), np.ones(2)):
        assert n - other == (np.subtract, [True, False])
        assert other - n == (np.subtract, [False, True])
    assert np.sqrt(n) == (np.sqrt, [True])
    assert (n < np.int64(3)) is (np.uint8(3) > n) is (n < 3)
    assert env.guards == []


def test_without_a_handler_ufuncs_decide(env, no_ufunc_handler):
    result = env.input_symbol("n", 2) * np.float32(1.5)
    assert (type(result), result) == (np.float32, 3)
    assert [str(guard.condition) for guard in env.guards] == ["n == 2"]


def test_syms_are_immutable_and_have_no_constructor():
    with pytest.raises(AttributeError, match="a SymInt is immutable"):
        symbol_of("n").node = None
    with pytest.raises(CallError, match="A SymInt cannot be made directly"):
        SymInt(3)


def test_solve():
    n, m = symbol_of("n"), symbol_of("m")
    values = {}
    assert not solve(2 * n + 1, 6, values)
    assert not solve(n * m, 6, values)
    assert not solve(n * n, 4, values)
    assert not solve(n + n // 2, 3, values)
    assert values == {}
    assert solve(2 * n + 1, 7, values)
    assert not solve((n - 3) * m, 0, values)
    assert solve(n * m - n, 12, values)
    assert values == {as_symbol(n): 3, as_symbol(m): 5}
    assert (solve(n + m, 8, values), solve(n, 4, values), solve(2, 2, values)) == (
        True,
        False,
        True,
    )
    values = {}
    assert solve(2 * n + 1, 4 * m + 3, values)
    assert values[as_symbol(n)] is 2 * m + 1


def test_fold_names_operators():
    text = fold((2 * symbol_of("n") + 1) // 3 < 5, str, lambda op, *xs: f"{op}({', '.join(xs)})")
    assert text == "le(floordiv(add(mul(n, 2), 1), 3), 4)"


@pytest.mark.slow
def test_deep_and_shared_expressions_neither_recurse_nor_explode(env):
    def program(n, m):
        for _ in range(600):
            n = (n * n + m) % 1009
        return n

    n, m = env.input_symbol("n", 2), env.input_symbol("m", 3)
    result = program(n, m)
    assert evaluate(result, {as_symbol(n): 7, as_symbol(m): 1}) == program(7, 1)
    assert len(repr(result)) <= 1000
    assert int(result) == program(2, 3)
    assert example((n + m + 1) ** 30 * (n - m) ** 31) == -(6**30)
