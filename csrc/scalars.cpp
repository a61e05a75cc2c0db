#include "scalars.h"

namespace opreg {
namespace {

bool is_python_number(PyObject* value) {
  return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value) ||
         PyComplex_CheckExact(value);
}

bool takes_symbol(Kind kind, PyObject* symbol) {
  if (kind == Kind::Scalar || kind == Kind::Complex) return true;
  if (is_a(symbol, config.sym_bool)) return kind == Kind::Bool;
  return kind == Kind::Float || (kind == Kind::Int && is_a(symbol, config.sym_int));
}

// The Python or symbolic number that a value stands for, or None. NumPy scalars lose their dtype
// here, as they do when a graph feeds them to a numeric parameter, so both promote alike.
PyObject* number_of(Frame& frame, PyObject* value) {
  if (is_python_number(value) || is_symbolic(value)) return Py_NewRef(value);
  if (PyArray_IsScalar(value, Integer) && !PyArray_IsScalar(value, Timedelta)) {
    return PyNumber_Long(value);
  }
  if (PyArray_IsScalar(value, Floating)) return PyNumber_Float(value);
  if (is_a(value, config.tensor_type)) {
    frame.transformed = true;
    return PyObject_CallOneArg(config.scalar_of, value);
  }
  return support("to_number", "(O)", value);
}

PyObject* widen(Frame& frame, const Type& type, PyObject* number) {
  PyObject* wide = type.kind == Kind::Float
                       ? PyNumber_Float(number)
                       : PyObject_CallOneArg(reinterpret_cast<PyObject*>(&PyComplex_Type), number);
  if (wide || !PyErr_ExceptionMatches(PyExc_OverflowError)) return wide;
  PyErr_Clear();
  return frame.refuse("range", number, type);
}

PyObject* check_number(Frame& frame, const Type& type, PyObject* value) {
  Ref held(number_of(frame, value));
  PyObject* number = held.get();
  if (!number) return nullptr;
  const Kind kind = type.kind;
  if (!is_python_number(number)) {
    if (!is_symbolic(number) || !takes_symbol(kind, number)) {
      return frame.refuse("type", value, type);
    }
    frame.transformed = true;
    return held.release();
  }
  if (kind == Kind::Scalar || is_plain(kind, number)) return held.release();
  if (kind == Kind::Float && PyLong_CheckExact(number)) return widen(frame, type, number);
  if (kind == Kind::Complex && !PyBool_Check(number)) return widen(frame, type, number);
  return frame.refuse("type", value, type);
}

// Leaves a rare conversion to a support function, which gives None for a value it refuses.
PyObject* convert(Frame& frame, const Type& type, PyObject* value, const char* function) {
  Ref converted(support(function, "(O)", value));
  if (converted.get() == Py_None) return frame.refuse("type", value, type);
  return converted.release();
}

PyObject* check_device(Frame& frame, const Type& type, PyObject* value) {
  PyObject* device =
      is_a(value, config.device_type) ? Py_NewRef(value) : convert(frame, type, value, "to_device");
  if (device && !frame.named_device) frame.named_device = Ref::borrow(device);
  return device;
}

}  // namespace

PyObject* check_scalar(Frame& frame, const Type& type, PyObject* value) {
  switch (type.kind) {
    case Kind::Str:
      return PyUnicode_Check(value) ? PyUnicode_FromObject(value)
                                    : frame.refuse("type", value, type);
    case Kind::ScalarType:
      return PyArray_DescrCheck(value) ? Py_NewRef(value) : convert(frame, type, value, "to_dtype");
    case Kind::Device:
      return check_device(frame, type, value);
    case Kind::Generator: {
      Ref generator(support("to_generator", "(OO)", frame.op, value));
      return generator.get() == Py_None ? frame.refuse("type", value, type) : generator.release();
    }
    case Kind::Opaque:
      return value != Py_None ? Py_NewRef(value) : frame.refuse("type", value, type);
    case Kind::Any:
      return Py_NewRef(value);
    default:
      return check_number(frame, type, value);
  }
}

}  // namespace opreg
