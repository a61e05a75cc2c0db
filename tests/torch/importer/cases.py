"""Calls of ATen ops over their arguments. Each case is one export, which gives many results."""

import itertools

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from tests.torch.importer.harness import Arg, case

aten = torch.ops.aten
BOTH = (False, True)
ODD = Arg("n m", float32, special=True)
MASK = Arg("n m", torch.bool)
INTS = Arg("n m", int64, -9, 9)
POSITIVE = Arg("n m", lo=0.5)
HALF = Arg("n m", bfloat16)
IMAGE = "n 4 h w"


def each(names, *tails, overload="default"):
    """Each named op on the case's tensors, followed by each tail of further arguments."""
    ops = [getattr(getattr(aten, name), overload) for name in names.split()]
    return lambda *xs: [op(*xs, *tail) for op in ops for tail in tails or [()]]


def joined(*fns):
    return lambda *xs: [fn(*xs) for fn in fns]


def grid(*options):
    return list(itertools.product(*options))


ANALYTIC = "asinh atan cos cosh erf exp exp2 expm1 sigmoid sin sinh tan tanh square"
PARTIAL = "log log10 log1p log2 reciprocal rsqrt sqrt"
STEPPED = "abs neg ceil floor round trunc sign relu isnan isinf isfinite logical_not signbit"
UNARY = f"{ANALYTIC} {PARTIAL} {STEPPED} acos acosh asin atanh"
COMPARISONS = "eq ne lt le gt ge"
BITS = "bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__"


def activations(x):
    return [
        *each("gelu silu mish hardsigmoid hardswish relu6 softplus elu leaky_relu hardtanh")(x),
        aten.gelu(x, approximate="tanh"),
        aten.elu(x, 0.5, 2, 1.5),
        aten.leaky_relu(x, 3),
        aten.softplus(x, 2, 1),
        aten.hardtanh(x, 0, 2),
    ]


def arithmetic(x, y):
    return [
        *each(f"add mul div {COMPARISONS}", overload="Tensor")(x, y),
        *each("maximum minimum logical_and logical_or logical_xor atan2")(x, y),
        torch.where(x > y, x, y),
        torch.cat([x.flatten(), y.flatten()]),
    ]


def divisions(x, y):
    return [
        *[aten.div.Tensor_mode(x, y, rounding_mode=mode) for mode in (None, "trunc", "floor")],
        *[aten.div.Scalar_mode(x, -3, rounding_mode=mode) for mode in (None, "trunc", "floor")],
        *each("fmod remainder sub rsub", overload="Tensor")(x, y),
        *each("fmod remainder", (2,), (-2,), (1.5,), overload="Scalar")(x),
        aten.add.Tensor(x, y, alpha=3),
        aten.sub.Tensor(x, y, alpha=-2),
    ]


def with_numbers(x):
    return [
        *each(f"add mul div {COMPARISONS}", (2,), (0.1,), (True,), overload="Scalar")(x),
        x * x.shape[0],
        x / x.shape[1] ** 0.5,
        x < x.shape[0],
        torch.where(x > 0, 1.5, 0),
        torch.where(x > 0, x, 2),
        x.masked_fill(x > 0, 2.7),
    ]


