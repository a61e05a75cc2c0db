"""What PyTorch's compilers would assume in silence: overlaps, cached fakes, unseen effects."""

import os

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import opreg
from opreg.torch import from_exported
from tests.torch.torch_runners import compiled, export

pytestmark = pytest.mark.peer
LOG = []


@opreg.custom_op("guarded::bump(Tensor(a!) x) -> ()")
def bump(x):
    x += 1


@opreg.custom_op("guarded::log(str text) -> ()")
def log(text):
    LOG.append(text)


@opreg.custom_op("guarded::log_array(Tensor x) -> ()")
def log_array(x):
    LOG.append(x)


@opreg.custom_op("guarded::configured(Tensor x) -> Tensor")
def configured(x):
    return np.full(x.shape, 3, os.environ["GUARDED_DTYPE"])


@configured.impl_abstract
def _(x):
    return np.empty_like(x, os.environ["GUARDED_DTYPE"])


class Subclass(torch.Tensor):
    pass


def bump_then_read(a, b):
    bump(a)
    return b * 2


def pair(overlap):
    base = torch.arange(6.0)
    return base[:3], base[1:4] if overlap else torch.arange(6.0)[1:4]


KINDS = {
    "parameter": lambda a, b: (a, torch.nn.Parameter(b, requires_grad=False)),
    "subclass that is read": lambda a, b: (a, b.as_subclass(Subclass)),
    "subclass that is written": lambda a, b: (a.as_subclass(Subclass), b),
    "wrapper": lambda a, b: (TwoTensor(a, torch.zeros(3)), TwoTensor(b, torch.zeros(4)[1:])),
}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_overlap_with_any_kind_of_tensor_is_right_or_refused(kind, first):
    torch.compiler.reset()
    fast, answered = compiled(bump_then_read), 0
    for overlap in (first, not first, first, not first):
        want = bump_then_read(*KINDS[kind](*pair(overlap)))
        try:
            got = fast(*KINDS[kind](*pair(overlap)))
        except (RuntimeError, TypeError):
            continue
        answered += 1
        assert getattr(got, "a", got).tolist() == getattr(want, "a", want).tolist()
    assert answered


def test_a_weight_that_comes_to_overlap_a_written_input_is_noticed():
    model = torch.nn.Linear(3, 3).requires_grad_(False)
    fast = compiled(lambda x: bump_then_read(x, model.bias))
    assert torch.equal(fast(torch.zeros(3)), model.bias * 2)
    want = (model.bias + 1) * 2
    try:
        got = fast(model.bias.data)
    except RuntimeError as error:
        assert "input mutation" in str(error)  # PyTorch's own refusal, on compiling again.
    else:
        assert torch.equal(got, want)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_or_refuses_an_overlap(strict, tmp_path):
    program = export(bump_then_read, pair(False), strict=strict)
    assert program.module()(*pair(True)).tolist() == [4, 6, 6]
    torch.export.save(program.run_decompositions(), tmp_path / "functional.pt2")
    functional = torch.export.load(tmp_path / "functional.pt2")
    assert functional.module()(*pair(False)).tolist() == [2, 4, 6]
    assert functional.module()(*torch.arange(6.0).split(3)).tolist() == [6, 8, 10]
    a, b = pair(True)
    for each in (functional, functional.run_decompositions()):
        with pytest.raises(opreg.CallError, match="overlaps another input"):
            each.module()(a, b)
    assert a.tolist() == [0, 1, 2]
    assert from_exported(functional)(np.zeros(3, "f4"), np.ones(3, "f4")).tolist() == [2, 2, 2]


def test_the_disk_cache_hides_no_change_in_what_an_abstract_impl_reads(monkeypatch):
    for dtype in ("float32", "int32"):
        monkeypatch.setenv("GUARDED_DTYPE", dtype)
        torch.compiler.reset()  # Only the disk remembers, as in a new process.
        result = compiled(lambda x: configured(x) + 3, "inductor")(torch.ones(2))
        assert (result.dtype, result.tolist()) == (getattr(torch, dtype), [6, 6])


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_an_effect_that_has_no_torch_value(strict):
    def fn(x):
        log("before")
        log_array(x)
        log("after")
        return x + 1

    LOG.clear()
    program = export(fn, [torch.ones(1)], strict=strict)
    assert LOG == []
    for each in (program, program.run_decompositions()):
        each.module()(torch.ones(1))
    assert LOG == ["before", [1], "after"] * 2


def test_export_refuses_an_effect_on_numpy_arrays():
    with pytest.raises(opreg.UnsupportedError, match="log_array has an effect"):
        export(lambda x: (log_array(np.ones(1)), x + 1)[1], [torch.ones(1)])
