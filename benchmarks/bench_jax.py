"""One op in a jitted JAX loop: a native kernel and a Python one, beside `pure_callback`."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import Report, best_times

import opreg
import opreg.jax

STEPS = 200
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
    report.finish()


if __name__ == "__main__":
    main()
