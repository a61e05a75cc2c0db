// Checks and converts values of the base types that hold no tensor.
#pragma once

#include "frame.h"

namespace opreg {

// Whether the value is already what a kernel gets for this kind.
OPREG_INLINE bool is_plain(Kind kind, PyObject* value) {
  if (kind == Kind::Int) return PyLong_CheckExact(value);
  if (kind == Kind::Float) return PyFloat_CheckExact(value);
  if (kind == Kind::Bool) return PyBool_Check(value);
  return kind == Kind::Str && PyUnicode_CheckExact(value);
}

inline bool is_symbolic(PyObject* value) {
  return is_a(value, config.sym_int) || is_a(value, config.sym_bool) ||
         is_a(value, config.sym_float);
}

// Gives a new reference, or null after an exception or `frame.refuse`. A symbolic value passes,
// and sets `frame.transformed`.
PyObject* check_scalar(Frame& frame, const Type& type, PyObject* value);

}  // namespace opreg
