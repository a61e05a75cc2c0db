"""NumPy itself, for calls on Tensors from below `opreg.numpy`.

NumPy's protocols hand each call to the function that `opreg.numpy` has for it, so some argument
must be a Tensor. NumPy's own types know nothing of that.
"""

from __future__ import annotations

from typing import Any

import numpy

np_protocol: Any = numpy
