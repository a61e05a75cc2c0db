"""Turns a ufunc into an op, and into the function that calls that op.

The op takes only Tensors, broadcasts and promotes as the ufunc does, and has the ufunc itself as
its CPU kernel. Python's numbers become 0-d constants of the dtype that NumPy would give them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, TypeAlias

import numpy as np

from opreg._core import Op, Tensor, abstract_tensor, as_scalar, call, define_builtin
from opreg._errors import CallError, RangeError, ShapeError
from opreg._ops.basics import scalar
from opreg._ops.pointwise import Pointwise, Rule, autograd_options, kind
from opreg._ops.shapes import broadcast_shapes
from opreg._ops.views import broadcast
from opreg._symbolic import Sym, SymInt, same_shape
from opreg.numpy import _direct
from opreg.numpy._conversion import is_operand, operand_of
from opreg.numpy._creation import full_like
from opreg.numpy._dtypes import NUMBERS, as_dtype, cast, device_among, number
from opreg.numpy._placement import gathered

DType: TypeAlias = np.dtype[Any]
Function: TypeAlias = Callable[..., Any]

# Set by `_ufunc_calls`: `out=` and `where=` are made of the ops that this module defines.
with_options: Any = None
# For a call with only inputs, which needs none of the handling of options.
LEAN_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {}
OPS: dict[np.ufunc, Op] = {}
# The function for each ufunc. It takes the ufunc's own arguments.
FUNCTIONS: dict[np.ufunc, Function] = {}

COMPARISONS = frozenset(
    (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
)

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_loops: dict[tuple[Any, ...], tuple[DType, ...]] = {}


def resolve(ufunc: np.ufunc, types: Sequence[Any], **options: Any) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy picks, inputs first. A weak number's type is its class."""
    try:
        loop = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), **options)
    except (TypeError, ValueError) as error:
        given = ", ".join(getattr(each, "__name__", None) or str(each) for each in types)
        ours = CallError if isinstance(error, TypeError) else ShapeError
        raise ours(f"{ufunc.__name__} cannot take ({given}): {error}") from None
    if loop[0].kind == "O" and all(each is int for each in types):  # Compared as Python objects.
        return resolve(ufunc, [_INT64] * len(types), **options)
    return tuple(map(as_dtype, loop))


def loop_of(key: tuple[Any, ...]) -> tuple[DType, ...]:
    """`resolve` for `(ufunc, *types)`, remembered."""
    loop = _loops.get(key)
    if loop is None:
        loop = _loops[key] = resolve(key[0], key[1:])
    return loop


def common_shape(operands: Sequence[Any]) -> Any:
    shape = operands[0].shape
    for operand in operands[1:]:
        other = operand.shape
        if other and other is not shape:
            shape = broadcast_shapes(shape, other) if shape else other
    return shape


def run(primitive: Pointwise, *operands: Any) -> Tensor:
    """Calls a primitive on operands of one dtype, after broadcasting them."""
    shape = common_shape(operands)
    whole = [x if same_shape(x.shape, shape) else broadcast(x, shape) for x in operands]
    result: Tensor = call(primitive.op, *whole)
    return result


def call_op(ufunc: np.ufunc, op: Op, inputs: Sequence[Any]) -> Any:
    """`ufunc(*inputs)` as a call of its op."""
    for value in inputs:
        if type(value) is not Tensor:
            return _call_with_numbers(ufunc, op, inputs)
    result = call(op, *(inputs if len(inputs) == 1 else gathered(inputs)))
    return as_scalar(result) if type(result) is Tensor else tuple(map(as_scalar, result))