POINTWISE = [
    case("smooth", each(f"{ANALYTIC} {STEPPED}"), "n m"),
    case("partial", joined(each(PARTIAL), lambda x: (x + 1).acosh()), POSITIVE),
    case("inverse", each("acos asin atanh"), Arg("n m", lo=-0.9, hi=0.9)),
    case("unary-special", joined(each(UNARY), each("nan_to_num", (), (1, 2, 3))), ODD),
    case("unary-integers", each(f"{UNARY} bitwise_not"), Arg("n m", int32)),
    case("unary-bool", each("sign logical_not bitwise_not exp isnan"), MASK),
    case("unary-bfloat16", each(f"{ANALYTIC} {STEPPED} rsqrt"), HALF),
    case("activations", activations, "n m"),
    case("activations-wide", activations, Arg("n m", float32, -200, 200)),
    case("activations-bfloat16", activations, HALF),
    case("relu-at-zero", lambda x: [F.relu(x - x.detach()), F.leaky_relu(x - x.detach())], "n"),
    case("arithmetic", arithmetic, "n m", "m"),
    case("arithmetic-special", arithmetic, ODD, ODD),
    *[
        case(f"promotion-{a}-{b}-{rank}", arithmetic, Arg("n m", a, 0, 9), Arg(rank, b, 1, 9))
        for a, b, rank in [
            (int64, float16, "m"),
            (uint8, int8, "m"),
            (torch.bool, int32, "m"),
            (float16, bfloat16, "m"),
            (float32, float64, ""),
            (uint8, int64, ""),
            (int32, float64, ""),
        ]
    ],
    case("divisions", divisions, "n m", Arg("m", lo=0.5), grad=False),
    case("divisions-integers", divisions, INTS, Arg("m", int64, -4, -1)),
    *[case(f"numbers-{t}", with_numbers, Arg("n m", t, 0)) for t in (float64, bfloat16, uint8)],
    case("numbers-bool", with_numbers, MASK),
    case("numbers-that-wrap", lambda x: [x + 300, x * -1, x < -1, x == 258], Arg("n", uint8, 0)),
    case("numbers-beyond-half", lambda x: [x * 1e-2 * 1e5, x / 1e5], Arg("n", float16)),
    case("alpha", each("add sub rsub", (2, 3), (0.5, 2), overload="Scalar"), "n"),
    case(
        "bits",
        joined(
            each(BITS, overload="Tensor"),
            lambda x, y: each(BITS, (6,), overload="Scalar")(x),
            lambda x, y: [x << y, x >> y, x << 2, x >> 1, (x > 0) & (y > 1), (x > 0) ^ True],
        ),
        INTS,
        Arg("m", int32, 0, 4),
    ),
    case(
        "powers",
        lambda x, y: [
            x**y,
            aten.pow.Scalar(2, x),
            *[x**p for p in (0, 2, 3, 0.5, -0.5, -1, -2, 1.7)],
        ],
        POSITIVE,
        "m",
    ),
    case(
        "powers-integers",
        lambda x, y: [x**y, x**3, x**0.5, 2**y],
        Arg("n m", int64),
        Arg("m", int64),
    ),
    case(
        "clamp",
        lambda x, y, i: [
            *each("clamp", (-1, 1), (None, 1), (0.5, None), (2, 1))(x),
            *each("clamp", (y, y + 1), (None, y), (y, None), overload="Tensor")(x),
            *each("clamp_min clamp_max", (1,), (0.5,))(i),
            *each("min max", (y,), overload="other")(x),
        ],
        "n m",
        "m",
        INTS,
    ),
    case(
        "others",
        lambda x, y, i: [
            *each("fmax fmin hypot")(x, y),
            *[
                x.copysign(y),
                x.round(decimals=1),
                x.isclose(y, 0.5, 0.1),
                x.take(i % x.numel() - 1),
            ],
            *[torch.isin(i, i[0]), torch.isin(i, 2, invert=True)],
            torch.searchsorted(y.sort()[0], x, side="right"),
        ],
        "n m",
        "m",
        INTS,
    ),
    case("clamp-special", each("clamp", (-1, 1), (None, 0), (float("nan"), 1)), ODD),
    case("out", lambda x, y, out: aten.atan2.out(x, y, out=out) * 2, "n", "n", "n", grad=False),
]

DIMS = grid(([], [0], [-1], [0, 1]), BOTH)
DIM = grid((0, -1), BOTH)


def reductions(x):
    return [
        *each("amax amin", *DIMS)(x),
        *each("sum", *DIMS, (None,), overload="dim_IntList")(x),
        *each("any all", *DIMS, (None,), overload="dims")(x),
        *each("any all max min", *DIM, overload="dim")(x),
        *each("prod", *DIM, overload="dim_int")(x),
        *each("any all sum prod max min")(x),
        *each("cumsum cumprod", (0,), (-1,))(x),
        x.sum(0, dtype=float64),
    ]


def statistics(x):
    return [
        *each("mean", *DIMS, (None,), overload="dim")(x),
        *each("var", *grid(([0], None), BOTH, BOTH), overload="dim")(x),
        *[aten.var.correction(x, [1], correction=c, keepdim=True) for c in (None, 0, 0.5)],
        *each("_softmax _log_softmax", (0, False), (-1, False))(x),
        *each("logsumexp", ([0],), ([0, 1], True))(x),
        *each("mean var std")(x),
        x.softmax(0, dtype=float64),
        x.log_softmax(1),
    ]


def orders(x):
    return [
        *each("argmax argmin", *DIM, (None, True), ())(x),
        *[torch.sort(x, dim=d, descending=down, stable=True) for d, down in DIM],
        x.argsort(dim=0, descending=True, stable=True),
        *[aten.topk(x, 1, *tail)[0] for tail in DIM],
    ]


