"""`require_zero`: what a derivative needs of its data, checked on each run."""

from __future__ import annotations

from typing import Any

from opreg._context import using
from opreg._core import call, define_builtin
from opreg._errors import GradientError
from opreg._ops.basics import REQUIRE, item


def _check(x: Any, message: str) -> None:
    if (abs(x) > 0).any():  # A NaN passes, as that is what a linear map gives for 0 * inf.
        raise GradientError(message)


def _composite(x: Any, message: str) -> None:
    is_zero = item(~(abs(x) > 0).any())
    if is_zero is False:
        raise GradientError(message)
    if is_zero is not True:
        with using(device=None):  # `require` runs on the host.
            call(REQUIRE, is_zero, message)


# A backward that is transposed must give zeros for zero gradients: see `_transforms/jvp`. One
# may also call this on a gradient that it cannot pass, and then that output has no tangent.
REQUIRE_ZERO = define_builtin(
    "opreg::require_zero(Tensor x, str message) -> ()",
    cpu=_check,
    abstract=lambda x, message: None,
    composite=_composite,
    nondifferentiable=True,
    stacked=True,
)
