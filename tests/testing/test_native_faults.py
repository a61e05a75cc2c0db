"""Native kernels that write where they must not, on the CPU and on a device."""

import numpy as np
import pytest

import opreg
from tests.backends.cupy_stand_in import as_cupy
from tests.testing.samples import normal

pytestmark = pytest.mark.peer

# By name: the schema, and the body of a C function of `x`, `out` and their length `n`.
FRESH, WRITES = "(Tensor x) -> Tensor", "(Tensor x, Tensor(a!) out) -> ()"
COPY = "for (i = 0; i < n; ++i) out[i] = x[i];"
KERNELS = {
    "honest": (FRESH, COPY),
    "honest_write": (WRITES, COPY),
    "divides_by_its_size": (FRESH, "volatile int64_t one = 1; n *= (n + one - 1) / n; " + COPY),
    "one_past": (FRESH, COPY + "out[n] = 0;"),
    "one_before": (FRESH, COPY + "out[-1] = 0;"),
    "twice_as_far": (FRESH, "for (i = 0; i < 2 * n; ++i) out[i] = 1;"),
    "whole_blocks": (FRESH, "for (i = 0; i < (n + 3) / 4 * 4; ++i) out[i] = 1;"),
    "past_an_argument": (WRITES, COPY + "out[n + 5] += 1;"),
    "ignores_strides": (WRITES, COPY),
    "skips_the_tail": (FRESH, "for (i = 0; i < n / 4 * 4; ++i) out[i] = x[i];"),
    "writes_its_input": (FRESH, COPY + "if (n) x[0] += 0.005f;"),
    "never_writes": (WRITES, ""),
    "counts": (FRESH, "static int calls; " + COPY + "if (n) out[0] = (float)++calls;"),
}


def source():
    functions, entries = [], []
    for name, (schema, body) in KERNELS.items():
        functions.append(f"""
static int {name}(void* context, OpregCall* call, const OpregValue* values, int32_t count) {{
  float *x = values[0].as.tensor->data, *out = values[1].as.tensor->data;
  int64_t i, n = opreg_numel(values[0].as.tensor);
  {body}
  return 0;
}}""")
        flags = "OPREG_STRIDED" if name == "ignores_strides" else "0"
        entries.append(f'{{.kind = OPREG_ENTRY_DEFINE, .text = "planted::{name}{schema}"}}')
        for key in ("CPU", "CUDA"):
            entries.append(
                f'{{.kind = OPREG_ENTRY_KERNEL, .op = "planted::{name}", .text = "{key}", '
                f".kernel = {name}, .flags = {flags}}}"
            )
    table = f"static const OpregEntry all[] = {{{','.join(entries)}}};"
    return "\n".join(["#include <opreg/opreg.h>", *functions, table, "OPREG_EXPORT_ENTRIES(all)"])


@pytest.fixture(scope="module")
def check():
    def check(name):
        x = normal(8, dtype=np.float32)
        return opreg.opcheck(f"planted::{name}", (x,) if KERNELS[name][0] == FRESH else (x, x * 0))

    with opreg.load_inline("planted", source(), language="c") as library:
        for name, (schema, _) in KERNELS.items():
            if schema == FRESH:
                library.impl(f"planted::{name}", "Abstract")(lambda x: np.empty_like(x))
        yield check


@pytest.mark.parametrize("name", ["honest", "honest_write", "divides_by_its_size"])
def test_an_honest_native_kernel_passes(check, name):
    assert "the CUDA kernel: " in str(check(name)).partition("Could not be tried")[2]
    with as_cupy():
        assert any("the native CUDA kernel" in line for line in check(name).tried)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("one_past", "overrun", "wrote outside those of a result"),
        ("one_before", "overrun", "wrote outside those of a result"),
        ("twice_as_far", "overrun", "wrote outside those of a result"),
        ("whole_blocks", "overrun", "input: size 8 as 9"),
        ("past_an_argument", "overrun", "wrote outside those of 'out'"),
        ("ignores_strides", "layouts", "input: other values, strided"),
        ("skips_the_tail", "unwritten", "1 of 9 elements, first at [8], unwritten"),
        ("writes_its_input", "writes", "changed 1 of 8 elements"),
        ("never_writes", "writes", "never happens"),
        ("counts", "state", "not marked effectful"),
    ],
)
def test_a_native_fault(check, name, kind, words):
    with as_cupy(), pytest.raises(opreg.OpCheckError) as raised:
        check(name)
    found = [str(fault) for fault in raised.value.faults if fault.check == kind]
    assert words in found[0]
    if kind in ("overrun", "layouts", "unwritten"):
        assert "the native CPU kernel" in found[0]
        assert "the native CUDA kernel" in found[1]