REDUCTIONS = [
    case("reductions", reductions, "n m"),
    case("reductions-special", reductions, ODD),
    case("reductions-integers", reductions, Arg("n m", uint8, 0, 3)),
    case("reductions-bool", reductions, MASK),
    case("statistics", statistics, "n m", grad=False),
    case("statistics-special", statistics, ODD),
    case("statistics-bfloat16", statistics, HALF),
    case(
        "statistics-gradients",
        lambda x: [x.mean(1), x.var(0), x.std(1), x.softmax(0), x.log_softmax(1), x.logsumexp(0)],
        "n m",
    ),
    case("moments", lambda x: [torch.var_mean(x), torch.std_mean(x, 1, correction=0)], "n m"),
    case(
        "long-bfloat16-sums",
        lambda x: [x.sum(0), x.mean(), x.cumsum(0)],
        Arg("300*n 2", bfloat16, 1),
    ),
    case("orders", joined(orders, each("sort", *DIM), each("topk", (2,), (3, 0, False))), "n m"),
    case("orders-ties", orders, Arg("n m", int32, 0, 2)),
    case("orders-special", orders, ODD),
    case(
        "no-axes",
        lambda x: [
            *[x.sum(0), x.mean(-1), x.amax(0), x.max(0), x.argmax(0), x.cumsum(0), x.softmax(0)],
            *[x.sort(0), x.topk(1), x.any(0), x.flip(0), x.squeeze(0), x.flatten(), x.t()],
        ],
        "",
    ),
    case(
        "norms", each("linalg_vector_norm", *grid((0, 1, 2, 3, float("inf")), (None, [1]))), "n m"
    ),
    case(
        "cdist", each("_cdist_forward", *grid((0, 1, 2, 2.5, float("inf")), [None])), "k n 3", "m 3"
    ),
    case("pdist", each("_pdist_forward", (1,), (2,), (3,)), "n m"),
]


def views(x):
    n, m = x.shape[:2]
    return [
        *each("alias clone contiguous detach")(x),
        *each("view reshape", ([-1],), ([m, -1, n],), ([n * m, 6],))(x),
        *each("permute", ([2, 0, 1],), ([-1, 1, 0],))(x),
        *each("unsqueeze", (0,), (-1,), (2,))(x),
        *each("select", (0, 0), (1, -1), (-1, 4), (0, n - 1), overload="int")(x),
        *each(
            "slice", *grid([1], (None, 1, -2, 50), (None, -1, 2**63 - 1), (1, 2)), overload="Tensor"
        )(x),
        *each("diagonal", (), (1, 0, 2), (-2, -1, 1), (9, 0, 1))(x),
        *each("flip", ([0],), ([-1, 1],), ([],))(x),
        *each("roll", ([1], [0]), ([-2, 7], [1, 2]), ([3],))(x),
        *each("repeat", ([1, 2, 1],), ([2, 1, n, 0],))(x),
        *each("tril triu", (0,), (-1,), (2,))(x),
        *each("split_with_sizes", ([1, 0, 5], -1), ([m - 1, 1], 1))(x),
        *[x.split(4, -1), x.chunk(4, 2), x.unbind(2), x.narrow(1, -2, 1), x.mT, x.transpose(0, -1)],
        *[x.flatten(1), x.unflatten(2, (-1, 2)), x.movedim(0, 2), x.unfold(2, 3, 2), x[0].t()],
        *[
            x[:, :1].expand(2, -1, m, 6),
            x[:1].expand_as(x),
            x.tile(2),
            x.transpose(0, 1).reshape(-1),
        ],
        *[
            aten.squeeze.dim(x[:, :1], 1),
            aten.squeeze.dim(x, 2),
            aten.squeeze.dims(x[:1, :1], [0, 1, 2]),
        ],
    ]


