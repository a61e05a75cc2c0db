"""Chooses a program's arguments and closed-over Tensors, and how they lie in their buffers."""

import math

DTYPES = ["float64"] * 4 + ["float32", "int64", "int64", "int32"]
LARGE = 60_000  # Elements, so that arrays outweigh all else that a run allocates.

INPUT_FEATURES = (
    *("strided input", "transposed input", "offset input", "input passed twice"),
    *("overlapping inputs", "read-only input", "NumPy scalar input", "Python number input"),
    *("closed-over Tensor", "closed-over Tensor that overlaps an input"),
    *("0-d input", "input of another dtype"),
)


class Inputs:
    def __init__(self, rng, without, smooth, large):
        self.rng, self.without, self.smooth, self.large = rng, without, smooth, large
        self.buffers = []
        self.features = set()
        self.dtype = "float64" if smooth else rng.choice(DTYPES)
        self.shape = self.new_shape()
        self.arguments, self.held = [], []
        self._places = []  # The buffer, the shape and the expression of each array so far.
        for _ in range(rng.choice([1, 2, 2, 3])):
            self.arguments.append(self._argument())
        self._array_arguments = list(self._places)
        if self.chance(0.3, "closed-over Tensor"):
            shared = self.chance(0.15, "closed-over Tensor that overlaps an input")
            self.held.append(self._array(rng.choice(self._places)[0] if shared else None))
            if self.chance(0.15, "overlapping inputs"):
                self.held.append(self._array(self._places[-1][0]))
        if self.chance(0.06, "0-d input"):
            shared = self.chance(0.5, "overlapping inputs")
            self.arguments.append(f"b{0 if shared else self._buffer(self.dtype, 1)}[0, ...]")
        if not smooth and self.chance(0.04, "overlapping inputs", "input of another dtype"):
            self.arguments.append("b0[:1].view(np.uint8)[1:]")
        if self.chance(0.15, "NumPy scalar input"):
            self.arguments.append(f"b{self._buffer(self.dtype, 1)}[0]")
        if self.chance(0.15, "Python number input"):
            self.arguments.append(str(rng.randint(1, 2)))

    def chance(self, probability, *features):
        if self.rng.random() >= probability or not self.without.isdisjoint(features):
            return False
        self.features.update(features)
        return True

    def new_shape(self):
        rank = self.rng.choice([1, 1, 2, 2, 2, 3])
        shape = [
            self.rng.choice([1, 2, 3, 4, 4, 6] if rank > 1 else [4, 6, 8]) for _ in range(rank)
        ]
        factor = round((LARGE / math.prod(shape)) ** (1 / rank)) if self.large else 1
        return tuple(size * factor for size in shape)

    def rearranged(self):
        """The arguments again, with other layouts and overlaps, and at times other sizes."""
        features, grow = set(self.features), self.rng.random() < 0.3
        texts = list(self.arguments)
        for i, (buffer, shape, _) in enumerate(self._array_arguments):
            dtype = self.buffers[buffer][0]
            if grow or self.rng.random() < 0.6:
                kin = [b for b, _, _ in self._places if self.buffers[b][0] == dtype]
                shared = self.chance(0.3, "overlapping inputs")
                at = self.rng.choice(kin) if shared else self._buffer(dtype, 0)
                texts[i] = self._lay_out(at, tuple(size + 2 * grow for size in shape))
        self.features &= features
        return tuple(texts)

    def _argument(self):
        if self._places and self.chance(0.08, "input passed twice"):
            self._places.append(self.rng.choice(self._places))
            return self._places[-1][2]
        if self._places and self.chance(0.15, "overlapping inputs"):
            return self._array(self.rng.choice(self._places)[0])
        if self._places and self.chance(0.06, "read-only input"):
            text = self._array(None)
            return f"np.broadcast_to({text}[:1], {self._places[-1][1]})"
        return self._array(None)

    def _buffer(self, dtype, size):
        self.buffers.append([dtype, size])
        return len(self.buffers) - 1

    def _array(self, buffer):
        rng = self.rng
        if buffer is None:
            other = not self.smooth and rng.random() < 0.2
            buffer = self._buffer(rng.choice(DTYPES) if other else self.dtype, 0)
        shape = self.shape if rng.random() < 0.6 else self.new_shape()
        self._places.append((buffer, shape, self._lay_out(buffer, shape)))
        return self._places[-1][2]

    def _lay_out(self, buffer, shape):
        rng, axes = self.rng, range(len(shape))
        steps, order = [1] * len(shape), list(axes)
        if self.chance(0.2, "strided input"):
            steps[rng.choice(axes)] = rng.choice([2, -1, -2])
        if len(shape) > 1 and self.chance(0.25, "transposed input"):
            while order == list(axes):
                rng.shuffle(order)
        start = rng.randint(1, 3) if self.chance(0.25, "offset input") else 0
        stored = [shape[axis] * abs(steps[axis]) for axis in order]
        stop = start + math.prod(stored)
        self.buffers[buffer][1] = max(self.buffers[buffer][1], stop + rng.choice([0, 0, 2]))
        text = f"b{buffer}[{start}:{stop}]"
        if len(shape) > 1:
            text += f".reshape{tuple(stored)}"
        if order != list(axes):
            text += f".transpose{tuple(order.index(axis) for axis in axes)}"
        if set(steps) != {1}:
            text += f"[{', '.join(':' if step == 1 else f'::{step}' for step in steps)}]"
        return text
