"""A traced call that writes in place, in a form that PyTorch's compilers get right.

They rebuild a written view from an offset that is wrong where its base has one of its own, and
give a read argument that overlaps it the old values. So they are never shown a view. They get its
base, and the view is made again at run time, with every other argument that has the same base.

Inductor also drops a `clone`, and may then pass one buffer for a read and a written argument. So
what was apart under tracing is copied at run time if it no longer is.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opreg._core import Op
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._errors import UnsupportedError
from opreg.torch import _private
from opreg.torch._arrays import view_at
from opreg.torch._packing import pack, unpack
from opreg.torch._private import functional_base, keep_in_order, node_of, present
from opreg.torch._storages import overlap, torch_tensors, writes_overlap
from opreg.torch._tracing import LIBRARY

ARGUMENTS = "str call, Tensor(a!)[] bases, Tensor[] tensors, SymInt[] sizes, Tensor? after"


def _is_input(tensor: torch.Tensor) -> bool:
    """Only the inputs of a graph can overlap in one run of it and not in another."""
    node = node_of(tensor)
    return node is not None and node.op == "placeholder"


def input_nodes(tensors: list[torch.Tensor]) -> list[Any]:
    """The inputs of the functional graph being recorded of which these are views."""
    return [node_of(base) for base in map(functional_base, tensors) if _is_input(base)]


def _may_have_a_false_offset(base: torch.Tensor) -> bool:
    """Inductor may put an input, or its new value, in the place of a temporary. It then copies
    that with the temporary's storage offset, and gets the wrong elements."""
    node = node_of(base)
    if node is None or node.op == "placeholder" or "empty" in str(node.target):
        return False
    if node.target is operator.getitem and "auto_functionalized" in str(node.all_input_nodes[0]):
        return False
    inputs = [n.meta.get("val") for n in node.graph.find_nodes(op="placeholder")]
    offsets = [x.storage_offset() for x in leaves(inputs, torch.Tensor)]
    return not all(statically_known_true(offset == 0) for offset in offsets)


def is_plain_write(op: Op, target: Any, values: list[Any]) -> bool:
    """Whether PyTorch's own functionalization of this call of the op's torch op is right."""
    info = info_of(op)
    if op.effectful or not _private.can_auto_functionalize(target) or writes_overlap(info, values):
        return False
    written = torch_tensors(values, info.written_at)
    if not written or any(role.kind == "written" for role in info.returns):
        return False
    if any(isinstance(values[i], list) and leaves(values[i], type(None)) for i in info.written_at):
        return False  # It fails on a None in a written list.
    for tensor in written:
        base = functional_base(tensor)
        if not statically_known_true(present(base).storage_offset() == 0):
            return False
        if isinstance(present(tensor).storage_offset(), torch.SymInt):
            return False  # Inductor takes a symbolic offset for 0.
        # Only Dynamo can guard that the base of a view still has no offset in a later run.
        if base is not tensor and (torch.compiler.is_exporting() or base.dtype != tensor.dtype):
            return False
        if _may_have_a_false_offset(base):
            return False
    return True


def call_in_place(
    target: Any, op: Op, values: list[Any], after: torch.Tensor | None, strided: bool
) -> Any:
    """Calls a torch op that takes `ARGUMENTS`."""
    text, bases, tensors, sizes = _by_base(op, info_of(op), values, strided)
    used = [KEEP(base) if _may_have_a_false_offset(base) else base for base in bases]
    returned = target(text, used, tensors, sizes, after)
    for base, copy in zip(bases, used, strict=True):
        if copy is not base:
            base.copy_(copy)
    torch.autograd.graph.increment_version(bases)
    return returned


def _by_base(op: Op, info: SchemaInfo, values: list[Any], strided: bool) -> tuple[Any, ...]:
    """The call as `ARGUMENTS`, but for the last."""
    written = torch_tensors(values, info.written_at)
    bases = list({id(base): base for base in map(functional_base, written)}.values())
    places = {id(base): i for i, base in enumerate(bases)}

    def locate(tensor: torch.Tensor) -> Any:
        base = functional_base(tensor)
        if any(functional_base(t) is not base and overlap(t, tensor) for t in written):
            raise UnsupportedError(
                f"{op.name}: a written argument overlaps another by way of detach(), which "
                "PyTorch's compilers would lose. Take both from one tensor, or pass a clone()."
            )
        if id(base) not in places:
            is_free = _is_input(base) and all(map(_is_input, bases))
            return tensor if is_free else {"apart": tensor}
        if base is tensor:
            return {"base": places[id(base)]}
        if (tensor.is_conj(), tensor.is_neg()) != (False, False):
            return tensor.clone()
        part, whole = present(tensor), present(base)
        offset = part.storage_offset() * part.itemsize - whole.storage_offset() * whole.itemsize
        view = [part.dtype, [*part.shape], [*part.stride()], offset]
        return {"base": places[id(base)], "view": view}

    located = map_leaves(locate, values, torch.Tensor)
    text, tensors, sizes = pack([located, [[*present(base).stride()] for base in bases], strided])
    return text, bases, tensors, sizes


def restored(
    info: SchemaInfo, text: str, bases: list[torch.Tensor], tensors: Any, sizes: Any, is_fake: bool
) -> tuple[list[Any], list[torch.Tensor], bool]:
    """The values of the call, their bases, and `STRIDED`. A base that was not given is a copy."""
    values, strides, *strided = unpack(text, tensors, sizes)
    if not is_fake:
        bases = [_laid_out(base, own) for base, own in zip(bases, strides, strict=True)]

    def find(record: dict[str, Any]) -> torch.Tensor:
        if "apart" in record:
            tensor: torch.Tensor = record["apart"]
            merged = not is_fake and any(overlap(base, tensor) for base in bases)
            return tensor.clone() if merged else tensor
        base: torch.Tensor = bases[record["base"]]
        if "view" not in record:
            return base
        dtype, shape, steps, _ = record["view"]
        return (
            base.new_empty_strided(shape, steps, dtype=dtype)
            if is_fake
            else view_at(base, *record["view"])
        )

    for i in filter(len(values).__gt__, info.tensor_at):
        values[i] = map_leaves(find, values[i], dict)
    return values, bases, any(strided)


def _laid_out(base: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """The places of the views hold only for the strides that the base was traced with."""
    if all(n < 2 or a == b for n, a, b in zip(base.shape, base.stride(), strides, strict=True)):
        return base
    return base.new_empty_strided(base.shape, strides).copy_(base)


# PyTorch keeps the order only of effects that write nothing. One that writes takes a tensor from
# one fence, and gives one to the next.


def _fence(after: torch.Tensor | None) -> torch.Tensor:
    return torch.empty(0, device="cpu")


LIBRARY.define("fence(Tensor? after) -> Tensor")
LIBRARY.impl("fence", _fence, "CompositeExplicitAutograd")
torch.library.register_fake("opreg::fence", _fence, lib=LIBRARY)
FENCE = torch.ops.opreg.fence.default
keep_in_order(FENCE)


# A backward that reads an input's old value needs a copy of it. PyTorch would see through `clone`,
# and save the input itself.


def dense_clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


LIBRARY.define("keep(Tensor x) -> Tensor")
LIBRARY.impl("keep", dense_clone, "CompositeExplicitAutograd")
torch.library.register_fake("opreg::keep", dense_clone, lib=LIBRARY)
torch.library.register_autograd("opreg::keep", lambda ctx, grad: grad, lib=LIBRARY)
KEEP = torch.ops.opreg.keep.default
