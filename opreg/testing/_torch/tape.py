"""One call and its backward on PyTorch's tape, in guarded memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from opreg._core import Array
from opreg._core.schema_info import info_of, leaves
from opreg._transforms.autograd.tape import functional_outputs
from opreg.testing._cases import Case, private
from opreg.testing._memory import FILLS, Block, stage
from opreg.testing._torch.examples import Place
from opreg.testing._torch.guards import Guards
from opreg.testing._torch.mirror import Mirror
from opreg.testing._torch.runner import in_torch_layout, values_in_torch
from opreg.torch._arrays import numpy_dtype, to_array


class TorchTape:
    """As `Tape`. The call has the case's layouts, and the backward's gradients have `layout`."""

    def __init__(
        self, case: Case, wanted: Sequence[int], place: Place | None, layout: str = "C"
    ) -> None:
        case, place = in_torch_layout(case), place or Place()
        op, info = case.op, info_of(case.op)
        self._guards, self._layout = Guards(FILLS[0]), layout
        self._lent: list[tuple[Mirror, list[Block]]] = []
        layouts = case.layouts or ("C",) * len(case.arrays)
        made = self._lend(case.arrays, layouts, [place.of(slot.at) for slot in case.slots])
        self.leaves = {k: made[k].requires_grad_() for k in wanted}
        with torch.enable_grad(), self._guards:
            pairs = zip(made, case.slots, strict=True)
            given = [t.clone() if slot.at in info.written_at else t for t, slot in pairs]
            values = values_in_torch(op, private(list(case.values)), given, place)
            args, kwargs = info.split(values)
            outputs = leaves(functional_outputs(info, values, op(*args, **kwargs)), torch.Tensor)
        self.outputs = [output for output in outputs if output.is_floating_point()]
        self._has_overrun_before = self._has_overrun()

    def gradients(self, weights: Sequence[Array] | None = None) -> dict[int, Array]:
        weights = weights or [np.ones(output.shape) for output in self.outputs]
        live = [(y, w) for y, w in zip(self.outputs, weights, strict=True) if y.requires_grad]
        if not live:
            return {k: np.zeros(leaf.shape) for k, leaf in self.leaves.items()}
        outputs, arrays = [y for y, _ in live], [w.astype(numpy_dtype(y.dtype)) for y, w in live]
        given = self._lend(arrays, [self._layout] * len(live), [y.device for y in outputs])
        with self._guards:
            found = torch.autograd.grad(
                outputs, [*self.leaves.values()], given, materialize_grads=True
            )
        pairs = zip(self.leaves, found, strict=True)
        return {k: to_array(g.detach().to("cpu", torch.float64)) for k, g in pairs}

    @property
    def backward_overruns(self) -> bool:
        return not self._has_overrun_before and self._has_overrun()

    def _lend(
        self, arrays: Sequence[Array], layouts: Sequence[str], devices: Sequence[torch.device]
    ) -> list[torch.Tensor]:
        self._lent.append((Mirror(), stage(arrays, layouts)))
        mirror, blocks = self._lent[-1]
        return mirror.lend(blocks, devices, self._guards)

    def _has_overrun(self) -> bool:
        for mirror, blocks in self._lent:
            mirror.fetch()
            if any(block.inspect([True] * len(blocks))[1] for block in blocks):
                return True
        return self._guards.has_overrun()
