"""A fake in torch as an Abstract impl. It runs on fake tensors, whose symbols stand for opreg's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from opreg._C import unwatched
from opreg._core import Op, Tensor, abstract_tensor
from opreg._core.impls import Impl
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import RequirementError
from opreg._symbolic import Sym, Symbol, bounds, data_symbol, example, expect, simplify, sym_of
from opreg.torch import _private
from opreg.torch._arrays import numpy_dtype, torch_device, torch_dtype
from opreg.torch._expressions import evaluate, text_of, translate
from opreg.torch._reading import check_fit_for_fakes
from opreg.torch._results import typed_results
from opreg.torch._tracing import SYMBOLIC, faking
from opreg.torch._values import in_numpy, in_torch


def as_abstract_impl(op: Op, impl: Impl) -> Callable[..., Any]:
    def run(values: list[Any]) -> Any:
        return _Run(op, impl).results(values)

    @_private.untraced
    def abstract(*args: Any, **kwargs: Any) -> Any:
        # Unwatched, or a capture would take PyTorch's caches for state that the function changes.
        return unwatched((), run, info_of(op).join(args, kwargs))

    return abstract


class _Run:
    def __init__(self, op: Op, impl: Impl) -> None:
        self.op, self.impl = op, impl
        self.env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._theirs: dict[Symbol, Any] = {}
        self._ours: dict[str, Any] = {}  # By the name of PyTorch's symbol.

    def results(self, values: list[Any]) -> Any:
        op, info = self.op, info_of(self.op)
        if self.impl.key == "Composite":
            check_fit_for_fakes(op)
        tensors = leaves(values, Tensor)
        shapes = {id(t): [self._size(size) for size in t.shape] for t in tensors}
        values = map_leaves(self._size, in_torch(op, values), Sym)
        originals: dict[int, Tensor] = {}

        def fake(tensor: Tensor) -> torch.Tensor:
            device = tensor._device if tensor._device.type == "cuda" else "cpu"
            dtype = torch_dtype(tensor.dtype.newbyteorder("="))
            made = torch.empty(shapes[id(tensor)], dtype=dtype, device=torch_device(device))
            originals[id(made)] = tensor
            return made

        mode = _private.FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        with faking(mode), _private.size_oblivious():
            values = map_leaves(fake, values, Tensor)
            args, kwargs = info.split(values)
            results = typed_results(op, self.impl, values, self.impl.fn(*args, **kwargs))
        self._assume()

        def convert(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return self._value(value)
            if id(value) in originals:
                return originals[id(value)]
            return abstract_tensor([*map(self._value, value.shape)], numpy_dtype(value.dtype))

        return info.pack(in_numpy(map_leaves(convert, results, (torch.Tensor, *SYMBOLIC))))

    def _size(self, size: Any) -> Any:
        size = simplify(size)
        return translate(size, self._symbol) if isinstance(size, Sym) else size

    def _symbol(self, symbol: Symbol) -> Any:
        if symbol in self._theirs:
            return self._theirs[symbol]
        ours = sym_of(symbol)
        hint = example(ours)
        if hint is None:
            new = getattr(self.env, f"create_unbacked_sym{symbol.kind}")()
        else:
            hint = float(hint) if symbol.kind == "float" else int(hint)
            source = _private.ConstantSource(f"size{len(self._theirs)}")
            made = self.env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            kind = "float" if symbol.kind == "float" else "int"
            new = getattr(self.env, f"create_sym{kind}node")(made, hint=hint, source=source)
            new = new == 1 if symbol.kind == "bool" else new
        (name,) = new.node.expr.free_symbols
        self._ours[str(name)] = ours if symbol.kind != "bool" else ours * 1
        if symbol.kind == "int":
            _private.bound_symbol(self.env, name, *bounds(ours))
        self._theirs[symbol] = new
        return new

    def _assume(self) -> None:
        """Makes the graph hold to all that the fake took for granted of the arguments' sizes."""
        for guard in self.env.guards:
            bool(evaluate(text_of(guard.expr), self._ours))
        for checks in self.env.deferred_runtime_asserts.values():
            for check in checks:
                if all(str(symbol) in self._ours for symbol in check.expr.free_symbols):
                    text = f"the fake of {self.op.name}, at {self.impl.location}, checks sizes"
                    expect(
                        evaluate(text_of(check.expr), self._ours),
                        lambda text=text: RequirementError(f"{text} that do not fit."),  # type: ignore[misc]
                    )

    def _value(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        expression = value.node.expr
        for symbol in sorted(expression.free_symbols, key=str):
            if str(symbol) not in self._ours:  # Data decides it.
                known = self.env.bound_sympy(symbol)
                limits = [int(n) if n.is_Integer else None for n in (known.lower, known.upper)]
                is_int = symbol.is_integer
                self._ours[str(symbol)] = (
                    data_symbol("int", *limits) if is_int else data_symbol("float")
                )
        return evaluate(text_of(expression), self._ours)
