"""Exports a function of torch tensors, imports it, and holds the graph against PyTorch."""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import opreg
from opreg.torch import from_exported
from opreg.torch._arrays import to_array

# The export's, other ones, and the ones that PyTorch treats as special.
SIZES = (
    {"n": 3, "m": 4, "k": 2, "h": 9, "w": 8},
    {"n": 5, "m": 6, "k": 3, "h": 12, "w": 15},
    {"n": 1, "m": 1, "k": 1, "h": 7, "w": 7},
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SPECIAL = [0.0, float("nan"), float("inf"), -0.0, -float("inf"), 1.0, -1.0, 0.5, 2.5, -1.5, 100.0]


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def export(model, *args, dynamic=None, **options):
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    if dynamic is not None and isinstance(model, Function):
        dynamic = (tuple(dynamic),)
    return torch.export.export(model, args, dynamic_shapes=dynamic, **options)


def array(tensor):
    return to_array(tensor.detach().clone()) if isinstance(tensor, torch.Tensor) else tensor


def assert_close(got, want, tolerance=None):
    got, want = tree_leaves(got), tree_leaves(want)
    assert len(got) == len(want)
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {i}"
            continue
        assert type(ours) is np.ndarray, f"result {i}"
        assert (ours.dtype, ours.shape) == (array(theirs).dtype, theirs.shape), f"result {i}"
        if theirs.is_floating_point() or theirs.is_complex():
            limit = tolerance or TOLERANCES[theirs.dtype.to_real()]
            wide = [
                each.astype(complex if theirs.is_complex() else float)
                for each in (ours, array(theirs))
            ]
            np.testing.assert_allclose(*wide, rtol=limit, atol=limit, err_msg=f"result {i}")
        else:
            np.testing.assert_array_equal(ours, array(theirs), err_msg=f"result {i}")


def decomposed(graph):
    lowered = opreg.decompose(graph)
    assert {node.op for node in lowered.nodes} <= set(opreg.primitives())
    return lowered


@dataclass(frozen=True)
class Arg:
    """A tensor of a shape such as "n 2*m 3". `below` makes indices, and `special` NaN and such."""

    shape: str
    dtype: torch.dtype = torch.float64
    lo: float = -3
    hi: float = 3
    below: str | None = None
    special: bool = False

    def make(self, rng, sizes):
        shape = [eval(size, {}, dict(sizes)) for size in self.shape.split()]
        if self.below:
            return torch.tensor(rng.integers(0, eval(self.below, {}, dict(sizes)), shape))
        values = rng.uniform(self.lo, self.hi, shape)
        if self.special:
            values = rng.choice(SPECIAL, shape)
        if self.dtype is torch.bool:
            return torch.tensor(values > 0)
        return torch.tensor(values if self.dtype.is_floating_point else np.rint(values)).to(
            self.dtype
        )

    @property
    def dynamic(self):
        return {i: Dim.AUTO for i, size in enumerate(self.shape.split()) if not size.isdigit()}


@dataclass(frozen=True)
class Case:
    name: str
    fn: Callable
    args: tuple
    pins: bool = False  # The export itself fixes some sizes.
    grad: bool = True
    lowers: bool = True

    def inputs(self, sizes):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [arg.make(rng, sizes) for arg in self.args]

    @cached_property
    def program(self):
        program = export(self.fn, *self.inputs(SIZES[0]), dynamic=[a.dynamic for a in self.args])
        # No case branches on a size, so these are about strides, and would only hide the rules.
        program._guards_code = []
        return program

    def check(self, program=None):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = from_exported(program or self.program)
            graph.verify()
            for each in (graph, decomposed(graph)) if self.lowers else (graph,):
                for sizes in SIZES:
                    self._check_values(each, sizes)
            if self.grad and all(not a.special and a.dtype != torch.bfloat16 for a in self.args):
                self._check_gradients(graph, SIZES[0 if self.pins else 1])

    def _check_values(self, graph, sizes):
        optional = sizes is SIZES[2] or (self.pins and sizes is SIZES[1])
        tensors = self.inputs(sizes)
        arrays = [array(tensor) for tensor in tensors]
        try:
            want = self.fn(*tensors)
            got = graph(*arrays)
        except (opreg.GuardError, RuntimeError, IndexError, ValueError) as error:
            is_ours = isinstance(error, opreg.OpregError)
            if not optional or (is_ours and not isinstance(error, opreg.GuardError)):
                raise
            return
        assert_close(got, want)
        assert_close(arrays, tensors)

    def _check_gradients(self, graph, sizes):
        tensors = [t.requires_grad_(t.dtype is torch.float64) for t in self.inputs(sizes)]
        ours = [opreg.tensor(array(t), requires_grad=t.requires_grad) for t in tensors]
        # Copies, since a leaf cannot be written.
        want = tree_leaves(self.fn(*[t.clone() for t in tensors]))
        got = tree_leaves(graph(*[t.copy() for t in ours]))
        rng, loss, oracle = np.random.default_rng(0), 0, 0
        for result, theirs in zip(got, want, strict=True):
            if getattr(theirs, "requires_grad", False):
                weights = rng.uniform(1, 2, tuple(theirs.shape))
                loss += (result * weights).sum()
                oracle += (theirs * torch.tensor(weights)).sum()
        if isinstance(oracle, torch.Tensor):
            loss.backward()
            oracle.backward()
        for a, b in zip(ours, tensors, strict=True):
            if b.grad is not None:
                have = np.zeros(a.shape) if a.grad is None else a.grad.numpy()
                np.testing.assert_allclose(have, b.grad, 1e-6, 1e-6)


def case(name, fn, *args, **options):
    return Case(name, fn, tuple(Arg(a) if isinstance(a, str) else a for a in args), **options)
