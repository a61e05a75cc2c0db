"""Runs the random programs through `opreg.jax.wrap`."""

import jax
import numpy as np

import opreg
import opreg.jax
from tests.fuzz.programs import Runner

# JAX's arrays share no memory, and have no layout.
WITHOUT = frozenset(
    {"input passed twice", "overlapping inputs", "closed-over Tensor that overlaps an input"}
    | {"layout-sensitive kernel"}
)


def through_wrap(dynamic=False, jit=True):
    def prepare(fn, examples):
        graph = opreg.capture(lambda *xs: [*fn(*xs)], dynamic=dynamic)(*examples)
        wrapped, specs = opreg.jax.wrap(graph), graph._signature.sources

        def run(*arguments):
            arrays = [x for x in arguments if isinstance(x, np.ndarray | np.generic)]

            def of_arrays(*given):
                feed = iter(given)
                is_array = [isinstance(x, np.ndarray | np.generic) for x in arguments]
                return wrapped(
                    *[next(feed) if a else x for x, a in zip(arguments, is_array, strict=True)]
                )

            with jax.enable_x64(True):
                try:
                    found = (jax.jit(of_arrays) if jit else of_arrays)(*arrays)
                except opreg.UnsupportedError as error:
                    if "each shape in advance" not in str(error):
                        raise
                    found = of_arrays(*arrays)
                found = jax.tree.map(
                    lambda y: np.array(y) if isinstance(y, jax.Array) else y, found
                )
            jax.effects_barrier()
            targets = [
                x
                for x, spec in zip([*arrays, *graph.parameters], specs, strict=True)
                if spec.written
            ]
            results, *news = found if targets else [found]
            for target, new in zip(targets, news, strict=True):
                target[...] = new
            return tuple(results)

        return run

    options = {"layouts": False, "aliasing": False, "guards": False}
    name = f"jax.wrap{', dynamic' * dynamic}{', eager' * (not jit)}"
    return Runner(name, prepare, without=WITHOUT, **options)
