/* y += a * x, against the C ABI alone. */

#include <opreg/opreg.h>

#include "vectorise.h"

VECTORISED static void axpy_float(float* y, const float* x, float a, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] += a * x[i];
}

VECTORISED static void axpy_double(double* y, const double* x, double a, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] += a * x[i];
}

static int axpy(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
  const OpregTensor *y = values[0].as.tensor, *x = values[1].as.tensor;
  const double a = values[2].as.real;
  int same_shape = x->ndim == y->ndim;
  (void)context, (void)count;

  for (int32_t axis = 0; same_shape && axis < x->ndim; ++axis) {
    same_shape = x->shape[axis] == y->shape[axis];
  }
  if (!same_shape) return call->fail(call, OPREG_VALUE_ERROR, "x and y must have one shape");

  if (opreg_has_dtype(y, OPREG_DTYPE_FLOAT, 32) && opreg_has_dtype(x, OPREG_DTYPE_FLOAT, 32)) {
    axpy_float(y->data, x->data, (float)a, opreg_numel(y));
    return 0;
  }
  if (opreg_has_dtype(y, OPREG_DTYPE_FLOAT, 64) && opreg_has_dtype(x, OPREG_DTYPE_FLOAT, 64)) {
    axpy_double(y->data, x->data, a, opreg_numel(y));
    return 0;
  }
  return call->fail(call, OPREG_TYPE_ERROR, "x and y must both be float32, or both float64");
}

static const OpregEntry entries[] = {
    {.kind = OPREG_ENTRY_DEFINE,
     .text = "native_kernels::axpy(Tensor(a!) y, Tensor x, float a) -> ()"},
    {.kind = OPREG_ENTRY_KERNEL,
     .op = "native_kernels::axpy",
     .text = "CPU",
     .kernel = axpy,
     .signature = "Tensor; Tensor; float"},
};

OPREG_EXPORT_ENTRIES(entries)