def factories(x):
    n = x.shape[0]
    return [
        *each("arange", (0, n, 1), (n, -2, -2), (0.5, n, 0.3), (2, 2, 1), overload="start_step")(),
        *[torch.arange(n), torch.arange(n, dtype=bfloat16), torch.arange(1, 4, 0.5, dtype=float64)],
        *[torch.full((n, 2), v) for v in (1, 2.5, True, n)],
        *[torch.full_like(x, 2.5, dtype=t) for t in (None, int32, torch.bool)],
        *[
            torch.zeros(n),
            torch.ones(2, n),
            torch.zeros_like(x),
            torch.ones_like(x),
            torch.eye(n, 2),
        ],
        *[x.new_zeros(n), x.new_ones(()), x.new_full((2,), 3), aten.fill.Scalar(x, 4)],
        *[aten.scalar_tensor(v, dtype=t) for v, t in ((2, None), (n, int32), (0.1, float16))],
        *[torch.empty(n, 2).fill_(1), torch.empty_strided((n, 2), (1, n)).zero_()],
        *[
            torch.tensor([1.5, 2]) * x[0],
            torch.linspace(0, 1, 5),
            torch.linspace(2, 3, 1),
            torch.linspace(4.3, 1, 9, dtype=int32),
            torch.arange(-0.9, 4, 2.0, dtype=int32),
        ],
    ]


def layouts(x):
    (n, m), y = x.shape, x.t() * 2
    return [
        aten.as_strided(x, [m, n], [1, m]),
        aten.as_strided(x, [n, 2], [1, 1], 1),
        aten.as_strided(x[1:], [2], [1]),
        aten.as_strided(x[1:, 1:], [2], [m], 0),
        aten.as_strided(y, [n * m], [1]),
        x * aten.sym_stride.int(y, 1) + aten.sym_storage_offset.default(x[1:]),
        x * aten.sym_numel.default(x) + aten.sym_size.int(x, -1),
    ]


SHAPES = [
    case("views", views, "n m 6"),
    case("factories", factories, "n", grad=False),
    case("layouts", layouts, "n m", grad=False),
    case(
        "conversions",
        lambda x, i: [
            *[aten._to_copy(x, dtype=t) for t in (None, int32, torch.bool, float16, bfloat16)],
            *[x.float(), x.to(i), i.type_as(x), x.to("cpu", copy=True), x.view(int64)],
            aten.copy(x, i[0]),
        ],
        "n m",
        INTS,
        grad=False,
    ),
    case(
        "joining",
        lambda x, y: [
            torch.cat([x, y], -2),
            torch.cat([torch.zeros(0), x], 1),
            torch.stack([x, x], -1),
        ],
        "n m",
        "k m",
    ),
    case(
        "padding",
        lambda x: [
            *each("constant_pad_nd", ([1, 2],), ([-1, 2, 0, -2], 1.5), ([0, 0, 0, 0, 1, 0], -1))(x),
            *each("reflection_pad1d replication_pad1d", ([2, 3],), ([-1, 2],))(x),
            *each("reflection_pad2d replication_pad2d", ([1, 0, 2, 3],), ([-1, 1, 1, -2],))(x),
            *[
                F.pad(x, (2, 1, 0, 3), mode)
                for mode in ("constant", "reflect", "replicate", "circular")
            ],
            F.pad(x, (0, -x.shape[-1] % 4)),
        ],
        "n h w",
    ),
    case(
        "complex",
        lambda x: torch.view_as_real(
            torch.view_as_complex(x) * torch.polar(x[..., 0].abs(), x[..., 1])
        ),
        "n 2",
        grad=False,
        lowers=False,
    ),
]

ROWS = Arg("k", below="n")


def scatters(x, index, source):
    reduces = grid(("sum", "prod", "mean", "amax", "amin"), BOTH)
    return [
        aten.gather(x, 0, index),
        aten.gather(x.t(), -1, index.t()),
        aten.scatter.src(x, 0, index[:1], source[:1]),
        aten.scatter.value(x, 0, index, 2),
        aten.scatter_add(x, 0, index, source),
        *[
            aten.scatter_reduce.two(x, 0, index, source, how, include_self=own)
            for how, own in reduces
        ],
    ]


def bags(weight, index, factors):
    offsets, ends = torch.tensor([0, 2, 2, 5]), torch.tensor([0, 3, 7])
    return [
        *[aten._embedding_bag(weight, index, offsets, False, mode)[0] for mode in range(3)],
        aten._embedding_bag(weight, index, ends, False, 0, False, factors, True)[0],
        *[aten._embedding_bag(weight, index, ends, False, m, padding_idx=1)[0] for m in (1, 2)],
    ]


