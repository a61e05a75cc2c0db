#include "nests.h"

#include "tensor.h"

namespace opreg {
namespace {

// `kind` is a class or a tuple of them. 1, 0, or -1 after an exception.
int is_leaf(PyObject* value, PyObject* kind) {
  if (PyType_CheckExact(kind))
    return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(kind));
  return PyObject_IsInstance(value, kind);
}

// The items of a container as a tuple, which no callback can change. Null for any other value,
// and after an exception.
Ref items_of(PyObject* value) {
  if (PyTuple_Check(value)) return Ref::borrow(value);
  if (PyList_CheckExact(value)) return Ref(PyList_AsTuple(value));
  if (PySlice_Check(value)) {
    auto* slice = reinterpret_cast<PySliceObject*>(value);
    return Ref(PyTuple_Pack(3, slice->start, slice->stop, slice->step));
  }
  if (!PyDict_CheckExact(value)) return Ref();
  Ref values(PyDict_Values(value));
  return Ref(values ? PyList_AsTuple(values.get()) : nullptr);
}

bool collect(PyObject* value, PyObject* kind, PyObject* found) {
  if (const int leaf = is_leaf(value, kind)) return leaf > 0 && PyList_Append(found, value) == 0;
  Ref items = items_of(value);
  if (!items) return !PyErr_Occurred();
  if (Py_EnterRecursiveCall(" in a nest of arguments")) return false;
  bool ok = true;
  for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(items.get()); ++i) {
    ok = collect(PyTuple_GET_ITEM(items.get(), i), kind, found);
  }
  Py_LeaveRecursiveCall();
  return ok;
}

// A container like `old`, with the items of a list.
PyObject* rebuild(PyObject* old, PyObject* keys, PyObject* items) {
  if (PyList_CheckExact(old)) return Py_NewRef(items);
  if (PyTuple_CheckExact(old)) return PyList_AsTuple(items);
  if (PySlice_Check(old)) {
    return PySlice_New(PyList_GET_ITEM(items, 0), PyList_GET_ITEM(items, 1),
                       PyList_GET_ITEM(items, 2));
  }
  if (!keys) {
    Ref make(attribute(old, "_make"));
    return make ? PyObject_CallOneArg(make.get(), items) : nullptr;
  }
  Ref dict(PyDict_New());
  for (Py_ssize_t i = 0; dict && i < PyList_GET_SIZE(keys); ++i) {
    if (PyDict_SetItem(dict.get(), PyList_GET_ITEM(keys, i), PyList_GET_ITEM(items, i)) < 0) {
      return nullptr;
    }
  }
  return dict.release();
}

PyObject* map(PyObject* fn, PyObject* value, PyObject* kind) {
  if (const int leaf = is_leaf(value, kind)) {
    return leaf > 0 ? PyObject_CallOneArg(fn, value) : nullptr;
  }
  // Of the subclasses of tuple, only a named one is known to be built from its items.
  if (PyTuple_Check(value) && !PyTuple_CheckExact(value) && !Ref(attribute(value, "_make"))) {
    PyErr_Clear();
    return Py_NewRef(value);
  }
  Ref keys(PyDict_CheckExact(value) ? PyDict_Keys(value) : nullptr);
  Ref items = PyErr_Occurred() ? Ref() : items_of(value);
  if (!items) return PyErr_Occurred() ? nullptr : Py_NewRef(value);
  if (keys && PyList_GET_SIZE(keys.get()) != PyTuple_GET_SIZE(items.get())) {
    return PyErr_Format(PyExc_RuntimeError, "a dict of arguments changed during the call");
  }
  Ref mapped(PyList_New(0));
  if (!mapped || Py_EnterRecursiveCall(" in a nest of arguments")) return nullptr;
  bool ok = true;
  for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(items.get()); ++i) {
    Ref item(map(fn, PyTuple_GET_ITEM(items.get(), i), kind));
    ok = item && PyList_Append(mapped.get(), item.get()) == 0;
  }
  Py_LeaveRecursiveCall();
  return ok ? rebuild(value, keys.get(), mapped.get()) : nullptr;
}

PyObject* leaves(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "leaves(value, kind)");
  Ref found(PyList_New(0));
  return found && collect(args[0], args[1], found.get()) ? found.release() : nullptr;
}

PyObject* map_leaves(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "map_leaves(fn, value, kind)");
  return map(args[0], args[1], args[2]);
}

void untrack_within(PyObject* value, PyObject* kind, int depth) {
  const bool is_sequence = PyTuple_Check(value) || PyList_CheckExact(value);
  if (is_sequence || reinterpret_cast<PyObject*>(Py_TYPE(value)) == kind) {
    if (PyObject_GC_IsTracked(value)) PyObject_GC_UnTrack(value);
  }
  for (Py_ssize_t i = 0; is_sequence && depth && i < PySequence_Fast_GET_SIZE(value); ++i) {
    untrack_within(PySequence_Fast_GET_ITEM(value, i), kind, depth - 1);
  }
}

PyObject* untrack(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "untrack(holder, nest, kind)");
  if (PyObject_GC_IsTracked(args[0])) PyObject_GC_UnTrack(args[0]);
  untrack_within(args[1], args[2], 8);
  Py_RETURN_NONE;
}

bool starts_with_any(PyObject* text, PyObject* prefixes) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(prefixes); ++i) {
    if (PyUnicode_Tailmatch(text, PyTuple_GET_ITEM(prefixes, i), 0, PY_SSIZE_T_MAX, -1))
      return true;
  }
  return false;
}

PyObject* line_outside(PyObject*, PyObject* folders) {
  if (!PyTuple_Check(folders)) return PyErr_Format(PyExc_TypeError, "expected a tuple of folders");
  Ref current = Ref::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (current) {
    auto* frame = reinterpret_cast<PyFrameObject*>(current.get());
    Ref code(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    PyObject* file = reinterpret_cast<PyCodeObject*>(code.get())->co_filename;
    if (!starts_with_any(file, folders)) {
      return PyUnicode_FromFormat("%U:%d", file, PyFrame_GetLineNumber(frame));
    }
    if (PyErr_Occurred()) return nullptr;
    current = Ref(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return PyErr_Occurred() ? nullptr : PyUnicode_FromString("an unknown place");
}

PyMethodDef functions[] = {
    {"leaves", as_method(leaves), METH_FASTCALL, nullptr},
    {"map_leaves", as_method(map_leaves), METH_FASTCALL, nullptr},
    {"untrack", as_method(untrack), METH_FASTCALL, nullptr},
    {"line_outside", line_outside, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

bool add_nest_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace opreg
