"""The cost of one call of a trivial Python kernel: direct, in opreg, in PyTorch and in JAX."""

import re

import jax.extend.core
import jax.numpy as jnp
import numpy as np
import torch
from harness import Report, best_times

import opreg

DIRECT, OPREG = "direct call", "opreg"
LIBRARY, CUSTOM_OP, JAX = "torch.library.Library", "torch.library.custom_op", "JAX primitive"
TARGETS = {LIBRARY: 12, CUSTOM_OP: 60}
MANY = ", ".join(f"x{i}" for i in range(14))

library = torch.library.Library("bench_library", "DEF")


def kernels_on(ready):
    """The same kernels for each framework. `ready` is one of its arrays, made beforehand."""

    def pure(x, y):
        return ready

    def write(x, y):
        pass

    def add(x, y):
        return x + y

    def options(x, y, alpha=1.0, *, mode="sum"):
        return ready

    def many(x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13):
        return ready

    return {fn.__name__: fn for fn in (pure, write, add, options, many)}


SCHEMAS = {
    "pure": "(Tensor x, Tensor y) -> Tensor",
    "write": "(Tensor(a!) x, Tensor y) -> ()",
    "add": "(Tensor x, Tensor y) -> Tensor",
    "options": '(Tensor x, Tensor y, float alpha=1.0, *, str mode="sum") -> Tensor',
    "many": f"({MANY.replace('x', 'Tensor x')}) -> Tensor",
}

# The title, the kernel, the arguments, and whether the targets apply.
CALLS = [
    ("Pure: returns an array made beforehand", "pure", "x0, x1", True),
    ("Writing: does nothing", "write", "x0, x1", True),
    ("A kernel that adds 8 floats", "add", "x0, x1", False),
    ("Two arguments left to their defaults", "options", "x0, x1", False),
    ("Three arguments by keyword", "options", "x0, y=x1, alpha=2.0, mode='max'", False),
    ("14 tensors", "many", MANY, False),
]


def in_opreg(name, kernel):
    op = opreg.define(f"bench::{name}{SCHEMAS[name]}")
    op.impl("CPU")(kernel)
    return op


def in_library(name, kernel):
    library.define(f"{name}{SCHEMAS[name]}")
    library.impl(name, kernel, "CPU")
    return getattr(torch.ops.bench_library, name).default


def in_custom_op(name, kernel):
    written = ["x"] if name == "write" else []
    return torch.library.custom_op(
        f"bench_custom::{name}", kernel, mutates_args=written, schema=SCHEMAS[name]
    )


def in_jax(name, kernel):
    primitive = jax.extend.core.Primitive(name)
    primitive.multiple_results = name == "write"
    primitive.def_impl(kernel)
    return primitive.bind


# How each framework makes an array, and how it makes a kernel callable.
FRAMEWORKS = {
    DIRECT: (np.ones, lambda name, kernel: kernel),
    OPREG: (np.ones, in_opreg),
    LIBRARY: (torch.ones, in_library),
    CUSTOM_OP: (torch.ones, in_custom_op),
    JAX: (jnp.ones, in_jax),
}


def main():
    namespace, prefixes = {}, {}
    for i, (framework, (ones, register)) in enumerate(FRAMEWORKS.items()):
        prefix = prefixes[framework] = f"f{i}_"
        namespace |= {f"{prefix}x{n}": ones(8) for n in range(14)}
        for name, kernel in kernels_on(ones(8)).items():
            namespace[prefix + name] = register(name, kernel)

    report = Report("The cost of one call")
    for title, name, arguments, has_targets in CALLS:
        cases = {
            framework: f"{prefix}{name}({re.sub(r'x(?=[0-9])', prefix + 'x', arguments)})"
            for framework, prefix in prefixes.items()
            # A primitive has no schema to take defaults from, and no array by keyword.
            if framework != JAX or name != "options"
        }
        times = best_times(
            cases, namespace, rounds=2000 if has_targets else 400, slice_seconds=1e-4
        )
        report.section(title)
        report.times(times)
        for peer, target in TARGETS.items() if has_targets else ():
            report.at_least(f"{peer} / opreg, {name}", times[peer] / times[OPREG], target)
    report.finish()


if __name__ == "__main__":
    main()