INDEXING = [
    case(
        "index",
        lambda x, i, j, mask: [
            *[x[i], x[:, j], x[i, j], x[i[:, None], j], x[i, :, j % 2], x[-1 - i], x[i.int()]],
            *[x[mask], x[:, mask[0]], x[mask] + x[mask], x.masked_select(mask[..., None])],
            *[x.index_select(0, i), x.index_select(-2, j.int()), x.index_select(0, i[0])],
            *[
                aten.nonzero(mask),
                torch.where(mask),
                x.repeat_interleave(2, 1),
                x[:, 0, 0].take_along_dim(i),
            ],
        ],
        "n m 2",
        ROWS,
        Arg("k", below="m"),
        MASK,
    ),
    case(
        "index-put",
        lambda x, i, v, mask: [
            *[aten.index_put(x, [i], v, True), aten.index_put(x, [i[:1]], v[0])],
            *[aten.index_put(x.t(), [None, i], v.t(), True), aten.index_put(x, [mask], v[0, 0])],
            *[x.index_add(0, i, v, alpha=2), x.index_copy(0, i[:1], v[:1]), x.index_fill(0, i, 2)],
            *[aten.masked_scatter(x, mask, x.t() * 2), aten.masked_scatter(x, mask[0], x + 1)],
            *[aten.select_scatter(x, v[0], 0, -1), aten.slice_scatter(x, v[:1], 0, -1)],
            aten.slice_scatter(x, x[:, ::2] * 2, 1, None, None, 2),
        ],
        "n m",
        ROWS,
        "k m",
        MASK,
    ),
    case("scatter", scatters, "n m", Arg("k m", below="n"), "k m"),
    case(
        "scatter-shorter", scatters, Arg("n 4", int32), Arg("k 2", below="n"), Arg("k+1 3", int32)
    ),
    case(
        "scatter-by-name",
        lambda x, i: [x.scatter(0, i, 2, reduce=how) for how in ("add", "multiply")],
        "n m",
        Arg("k m", below="n"),
        grad=False,
    ),
    case("embedding", each("embedding", (), (1,)), "n m", Arg("k m", below="n")),
    case(
        "bag-module", lambda w, i: F.embedding_bag(i, w, mode="max"), "3 4", Arg("2 5", below="3")
    ),
    case("embedding-bag", bags, "n m", Arg("7", below="n"), "7"),
    case(
        "counts",
        lambda x, i: [
            x.repeat_interleave(i, 0),
            torch.repeat_interleave(i),
            torch.bincount(i),
            torch.bucketize(x, torch.tensor([-1.0, 0, 1])),
            F.one_hot(i, 4),
            torch.zeros(aten._local_scalar_dense(i.sum())),
        ],
        "n",
        Arg("n", below="4"),
    ),
]


def convolutions(x, w, b):
    return [
        F.conv2d(x, w, b),
        F.conv2d(x, w, None, (2, 3), (1, 2), (2, 1)),
        F.conv2d(x, w[:, :2], b, 2, 1, groups=2),
        F.conv2d(x, w[:4, :1], None, padding="same", groups=4),
        F.conv2d(x[0], w[..., :1, :1], b, 2, "valid"),
        F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, 3, 2),
        aten.convolution(x, w, b, [2], [1], [1], False, [0], 1),
        F.conv3d(x[:, None], w[:, None], b, padding=1),
    ]


def transposed(x, w, b):
    return [
        F.conv_transpose2d(x, w, b),
        F.conv_transpose2d(x, w, None, (2, 3), (1, 2), (1, 0), 2, (2, 1)),
        F.conv_transpose1d(x[:, :, 0], w[:, :, 0], b, 3, 0, 2),
        aten.convolution(x, w, b, [1, 2], [2, 0], [3, 1], True, [2, 1], 1),
    ]


def attention(q, k, v, mask, bias):
    attend = F.scaled_dot_product_attention
    return [
        attend(q, k, v),
        attend(q, k, v, is_causal=True, scale=0.3),
        attend(q, k, v, mask),
        attend(q, k, v, bias),
        attend(q, k, v, mask & mask[:, :1]),  # Some queries see no key.
        attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        attend(q, k[:1, :1], v[:1, :1]),
        attend(q[0, 0], k[0, 0], v[0, 0]),
    ]


def norms(x, w, b):
    n, _, h, width = x.shape
    last, mean, var = x.movedim(1, -1), b.detach(), w.detach().abs()
    return [
        *[F.layer_norm(last, [4], *tail) for tail in ((), (w, b), (w, None, 0.5))],
        *[F.rms_norm(last, [4], *tail) for tail in ((), (w, 0.5))],
        *[F.group_norm(x, 2), F.group_norm(x, 4, w, b, 0.5), F.instance_norm(x, weight=w, bias=b)],
        *[F.batch_norm(x, mean, var, w, b), F.batch_norm(x, None, None, training=True)],
        aten.native_layer_norm(last, [width, 4], None, None, 1e-3),
        aten.native_group_norm(x, w, b, n, 4, h * width, 2, 1e-3),
        aten._native_batch_norm_legit_no_training(x, None, b, mean, var, 0.1, 1e-3)[0],
        aten._native_batch_norm_legit.no_stats(x, w, b, True, 0.1, 1e-3),
    ]


