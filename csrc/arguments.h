// Fills a frame with checked arguments. The usual cases are inline; all others are out of line.
#pragma once

#include "scalars.h"

namespace opreg {

// Arguments in schema order, borrowed. Those that a `...` takes stand before the keyword-only ones.
using Bound = SmallVector<PyObject*, 24>;

// Binds like Python, and fills in defaults. False after an exception.
bool bind_arguments(Frame& frame, PyObject* const* args, Py_ssize_t nargs, PyObject* kwnames,
                    Bound& bound);

// Gives a new reference, or null after an exception or `frame.refuse`.
PyObject* check_argument(Frame& frame, const Argument& argument, Py_ssize_t index, PyObject* value);

// The same for a value that was checked before it reached the dispatcher: finds its buffers and
// copies its containers, and takes its word for the rest.
PyObject* adopt_argument(Frame& frame, const Argument& argument, Py_ssize_t index, PyObject* value);

// The handler set for the type of this value, borrowed, or null.
PyObject* foreign_handler_of(PyObject* value);

// Gives the position of the argument that failed, or -1 when all passed.
template <auto check>
OPREG_INLINE Py_ssize_t fill_frame(Frame& frame, PyObject* const* given, Py_ssize_t count) {
  const Plan& plan = frame.plan;
  const Py_ssize_t extras = count - plan.count;
  if (!frame.slots.reserve(count + 1)) return 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    Py_ssize_t index = i;
    if (OPREG_UNLIKELY(extras) && i >= plan.positional) {
      index = i < plan.positional + extras ? plan.count : i - extras;
    }
    const Argument& argument = index < plan.count ? plan.arguments[index] : plan.extra;
    PyObject* value = given[i];
    if (argument.type.kind == Kind::Tensor && PyArray_CheckExact(value) &&
        (!argument.written || PyArray_ISWRITEABLE(as_array(value)))) {
      if (!frame.remember(value, nullptr, index)) return index;
      frame.on_cpu = true;
      Py_INCREF(value);
    } else if (is_plain(argument.type.kind, value)) {
      Py_INCREF(value);
    } else if (!(value = check(frame, argument, index, value))) {
      return index;
    }
    frame.slots.push_reserved(value);
  }
  return -1;
}

// Binds and checks. Gives -1 on success, else a position to blame unless an exception is set.
template <auto check>
OPREG_INLINE Py_ssize_t enter(Frame& frame, PyObject* const* args, Py_ssize_t nargs,
                              PyObject* kwnames) {
  const Plan& plan = frame.plan;
  Bound bound;
  if (kwnames || nargs != plan.count || nargs != plan.positional) {
    if (!bind_arguments(frame, args, nargs, kwnames, bound)) return 0;
    args = bound.begin();
    nargs = bound.size();
  }
  return fill_frame<check>(frame, args, nargs);
}

}  // namespace opreg
