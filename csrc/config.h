// What the Python package tells the call path about itself.
#pragma once

#include "common.h"

namespace opreg {

// Each member is a strong reference that is never released, so that a call in progress survives a
// second `configure`.
struct Config {
  // Set by `connect`. No op exists before that.
  PyObject* support = nullptr;  // opreg._core.call_support: rare cases and error messages.
  PyTypeObject* device_type = nullptr;
  PyObject* cpu = nullptr;
  PyObject* cpu_key = nullptr;
  PyObject* foreign_handlers = nullptr;  // {type: fn(op, args, kwargs)}

  // Set by `configure`. Until then there are only bare calls.
  PyTypeObject* tensor_type = nullptr;
  PyTypeObject* sym_int = nullptr;
  PyTypeObject* sym_bool = nullptr;
  PyTypeObject* sym_float = nullptr;
  PyObject* context_var = nullptr;  // Holds a Context of opreg/_context.py.
  PyObject* dispatch = nullptr;
  PyObject* scalar_of = nullptr;

  // Set by `configure_tape`. Until then every call on Tensors goes to `dispatch`.
  PyObject* grad_var = nullptr;
  PyObject* record_plain = nullptr;
};

inline Config config;

inline bool is_a(PyObject* value, PyTypeObject* type) {
  return type && PyObject_TypeCheck(value, type);
}

// 1 if the stack, which is the first field of the context, is not the eager one, 0 if not, -1 after
// an exception.
OPREG_INLINE int is_interpreted() {
  PyObject* current = nullptr;
  if (!config.context_var) return 0;
  if (PyContextVar_Get(config.context_var, nullptr, &current) < 0) return -1;
  const bool interpreted = current && PyTuple_GET_ITEM(current, 0) != Py_None;
  Py_XDECREF(current);
  return interpreted;
}

// Calls a function of the support module. `format` is that of Py_BuildValue, in brackets.
template <typename... Args>
PyObject* support(const char* function, const char* format, Args... args) {
  Ref callee(attribute(config.support, function));
  return callee ? PyObject_CallFunction(callee.get(), format, args...) : nullptr;
}

// Calls a function of the support module that returns an exception, and raises that.
template <typename... Args>
OPREG_COLD std::nullptr_t raise(const char* function, const char* format, Args... args) {
  Ref error(support(function, format, args...));
  if (error) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  return nullptr;
}

}  // namespace opreg
