"""Odd but ordinary Python neither crashes the call path nor leaks."""

import contextlib
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import opreg
from opreg import _C
from opreg._core.definitions import make_op


def test_a_list_that_holds_itself(received):
    loop = []
    loop.append(loop)
    for type in ("int[]", "Tensor[][][]", "int", "Tensor", "(int[], int)"):
        with pytest.raises(opreg.CallError):
            received(type, loop)
    assert received("Any", loop) is loop


def test_containers_that_change_while_they_are_checked(received):
    class Clears:
        def __init__(self, container):
            self.container = container

        def __index__(self):
            self.container.clear()
            return 1

    items = []
    items += [Clears(items), *range(1000, 1100)]
    assert received("int[]", items) == [1, *range(1000, 1100)]
    table = {}
    table |= {"a": Clears(table), "b": 1000}
    assert received("Dict(str, int)", table) == {"a": 1, "b": 1000}


def test_values_whose_methods_fail(received):
    class Broken:
        def __getattr__(self, name):
            raise AttributeError(name)

        def __repr__(self):
            raise RuntimeError

        def __dlpack_device__(self):
            return "nonsense"

    class Lying(list):
        def __len__(self):
            return 10**6

        def __iter__(self):
            raise RuntimeError

    for type in ("Tensor", "int", "float", "ScalarType", "Device", "int[2]"):
        with pytest.raises(opreg.CallError, match="a Broken"):
            received(type, Broken())
    assert received("int[]", Lying([1, 2])) == [1, 2]


def test_a_kernel_that_reshapes_and_frees_its_arguments(make):
    def kernel(xs):
        view = xs[0][:1]
        xs[0].shape = (2, 2)
        xs.clear()
        return view

    assert make("(Tensor[] xs) -> Tensor", kernel)([np.arange(4)]).tolist() == [0]


def test_a_kernel_that_replaces_itself(lib):
    op = lib.define("f() -> int")

    class Once:
        def __call__(self):
            op.impl("CPU", override=True)(lambda: 2)
            gc.collect()
            return 1

    op.impl("CPU")(Once())
    assert [op(), op()] == [1, 2]


def test_a_predicate_that_removes_its_op():
    lib = opreg.Library("t")
    op = lib.define("f() -> int")
    lib.impl(op, "CPU")(lambda: 1)
    lib.impl(op, "CPU", when=lambda: lib.close())(lambda: 2)
    assert op() == 1
    with pytest.raises(opreg.MissingKernelError, match="t::f was removed when its Library closed"):
        op()


def test_endless_recursion(lib):
    op = lib.define("f(Tensor x) -> Tensor")
    for kernel in (op, lambda x: op(x)):
        lib.impl(op, "CPU", override=True)(kernel)
        with pytest.raises(RecursionError):
            op(np.ones(1))


@pytest.mark.parametrize("cls", [opreg.Op, _C.OpBase])
def test_an_op_that_was_never_initialised(cls):
    op = cls.__new__(cls)
    for call in (op, op._bind, lambda: op._run("CPU", (), {})):
        with pytest.raises(opreg.CallError, match="has no schema"):
            call()
    assert "Op" in repr(op) or "no schema" in repr(op)


def test_the_private_entry_points_check_their_arguments(make):
    op = make("(Tensor[] xs, *, int k) -> ()", lambda xs, k: None)
    for args in [(), ("CPU", [], {}), ("CPU", (), {}), ("CPU", ([],), {1: 1}), ("CPU", (1,), {})]:
        with pytest.raises(TypeError):
            op._run(*args)
    with pytest.raises(TypeError):
        op._set_kernels({"CPU": [1]}, False)


def test_an_op_in_a_cycle_with_its_kernel_is_collected():
    def build():
        op = make_op(opreg.parse_schema("t::f() -> Any"), impls={"CPU": lambda: op})
        assert op() is op
        return weakref.ref(op)

    reference = build()
    gc.collect()
    assert reference() is None


def test_a_removed_op_is_collected():
    with opreg.Library("t") as lib:
        reference = weakref.ref(lib.define("f() -> int"))
        lib.impl("f", "CPU")(lambda: 1)
    gc.collect()
    assert reference() is None


def test_reference_counts_and_memory_stay_flat(lib):
    x, y, sub = np.ones((2, 2)), np.ones((2, 2)), np.ones((2, 2)).view(np.recarray)
    big, text, device = 10**12, "".join("ab"), opreg.Device("cpu")
    replies = {
        "good": lambda out: (out, [y, y[0], np.float32(1)], big),
        "count": lambda out: (out,),
        "type": lambda out: (out, [y, text], big),
        "alias": lambda out: (y, [], big),
        "raise": lambda out: 1 / 0,
    }

    def kernel(out, xs, reply, sizes, table, *, n, device):
        return replies[reply](out)

    op = lib.define(
        "f(Tensor(a!) out, Tensor?[] xs, str reply, int[2] sizes=1, Dict(str, int)? table=None, "
        "*, int n=1, Device? device=None) -> (Tensor(a!), Tensor[], int)"
    )
    lib.impl(op, "CPU")(kernel)
    lib.impl(op, "CPU", when=lambda *args, n, device: n == big, contiguous=True)(kernel)

    def calls():
        for reply in replies:
            for call in (
                lambda r: op(x, [y, None, np.int8(1)] * 10, r, table={text: big}, device=device),
                lambda r: op(x.T, [y.T], r, big, n=big),
                lambda r: op(sub, [], r, n=np.int8(1), device="cpu"),
                lambda r: op(x, [y, text], r),
                lambda r: op(x, [y], r, table={text: text}),
                lambda r: op(x, [y], r, unknown=y),
                lambda r: op._run("CPU", *op._bind(x, [y], r, n=big)),
            ):
                with contextlib.suppress(opreg.OpregError, ZeroDivisionError):
                    call(reply)

    def counts():
        # Python's bounded attribute cache slowly fills with names that NumPy makes.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        gc.collect()
        watched = (x, y, sub, big, text, device, op, kernel, x.dtype, op.schema.arguments[0].type)
        return [sys.getrefcount(value) for value in watched]

    tracemalloc.start()
    try:
        for _ in range(5):
            calls()
        before, memory = counts(), tracemalloc.get_traced_memory()[0]
        for _ in range(100):
            calls()
        assert counts() == before
        # The smallest leak, one object in one of the 35 calls, would be 16 bytes a round.
        assert tracemalloc.get_traced_memory()[0] - memory < 100 * 16
    finally:
        tracemalloc.stop()
