"""The ops of examples/llm_kernels, each with its inputs and an oracle that uses none of it."""

import collections
import contextlib

import pytest
import torch
from torch.nn import functional
from transformers.models.llama import modeling_llama

import opreg
from examples import llm_kernels
from examples.llm_kernels import activation, cache, loss, norm, rotary

TRITON = {
    "add_rms_norm": norm.add_rms_norm_row,
    "rotary_embedding": rotary.rotate_token,
    "write_cache": cache.write_token,
    "silu_mul": activation.silu_mul_block,
    "cross_entropy": loss.cross_entropy_row,
    "cross_entropy_backward": loss.cross_entropy_backward_row,
}
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def torch_bodies():
    library = opreg.Library("llm_kernels")
    for op in (llm_kernels.rotary_embedding, llm_kernels.write_cache):
        library.impl(op, "CPU", when=lambda *_: True)(op.kernel("Default"))
    return library


@contextlib.contextmanager
def using(kernels):
    """Gives the device. "cpu" has the Numba and C++ kernels, and "triton" is interpreted."""
    chosen = {"bodies": torch_bodies, "triton": llm_kernels.triton_on_cpu}
    with chosen.get(kernels, contextlib.nullcontext)():
        yield "cuda" if kernels == "cuda" else "cpu"


@contextlib.contextmanager
def launches():
    """Counts the launches of each op's Triton kernel."""
    counts = collections.Counter()
    with pytest.MonkeyPatch.context() as patch:
        for name, kernel in TRITON.items():
            patch.setattr(kernel, "pre_run_hooks", [lambda *_, n=name, **__: counts.update([n])])
        yield counts


def inputs(name, dtype=torch.float32, tokens=5, width=6):
    rng = torch.Generator().manual_seed(tokens + width)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=rng).to(dtype)

    if name == "add_rms_norm":
        return [normal(2, tokens, width), normal(2, tokens, width), normal(width), 1e-2]
    if name == "rotary_embedding":
        angles = 3 * normal(tokens, width)
        heads = normal(tokens, 3, 2 * width), normal(tokens, 1, 2 * width)
        return [*heads, angles.cos(), angles.sin()]
    if name == "write_cache":
        slots = torch.randperm(12, generator=rng)[:tokens]
        slots[1::2] = -1
        caches = [normal(4, 3, 2, width) for _ in range(2)]
        return [*caches, normal(tokens, 2, width), normal(tokens, 2, width), slots]
    if name == "silu_mul":
        return [3 * normal(tokens, width), normal(tokens, width)]
    logits = 3 * normal(tokens, width)
    if name == "sample":
        return [logits, 0.0]
    target = torch.randint(width, [tokens], generator=rng)
    target[1::3] = -100
    if name == "cross_entropy":
        return [logits, target, -100]
    wide = torch.promote_types(dtype, torch.float32)
    grads = [normal(tokens, dtype=wide) for _ in range(2)]
    return [logits, target, logits.to(wide).logsumexp(1), *grads, -100]


def add_rms_norm(x, residual, weight, eps):
    return functional.rms_norm(x + residual, weight.shape, weight, eps), x + residual


def rotary_embedding(query, key, cos, sin):
    return modeling_llama.apply_rotary_pos_emb(query, key, cos.repeat(1, 2), sin.repeat(1, 2))


def write_cache(key_cache, value_cache, key, value, slots):
    caches = key_cache.clone(), value_cache.clone()
    for token, slot in enumerate(slots.tolist()):
        if slot != -1:
            at = divmod(slot, key_cache.shape[1])
            caches[0][at], caches[1][at] = key[token], value[token]
    return caches


def cross_entropy(logits, target, ignore_index):
    losses = functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
    return losses, logits.logsumexp(1)


def cross_entropy_backward(logits, target, lse, grad_loss, grad_lse, ignore_index):
    _, pull = torch.func.vjp(lambda x: cross_entropy(x, target, ignore_index), logits)
    return pull((grad_loss, grad_lse))


ORACLES = {
    "add_rms_norm": add_rms_norm,
    "rotary_embedding": rotary_embedding,
    "write_cache": write_cache,
    "silu_mul": lambda gate, up: (functional.silu(gate) * up,),
    "cross_entropy": cross_entropy,
    "cross_entropy_backward": cross_entropy_backward,
    "sample": lambda logits, temperature: (logits.argmax(1),),
}


def outputs(name, *args):
    """The op's results, or else the two arguments that it writes."""
    result = getattr(llm_kernels, name)(*args)
    return args[:2] if result is None else result if isinstance(result, tuple) else (result,)


def each_tensor(fn, args):
    return [fn(x) if isinstance(x, torch.Tensor) else x for x in args]


def in_float64(args):
    return each_tensor(lambda x: x.double() if x.is_floating_point() else x, args)