def typed(inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The inputs as Tensors and numbers, and what `resolve` needs to know of each."""
    values = [
        x if type(x) is Tensor or type(x) in NUMBERS else operand_of(x, inputs) for x in inputs
    ]
    return values, [x.dtype if type(x) is Tensor else NUMBERS[type(x)] for x in values]


def constants(values: Sequence[Any], loop: Sequence[DType]) -> list[Tensor]:
    """`values` with each number as a 0-d Tensor of its dtype in `loop`."""
    return [
        x
        if type(x) is Tensor
        else scalar(x, dtype, device_among(values))
        if isinstance(x, Sym)
        else number(x, dtype)
        for x, dtype in zip(values, loop, strict=False)
    ]


def _call_with_numbers(ufunc: np.ufunc, op: Op, inputs: Sequence[Any]) -> Any:
    values, types = typed(inputs)
    loop = loop_of((ufunc, *types))
    if ufunc in COMPARISONS and loop[0].kind in "iu":
        return _compare_integers(ufunc, op, values, loop)
    if ufunc is np.power and loop[1].kind == "i" and type(values[1]) is int and values[1] < 0:
        raise ShapeError("Integers to negative integer powers are not allowed. Use a float.")
    operands = constants(values, loop)
    if loop_of((ufunc, *[x.dtype for x in operands])) != loop:  # A number is no longer weak.
        operands = list(map(cast, operands, loop))
    return call_op(ufunc, op, operands)


def _compare_integers(ufunc: np.ufunc, op: Op, values: list[Any], loop: Sequence[DType]) -> Any:
    """A Python int compares exactly, even where the array's dtype cannot hold it."""
    dtypes = [
        _INT64 if type(x) is SymInt else dtype for x, dtype in zip(values, loop, strict=False)
    ]
    try:
        return call_op(ufunc, op, constants(values, dtypes))
    except RangeError:
        arrays = [x for x in values if type(x) is Tensor and x.dtype.kind in "iu"]
        if not arrays:
            raise
    # All of the array is on the same side of that number as 0 is.
    answer = bool(ufunc(*[0 if type(x) is Tensor else x for x in values]))
    result = full_like(arrays[0], answer, dtype=np.bool_)
    result._scalar = not result.shape
    return result


def _abstract(ufunc: np.ufunc) -> Function:
    outputs = ufunc.nout

    def abstract(*operands: Tensor) -> Any:
        loop = loop_of((ufunc, *[x.dtype for x in operands]))
        shape, device = common_shape(operands), device_among(operands)
        if outputs == 1:
            return abstract_tensor(shape, loop[-1], device)
        return tuple(abstract_tensor(shape, dtype, device) for dtype in loop[-outputs:])

    # The two common cases are written out, as they are much of the cost of a capture.
    def unary(x: Tensor) -> Tensor:
        return abstract_tensor(x.shape, loop_of((ufunc, x.dtype))[1], x._device)

    def binary(x: Tensor, y: Tensor) -> Tensor:
        dtype, shape, other = loop_of((ufunc, x.dtype, y.dtype))[2], x.shape, y.shape
        if other and (len(other) != len(shape) or not all(map(is_, shape, other))):
            shape = broadcast_shapes(shape, other)
        return abstract_tensor(shape, dtype, x._device)

    special: dict[tuple[int, int], Function] = {(1, 1): unary, (2, 1): binary}
    return special.get((ufunc.nin, outputs), abstract)


def _composite(ufunc: np.ufunc, body: Function, widen: bool) -> Function:
    def working(dtype: DType) -> DType:
        return _FLOAT32 if widen and dtype.itemsize < 4 and kind(dtype) == "f" else dtype

    def composite(*operands: Tensor) -> Any:
        loop = loop_of((ufunc, *[x.dtype for x in operands]))
        if any(x.dtype.kind == "c" for x in operands):
            return NotImplemented
        pairs = zip(operands, loop, strict=False)
        result = body(*[cast(cast(x, dtype), working(dtype)) for x, dtype in pairs])
        if result is NotImplemented:
            return result
        if ufunc.nout == 1:
            return cast(result, loop[-1])
        return tuple(map(cast, result, loop[ufunc.nin :]))

    return composite


def _binary_call(ufunc: np.ufunc, op: Op) -> Function:
    def deferring(x: Any, y: Any) -> Any:
        # An operand of an unknown type gets its turn, as both Python's and NumPy's protocol ask.
        return call_op(ufunc, op, (x, y)) if is_operand(x) and is_operand(y) else NotImplemented

    def common(x: Any, y: Any) -> Any:
        """Two Tensors, or a floating one and a Python number, without the general case's lists."""
        if type(x) is not Tensor or type(y) is not Tensor:
            tensor, value = (x, y) if type(x) is Tensor else (y, x)
            if type(tensor) is not Tensor or type(value) not in (float, int):
                return deferring(x, y)
            dtype = tensor.dtype
            loop = loop_of((ufunc, dtype, type(y)) if tensor is x else (ufunc, type(x), dtype))
            if dtype.kind != "f" or not loop[0] is loop[1] is dtype:
                return deferring(x, y)
            x, y = (x, number(y, dtype)) if tensor is x else (number(x, dtype), y)
        elif x._device is not y._device:
            x, y = gathered((x, y))
        return as_scalar(call(op, x, y))

    return _direct.binary(ufunc, op, common) if ufunc.nout == 1 else deferring


def _function(ufunc: np.ufunc, op: Op) -> Function:
    """The public function. That for NumPy's protocol and the operators goes into `LEAN_UFUNCS`."""

    def general(*args: Any, **options: Any) -> Any:
        if len(options) == ufunc.nout == 1 and len(args) == ufunc.nin:
            out = options.get("out")
            out = out[0] if type(out) is tuple and len(out) == 1 else out
            if _direct.write(ufunc, op, args, out, {}):
                return out
        if options or len(args) != ufunc.nin:
            return with_options(ufunc, args, options)
        return call_op(ufunc, op, args)

    def unary(x: Any, /, *out: Any, **options: Any) -> Any:
        return general(x, *out, **options) if out or options else lean(x)

    def binary(x1: Any, x2: Any, /, *out: Any, **options: Any) -> Any:
        result = NotImplemented if out or options else lean(x1, x2)
        return general(x1, x2, *out, **options) if result is NotImplemented else result

    function: Function = general
    if (ufunc.nin, ufunc.nout) == (1, 1):
        lean = LEAN_UFUNCS[ufunc] = _direct.unary(ufunc, op, lambda x: call_op(ufunc, op, (x,)))
        function = unary
    elif ufunc.nin == 2:
        lean = _binary_call(ufunc, op)
        function, LEAN_UFUNCS[ufunc] = binary, lean
    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__module__ = "opreg.numpy"
    function.__doc__ = f"NumPy's ufunc `{ufunc.__name__}`, with its options, on Tensors."
    return function


def define(ufunc: np.ufunc, name: str, names: Sequence[str], **impls: Any) -> Function:
    """Defines the op `name` for a ufunc, and gives the function that calls it."""
    arguments = ", ".join(f"Tensor {each}" for each in names)
    returns = "Tensor" if ufunc.nout == 1 else f"({', '.join(['Tensor'] * ufunc.nout)})"
    schema = f"{name}({arguments}) -> {returns}"
    op = OPS[ufunc] = define_builtin(
        schema, cpu=ufunc, abstract=_abstract(ufunc), elementwise=True, layout="K", **impls
    )
    if all(set(loop[-ufunc.nout :]).isdisjoint("efdgFDG") for loop in ufunc.types):
        op._nondifferentiable = True  # So the tape need not open the Composite.
    function = FUNCTIONS[ufunc] = _function(ufunc, op)
    return function


def pointwise(
    ufunc: np.ufunc,
    *rules: Rule,
    widen: bool = True,
    names: Sequence[str] = ("x", "y"),
    backward: Function | None = None,
    saves: Sequence[int] = (),
    linear: tuple[tuple[str, ...], ...] = (),
) -> Callable[[Function], Function]:
    """Defines the op of a ufunc. The decorated name becomes the function that calls it.

    `rules` are the operands' gradients; a ufunc with two results gives `backward` and `saves`.
    The decorated body is the decomposition. Its operands have the real dtypes of NumPy's loop, but
    with `widen` a narrower float arrives as float32, which is how NumPy computes it.
    """
    names = names[: ufunc.nin]
    autograd = (
        {"autograd": backward, "saves": saves} if backward else autograd_options(names, rules)
    )

    def register(body: Function) -> Function:
        composite = _composite(ufunc, body, widen)
        return define(
            ufunc, f"opreg::{ufunc.__name__}", names, composite=composite, linear=linear, **autograd
        )

    return register


def primitive(ufunc: np.ufunc, same: Pointwise, on_bool: Pointwise | None = None) -> Function:
    """Defines a ufunc that a primitive computes, once its operands have one shape and dtype."""

    def body(*operands: Tensor) -> Tensor:
        return run(on_bool if on_bool and operands[0].dtype.kind == "b" else same, *operands)

    return pointwise(ufunc, *same.rules, widen=False, linear=same.op._linear)(body)
