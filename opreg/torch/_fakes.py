"""An op's Abstract impl as PyTorch's fake, with each side's symbols standing for the other's."""

from __future__ import annotations

import contextvars
import math
import operator
from typing import Any, Final

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opreg._context import Context, context
from opreg._core import Op, Tensor, abstract_tensor
from opreg._core.abstract_eval import infer
from opreg._core.schema_info import SchemaInfo, info_of, map_leaves
from opreg._errors import UnsupportedError
from opreg._symbolic import (
    ShapeEnv,
    Sym,
    Symbol,
    SymInt,
    as_symbol,
    bounds,
    fold,
    simplify,
    structure_key,
    symbols_of,
)
from opreg.torch._arrays import device_of, numpy_dtype, torch_dtype
from opreg.torch._devices import place_of
from opreg.torch._kernels import bound, torch_tensors

_SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OVERLOADED: Final = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "lt", "le")
_OPERATORS: Final[dict[str, Any]] = {
    **{name: getattr(operator, name) for name in (*_OVERLOADED, "neg", "abs")},
    **dict.fromkeys(("and", "bitand"), operator.and_),
    **dict.fromkeys(("or", "bitor"), operator.or_),
    **dict.fromkeys(("round", "round_to"), round),
    **{"bitxor": operator.xor, "identical": operator.eq, "not": torch.sym_not},
    **{"min": torch.sym_min, "max": torch.sym_max, "float": torch.sym_float},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc},
    "where": lambda condition, a, b: a if condition else b,
}


def abstract_results(op: Op, values: list[Any]) -> tuple[list[Any], _Sizes, torch.device]:
    """One entry for each return, with abstract Tensors."""
    info = info_of(op)
    place = place_of(op, info, values, torch_tensors(values, info.tensor_at))
    sizes = _Sizes(op)
    # A context of its own, so that no mode or capture of opreg's sees this.
    results = contextvars.Context().run(sizes.infer, info, values, place)
    return results, sizes, place


def fake_results(op: Op, values: list[Any]) -> list[Any]:
    """One entry for each return that is not a written argument, with empty torch tensors."""
    results, sizes, place = abstract_results(op, values)
    for guard in sizes.env.guards:
        torch._check(
            sizes.translate(guard.condition),
            lambda guard=guard: f"{op.name} assumes, at {guard.location}, what does not hold",
        )

    def empty(tensor: Tensor) -> torch.Tensor:
        shape = [sizes.size(size) for size in tensor.shape]
        return torch.empty(shape, dtype=torch_dtype(tensor.dtype), device=place)

    pairs = zip(results, info_of(op).returns, strict=True)
    return [map_leaves(empty, result, Tensor) for result, role in pairs if role.kind != "written"]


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
        values = bound(self.op, map_leaves(self._adopt, values, _SYMBOLIC), Tensor)
        results, _ = infer(self.op, info, values, device)
        # A size may have been found equal to a simpler one since it was computed.
        return map_leaves(  # type: ignore[no-any-return]
            lambda t: abstract_tensor([simplify(size) for size in t.shape], t.dtype),
            results,
            Tensor,
        )

    def _adopt(self, value: Any, low: int | None = None) -> Any:
        if not isinstance(value, _SYMBOLIC):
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
        return fold(
            value,
            lambda leaf: self._theirs[leaf] if isinstance(leaf, Symbol) else leaf,
            lambda name, *operands: _OPERATORS[name](*operands),
        )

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
                        torch._check(holds(new, self.translate(limit)))
        return self._from_data[key]

    def _context(self) -> Any:
        try:
            return torch.library.get_ctx()
        except RuntimeError:
            raise UnsupportedError(
                f"{self.op.name} has a result whose size depends on data, and a meta tensor has "
                "none. Use fake tensors or real ones."
            ) from None
