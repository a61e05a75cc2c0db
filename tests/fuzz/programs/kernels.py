"""The custom kernels of the random programs, on plain NumPy. This module does not import opreg.

Most give another answer if their arguments overlap differently, some if they lie differently in
memory. Each notes in `JOURNAL` what it saw.
"""

import functools
import itertools

import numpy as np


class Journal:
    def __init__(self):
        self.watching = True  # Off while memory is measured.
        # For the oracle of `vmap`, under which each effect happens for all elements in turn.
        self.position, self.batch = 0, 1
        self.sees_gaps = True  # Not under `vmap`, which keeps an element's order in memory alone.
        self.clear()

    def count(self):
        return (len(self.effects) - 1) * self.batch + self.position + 1

    def clear(self):
        self.calls = []  # A kernel's name, its arguments' strides, and which of them overlap.
        self.effects = []  # A kernel's name and the data that it got.


JOURNAL = Journal()
KERNELS = {}
SCHEMAS = {}


def kernel(signature):
    def register(fn):
        @functools.wraps(fn)
        def noted(*args, **kwargs):
            args = [np.asarray(a) if isinstance(a, np.generic) else a for a in args]
            if JOURNAL.watching:
                JOURNAL.calls.append((fn.__name__, *_seen([*args, *kwargs.values()])))
            return fn(*args, **kwargs)

        KERNELS[fn.__name__] = noted
        SCHEMAS[fn.__name__] = f"fuzz::{fn.__name__}{signature}"
        return fn

    return register


def _seen(values):
    flat = [x for value in values for x in (value if type(value) is list else [value])]
    arrays = [x for x in flat if isinstance(x, np.ndarray)]
    # The stride of an axis with one element, or of an empty array, means nothing.
    strides = [
        tuple(s if n > 1 and x.size else 0 for s, n in zip(x.strides, x.shape, strict=True))
        for x in arrays
    ]
    pairs = itertools.combinations(range(len(arrays)), 2)
    return strides, [(i, j) for i, j in pairs if np.shares_memory(arrays[i], arrays[j])]


@kernel("(Tensor x, int n) -> Tensor")
def scale(x, n):
    return np.asarray(x * n)


@kernel("(Tensor x) -> (Tensor, Tensor[])")
def spread(x):
    return np.asarray(x + 1), [np.array(x, order="F"), np.asarray(x * 2)]


@kernel("(Tensor x) -> Tensor")
def in_memory_order(x):
    return x.flatten("K")


@kernel("(Tensor(a!) x) -> ()")
def stamp_layout(x):
    flags = (x if JOURNAL.sees_gaps else x.copy("K")).flags
    x += 1 if flags.c_contiguous else 2 if flags.f_contiguous else 3


@kernel("(Tensor(a!) x) -> Tensor(a!)")
def step(x):
    x *= 2
    x += 1
    return x


@kernel("(Tensor(a!) out, Tensor x) -> ()")
def accumulate(out, x):
    out += 1
    out += x


@kernel("(Tensor x, Tensor(a!) out) -> ()")
def reverse(x, out):
    for i in range(len(x)):
        out[i] = np.array(x[len(x) - 1 - i])


@kernel("(Tensor(a!) a, Tensor(b!) b) -> (Tensor(b!), Tensor(a!))")
def exchange(a, b):
    a += b
    b -= a
    return b, a


@kernel("(Tensor(a!)[] xs, int n) -> ()")
def bump_all(xs, n):
    for i, x in enumerate(xs):
        x *= 2
        x += n + i


@kernel("(Tensor x, Tensor(a!)? out=None) -> Tensor")
def maybe(x, out=None):
    if out is not None:
        out -= x
    return np.asarray(x * 3)


@kernel("(Tensor(a!) low, Tensor x, *, Tensor(b!) high) -> (Tensor, Tensor)")
def observe(low, x, *, high):
    before = x.copy()
    low -= 1
    high *= 2
    return before, np.asarray(x + 2)


@kernel("(Tensor(a) x) -> Tensor(a)")
def every_other(x):
    return x[::2]


@kernel("(Tensor(a) x) -> Tensor(a)")
def turned(x):
    return x.T[::-1]


@kernel("(Tensor(a) x) -> Tensor(a)[]")
def halves(x):
    return [x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]


@kernel("(Tensor(a) x, Tensor(b) y, bool first) -> Tensor(a|b)")
def pick(x, y, first):
    return (x if first else y)[...]


@kernel("(Tensor(a!) x, int n) -> Tensor(a)")
def scale_tail(x, n):
    x *= n
    return x[1:]


@kernel("(Tensor x) -> ()")
def note(x):
    JOURNAL.effects.append(("note", x.copy() if JOURNAL.watching else None))


@kernel("(Tensor x) -> Tensor")
def tick(x):
    JOURNAL.effects.append(("tick", x.copy() if JOURNAL.watching else None))
    return np.asarray(x + JOURNAL.count())


def blend(out, x):
    """Has no kernel: opreg gets this as a Composite."""
    doubled = x * 2
    out[...] -= 1
    out[...] += x
    return doubled[...]
