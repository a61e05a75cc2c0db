"""An op's Abstract impl as PyTorch's fake, with each side's symbols standing for the other's."""

from __future__ import annotations

import contextlib
import contextvars
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from opreg._context import Context, context
from opreg._core import Op, Tensor, abstract_tensor, hooks
from opreg._core.abstract_eval import infer
from opreg._core.axes_abstract import AxesAbstract
from opreg._core.call_errors import missing_kernel_error
from opreg._core.memory.layout import order_of
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._errors import CaptureError, UnsupportedError
from opreg._schema import Type
from opreg._symbolic import (
    ShapeEnv,
    Sym,
    Symbol,
    SymInt,
    as_symbol,
    bounds,
    simplify,
    structure_key,
    symbols_of,
)
from opreg.torch import _private
from opreg.torch._arrays import device_of, numpy_dtype, torch_dtype
from opreg.torch._devices import key_of, main_device, place_of
from opreg.torch._expressions import translate
from opreg.torch._orders import laid_out, orders_of
from opreg.torch._reading import check_fit_for_fakes
from opreg.torch._results import is_trivial, typed_results
from opreg.torch._storages import shares_storage, torch_tensors
from opreg.torch._tracing import SYMBOLIC, example_of
from opreg.torch._values import checked, in_numpy, in_torch


def fake_results(op: Op, values: list[Any], boxed: bool = False) -> list[Any]:
    """One entry for each return. With `boxed`, the caller has no use for numbers."""
    info, impl = info_of(op), op._impl("Abstract")
    if op._retired:
        raise missing_kernel_error(op, None)
    if op._arrays != "torch" and op._impls is op._declared:
        place_of(op, info, values, torch_tensors(values, info.tensor_at))
    if impl is None and is_trivial(info):
        return [values[role.sources[0]] for role in info.returns]
    if impl is None and isinstance(op, _private.CustomOpDef) and not op._impl("Composite"):
        # Dynamo would hide a NotImplementedError behind a graph break.
        raise CaptureError(
            f"{op.name} has no fake impl registered, so the shapes of its results are unknown "
            f"without data. Add one with @{op.__name__}.register_fake."
        )
    if isinstance(impl, AxesAbstract) and op._arrays == "torch":
        # Not by way of opreg's Tensors, which lack some of PyTorch's dtypes and mixes of devices.
        place = main_device(info, values)
        return impl.results(
            values, torch.Tensor, lambda shape, x: torch.empty(shape, dtype=x.dtype, device=place)
        )
    if impl is None or impl.origin is None:
        return _from_numpy(op, info, values, boxed)
    values, origin = in_torch(op, values), impl.origin
    if origin.key == "Composite":
        check_fit_for_fakes(op)
    args, kwargs = info.split(values)
    is_own = isinstance(op, _private.CustomOpDef)
    with (
        contextlib.nullcontext() if is_own else _private.no_autocast(),
        _private.with_real_tensors(),
    ):
        result = origin.fn(*args, **kwargs)
    results = typed_results(op, origin, values, result)
    taken = torch_tensors(values, info.tensor_at)

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        """It may return its argument for a result like that, which the kernel's is not."""
        taken.append(tensor.clone() if any(shares_storage(tensor, t) for t in taken) else tensor)
        return taken[-1]

    return [
        map_leaves(fresh, each, torch.Tensor) if role.kind == "fresh" and not is_own else each
        for each, role in zip(results, info.returns, strict=True)
    ]


def _assume(condition: Any) -> bool:
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    if holds := guard_or_true(condition):
        _private.check(condition)
    return holds


hooks.assume = _assume


def has_own_fake(op: Op) -> bool:
    """Whether its fake is written in torch."""
    impl = op._impl("Abstract")
    return impl is not None and impl.origin is not None


def _from_numpy(op: Op, info: SchemaInfo, values: list[Any], boxed: bool) -> list[Any]:
    place = place_of(op, info, values, torch_tensors(values, info.tensor_at))
    sizes = _Sizes(op)
    # A context of its own, so that no mode or capture of opreg's sees this.
    results = contextvars.Context().run(sizes.infer, info, values, place)
    for guard in sizes.env.guards:
        _private.check(
            sizes.translate(guard.condition),
            lambda guard=guard: f"{op.name} assumes, at {guard.location}, what does not hold",  # type: ignore[misc]
        )
    made = leaves(
        [r for r, (kind, _) in zip(results, info.returns, strict=True) if kind == "fresh"], Tensor
    )
    orders = {}
    if any(tensor.ndim > 1 for tensor in made):
        key = "CPU" if place.type == "meta" else key_of(place)
        found = orders_of(op, _examples(op, values), key, len(made))
        orders = dict(zip(map(id, made), found, strict=True))

    def empty(tensor: Tensor) -> torch.Tensor:
        shape, order = [sizes.size(size) for size in tensor.shape], orders.get(id(tensor))
        if order is None or len(order) != len(shape):
            return torch.empty(shape, dtype=torch_dtype(tensor.dtype), device=place)
        return torch.empty_permuted(shape, order, dtype=torch_dtype(tensor.dtype), device=place)

    for i, (kind, sources) in enumerate(info.returns):
        if kind == "written":
            results[i] = values[sources[0]]
        elif kind != "value":
            results[i] = map_leaves(empty, results[i], Tensor)
        elif not boxed:
            results[i] = sizes.number(op.schema.returns[i].type, results[i])
    return results


