#include "arguments.h"

#include "walk.h"

namespace opreg {
namespace {

// One argument's place in a call.
struct Site {
  Frame& frame;
  bool written;
  Py_ssize_t index;

  // `array` is an exact ndarray.
  PyObject* take_array(const Type& type, PyObject* array, PyObject* original) {
    if (written && !PyArray_ISWRITEABLE(as_array(array))) {
      return frame.refuse("read-only", array, type);
    }
    frame.on_cpu = true;
    return frame.remember(array, original, index) ? Py_NewRef(array) : nullptr;
  }

  PyObject* take_numpy_scalar(const Type& type, PyObject* value) {
    if (written) return frame.refuse("immutable", value, type);
    Ref array(PyArray_FromScalar(value, nullptr));
    return array ? take_array(type, array.get(), nullptr) : nullptr;
  }

  // A fresh result must not alias an array that came in as `Any` either.
  PyObject* take_any(PyObject* value) {
    if (PyArray_Check(value) && !frame.remember(value, nullptr, index)) return nullptr;
    return Py_NewRef(value);
  }
};

struct CheckLeaf : Site {
  PyObject* operator()(const Type& type, PyObject* value) {
    if (is_plain(type.kind, value)) return Py_NewRef(value);
    if (type.kind == Kind::Tensor) return take_tensor(type, value);
    if (type.kind != Kind::Any) return check_scalar(frame, type, value);
    if (is_a(value, config.tensor_type) || is_symbolic(value)) frame.transformed = true;
    return take_any(value);
  }

  PyObject* take_tensor(const Type& type, PyObject* value) {
    if (PyArray_CheckExact(value)) return take_array(type, value, nullptr);
    if (is_a(value, config.tensor_type)) {
      frame.transformed = true;
      return Py_NewRef(value);
    }
    if (PyArray_IsScalar(value, Generic)) return take_numpy_scalar(type, value);
    if (foreign_handler_of(value)) return frame.refuse("type", value, type);
    Ref device(support("accepted_device", "(O)", value));
    if (!device) return nullptr;
    if (device.get() == config.cpu && PyArray_Check(value)) {
      // A subclass may give operators other meanings (np.matrix), which a graph would not see.
      Ref plain(PyArray_View(as_array(value), nullptr, &PyArray_Type));
      return plain ? take_array(type, plain.get(), value) : nullptr;
    }
    if (device.get() == Py_None) return frame.refuse("type", value, type);
    if (!frame.device) {
      frame.device = std::move(device);
    } else if (frame.device.get() != device.get()) {
      frame.mixed = true;
    }
    return frame.remember(value, nullptr, index) ? Py_NewRef(value) : nullptr;
  }
};

struct AdoptLeaf : Site {
  PyObject* operator()(const Type& type, PyObject* value) {
    if (type.kind == Kind::Any) return take_any(value);
    if (type.kind != Kind::Tensor) return Py_NewRef(value);
    if (PyArray_CheckExact(value)) return take_array(type, value, nullptr);
    if (PyArray_IsScalar(value, Generic)) return take_numpy_scalar(type, value);
    return frame.remember(value, nullptr, index) ? Py_NewRef(value) : nullptr;
  }
};

}  // namespace

PyObject* check_argument(Frame& frame, const Argument& argument, Py_ssize_t index,
                         PyObject* value) {
  CheckLeaf leaf{{frame, argument.written, index}};
  return walk(frame, argument.type, value, leaf);
}

PyObject* adopt_argument(Frame& frame, const Argument& argument, Py_ssize_t index,
                         PyObject* value) {
  AdoptLeaf leaf{{frame, argument.written, index}};
  return walk(frame, argument.type, value, leaf);
}

PyObject* foreign_handler_of(PyObject* value) {
  PyObject *type, *handler;
  for (Py_ssize_t at = 0; PyDict_Next(config.foreign_handlers, &at, &type, &handler);) {
    if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(type))) return handler;
  }
  return nullptr;
}

}  // namespace opreg
