"""custom_op, define, impl, keys, look-up, and the checks at registration."""

import copy
import functools
import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg._core import definitions, registry
from opreg._core.keys import canonical_key


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def test_custom_op_keeps_the_functions_face(ns):
    @opreg.custom_op(f"{ns}::scale", mutates_args=["out"])
    def scaled(out: np.ndarray, factor: float = 2.0) -> None:
        """Scales in place."""
        out *= factor

    x = np.ones(1)
    scaled(x)
    assert x[0] == 2
    assert str(scaled.schema) == f"{ns}::scale(Tensor(a!) out, float factor=2.0) -> ()"
    assert (scaled.name, scaled.__name__) == (f"{ns}::scale", "scaled")
    assert scaled.__doc__ == "Scales in place."
    assert inspect.signature(scaled) == inspect.signature(scaled.kernel("cpu"))
    assert scaled.original is copy.deepcopy(scaled) is copy.copy(scaled) is scaled


def ellipsis(x): ...


def only_pass(x):
    pass


def docstring(x):
    """Only this."""


@pytest.mark.parametrize("body", [ellipsis, only_pass, docstring])
def test_an_empty_body_only_declares(ns, body):
    op = opreg.custom_op(f"{ns}::f(int x) -> int")(body)
    with pytest.raises(opreg.MissingKernelError, match=f"{ns}::f"):
        op(1)
    with pytest.raises(opreg.MissingKernelError, match="nothing registered for CPU"):
        op.kernel("CPU")
    assert op.impl("CPU")(abs) is abs
    assert op(-1) == 1


@pytest.mark.parametrize(
    ("signature", "declared", "effectful"),
    [
        ("(Tensor x) -> Tensor", False, False),
        ("(Tensor x) -> Tensor", True, True),
        ("(Tensor x) -> ()", False, True),
        ("(Tensor! x) -> ()", False, False),
        ("(Tensor x, Generator? rng=None) -> Tensor", False, True),
    ],
)
def test_effects(ns, signature, declared, effectful):
    assert opreg.define(f"{ns}::f{signature}", effectful=declared).effectful is effectful


def test_look_up_and_overloads(ns):
    namespace = getattr(opreg.ops, ns)
    out = opreg.define(f"{ns}::foo.out(Tensor x, Tensor! out) -> ()")
    assert namespace.foo.out is out
    with pytest.raises(opreg.CallError, match=r"never chooses an overload. Call one of \.out"):
        namespace.foo(np.ones(1))
    foo = opreg.define(f"{ns}::foo(Tensor x) -> Tensor")
    assert namespace.foo is namespace.foo.default is opreg.ops[f"{ns}::foo"] is foo
    assert namespace.foo.out is opreg.ops[f"{ns}::foo.out"] is out
    assert (foo.name, out.name, dir(namespace)) == (f"{ns}::foo", f"{ns}::foo.out", ["foo"])
    assert ns in dir(opreg.ops)
    assert foo.name in opreg.ops
    with pytest.raises(opreg.UnknownOpError, match=f"Did you mean '{ns}::foo'"):
        namespace.fooo  # noqa: B018
    with pytest.raises(opreg.UnknownOpError, match=r"or overload 'outt'. Its .*: out"):
        foo.outt  # noqa: B018
    with pytest.raises(LookupError):
        opreg.ops[3]
    assert opreg.define(f"{ns}::foo._fast() -> ()") is foo._fast


def test_a_duplicate_shows_both_places_and_changes_nothing(ns):
    op, first = opreg.define(f"{ns}::f() -> int"), here()
    with pytest.raises(opreg.DuplicateRegistrationError) as caught:
        opreg.custom_op(f"{ns}::f() -> int")(lambda: 2)
    assert str(caught.value) == (
        f"{ns}::f is already defined.\n  first:  {first}\n  second: {here(-2)}\n"
        "Rename one, or pass override=True to replace the first."
    )
    op.impl("CPU")(lambda: 1)
    first, epoch = here(-1), registry.epoch()
    with pytest.raises(opreg.DuplicateRegistrationError) as caught:
        opreg.impl(op.name, "cpu")(lambda: 2)
    assert str(caught.value) == (
        f"{ns}::f already has an impl for CPU.\n  first:  {first}\n  second: {here(-2)}\n"
        "Remove one, or pass override=True to replace the first."
    )
    assert (op(), registry.epoch()) == (1, epoch)