def _examples(op: Op, values: list[Any]) -> list[Any]:
    """The call with sizes that are numbers, and Tensors that lie as the torch tensors do."""

    def example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return example_of(value)
        shape, strides = ([*map(example_of, sizes)] for sizes in (value.shape, value.stride()))
        return laid_out(shape, numpy_dtype(value.dtype), order_of(shape, strides))

    found = contextvars.Context().run(map_leaves, example, values, (torch.Tensor, *SYMBOLIC))
    return checked(op, in_numpy(found), Tensor)


class _Sizes:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.env = ShapeEnv()
        self.env.on_assertion = lambda condition: None  # About data, which only the kernel sees.
        self._ours: dict[Any, Any] = {}  # By PyTorch's expression.
        self._theirs: dict[Symbol, Any] = {}
        self._from_data: dict[Any, Any] = {}

    def infer(self, info: SchemaInfo, values: list[Any], place: torch.device) -> list[Any]:
        context.set(Context(shape_env=self.env))
        device = device_of(place)

        def stand_in(tensor: torch.Tensor) -> Tensor:
            shape = [self._adopt(size, low=0) for size in tensor.shape]
            return abstract_tensor(shape, numpy_dtype(tensor.dtype), device)

        values = map_leaves(stand_in, values, torch.Tensor)
        values = checked(self.op, in_numpy(map_leaves(self._adopt, values, SYMBOLIC)), Tensor)
        results, _ = infer(self.op, info, values, device)
        # A size may have been found equal to a simpler one since it was computed.
        return map_leaves(  # type: ignore[no-any-return]
            lambda t: abstract_tensor([simplify(size) for size in t.shape], t.dtype),
            results,
            Tensor,
        )

    def _adopt(self, value: Any, low: int | None = None) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        node = value.node
        if node.expr.is_Integer:
            return int(node.expr)
        if node.expr not in self._ours:
            kind, high = node.pytype.__name__, None
            if kind == "int" and node.hint is None:
                known = node.shape_env.bound_sympy(node.expr)
                low = int(known.lower) if known.lower.is_Integer else low
                high = int(known.upper) if known.upper.is_Integer else None
            elif isinstance(value, torch.SymInt) and statically_known_true(value >= 0):
                low = 0
            name, origin = f"s{len(self._ours)}", f"PyTorch's {node.expr}"
            ours = self.env.input_symbol(
                name, node.hint, kind=kind, min=low, max=high, origin=origin
            )
            self._ours[node.expr] = ours
            self._theirs[as_symbol(ours)] = value  # type: ignore[index]
        return self._ours[node.expr]

    def translate(self, value: Any) -> Any:
        """An expression in the inputs' sizes, in PyTorch's symbols."""
        return translate(value, self._theirs.__getitem__)

    def _is_given(self, value: Any) -> bool:
        return all(symbol in self._theirs for symbol in symbols_of(value))

    def size(self, size: Any) -> Any:
        if not isinstance(size, SymInt):
            return size
        if self._is_given(size):
            return self.translate(size)
        # PyTorch must read each new symbol off a result, so `2 * u + 1` becomes one symbol.
        key = structure_key(size)
        if key not in self._from_data:
            low, high = bounds(size)
            new = self._from_data[key] = self._context().new_dynamic_size(
                min=max(low or 0, 0), max=high
            )
            if (symbol := as_symbol(size)) is not None:
                for limit, holds in ((symbol.min, operator.ge), (symbol.max, operator.le)):
                    if isinstance(limit, Sym) and self._is_given(limit):
                        _private.check(holds(new, self.translate(limit)))
        return self._from_data[key]

    def number(self, type: Type, value: Any) -> Any:
        """Data decides a number that an op returns, whatever its Abstract impl says."""
        make = {"int": "symint", "SymInt": "symint", "float": "symfloat", "bool": "symbool"}
        if type.kind not in make:
            raise UnsupportedError(f"PyTorch cannot trace {self.op.name}, which returns a {type}.")
        env = _private.shape_env_of(self._context())
        return getattr(env, f"create_unbacked_{make[type.kind]}")()

    def _context(self) -> Any:
        try:
            return torch.library.get_ctx()
        except RuntimeError:
            raise UnsupportedError(
                f"{self.op.name} has a result whose size depends on data, and a meta tensor has "
                "none. Use fake tensors or real ones."
            ) from None
