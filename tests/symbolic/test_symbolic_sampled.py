"""Random programs, run on symbols and on plain numbers. Python's own arithmetic is the oracle."""

import itertools
import json
import math
import operator
import pickle
import random

import pytest

from opreg._symbolic import (
    Sym,
    as_symbol,
    bounds,
    data_symbol,
    evaluate,
    example,
    expect,
    from_json,
    known,
    simplify,
    sym_and,
    sym_max,
    sym_min,
    sym_not,
    sym_or,
    sym_where,
    to_json,
)

SEEDS = range(40)
RING = [operator.add, operator.sub, operator.mul]
SHAPE = [*RING, *RING, operator.floordiv, operator.mod, sym_min, sym_max]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
RARE = [
    lambda a, b: -a,
    lambda a, b: abs(a),
    lambda a, b: ~a,
    lambda a, b: a**2,
    lambda a, b: a >> 1,
    lambda a, b: a << 2,
    lambda a, b: a & 3,
    lambda a, b: 2 ** (a % 3),
    lambda a, b: divmod(a, b)[1],
    lambda a, b: (a < b) + 1,
    lambda a, b: sym_where(a < b, a + 1, b),
    lambda a, b: math.ceil(a / b),
    lambda a, b: math.floor(a * 0.3 - b),
    lambda a, b: round(a / 2),
    lambda a, b: round(a * 7, -1),
    operator.and_,
    operator.or_,
    operator.xor,
]
FLOAT = [*SHAPE[:-2], operator.truediv, lambda a, b: abs(a) ** 0.5, lambda a, b: -a * 0.1]
LIMITS = [(0, None), (1, None), (None, None), (0, 4), (-2, 3), (None, -1)]


def number(rng, depth, operators=SHAPE + SHAPE + RARE):
    """A random function of three values."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.7:
            return operator.itemgetter(rng.randrange(3))
        constant = rng.choice([-3, -2, -1, 0, 1, 2, 2, 3, 4, 6])
        return lambda values: constant
    op = rng.choice(operators)
    left, right = number(rng, depth - 1, operators), number(rng, depth - 1, operators)
    return lambda values: op(left(values), right(values))


def condition(rng, depth):
    if rng.random() < 0.2:
        a, b = condition(rng, depth), condition(rng, 1)
        op = rng.choice(
            [sym_and, sym_or, operator.and_, operator.xor, operator.eq, lambda a, b: sym_not(a)]
        )
        return lambda values: op(a(values), b(values))
    op, a, b = rng.choice(COMPARISONS), number(rng, depth), number(rng, rng.randrange(2))
    return lambda values: op(a(values), b(values))


def defined(function, values):
    try:
        return function(values)
    except ZeroDivisionError:
        return None


def make_inputs(env, rng):
    """Three symbols, and every small point within their bounds."""
    syms, axes = [], []
    for name in "abc":
        low, high = rng.choice(LIMITS)
        axis = range(-3 if low is None else low, 5 if high is None else high + 1)
        syms.append(env.input_symbol(name, rng.choice(axis), min=low, max=high))
        axes.append(axis)
    return syms, list(itertools.product(*axes))


def binding(syms, point):
    return dict(zip(map(as_symbol, syms), point, strict=True))


def check(function, syms, points):
    """All that is said of the symbolic result must hold wherever Python gives a result."""
    result = defined(function, syms)
    if result is None:
        assert all(defined(function, point) is None for point in points)
        return
    low, high = bounds(result)
    for point in points:
        expected = defined(function, point)
        if expected is not None:
            actual = evaluate(result, binding(syms, point))
            assert (type(actual), actual) == (type(expected), expected), (result, point)
            assert low is None or low <= expected, (result, point)
            assert high is None or expected <= high, (result, point)
            assert known(result) in (None, bool(expected)), (result, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_expressions_agree_with_python(env, seed):
    rng = random.Random(seed)
    syms, points = make_inputs(env, rng)
    for _ in range(12):
        for function in (number(rng, 3), number(rng, 3, FLOAT), condition(rng, 2)):
            check(function, syms, rng.sample(points, 25))
    assert env.guards == []


@pytest.mark.parametrize("seed", [*SEEDS, 124, 145, 206, 212, 334])
def test_guards_admit_exactly_the_points_that_branch_alike(env, seed):
    rng = random.Random(seed)
    syms, points = make_inputs(env, rng)
    start = tuple(map(example, syms))
    for _ in range(5):
        branch = condition(rng, rng.randrange(3))
        taken = defined(branch, start)
        if taken is None:
            continue
        assert bool(branch(syms)) is taken
        assert known(branch(syms)) is taken
        points = [point for point in points if defined(branch, point) is not None]
        for point in points:
            values = binding(syms, point)
            passes = all(evaluate(guard.condition, values) for guard in env.guards)
            assert passes == (branch(point) is taken), (env.guards, point)
        points = [point for point in points if branch(point) is taken]
        for _ in range(4):
            for function in (number(rng, 2), condition(rng, 1)):
                check(function, syms, rng.sample(points, min(20, len(points))))


@pytest.mark.parametrize("seed", SEEDS)
def test_what_assertions_teach_holds_wherever_they_pass(env, seed):
    rng = random.Random(seed)
    env.on_assertion = (assertions := []).append
    n = env.input_symbol("n", None)
    u = data_symbol(min=0, max=n)
    syms = [n, u, data_symbol(min=-u, max=2 * n)]
    points = [(n, u, v) for n in range(5) for u in range(n + 1) for v in range(-u, 2 * n + 1)]
    for _ in range(4):
        need = condition(rng, rng.randrange(2))
        if not any(defined(need, point) for point in points):
            continue
        expect(need(syms), AssertionError)
        recorded = assertions + [guard.condition for guard in env.guards]
        points = [point for point in points if defined(need, point) is not None]
        for point in points:
            assert all(evaluate(c, binding(syms, point)) for c in recorded) == need(point)
        points = [point for point in points if need(point)]
        for _ in range(4):
            for function in (number(rng, 2), condition(rng, 1)):
                check(function, syms, rng.sample(points, min(20, len(points))))


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_composes(env, seed):
    rng = random.Random(seed)
    outer = [env.input_symbol(name, None, min=None) for name in "xyz"]
    syms, points = make_inputs(env, rng)
    for _ in range(5):
        function, inner = number(rng, 2), [number(rng, 1, RING) for _ in outer]
        for point in rng.sample(points, 8):
            expected = defined(function, [f(point) for f in inner])
            if expected is not None:
                composed = evaluate(function(outer), binding(outer, [f(syms) for f in inner]))
                assert evaluate(composed, binding(syms, point)) == expected


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_json_and_pickle_round_trip(env, seed):
    rng = random.Random(seed)
    syms, points = make_inputs(env, rng)
    symbols = list(map(as_symbol, syms))
    for function in [number(rng, 3), number(rng, 3, FLOAT), condition(rng, 2)]:
        for result in filter(lambda x: isinstance(x, Sym), [defined(function, syms)]):
            text = json.dumps(to_json(result, symbols.index), allow_nan=False)
            assert simplify(from_json(json.loads(text), symbols)) is simplify(result)
            new_syms, new_result = pickle.loads(pickle.dumps((syms, result)))
            for point in rng.sample(points, 10):
                if (expected := defined(function, point)) is not None:
                    assert evaluate(new_result, binding(new_syms, point)) == expected
