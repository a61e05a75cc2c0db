"""`Executable`: a graph as JAX's own ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from opreg._compile.graph import Graph
from opreg._core.schema_info import leaves
from opreg._errors import GuardError, UnsupportedError
from opreg._ir.nodes import values_in
from opreg._ir.symbols import symbols_in
from opreg._lowering.program import PLACE, HostProgram, lower, refusal
from opreg._symbolic import Sym, symbols_of
from opreg.jax import _x64
from opreg.jax._callbacks import is_tracing
from opreg.jax._host import JaxHost, check_bounds
from opreg.jax._lax import check, checking, enforce
from opreg.jax._linear import merged
from opreg.jax._scalars import is_traced, number_of


class Executable:
    """Lowers a graph, or raises `UnsupportedError` with the op and its line.

    `graph` is the lowered one, which may have more guards and parameters.
    """

    def __init__(self, graph: Graph) -> None:
        host = JaxHost()
        self.graph = graph = lower(graph, host)
        signature = graph._signature
        block = graph._block._replace(outputs=list(graph.outputs))
        self._program = HostProgram(block, (*signature.symbols, *signature.outer_symbols), host)
        self._first_sized: dict[
            Any, Any
        ] = {}  # For each symbol, the first node with it in a shape.
        for node in graph.nodes:
            for symbol in symbols_in(leaves([v.shape for v in values_in(node.outputs)], Sym)):
                self._first_sized.setdefault(symbol, node)

    def __call__(self, sources: Sequence[Any], bindings: dict[Any, Any]) -> list[Any]:
        """`graph.outputs`, given an array for each source and a number for each symbol.

        A source may be a NumPy array, or have a narrower dtype. A number may be a traced scalar.
        The caller has checked the guards on all others.
        """
        outputs, checks = self.run(sources, bindings)
        with jax.enable_x64(True):
            return enforce(checks, outputs)  # type: ignore[no-any-return]

    def run(self, sources: Sequence[Any], bindings: dict[Any, Any]) -> tuple[list[Any], Any]:
        """The outputs, and the run-time checks that the caller must still enforce."""
        traced = {symbol for symbol, number in bindings.items() if is_traced(number)}
        for symbol, node in self._first_sized.items():
            if symbol in traced or (symbol.from_data and symbol not in bindings and is_tracing()):
                raise refusal(
                    node,
                    "gives a result whose size the data or a traced number decides, and JAX needs "
                    "each shape in advance. Pad it to a fixed size, as with np.where.",
                )
        with jax.enable_x64(True), checking() as checks:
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
    ) -> Callable[[], list[Any]]:
        """Traces the run apart from the caller's trace, and gives a function that adds it there.

        It is exact whatever `jax_enable_x64` says. `finish` makes of the outputs arrays that JAX
        can hold.
        """
        count = len(sources)
        given = [*sources, *bindings.values()]
        places = [i for i, x in enumerate(given) if isinstance(x, jax.Array)]
        operands = [_strongly_typed(given[i]) for i in places]

        def run(*arrays: Any) -> list[Any]:
            values = merged(given, places, arrays)
            return finish(self(values[:count], dict(zip(bindings, values[count:], strict=True))))

        jaxpr = _x64.stage(run, operands)
        return lambda: _x64.run(jaxpr, operands)


def _strongly_typed(x: Any) -> Any:
    return jnp.astype(x, x.dtype) if x.weak_type else x
