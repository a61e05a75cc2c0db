"""Abstract evaluation (shape inference): Tensors with no data, and running an Abstract impl."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._C import unwatched
from opreg._context import using
from opreg._core import hooks
from opreg._core.axes_abstract import why_not_derived
from opreg._core.describe import describe
from opreg._core.device import Device
from opreg._core.interpreter import Hint, Tracer
from opreg._core.memory.views import Path, Step, bump_version, link, link_step, path_of, root_of
from opreg._core.results import conform
from opreg._core.schema_info import (
    SchemaInfo,
    info_of,
    map_arguments,
    map_tensors,
    tensors_at,
    tensors_in,
)
from opreg._core.stack import depend_on_impl, grad_enabled, setting
from opreg._core.tensor import Tensor, abstract_tensor
from opreg._core.wrong_arrays import name_arrays_in
from opreg._errors import (
    CallError,
    ConversionError,
    GradientError,
    MissingKernelError,
    ResultError,
    ShapeError,
)
from opreg._symbolic import Dim, SymInt, data_symbol, symbol_of

if TYPE_CHECKING:
    from opreg._core.op import Op


def abstract(
    shape: Sequence[int | str | Dim] | int | str | Dim,
    dtype: Any,
    device: Device | str = "cpu",
    *,
    requires_grad: bool = False,
) -> Tensor:
    """A Tensor with no data, on any device, present or not.

    A size is an int, a name such as "batch", or a `Dim`, which is a name with bounds.
    """
    sizes = shape if isinstance(shape, (tuple, list)) and not isinstance(shape, Dim) else (shape,)
    place = device if isinstance(device, Device) else Device(device)
    tensor = abstract_tensor([_size(size) for size in sizes], as_dtype(dtype), place)
    if requires_grad:
        tensor.requires_grad = True
    return tensor


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """`np.dtype`, which also knows the names of ml_dtypes, and loads it only for those."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8", "float6_", "float4_")):
        import ml_dtypes  # noqa: F401
    try:
        return np.dtype(dtype)  # type: ignore[no-any-return]
    except (TypeError, ValueError) as error:
        raise CallError(f"{dtype!r} is not a dtype: {error}") from None


def _size(size: Any) -> Any:
    if isinstance(size, (str, Dim)):
        return symbol_of(size)
    if isinstance(size, SymInt):
        return size
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise CallError(f"a size is an int, a name or a Dim, but got {size!r}")
    if size < 0:
        raise ShapeError(f"a size cannot be negative, but got {size}")
    return operator.index(size)


def dynamic_size(min: Any = 0, max: Any = None) -> Any:
    """For an Abstract impl: a size that only the data decides. The bounds may be symbolic."""
    for bound in (min, max):
        if bound is not None and not isinstance(bound, (int, np.integer, SymInt)):
            raise CallError(f"dynamic_size: a bound is an int or a size, but got {bound!r}")
    low, high = (int(b) if isinstance(b, np.integer) else b for b in (min, max))
    if isinstance(low, int) and isinstance(high, int) and high < low:
        raise ShapeError(f"dynamic_size: max={high} is less than min={low}")
    return data_symbol("int", low, high)


