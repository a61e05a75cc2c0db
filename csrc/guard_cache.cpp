#include "guard_cache.h"

#include "config.h"
#include "results.h"
#include "tensor.h"

#include <cstdint>

namespace opreg {
namespace {

constexpr int kMaxDepth = 16;

enum Tag { kTuple, kList, kDict, kArray, kScalar, kInt, kFloat, kText, kNone, kBool, kOther };

// Dtypes that their number and byte order describe whole, unlike strings, records and dates.
bool is_numeric(PyArray_Descr* dtype) {
  const int number = dtype->type_num;
  if (!PyTypeNum_ISNUMBER(number) && !PyTypeNum_ISUSERDEF(number)) return false;
  return !PyDataType_HASFIELDS(dtype) && !PyDataType_REFCHK(dtype);
}

// Writes down all that a guard can see of some arguments. It runs no Python code, so nothing
// changes under it. A method gives false if there is no fingerprint, with or without an error.
struct Printer {
  SmallVector<int64_t, 256> words;
  Ref arrays{PyList_New(0)}, others{PyList_New(0)};

  bool put(Tag tag, int64_t word) { return words.push(tag) && words.push(word); }

  bool array(Tag tag, PyObject* value) {
    PyArrayObject* array = as_array(value);
    PyArray_Descr* dtype = PyArray_DESCR(array);
    const int rank = PyArray_NDIM(array);
    if (!is_numeric(dtype) || !put(tag, dtype->type_num)) return false;
    if (!words.push(4 * rank + 2 * PyArray_ISNOTSWAPPED(array) + PyArray_ISWRITEABLE(array))) {
      return false;
    }
    for (int axis = 0; axis < rank; ++axis) {
      if (!words.push(PyArray_DIM(array, axis)) || !words.push(PyArray_STRIDE(array, axis))) {
        return false;
      }
    }
    return PyList_Append(arrays.get(), value) == 0;
  }

  bool text(PyObject* value) {
    const Py_ssize_t length = PyUnicode_GetLength(value);
    if (length < 0 || !put(kText, length)) return false;
    for (Py_ssize_t i = 0; i < length; ++i) {
      if (!words.push(PyUnicode_READ_CHAR(value, i))) return false;
    }
    return true;
  }

  bool integer(PyObject* value) {
    int overflow;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && put(kInt, number);
  }

  bool dict(PyObject* value, int depth) {
    if (!put(kDict, PyDict_GET_SIZE(value))) return false;
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) {
      const bool is_plain = PyUnicode_CheckExact(key) || PyLong_CheckExact(key);
      if (!is_plain || !add(key, depth) || !add(item, depth)) return false;
    }
    return true;
  }

  bool add(PyObject* value, int depth) {
    if (PyArray_CheckExact(value)) return array(kArray, value);
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
      const Py_ssize_t size = PySequence_Fast_GET_SIZE(value);
      if (!depth || !put(PyList_CheckExact(value) ? kList : kTuple, size)) return false;
      for (Py_ssize_t i = 0; i < size; ++i) {
        if (!add(PySequence_Fast_GET_ITEM(value, i), depth - 1)) return false;
      }
      return true;
    }
    if (PyDict_CheckExact(value)) return depth && dict(value, depth - 1);
    if (value == Py_None) return put(kNone, 0);
    if (PyBool_Check(value)) return put(kBool, value == Py_True);
    if (PyLong_CheckExact(value)) return integer(value);
    if (PyUnicode_CheckExact(value)) return text(value);
    if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      int64_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      return put(kFloat, bits);
    }
    if (PyArray_CheckAnyScalarExact(value)) {
      Ref held(PyArray_FromScalar(value, nullptr));
      return held && array(kScalar, held.get());
    }
    return put(kOther, reinterpret_cast<intptr_t>(value)) &&
           PyList_Append(others.get(), value) == 0;
  }

  bool parameter(PyObject* value, bool may_have_edge) {
    TensorObject* tensor = as_tensor(value);
    if (!tensor || !is_real(tensor) || (!may_have_edge && may_need_grad(tensor))) return false;
    return put(kBool, tensor->readonly == Py_False) &&
           array(tensor->scalar == Py_False ? kArray : kScalar, tensor->buffer);
  }
};

// Whether no array whose position is in `written` comes near another.
bool are_apart(PyObject* arrays, PyObject* written) {
  const Py_ssize_t count = PyList_GET_SIZE(arrays);
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(written); ++k) {
    const Py_ssize_t i = PyLong_AsSsize_t(PyTuple_GET_ITEM(written, k));
    if (i < 0 || i >= count) return false;
    PyArrayObject* target = as_array(PyList_GET_ITEM(arrays, i));
    for (Py_ssize_t j = 0; j < count; ++j) {
      if (j != i && bounds_overlap(target, as_array(PyList_GET_ITEM(arrays, j)))) return false;
    }
  }
  return true;
}

PyObject* fingerprint(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 4 || !PyTuple_Check(args[1]) || !PyTuple_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "fingerprint(call, parameters, written, may_have_edges)");
  }
  Printer printer;
  bool ok = printer.arrays && printer.others && printer.add(args[0], kMaxDepth);
  for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(args[1]); ++i) {
    ok = printer.parameter(PyTuple_GET_ITEM(args[1], i), args[3] == Py_True);
  }
  if (!ok || !are_apart(printer.arrays.get(), args[2])) {
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  }
  Ref key(PyBytes_FromStringAndSize(reinterpret_cast<char*>(printer.words.begin()),
                                    printer.words.size() * sizeof(int64_t)));
  return key ? PyTuple_Pack(3, key.get(), printer.arrays.get(), printer.others.get()) : nullptr;
}

PyMethodDef functions[] = {
    {"fingerprint", as_method(fingerprint), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

bool add_repeat_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
