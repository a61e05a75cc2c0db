"""Corners of indexing and rearranging: each statement does on Tensors what it does on arrays."""

import warnings

import numpy as np
import pytest

import opreg
import opreg.numpy as xp

STATEMENTS = """
r = x[1.0]
r = x["a"]
r = x[[0.5]]
r = x[x]
r = x[..., ...]
r = x[0, 0, 0]
r = x[2]
r = x[[2]]
r = x[[0, 1], [0, 1, 2]]
r = x[0.5:]
r = x[::0]
r = x[i > 0]
r = x[[[0], [0, 1]]]
r = x[[], 7]
r = x[[], [7]]
r = x[np.zeros(0, bool)]
r = x[range(2)]
r = x[(0, 1), (2, 0)]
r = x[[True, False]]
r = x[[x[0, 0] > 0, True]]
r = x[True, 0]
r = x[10**30]
r = x[:10**30]
r = x[:, :0][[5]]
x[0, 0] = np.ones(1)
x[0, 0] = [1]
x[0, 0, ...] = np.ones(1)
x[0] = [[1, 2, 3]]
x[0] = np.ones((1, 3))
x[0] = [i[0], 2, x[1, 1]]
x[0] = np.ones(2)
x[[0]] = [[[1, 2, 3]]]
x[[0, 5]] = 9
x[x > 1] = np.ones((1, 1))
x[x > 1, ...] = np.ones((1, 1))
x[x > 1] = [1, 2]
x[x > 1] = [1, 2, 3, 4]
x[0] = 1j
x[0, 0][...] = 1
x[0, 0][None][0] = 9
np.broadcast_to(i, (2, 3))[[0]] = 1
np.diagonal(x)[0] = 1
i[0] = 300
i[[0]] = 300
i[[0]] = np.nan
i[i > 0] = 2.7
i[i % 3] = i + 1
b[b[::-1]] = False
np.add.at(i, [0, 0], 100)
np.add.at(i, [0], 300)
np.less.at(i, [0], 300)
np.true_divide.at(i, [0], 300)
np.add.at(i.view(np.uint8), [0], -1)
h = x.astype(np.float16); np.floor_divide.at(h, 0, 0.1); x[...] = h
np.add.at(i, [0, 0], 1.5)
np.add.at(x, [0], np.ones((1, 1, 3)))
np.add.at(x, (0, 0), 1)
np.add.at(x, x > 2, 1)
np.add.at(i, [1, 2], i[:2])
np.subtract.at(b, [0], True)
np.maximum.at(i, [0, 0], [300, 50])
r = np.take(x, [True, False])
r = np.take(x, x)
r = np.take(x, [])
r = np.take(x, 6)
r = np.take(x, 0, axis=2)
r = np.take(x, 0, mode="round")
r = xp.take(np.arange(9), i)
r = np.take(x[0, 0], [0, -1])
r = np.take(x, [0, 1, 0], axis=0, out=x[:1])
r = np.take_along_axis(x, i, 1)
r = np.take_along_axis(x, i % 2, None)
r = np.take_along_axis(x, x, 1)
np.put_along_axis(x, i % 2, 9, None)
np.put(x, [-7], 1)
np.put(x, [-6, 5], [8])
np.put(x, [0], [])
np.put(x[:0], [0], 1)
np.putmask(x, i, 1)
np.putmask(i, b, x[0])
np.putmask(x.T, x > 1, [7, 8])
np.copyto(i, 300)
np.copyto(i, 1.5)
np.copyto(i, x[0])
np.copyto(i, x[:1], "unsafe")
np.copyto(i, x, "unsafe")
np.copyto(x, 1, where=i)
np.copyto(x, 1, where=[1, 0, 1])
np.copyto(x, 1, where=False)
np.fill_diagonal(i, 1)
r = np.nonzero(x[0, 0])
r = np.compress([1, 1, 1], x, 0)
r = np.compress([1, 0, 0], x, 0)
r = np.compress(x > 0, x)
r = np.unravel_index(i + 4, (2, 3))
r = np.unravel_index(i - 1, (2, 3))
r = np.bincount(i - 2)
r = np.bincount(i, i[:2])
r = np.bincount(i, minlength=-1)
r = np.reshape(x, (4, -1))
r = np.reshape(x, 6, order="K")
r = np.reshape(x.T, 6, copy=False)
r = np.reshape(x.T, 6, order="F", copy=False)
r = np.reshape(i[:, None][:, [0, 0]].ravel(), (3, 2), order="F")
r = np.ravel(np.broadcast_to(x.T[:, None], (3, 4, 2)), "K")
r = np.ravel(x[::-1].T, "K")
r = np.transpose(x, (0, 0))
r = np.transpose(x, (0,))
r = np.moveaxis(x, (0, 1), 0)
r = np.swapaxes(x, 0, 2)
r = np.squeeze(x, 0)
r = np.expand_dims(x, (0, 0))
r = np.expand_dims(x, 3)
r = np.broadcast_to(x, (3,))
r = np.matrix_transpose(i)
r = np.fliplr(i)
r = np.rot90(x, axes=(0, 0))
r = np.concatenate([x, i])
r = np.concatenate([x, x.T])
r = np.concatenate([x[0, 0], x[0, 1]])
r = np.concatenate(x)
r = np.concatenate([i, 3], axis=None)
r = np.concatenate([x, x], dtype=np.int8)
r = np.concatenate([x, x], dtype=np.int8, casting="unsafe")
r = np.concatenate([i, i], out=x)
r = np.stack([x, x.T])
r = np.stack([x, i])
r = np.append(i, 3)
r = np.block([[i], i])
r = np.block([i, (1, 2)])
r = np.split(x, 2, axis=1)
r = np.array_split(x, 0)
r = np.split(x, i, axis=1)
r = np.vsplit(i, 1)
r = np.tile(x, -1)
r = np.tile(x, ())
r = np.tile(x.T, (1, 1))
r = np.repeat(x, -1)
r = np.repeat(x, [1, 2], axis=1)
r = np.repeat(x, i - 2, axis=1)
r = np.repeat(x, b, axis=1)
r = np.repeat(x, i[1], axis=1)
r = xp.repeat(np.arange(3), i)
r = np.roll(x, (1, 2, 3), (0, 1))
r = np.roll(x, (1, 2), 1)
r = np.roll(x, i[0])
r = np.delete(x, 3, 1)
r = np.delete(x, [0, 0, -1], 1)
r = np.delete(x, [], 1)
r = np.delete(x, b, 0)
r = np.diag(x[None])
r = np.diagonal(x, 0, 1, 1)
r = np.lib.stride_tricks.sliding_window_view(x, (3, 1))
r = np.lib.stride_tricks.sliding_window_view(x, 2)
np.lib.stride_tricks.sliding_window_view(x, 2, 1, writeable=True)[0, 1] = 9
r = np.pad(x, -1)
r = np.pad(x, 1.5)
r = np.pad(x, (1, 2, 3))
r = np.pad(x, [[1], [2]])
r = np.pad(x, np.array([[1, 0], [0, 2]]))
r = np.pad(x, i[:2])
r = np.pad(x, 1, "mirror")
r = np.pad(x, 1, "edge", constant_values=1)
r = np.pad(x[:0], 1, "edge")
r = np.pad(x, 1, "maximum", stat_length=0)
r = np.pad(x, 1, constant_values=(np.nan, -np.inf))
r = np.pad(i, 1, constant_values=300)
r = np.pad(x[0, 0], 1)
""".strip().splitlines()