@pytest.mark.parametrize("key", ["META", "Fake"])
def test_meta_and_fake_are_the_abstract_key(ns, key):
    op = opreg.define(f"{ns}::f(Tensor x) -> Tensor")
    assert op.impl_abstract(np.empty_like) is op.kernel(key) is np.empty_like
    with pytest.raises(opreg.DuplicateRegistrationError):
        opreg.impl_abstract(op.name)(np.empty_like)


def test_an_override_with_the_same_schema_keeps_the_op(ns):
    op = opreg.custom_op(f"{ns}::f() -> int")(lambda: 1)
    cuda = op.impl("CUDA")(lambda: 3)
    op._cache["derived"], epoch = 1, registry.epoch()
    assert opreg.custom_op(f"{ns}::f() -> int", override=True)(lambda: 2) is op
    assert "derived" not in op._cache
    assert registry.epoch() > epoch
    assert (op(), op.kernel("CUDA")) == (2, cuda)
    opreg.custom_op(f"{ns}::f() -> int", key="Composite", override=True)(lambda: 4)
    assert sorted(op._impls) == ["CUDA", "Composite"]


def test_an_override_with_another_schema_retires_the_op(ns):
    old = opreg.custom_op(f"{ns}::f() -> int")(lambda: 1)
    new = opreg.custom_op(f"{ns}::f(int n) -> int", override=True)(lambda n: n)
    assert opreg.ops[old.name] is new
    for use in (old, lambda: old.impl("CUDA")(lambda: 1)):
        with pytest.raises(opreg.OpregError, match=re.escape(f"was defined anew at {here(-3)}")):
            use()


def test_overriding_again_and_again_keeps_nothing_old(ns):
    for i in range(20):
        op = opreg.custom_op(f"{ns}::f() -> int", override=True)(lambda: 0)
        op.impl("CPU", override=True)(lambda i=i: i)
    assert (op(), len(op._records), len(registry.DEFINITIONS[op.name])) == (19, 2, 1)


def test_an_impl_may_come_before_its_op(ns):
    opreg.impl(f"{ns}::f.out", "CPU")(lambda n: n + 1)
    with pytest.raises(opreg.DuplicateRegistrationError):
        opreg.impl(f"{ns}::f.out", "CPU")(lambda n: n + 2)
    with pytest.raises(opreg.DuplicateRegistrationError, match=re.escape(f"first:  {here(-3)}")):
        opreg.custom_op(f"{ns}::f.out(int n) -> int")(lambda n: n + 3)
    assert f"{ns}::f.out" not in opreg.ops
    assert opreg.define(f"{ns}::f.out(int n) -> int")(0) == 1


def test_an_early_override_beats_the_body(ns):
    opreg.impl(f"{ns}::f", "CPU", override=True)(lambda: 1)
    assert opreg.custom_op(f"{ns}::f() -> int")(lambda: 2)() == 1


def test_an_early_impl_is_checked_when_the_op_arrives(ns):
    opreg.impl(f"{ns}::f", "CPU")(lambda: 1)
    with pytest.raises(opreg.RegistrationError, match=f"(?s)'n'.*{re.escape(here(-1))}"):
        opreg.define(f"{ns}::f(int n) -> int")
    assert f"{ns}::f" not in opreg.ops
    opreg.impl(f"{ns}::f", "CPU", override=True)(lambda n: n)
    assert opreg.define(f"{ns}::f(int n) -> int")(5) == 5


