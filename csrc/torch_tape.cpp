// The bookkeeping of opreg/torch/_plain_tape.py, which would cost more in Python than the kernel.

#include "native_call.h"
#include "torch.h"
#include "walk.h"

namespace opreg {
namespace {

PyObject* outline_of(PyObject* tensor) {
  static PyObject* const shape_name = PyUnicode_InternFromString("shape");
  static PyObject* const dtype_name = PyUnicode_InternFromString("dtype");
  static PyObject* const device_name = PyUnicode_InternFromString("device");
  TorchTensor plain;
  const bool is_plain = is_torch_tensor(tensor) && plain.read(tensor);
  const std::atomic<uint32_t>* counter = version_of(tensor);
  Ref shape(is_plain ? shape_tuple(plain.view.shape, plain.view.ndim)
                     : PyObject_GetAttr(tensor, shape_name));
  Ref dtype(shape ? PyObject_GetAttr(tensor, dtype_name) : nullptr);
  if (!dtype) return nullptr;
  const bool is_cpu = is_plain && plain.view.device.type == OPREG_DEVICE_CPU;
  Ref device(is_cpu ? Py_NewRef(torch.cpu) : PyObject_GetAttr(tensor, device_name));
  Ref version(device ? PyLong_FromUnsignedLong(counter ? counter->load() : 0) : nullptr);
  return version ? PyTuple_Pack(4, shape.get(), dtype.get(), device.get(), version.get()) : nullptr;
}

PyObject* outline(PyObject*, PyObject* values) {
  Ref list(PySequence_List(values));
  for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list.get()); ++i) {
    PyObject* value = PyList_GET_ITEM(list.get(), i);
    if (!PyObject_TypeCheck(value, torch.tensor)) continue;
    PyObject* item = outline_of(value);
    if (!item || PyList_SetItem(list.get(), i, item)) return nullptr;
  }
  return list.release();
}

PyObject* are_eager(PyObject*, PyObject* grads) {
  if (!PyTuple_Check(grads) || torch.grad_enabled()) Py_RETURN_FALSE;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(grads); ++i) {
    if (Py_TYPE(PyTuple_GET_ITEM(grads, i)) != torch.tensor) Py_RETURN_FALSE;
  }
  const int watched = is_watched();
  return watched < 0 ? nullptr : PyBool_FromLong(!watched);
}

bool fits(PyObject* gradient, PyObject* outlined) {
  if (gradient == Py_None) return true;
  TorchTensor tensor;
  if (!PyTuple_Check(outlined) || !is_torch_tensor(gradient) || !tensor.read(gradient))
    return false;
  PyObject* shape = PyTuple_GET_ITEM(outlined, 0);
  if (!PyTuple_CheckExact(shape) || PyTuple_GET_SIZE(shape) != tensor.view.ndim) return false;
  for (int32_t axis = 0; axis < tensor.view.ndim; ++axis) {
    if (PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis)) != tensor.view.shape[axis]) return false;
  }
  return true;
}

PyObject* placed_gradients(PyObject*, PyObject* const* args, Py_ssize_t nargs) {
  if (nargs != 4 || !PyList_Check(args[1]) || !PyTuple_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "expected (found, outlines, tensor_at, count)");
  }
  const bool is_tuple = PyTuple_CheckExact(args[0]);
  PyObject* const* found = is_tuple ? PySequence_Fast_ITEMS(args[0]) : args;
  const Py_ssize_t tensors = PyTuple_GET_SIZE(args[2]), count = PyLong_AsSsize_t(args[3]);
  if ((is_tuple ? PyTuple_GET_SIZE(args[0]) : 1) != tensors) Py_RETURN_NONE;
  Ref placed(PyTuple_New(count));
  for (Py_ssize_t i = 0, at = 0; placed && i < count; ++i) {
    const bool is_tensor = at < tensors && PyLong_AsSsize_t(PyTuple_GET_ITEM(args[2], at)) == i;
    PyObject* gradient = is_tensor ? found[at++] : Py_None;
    if (!fits(gradient, PyList_GET_ITEM(args[1], i))) Py_RETURN_NONE;
    PyTuple_SET_ITEM(placed.get(), i, Py_NewRef(gradient));
  }
  return placed.release();
}

PyMethodDef functions[] = {
    {"outline", outline, METH_O, nullptr},
    {"are_eager", are_eager, METH_O, nullptr},
    {"placed_gradients", as_method(placed_gradients), METH_FASTCALL, nullptr},
    {},
};

}  // namespace

bool add_tape_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace opreg