CAUGHT = (IndexError, TypeError, ValueError, OverflowError)


def arrays():
    return np.arange(6.0).reshape(2, 3), np.array([1, 2, 0], np.int8), np.array([True, True, False])


def function_of(statement):
    def fn(x, i, b):
        scope = {"np": np, "x": x, "i": i, "b": b, "r": None}
        scope["xp"] = xp if isinstance(x, opreg.Tensor) else np
        exec(statement, scope)
        return scope["r"]

    return fn


WAYS = {
    "eager": lambda fn, *args: fn(*map(xp.asarray, args)),
    "captured": lambda fn, *args: opreg.capture(fn)(*args)(*args),
    "decomposed": lambda fn, *args: opreg.decompose(opreg.capture(fn)(*args))(*args),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("statement", STATEMENTS)
def test_does_what_numpy_does(statement, way):
    fn, theirs, ours = function_of(statement), arrays(), arrays()
    try:
        want = fn(*theirs)
    except CAUGHT as error:
        with pytest.raises(opreg.OpregError) as raised, warnings.catch_warnings():
            warnings.simplefilter("error")
            WAYS[way](fn, *ours)
        if way == "eager":
            assert any(isinstance(raised.value, k) and isinstance(error, k) for k in CAUGHT)
            np.testing.assert_equal(ours, arrays())
        return
    got = WAYS[way](fn, *ours)
    pairs = zip(got, want, strict=True) if isinstance(want, list | tuple) else [(got, want)]
    for mine, other in [*pairs, *zip(ours, theirs, strict=True)]:
        np.testing.assert_array_equal(np.asarray(mine), np.asarray(other), strict=True)


def test_one_unchanged_mask_gives_one_size():
    x, mask = opreg.abstract(("n", 3), "float32"), opreg.abstract(("n", 3), "bool")
    first = x[mask].shape[0]
    assert first is x[mask].shape[0] is np.nonzero(mask)[1].shape[0]
    mask[0] = True
    assert first is not x[mask].shape[0]


@pytest.mark.parametrize("statement", ["x[x > 1] = 0", "x[:, b] = x[:, :1]", "x[x[:, 0] > 1] = i"])
def test_filling_under_a_mask_counts_nothing(statement):
    graph = opreg.capture(function_of(statement), dynamic=True)(*arrays())
    assert not any("nonzero" in node.op.name for node in opreg.decompose(graph).nodes)


@pytest.mark.parametrize(
    "write",
    [
        lambda bare, x: np.copyto(bare, x),
        lambda bare, x: np.put(bare, [0, 1], x),
        lambda bare, x: np.putmask(bare, x > 0, 1.0),
        lambda bare, x: np.put_along_axis(bare, np.arange(2), x, 0),
        lambda bare, x: np.add.at(bare, [0, 1], x),
    ],
)
def test_a_bare_array_takes_traced_data_only_if_the_function_made_it(write):
    bare = np.zeros(2)
    write(bare, xp.ones(2))
    assert bare.tolist() == [1, 1]
    with pytest.raises(opreg.ConversionError, match="zeros_like"):
        opreg.capture(lambda x: write(bare, x))(np.ones(2))

    def fills(x):
        own = np.zeros(2)
        write(own, x)
        return own

    x = np.array([-1.0, 2])
    assert opreg.capture(fills)(np.ones(2))(x).tolist() == fills(x).tolist()


def test_a_row_of_a_large_array_is_written_in_place():
    def fn(cache, at, row):
        cache[:, at] = row
        cache[at[0]][0] = 1

    graph = opreg.capture(fn)(np.zeros((4, 5, 6)), np.array([1]), np.ones(6))
    assert not graph.copies()
