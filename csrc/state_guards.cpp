#include "state_guards.h"

namespace opreg {
namespace {

// `Kind` in opreg/_pystate/guards.py says what each guards, and decides where this file cannot.
enum Kind { kItem, kField, kObject, kList, kDict, kKeys, kEntries, kArray };

// Whether a dict begins with these keys, and with these values unless that is null.
bool begins_with(PyObject* dict, PyObject* keys, PyObject* values) {
  PyObject *key, *value;
  Py_ssize_t at = 0;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keys); ++i) {
    if (!PyDict_Next(dict, &at, &key, &value) || key != PyTuple_GET_ITEM(keys, i)) return false;
    if (values && value != PyTuple_GET_ITEM(values, i)) return false;
  }
  return true;
}

bool same_bytes(PyArrayObject* a, PyArrayObject* b) {
  const int rank = PyArray_NDIM(a);
  return PyArray_DESCR(a) == PyArray_DESCR(b) && rank == PyArray_NDIM(b) &&
         PyArray_CompareLists(PyArray_DIMS(a), PyArray_DIMS(b), rank) &&
         PyArray_CompareLists(PyArray_STRIDES(a), PyArray_STRIDES(b), rank) &&
         PyArray_ISONESEGMENT(a) &&
         std::memcmp(PyArray_DATA(a), PyArray_DATA(b), PyArray_NBYTES(a)) == 0;
}

// False may come with an error.
bool surely_holds(long kind, PyObject* holder, PyObject* key, PyObject* value, PyObject* absent) {
  switch (kind) {
    case kItem: {
      PyObject* now = PyDict_GetItemWithError(holder, key);
      return now ? now == value : value == absent && !PyErr_Occurred();
    }
    case kField: {
      PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(holder));
      return Ref(Py_TYPE(key)->tp_descr_get(key, holder, type)).get() == value;
    }
    case kObject:
      return reinterpret_cast<PyObject*>(Py_TYPE(holder)) == key &&
             (value == Py_None || Ref(PyObject_GenericGetDict(holder, nullptr)).get() == value);
    case kList: {
      const Py_ssize_t size = PyTuple_GET_SIZE(value);
      return PyList_GET_SIZE(holder) == size &&
             (!size || std::memcmp(PySequence_Fast_ITEMS(holder), PySequence_Fast_ITEMS(value),
                                   size * sizeof(PyObject*)) == 0);
    }
    case kDict:
      return PyDict_GET_SIZE(holder) == PyTuple_GET_SIZE(key) && begins_with(holder, key, value);
    case kKeys:
      return PyDict_GET_SIZE(holder) == PyTuple_GET_SIZE(key) && begins_with(holder, key, nullptr);
    case kEntries:
      return begins_with(holder, key, value);
    case kArray:
      return holder == value ? !PyArray_ISWRITEABLE(as_array(holder))
                             : same_bytes(as_array(holder), as_array(value));
    default:
      return false;
  }
}

// It trusts the guards' form, which only opreg/_pystate gives them.
PyObject* first_doubt(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[0]) || !PyLong_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "first_doubt(guards, start, absent)");
  }
  for (Py_ssize_t i = PyLong_AsSsize_t(args[1]); 0 <= i && i < PyTuple_GET_SIZE(args[0]); ++i) {
    PyObject* const* guard = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(args[0], i), 0);
    if (OPREG_LIKELY(surely_holds(PyLong_AsLong(guard[0]), guard[1], guard[2], guard[3], args[2])))
      continue;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
    return PyLong_FromSsize_t(i);
  }
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyMethodDef functions[] = {
    {"first_doubt", as_method(first_doubt), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

bool add_state_guard_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
