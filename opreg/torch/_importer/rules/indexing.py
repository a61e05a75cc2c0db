"""Gathers and scatters. Only `index` and `index_put` take negative indices."""

from __future__ import annotations

from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core import Tensor, is_floating
from opreg._core.accumulation import as_dtype
from opreg._nn.defining import held
from opreg._ops import gather, views
from opreg._ops.basics import require
from opreg._ops.writes import assign
from opreg._symbolic import same
from opreg.torch._importer.rules.shapes import diagonal, select, sliced
from opreg.torch._importer.rules.table import Cast, Function, rule, rules

_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}


def _flat(indices: Any) -> Any:
    return as_dtype(views.reshape(indices, [indices.size]), np.dtype(np.int64))


def _strict(index: Any, size: Any) -> Any:
    """Negative indices moved out of bounds, where NumPy would count them from the end."""
    return xp.where(index < 0, size, index)


def _key(indices: Any) -> tuple[Any, ...]:
    return tuple(
        slice(None) if i is None else i != 0 if i.dtype == np.uint8 else i for i in indices
    )


def _on_copy(write: Function) -> Function:
    return lambda x, *rest: write(x.copy(), *rest)


@rule("index_put_ _index_put_impl_", Cast.RESULT)
def _index_put(x: Any, indices: Any, values: Any, accumulate: bool, unsafe: bool = False) -> Any:
    if accumulate:
        np.add.at(x, _key(indices), values)
    else:
        x[_key(indices)] = values
    return x


def _rows(x: Any, dim: int, index: Any) -> tuple[Any, Any]:
    """A view of `x` that has an axis, and the key of the slices that `index` names."""
    x = x if x.ndim else x[None]
    return x, gather.along(dim % x.ndim, _strict(_flat(index), x.shape[dim]))


@rule("index_copy_", Cast.RESULT)
def _index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    target, key = _rows(x, dim, index)
    target[key] = source
    return x


@rule("index_add", Cast.WORKING)
def _index_add(x: Any, dim: int, index: Any, source: Any, alpha: Any) -> Any:
    target, key = _rows(x.copy(), dim, index)
    np.add.at(target, key, source * alpha)
    return target


def _elements(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """The key of gather and scatter. Along the other axes `index` may be shorter than `x`."""
    key = list(xp.indices(index.shape, sparse=True))
    key[dim] = _strict(index, x.shape[dim])
    return tuple(key)


@rule("gather")
def _gather(x: Any, dim: int, index: Any) -> Any:
    x, index = xp.atleast_1d(x, index)
    return xp.zeros(index.shape, x.dtype) if same(index.size, 0) else x[_elements(x, dim, index)]


def _neutral(reduce: str, dtype: Any) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if is_floating(dtype):
        return np.inf if reduce == "amin" else -np.inf
    if dtype.kind == "b":
        return reduce == "amin"
    return np.iinfo(dtype).max if reduce == "amin" else np.iinfo(dtype).min


@rule("scatter.src|value", Cast.RESULT)
@rule("scatter_reduce.two", Cast.WORKING)
def _scatter(
    x: Any, dim: int, index: Any, source: Any, reduce: Any = None, own: bool = True
) -> Any:
    """With `own`, the elements of `x` take part in the reduction."""
    if same(index.size, 0):
        return x
    result, index = xp.atleast_1d(x).copy(), xp.atleast_1d(index)
    key = _elements(result, dim, index)
    if type(source) is Tensor:
        source = xp.atleast_1d(source)[tuple(slice(size) for size in index.shape)]
    if reduce is None:
        result[key] = source
        return result
    if not own:
        result[key] = _neutral(reduce, x.dtype)
    _REDUCERS[reduce].at(result, key, source)
    if reduce != "mean":
        return result
    counts = xp.full(result.shape, int(own), x.dtype)
    np.add.at(counts, key, xp.ones((), x.dtype))
    return (xp.divide if is_floating(x.dtype) else xp.floor_divide)(result, xp.maximum(counts, 1))


@rule("index_reduce", Cast.WORKING)
def _index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, own: bool) -> Any:
    source = xp.atleast_1d(source)
    spread = _flat(index)[(..., *[None] * (source.ndim - 1 - dim % source.ndim))]
    return _scatter(x, dim, xp.broadcast_to(spread, source.shape), source, reduce, own)


def _scattered(view: Function) -> Function:
    def scatter(x: Any, source: Any, *where: Any) -> Any:
        assign(view(result := x.copy(), *where), source)
        return result

    return scatter


