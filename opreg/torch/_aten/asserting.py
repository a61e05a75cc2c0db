"""Checks of data that also serve under vmap, on the meta device and in compiled code."""

from __future__ import annotations

import re
from typing import Final

from torch import Tensor

from opreg.torch import _private

# Inductor puts a message between quotes in its source, as it is.
_UNQUOTABLE: Final = re.compile(r"""["'\\\n{}]""")


def check(truths: Tensor, error: type[Exception], message: str) -> None:
    """Raises `error` unless all hold. Traced, or on an accelerator, it is PyTorch's own error."""
    quotable = _UNQUOTABLE.sub(" ", message)
    try:
        _private.assert_all(truths, quotable)
    except RuntimeError as failure:
        if not str(failure).startswith(quotable):
            raise
        raise error(message) from None
