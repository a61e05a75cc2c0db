"""An RMS norm and an attention that have only a kernel, `axes`, and another such op as backward."""

import numpy as np

from opreg import custom_op

SEEN = []  # The name of each kernel that ran, with the shape of its first argument.


def rms_formula(x, w, xp=np):
    return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * w


def softmax_of(q, k, xp=np):
    scores = xp.exp(q @ xp.swapaxes(k, -1, -2))
    return scores / scores.sum(-1, keepdims=True)


def attend_formula(q, k, v, xp=np):
    return softmax_of(q, k, xp) @ v


@custom_op("split::rms(Tensor x, Tensor w) -> Tensor", axes="... [d], [d] -> ... [d]")
def rms(x, w):
    SEEN.append(("rms", x.shape))
    if np.isnan(x).any():
        raise FloatingPointError("a row has a NaN")
    return rms_formula(x, w)


@custom_op(
    "split::rms_grad(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor)",
    axes="... [d], ... [d], [d] -> ... [d], + [d]",
)
def rms_grad(g, x, w):
    SEEN.append(("rms_grad", g.shape))
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3)
    unit = x * scale
    dx = scale * (g * w - unit * (g * w * unit).mean(-1, keepdims=True))
    return dx, (g * unit).reshape(-1, len(w)).sum(0)


rms.impl("Autograd")(lambda ctx, g: rms_grad(g, ctx.inputs.x, ctx.inputs.w))
_QKV = "b h [s] [d], b h [t] [d], b h [t] [e]"


@custom_op("split::attend(Tensor q, Tensor k, Tensor v) -> Tensor", axes=f"{_QKV} -> b h [s] [e]")
def attend(q, k, v):
    SEEN.append(("attend", q.shape))
    return attend_formula(q, k, v)


@custom_op(
    "split::attend_grad(Tensor g, Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor, Tensor)",
    axes=f"b h [s] [e], {_QKV} -> {_QKV}",
)
def attend_grad(g, q, k, v):
    SEEN.append(("attend_grad", g.shape))
    p, dp = softmax_of(q, k), g @ v.mT
    ds = p * (dp - (dp * p).sum(-1, keepdims=True))
    return ds @ k, ds.mT @ q, p.mT @ g


attend.impl("Autograd")(lambda ctx, g: attend_grad(g, ctx.inputs.q, ctx.inputs.k, ctx.inputs.v))


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32) / 2
