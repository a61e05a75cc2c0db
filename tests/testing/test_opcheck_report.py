"""What `opcheck` takes, and what its report says."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import opreg
from tests.testing.samples import BINARY, UNARY, demand, like, normal

V = normal(8)


def test_the_report_says_what_was_tried_and_what_could_not_be(make):
    op = make(
        UNARY,
        lambda x: demand(x.size % 2 == 0) or x + 1,
        like,
        variants=[(lambda x: x.ndim == 9, lambda x: x + 1)],
        npu=lambda x: x,
    )
    report = opreg.opcheck(op, (V,), skip="reuse")
    tried, _, rest = str(report).partition("Could not be tried:\n")
    assert tried.startswith(f"{op.name} passed opcheck.\nTried:\n")
    for label in ("the example", "size 8 as 16", "size 8 as 0", "strided", "offset", "zeros"):
        assert label in tried
    assert "size 8 as 9" not in tried
    assert "rejected size 8 as 9; size 8 as 67; size 8 as 7; size 8 as 1 (ValueError: this" in rest
    assert "the npu kernel: no backend serves that device" in rest
    assert "no derived input reaches it" in rest
    assert "gradients: the op has no Autograd impl" in rest
    assert rest.endswith("Skipped:\n  reuse")
    assert report == opreg.opcheck(op.name, [], {"x": V}, skip=["reuse"])


def test_a_missing_abstract_impl_is_no_fault(make):
    assert "no Abstract impl" in str(opreg.opcheck(make(UNARY, lambda x: x + 1), (V,)))


def test_tensors_that_need_a_gradient_choose_the_arguments_to_check(make):
    op = make(BINARY, lambda x, y: x * y, backward=lambda ctx, g: (g * ctx.inputs.y, None))
    x = opreg.tensor(V, requires_grad=True)
    with opreg.no_grad():
        assert "finite differences for 'x'" in str(opreg.opcheck(op, (x, opreg.tensor(V))))
    assert x.grad is None
    with pytest.raises(opreg.OpCheckError, match="gradient for argument 'y'"):
        opreg.opcheck(op, (V, V))


def test_a_written_tensor_is_left_as_it_was(make):
    x = opreg.tensor(V)
    opreg.opcheck(make("(Tensor(a!) x) -> ()", lambda x: x.fill(0)), (x,))
    np.testing.assert_array_equal(x.numpy(), V)


def test_modes_see_nothing_and_the_allocator_is_restored(make):
    class Refusing(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            raise AssertionError(op.name)

    with Refusing():
        opreg.opcheck(make(UNARY, Composite=lambda x: x + 1), (V,))
    assert get_handler_name() == "default_allocator"


def test_an_example_that_the_kernel_rejects_raises_the_kernels_error(make):
    with pytest.raises(ValueError, match="does not take that input") as raised:
        opreg.opcheck(make(UNARY, lambda x: demand(False)), (V,))
    assert "needs an example" in raised.value.__notes__[0]


def test_bad_calls(make):
    op = make(UNARY, lambda x: x + 1, like)
    for error, words, call in [
        (opreg.CallError, "takes an op", lambda: opreg.opcheck(np.sin, (V,))),
        (opreg.UnknownOpError, "no::such", lambda: opreg.opcheck("no::such", (V,))),
        (opreg.CallError, r"as in \(x,\)", lambda: opreg.opcheck(op, V)),
        (opreg.CallError, "kwargs is a dict", lambda: opreg.opcheck(op, (V,), [])),
        (opreg.CallError, "'x'", lambda: opreg.opcheck(op, ())),
        (opreg.CallError, "real data", lambda: opreg.opcheck(op, (opreg.abstract(3, "f4"),))),
        (opreg.CallError, "objects", lambda: opreg.opcheck(op, (V.astype(object),))),
        (
            opreg.CallError,
            "Did you mean 'gradient'",
            lambda: opreg.opcheck(op, (V,), skip=["gradients"]),
        ),
        (
            opreg.CallError,
            "outside the capture",
            lambda: opreg.capture(lambda x: opreg.opcheck(op, (x,)))(V),
        ),
        (
            opreg.MissingKernelError,
            "nothing to run.*npu",
            lambda: opreg.opcheck(make(UNARY, npu=like), (V,)),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_checks_in_two_threads_leave_the_warning_filters_as_they_were(make):
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def first(x):
        if not first_began.is_set():
            first_began.set()
            second_began.wait(0.3)
        return x + 1

    def second(x):
        second_began.set()
        first_ended.wait(10)
        return x + 1

    ops = [make("(Tensor x) -> Tensor", kernel) for kernel in (first, second)]
    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(opreg.opcheck, ops[0], (np.ones(2),))
        first_began.wait(10)
        late = pool.submit(opreg.opcheck, ops[1], (np.ones(2),))
        early.result()
        first_ended.set()
        late.result()
    assert warnings.filters == before
