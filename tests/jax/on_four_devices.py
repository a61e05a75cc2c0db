"""Cases that need four devices, and so a process of their own. It prints the outcome of each."""

import gc
import json
import re
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import opreg
from opreg.jax import _hosts_by_id, _native, wrap
from tests.bridges import ops
from tests.bridges.ops import arrays_in, map_arrays
from tests.jax.split_ops import SEEN, attend, attend_formula, random, rms, rms_formula

X, W = random(0, 8, 4, 8), random(1, 8)
QKV = random(2, 4, 4, 3, 2), random(3, 4, 4, 8, 2), random(4, 4, 4, 8, 6)
RMS = wrap(rms), partial(rms_formula, xp=jnp), (X, W)
ATTEND = wrap(attend), partial(attend_formula, xp=jnp), QKV
COLLECTIVE = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
CASES = {}


def case(fn):
    CASES[fn.__name__] = fn


def mesh_of(*sizes, kind=AxisType.Auto):
    return jax.make_mesh(sizes, ("i", "j")[: len(sizes)], axis_types=(kind,) * len(sizes))


def put(x, *spec, mesh=None):
    return jax.device_put(x, NamedSharding(mesh or mesh_of(4), P(*spec)))


def both_ways(fn):
    def run(*args):
        result, pullback = jax.vjp(fn, *args)
        return result, pullback(result)

    return run


def close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4, strict=True)


def run(subject, mesh, specs, around=lambda fn: fn):
    """Checks values and gradients. It gives the collectives, and the shapes that kernels saw."""
    ours, formula, args = subject
    sharded = [put(x, *spec, mesh=mesh) for x, spec in zip(args, specs, strict=True)]
    compiled = jax.jit(both_ways(around(ours))).lower(*sharded).compile()
    SEEN.clear()
    close(compiled(*sharded), jax.jit(both_ways(around(formula)))(*args))
    return re.findall(COLLECTIVE, compiled.as_text()), sorted(shape for _, shape in SEEN)


@case
def a_norm_is_split_by_its_batch():
    for kind in (AxisType.Auto, AxisType.Explicit):
        assert run(RMS, mesh_of(4, kind=kind), ["i", ""]) == (["all-reduce"], [(2, 4, 8)] * 8)


@case
def attention_is_split_by_its_heads():
    found = run(ATTEND, mesh_of(4), [(None, "i")] * 3)
    assert found == ([], [(4, 1, 3, 2)] * 4 + [(4, 1, 3, 6)] * 4)


@case
def attention_is_split_two_ways():
    found = run(ATTEND, mesh_of(2, 2, kind=AxisType.Explicit), ["ji"] * 3)
    assert found == ([], [(2, 2, 3, 2)] * 4 + [(2, 2, 3, 6)] * 4)


@case
def an_axis_in_brackets_is_gathered():
    collectives, shapes = run(RMS, mesh_of(2, 2), [(None, "j", "i"), "i"])
    assert "all-gather" in collectives and shapes == [(8, 2, 8)] * 8


@case
def operands_may_disagree():
    shapes = run(ATTEND, mesh_of(2, 2), ["ji", "i", (None, None, "j")])[1]
    assert {shape[2:] for shape in shapes} == {(3, 2), (3, 6)}


@case
def an_uneven_axis_is_gathered():
    def uneven(fn):
        rows = NamedSharding(mesh_of(4), P("i"))
        return lambda x, w: fn(jax.lax.with_sharding_constraint(x[:6], rows), w)

    assert run(RMS, mesh_of(4), ["i", ""], uneven)[1] == [(6, 4, 8)] * 8


@case
def vmap_and_scan_keep_the_split():
    def around(fn):
        batched = jax.vmap(fn, (1, None), 1)
        return lambda x, w: jax.lax.scan(lambda x, _: (batched(x, w), None), x, length=2)[0]

    collectives, shapes = run(RMS, mesh_of(2, 2, kind=AxisType.Explicit), ["ij", ""], around)
    assert set(collectives) == {"all-reduce"} and set(shapes) == {(2, 4, 8)}


@case
def each_sum_is_over_its_own_axes():
    sums = opreg.custom_op("split::sums(Tensor x) -> (Tensor, Tensor)", axes="a b [c] -> + a, + b")(
        lambda x: (x.sum((1, 2)), x.sum((0, 2)))
    )
    close(jax.jit(wrap(sums))(put(X, "j", "i", mesh=mesh_of(2, 2))), sums(X))


