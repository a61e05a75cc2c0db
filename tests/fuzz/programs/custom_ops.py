"""The kernels of `kernels.py` as opreg ops, with their shapes and gradients."""

from types import SimpleNamespace

import numpy as np

import opreg
from tests.fuzz.programs import kernels

OPS = SimpleNamespace(
    **{
        name: opreg.custom_op(kernels.SCHEMAS[name], effectful=name == "tick")(kernel)
        for name, kernel in kernels.KERNELS.items()
    },
    blend=opreg.custom_op("fuzz::blend(Tensor(a!) out, Tensor x) -> Tensor", key="Composite")(
        kernels.blend
    ),
)

like = np.empty_like

OPS.scale.impl_abstract(lambda x, n: like(x))
OPS.spread.impl_abstract(lambda x: (like(x), [like(x), like(x)]))
OPS.in_memory_order.impl_abstract(lambda x: like(x, shape=(x.size,)))
OPS.maybe.impl_abstract(lambda x, out: like(x))
OPS.observe.impl_abstract(lambda low, x, *, high: (like(x), like(x)))
OPS.tick.impl_abstract(lambda x: like(x))

# The body of a view is its Abstract impl, and the Composite that a device without views needs.
for _view in (
    kernels.every_other,
    kernels.turned,
    kernels.halves,
    kernels.pick,
    kernels.scale_tail,
):
    getattr(OPS, _view.__name__).impl_abstract(_view)
    getattr(OPS, _view.__name__).impl("Composite")(_view)


def _backward(op, fn):
    op.impl("Autograd", saves=[])(fn)


def _scale_tail_backward(ctx, tail, new):
    total = new.copy()
    total[1:] += tail
    return total * ctx.inputs.n


# `every_other`, `halves` and `pick` get their gradients from the Composite.
_backward(OPS.scale, lambda ctx, g: g * ctx.inputs.n)
_backward(OPS.spread, lambda ctx, g, gs: g + gs[0] + 2 * gs[1])
_backward(OPS.stamp_layout, lambda ctx, g: g)
_backward(OPS.step, lambda ctx, g: 2 * g)
_backward(OPS.accumulate, lambda ctx, g: (g, g))
_backward(OPS.reverse, lambda ctx, g: (g[::-1], None))
_backward(OPS.exchange, lambda ctx, a, b: (a - b, a))
_backward(OPS.bump_all, lambda ctx, gs: [2 * g for g in gs])
_backward(OPS.maybe, lambda ctx, g, out: (3 * g, None) if out is None else (3 * g - out, out))
_backward(OPS.observe, lambda ctx, before, after, low, high: (low, before + after, 2 * high))
_backward(OPS.turned, lambda ctx, g: g[::-1].T)
_backward(OPS.scale_tail, _scale_tail_backward)
_backward(OPS.tick, lambda ctx, g: g)
