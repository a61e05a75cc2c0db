"""One op in a jitted JAX loop, beside `pure_callback`, and under `jax.vmap`, beside JAX's rules."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import Report, best_times
from jax.experimental.buffer_callback import buffer_callback

import opreg
import opreg.jax

STEPS, BATCH = 200, 256
SOURCE = """
#include <opreg/opreg.hpp>

void bump(opreg::Tensor x, opreg::Tensor out) {
  for (int64_t i = 0; i < x.numel(); ++i) out.data<float>()[i] = x.data<float>()[i] + 1;
}
OPREG_PLUGIN(m) {
  m.def("bench::bump(Tensor x) -> Tensor");
  m.impl("bench::bump", "CPU", bump);
  m.impl_abstract("bench::bump", "empty_like(x)");
}
"""


@opreg.custom_op("bench::bump_in_python(Tensor x) -> Tensor")
def bump_in_python(x):
    return x + np.float32(1)


bump_in_python.impl_abstract(lambda x: np.empty_like(x))


def looped(step):
    x = jnp.zeros((8, 16))
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, STEPS, lambda _, x: step(x), x))
    assert loop(x).min() == STEPS
    return lambda: loop(x).block_until_ready()


def scaled(x, w):
    return x / np.sqrt((x * x).sum(-1, keepdims=True)) * w


with_axes = opreg.custom_op(
    "bench::scaled(Tensor x, Tensor w) -> Tensor", axes="... [d], [d] -> ... [d]"
)(scaled)
without_axes = opreg.custom_op("bench::scaled_alone(Tensor x, Tensor w) -> Tensor")(scaled)
without_axes.impl_abstract(lambda x, w: np.empty_like(x))


def by_hand(kernel, vmap_method):
    def callback(context, out, x, w):
        np.asarray(out)[...] = kernel(np.asarray(x), np.asarray(w))

    return lambda x, w: buffer_callback(callback, x, vmap_method=vmap_method)(x, w)


def batched(step):
    x, w = jnp.linspace(1, 2, BATCH * 16).reshape(BATCH, 16), jnp.arange(16.0)
    fn = jax.jit(jax.vmap(step, (0, None)))
    np.testing.assert_allclose(fn(x, w), scaled(np.asarray(x), np.asarray(w)), rtol=1e-5)
    return lambda: fn(x, w).block_until_ready()


def report_vmap(report):
    cases = {
        "opreg, with axes": opreg.jax.wrap(with_axes),
        "opreg, with no axes: a loop": opreg.jax.wrap(without_axes),
        "buffer_callback of the op, sequential": by_hand(without_axes, "sequential"),
        "buffer_callback of the kernel, expand_dims": by_hand(scaled, "expand_dims"),
    }
    times = best_times({name: batched(step) for name, step in cases.items()}, rounds=30)
    merged, loop, bare_loop, rule = times.values()
    report.section(f"jit(vmap) of a Python kernel over {BATCH} rows of 16")
    report.times(times)
    # No bridge's loop can cost less than the bare one, so a slower loop does not help the ratio.
    report.at_least("the faster loop / with axes", min(loop, bare_loop) / merged, 20)
    report.row("with axes / expand_dims", f"{merged / rule:,.2f} x")


def main():
    opreg.load_inline("bench_jax", SOURCE)
    kernel = bump_in_python.kernel("CPU")
    cases = {
        "opreg, native": opreg.jax.wrap(opreg.ops.bench.bump),
        "opreg, Python": opreg.jax.wrap(bump_in_python),
        "pure_callback": lambda x: jax.pure_callback(lambda x: kernel(np.asarray(x)), x, x),
    }
    times = best_times({name: looped(step) for name, step in cases.items()}, rounds=15)
    report = Report("One op on float32[8, 16] in a jitted JAX loop")
    report.times({name: seconds / STEPS for name, seconds in times.items()})
    report.at_least("pure_callback / native", times["pure_callback"] / times["opreg, native"], 20)
    report_vmap(report)
    report.finish()


if __name__ == "__main__":
    main()