def run_impl(op: Op, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls an impl that takes Tensors. A user's may fill arrays from NumPy's factories."""
    if op._builtin:
        return fn(*args, **kwargs)
    try:
        return hooks.run_user_code(fn, args, kwargs)
    except Exception as error:
        name_arrays_in(op, error)
        raise


class AbstractEval(Tracer):
    """The bottom interpreter while an Abstract impl runs: factories and bare calls make no data."""

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        if op._builtin:
            return call_abstract(op, info, values, device, in_scope=True)
        return unwatched(values, call_abstract, op, info, values, device, True)

    def lift(self, tensor: Tensor, device: Device) -> Tensor:
        return tensor

    def concrete(self, value: Tensor) -> Tensor | None:
        return value

    def carries_derivative(self, value: Tensor) -> bool:
        return False


def call_abstract(
    op: Op, info: SchemaInfo, values: list[Any], device: Device, in_scope: bool = False
) -> Any:
    """A call in which some argument has no data."""
    for tensor in tensors_at(values, info.tensor_at):
        if tensor._unsaved is not None:
            raise GradientError(tensor._unsaved)
    written = tensors_at(values, info.written_at)
    if not in_scope and (real := [t for t in written if t._buffer is not None]):
        raise ConversionError(
            f"{op.name}: a call on abstract values cannot write the real {describe(real[0])}. "
            "Pass opreg.abstract(x.shape, x.dtype) in its place."
        )
    results, aliases = infer(op, info, values, device)
    for tensor in written:
        if tensor._buffer is None:
            bump_version(tensor, op.name)
    if info.is_view_step:
        return link_step(results[0], values[0], Step(op, tuple(values[1:])))
    for child, parent, path in aliases:
        if path is not None:
            link(child, parent, path, grad_enabled.get() is False)
    return info.pack(results)


# A result, an argument that it may be a view of, and the steps if the Abstract impl shows them.
Alias = tuple[Tensor, Tensor, Path | None]
Inferred = tuple[list[Any], Sequence[Alias]]


def infer(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Inferred:
    """A call's results as new abstract Tensors, one entry for each return, and their aliases.

    A returned written argument is that argument itself.
    """
    if info.is_builtin and (impl := op._impl("Abstract")) is not None:
        result = impl.fn(*values)
        if not info.returns_one_fresh:
            return info.unpack(result), ()
        if not info.device_at:
            result._device = device  # The first argument may be a bare constant on the CPU.
        return [result], ()
    stand_ins = map_arguments(lambda t: abstract_tensor(t.shape, t.dtype, device), info, values)
    originals = dict(
        zip(
            map(id, tensors_at(stand_ins, info.tensor_at)),
            tensors_at(values, info.tensor_at),
            strict=True,
        )
    )
    results = _run_abstract_impl(op, info, stand_ins, device)
    aliases: list[Alias] = []

    def convert(tensor: Tensor, kind: str, sources: tuple[int, ...]) -> Tensor:
        candidates = tensors_at(stand_ins, sources)
        if kind == "written":
            if not any(tensor is c for c in candidates):
                if len(candidates) != 1:
                    raise ResultError(
                        f"{op.name}: its Abstract impl must return the written argument itself"
                    )
                tensor = candidates[0]
            return originals[id(tensor)]
        child = abstract_tensor(tensor.shape, tensor.dtype, device)
        root = root_of(tensor)
        if any(root is c for c in candidates):
            aliases.append((child, originals[id(root)], path_of(tensor)))
            child._readonly = tensor._readonly
        else:
            aliases.extend((child, originals[id(c)], None) for c in candidates)
        return child

    for i, (kind, sources) in enumerate(info.returns):
        results[i] = map_tensors(lambda t: convert(t, kind, sources), results[i])  # noqa: B023
    return results, aliases


def _run_abstract_impl(op: Op, info: SchemaInfo, stand_ins: list[Any], device: Device) -> list[Any]:
    from opreg._core.shape_runs import run_for_shapes  # Spares `import opreg` `_pystate`.

    key = "Abstract"
    impl = depend_on_impl(op, key)
    if impl is None:
        if all(r.kind == "written" and len(r.sources) == 1 for r in info.returns):
            return [stand_ins[r.sources[0]] for r in info.returns]
        key = "Composite"
        impl = depend_on_impl(op, key)
    if impl is None:
        raise _missing_abstract(op, info)
    args, kwargs = info.split(stand_ins)
    with using(stack=AbstractEval().stack, device=device), setting(grad_enabled, None):
        call = partial(run_impl, op, impl.fn, args, kwargs)
        others = [v for i, v in enumerate(stand_ins) if i not in info.tensor_at]
        try:
            result = call() if op._builtin else run_for_shapes(op, key, others, call)
        except ConversionError as error:
            if key == "Composite" and not op._builtin:
                error.add_note(
                    f"The Composite of {op.name} ran to give its shapes. It may read data if the "
                    "op has an Abstract impl."
                )
            raise
        if result is NotImplemented:
            raise _missing_abstract(op, info)
        if result is None and all(r.kind == "written" for r in info.returns):
            return [stand_ins[r.sources[0]] for r in info.returns]
        return conform(op, info, key, result)


def steps_of_view(op: Op, values: list[Any], device: Device, at: int, k: int, j: int) -> Path:
    """The steps from candidate `j` to Tensor `k` of return `at`, as the Abstract impl has them."""
    info = info_of(op)
    if op._impl("Abstract") is not None or op._impl("Composite") is not None:
        results, aliases = infer(op, info, values, device)
        wanted = tensors_in(results[at])[k], tensors_at(values, info.returns[at].sources)[j]
        for child, parent, path in aliases:
            if child is wanted[0] and parent is wanted[1] and path is not None:
                return path
    raise GradientError(
        f"{op.name} returns a view whose memory is written, and opreg does not know which "
        "elements it shows. Give it an Abstract impl that returns that view of its argument."
    )


def _missing_abstract(op: Op, info: SchemaInfo) -> MissingKernelError:
    import keyword

    names = [name + "_" * keyword.iskeyword(name) for name in info.names]
    cut = len(names) - len(info.keywords)
    parameters = names[:cut] + ["*"] * bool(info.keywords) + names[cut:]
    first = next((names[i] for i in info.tensor_at if info.types[i].kind == "Tensor"), None)
    xp = "torch" if op._arrays == "torch" else "np"
    fresh = f"{xp}.empty_like({first})" if first else f"{xp}.empty(shape, dtype=dtype)"
    guesses = []
    for role, declared in zip(info.returns, op.schema.returns, strict=False):
        if role.kind == "value":
            guesses.append("opreg.dynamic_size()" if "nt" in declared.type.kind else "...")
        elif role.kind == "fresh":
            guesses.append(f"[{fresh}]" if declared.type.kind == "List" else fresh)
        else:
            guesses.append(names[role.sources[0]] + "[...]" * (role.kind == "view"))
    why = op._axes and why_not_derived(op)
    note = f"Its `axes` cannot give one, as {why}. " if why else ""
    return MissingKernelError(
        f"{op.name} has no Abstract impl, so the shapes of its results are unknown without data. "
        f"{note}Add one like this, with the shapes and dtypes that its kernel gives:\n\n"
        f"@opreg.impl_abstract({op.name!r})\n"
        f"def _({', '.join(parameters)}):\n"
        f"    return {', '.join(guesses)}\n\n"
        f"If its body is plain {'NumPy' if xp == 'np' else xp}, "
        'define it with key="Composite" instead.'
    )
