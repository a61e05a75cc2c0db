"""Ops as their authors write them for `torch.library.custom_op`, with that decorator left open.

Each entry takes the decorator, with the op's name filled in, and returns a function of two float32
tensors of one shape that calls the op.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

TABLE = {}
DIFFERENTIABLE = []


def entry(define):
    TABLE[define.__name__] = define
    return define


def differentiable(define):
    DIFFERENTIABLE.append(define.__name__)
    return entry(define)


def like_first(x, *args, **kwargs):
    return torch.empty_like(x)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


@differentiable
def hints(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor, y: Tensor) -> Tensor:
        return torch.from_numpy(np.sin(x.numpy()) * y.numpy())

    def backward(ctx, grad):
        (x, y), (x_needs, y_needs) = ctx.saved_tensors, ctx.needs_input_grad
        return grad * x.cos() * y if x_needs else None, grad * x.sin() if y_needs else None

    op.register_fake(like_first)
    op.register_autograd(backward, setup_context=save_inputs)
    return op


@differentiable
def written_schema(custom_op):
    schema = "(Tensor x, int[2] shift, Scalar k=2) -> (Tensor rolled, Tensor? nothing)"

    @custom_op(mutates_args=(), schema=schema)
    def op(x, shift, k=2):
        return k * x.roll(shift, (0, 1)), None

    def setup(ctx, inputs, output):
        _, ctx.shift, ctx.k = inputs

    def backward(ctx, grad, _):
        return ctx.k * grad.roll([-n for n in ctx.shift], (0, 1)), None, None

    op.register_fake(lambda x, shift, k=2: (torch.empty_like(x), None))
    op.register_autograd(backward, setup_context=setup)
    return lambda x, y: op(x, (1, 2))[0] + op(y, [0, 1], 0.5)[0]


@entry
def device_types(custom_op):
    @custom_op(mutates_args=(), device_types=("cuda", "xpu"))
    def op(x: Tensor, y: Tensor) -> Tensor:
        return x + y

    op.register_kernel("cpu", lambda x, y: x - y)
    op.register_kernel(None, lambda x, y: x * y)
    op.register_fake(like_first)
    return op


@entry
def tags(custom_op):
    @custom_op(mutates_args=(), tags=[torch.Tag.pointwise, torch.Tag.needs_fixed_stride_order])
    def op(x: Tensor, y: Tensor) -> Tensor:
        return torch.maximum(x, y)

    op.register_fake(torch.maximum)
    return lambda x, y: op(x.T, y.T)


@differentiable
def lists(custom_op):
    @custom_op(mutates_args=())
    def op(xs: Sequence[Tensor], weights: list[float], z: Tensor) -> tuple[list[Tensor], Tensor]:
        return [w * x for w, x in zip(weights, xs, strict=True)], -z

    def setup(ctx, inputs, output):
        ctx.weights = inputs[1]

    def backward(ctx, grads, grad):
        rows = zip(ctx.weights, grads, ctx.needs_input_grad[0], strict=True)
        return [w * g if needs else None for w, g, needs in rows], None, -grad

    op.register_fake(lambda xs, weights, z: (list(map(torch.empty_like, xs)), torch.empty_like(z)))
    op.register_autograd(backward, setup_context=setup)

    def call(x, y):
        scaled, negated = op((x, y, x * y), [2, 3.0, 4.0], y)
        return *scaled, negated

    return call


@differentiable
def list_result(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor) -> list[Tensor]:
        return [row.clone() for row in x]

    op.register_fake(lambda x: [torch.empty_like(row) for row in x])
    op.register_autograd(lambda ctx, grads: torch.stack(grads))
    return lambda x, y: (op(x)[1], *op(y))


@differentiable
def keyword_only(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor, k: int = 2, *, scale: float = 1.5, flip: bool) -> Tensor:
        return (-1) ** flip * scale * k * x

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.slope = (-1) ** keyword_only_inputs["flip"] * keyword_only_inputs["scale"] * inputs[1]

    op.register_fake(lambda x, k=2, *, scale=1.5, flip: torch.empty_like(x))
    op.register_autograd(lambda ctx, grad: (ctx.slope * grad, None), setup_context=setup)
    return lambda x, y: (op(x, flip=True), op(k=3, x=y, flip=False, scale=2))


@differentiable
def optional(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor, bias: Tensor | None = None, axes: list[int] | None = None) -> Tensor:
        return 2 * x if bias is None else 2 * x + bias

    def backward(ctx, grad):
        return (2 * grad, grad)[: len(ctx.needs_input_grad)]

    op.register_fake(like_first)
    op.register_autograd(backward)
    return lambda x, y: op(op(x), y)


@differentiable
def saved_result(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.exp(), x.argmax(0), x.floor()

    def setup(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.mark_non_differentiable(output[2])

    op.register_fake(lambda x: (x.exp(), x.argmax(0), x.floor()))
    op.register_autograd(lambda ctx, grad, *_: grad * ctx.saved_tensors[0], setup_context=setup)
    return lambda x, y: op(x * y)


@differentiable
def backward_by_the_op(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor, y: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy(force=True) * y.numpy(force=True))

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return op(grad, y), op(grad, x)

    op.register_fake(lambda x, y: x * y)
    op.register_autograd(backward, setup_context=save_inputs)
    return op


@entry
def constants(custom_op):
    @custom_op(mutates_args=())
    def op(
        x: Tensor,
        how: str = "up",
        dtype: torch.dtype = torch.int32,
        device: torch.device = "cpu",
        offset: torch.types.Number = 0,
    ) -> Tensor:
        return ((x.ceil() if how == "up" else x.floor()) + offset).to(device, dtype)

    @op.register_fake
    def _(x, how="up", dtype=torch.int32, device="cpu", offset=0):
        return torch.empty_like(x, dtype=dtype, device=device)

    return lambda x, y: (op(x), op(y, "down", offset=1.5))


@entry
def short_fake(custom_op):
    """The dispatcher never passes `k`, as it has its default."""

    @custom_op(mutates_args=())
    def op(x: Tensor, y: Tensor, k: int = 3) -> Tensor:
        return x + k * y

    op.register_fake(lambda x, y: torch.empty_like(x))
    return op


@entry
def number_result(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor) -> tuple[Tensor, int]:
        return x + 1, x.shape[0]

    op.register_fake(lambda x: (torch.empty_like(x), x.shape[0]))
    return lambda x, y: op(x)[0] * op(y)[1]


@entry
def size_from_data(custom_op):
    @custom_op(mutates_args=())
    def op(x: Tensor, y: Tensor) -> Tensor:
        return x[y > 0]

    op.register_fake(lambda x, y: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    return op


@entry
def writes(custom_op):
    @custom_op(mutates_args={"out"})
    def op(x: Tensor, out: Tensor) -> None:
        np.add(out.numpy(), x.numpy(), out=out.numpy())

    return lambda x, y: (op(x, y), y * 2)[1]


@entry
def writes_and_returns(custom_op):
    @custom_op(mutates_args=["total", "spare"])
    def op(x: Tensor, total: Tensor, spare: Tensor | None = None) -> Tensor:
        total.add_(x)
        return x * total

    op.register_fake(like_first)
    return op


@entry
def writes_a_list(custom_op):
    @custom_op(mutates_args=("xs",))
    def op(xs: list[Tensor | None], k: float) -> None:
        for x in filter(torch.is_tensor, xs):
            x.mul_(k)

    return lambda x, y: (op([x, None, y], 3), x - y)[1]


@entry
def unknown_writes(custom_op):
    @custom_op(mutates_args="unknown")
    def op(x: Tensor, y: Tensor, k: int) -> None:
        y.copy_(k * x)

    return lambda x, y: (op(x, y, 2), x + y)[1]


@entry
def inplace_tag(custom_op):
    @custom_op(mutates_args=["x"], tags=torch.Tag.inplace)
    def op(x: Tensor, y: Tensor) -> Tensor:
        return x.sub_(y)

    return lambda x, y: op(x, y) + 1


@entry
def out_tag(custom_op):
    @custom_op(mutates_args=["out"], tags=torch.Tag.out)
    def op(x: Tensor, *, out: Tensor) -> Tensor:
        return torch.sin(x, out=out)

    return lambda x, y: op(x, out=y) + 1
