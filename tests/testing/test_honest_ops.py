"""Ops that are awkward to check and have no fault. Each must pass."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import opreg
import opreg.numpy as xp
from tests.backends.cupy_stand_in import as_cupy
from tests.backends.devices import Pure, installed
from tests.testing.samples import (
    BF16,
    BINARY,
    UNARY,
    VIEW,
    WRITE,
    assign,
    demand,
    like,
    normal,
    only,
    positive,
    shaped,
    softmax,
    some,
    then,
)

X, V = normal(3, 4), normal(8)
RNG = np.random.default_rng(1)
HILBERT = 1 / (np.arange(9)[:, None] + np.arange(9) + 1)
SPD = X @ X.T + np.eye(3)
RANDOM = "(Tensor x, Generator rng) -> Tensor"
ticks = itertools.count()


def op(signature, args, kernel=None, abstract=None, **more):
    return signature, args, kernel, abstract, more


def x_of(ctx):
    return ctx.inputs.x


def softmax_backward(ctx, g):
    y = ctx.outputs[0]
    return y * (g - (g * y).sum(-1, keepdims=True))


def newton(x):
    """It never returns for a negative number."""
    y = np.ones_like(x)
    while np.any(np.abs(y * y - x) > 1e-12 * np.abs(x) + 1e-300):
        y = (y + x / y) / 2
    return y


def inverse_permutation(p):
    out = np.empty_like(p)
    out[p] = np.arange(len(p))
    return out


def segments(x, offsets):
    out = np.empty_like(x)
    for start, end in itertools.pairwise(offsets):
        out[start:end] = np.cumsum(x[start:end])
    return out


def serial_sum(x):
    return np.cumsum(x)[-1] if x.size else x.sum()


def suppress(boxes, scores):
    keep = []
    for i in np.argsort(-scores):
        if all(np.abs(boxes[i] - boxes[j]).max() > 0.5 for j in keep):
            keep.append(i)
    return np.array(keep, np.int64)


def scatter_backward(ctx, g):
    result = np.zeros_like(x_of(ctx))
    np.add.at(result, ctx.inputs.i, g)
    return result, None


def cholesky_backward(ctx, g):
    low = ctx.outputs[0]
    phi = np.tril(low.T @ g)
    phi = phi - 0.5 * np.diag(np.diag(phi))
    inverse = np.linalg.inv(low)
    s = inverse.T @ phi @ inverse
    return (s + s.T) / 2


def adam(p, m, g, lr):
    m *= 0.9
    m += 0.1 * g
    p -= lr * m


def dropout(x, rng):
    mask = rng.random(x.shape) > 0.5
    return x * mask * 2, mask


OPS = {
    # Random and effectful.
    "noise": op(
        RANDOM,
        (X, RNG),
        lambda x, rng: x + rng.normal(size=x.shape),
        like,
        backward=lambda ctx, g: g,
    ),
    "noise_in_memory_order": op(
        RANDOM, (X, RNG), lambda x, rng: x + rng.random(out=x.copy("K")), like
    ),
    "shuffle": op("(Tensor(a!) x, Generator rng) -> ()", (V, RNG), lambda x, rng: rng.shuffle(x)),
    "dropout": op(
        "(Tensor x, Generator rng) -> (Tensor, Tensor)",
        (X, RNG),
        dropout,
        lambda x, rng: (like(x), np.empty_like(x, dtype=bool)),
        backward=lambda ctx, g, _: g * ctx.outputs[1] * 2,
    ),
    "absent_generator": op(
        "(Tensor x, Generator? rng=None) -> Tensor",
        (X,),
        lambda x, rng: x + (rng or np.random.default_rng()).random(x.shape),
        like,
        backward=lambda ctx, g: g,
    ),
    "rarely_random": op(
        UNARY,
        (V[:2],),
        lambda x: x * (np.random.default_rng().random(x.shape) > 0.2),
        like,
        effectful=True,
        backward=lambda ctx, g: g * (ctx.outputs[0] != 0),
    ),
    "random_bytes": op(
        "(int n) -> Tensor", (100_000,), lambda n: RNG.integers(0, 256, n, np.uint8), effectful=True
    ),
    "random_size": op("() -> Tensor", (), lambda: np.zeros(RNG.integers(5)), effectful=True),
    "counter": op(
        UNARY, (V,), lambda x: x * next(ticks), like, effectful=True, backward=lambda ctx, g: g
    ),
    "log": op("(Tensor x) -> ()", (V,), lambda x: then(next(ticks), None)),
    "cache_that_changes_nothing": op(UNARY, (V,), lambda x: then(next(ticks), x + 1), like),
    "threads_add_in_any_order": op(
        UNARY, (positive(500, dtype="f4"),), lambda x: serial_sum(RNG.permutation(x))
    ),
    # Narrow dtypes.
    **{
        f"softmax_{np.dtype(dtype)}_{way}": op(
            UNARY,
            (normal(3, 20, dtype=dtype) * dtype(3),),
            wrap(dtype, lambda x: softmax(x.astype("f4")).astype(x.dtype)),
            like,
            backward=softmax_backward,
            Composite=softmax,
        )
        for dtype in (np.float32, np.float16, BF16)
        for way, wrap in (("any", lambda dtype, fn: fn), ("only", only))
    },
    **{
        f"sine_{np.dtype(dtype)}": op(
            UNARY,
            (V.astype(dtype) * dtype(20),),
            only(dtype, np.sin),
            like,
            backward=lambda ctx, g: g * np.cos(x_of(ctx)),
        )
        for dtype in (np.float32, np.float16, BF16, ml_dtypes.float8_e4m3fn)
    },
    "works_in_float16": op(
        UNARY,
        (V.astype("f2"),),
        lambda x: np.tanh(x.astype("f2")).astype(x.dtype),
        like,
        backward=lambda ctx, g: g * (1 - ctx.outputs[0] ** 2),
    ),
    "works_in_float32": op(
        UNARY,
        (V,),
        lambda x: np.exp(x.astype("f4")).astype(x.dtype),
        like,
        backward=lambda ctx, g: g * ctx.outputs[0],
    ),
    "reads_float16": op(
        UNARY,
        (V.astype("f2"),),
        lambda x: np.exp(x.astype("f2").astype("f4")),
        backward=lambda ctx, g: g * ctx.outputs[0],
    ),
    "long_float16_sum": op(
        UNARY,
        (np.ones((4096, 2), "f2"),),
        lambda x: x.sum(0),
        Composite=lambda x: x.T.copy().sum(1),
    ),
    "long_float32_sum": op(
        UNARY, (positive(30_000, dtype="f4"),), serial_sum, Composite=lambda x: x.sum()
    ),
    "float16_overflows": op(
        UNARY,
        (V.astype("f2") * np.float16(60),),
        lambda x: np.sqrt(np.mean(x.astype("f4") ** 2)).astype(x.dtype),
        Composite=lambda x: np.sqrt(np.mean(x * x)),
    ),
    # Integers and other dtypes.
    "integers": op(
        BINARY,
        (np.arange(1, 7), np.arange(2, 8)),
        lambda x, y: x // y,
        like,
        Composite=lambda x, y: x // y,
    ),
    "bytes": op(
        UNARY, (np.arange(250, 256, dtype="u1"),), lambda x: x + x, like, Composite=lambda x: x * 2
    ),
    "full_range": op(UNARY, (np.array([-(2**63), 2**63 - 1, 5]),), lambda x: ~x, like),
    "gives_the_fill": op(UNARY, (np.arange(4, dtype="u1"),), lambda x: np.full_like(x, 255), like),
    "booleans": op(BINARY, (X > 0, X < 1), lambda x, y: x ^ y, like, Composite=lambda x, y: x != y),
    "complex": op(
        UNARY,
        (X + 1j * X[::-1],),
        lambda x: np.exp(x),
        like,
        backward=lambda ctx, g: g * np.conj(ctx.outputs[0]),
    ),
    "to_complex": op(UNARY, (V,), lambda x: np.exp(1j * x), Composite=lambda x: np.exp(1j * x)),
    "long_double": op(UNARY, (V.astype(np.longdouble),), lambda x: x * 3, like),
    "big_endian": op(UNARY, (V.astype(">f4"),), lambda x: x.copy(), like),
    "dates": op(UNARY, (np.arange(3).astype("M8[D]"),), lambda x: x + 1, like),
    "padded_records": op(
        UNARY,
        (np.frombuffer(bytes(range(72)), np.dtype([("a", "i1"), ("b", "f8", 2)], align=True)),),
        lambda x: x.copy(),
        like,
    ),
    "a_numpy_scalar": op(
        UNARY, (np.float32(2),), lambda x: x * x, like, backward=lambda ctx, g: 2 * g * x_of(ctx)
    ),
    "no_elements": op(UNARY, (np.zeros((0, 3)),), lambda x: x + 1, like, backward=lambda ctx, g: g),
    # Not smooth.
    "relu_at_zero": op(
        UNARY,
        (np.zeros(5),),
        lambda x: np.maximum(x, 0),
        like,
        backward=lambda ctx, g: g * (x_of(ctx) > 0),
    ),
    "abs_float16": op(
        UNARY,
        (np.arange(-3, 4, dtype="f2"),),
        only("f2", np.abs),
        like,
        backward=lambda ctx, g: g * np.sign(x_of(ctx)),
    ),
    "rounding": op(
        UNARY, (np.arange(8) / 2,), lambda x: np.rint(x), like, backward=lambda ctx, g: None
    ),
    "fine_steps": op(
        UNARY,
        (V.astype("f4"),),
        only("f4", lambda x: np.floor(x * 50)),
        like,
        backward=lambda ctx, g: g * 0,
    ),
    "clipped_at_its_ends": op(
        UNARY,
        (np.linspace(-1, 1, 5),),
        lambda x: np.clip(x, -1, 1),
        like,
        backward=lambda ctx, g: g * (abs(x_of(ctx)) < 1),
    ),
    "tied_maximum": op(
        UNARY,
        (np.ones(4),),
        lambda x: x.max(),
        backward=lambda ctx, g: g * (m := x_of(ctx) == ctx.outputs[0]) / m.sum(),
    ),
    "tied_median": op(
        UNARY, (np.ones(3),), lambda x: np.median(x), Composite=lambda x: np.median(x)
    ),
    "floor_two_ways": op(
        UNARY,
        (np.arange(30) * 0.1,),
        lambda x: np.floor(x / 0.1),
        Composite=lambda x: np.floor(x * 10),
    ),
    "ties_either_way": op(
        UNARY,
        (np.ones(6),),
        lambda x: x.argmax(),
        Composite=lambda x: x.size - 1 - x[::-1].argmax(),
    ),
    "root_at_zero": op(
        UNARY,
        (np.arange(4.0),),
        lambda x: np.sqrt(x),
        like,
        backward=lambda ctx, g: g / (2 * ctx.outputs[0]),
    ),
    # Ill-conditioned.
    "solve": op(
        BINARY,
        (HILBERT, np.ones(9)),
        lambda x, y: np.linalg.solve(x, y),
        Composite=lambda x, y: np.linalg.solve(x[::-1], y[::-1]),
    ),
    "variance": op(
        UNARY,
        (V.astype("f4") + 300,),
        lambda x: x.var(),
        Composite=lambda x: (x * x).mean() - x.mean() ** 2,
    ),
    "cancels": op(
        UNARY, (V,), lambda x: (x - x.mean()).sum(), Composite=lambda x: x.sum() - x.size * x.mean()
    ),
    "fast_wave": op(
        UNARY,
        (V,),
        lambda x: np.sin(1e5 * x),
        like,
        backward=lambda ctx, g: 1e5 * g * np.cos(1e5 * x_of(ctx)),
    ),
    "far_wave": op(
        UNARY, (V + 1e9,), lambda x: np.sin(x), like, backward=lambda ctx, g: g * np.cos(x_of(ctx))
    ),
    "large_offset": op(UNARY, (V,), lambda x: (x + 1e9) - 1e9, like, backward=lambda ctx, g: g),
    "pole": op(
        UNARY,
        (np.array([1e-9, 1, 1e6]),),
        lambda x: 1 / x,
        like,
        backward=lambda ctx, g: -g * ctx.outputs[0] ** 2,
    ),
    "small_logarithm": op(
        UNARY,
        (positive(5, dtype="f4") * 1e-5,),
        lambda x: np.log1p(x),
        Composite=lambda x: np.log(1 + x),
    ),
    "gives_nan": op(
        UNARY,
        (V,),
        lambda x: np.log(x),
        like,
        backward=lambda ctx, g: g / x_of(ctx),
        Composite=lambda x: np.log(x),
    ),
    "takes_nan": op(
        UNARY,
        (np.array([1, np.nan, np.inf, 2]),),
        lambda x: x * 2,
        like,
        backward=lambda ctx, g: 2 * g,
    ),
    "overflows": op(
        UNARY, (V * 500,), lambda x: np.exp(x), like, backward=lambda ctx, g: g * ctx.outputs[0]
    ),
    "another_domain": op(
        BINARY,
        (positive(4),) * 2,
        lambda x, y: np.log(x * y),
        Composite=lambda x, y: np.log(x) + np.log(y),
    ),
    # Restricted shapes, layouts and values.
    "one_shape": op(
        UNARY, (X,), lambda x: then(demand(x.shape == (3, 4)), x + 1), lambda x: shaped(x, 3, 4)
    ),
    "abstract_restricts": op(
        UNARY,
        (V,),
        lambda x: x[::2] + 1,
        lambda x: then(demand(x.size % 2 == 0), x[: x.size // 2] + 1),
    ),
    "pairs": op(UNARY, (V,), lambda x: x.reshape(-1, 2).sum(1), lambda x: shaped(x, x.size // 2)),
    "square": op(UNARY, (SPD,), lambda x: x + x.T, like, backward=lambda ctx, g: g + g.T),
    "c_order": op(UNARY, (X,), lambda x: then(demand(x.flags.c_contiguous), x + 1), like),
    "f_order": op(
        UNARY,
        (X.T,),
        lambda x: then(demand(x.flags.f_contiguous), x + 1),
        like,
        backward=lambda ctx, g: g,
    ),
    "contiguous": op(
        WRITE, (X.T,), lambda x: assign(x.reshape(-1), np.arange(x.size)), contiguous=True
    ),
    "broadcast_example": op(
        UNARY, (np.broadcast_to(V, (3, 8)),), lambda x: x + 1, like, backward=lambda ctx, g: g
    ),
    "broadcasts": op(BINARY, (X, X[0]), lambda x, y: x * y, like, Composite=lambda x, y: y * x),
    "matmul": op(
        BINARY,
        (SPD, SPD),
        lambda x, y: x @ y,
        lambda x, y: shaped(x, x.shape[0], y.shape[1]),
        backward=lambda ctx, g: (g @ ctx.inputs.y.T, x_of(ctx).T @ g),
    ),
    "cholesky": op(
        UNARY, (SPD,), lambda x: np.linalg.cholesky(x), like, backward=cholesky_backward
    ),
    "symmetric": op(
        UNARY,
        (SPD,),
        lambda x: np.linalg.eigvalsh(x),
        Composite=lambda x: np.linalg.eigvalsh(x, "U"),
    ),
    "triangular": op(
        BINARY, (np.tril(SPD), V[:3]), lambda x, y: np.tril(x) @ y, Composite=lambda x, y: x @ y
    ),
    "sorted": op(
        BINARY,
        (np.sort(V), X),
        lambda x, y: np.searchsorted(x, y),
        Composite=lambda x, y: (x < y[..., None]).sum(-1),
    ),
    "iterates": op(
        UNARY, (positive(4),), newton, like, backward=lambda ctx, g: g / (2 * ctx.outputs[0])
    ),
    "top_k": op(
        "(Tensor x, int k) -> Tensor",
        (V, 3),
        lambda x, k: np.sort(x)[-k:],
        lambda x, k: shaped(x, k),
    ),
    "states_its_size": op(
        "(Tensor x, SymInt n) -> Tensor",
        (V, 8),
        lambda x, n: then(assign(y := np.empty_like(x), x[:n], slice(n)), y),
        like,
    ),
    "reshapes": op(
        "(Tensor x, SymInt[] shape) -> Tensor",
        (X, [4, 3]),
        lambda x, shape: x.reshape(shape) + 1,
        lambda x, shape: shaped(x, *shape),
    ),
    "one_hot_labels": op(
        BINARY,
        (X, np.eye(4)[:3]),
        lambda x, y: -(y * np.log(softmax(x))).sum(),
        backward=lambda ctx, g: (g * (softmax(x_of(ctx)) - ctx.inputs.y), None),
    ),
    "float_mask": op(
        BINARY,
        (V, (V > 0) * 1.0),
        lambda x, y: x * y,
        backward=lambda ctx, g: (g * ctx.inputs.y, None),
    ),
    "window": op(
        "(Tensor x, int start, int length) -> Tensor",
        (V, 3, 5),
        lambda x, start, length: x[start : start + length].copy(),
        lambda x, start, length: shaped(x, length),
    ),
    "told_its_result_size": op(
        "(Tensor x, int n) -> Tensor",
        (V, 7),
        lambda x, n: then(demand(x.size == 8), np.diff(x)),
        lambda x, n: shaped(x, n),
    ),
    "composite_of_a_smaller_domain": op(
        UNARY,
        (positive(4),),
        lambda x: np.abs(np.prod(x)) ** 0.25,
        Composite=lambda x: np.exp(np.log(x).sum() / 4),
    ),
    "bounds_in_order": op(
        "(Tensor x, float low, float high) -> Tensor",
        (V, 1.0, 1.1),
        lambda x, low, high: np.clip(x, low, high),
        Composite=lambda x, low, high: np.maximum(np.minimum(x, high), low),
    ),
    "whole_floats": op(
        "(Tensor x, float top) -> Tensor",
        (V * 100, 127.0),
        lambda x, top: np.minimum(np.rint(x), top),
        Composite=lambda x, top: np.rint(np.minimum(x, top)),
    ),
    "ignores_values": op(UNARY, (V,), lambda x: np.hanning(x.size), like),
    "nan_at_odd_sizes": op(
        UNARY, (V[:3],), lambda x: np.full_like(x, np.nan if x.size % 2 else 0), like
    ),
    "saturates": op(UNARY, (V + 100,), lambda x: np.tanh(x), like),
    # Indices.
    "sums_from_offsets": op(
        "(Tensor x, Tensor starts) -> Tensor",
        (V, np.array([0, 3, 5])),
        lambda x, starts: np.add.reduceat(x, starts),
        backward=lambda ctx, g: (
            g[np.searchsorted(ctx.inputs.starts, xp.arange(x_of(ctx).size), "right") - 1],
            None,
        ),
    ),
    "permutes": op(
        "(Tensor x, Tensor i) -> Tensor",
        (V[:4], np.array([2, 0, 3, 1])),
        lambda x, i: x[i],
        backward=lambda ctx, g: (g[np.argsort(ctx.inputs.i)], None),
    ),
    "scatters_to_distinct_places": op(
        "(Tensor x, Tensor i, int n) -> Tensor",
        (normal(30, 3), np.arange(30)[::-1] * 2, 200),
        lambda x, i, n: then(assign(y := np.zeros((n, *x.shape[1:])), x, i), y),
        backward=lambda ctx, g: (g[ctx.inputs.i], None),
    ),
    "gather": op(
        "(Tensor x, Tensor i) -> Tensor",
        (V, np.array([7, 0, 7])),
        lambda x, i: x[i],
        lambda x, i: shaped(x, *i.shape),
        backward=scatter_backward,
    ),
    "scatter_with_repeats": op(
        "(Tensor(a!) x, Tensor i, Tensor v) -> ()",
        (V, np.array([1, 1, 3]), V[:3]),
        lambda x, i, v: assign(x, v, i),
        Composite=lambda x, i, v: assign(x, v, i),
    ),
    "permutation": op("(Tensor p) -> Tensor", (np.array([2, 0, 3, 1]),), inverse_permutation, like),
    "segments": op(
        "(Tensor x, Tensor offsets) -> Tensor", (V, np.array([0, 3, 8])), segments, like
    ),
    "histogram": op(
        "(Tensor x, int n) -> Tensor",
        (np.array([0, 2, 2]), 5),
        lambda x, n: np.bincount(x, minlength=n),
        lambda x, n: shaped(x, n),
    ),
    "repeats": op(
        "(Tensor x, Tensor counts, int total) -> Tensor",
        (V[:3], np.array([1, 2, 4]), 7),
        lambda x, counts, total: np.repeat(x, counts),
        lambda x, counts, total: shaped(x, total),
    ),
    # Like `empty`.
    "empty_like": op(
        UNARY, (X,), lambda x: np.empty_like(x), like, Composite=lambda x: np.zeros_like(x)
    ),
    "empty": op(
        "(SymInt[] shape, ScalarType dtype) -> Tensor",
        ([2, 3], bool),
        lambda shape, dtype: np.empty(shape, dtype),
    ),
    "empty_composite": op(UNARY, (X,), Composite=lambda x: np.empty_like(x)),
    "fills_empty": op(UNARY, (X,), lambda x: np.add(x, 1, out=np.empty_like(x)), like),
    # Views.
    "transpose": op(VIEW, (X,), lambda x: x.T, lambda x: x.T, backward=lambda ctx, g: g.T),
    "flatten": op(VIEW, (X,), lambda x: x.reshape(-1), lambda x: x.reshape(-1)),
    "flatten_that_copies": op(VIEW, (X.T,), lambda x: x.reshape(-1)),
    "ravel": op(VIEW, (X,), lambda x: x.ravel(), lambda x: x.ravel()),
    "diagonal": op(VIEW, (X,), lambda x: x.diagonal(), lambda x: x.diagonal()),
    "windows": op(
        VIEW, (V,), lambda x: sliding_window_view(x, 3), lambda x: sliding_window_view(x, 3)
    ),
    "by_strides": op(
        VIEW,
        (V,),
        lambda x: as_strided(x, (len(x) // 2,), (2 * x.strides[0],)),
        lambda x: x[: x.size // 2 * 2 : 2],
    ),
    "dtype_view": op(VIEW, (X,), lambda x: x.view("u4"), lambda x: x.view("u4")),
    "one_element": op(VIEW, (V,), lambda x: x[0, ...], lambda x: x[0, ...]),
    "chunks": op(
        "(Tensor(a) x) -> Tensor(a)[]",
        (V,),
        lambda x: np.split(x, 2),
        Composite=lambda x: np.split(x, 2),
    ),
    "either": op(
        "(Tensor(a) x, Tensor(b) y, bool first) -> Tensor(a|b)",
        (V, X, True),
        *[lambda x, y, first: x[...] if first else y[...]] * 2,
    ),
    "interleaved_results": op(
        "(Tensor x) -> (Tensor, Tensor)", (V,), lambda x: ((y := x + 1)[::2], y[1::2])
    ),
    "composite_returns_its_argument": op(UNARY, (V,), lambda x: x.copy(), Composite=lambda x: x),
    # Writes.
    "zeroes_zeros": op(WRITE, (np.zeros(3, int),), lambda x: x.fill(0)),
    "sorts_sorted": op(
        WRITE, (np.arange(5),), lambda x: assign(x, sorted(x)) if list(x) != sorted(x) else None
    ),
    "clamps_in_range": op(WRITE, (V,), lambda x: assign(x, np.clip(x, -1e9, 1e9))),
    "mends_nan": op(
        WRITE, (V,), lambda x: assign(x, 0, np.isnan(x)) if np.isnan(x).any() else None
    ),
    "under_a_flag": op(
        "(Tensor(a!) x, bool training) -> ()",
        (V, False),
        lambda x, training: x.fill(1) if training else None,
    ),
    "under_a_mode": op(
        "(Tensor(a!) x, str mode) -> ()",
        (V, "eval"),
        lambda x, mode: x.fill(1) if mode == "train" else None,
    ),
    "under_a_rate": op(
        "(Tensor(a!) x, float a) -> ()", (V, 0), lambda x, a: assign(x, x + a) if a else None
    ),
    "under_an_optional": op(
        "(Tensor(a!) x, Tensor? y) -> ()",
        (V, None),
        lambda x, y: None if y is None else assign(x, y),
    ),
    "under_a_mask": op(
        "(Tensor(a!) x, Tensor m) -> ()",
        (V, V > 9),
        lambda x, m: assign(x, 0, m) if m.any() else None,
    ),
    "absent_output": op(
        "(Tensor x, Tensor(a!)? out=None) -> Tensor", (V,), lambda x, out: np.add(x, 1, out=out) + 0
    ),
    "written_list": op(
        "(Tensor(a!)?[] xs) -> ()",
        ([V, None, X],),
        lambda xs: then([x.fill(1) for x in xs if x is not None], None),
    ),
    "returns_it": op(
        "(Tensor(a!) x) -> Tensor(a!)",
        (X,),
        lambda x: np.multiply(x, 3, out=x),
        backward=lambda ctx, g: 3 * g,
    ),
    "returns_a_part": op(
        "(Tensor(a!) x) -> Tensor(a)", (V,), lambda x: then(x.fill(1), x[:2]), lambda x: x[:2]
    ),
    "optimiser": op(
        "(Tensor(a!) p, Tensor(b!) m, Tensor g, *, float lr=0.1) -> ()",
        (X, X * 0, X + 1),
        lambda p, m, g, *, lr: adam(p, m, g, lr),
        Composite=lambda p, m, g, *, lr: adam(p, m, g, lr),
    ),
    "the_same_twice": op(
        "(Tensor(a!) out, Tensor x) -> ()",
        (V, V),
        lambda out, x: (assign(out, out + 1), assign(out, out + x))[0],
    ),
    "overlapping": op(
        "(Tensor(a!) out, Tensor x) -> ()",
        (V[1:], V[:-1]),
        lambda out, x: assign(out, x),
        Composite=lambda out, x: assign(out, x),
    ),
    "empty_output": op(
        "(Tensor x, Tensor(a!) out) -> ()",
        (V, np.full(8, np.nan)),
        lambda x, out: assign(out, 2 * x),
        backward=lambda ctx, g: (2 * g, None),
    ),
    # Lists, plain values and sizes that the data decides.
    "concatenate": op(
        "(Tensor[] xs, int dim=0) -> Tensor",
        ([X, X[:2]],),
        lambda xs, dim: np.concatenate(xs, dim),
        Composite=lambda xs, dim: np.concatenate(xs, dim),
    ),
    "dictionary": op(
        "(Dict(str, Tensor) xs) -> Dict(str, Tensor)",
        ({"a": V, "b": X},),
        *[lambda xs: {k: x + 1 for k, x in xs.items()}] * 2,
    ),
    "untyped": op("(Tensor x, ...) -> ...", (V, 2, "a"), lambda x, *more: (x + 1, more)),
    "numbers": op(
        "(Tensor x) -> (int, float, bool, str, Any)",
        (V,),
        lambda x: (x.size, float(x.sum()), x.ndim > 1, "a", object()),
    ),
    "factory": op(
        "(SymInt n, Device? device=None) -> Tensor",
        (4,),
        lambda n, device: np.ones(n),
        lambda n, device: xp.empty(n),
    ),
    "positives": op(
        UNARY, (V,), lambda x: x[x > 0], lambda x: some(x, 0, x.size), Composite=lambda x: x[x > 0]
    ),
    "unique": op(
        UNARY, (np.array([3, 1, 3]),), lambda x: np.unique(x), lambda x: some(x, 1, x.size)
    ),
    "suppression": op(
        BINARY,
        (normal(6, 4), normal(6)),
        lambda x, y: suppress(x, y),
        lambda x, y: some(x, 0, x.shape[0], np.int64),
    ),
    "composite_needs_data": op(UNARY, (V,), Composite=lambda x: x * 2 if x.sum() > 0 else x * 3),
    # Variants.
    "unrolled": op(
        UNARY,
        (V,),
        lambda x: x.sum(),
        variants=[(lambda x: x.size % 2 == 0, lambda x: x[::2].sum() + x[1::2].sum())],
    ),
    "plain_rejects": op(
        UNARY, (V,), lambda x: x.max(), variants=[(lambda x: x.size == 0, lambda x: np.zeros(()))]
    ),
    "beyond_reach": op(
        UNARY, (V,), lambda x: x + 1, variants=[(lambda x: x.ndim == 9, lambda x: x + 1)]
    ),
    "over_a_composite": op(
        UNARY, (V,), variants=[(lambda x: x.size == 8, lambda x: x + x)], Composite=lambda x: x * 2
    ),
}


def snapshot(value):
    if isinstance(value, (list, tuple)):
        return list(map(snapshot, value))
    if isinstance(value, np.ndarray):
        return value.tobytes(), value.shape, value.strides, value.flags.writeable
    return value.bit_generator.state if isinstance(value, np.random.Generator) else None


@pytest.mark.parametrize("name", OPS)
def test_an_honest_op_passes_and_its_example_is_untouched(make, name):
    signature, args, kernel, abstract, more = OPS[name]
    before = snapshot(args)
    report = opreg.opcheck(make(signature, kernel, abstract, **more), args)
    assert "the example" in str(report)
    assert snapshot(args) == before


def test_honest_devices(make):
    with installed(Pure(), dtypes=["float32"]) as backend, as_cupy():
        wide = backend.kernel(lambda x: softmax(x.astype("f8")).astype("f4"))
        soft = make(UNARY, softmax, like, pure=wide)
        assert "the pure kernel at" in opreg.opcheck(soft, (X.astype("f4"),)).tried[2]
        assert "its backend has no float64" in str(opreg.opcheck(soft, (X,)))
        alone = make(
            UNARY,
            None,
            like,
            pure=backend.kernel(np.sin),
            backward=lambda ctx, g: g * np.cos(x_of(ctx)),
        )
        report = opreg.opcheck(alone, (opreg.tensor(V, dtype="f4", device="pure"),))
        assert any(line.startswith("finite differences") for line in report.tried)
        double = make(WRITE, lambda x: assign(x, x * 2), CUDA=lambda x: assign(x, np.add(x, x)))
        assert "reversed" in next(
            line for line in opreg.opcheck(double, (X,)).tried if "CUDA" in line
        )
