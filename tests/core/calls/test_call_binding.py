"""Arguments bind like Python's."""

import inspect
import itertools
import weakref

import numpy as np
import pytest

import opreg

SIGNATURE = "(int a, int b=2, *, int c, int d=4) -> int[]"


def oracle(a, b=2, *, c, d=4):
    return [a, b, c, d]


def test_every_way_to_call_agrees_with_python(make):
    op = make(SIGNATURE, lambda a, b, *, c, d: [a, b, c, d])
    accepted = 0
    for count, size in itertools.product(range(4), range(5)):
        for names in itertools.permutations("abcde", size):
            args, kwargs = range(10, 10 + count), {name: ord(name) for name in names}
            try:
                expected = oracle(*args, **kwargs)
            except TypeError:
                with pytest.raises(opreg.CallError):
                    op(*args, **kwargs)
            else:
                assert op(*args, **kwargs) == expected
                accepted += 1
    assert accepted > 40


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        ((), {}, "missing arguments 'a', 'c'."),
        ((1,), {}, "missing argument 'c'."),
        ((1, 2, 3), {}, "takes 2 positional arguments, but got 3. Pass 'c', 'd' by keyword."),
        ((1,), {"a": 1}, "got argument 'a' twice."),
        ((1,), {"cc": 1}, "has no argument 'cc'. Did you mean 'c'?"),
        ((1,), {"c": "3"}, "argument 'c' must be an int, but got str '3'."),
    ],
)
def test_a_bad_call_shows_the_schema(make, args, kwargs, problem):
    with pytest.raises(TypeError) as caught:
        make(SIGNATURE, oracle)(*args, **kwargs)
    assert str(caught.value) == f"t::f: {problem}\n  schema: t::f{SIGNATURE}"


def test_names_that_python_reserves(make):
    op = make("(int self, int from, *, int lambda) -> int[]", lambda *a, **k: [*a, k["lambda"]])
    kwargs = {"self": 1, "from": 2, "".join(["lam", "bda"]): 3}
    assert op(**kwargs) == [1, 2, 3]
    assert "runs the CPU kernel" in op.explain(**kwargs)


def test_a_required_argument_after_a_default(make):
    op = make("(int a=1, int b) -> int[]", lambda a, b: [a, b])
    assert op(b=5) == [1, 5]
    assert str(inspect.signature(op)) == "(a=1, b)"


def test_a_kernel_cannot_spoil_a_default_or_the_callers_list(make):
    def kernel(sizes):
        sizes.append(0)
        return len(sizes)

    op, sizes = make("(int[] sizes=[1, 2]) -> int", kernel), [1]
    assert [op(), op(), op(sizes), op._run("CPU", (sizes,), {})] == [3, 3, 2, 2]
    assert sizes == [1]


def test_defaults_are_converted(make):
    signature = '(int[2] p=3, float a=1, ScalarType t=long, Device d="cpu", int r=Mean) -> Any'
    p, a, t, d, r = make(signature, lambda *args: args)()
    assert (p, type(a), t, d, r) == ([3, 3], float, np.int64, opreg.Device("cpu"), 1)


def test_varargs_and_varrets(make):
    op = make("(int a, *, int k=0, ...) -> ...", lambda a, *rest, k: (a, rest, k))
    assert op(1) == (1, (), 0)
    assert op(1, "x", None, k=2) == (1, ("x", None), 2)


def test_more_arguments_than_fit_on_the_stack(make):
    names = [f"x{i}" for i in range(100)]
    op = make(f"({', '.join('Tensor ' + n for n in names)}) -> Tensor", lambda *xs: xs[-1])
    arrays = [np.full(2, i) for i in range(100)]
    for result in (op(*arrays), op(**dict(zip(names, arrays, strict=True)))):
        assert result.tolist() == [99, 99]
        assert not np.shares_memory(result, arrays[-1])


def test_written_optionals_lists_and_self(make):
    def bump(self, xs, out):
        for x in (self, *xs, out):
            if x is not None:
                x += 1

    op = make("(Tensor(a!) self, Tensor(b!)?[] xs, Tensor(c!)? out=None) -> ()", bump)
    a, x = np.zeros(1), np.zeros(1)
    assert op(a, [x, None]) is None
    op(self=a, xs=(), out=x)
    assert (a[0], x[0]) == (2, 2)


def test_bind_and_run_are_the_two_halves_of_a_call(make):
    op = make(SIGNATURE, oracle)
    assert op._bind(np.int8(1), c=3) == ((1, 2), {"c": 3, "d": 4})
    assert op._run("CPU", (1, 2), {"d": 4, "c": 3}) == [1, 2, 3, 4]
    assert op._run("npu", (1, 2), {"c": 3, "d": 4}) is NotImplemented


def test_an_op_is_a_vectorcall_object_with_a_dict_and_weak_references(make):
    op = make("() -> int", lambda: 1)
    op.note = "mine"
    assert vars(op)["note"] == "mine"
    assert weakref.ref(op)() is op
    assert type(op).__flags__ & (1 << 11)  # Py_TPFLAGS_HAVE_VECTORCALL
    assert op.__call__() == 1
