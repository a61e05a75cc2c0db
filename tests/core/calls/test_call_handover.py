"""Which calls leave the call path for the dispatcher, and in what form."""

import numpy as np
import pytest

import opreg


class Record(opreg.Mode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def dispatch(self, op, args, kwargs):
        self.calls.append((op, args, kwargs))
        return "the mode's own answer"


def test_a_mode_gets_checked_arguments_and_its_answer_is_final(lib):
    op = lib.define("f(Tensor x, int[2] pad=1, *, float a, ScalarType t=long) -> Tensor")
    x = np.ones(1)
    with Record() as mode:
        assert op(a=np.int8(2), x=x) == "the mode's own answer"
        with pytest.raises(opreg.CallError):
            op(x, a="2")
    assert mode.calls == [(op, (x, [1, 1]), {"a": 2.0, "t": np.dtype("int64")})]


@pytest.mark.parametrize(
    ("type", "pack", "unpack"),
    [
        ("Tensor?", lambda t: t, lambda v: v),
        ("Tensor?[][]", lambda t: [[], [None, t]], lambda v: v[1][1]),
        ("(int, Tensor)", lambda t: (1, t), lambda v: v[1]),
        ("Dict(str, Tensor)", lambda t: {"k": t}, lambda v: v["k"]),
    ],
)
def test_a_tensor_anywhere_gives_tensors_out(make, type, pack, unpack):
    def kernel(x, v):
        assert unpack(v).__class__ is np.ndarray
        return x + unpack(v)

    op = make(f"(Tensor x, {type} v) -> Tensor", kernel)
    result = op(np.ones(1), pack(opreg.tensor([2.0])))
    assert isinstance(result, opreg.Tensor)
    assert result.numpy().tolist() == [3]


def test_a_0d_tensor_stands_for_a_number(received):
    assert repr(received("int[]", [opreg.tensor(3)])) == "[3]"
    assert repr(received("float", opreg.tensor(3))) == "3.0"
    for value in (opreg.tensor(0.5), opreg.tensor([1, 2])):
        with pytest.raises(opreg.OpregError):
            received("int", value)


@pytest.mark.parametrize(
    ("type", "takes"),
    [("SymInt", "i"), ("int", "i"), ("float", "if"), ("bool", "b"), ("Scalar", "ifb"), ("str", "")],
)
def test_symbolic_numbers(lib, type, takes):
    (n,) = opreg.abstract(("n",), "float32").shape
    op = lib.define(f"f({type} v) -> ()")
    for letter, value in {"i": n, "f": n / 3, "b": n > 3}.items():
        with Record() as mode:
            if letter in takes:
                op(value)
                assert mode.calls[0][1][0] is value
            else:
                with pytest.raises(opreg.CallError, match="argument 'v' must be"):
                    op(value)


def test_a_kernel_may_not_return_a_tensor(make):
    op = make("() -> Tensor", lambda: opreg.tensor([1.0]))
    with pytest.raises(opreg.ResultError, match='or register it as "Composite"'):
        op()


def test_explain_on_tensors(lib, make):
    op = make("(Tensor x) -> Tensor", np.sin)
    lib.impl(op, "Composite")(np.sin)
    lines = op.explain(opreg.abstract((2,), "float32", "npu")).splitlines()
    assert lines[2:4] == ["  device: npu:0, that of 'x'", "  'x' has no data, so no kernel runs"]
    assert lines[4].startswith("  shapes: from the Composite kernel sin registered at ")
    text = op.explain(opreg.tensor([1.0], requires_grad=True))
    assert "runs the CPU kernel sin" in text
    assert "gradient: from the Composite kernel" in text
