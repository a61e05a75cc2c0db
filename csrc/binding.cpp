#include "arguments.h"

namespace opreg {
namespace {

Py_ssize_t index_of(const Plan& plan, PyObject* name) {
  // Names are interned on both sides, unless the caller built its keywords at run time.
  for (Py_ssize_t i = plan.count - 1; i >= 0; --i) {
    if (plan.arguments[i].name.get() == name) return i;
  }
  if (!PyUnicode_Check(name)) return -1;
  for (Py_ssize_t i = 0; i < plan.count; ++i) {
    if (PyUnicode_Compare(plan.arguments[i].name.get(), name) == 0) return i;
  }
  return -1;
}

OPREG_COLD bool refuse_binding(Frame& frame, Py_ssize_t nargs, PyObject* kwnames) {
  raise("binding_error", "(OnO)", frame.op, nargs, kwnames ? kwnames : Py_None);
  return false;
}

}  // namespace

bool bind_arguments(Frame& frame, PyObject* const* args, Py_ssize_t nargs, PyObject* kwnames,
                    Bound& bound) {
  const Plan& plan = frame.plan;
  const Py_ssize_t extras = nargs > plan.positional ? nargs - plan.positional : 0;
  if (extras && !plan.vararg) return refuse_binding(frame, nargs, kwnames);
  if (!bound.reserve(plan.count + extras)) return false;
  for (Py_ssize_t i = 0; i < plan.count + extras; ++i) {
    bound.push_reserved(i < nargs ? args[i] : nullptr);
  }
  const auto slot = [&](Py_ssize_t i) -> PyObject*& {
    return bound[i < plan.positional ? i : i + extras];
  };
  for (Py_ssize_t i = 0; kwnames && i < PyTuple_GET_SIZE(kwnames); ++i) {
    const Py_ssize_t index = index_of(plan, PyTuple_GET_ITEM(kwnames, i));
    if (index < 0 || slot(index)) return refuse_binding(frame, nargs, kwnames);
    slot(index) = args[nargs + i];
  }
  for (Py_ssize_t i = nargs - extras; i < plan.count; ++i) {
    if (!slot(i) && !(slot(i) = plan.arguments[i].default_value.get())) {
      return refuse_binding(frame, nargs, kwnames);
    }
  }
  return true;
}

}  // namespace opreg