@case
def no_jit_is_needed():
    x, w, want = put(X, "i"), put(W), rms_formula(X, W)
    by_hand = jax.shard_map(wrap(rms), mesh=mesh_of(4), in_specs=(P("i"), P()), out_specs=P("i"))
    for fn in (wrap(rms), by_hand):
        SEEN.clear()
        close(fn(x, w), want)
        assert SEEN == [("rms", (2, 4, 8))] * 4
    noisy = opreg.custom_op("split::noisy(Tensor x) -> Tensor", axes="... -> ...", effectful=True)(
        lambda x: SEEN.append(x.shape) or 2 * x
    )
    SEEN.clear()
    close(wrap(noisy)(x) + x, 3 * X)
    assert [X.shape] == SEEN


@case
def a_traced_number_reaches_each_shard():
    compiled = jax.jit(wrap(ops.rms)).lower(put(X, "i"), W, 0.5).compile()
    close(compiled(put(X, "i"), W, 2.0), ops.rms(X, W, 2.0))
    assert not re.findall(COLLECTIVE, compiled.as_text())


@case
def a_batch_of_a_native_kernel_is_split():
    compiled = jax.jit(jax.vmap(wrap(ops.cube))).lower(put(X, "i")).compile()
    close(compiled(put(X, "i")), X**3)
    assert not re.findall(COLLECTIVE, compiled.as_text())


@case
def every_row_of_the_table():
    mesh = mesh_of(2, 2)

    def sharded(x):
        axes = iter("ij")
        return put(x, *[None if size % 2 else next(axes, None) for size in x.shape], mesh=mesh)

    for row in ops.ROWS:
        args = row.args()

        @jax.jit
        def fn(arrays, row=row, args=args):
            feed = iter(arrays)
            return arrays_in(wrap(row.op)(*map_arrays(lambda _: next(feed), args)))

        arrays = [*map(sharded, arrays_in(args))]
        if row.op is ops.positives:
            with pytest.raises(opreg.UnsupportedError, match="each shape in advance"):
                fn(arrays)
            continue
        ops.LOG.clear()
        close(fn(arrays), row.outputs(*args))
        jax.effects_barrier()
        assert ([("seen", args[0].tolist())] if row.op is ops.log else []) == ops.LOG


@case
def an_error_in_one_shard_reaches_the_caller():
    fn, bad = jax.jit(lambda x: wrap(rms)(x, W).sum()), X.copy()
    bad[3, 0, 0] = np.nan
    with pytest.raises(Exception, match="split::rms failed: FloatingPointError: a row has a NaN"):
        fn(put(bad, "i")).block_until_ready()
    close(fn(put(X, "i")), rms_formula(X, W).sum())


@case
def an_error_in_a_late_shard_reaches_the_caller():
    def dawdle(x):
        time.sleep(2.5 * np.isnan(x).any())
        return x

    def late(x):
        return jax.pure_callback(dawdle, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    late = jax.shard_map(late, mesh=mesh_of(4), in_specs=P("i"), out_specs=P("i"), check_vma=False)
    bad = X.copy()
    bad[-1, 0, 0] = np.nan
    with pytest.raises(Exception, match="a row has a NaN"):
        jax.jit(lambda x: wrap(rms)(late(x), W).sum())(put(bad, "i")).block_until_ready()


@case
def a_program_takes_its_kernels_with_it():
    gc.collect()
    before, fn = set(_hosts_by_id._entries), jax.jit(lambda x: wrap(rms)(x, W))
    close(fn(put(X, "i")), rms_formula(X, W))
    own = set(_hosts_by_id._entries) - before
    del fn
    for _ in range(2):  # JAX frees what a program held at its next call.
        gc.collect(), jax.jit(lambda x: x)(put(X, "i"))
    assert own and own.isdisjoint(_hosts_by_id._entries)


@case
def without_a_compiler_all_is_gathered():
    with (
        mock.patch.object(_native, "build", side_effect=opreg.BuildError("no compiler")),
        mock.patch.object(_native, "handler", _native.handler.__wrapped__),
        pytest.warns(UserWarning, match="gathered: no compiler"),
    ):
        assert run(RMS, mesh_of(4), ["i", ""])[1] == [X.shape] * 8


@case
def the_disk_cache_keeps_no_id_of_a_kernel():
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        for fn in (rms_formula, wrap(rms)):
            jax.jit(partial(fn, xp=jnp) if fn is rms_formula else fn)(put(X, "i"), W)
        names = [path.name for path in Path(folder).iterdir()]
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
    assert len(names) == 1 and "rms_formula" in names[0]


def outcome(fn):
    try:
        fn()
    except BaseException:
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    ops.load_native()
    json.dump({name: outcome(fn) for name, fn in CASES.items()}, sys.stdout)
