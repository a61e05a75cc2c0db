"""A random program is Python text. The names that it is given decide whether it runs on opreg."""

import functools
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Program:
    """Arguments and closed-over Tensors are expressions on flat buffers called b0, b1, ...

    The body may use `np`, `xp`, the custom ops as `ops.<name>`, and two wrappers of an inner
    function: `captured` captures it on the spot, and `prepared` calls a graph made beforehand.
    """

    seed: int
    buffers: tuple[tuple[str, int], ...]  # The dtype and the length of each.
    arguments: tuple[tuple[str, str], ...]  # Each is a name and an expression.
    held: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, str], ...]
    body: tuple[str, ...]
    outputs: tuple[str, ...]
    # Arguments that lie otherwise in memory, or have other sizes, to try the guards with.
    rearranged: tuple[str, ...] = ()
    smooth: bool = False  # It is differentiable, and its data are not whole numbers.
    features: frozenset[str] = field(default=frozenset(), compare=False)

    def source(self):
        lines = [f"{name} = {text}" for name, text in self.constants]
        lines.append(f"def program({', '.join(name for name, _ in self.arguments)}):")
        lines += [f"    {line}" for line in self.body]
        lines.append(f"    return [{', '.join(self.outputs)}]")
        return "\n".join(lines)

    def data(self, run):
        """New buffers, with other contents for each `run`."""
        rng = np.random.default_rng([self.seed, run])
        if self.smooth:
            return [rng.uniform(-2, 2, size) for _, size in self.buffers]
        return [rng.integers(-9, 10, size).astype(dtype) for dtype, size in self.buffers]

    def held_buffers(self):
        """The indices of the buffers that last from one run to the next."""
        codes = [_compiled(text, "eval") for _, text in self.held]
        return [i for i in range(len(self.buffers)) if any(f"b{i}" in c.co_names for c in codes)]

    def function(self, buffers, names, hold=lambda array: array):
        """The program as a function. It closes over `hold(view)` for its views of `buffers`."""
        views = evaluate([text for _, text in self.held], buffers)
        scope = {name: hold(view) for (name, _), view in zip(self.held, views, strict=True)}
        scope.update(names, np=np)
        exec(_compiled(self.source(), "exec"), scope)
        return scope["program"]

    def given(self, buffers, rearranged=False):
        """The arguments, as views of `buffers`."""
        return evaluate(self.rearranged if rearranged else [t for _, t in self.arguments], buffers)


def evaluate(texts, buffers):
    """The value of each expression. One that is repeated gives the same object again."""
    scope = {f"b{i}": buffer for i, buffer in enumerate(buffers)} | {"np": np}
    values = {text: eval(_compiled(text, "eval"), scope) for text in texts}
    return [values[text] for text in texts]


@functools.lru_cache(256)
def _compiled(text, mode):
    return compile(text, "<program>", mode)
