// `with setting(variable, value, ...):` gives context variables values for a block.
//
// Python looks for signals as a Python function starts and after a call returns, so Ctrl-C can
// part a set from its reset in any Python version of this. It cannot part these two.

#include "setting.h"

#include "tensor.h"

namespace opreg {
namespace {

constexpr Py_ssize_t kMostVariables = 4;

struct Setting {
  PyObject ob_base;
  PyObject* pairs;
  PyObject* tokens[kMostVariables];
};

Setting* cast(PyObject* object) { return reinterpret_cast<Setting*>(object); }

PyObject* make(PyTypeObject* type, PyObject* pairs, PyObject*) {
  const Py_ssize_t size = PyTuple_GET_SIZE(pairs);
  bool fits = size % 2 == 0 && size <= 2 * kMostVariables;
  for (Py_ssize_t i = 0; fits && i < size; i += 2) {
    fits = PyContextVar_CheckExact(PyTuple_GET_ITEM(pairs, i));
  }
  if (!fits)
    return PyErr_Format(PyExc_TypeError, "setting takes pairs of a ContextVar and a value");
  PyObject* self = type->tp_alloc(type, 0);
  if (self) cast(self)->pairs = Py_NewRef(pairs);
  return self;
}

PyObject* enter(PyObject* self, PyObject*) {
  Setting* setting = cast(self);
  if (setting->tokens[0]) return PyErr_Format(PyExc_RuntimeError, "this `with` is entered already");
  for (Py_ssize_t i = 0; 2 * i < PyTuple_GET_SIZE(setting->pairs); ++i) {
    PyObject* const* pair = PySequence_Fast_ITEMS(setting->pairs) + 2 * i;
    if (!(setting->tokens[i] = PyContextVar_Set(pair[0], pair[1]))) return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* leave(PyObject* self, PyObject* const*, Py_ssize_t) {
  Setting* setting = cast(self);
  for (Py_ssize_t i = PyTuple_GET_SIZE(setting->pairs) / 2 - 1; i >= 0; --i) {
    Ref token(std::exchange(setting->tokens[i], nullptr));
    PyObject* variable = PyTuple_GET_ITEM(setting->pairs, 2 * i);
    if (token && PyContextVar_Reset(variable, token.get()) < 0) return nullptr;
  }
  Py_RETURN_NONE;
}

// From Python 3.14 `__enter__` is an ordinary call, and an exception may come between its return
// and the block. Then `__exit__` is dropped without being called.
OPREG_COLD void abandon(PyObject* self) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(leave(self, nullptr, 0));  // Fails only in another context, which has nothing to undo.
  PyErr_Restore(type, value, traceback);
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  if (OPREG_UNLIKELY(cast(self)->tokens[0])) abandon(self);
  Py_XDECREF(cast(self)->pairs);
  for (PyObject* token : cast(self)->tokens) Py_XDECREF(token);
  type->tp_free(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, nullptr},
    {"__exit__", as_method(leave), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyType_Slot type_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(make)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {0, nullptr},
};

PyType_Spec spec = {"opreg._C.setting", sizeof(Setting), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE,
                    type_slots};

}  // namespace

bool add_setting_type(PyObject* module) {
  Ref type(PyType_FromSpec(&spec));
  return type && PyModule_AddObjectRef(module, "setting", type.get()) == 0;
}

}  // namespace opreg
