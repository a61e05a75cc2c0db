"""One function, `reference`, as ops with each kind of kernel, derivative and batching rule."""

import numpy as np
import torch

import opreg
import opreg.torch

SCHEMA = "(Tensor x, Tensor w, float shift=0.5) -> Tensor"
AXES = "... [d], [d] -> ... [d]"
KINDS = {}


def reference(x, w, shift=0.5):
    return torch.sin(x + shift) * w * x.sum(-1, keepdim=True)


def sin(x):
    """For either library. A NumPy impl that could reach `torch` would not be traced."""
    return x.sin() if hasattr(x, "sin") else np.sin(x)


def cos(x):
    return x.cos() if hasattr(x, "cos") else np.cos(x)


def kernel(x, w, shift):
    return sin(x + shift) * w * x.sum(-1, keepdims=True)


def gradients(grad, x, w, shift):
    total = x.sum(-1, keepdims=True)
    dx = grad * cos(x + shift) * w * total + (grad * sin(x + shift) * w).sum(-1)[..., None]
    return dx, (grad * sin(x + shift) * total).reshape(-1, w.shape[0]).sum(0)


def backward(ctx, grad):
    return gradients(grad, ctx.inputs.x, ctx.inputs.w, ctx.inputs.shift)


def tangent(ctx, dx, dw):
    x, w, shift = ctx.inputs.x, ctx.inputs.w, ctx.inputs.shift
    inner = cos(x + shift) * dx * w + sin(x + shift) * dw
    return inner * x.sum(-1, keepdims=True) + sin(x + shift) * w * dx.sum(-1, keepdims=True)


def batched(ctx, x, w, shift):
    """Its own ops have no derivative, so any that is right is the op's."""
    x = x if ctx.batched.x else x[None]
    w = w.reshape(ctx.size, *[1] * (x.ndim - 2), -1) if ctx.batched.w else w
    return kernel(x.detach(), w.detach(), shift)


def reading_data(fn):
    """`fn` with a branch on data, which no host can trace."""

    def impl(first, *args):
        x = first.inputs.x if hasattr(first, "inputs") else args[0]
        if (x > 100).any():
            raise ValueError("too large")
        return fn(first, *args)

    return impl


def into_zeros(ctx, grad):
    dx, dw = backward(ctx, grad)
    total = torch.zeros(dx.shape, dtype=dx.dtype)
    total += dx
    return total, dw


def through_memory(ctx, grad):
    given = [t.detach().numpy() for t in (grad, ctx.inputs.x, ctx.inputs.w)]
    return tuple(map(torch.from_numpy, gradients(*given, ctx.inputs.shift)))


def like(x, w, shift):
    return x.new_empty(x.shape) if hasattr(x, "new_empty") else np.empty_like(x)


def kind(name, arrays="numpy", axes=None, **impls):
    op = KINDS[name] = opreg.define(f"func::{name}{SCHEMA}", arrays=arrays, axes=axes)
    shapes = {} if axes else {"Abstract": like}
    for key, fn in ({"CPU": kernel} | shapes | impls).items():
        if fn is not None:
            op.impl(key)(fn)
    return op


kind("traced_backward", Autograd=backward)
kind("opaque_backward", Autograd=reading_data(backward))
kind("torch_backward", "torch", Autograd=backward)
kind("torch_backward_in_place", "torch", Autograd=into_zeros)
kind("kernel_and_composite", Composite=kernel)
kind("kernel_and_torch_composite", "torch", Composite=kernel)
kind("opaque_composite", CPU=None, Composite=reading_data(kernel))
kind("composite_and_backward", CPU=None, Composite=kernel, Autograd=backward)
kind("traced_rules", Autograd=backward, JVP=tangent, Vmap=batched)
kind("opaque_jvp", Autograd=backward, JVP=reading_data(tangent))
kind("opaque_vmap", Autograd=backward, Vmap=lambda *args: (print(end=""), batched(*args))[1])
kind("torch_rules", "torch", Autograd=backward, JVP=tangent, Vmap=batched)
kind("declining_vmap", Autograd=backward, Vmap=lambda ctx, x, w, shift: NotImplemented)
kind("axes", axes=AXES, Autograd=backward)
kind("torch_axes", "torch", AXES, Autograd=backward)


@opreg.torch.custom_op("func::moved", mutates_args=())
def moved(x: torch.Tensor, w: torch.Tensor, shift: float = 0.5) -> torch.Tensor:
    return kernel(x, w, shift)


