"""Imported complex functions take PyTorch's side of each branch cut."""

import pytest
import torch

from opreg.torch import from_exported
from tests.torch.importer.harness import array, assert_close, export

pytestmark = pytest.mark.peer

ON_CUTS = [complex(a, b) for a in (-2, -0.5, 3) for b in (0.0, -0.0)]
ON_CUTS += [complex(a, b) for a in (0.0, -0.0) for b in (3, -3)]
POINTS = [1 + 5j, 0, -1 - 7j, 0.3 + 4j, -800 + 9j, 20 + 2j, *ON_CUTS]
NAMES = "acos acosh asin asinh atan atanh log log10 log1p log2 sqrt"
FUNCTIONS = {
    **{name: getattr(torch, name) for name in NAMES.split()},
    **{f"power {p}": lambda x, p=p: (x[2:]) ** p for p in (0.5, -0.5, 1.5, 1j)},
    "logsumexp": lambda x: torch.logsumexp(x.view(8, 2), 1),
    "logsumexp of one": lambda x: torch.logsumexp(x.view(16, 1), 1),
    "logaddexp": lambda x: torch.logaddexp(x, x.flip(0)),
    "conj": lambda x: x.conj().log(),
    "complex": lambda x: torch.complex(x.real, x.imag).log(),
    "complex broadcasts": lambda x: torch.complex(x.real[:, None], x.imag).sqrt(),
    "complex with infinities": lambda x: torch.view_as_real(torch.complex(x.real, 1 / x.imag)),
    "polar": lambda x: torch.polar(x.real, x.imag * 0).log(),
    "view_as_complex": lambda x: torch.view_as_complex(torch.view_as_real(x) * 1).sqrt(),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_equals_pytorch(name):
    fn, x = FUNCTIONS[name], torch.tensor(POINTS, dtype=torch.complex128)
    assert_close(from_exported(export(fn, x))(array(x)), fn(x))
