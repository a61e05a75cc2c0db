"""A graph as a JAX function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._compile import guards
from opreg._compile.graph import Graph
from opreg._core import CPU, abstract_tensor
from opreg._core.pytree import flatten, unflatten
from opreg._ir.signature import canonical
from opreg.jax._numbers import narrowed
from opreg.jax._programs import Executable


def wrap_graph(graph: Graph) -> Callable[..., Any]:
    executable = Executable(graph)
    graph = executable.graph
    signature, spec = graph._signature, graph._output_spec

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given, tree = flatten(canonical(signature.positional, args, kwargs))
        sources = []
        for i, leaf in enumerate(given):
            if isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
                array = leaf if isinstance(leaf, jax.Array) else narrowed(graph._name, leaf)
                sources.append(jnp.array(array))
                given[i] = abstract_tensor(array.shape, array.dtype, CPU)
        _, bindings = guards.bind(signature, *unflatten(tree, iter(given)))
        sources += [jnp.array(parameter.detach().numpy()) for parameter in graph.parameters]
        outputs = iter(executable(sources, bindings))
        results = (c if kind == "constant" else next(outputs) for kind, c in spec.results)
        result = unflatten(graph._tree, results)
        if not spec.writes:
            return result
        items = [*(result if type(result) is tuple else () if result is None else [result])]
        items += outputs
        return items[0] if len(items) == 1 else tuple(items)

    return wrapped
