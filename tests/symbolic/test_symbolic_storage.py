import copy
import json
import math
import pickle

import pytest

from opreg._symbolic import (
    Symbol,
    as_symbol,
    data_symbol,
    evaluate,
    from_json,
    sym_of,
    symbol_of,
    to_json,
)

N = ["symbol", 0]


def test_the_format_is_fixed():
    n = Symbol("n", min=0)
    data = [N, ["const", 2], ["mul", 0, 1], ["const", 1], ["add", 2, 3]]
    assert to_json(2 * sym_of(n) + 1, {n: 0}) == data
    assert from_json(data, [n]) is 2 * sym_of(n) + 1


@pytest.mark.parametrize("value", [3, True, 0.1, -0.0, math.inf, math.nan])
def test_numbers_keep_type_and_bits(value):
    text = json.dumps(to_json(value, {}), allow_nan=False)
    assert repr(from_json(json.loads(text), [])) == repr(value)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("n", "must be an int, a bool or a list"),
        ([], "must be an int, a bool or a list"),
        ([N] * 20_001, "1 to 20000 steps"),
        ([3], "step 0 of a symbolic expression: it must be a list that starts with a name"),
        ([["symbol", 1]], "there is no symbol 1"),
        ([["symbol", -1]], "there is no symbol -1"),
        ([["const", "1"]], "'const' is unknown, or has the wrong operands"),
        ([["hex", "z"]], "invalid hexadecimal"),
        ([N, ["exec", 0]], "'exec' is unknown"),
        ([N, ["add", 0]], "add takes the positions of 2 earlier steps"),
        ([N, ["add", 0, 1]], "add takes the positions of 2 earlier steps"),
        ([N, ["neg", False]], "neg takes the positions"),
        ([N, ["const", 0], ["mod", 0, 1]], "by zero"),
        ([N, ["float", 0], ["bitor", 0, 1]], "bitor takes integers"),
        ([N, ["const", -1], ["pow", 0, 1]], "no negative exponent"),
        ([N, ["const", 10**9], ["pow", 0, 1]], "its exponent is too large"),
        ([N] + [["mul", i, i] for i in range(60)], "its exponent is too large"),
        ([["const", 1 << 5000]], "a number that is too large"),
    ],
)
def test_malformed_json_is_refused(data, text):
    with pytest.raises(ValueError, match=text):
        from_json(data, [Symbol("n")])


def test_pickle_keeps_sharing_and_decides_nothing(env):
    n = env.input_symbol("n", 4, max=9)
    u = data_symbol(min=0, max=2 * n)
    assert n > 2
    state = [n, u, {as_symbol(n): "first"}, env.guards, symbol_of("batch") + 1]
    new_n, new_u, table, (guard,), declared = pickle.loads(pickle.dumps(state))
    symbol = as_symbol(new_n)
    assert symbol is not as_symbol(n)
    assert (symbol.name, symbol.min, symbol.max, symbol.example) == ("n", 0, 9, 4)
    assert table == {symbol: "first"}
    assert as_symbol(new_u).from_data
    assert as_symbol(new_u).max is 2 * new_n
    assert guard.condition is (new_n > 2)
    assert guard.location == env.guards[0].location
    assert declared is symbol_of("batch") + 1
    copied = copy.deepcopy(state)
    assert copied[0] is n
    assert copied[2:4] == state[2:4]
    assert len({*copied[3], *env.guards}) == len(env.guards) == 1


def test_deep_expressions_are_stored():
    def program(x):
        for _ in range(1500):
            x = x * 0.5 + 1
        return x

    x = Symbol("x", "float")
    result = program(sym_of(x))
    assert from_json(json.loads(json.dumps(to_json(result, {x: 0}))), [x]) is result
    new_x, new_result = pickle.loads(pickle.dumps((x, result)))
    assert evaluate(new_result, {new_x: 3.0}) == program(3.0)
