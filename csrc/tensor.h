// The fields of a Tensor, and the fast path of a call on Tensors that hold NumPy arrays.
#pragma once

#include "common.h"
#include "config.h"

namespace opreg {

// opreg/_C.pyi says what each field means. Any may be null, if Python code deletes it.
// clang-format off
#define OPREG_TENSOR_FIELDS(X) \
  X(buffer, Py_None)           \
  X(shape, empty)              \
  X(dtype, Py_None)            \
  X(device, config.cpu)        \
  X(scalar, Py_False)          \
  X(readonly, Py_False)        \
  X(bare, Py_False)            \
  X(borrowed, Py_False)        \
  X(unsaved, Py_None)          \
  X(view, Py_None)             \
  X(base, Py_None)             \
  X(version, zero)             \
  X(watch, Py_None)            \
  X(memo, Py_None)             \
  X(owner, Py_None)            \
  X(value, Py_None)            \
  X(stamp, zero)               \
  X(source, Py_None)           \
  X(aliasing, Py_None)         \
  X(origin, zero)              \
  X(edge, Py_None)             \
  X(edge_stamp, zero)          \
  X(grad, Py_None)             \
  X(strides, Py_None)
// clang-format on

struct TensorObject {
  PyObject ob_base;
#define OPREG_DECLARE(name, initial) PyObject* name;
  OPREG_TENSOR_FIELDS(OPREG_DECLARE)
#undef OPREG_DECLARE
  PyObject* weakrefs;
};

// Null unless `object` is a Tensor.
TensorObject* as_tensor(PyObject* object);

inline bool is_real(TensorObject* tensor) {
  return tensor->buffer && PyArray_CheckExact(tensor->buffer) && tensor->device == config.cpu &&
         tensor->owner == Py_None && tensor->bare == Py_False;
}

// A real Tensor's base is its root: only a capture turns roots into views.
inline bool may_need_grad(TensorObject* tensor) {
  TensorObject* base = tensor->base ? as_tensor(tensor->base) : nullptr;
  return tensor->edge != Py_None || (base && base->edge != Py_None);
}

// New references, or null with an error set.
PyObject* shape_of(TensorObject* tensor);
PyObject* dtype_of(TensorObject* tensor);
PyObject* wrap_array(PyObject* array);

// Runs a call that has one fresh result, real CPU Tensors and Python numbers, with no interpreter
// current. Gives NotImplemented for any other, which the Python dispatcher then takes.
PyObject* call_plain(PyObject* op, PyObject* const* values, Py_ssize_t count);

// Each adds types and functions to the module. False with an error set if that fails.
bool add_tensor_type(PyObject* module);
bool add_plain_calls(PyObject* module);

}  // namespace opreg