def _setup_context(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.shift = inputs[2]


moved.register_fake(like)
moved.register_autograd(
    lambda ctx, grad: (*gradients(grad, *ctx.saved_tensors, ctx.shift), None),
    setup_context=_setup_context,
)
KINDS["register_autograd"] = moved


def writing(name, arrays, axes=None):
    op = opreg.define(
        f"func::{name}(Tensor(a!) x, Tensor w, float shift=0.5) -> ()", arrays=arrays, axes=axes
    )

    @op.impl("CPU")
    def _(x, w, shift):
        x[...] = kernel(x, w, shift)

    op.impl("Autograd", saves=["x", "w"])(backward)

    def on_a_copy(x, w):
        x = x + w * 0  # A batch of `w` needs one of what is written.
        op(x, w)
        return x

    KINDS[name] = on_a_copy


writing("writes", "numpy")
writing("torch_writes_with_axes", "torch", "... [d], [d] ->")

# Only a first derivative in reverse mode can pass these two.
FIRST_ORDER = {"launching_backward": kind("launching_backward", "torch", Autograd=through_memory)}
gradient_op = opreg.define(
    "func::gradients(Tensor grad, Tensor x, Tensor w, float shift) -> (Tensor, Tensor)",
    axes="... [d], ... [d], [d] -> ... [d], + [d]",
)
gradient_op.impl("CPU")(gradients)
FIRST_ORDER["backward_is_an_op"] = kind(
    "backward_is_an_op",
    axes=AXES,
    Autograd=lambda ctx, g: gradient_op(g, ctx.inputs.x, ctx.inputs.w, ctx.inputs.shift),
)
for _name in FIRST_ORDER:
    del KINDS[_name]


def _loss(f):
    return lambda x, w: f(x, w).sin().sum()


def _dual(f, x, w):
    with torch.autograd.forward_ad.dual_level():
        y = f(torch.autograd.forward_ad.make_dual(x, x.cos()), w)
        return tuple(torch.autograd.forward_ad.unpack_dual(y))


def _dual_of_gradient(f, x, w):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.clone().requires_grad_(), x.cos())
        (grad,) = torch.autograd.grad(_loss(f)(dual, w), dual)
        return torch.autograd.forward_ad.unpack_dual(grad).tangent


def _backward_of(transform):
    def run(f, x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        return torch.autograd.grad(transform(f, x, w).sin().sum(), (x, w))

    return run


def _both(w):
    return torch.stack([w, w.cos()])


func, vmap, BOTH = torch.func, torch.vmap, (0, 1)

# Each takes a function, an x of shape (2, 3) and a w of shape (3,).
REVERSE = {
    "vmap": lambda f, x, w: vmap(f, (0, None))(x, w),
    "vmap of w": lambda f, x, w: vmap(f, (None, 1), 2)(x, _both(w).T),
    "vmap of vmap": lambda f, x, w: vmap(vmap(f, (1, None)), (None, 0))(x.T, _both(w)),
    "grad": lambda f, x, w: func.grad(_loss(f), BOTH)(x, w),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x.cos()),
    "jacrev": lambda f, x, w: func.jacrev(f, BOTH)(x, w),
    "per-sample gradients": lambda f, x, w: vmap(func.grad(_loss(f), BOTH), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: func.grad(_loss(vmap(f, (0, None))), BOTH)(x, w),
    "grad of vmap of vmap": lambda f, x, w: func.grad(
        _loss(vmap(vmap(f, (0, None)), (None, 0))), BOTH
    )(x, _both(w)),
    "functionalize": lambda f, x, w: func.functionalize(f)(x, w),
    "functionalize of grad": lambda f, x, w: func.functionalize(func.grad(_loss(f)))(x, w),
    "grad of functionalize": lambda f, x, w: func.grad(func.functionalize(_loss(f)))(x, w),
    "backward of vmap": _backward_of(lambda f, x, w: vmap(f, (0, None))(x, w)),
}
TRANSFORMS = REVERSE | {
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.sin())),
    "jvp of w": lambda f, x, w: func.jvp(lambda w: f(x, w), (w,), (w.sin(),)),
    "jacfwd": lambda f, x, w: func.jacfwd(f, BOTH)(x, w),
    "jvp of vmap": lambda f, x, w: func.jvp(vmap(f, (0, None)), (x, w), (x.cos(), w.sin())),
    "hessian": lambda f, x, w: func.hessian(_loss(f), 1)(x, w),
    "jacfwd twice": lambda f, x, w: func.jacfwd(func.jacfwd(f, 1))(x[0], w),
    "jacrev of jacfwd": lambda f, x, w: func.jacrev(func.jacfwd(f))(x[0], w),
    "grad twice": lambda f, x, w: func.grad(lambda x: func.grad(_loss(f))(x, w).sin().sum())(x),
    "forward_ad": _dual,
    "forward_ad of a backward": _dual_of_gradient,
    "backward of forward_ad": _backward_of(lambda f, x, w: _dual(f, x, w)[1]),
    "backward of grad": _backward_of(lambda f, x, w: func.grad(_loss(f))(x, w)),
    "linearize": lambda f, x, w: func.linearize(f, x, w)[1](x.cos(), w.sin()),
}
