"""`with_gradient`: what is left of a custom gradient once its op has been expanded."""

from __future__ import annotations

from opreg._core import abstract_like, define_builtin
from opreg._ops.basics import copy, copy_with_strides

# `call` is None, or an op's name, its arguments and the outputs of its functional form, with a
# position in `inputs` or `outputs` in place of each tensor. The op goes by name, so that a saved
# graph runs without it. The arguments are None if they overlapped, which no backward may pass.
WITH_GRADIENT = define_builtin(
    "prim::with_gradient(Tensor[] outputs, Tensor[] inputs, Any call) -> Tensor[]",
    cpu=lambda outputs, inputs, call: [copy_with_strides(x) for x in outputs],
    abstract=lambda outputs, inputs, call: [abstract_like(x) for x in outputs],
    tensor_rule=lambda outputs, inputs, call: [copy(x, "K") for x in outputs],
)
WITH_GRADIENT.__doc__ = (
    "`outputs` as they are, marked with the gradient of `call` on `inputs`. With no `call`, each "
    "has the gradient of the input in its place. A device needs no kernel for it."
)
