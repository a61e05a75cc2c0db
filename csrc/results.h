// Checks what a kernel returned against the schema.
#pragma once

#include "frame.h"

namespace opreg {

// Steals `result`. Gives None, the one value or a tuple; null after an exception.
PyObject* check_results_fully(Frame& frame, PyObject* key, PyObject* result);

// True when a glance shows that the array shares memory with no buffer of the call.
OPREG_INLINE bool is_plainly_fresh(Frame& frame, PyObject* array) {
  if (!PyArray_CHKFLAGS(as_array(array), NPY_ARRAY_OWNDATA)) return false;
  if (Py_REFCNT(array) == 1) return true;  // A view would hold a reference to it.
  for (Buffer& buffer : frame.buffers) {
    if (buffer.value == array || !PyArray_CheckExact(buffer.value) ||
        !PyArray_CHKFLAGS(as_array(buffer.value), NPY_ARRAY_OWNDATA)) {
      return false;
    }
  }
  return true;
}

OPREG_INLINE PyObject* check_results(Frame& frame, PyObject* key, PyObject* result) {
  const std::vector<Return>& returns = frame.plan.returns;
  if (returns.empty()) {
    if (result == Py_None) return result;
  } else if (returns.size() == 1 && returns[0].type.kind == Kind::Tensor &&
             returns[0].role == Role::Fresh && key == config.cpu_key && !frame.plan.varret &&
             PyArray_CheckExact(result) && is_plainly_fresh(frame, result)) {
    return result;
  }
  return check_results_fully(frame, key, result);
}

// False only if the two arrays share no memory.
bool bounds_overlap(PyArrayObject* a, PyArrayObject* b);

}  // namespace opreg