def test_an_abstract_impl_that_lacks_an_argument(ns):
    op = opreg.define(f"{ns}::f(Tensor x, int n) -> Tensor")
    with pytest.raises(opreg.RegistrationError) as caught:
        op.impl_abstract(lambda x: x)
    assert str(caught.value) == (
        f"{ns}::f: the Abstract impl has no positional parameter for 'n'. It gets every argument "
        f"of the schema: (x, n).\n  schema: {op.schema}\n  impl:   {here(-3)}"
    )
    assert not op._impls


def passes_on(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


def generator(x, n, k):
    yield


@pytest.mark.parametrize(
    ("fn", "problem"),
    [
        (lambda a, b, k: 0, None),
        (lambda x, n, /, *, k, debug=False: 0, None),
        (lambda *args, **kwargs: 0, None),
        (lambda x, n, extra=1, k=2: 0, None),
        (functools.partial(lambda scale, x, n, k: 0, 2), None),
        (passes_on(lambda x, n, k: 0), None),
        (lambda n, k: 0, "no keyword parameter for 'k'"),
        (lambda n, *, k: 0, "no positional parameter for 'x'"),
        (lambda x, *, n, k: 0, "no positional parameter for 'n'"),
        (passes_on(lambda x: 0), "no positional parameter for 'n'"),
        (lambda x, n: 0, "no keyword parameter for 'k'"),
        (lambda x, n, k, /: 0, "no keyword parameter for 'k'"),
        (lambda x, n, k, extra: 0, "needs 'extra'"),
        (lambda n, x, k: 0, "in another order"),
        (generator, "not a generator"),
        (3, "must be callable, but got int 3"),
    ],
)
def test_parameters_must_fit(ns, fn, problem):
    op = opreg.define(f"{ns}::f(Tensor x, int n=1, *, int k=2) -> int")
    if problem is None:
        op.impl("CPU")(fn)
        assert op(np.ones(1)) == 0
    else:
        for options, kernel in (({}, fn), ({"when": fn}, lambda x, n, k: 0)):
            with pytest.raises(opreg.RegistrationError, match=problem):
                op.impl("CPU", **options)(kernel)
        assert not op._impls


@pytest.mark.parametrize(
    ("signature", "outputs"),
    [
        ("(Tensor x) -> Tensor", 1),
        ("(Tensor(a!) x) -> Tensor(a!)", 1),
        ("(Tensor(a!) x) -> Tensor(a)", 2),
        ("(Tensor(a!)[] xs, Tensor(b!)? y) -> (Tensor, int)", 4),
    ],
)
def test_a_backward_takes_a_gradient_for_each_output(ns, signature, outputs):
    def backward(count):
        return eval(f"lambda ctx, {', '.join(f'g{i}' for i in range(count))}: None")

    op = opreg.define(f"{ns}::f{signature}")
    for count in (outputs - 1, outputs + 1):
        with pytest.raises(opreg.RegistrationError, match="ctx and one gradient for each"):
            op.impl("Autograd")(backward(count))
    with pytest.raises(opreg.RegistrationError, match=f"output {outputs}, but the op has"):
        op.impl("Autograd", saves=[outputs])(backward(outputs))
    op.impl("Autograd", saves=iter([outputs - 1]))(backward(outputs))
    assert op._impl("Autograd").saves == (outputs - 1,)


@pytest.mark.parametrize(
    ("key", "options", "problem"),
    [
        ("Autograd", {"saves": ["inputs"]}, "not an argument. Did you mean 'input'?"),
        ("Autograd", {"saves": "input"}, "lists argument names and output positions"),
        ("Autograd", {"saves": [True]}, "but got bool True"),
        ("Autograd", {"saves": [-1]}, "numbered from 0"),
        ("CPU", {"saves": []}, "`saves` is for an Autograd impl"),
        ("Composite", {"contiguous": True}, "`contiguous` is for a device's kernel"),
        ("Abstract", {"when": bool}, "`when` is for a device's kernel"),
        ("CPU", {"when": True}, "`when` must be callable"),
        (print, {}, "impl is a decorator"),
        ("cuda:0", {}, "with no index"),
        (None, {}, "a key is a str"),
    ],
)
def test_bad_options(ns, key, options, problem):
    op = opreg.define(f"{ns}::f(Tensor input) -> Tensor")
    with pytest.raises(opreg.RegistrationError, match=f"^{ns}::f: .*{re.escape(problem)}"):
        op.impl(key, **options)(lambda *args: None)


def test_slips_with_the_decorators(ns):
    for slip in (
        lambda: opreg.custom_op(ellipsis),
        lambda: opreg.custom_op(None),
        lambda: opreg.custom_op(f"{ns}::f(Tensor x) -> ()", mutates_args=["x"]),
        lambda: opreg.custom_op(f"{ns}::f(Tensor x, int n) -> Tensor")(lambda x: x),
        lambda: opreg.impl("f", "CPU"),
        lambda: opreg.impl_abstract(ellipsis),
        lambda: opreg.Library("my.lib"),
    ):
        with pytest.raises(opreg.OpregError):
            slip()
    assert f"{ns}::f" not in opreg.ops


@pytest.mark.parametrize(
    "name", ["npu", "xpu", "gpu", "tpu", "ipu", "hpu", "mps", "metal", "mtia", "musa", "cuda2"]
)
def test_device_names_are_keys(name):
    assert canonical_key(name.upper()) == name


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        *[("cdua", "CUDA"), ("cud", "CUDA"), ("cudaa", "CUDA"), ("cup", "CPU"), ("mtea", "Meta")],
        *[("autgrad", "Autograd"), ("AutogradCPU", "Autograd"), ("abstarct", "Abstract")],
        *[("composit", "Composite"), ("CompositeImplicitAutograd", "Composite")],
        *[("vamp", "Vmap"), ("FuncTorchBatched", "Vmap"), ("jpv", "JVP"), ("vjp", "Autograd")],
    ],
)
def test_slips_in_keys(slip, meant):
    with pytest.raises(opreg.RegistrationError, match=f"Did you mean '{meant}'"):
        canonical_key(slip)


