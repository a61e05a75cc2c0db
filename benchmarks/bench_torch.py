"""Calls on torch tensors, beside PyTorch's own two ways to define an op, and tvm-ffi.

Each peer gets the same kernel. A trivial one computes nothing, so that the call is what is timed.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from bench_native import OPREG_SOURCE, build_for_tvm
from harness import Report, best_times

import opreg
import opreg.torch

PURE = "(Tensor x, Tensor y) -> Tensor"
WRITING = "(Tensor(a!) x, Tensor y) -> ()"
READY = torch.zeros(8)
LIBRARY = torch.library.Library("bench_library", "DEF")


def ready(x, y):
    return READY


def nothing(x, y):
    pass


def fresh(x, y):
    return torch.empty_like(x)


def ours(name, schema, kernel):
    op = opreg.define(f"bench::{name}{schema}", arrays="torch")
    op.impl("Default")(kernel)
    op.impl_abstract(fresh if schema is PURE else nothing)
    return op


def custom_op(name, schema, kernel):
    written = [] if schema is PURE else ["x"]
    op = torch.library.custom_op(f"bench_custom::{name}", mutates_args=written, schema=schema)
    op = op(kernel)
    op.register_fake(fresh if schema is PURE else nothing)
    return op


def library(name, schema, kernel):
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, kernel, "CPU")
    return getattr(torch.ops.bench_library, name).default


def compare(report, title, statement, ops, targets, rounds=100):
    """Times `statement` with each of `ops` as `op`. `targets` has opreg's speed-up over each."""
    names = {"torch": torch, "x": torch.ones(8), "y": torch.ones(8)}
    names |= {"w": torch.ones(8, requires_grad=True)}
    names |= {f"op{i}": op for i, op in enumerate(ops.values())}
    cases = {label: statement.format(op=f"op{i}") for i, label in enumerate(ops)}
    report.section(title)
    report.times(times := best_times(cases, names, rounds=rounds))
    for peer, target in targets.items():
        ratio = times[peer] / times["opreg"]
        if target is None:
            report.row(f"{peer} / opreg", f"{ratio:.2f} x")
        else:
            report.at_least(f"{title}: {peer} / opreg", ratio, target)


def torch_kernels(report):
    for title, schema, kernel, targets in [
        ("Pure", PURE, ready, {"Library": 2, "custom_op": 12}),
        ("Writing", WRITING, nothing, {"Library": 2, "custom_op": 12}),
        ("Allocating", PURE, fresh, {"Library": None, "custom_op": None}),
    ]:
        made = title.lower(), schema, kernel
        ops = {"opreg": ours(*made), "Library": library(*made), "custom_op": custom_op(*made)}
        ops["opreg, by torch.ops"] = getattr(torch.ops.bench, made[0]).default
        compare(report, f"{title}, in torch", "{op}(x, y)", ops, targets)


def numpy_kernels(report):
    def allocating(x, y):
        return np.empty_like(x)

    def glued(x, y):
        return torch.from_numpy(allocating(x.numpy(), y.numpy()))

    for title, schema, kernel, theirs in [
        ("Allocating", PURE, allocating, glued),
        ("Writing", WRITING, nothing, lambda x, y: nothing(x.numpy(), y.numpy())),
    ]:
        name = f"numpy_{title.lower()}"
        op = opreg.define(f"bench::{name}{schema}")
        op.impl("CPU")(kernel)
        ops = {"opreg": op, "custom_op": custom_op(name, schema, theirs)}
        compare(report, f"{title}, in NumPy", "{op}(x, y)", ops, {"custom_op": 3})


def native_kernel(report):
    opreg.load_inline("bench_native", OPREG_SOURCE)
    with tempfile.TemporaryDirectory() as directory:
        names = {"ours": opreg.ops.bench_native.add_into, "theirs": build_for_tvm(Path(directory))}
    x, y, out = torch.ones(4), torch.ones(4), torch.zeros(4)
    for function in names.values():
        function(x, y, out.zero_())
        assert torch.equal(out, x + y)
    cases = {"opreg": "ours(x, y, out)", "tvm-ffi": "theirs(x, y, out)"}
    report.section("Native: three tensors, one of them written")
    report.times(times := best_times(cases, names | {"x": x, "y": y, "out": out}))
    report.at_most("Native: opreg / tvm-ffi", times["opreg"] / times["tvm-ffi"], 1.7)


def training(report):
    op = ours("product", PURE, torch.mul)
    op.impl("Autograd", saves=["x", "y"])(lambda ctx, g: (g * ctx.inputs.y, g * ctx.inputs.x))

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, grad * x

    ops = {"opreg": op, "custom_op": custom_op("product", PURE, torch.mul)}
    moved = opreg.torch.custom_op("bench::moved", torch.mul, mutates_args=(), schema=PURE)
    ops["opreg.torch.custom_op"] = moved
    for each in (ops["custom_op"], moved):
        each.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
        )
    compare(report, "Forward and backward", "{op}(w, w).backward(y)", ops, {"custom_op": 1.5})


def batching(report):
    """With no rule, PyTorch's fallback calls an op for each element."""

    def glued(x, y):
        return torch.from_numpy(x.numpy() * y.numpy())

    op = opreg.define(f"bench::batched{PURE}", axes="... [d], [d] -> ... [d]")
    op.impl("CPU")(lambda x, y: x * y)
    ops = {"opreg": op, "a loop": custom_op("looped", PURE, glued)}
    ruled = ops["register_vmap"] = custom_op("ruled", PURE, glued)
    ruled.register_vmap(lambda info, dims, x, y: (ruled(x.movedim(dims[0], 0), y), 0))
    batch = torch.ones(256, 8)
    ops = {label: partial(torch.vmap(op, (0, None)), batch) for label, op in ops.items()}
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    compare(report, "torch.vmap of 256", "{op}(y)", ops, {"a loop": 20, "register_vmap": None})


def ten_calls(op, is_pure):
    def run(x, y):
        for _ in range(10):
            result = op(x, y)
            x = result if is_pure else x
        return x

    # Each gets a code object of its own, or Dynamo would try the others' guards first.
    run.__code__ = run.__code__.replace()
    return torch.compile(run, fullgraph=True)


def inductor(report):
    for title, schema, kernel in [("Pure", PURE, fresh), ("Writing", WRITING, nothing)]:
        made = f"compiled_{title.lower()}", schema, kernel
        ops = {"opreg": ours(*made), "custom_op": custom_op(*made)}
        ops = {label: ten_calls(op, schema is PURE) for label, op in ops.items()}
        compare(report, f"{title}, ten under Inductor", "{op}(x, y)", ops, {"custom_op": 2})


def main():
    torch.set_num_threads(1)
    report = Report("Ops on torch tensors")
    for section in (torch_kernels, numpy_kernels, native_kernel, training, batching, inductor):
        section(report)
    report.finish()


if __name__ == "__main__":
    main()
