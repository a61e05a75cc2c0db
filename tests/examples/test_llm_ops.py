"""Each op of examples/llm_kernels, in each of its kernels, against PyTorch."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import opreg
from examples import llm_kernels
from tests.examples.llm_cases import (
    CUDA,
    ORACLES,
    TRITON,
    each_tensor,
    in_float64,
    inputs,
    launches,
    outputs,
    using,
)

pytestmark = pytest.mark.peer

# Triton passes `eps` as a float32, and its interpreter truncates to bfloat16 where a GPU rounds.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
WITH_GRADIENTS = [name for name in ORACLES if name not in ("sample", "cross_entropy_backward")]


@pytest.fixture(params=["cpu", "bodies", "triton", CUDA])
def device(request):
    with using(request.param) as device:
        yield device


def to(device, args):
    return each_tensor(lambda x: x.to(device, copy=True), args)


def assert_close(found, expected, dtype=torch.float32):
    found, expected = ([x.detach().cpu().double() for x in xs] for xs in (found, expected))
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(name, args, device, dtype=torch.float32):
    expected = ORACLES[name](*in_float64(args))
    assert_close(outputs(name, *to(device, args)), expected, dtype)


def test_the_table_has_every_op():
    ops = {name for name, op in vars(llm_kernels).items() if isinstance(op, opreg.Op)}
    assert ops == set(ORACLES) == {*TRITON, "sample"}


def test_each_kind_of_kernel_is_chosen():
    def explained(name, dtype=torch.float32):
        return getattr(llm_kernels, name).explain(*inputs(name, dtype))

    assert "runs the CPU kernel in_numba" in explained("rotary_embedding")
    assert "runs the Default kernel" in explained("rotary_embedding", torch.bfloat16)
    assert "(native)" in explained("write_cache")
    with using("bodies"):
        assert "runs the CPU kernel write_cache" in explained("write_cache")


@pytest.mark.parametrize("kernels", ["cpu", "triton", CUDA])
def test_triton_runs_where_it_should(kernels):
    with using(kernels) as device, launches() as counts:
        for name in ORACLES:
            outputs(name, *to(device, inputs(name)))
    assert set(counts) == (set() if kernels == "cpu" else set(TRITON))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", ORACLES)
def test_values(device, name, dtype):
    for tokens, width in [(5, 6), (1, 1), (0, 4), (2, 67)]:
        check(name, inputs(name, dtype, tokens, width), device, dtype)


@pytest.mark.parametrize("name", ["add_rms_norm", "rotary_embedding"])
def test_mixed_precision(device, name):
    for i in range(3):
        args = inputs(name)
        args[i] = args[i].bfloat16()
        check(name, args, device, torch.bfloat16)
        args[i] = args[i].double()
        assert_refused(name, to(device, args), TypeError, "Cast it to float")


@pytest.mark.parametrize("name", ["silu_mul", "cross_entropy", "cross_entropy_backward"])
def test_rows_of_several_blocks(device, name):
    check(name, inputs(name, tokens=2, width=9001), device)


@pytest.mark.parametrize("name", ["add_rms_norm", "rotary_embedding", "write_cache", "silu_mul"])
def test_rows_of_nothing(device, name):
    args = inputs(name, width=0)
    assert outputs(name, *to(device, args))[0].shape == args[0].shape


@pytest.mark.parametrize("name", ORACLES)
def test_strided_arguments_and_the_memory_between_their_elements(device, name):
    pools = []

    def spread(x):
        pools.append(torch.full([*x.shape[::-1], 2], 7, dtype=x.dtype, device=device))
        return pools[-1][..., 1].permute(*reversed(range(x.ndim))).copy_(x)

    args = inputs(name)
    assert_close(outputs(name, *each_tensor(spread, args)), ORACLES[name](*args))
    assert all((pool[..., 0] == 7).all() for pool in pools)


def test_the_query_and_key_may_be_slices_of_one_projection(device):
    query, key, cos, sin = to(device, inputs("rotary_embedding"))
    fused = torch.cat([query, key, key], 1)
    llm_kernels.rotary_embedding(fused[:, :3], fused[:, 3:4], cos, sin)
    assert_close([fused], [torch.cat([*ORACLES["rotary_embedding"](query, key, cos, sin), key], 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients(device, name, dtype):
    def gradients(fn, args):
        leaves = [x.requires_grad_() for x in args if getattr(x, "dtype", int) in TOLERANCES]
        results = fn(*each_tensor(torch.clone, args))
        rng = torch.Generator().manual_seed(0)
        weights = [torch.randn(y.shape, generator=rng).to(dtype).to(y) for y in results]
        return torch.autograd.grad(results, leaves, weights)

    found = gradients(lambda *args: outputs(name, *args), to(device, inputs(name, dtype)))
    assert_close(found, gradients(ORACLES[name], in_float64(inputs(name, dtype))), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with NumPy.
def test_extreme_values(device):
    inf = math.inf
    logits = torch.tensor(
        [[1e4, -1e4, 0], [-inf, 1, 2], [-inf, 1, 2], [-inf] * 3, [math.nan, 0, 0]]
    )
    check("cross_entropy", [logits, torch.tensor([1, 2, 0, -100, 1]), -100], device)
    check("cross_entropy", [logits[:2], torch.tensor([1, 2]), 1], device)
    check("silu_mul", [torch.tensor([-1e4, -100, 0, 100, 1e4]), torch.ones(5)], device)


def as_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy().copy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernels", ["cpu", "triton"])
@pytest.mark.parametrize("name", ORACLES)
def test_on_numpy_arrays_and_in_a_graph(name, kernels, dtype):
    def run(*args):
        return outputs(name, *args)

    args, op = inputs(name, dtype, tokens=7), getattr(llm_kernels, name)
    graph = opreg.capture(run, dynamic=True)(*each_tensor(as_array, inputs(name, dtype)))
    assert [node.op.original for node in graph.nodes] == [op]
    assert graph.copies() == []
    for fn in (run, graph):
        with using(kernels), launches() as counts:
            found = fn(*each_tensor(as_array, args))
        assert bool(counts) == (kernels == "triton" and name in TRITON)
        assert {type(y) for y in found} == {np.ndarray}
        found = [torch.tensor(y.astype(np.float64)) for y in found]
        assert_close(found, ORACLES[name](*in_float64(args)), dtype)


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients_in_a_graph_of_numpy_arrays(name):
    args = inputs(name, torch.float64)
    count = sum(getattr(x, "dtype", int) == torch.float64 for x in args)
    floats, rest = args[:count], args[count:]

    def loss(*floats):
        found = outputs(name, *[x * 1 for x in floats], *each_tensor(as_array, rest))
        return sum(np.sin(y).sum() for y in found)

    arrays = each_tensor(as_array, floats)
    graph = opreg.capture(lambda *xs: opreg.vjp(loss, *xs)[1](np.float64(1)))(*arrays)
    total = sum(y.sin().sum() for y in ORACLES[name](*[x.requires_grad_() for x in floats], *rest))
    found = [torch.tensor(gradient) for gradient in graph(*arrays)]
    assert_close(found, torch.autograd.grad(total, floats), torch.float64)


def test_the_code_in_the_readme_runs():
    readme = Path(llm_kernels.__file__).with_name("README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(code, {})


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_sampler_follows_the_softmax_and_its_generator(device):
    row = torch.tensor([1.0, -math.inf, 0.0, 2.0, -1.0], device=device)
    logits = row.expand(40_000, -1)
    rng, again = (torch.Generator(device).manual_seed(1) for _ in range(2))
    drawn = llm_kernels.sample(logits, 2.0, rng)
    shares = drawn.bincount(minlength=5) / len(drawn)
    torch.testing.assert_close(shares, (row / 2).softmax(0), rtol=0, atol=0.01)  # Four sigmas.
    assert shares[1] == 0
    assert torch.equal(drawn, llm_kernels.sample(logits, 2.0, again))
    assert not torch.equal(drawn, llm_kernels.sample(logits, 2.0, rng))
    torch.manual_seed(1)
    assert torch.equal(drawn, llm_kernels.sample(logits, 2.0))
    assert llm_kernels.sample(logits, 1e-300).unique().tolist() == [3]
    assert llm_kernels.sample(logits, 1e300).unique().tolist() == [0, 2, 3, 4]


def test_a_graph_draws_anew_on_each_run():
    logits, rng = np.zeros((50, 9), np.float32), torch.Generator().manual_seed(1)
    graph = opreg.capture(lambda x, rng: llm_kernels.sample(x, 1.0, rng))(logits, rng)
    found = [graph(logits, rng).tolist() for _ in range(2)]
    rng.manual_seed(1)
    assert found == [llm_kernels.sample(torch.zeros(50, 9), 1.0, rng).tolist() for _ in range(2)]
    assert found[0] != found[1]


def assert_refused(name, args, error, message):
    before = each_tensor(torch.clone, args)
    with pytest.raises(error, match=message):
        outputs(name, *args)
    torch.testing.assert_close(args, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", TRITON)
def test_a_wrong_shape_or_dtype_of_any_argument_writes_nothing(device, name):
    good = to(device, inputs(name))
    for i, x in enumerate(good):
        if not isinstance(x, torch.Tensor):
            continue
        faults = [(x.int(), TypeError), (x[None], ValueError), (x[1:], ValueError)]
        for bad, error in faults:
            args = [*good[:i], bad, *good[i + 1 :]]
            assert_refused(name, args, error, f"{name}: .*(Cast it|must have shape)")


# On a GPU these are device assertions, which end the process's use of it.
@pytest.mark.parametrize("kernels", ["cpu", "bodies", "triton"])
@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("write_cache", 4, 12, "a slot is outside the cache"),
        ("write_cache", 4, -2, "a slot is outside the cache"),
        ("write_cache", 4, 11, "two tokens have the same slot"),
        ("cross_entropy", 1, 6, "a target is outside the vocabulary"),
        ("cross_entropy", 1, -1, "a target is outside the vocabulary"),
        ("sample", 0, math.nan, "a row of logits has NaN"),
        ("sample", 0, -math.inf, "a row of logits has NaN"),
    ],
)
def test_a_bad_value_writes_nothing(kernels, name, position, value, message):
    args = inputs(name)
    args[position][-2:] = value
    with using(kernels):
        assert_refused(name, args, RuntimeError, f"{name}: {message}")


@pytest.mark.parametrize("temperature", [-1.0, math.inf, math.nan])
def test_a_bad_temperature(temperature):
    assert_refused("sample", [torch.ones(1, 2), temperature], ValueError, "must be finite")


@pytest.mark.parametrize("name", ["add_rms_norm", "rotary_embedding", "write_cache"])
def test_a_written_argument_may_not_be_a_broadcast(device, name):
    args = to(device, inputs(name))
    args[1] = args[1][:1].expand_as(args[1])
    assert_refused(name, args, opreg.ReadOnlyError, "it is expanded")


@pytest.mark.parametrize(
    ("name", "written", "other"),
    [
        ("add_rms_norm", 0, 1),
        ("add_rms_norm", 1, 2),
        ("rotary_embedding", 0, 3),
        ("rotary_embedding", 1, 2),
        ("write_cache", 0, 3),
        ("write_cache", 1, 2),
    ],
)
def test_an_argument_may_touch_a_written_one_but_not_overlap_it(device, name, written, other):
    args = to(device, inputs(name))
    first, second = args[written], args[other]
    pool = torch.cat([first.flatten(), second.flatten()])
    expected = ORACLES[name](*args)
    args[written] = pool[: first.numel()].view_as(first)
    args[other] = pool[first.numel() - 1 : -1].view_as(second)
    assert_refused(name, args, ValueError, "lies in memory that the op writes")
    args[other] = pool[first.numel() :].view_as(second)
    assert_close(outputs(name, *args), expected)


def test_triton_needs_its_interpreter_on_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        llm_kernels.triton_on_cpu()


def test_the_triton_kernels_compile_for_a_gpu(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.examples.llm_compile_for_gpu"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {kernel.__name__ for kernel in TRITON.values()}
