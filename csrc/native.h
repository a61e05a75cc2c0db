// Kernels behind the C ABI of opreg/include/opreg/opreg.h, as the call path sees them.
#pragma once

#include "plan.h"

namespace opreg {

// `opreg._C.KernelBase`. Its one subclass, NativeKernel, has the rare cases and the error messages.
extern PyTypeObject KernelType;
bool add_native_kernels(PyObject* module);

// Grows whenever the impls of any op change. An Abstract impl may call other ops, so any such
// change makes every cached shape stale.
inline uint64_t impls_epoch = 0;

OPREG_INLINE bool is_native(PyObject* fn) { return Py_TYPE(fn)->tp_base == &KernelType; }

struct TorchTensor;

struct NativeRequest {
  PyObject* kernel;
  PyObject* op;
  const Plan& plan;
  PyObject* key;
  PyObject* const* values;            // One for each argument of the schema, owned by the caller.
  bool contiguous;                    // It was registered with `contiguous=True`.
  PyObject* options;                  // A `_native.kernel.Options`, or null.
  const TorchTensor* read = nullptr;  // Torch tensors among the values that have been read.
  Py_ssize_t read_count = 0;
};

// Gives what a Python kernel would return, or null after an exception.
PyObject* call_native(const NativeRequest& request);

}  // namespace opreg
