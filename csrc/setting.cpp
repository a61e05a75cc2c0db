// `with setting(variable, value, ...):` gives context variables values for a block.
//
// Python looks for signals as a Python function starts and after a call returns, so Ctrl-C can
// part a set from its reset in any Python version of this. It cannot part these two.

#include "setting.h"

#include "tensor.h"

#include <algorithm>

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

PyTypeObject* setting_type;

// A copy of a named tuple with other values in the fields that `names` has.
PyObject* replaced(PyObject* record, PyObject* const* values, PyObject* names) {
  static PyObject* const key = PyUnicode_InternFromString("_fields");
  Ref fields(key ? PyObject_GetAttr(record, key) : nullptr);
  Ref items(fields ? tuple_of(PySequence_Fast_ITEMS(record), PyTuple_GET_SIZE(record)) : nullptr);
  if (!items) return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(names, i);
    PyObject** first = PySequence_Fast_ITEMS(fields.get());
    // Both sides are interned as a rule, and then no text is compared.
    Py_ssize_t at = std::find(first, first + PyTuple_GET_SIZE(fields.get()), name) - first;
    if (at == PyTuple_GET_SIZE(fields.get())) at = PySequence_Index(fields.get(), name);
    if (at < 0) return nullptr;
    Py_SETREF(PySequence_Fast_ITEMS(items.get())[at], Py_NewRef(values[i]));
  }
  Ref arguments(PyTuple_Pack(1, items.get()));
  return arguments ? PyTuple_Type.tp_new(Py_TYPE(record), arguments.get(), nullptr) : nullptr;
}

// using(**fields): a setting of the context to a copy of itself with these fields changed.
PyObject* make_using(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  if (count || !names || !config.context_var) {
    return PyErr_Format(PyExc_TypeError, "using takes fields of the context by keyword");
  }
  PyObject* current = nullptr;
  if (PyContextVar_Get(config.context_var, nullptr, &current) < 0) return nullptr;
  Ref old(current);
  Ref changed(replaced(old.get(), args, names));
  Ref pairs(changed ? PyTuple_Pack(2, config.context_var, changed.get()) : nullptr);
  return pairs ? make(setting_type, pairs.get(), nullptr) : nullptr;
}

PyMethodDef functions[] = {
    {"using", as_method(make_using), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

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
  setting_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return setting_type && PyModule_AddType(module, setting_type) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