@rule("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = xp.broadcast_arrays(x, mask)
    # One element in front gives the unmasked something to read, even from an empty source.
    pool = xp.concat([xp.zeros(1, x.dtype), xp.ravel(source)])
    return xp.where(mask, gather.take(pool, xp.cumsum(xp.ravel(mask)), 0).reshape(x.shape), x)


def _by_frequency(given: dict[str, Any]) -> str | None:
    return "scale_grad_by_freq" if given["scale_grad_by_freq"] else None


@rule("embedding", unless=_by_frequency)
def _embedding(weight: Any, indices: Any, padding: Any, by_frequency: bool) -> Any:
    rows = gather.take(weight, _flat(indices), 0).reshape(*indices.shape, *weight.shape[1:])
    if same(padding, -1):
        return rows
    return xp.where((indices == padding)[..., None], held(rows), rows)  # It is never trained.


@rule("_embedding_bag _embedding_bag_forward_only", Cast.WORKING, unless=_by_frequency)
def _embedding_bag(weight: Any, indices: Any, offsets: Any, *options: Any) -> Any:
    """Only the first result is given: the others are the scratch of PyTorch's backward."""
    _, mode, factors, ends_listed, padding = options
    count, indices = offsets.shape[0] - ends_listed, _flat(indices)
    rows = gather.take(weight, indices, 0)
    rows = rows if factors is None else rows * factors[:, None]
    # One bag more takes the padding, and all that is in no bag.
    bags = xp.searchsorted(_flat(offsets), xp.arange(indices.shape[0]), side="right") - 1
    bags = xp.where((indices == padding) | (bags < 0), count, bags)
    ones = xp.ones(indices.shape, weight.dtype)
    sizes = gather.scatter_add(xp.zeros(count + 1, weight.dtype), bags, ones, 0)[:, None]
    reduce = ("sum", "mean", "amax")[mode]
    total: Any = xp.full((count + 1, weight.shape[1]), _neutral(reduce, weight.dtype), weight.dtype)
    _REDUCERS[reduce].at(total, bags, rows)
    total = total / xp.maximum(sizes, 1) if reduce == "mean" else total
    return xp.where(sizes > 0, total, 0)[:count], None, None, None


@rule("embedding_bag.padding_idx", Cast.WORKING, unless=_by_frequency)
def _padded_bag(weight: Any, *given: Any) -> Any:
    """Here a negative padding counts from the end. For `_embedding_bag`, -1 means none."""
    *rest, padding = given
    return _embedding_bag(weight, *rest, -1 if padding is None else padding % weight.shape[0])


def _repeat(x: Any, repeats: Any, dim: int | None, size: Any) -> Any:
    result = xp.repeat(x, repeats, dim)
    if size is not None:
        require(result.shape[dim or 0] == size)
    return result


def _rank_in(edges: Any, x: Any, right: bool) -> Any:
    return xp.searchsorted(edges, x, side="right" if right else "left")


@rule("searchsorted.Tensor|Scalar")
def _search(edges: Any, x: Any, int32: bool, right: bool, side: Any, sorter: Any) -> Any:
    edges = edges if sorter is None else xp.take_along_axis(edges, sorter, -1)
    right = right or side == "right"
    if edges.ndim == 1:
        return _rank_in(edges, x, right)
    edges, x = edges[..., None, :], x[..., None]  # A sequence for each row: count who is in front.
    return xp.sum(~(edges > x) if right else ~(edges >= x), -1)


rules(
    Cast.RESULT,
    {
        "index.Tensor _unsafe_index.Tensor": lambda x, indices: x[_key(indices)],
        "index_put _unsafe_index_put": _on_copy(_index_put),
        "index_copy": _on_copy(_index_copy),
        "index_fill.int_Scalar|int_Tensor": lambda x, dim, index, value: _index_put(
            xp.atleast_1d(x).copy(), [*[None] * (dim % max(x.ndim, 1)), _flat(index)], value, False
        ),
        "index_select": lambda x, dim, index: gather.take(
            xp.atleast_1d(x), _flat(index), dim % max(x.ndim, 1)
        ),
        "select_scatter": _scattered(select),
        "diagonal_scatter": _scattered(diagonal),
        "slice_scatter": _scattered(sliced),
    },
)
rule("scatter.reduce|value_reduce", Cast.WORKING)(
    lambda *given: _scatter(*given[:4], "sum" if given[4] == "add" else "prod")
)
rule("scatter_add", Cast.WORKING)(lambda *given: _scatter(*given, "sum"))
rules(
    Cast.NONE,
    {
        "nonzero argwhere": xp.argwhere,
        "nonzero_numpy where": lambda x: xp.nonzero(xp.atleast_1d(x)),
        "masked_select": lambda x, mask: xp.extract(*xp.broadcast_arrays(mask, x)),
        "repeat_interleave.self_int|self_Tensor": _repeat,
        "repeat_interleave.Tensor": lambda n, size: _repeat(xp.arange(n.shape[0]), n, 0, size),
        "bucketize.Tensor": lambda x, edges, int32, right: _rank_in(edges, x, right),
        "take": xp.take,
        "bincount": xp.bincount,
    },
)
