// The Python and NumPy C APIs, and the two small containers that the call path is written with.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL opreg_numpy_api
#ifndef OPREG_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <cstddef>
#include <cstring>
#include <utility>

#define OPREG_COLD __attribute__((cold, noinline))
#define OPREG_INLINE __attribute__((always_inline)) inline
#define OPREG_LIKELY(x) __builtin_expect(!!(x), 1)
#define OPREG_UNLIKELY(x) __builtin_expect(!!(x), 0)

namespace opreg {

// Owns one reference, or none.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* stolen) : object_(stolen) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

// A vector of plain data whose first N items live on the stack. It never throws: a method that
// returns false has set MemoryError.
template <typename T, Py_ssize_t N>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(const SmallVector&) = delete;
  SmallVector& operator=(const SmallVector&) = delete;
  ~SmallVector() {
    if (OPREG_UNLIKELY(items_ != stack_)) PyMem_Free(items_);
  }

  bool reserve(Py_ssize_t capacity) {
    return OPREG_LIKELY(capacity <= capacity_) || grow(capacity);
  }
  void push_reserved(T item) { items_[size_++] = item; }
  bool push(T item) {
    if (OPREG_UNLIKELY(size_ == capacity_) && !grow(2 * capacity_)) return false;
    push_reserved(item);
    return true;
  }

  Py_ssize_t size() const { return size_; }
  T& operator[](Py_ssize_t i) { return items_[i]; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }

 private:
  OPREG_COLD bool grow(Py_ssize_t capacity) {
    T* larger = PyMem_New(T, capacity);
    if (!larger) {
      PyErr_NoMemory();
      return false;
    }
    std::memcpy(larger, items_, size_ * sizeof(T));
    if (items_ != stack_) PyMem_Free(items_);
    items_ = larger;
    capacity_ = capacity;
    return true;
  }

  T* items_ = stack_;
  Py_ssize_t size_ = 0;
  Py_ssize_t capacity_ = N;
  T stack_[N];
};

inline PyArrayObject* as_array(PyObject* object) {
  return reinterpret_cast<PyArrayObject*>(object);
}

// Whether an array has this tuple of ints as its shape, and this very dtype object.
inline bool has_form(PyArrayObject* array, PyObject* shape, PyObject* dtype) {
  if (reinterpret_cast<PyObject*>(PyArray_DESCR(array)) != dtype) return false;
  if (!PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) != PyArray_NDIM(array)) return false;
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    PyObject* size = PyTuple_GET_ITEM(shape, axis);
    int overflow;
    if (!PyLong_CheckExact(size)) return false;
    if (PyLong_AsLongLongAndOverflow(size, &overflow) != PyArray_DIM(array, axis)) return false;
  }
  return true;
}

template <typename Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Unlike PyObject_GetAttrString, does not fill Python's attribute cache with copies of the name.
inline PyObject* attribute(PyObject* object, const char* name) {
  Ref interned(PyUnicode_InternFromString(name));
  return interned ? PyObject_GetAttr(object, interned.get()) : nullptr;
}

// Replaces the current exception, unless it is Ctrl-C or an exit, with what `translate` makes of
// it. The traceback stays.
template <typename Translate>
OPREG_COLD std::nullptr_t replace_error(Translate translate) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Ref old_type(type), old(value), trace(traceback);
  Ref error(translate(value));
  if (!error) return nullptr;
  PyObject* raised = PyExceptionInstance_Check(error.get()) ? error.get() : value;
  PyErr_Restore(Py_NewRef(Py_TYPE(raised)), Py_NewRef(raised), trace.release());
  return nullptr;
}

inline PyObject* tuple_of(PyObject* const* items, Py_ssize_t count) {
  PyObject* tuple = PyTuple_New(count);
  if (!tuple) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

// The keyword arguments of a vectorcall as a dict. `names` may be null.
inline PyObject* dict_of(PyObject* names, PyObject* const* values) {
  Ref dict(PyDict_New());
  if (!dict) return nullptr;
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
    if (PyDict_SetItem(dict.get(), PyTuple_GET_ITEM(names, i), values[i]) < 0) return nullptr;
  }
  return dict.release();
}

}  // namespace opreg