@pytest.mark.parametrize(
    ("key", "wanted"), [("vmap", r"\(ctx, x, by, \*, n\)"), ("jvp", r"\(ctx, d_x, d_by\)")]
)
def test_an_impl_for_a_transform_must_fit_and_is_no_device(ns, key, wanted):
    op = opreg.define(f"{ns}::f(Tensor x, Tensor[] by, *, int n) -> Tensor")
    with pytest.raises(opreg.RegistrationError, match=wanted):
        op.impl(key)(lambda x: x)
    with pytest.raises(opreg.OpregError, match="not a device"):
        opreg.Device(key)


def test_threads_that_race_for_names_have_one_winner_each(ns):
    def work(thread):
        won = []
        for i in range(50):
            opreg.impl(f"{ns}::f{i}", f"device{thread}")(lambda: 0)
            try:
                opreg.custom_op(f"{ns}::f{i}() -> int")(lambda: thread)
                won.append((i, thread))
            except opreg.DuplicateRegistrationError:
                opreg.ops[f"{ns}::f{i}"]()
        return won

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            winners = sorted(pair for won in pool.map(work, range(8)) for pair in won)
    finally:
        sys.setswitchinterval(interval)
    assert winners == [(i, opreg.ops[f"{ns}::f{i}"]()) for i in range(50)]
    assert all(len(opreg.ops[f"{ns}::f{i}"]._impls) == 9 for i in range(50))


def test_a_built_in_takes_vendors_kernels_like_any_op(ns):
    early = opreg.impl(f"{ns}::sin", "npu")(lambda x: x)
    op = definitions.define_builtin(
        f"{ns}::sin(Tensor x) -> Tensor", cpu=np.sin, abstract=docstring
    )
    try:
        assert (op(np.zeros(1)), op.kernel("npu")) == (0, early)
        assert op._location == f"{__file__}:{docstring.__code__.co_firstlineno}"
        with pytest.raises(opreg.DuplicateRegistrationError):
            op.impl("CPU")(np.cos)
    finally:
        registry.remove_definitions(op.name, None)
