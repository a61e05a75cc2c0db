"""Programs that a release saved, and the one module that may know PyTorch's internals."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import opreg.torch
from tests.torch.released import ops

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("name", ["plain", "decomposed"])
@pytest.mark.parametrize("way", ["module", "compiled", "imported"])
def test_a_program_of_format_1_loads_and_runs(name, way):
    program = torch.export.load(Path(ops.__file__).with_name(f"{name}.pt2"))
    assert any(re.match(r"opreg_released\.\w+\.v", str(n.target)) for n in program.graph.nodes)
    ops.LOG.clear()
    cache, row = torch.zeros(4, 2), torch.tensor([1.0, 2.0])
    if way == "imported":
        result = opreg.torch.from_exported(program)(cache.numpy(), row.numpy())
    elif way == "compiled":
        result = torch.compile(program.module(), backend="aot_eager")(cache, row)
    else:
        result = program.module()(cache, row)
    np.testing.assert_array_equal(result, [9, 18])
    assert cache.tolist() == [[2, 4], [0, 0], [1, 2], [0, 0]]
    assert ops.LOG == [("row", [1, 2])]


def test_one_module_has_all_that_is_private_to_pytorch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-zA-Z]")
    root = Path(opreg.__file__).parent
    users = {
        str(path.relative_to(root))
        for path in root.rglob("*.py")
        if private.search(re.sub(r"\b(opreg|hooks)(\.\w+)+", "", path.read_text()))
    }
    assert users == {"torch/_private.py"}