def running_statistics(x, mean, var):
    first = aten._native_batch_norm_legit.default(x, None, None, mean, var, True, 0.3, 1e-3)
    return first, F.batch_norm(x * 2, mean, var, training=True), mean + var


def products(x, y, b):
    return [
        *[aten.mm(x, y), aten.bmm(x[None], y[None]), x[None, None] @ y, x @ y[:, 0], x[0] @ x[0]],
        *[aten.addmm(b, x, y), aten.addmm(b[:1], x, y), aten.addmm(x @ y, x, y, beta=2, alpha=3)],
        *[F.linear(x, y.t(), b), F.linear(x[0], y.t()), F.linear(x[None], y[:, 0])],
        *[torch.baddbmm(b, x[None], y[None], beta=0), torch.outer(b, b), torch.mv(x, y[:, 0])],
        torch.einsum("ij, jk -> ki", x, y),
    ]


POOLS = [
    ([2], [], [0], False),
    ([3], [2], [1], True),
    ([3, 2], [1, 3], [1, 0], True),
    ([2], [2], [1], True),
]


def pools(x):
    return [
        *[aten.max_pool2d_with_indices(x, k, s, p, [1], up) for k, s, p, up in POOLS],
        *[aten.avg_pool2d(x, *tail, counts) for tail in POOLS for counts in BOTH],
        *[aten.avg_pool1d(x[0], [3], [2], [1], *tail) for tail in grid(BOTH, BOTH)],
        *[F.max_pool2d(x[0], 2, 1, 1, 2), F.avg_pool2d(x, 2, divisor_override=3)],
        *each("_adaptive_avg_pool2d", ([1, 1],), ([3, 4],), ([5, 20],))(x),
        *[aten.adaptive_avg_pool1d(x[0], [3]), F.adaptive_avg_pool2d(x, (None, 2))],
        F.adaptive_max_pool2d(x, (2, 3), True),
    ]


def columns(x):
    return [
        [unfolded := F.unfold(x, kernel, *tail), aten.col2im(unfolded, x.shape[2:], kernel, *tail)]
        for kernel, *tail in ([[2, 2], [1, 1], [0, 0], [1, 1]], [[3, 2], [1, 2], [1, 2], [2, 3]])
    ]


SCALINGS = [
    ([5, 17], None),
    (None, [2.0, 2.0]),
    (None, [0.7, 1.3]),
    ([1, 1], None),
    (None, [1.05, 3.0]),
]


def resizing(x):
    return [
        *[aten.upsample_nearest2d.vec(x, *tail) for tail in SCALINGS],
        *[
            aten.upsample_bilinear2d.vec(x, size, corners, by)
            for size, by in SCALINGS
            for corners in BOTH
        ],
        *[F.interpolate(x, (5, 17), mode="bicubic", align_corners=corners) for corners in BOTH],
        *[F.interpolate(x[0], 11, mode=mode) for mode in ("nearest", "nearest-exact", "linear")],
    ]


