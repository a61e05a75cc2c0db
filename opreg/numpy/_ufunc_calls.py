"""`__array_ufunc__`, a ufunc's options, and the in-place operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, call, define_builtin, needs_grad
from opreg._core.memory.views import root_of
from opreg._core.stack import grad_enabled
from opreg._errors import CallError, ShapeError
from opreg._ops.basics import copy
from opreg.numpy import _direct, _elementwise, _pointwise, _products
from opreg.numpy._conversion import asarray, operand_of
from opreg.numpy._dtypes import BOOL, as_dtype, cast, check_cast
from opreg.numpy._foreign import function_of
from opreg.numpy._index_ops import apart_from
from opreg.numpy._manipulation import broadcast_to
from opreg.numpy._operands import beside
from opreg.numpy._ordinary.memory import ready
from opreg.numpy._outputs import check_fits, check_out, write_out
from opreg.numpy._pointwise import (
    OPS,
    call_op,
    common_shape,
    constants,
    resolve,
    typed,
)
from opreg.numpy._protocols import unsupported

_PRODUCTS = ("matmul", "vecdot", "matvec", "vecmat")
_OPTIONS = frozenset(("out", "where", "dtype", "signature", "casting", "order", "subok"))


def apply(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
    """`ufunc(*inputs, **kwargs)` on Tensors, for any ufunc."""
    if ufunc.signature is not None and ufunc.__name__ in _PRODUCTS:
        options = dict(kwargs or {})
        if type(options.get("out")) is tuple:
            (options["out"],) = options["out"]
        return getattr(_products, ufunc.__name__)(*inputs, **options)
    return function_of(ufunc)(*inputs, **kwargs) if kwargs else function_of(ufunc)(*inputs)


def call_with_options(ufunc: np.ufunc, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """A call that has more than the inputs."""
    name, inputs = ufunc.__name__, args[: ufunc.nin]
    if not ufunc.nin <= len(args) <= ufunc.nargs or (len(args) > ufunc.nin and "out" in options):
        raise CallError(f"{name} takes {ufunc.nin} inputs and at most {ufunc.nout} outputs.")
    for option in options.keys() - _OPTIONS:
        raise unsupported(f"The option `{option}` of {name}")
    out = options.pop("out", None)
    if len(args) > ufunc.nin or out is None or out is ...:
        outs = (*args[ufunc.nin :], *[None] * (ufunc.nargs - len(args)))
    else:
        outs = out if type(out) is tuple else (out,)
    if len(outs) != ufunc.nout:
        raise ShapeError(f"`out` of {name} needs exactly {ufunc.nout} entries.")
    if type(outs[0]) is not Tensor or ufunc.nout > 1:
        inputs, outs, options = ready(outs, (inputs, outs, options))
    simple = ufunc.nout == 1 and "where" not in options
    if simple and _direct.write(ufunc, OPS[ufunc], inputs, outs[0], options):
        return outs[0]
    if options.keys() == {"where"} and _write_masked(ufunc, inputs, outs, options["where"]):
        return outs[0]
    results = _store(ufunc, inputs, outs, options)
    if out is ...:
        results = [asarray(result) for result in results]
    return results[0] if ufunc.nout == 1 else tuple(results)


def _store(
    ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], options: Mapping[str, Any]
) -> list[Any]:
    """The pure op, and then a write for each of `outs` that is not None."""
    casting, mask = options.get("casting", "same_kind"), _mask(options.get("where", True), inputs)
    targets = [out for out in outs if out is not None]
    for out in targets:
        check_out(out)
    for out in targets[1:]:
        check_fits(out.shape, targets[0], broadcast=False)
    if grad_enabled.get() and ufunc not in (np.add, np.subtract):
        inputs = _apart_from(targets, inputs)
    if mask is not None or options.keys() & {"dtype", "signature", "casting"}:
        inputs = _in_loop(ufunc, inputs, options, mask)
    computed = call_op(ufunc, OPS[ufunc], inputs)
    results = [computed] if ufunc.nout == 1 else list(computed)
    for result, out in zip(results, outs, strict=True):
        if out is not None:  # Before any write, so that a failure leaves all as it was.
            check_cast(result.dtype, out.dtype, casting)
            check_fits(result.shape, out, broadcast=True)
    if mask is not None and len(targets) > 1:
        mask = copy(mask, "K")  # The first write might change it.
    return [
        _deliver(result, out, mask, targets, options.get("order"))
        for result, out in zip(results, outs, strict=True)
    ]


def _write_masked(ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], where: Any) -> bool:
    """Calls MASKED_UFUNC if that can stand for the call."""
    name, out, mask = ufunc.__name__, outs[0], _mask(where, inputs)
    if mask is None or len(outs) > 1 or type(out) is not Tensor or vars(np).get(name) is not ufunc:
        return False
    values, types = typed(inputs)
    loop = resolve(ufunc, types)
    if loop[-1] == BOOL or ufunc is np.power:  # These have rules of their own for Python ints.
        return False
    check_out(out)
    check_cast(loop[-1], out.dtype, "same_kind")
    operands = constants(values, loop)
    if resolve(ufunc, [x.dtype for x in operands]) != loop:
        return False
    call(MASKED_UFUNC, out, [beside(out, x) for x in operands], beside(out, mask), name)
    return True


def _masked_abstract(out: Tensor, inputs: list[Tensor], mask: Tensor, name: str) -> None:
    check_fits(common_shape([*inputs, mask]), out, broadcast=True)


def _masked_composite(out: Tensor, inputs: list[Tensor], mask: Tensor, name: str) -> None:
    _store(_named(name), inputs, (out,), {"where": mask})


def _masked_cpu(out: Any, inputs: list[Any], mask: Any, name: str) -> None:
    _named(name)(*inputs, out=out, where=apart_from(out, mask))


def _named(name: str) -> np.ufunc:
    ufunc = vars(np).get(name)
    if not isinstance(ufunc, np.ufunc):
        raise CallError(f"NumPy has no ufunc called {name!r}.")
    return ufunc


# `ufunc(*inputs, out=out, where=mask)`, for which NumPy needs no temporary and the pure form four.
MASKED_UFUNC = define_builtin(
    "opreg::masked_ufunc(Tensor(a!) out, Tensor[] inputs, Tensor mask, str name) -> ()",
    cpu=_masked_cpu,
    abstract=_masked_abstract,
    composite=_masked_composite,
)


def _deliver(result: Tensor, out: Any, mask: Tensor | None, targets: list[Any], order: Any) -> Any:
    if out is not None:
        if mask is not None:
            result = _elementwise.where(mask, cast(result, out.dtype), out)
        return write_out(result, out, "unsafe", broadcast=True)
    if order in ("A", "a"):
        raise unsupported("A ufunc's `order='A'`")
    if targets:  # All outputs have one shape, which a given one may enlarge.
        result = copy(broadcast_to(result, common_shape([result, *targets])), "K")
    if order not in (None, "K", "k") and result.shape:
        result = asarray(result, order=order)
    result._scalar = not result.shape
    return result


def _mask(where: Any, inputs: Sequence[Any]) -> Tensor | None:
    if where is True or where is np.True_:
        return None
    mask = operand_of(where, inputs)
    if isinstance(where, (Tensor, np.ndarray)):
        check_cast(mask.dtype, BOOL, "safe")
    return cast(mask, BOOL)


def _apart_from(targets: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """`inputs` with copies of those that a write would take from the backward pass."""
    if not any(type(x) is Tensor and needs_grad(x) for x in inputs):
        return inputs
    roots = {id(root_of(out)) for out in targets if type(out) is Tensor}
    return [copy(x, "K") if type(x) is Tensor and id(root_of(x)) in roots else x for x in inputs]


def _in_loop(
    ufunc: np.ufunc, inputs: Sequence[Any], options: Mapping[str, Any], mask: Tensor | None
) -> Sequence[Any]:
    """The inputs in the dtypes of the loop that the options choose."""
    values, types = typed(inputs)
    choice = {"casting": options.get("casting", "same_kind")}
    if options.get("dtype") is not None:
        if "signature" in options:
            raise CallError(f"{ufunc.__name__} takes `dtype` or `signature`, but not both.")
        choice["signature"] = (*[None] * ufunc.nin, *[as_dtype(options["dtype"])] * ufunc.nout)
    elif "signature" in options:
        choice["signature"] = options["signature"]
    loop = resolve(ufunc, types, **choice)
    if "signature" in choice:
        values = list(map(cast, constants(values, loop), loop))
    if mask is None:
        return values
    # What the mask leaves out must not warn, fail, or put a NaN into a gradient.
    harmless = 0 if ufunc in (np.arcsin, np.arccos, np.arctanh) else 1 + (ufunc is np.arccosh)
    if not any(type(x) is Tensor for x in values):
        values = constants(values, loop)
    return [
        _elementwise.where(mask, x, np.array(harmless).astype(x.dtype)) if type(x) is Tensor else x
        for x in values
    ]


_pointwise.with_options = call_with_options
