"""Which of an op's kernels can run here, and in which order `opcheck` tries them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opreg._backends import find_backend
from opreg._core import Device
from opreg._core.call_errors import missing_kernel_error
from opreg._core.impls import Impl
from opreg._core.keys import ROLE_KEYS
from opreg._core.schema_info import info_of
from opreg._errors import BackendError, MissingKernelError
from opreg.testing._report import Findings
from opreg.testing._running import Runner

if TYPE_CHECKING:
    from opreg.testing._torch.examples import Place


def rows_of(found: Findings, place: Place | None) -> list[list[Runner]]:
    """For each key that can run here, its impls in the order of a call. The first is the oracle.

    `place` is that of the example, unless neither it nor the op has to do with PyTorch.
    """
    op = found.op
    if place is None:
        keys = sorted(op._impls, key=lambda key: (key != "CPU", key != "Composite"))
        kernels = (key for key in keys if key not in ROLE_KEYS - {"Composite"})
        rows = [_on_buffers(found, key, op._impls[key]) for key in kernels]
    else:
        rows = _with_torch(found, place)
    rows = [row for row in rows if row]
    if not rows and op._tensor_rule is not None:
        return [[Runner(op, None)]]
    if not rows:
        notes = "".join(f" Not tried: {note}." for note in found.not_tried.values())
        raise MissingKernelError(
            f"opcheck has nothing to run. {missing_kernel_error(op, 'CPU')}{notes}"
        )
    return rows


def _on_buffers(found: Findings, key: str, impls: list[Impl]) -> list[Runner]:
    op, backend = found.op, None
    if impls and key not in ("CPU", "Composite"):
        try:
            backend = find_backend(Device(key).type)
            problem = "no backend serves that device" if backend is None else None
            if backend is not None and backend.device_count() == 0:
                problem = "there is no such device here"
        except BackendError as error:
            problem = str(error)
        if backend is not None and info_of(op).has_views and not op._builtin:
            problem = problem if backend._has_views else "its buffers have no views"
        if problem is not None:
            found.note_untried(f"the {key} kernel: {problem}")
            return []
    return [Runner(op, impl, backend) for impl in impls]


def _with_torch(found: Findings, place: Place) -> list[list[Runner]]:
    from opreg.testing._torch.runner import TorchRunner, impls_by_key, places_for

    op = found.op
    rows: list[list[Runner]] = []
    table = impls_by_key(op, place)
    for key, impls in table.items():
        runners = _on_buffers(found, key, [impl for impl in impls if not impl.takes_torch(op)])
        in_torch = [impl for impl in impls if impl.takes_torch(op)]
        places = places_for(key, table, place) if in_torch else []
        if in_torch and not places:
            found.note_untried(f"the {key} kernel: PyTorch has no such device here")
        made: list[list[Runner]] = [
            [TorchRunner(op, impl, each) for impl in in_torch] for each in places
        ]
        by_impl = {r.impl.declared: r for r in (*runners, *(made[0] if made else ())) if r.impl}
        rows += [[by_impl[impl] for impl in impls if impl in by_impl], *made[1:]]
    return rows