LAYERS = [
    case("products", products, "n m", "m k", "k"),
    case("products-integers", products, INTS, Arg("m k", int64), Arg("k", int64)),
    case("products-bfloat16", products, *[Arg(s, bfloat16, 0) for s in ("n m", "m k", "k")]),
    case("convolutions", convolutions, IMAGE, "6 4 3 2", "6"),
    case(
        "convolutions-bfloat16",
        convolutions,
        *[Arg(s, bfloat16, 0) for s in (IMAGE, "6 4 3 2", "6")],
    ),
    case("transposed", transposed, IMAGE, "4 3 3 2", "3"),
    case("attention", attention, "k 4 n 3", "k 4 m 3", "k 4 m 5", MASK, "4 n m"),
    case("normalization", norms, IMAGE, "4", "4"),
    case(
        "normalization-bfloat16",
        norms,
        Arg(IMAGE, bfloat16),
        Arg("4", bfloat16, 1),
        Arg("4", bfloat16),
    ),
    case("running-statistics", running_statistics, "n 4 m", "4", Arg("4", lo=1), grad=False),
    case("dropout", lambda x: [aten.native_dropout(x, 0.5, False), F.dropout(x, 0.0) + 1], "n m"),
    case("pools", pools, "n 2 h w"),
    case("pools-1d", each("max_pool1d", ([3], [2]), ([2], [], [1], [2], True)), "n 2 9"),
    case("pools-whole", lambda x: F.avg_pool2d(x, x.shape[2:]), "n 2 h w", pins=True),
    case(
        "pools-special",
        lambda x: [aten.max_pool2d_with_indices(x, [3], [2], [1]), F.adaptive_avg_pool2d(x, 5)],
        Arg("n h w", float32, special=True),
    ),
    case(
        "pools-ties", lambda x: F.max_pool2d(x - x.detach() + x.detach().round(), 3, 2, 1), "n h w"
    ),
    case("columns", columns, "n 2 h w"),
    case("resizing", resizing, "n 2 h w", grad=False),
    case("resizing-gradient", lambda x: F.interpolate(x, (5, 17), mode="bilinear"), "n 2 h w"),
    *[
        case(
            f"grid-{mode}",
            each("grid_sampler_2d", *grid([mode], range(3), BOTH)),
            "n 2 h w" if mode < 2 else "2 2 5 4",  # Symbolic sizes take PyTorch seconds here.
            "n k m 2" if mode < 2 else "2 3 4 2",
        )
        for mode in range(3)
    ],
]


def write_through_views(x, y):
    x[1:, ::2] += 1
    x.t()[0].mul_(y[:, 0])
    x.diagonal().zero_()
    flat = y.view(-1)
    y.add_(1)
    flat[0] = 5
    return flat * 2, y.sum(), x


def write_where_layout_decides(x):
    base = x.t() * 2  # PyTorch keeps the order of x, so only some of these are views.
    copied, view, same = base.reshape(-1), base.t().reshape(-1), base.to(float64)
    dense, kept = base.contiguous(), base.clone()
    view[1:] += 1
    copied[0] = 7
    dense.neg_()
    same[0] *= 3
    return base, copied, view, dense, kept


def write_results(x, i):
    total, flipped = x.sum(), x.flip(0)
    total += 1
    flipped.relu_().clamp_(max=2).masked_fill_(x > 2, -1)
    flipped[i] = 3.0
    flipped.index_copy_(0, i[:1], x[:1]).unsqueeze_(0)
    layer = F.linear(x, x).view(-1, 1)
    layer /= 2
    mask = x > 0
    mask &= x < 1
    return total, flipped, layer, mask, x.long().add_(2).div_(2, rounding_mode="floor")


WRITES = [
    case("write-through-views", write_through_views, "n m", "n m", grad=False),
    case("write-where-layout-decides", write_where_layout_decides, "n+1 m+1"),
    case("write-results", write_results, "n m", ROWS, grad=False),
]

# These have no rule, and come in by PyTorch's decompositions.
EXPANDED = [
    case(
        "expanded",
        lambda x, y: [
            *[F.glu(x[:, :2]), F.logsigmoid(x), F.selu(x), F.normalize(x), F.prelu(x, y[0, :1])],
            *[torch.lerp(x, y, 0.3), torch.addcmul(x, x, y), F.mse_loss(x, y), x.hardshrink()],
            *[F.cosine_similarity(x, y), torch.meshgrid(x[0], y[:, 0], indexing="ij"), x.diff()],
            *[x.norm(dim=0), torch.hstack([x, y]), x.count_nonzero(), x.frac(), x[0].diag_embed()],
        ],
        "n m",
        "n m",
    ),
    # The export fixes the length only after it has traced the split.
    case(
        "fixed-late",
        lambda x: [x.tensor_split([x.shape[0] - 1]), x + x.new_ones(3)],
        "n",
        pins=True,
    ),
    # PyTorch's decompositions of these work in place.
    case(
        "expanded-in-place",
        lambda x, y: [
            torch.lstm_cell(x, [y, -y], x[:1].expand(8, -1), y[:1].expand(8, -1)),
            torch.gru_cell(x, y, x[:1].expand(6, -1), y[:1].expand(6, -1)),
            torch.rnn_tanh_cell(x, y, x[:2], y[:2], x[0], y[0]),
            *[F.hinge_embedding_loss(x, y.sign()), F.cosine_embedding_loss(x, y, x[:, 0].sign())],
            x.quantile(0.3, 1),
        ],
        "n+1 2",
        "n+1 2",
        pins=True,
    ),
    case("loss", lambda x, i: F.cross_entropy(x, i, ignore_index=1), "k n", ROWS),
    case("pixels", lambda x: [F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)], IMAGE),
]


