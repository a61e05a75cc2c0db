/* Frozen with the header beside it: a plug-in as it was written for version 1.0 of the ABI. Every
 * later host must load it. Never edit either file. */

#include <opreg/opreg.h>
#include <stdio.h>
#include <string.h>

static int scale(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
  const OpregTensor *x = values[0].as.tensor, *out = values[count - 1].as.tensor;
  if (!opreg_has_dtype(x, OPREG_DTYPE_FLOAT, 64) || x->ndim != 1) {
    return call->fail(call, OPREG_TYPE_ERROR, "x must be a float64 vector");
  }
  for (int64_t i = 0; i < opreg_numel(x); ++i) {
    const double element = ((const double*)x->data)[i * x->strides[0]];
    ((double*)out->data)[i] = element * values[1].as.real + *(const double*)context;
  }
  return 0;
}

static int first(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
  const OpregTensor *x = values[0].as.tensor, *out = values[2].as.tensor;
  const int64_t size = *(const int64_t*)values[1].as.tensor->data;
  (void)context, (void)count;
  if (call->allocate(call, out, &size, 1)) return 1;
  memcpy(out->data, x->data, size * x->dtype.bits / 8);
  values[3].as.result->as.integer = x->shape[0] - size;
  return 0;
}

static int show(void* context, OpregCall* call, const OpregValue* v, int32_t count) {
  char text[200];
  (void)context;
  snprintf(text, sizeof text, "%d values on %d:%d: %d %d [%d of %u] %s/%u %d.%d %d %g%+gj %d %.3f",
           (int)count, (int)call->device.type, (int)call->device.index, (int)v[0].as.integer,
           v[1].tag == OPREG_BOOL, (int)v[2].as.items[1].as.integer, (unsigned)v[2].length,
           v[3].as.string, (unsigned)v[3].length, v[4].as.dtype.code, v[4].as.dtype.bits,
           (int)v[5].as.device.type, v[6].as.parts[0], v[6].as.parts[1], v[7].tag == OPREG_NONE,
           v[8].as.generator->next_double(v[8].as.generator->state));
  return call->fail(call, OPREG_VALUE_ERROR, text);
}

static double offset = 0.5;

static const OpregEntry entries[] = {
    {OPREG_ENTRY_DEFINE, 0, NULL, "abi_v1::scale(Tensor x, float by) -> Tensor", NULL, NULL, NULL,
     NULL},
    {OPREG_ENTRY_ABSTRACT, 0, "abi_v1::scale", "empty_like(x)", NULL, NULL, NULL, NULL},
    {OPREG_ENTRY_KERNEL, OPREG_STRIDED, "abi_v1::scale", "CPU", scale, &offset,
     "Tensor; float; Tensor", "plugin.c:1"},
    {OPREG_ENTRY_DEFINE, OPREG_EFFECTFUL, NULL,
     "abi_v1::first(Tensor x, Tensor n) -> (Tensor, int)", NULL, NULL, NULL, NULL},
    {OPREG_ENTRY_ABSTRACT, 0, "abi_v1::first",
     "empty(dynamic_size(max=x.shape[0]), x.dtype), dynamic_size()", NULL, NULL, NULL, NULL},
    {OPREG_ENTRY_KERNEL, OPREG_RELEASE_GIL, "abi_v1::first", "CPU", first, NULL,
     "Tensor; Tensor; Tensor; int&", NULL},
    {OPREG_ENTRY_DEFINE, 0, NULL,
     "abi_v1::show(int a, bool b, int[] c, str d, ScalarType e, Device f, complex g, Tensor? h, "
     "Generator i) -> ()",
     NULL, NULL, NULL, NULL},
    {OPREG_ENTRY_KERNEL, 0, "abi_v1::show", "CPU", show, NULL, NULL, NULL},
};

OPREG_EXPORT_ENTRIES(entries)
