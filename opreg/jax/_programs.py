"""`Executable`: a graph as JAX's own ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._compile.graph import Graph
from opreg._core.schema_info import leaves
from opreg._errors import GuardError, UnsupportedError
from opreg._ir.nodes import Node, values_in
from opreg._ir.symbols import symbols_in
from opreg._lowering.program import PLACE, HostProgram, lower, refusal
from opreg._lowering.rules import Rule, Rules
from opreg._ops.gather import NONZERO
from opreg._symbolic import Sym, Symbol, symbols_of
from opreg.jax import _x64
from opreg.jax._callbacks import is_tracing
from opreg.jax._host import JaxHost, check_bounds
from opreg.jax._lax import RULES, check, checking, enforce
from opreg.jax._linear import merged
from opreg.jax._scalars import is_traced, number_of
from opreg.jax._shards import on_auto_axes


class _WithNonzero(Rules):
    """JAX has no size for that result but on concrete arrays."""

    def find(self, node: Node) -> Rule | None:
        def nonzero(mask: Any) -> Any:
            if is_traced(mask):
                raise _unknown_size(node)
            return jnp.asarray(np.flatnonzero(mask))

        return nonzero if node.op is NONZERO else RULES.find(node)


def _unknown_size(node: Node) -> UnsupportedError:
    return refusal(
        node,
        "gives a result whose size the data or a traced number decides, and JAX needs each shape "
        "in advance. Pad it to a fixed size, as with np.where. For x[i : i + n], index with "
        "i + np.arange(n).",
    )


class Executable:
    """Lowers a graph, or raises `UnsupportedError` with the op and its line.

    `graph` is the lowered one, which may have more guards and parameters.
    """

    def __init__(self, graph: Graph) -> None:
        host = JaxHost()
        host.rules = _WithNonzero()
        self.graph = graph = lower(graph, host)
        signature = graph._signature
        block = graph._block._replace(outputs=list(graph.outputs))
        self._program = HostProgram(block, (*signature.symbols, *signature.outer_symbols), host)
        self.opened = [op.original for op, _ in signature.impl_dependencies]
        ops = [*self.opened, *(node.op.original for node in graph.nodes)]
        self._impls = {op: op._impls for op in ops}
        self._items = set(symbols_in(leaves([node.outputs for node in graph.nodes], Sym)))
        self._items -= set(signature.symbols)
        self._first_sized: dict[Symbol, Node] = {}  # The first node with each symbol in a shape.
        for node in graph.nodes:
            for symbol in symbols_in(leaves([v.shape for v in values_in(node.outputs)], Sym)):
                self._first_sized.setdefault(symbol, node)

    def is_current(self) -> bool:
        """Whether the ops that lowering opened or left whole still have the impls of then."""
        return all(op._impls is impls for op, impls in self._impls.items())

    def __call__(self, sources: Sequence[Any], bindings: dict[Any, Any]) -> list[Any]:
        """`graph.outputs`, given an array for each source and a number for each symbol.

        A source may be a NumPy array, or have a narrower dtype. A number may be a traced scalar.
        The caller has checked the guards on all others.
        """
        outputs, checks = self.run(sources, bindings)
        return _enforced(checks, outputs)

    def run(self, sources: Sequence[Any], bindings: dict[Any, Any]) -> tuple[list[Any], Any]:
        """The outputs, and the run-time checks that the caller must still enforce."""
        traced = {symbol for symbol, number in bindings.items() if is_traced(number)}
        for symbol, node in self._first_sized.items():
            if symbol in traced or (symbol in self._items and is_tracing()):
                raise _unknown_size(node)
        with jax.enable_x64(True), checking() as checks:
            floats = [s for s in traced if s.kind == "float" and bindings[s].dtype.kind in "iu"]
            bindings = bindings | {symbol: bindings[symbol].astype(float) for symbol in floats}
            self._guard(traced, bindings)
            pairs = zip(sources, self.graph._signature.sources, strict=True)
            inputs = [jnp.asarray(x, spec.value.dtype) for x, spec in pairs]
            try:
                return list(self._program({**bindings, PLACE: None}, inputs)), checks
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
                raise UnsupportedError(
                    f"JAX needs a number in advance that here is traced.{where}"
                ) from error

    def _guard(self, traced: set[Any], bindings: dict[Any, Any]) -> None:
        for symbol in (each for each in self.graph._signature.symbols if each in traced):
            check_bounds(symbol, bindings, GuardError, f"{self.graph._name} got")
        for guard in self.graph._signature.guards:
            if not traced.isdisjoint(symbols_of(guard.condition)):
                error = GuardError(f"{guard.location} assumed {guard.condition}, which fails")
                check(number_of(guard.condition)(bindings), error)

    def staged(
        self,
        sources: Sequence[Any],
        bindings: dict[Any, Any],
        finish: Callable[[list[Any]], list[Any]],
        specs: Sequence[Any] = (),
    ) -> Callable[..., list[Any]]:
        """Traces the run apart from the caller's trace, and gives a function that adds it there.

        It is exact whatever `jax_enable_x64` says. `finish` makes of the outputs arrays that JAX
        can hold, which are split as `specs` say.
        """
        count = len(sources)
        given = [*sources, *bindings.values()]
        places = [i for i, x in enumerate(given) if isinstance(x, jax.Array)]
        operands = [_strongly_typed(given[i]) for i in places]

        def run(*arrays: Any) -> list[Any]:
            values = merged(given, places, arrays)
            numbers = dict(zip(bindings, values[count:], strict=True))
            outputs, checks = self.run(values[:count], numbers)
            return _enforced(checks, finish(outputs))  # `finish` may give the only arrays.

        return partial(_x64.run, _x64.stage(partial(on_auto_axes, run, specs), operands), operands)


def _enforced(checks: Any, outputs: list[Any]) -> list[Any]:
    with jax.enable_x64(True):
        return enforce(checks, outputs)  # type: ignore[no-any-return]


def _strongly_typed(x: Any) -> Any:
    return jnp.astype(x, x.dtype) if x.weak_type else x