def ranks(x):
    return [
        *each("cummax cummin", (0,), (-1,))(x),
        *[x.kthvalue(1, 0)[0], x.kthvalue(x.shape[1], keepdim=True)[0]],
        *[x.median(), x.median(0)[0], x.median(-1, True)[0]],
    ]


def distinct(x):
    return [
        *[torch.unique(x), torch.unique(x, return_inverse=True, return_counts=True)],
        *[torch.unique_consecutive(x // 5), torch.unique_consecutive(x // 5, True, True)],
    ]


def searches(edges, x):
    ordered, sorter = edges.sort()
    return [
        *[torch.searchsorted(ordered, x, right=right) for right in BOTH],
        torch.searchsorted(edges, x, side="right", sorter=sorter, out_int32=True),
        *[torch.searchsorted(edges[0], x, sorter=sorter[0]), torch.searchsorted(ordered[0], 2)],
    ]


def antialiased(x, factors=(0.45, 1.3)):
    return [
        F.interpolate(x, mode=mode, antialias=True, align_corners=corners, **size)
        for mode, corners in grid(["bilinear", "bicubic"], BOTH)
        for size in ({"size": (3, 17)}, {"size": (1, 2)}, {"scale_factor": factors})
    ]


def padded_bags(weight, indices):
    offsets = torch.tensor([0, 1])
    return [
        aten.embedding_bag(weight, indices, offsets, False, mode, False, None, False, padding)[0]
        for mode, padding in grid(range(3), [None, 0, -1, -2])
    ]


def conjugates(x):
    z = torch.complex(x, x.flip(0))
    mirrored = z.conj()
    before = (z * mirrored.exp()).imag
    mirrored[0] += 1j
    z[-1] *= 2j
    return before, z.imag + 0, (mirrored + 0).imag


# These are not tagged `core`, and PyTorch does not decompose them.
BEYOND_CORE = [
    case("ranks", ranks, "n m"),
    case("ranks-special", ranks, ODD),
    case("ranks-ties", ranks, Arg("n m", int64, -1, 1)),
    case("ranks-places", lambda x: [x.kthvalue(1), x.median(0), x.logcumsumexp(1)], "n m"),
    case("rrelu", lambda x: [F.rrelu(x), F.rrelu(x, 0.2, 0.9)], "n m"),
    case("conjugates", conjugates, "n 4", grad=False, lowers=False),
    case("distinct", distinct, INTS),
    case("histogram", each("histc", (4,), (5, -1, 2), (3, -3, 3)), "n m", grad=False),
    case("histogram-edges", each("histc", (7, 0, 6), (2, 1, 2.5)), ODD),
    case("histogram-constant", lambda x: (x * 0).histc(3), "n m", grad=False),
    case("searches", searches, INTS, Arg("n k", int64, -9, 9)),
    case("antialiased", antialiased, "n 2 h w"),
    # PyTorch's forward skips an axis that keeps its size, and its backward does not.
    case("antialiased-kept", lambda x: antialiased(x, (1.05, 0.7)), "n 2 h w", grad=False),
    case("padded-bags", padded_bags, "2 4", Arg("h", below="2")),
    case(
        "index-reduce",
        lambda x, i, y: [
            x.index_reduce(dim, i, y, how, include_self=own)
            for dim, how, own in grid([0, -2], ["prod", "mean", "amax", "amin"], BOTH)
        ],
        "n m",
        Arg("k", below="n"),
        "k m",
        grad=False,
    ),
    case(
        "more-products",
        lambda x, y: [
            *[torch.addbmm(x[0, :, :1], x, y.mT, beta=beta, alpha=2) for beta in (0, 0.5)],
            F.bilinear(x[..., :2], y, x[:1, :1].expand(3, 2, -1) + y[0, 0], x[0, 0, :1].expand(3)),
            *[torch.einsum(text, x, y) for text in ("...i,...i->i", "...i, ...j ->")],
        ],
        "k n m+2",
        "k n m+2",
    ),
]

CASES = [*POINTWISE, *REDUCTIONS, *SHAPES, *INDEXING, *LAYERS, *WRITES, *EXPANDED, *BEYOND_CORE]
