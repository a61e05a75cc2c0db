"""Honest and faulty ops in torch, and each way to define one."""

import ctypes
import itertools
from typing import Any, NamedTuple

import torch

import opreg
import opreg.torch

_LIBRARY = torch.library.Library("planted", "FRAGMENT")
_numbers = itertools.count()


def example(dtype):
    return torch.tensor([[0.5, -1, 2, 0.25], [1.5, 3, -2, 1], [-0.5, 0.75, 1.25, -3]], dtype=dtype)


def like(x, *_):
    return torch.empty_like(x)


def dense(x, *_):
    return x.new_empty(x.shape)


class Spec(NamedTuple):
    kernel: Any
    fake: Any = like
    backward: Any = None  # Of `x` and the gradient.
    signature: str = "(Tensor x) -> Tensor"
    example: Any = lambda dtype: (example(dtype),)


def _register(op, spec):
    if spec.fake is not None:
        torch.library.register_fake(op, spec.fake, lib=_LIBRARY)
    if spec.backward is not None:
        torch.library.register_autograd(
            op,
            lambda ctx, grad: spec.backward(*ctx.saved_tensors, grad),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
            lib=_LIBRARY,
        )
    return op


def by_custom_op(spec):
    written = ["x"] if "!" in spec.signature else []
    name = f"planted::op{next(_numbers)}"
    op = torch.library.custom_op(name, spec.kernel, mutates_args=written, schema=spec.signature)
    return _register(op, spec)


def by_library(spec):
    name = f"op{next(_numbers)}"
    _LIBRARY.define(name + spec.signature)
    _LIBRARY.impl(name, spec.kernel, "CPU")
    return _register(getattr(torch.ops.planted, name).default, spec)


def by_opreg(spec):
    op = opreg.define(f"planted::op{next(_numbers)}{spec.signature}", arrays="torch")
    op.impl("Default")(spec.kernel)
    if spec.fake is not None:
        op.impl_abstract(spec.fake)
    if spec.backward is not None:
        op.impl("Autograd")(lambda ctx, grad: spec.backward(ctx.inputs.x, grad))
    return op


MAKERS = {"opreg": by_opreg, "custom_op": by_custom_op, "Library": by_library}


def raw_copy(x, extra=0):
    """As an extension does that trusts its argument to be contiguous."""
    out = x.new_empty(x.shape)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes + extra)
    return out


_buffers, _calls = {}, itertools.count()


def _into_kept(x):
    return _buffers.setdefault((x.shape, x.dtype), torch.zeros(x.shape, dtype=x.dtype)).copy_(x)


def _all_but_last(x):
    out = torch.empty_like(x)
    out[:-1] = x[:-1]
    return out


def _grown(x):
    return x.new_empty(1).resize_(x.shape).copy_(x)


def _add_(x, y):
    x.add_(y)


def _rebind(x, y):
    x.data = x + y


def _norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def _norm_backward(x, grad):
    x, wide = x.float(), grad.float()
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
    return (scale * (wide - x * scale**2 * (wide * x).mean(-1, keepdim=True))).to(grad.dtype)


def _counted(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def _sine(x):
    return x.sin()


def _pair(dtype):
    return example(dtype), example(dtype).flip(0)


WRITES = "(Tensor(a!) x, Tensor y) -> ()"
VIEW = "(Tensor(a) x) -> Tensor(a)"

HONEST = {
    "sine": Spec(_sine, backward=lambda x, grad: grad * x.cos()),
    "norm": Spec(
        _norm, backward=_norm_backward, example=lambda d: (example(d).T.requires_grad_(),)
    ),
    "raw": Spec(lambda x: raw_copy(x.contiguous()), dense, lambda x, g: raw_copy(g.contiguous())),
    "write": Spec(_add_, None, signature=WRITES, example=_pair),
    "view": Spec(lambda x: x[1:], lambda x: x[1:], signature=VIEW),
    "counted": Spec(lambda x: x[x > 0], _counted),
    "grown": Spec(_grown, dense),
    "expanded": Spec(
        lambda x: x.sum(0), lambda x: x.sum(0), example=lambda d: (example(d)[0].expand(2, 4),)
    ),
    "list": Spec(
        lambda x, k: [each * k for each in x],
        lambda x, k: [each * k for each in x],
        signature="(Tensor[] x, float k) -> Tensor[]",
        example=lambda dtype: (list(_pair(dtype)), 2.0),
    ),
}

# Each with the check that finds it, and words of the fault.
FAULTS = {
    "write": (Spec(lambda x: x.mul_(2).clone()), "writes", "(Tensor(a!) x) -> Tensor"),
    "no write": (Spec(lambda x, y: None, None, None, WRITES, _pair), "writes", "never happens"),
    "rebinding": (Spec(_rebind, None, None, WRITES, _pair), "writes", "the memory of 'x'"),
    "alias": (Spec(lambda x: x.view_as(x)), "aliases", "(Tensor(a) x) -> Tensor(a)"),
    "alias when dense": (
        Spec(lambda x: x.contiguous(), dense, example=lambda dtype: (example(dtype).T,)),
        "aliases",
        "is argument 'x'",
    ),
    "kept result": (Spec(_into_kept, dense), "reuse", "the same buffer"),
    "shape": (Spec(lambda x: x.sum(0), lambda x: x.new_empty(len(x))), "abstract", "another shape"),
    "dtype": (Spec(lambda x: x > 0), "abstract", "another dtype"),
    "strides": (Spec(lambda x: x.T.contiguous().T * 2), "abstract", "(1, 3), other strides"),
    "strides of a transpose": (Spec(_sine, dense), "abstract", "other strides"),
    "device": (Spec(_sine, lambda x: torch.empty_like(x, device="meta")), "abstract", "on meta"),
    "other view": (Spec(lambda x: x[1:], lambda x: x[:-1], None, VIEW), "abstract", "at byte 16"),
    "unwritten": (Spec(_all_but_last), "unwritten", "4 of 12 elements"),
    "sum into empty": (Spec(lambda x: torch.empty_like(x).add_(x)), "unwritten", ""),
    "contiguity": (Spec(raw_copy, dense), "layouts", "transposed"),
    "overrun": (Spec(lambda x: raw_copy(x.contiguous(), 2), dense), "overrun", "wrote outside"),
    "state": (Spec(lambda x: x + next(_calls)), "state", "ran again"),
    "wrong backward": (Spec(_sine, backward=lambda x, g: g * x.sin()), "gradient", "finite diff"),
    "backward of one dtype": (
        Spec(_sine, backward=lambda x, g: g * x.cos() * (1 if x.dtype == torch.float64 else 2)),
        "gradient",
        "finite differences",
    ),
    "contiguity in the backward": (
        Spec(_sine, backward=lambda x, grad: raw_copy(grad) * x.cos()),
        "layouts",
        "the gradients of the outputs are transposed",
    ),
    "contiguity of what was saved": (
        Spec(_sine, backward=lambda x, grad: grad * raw_copy(x).cos()),
        "layouts",
        "the arguments are transposed",
    ),
}
