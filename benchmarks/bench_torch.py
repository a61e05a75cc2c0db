"""An eager call on torch tensors, beside `torch.library.custom_op` with the same NumPy kernels."""

import numpy as np
import torch
from harness import Report, best_times

import opreg
import opreg.torch


def mix(x, y, alpha):
    return x + alpha * y


def append(cache, row, at):
    cache[at] = row


def pair(xs):
    return [x + x for x in xs]


MIX = "(Tensor x, Tensor y, float alpha) -> Tensor"
APPEND = "(Tensor(a!) cache, Tensor row, SymInt at) -> ()"
PAIR = "(Tensor[] xs) -> Tensor[]"


def ours():
    op = opreg.custom_op(f"bench::mix{MIX}")(mix)
    op.impl("Autograd", saves=[])(lambda ctx, grad: (grad, ctx.inputs.alpha * grad))
    return {
        "mix": op,
        "append": opreg.custom_op(f"bench::append{APPEND}")(append),
        "pair": opreg.custom_op(f"bench::pair{PAIR}")(pair),
    }


def theirs():
    @torch.library.custom_op("bench::mix", mutates_args=(), schema=MIX)
    def torch_mix(x, y, alpha):
        return torch.from_numpy(mix(x.numpy(), y.numpy(), alpha))

    @torch.library.custom_op("bench::append", mutates_args=["cache"], schema=APPEND)
    def torch_append(cache, row, at):
        append(cache.numpy(), row.numpy(), at)

    @torch.library.custom_op("bench::pair", mutates_args=(), schema=PAIR)
    def torch_pair(xs):
        return [torch.from_numpy(y) for y in pair([x.numpy() for x in xs])]

    def keep_alpha(ctx, inputs, output):
        ctx.alpha = inputs[2]

    torch_mix.register_autograd(
        lambda ctx, grad: (grad, ctx.alpha * grad, None), setup_context=keep_alpha
    )
    return {"mix": torch_mix, "append": torch_append, "pair": torch_pair}


CALLS = {
    "a pure call": "{}mix(x, x, 2.0)",
    "by keyword": "{}mix(x, y=x, alpha=2.0)",
    "a write": "{}append(cache, x, 3)",
    "a list": "{}pair([x, x])",
    "needing a gradient": "{}mix(w, x, 2.0)",
}
BACKWARD = "torch.autograd.grad({}mix(w, w, 2.0), w, x)"


def main():
    torch.set_num_threads(1)
    x = torch.from_numpy(np.arange(8, dtype=np.float32))
    names = {"torch": torch, "x": x, "w": x.clone().requires_grad_(), "cache": torch.zeros(4, 8)}
    names |= {f"opreg_{name}": op for name, op in ours().items()}
    names |= {f"torch_{name}": op for name, op in theirs().items()}

    report = Report("Ops on torch tensors")
    for title, statement in {**CALLS, "forward and backward": BACKWARD}.items():
        cases = {"custom_op": statement.format("torch_"), "opreg": statement.format("opreg_")}
        times = best_times(cases, names, rounds=60)
        report.section(title)
        report.times(times)
        ratio = times["opreg"] / times["custom_op"]
        if title in CALLS:
            report.at_most(f"{title}: opreg / custom_op", ratio, 1)
        else:
            report.row("opreg / custom_op", f"{ratio:.2f} x", "their backward is in torch")
    report.finish()


if __name__ == "__main__":
    main()
