#include "array_classes.h"

#include <structmember.h>

namespace opreg {
namespace {

// An instance owns a reference to its class, unless that is ndarray, which is static.
void change_class(PyObject* array, PyTypeObject* type) {
  PyTypeObject* old = Py_TYPE(array);
  if (type != &PyArray_Type) Py_INCREF(type);
  Py_SET_TYPE(array, type);
  if (old != &PyArray_Type) Py_DECREF(old);
}

void destroy(PyObject* self) {
  change_class(self, &PyArray_Type);
  PyArray_Type.tp_dealloc(self);
}

bool has_array_layout(PyTypeObject* type) {
  return type == &PyArray_Type || type->tp_dealloc == destroy;
}

PyObject* plain_class(PyObject*, void*) { return Py_NewRef(&PyArray_Type); }

// A class statement would add a header for the cycle collector, which an ndarray lacks.
PyObject* array_class(PyObject*, PyObject* is_subclass) {
  static PyMemberDef members[] = {
      {"__weaklistoffset__", T_PYSSIZET, PyArray_Type.tp_weaklistoffset, READONLY, nullptr},
      {nullptr, 0, 0, 0, nullptr},
  };
  static PyGetSetDef properties[] = {
      {"__class__", plain_class, nullptr, nullptr, nullptr},
      {nullptr, nullptr, nullptr, nullptr, nullptr},
  };
  PyType_Slot slots[] = {
      {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
      {Py_tp_members, members},
      {Py_tp_getset, properties},
      {0, nullptr},
  };
  const bool inherits = is_subclass == Py_True;
  PyType_Spec spec = {inherits ? "opreg.OpenArray" : "opreg.TracedArray",
                      static_cast<int>(PyArray_Type.tp_basicsize), 0, Py_TPFLAGS_DEFAULT, slots};
  if (!inherits) spec.flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION;
  return PyType_FromSpecWithBases(&spec,
                                  inherits ? reinterpret_cast<PyObject*>(&PyArray_Type) : nullptr);
}

PyObject* set_class(PyObject*, PyObject* const* args, Py_ssize_t count) {
  auto* type =
      count == 2 && PyType_Check(args[1]) ? reinterpret_cast<PyTypeObject*>(args[1]) : nullptr;
  if (!type || !has_array_layout(type) || !has_array_layout(Py_TYPE(args[0]))) {
    return PyErr_Format(PyExc_TypeError, "set_class(array, cls) takes ndarray or an array_class");
  }
  change_class(args[0], type);
  Py_RETURN_NONE;
}

PyObject* kernels_running(PyObject*, PyObject*) { return PyLong_FromSsize_t(kernel_depth); }

PyMethodDef functions[] = {
    {"array_class", array_class, METH_O, nullptr},
    {"set_class", as_method(set_class), METH_FASTCALL, nullptr},
    {"kernels_running", kernels_running, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

bool has_array_class(PyObject* value) { return Py_TYPE(value)->tp_dealloc == destroy; }

bool add_array_classes(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace opreg
