"""Random programs of views, writes and custom ops, exported and run in onnxruntime."""

import numpy as np
import pytest

import opreg
from tests.fuzz.programs import Runner, campaign
from tests.onnx.models import Model

pytestmark = pytest.mark.peer

# Inputs of a model cannot overlap, and these ops have no Composite.
WITHOUT = frozenset(
    {"input passed twice", "overlapping inputs", "closed-over Tensor", "effect"}
    | {"pure custom op", "layout-sensitive kernel", "custom op that writes", "written list"}
    | {"returned written argument", "several written arguments", "written optional"}
    | {"write with fresh results", "position that the data decides"}
)


def through_onnx(dynamic):
    def prepare(fn, examples):
        model = Model(opreg.capture(lambda *xs: (*fn(*xs), 0), dynamic=dynamic)(*examples))

        def run(*arguments):
            given = [x for x in arguments if dynamic or isinstance(x, np.ndarray | np.generic)]
            outputs = dict(zip(model.outputs, model(*given), strict=True))
            for name, array in zip(model.inputs, given, strict=True):
                if f"{name}.new" in outputs:
                    array[...] = outputs.pop(f"{name}.new")
            return tuple(outputs.values())[:-1]

        return run

    options = {"layouts": False, "aliasing": False, "guards": False}
    return Runner("onnxruntime", prepare, without=WITHOUT, **options)


@pytest.mark.parametrize(("dynamic", "seeds"), [(False, range(75)), (True, range(75, 150))])
def test_random_programs_give_what_numpy_gives(dynamic, seeds):
    tally = campaign(through_onnx(dynamic), seeds)
    assert tally.passed, str(tally)
