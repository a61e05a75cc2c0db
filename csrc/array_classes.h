// Classes that an existing ndarray can take and leave again: see "Open arrays" in
// opreg/numpy/_ordinary/memory.py.
#pragma once

#include "common.h"

namespace opreg {

// How many kernels this thread is inside. They must see NumPy as it is.
inline thread_local Py_ssize_t kernel_depth = 0;

struct InKernel {
  Py_ssize_t& depth = kernel_depth;

  InKernel() { ++depth; }
  ~InKernel() { --depth; }
};

// Whether an ndarray has taken one of these classes.
bool has_array_class(PyObject* value);

// Adds functions to the module. False with an error set if that fails.
bool add_array_classes(PyObject* module);

}  // namespace opreg
