// Rebuilds a value along its type, applying `leaf(type, value)` at the base types. Arguments and
// results share this. Containers are copied before their items are looked at, so code that runs
// meanwhile cannot change them, and the depth is that of the type, whatever the value holds.
#pragma once

#include "frame.h"

namespace opreg {

template <typename Leaf>
PyObject* walk_container(Frame& frame, const Type& type, PyObject* value, Leaf& leaf);

// Gives a new reference, or null after an exception or `frame.refuse`.
template <typename Leaf>
OPREG_INLINE PyObject* walk(Frame& frame, const Type& type, PyObject* value, Leaf& leaf) {
  if (type.kind < Kind::Optional) return leaf(type, value);
  if (type.kind == Kind::Optional && value == Py_None) return Py_NewRef(value);
  return walk_container(frame, type, value, leaf);
}

inline bool is_sequence(PyObject* value) { return PyList_Check(value) || PyTuple_Check(value); }

// Reads the storage of a list or tuple, so that a subclass's methods have no say.
inline PyObject* snapshot(PyObject* sequence) {
  Ref list(PyList_New(0));
  if (!list) return nullptr;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i) {
    if (PyList_Append(list.get(), PySequence_Fast_GET_ITEM(sequence, i)) < 0) return nullptr;
  }
  return list.release();
}

template <typename Leaf>
PyObject* walk_sequence(Frame& frame, const Type& type, PyObject* value, Leaf& leaf) {
  const bool is_tuple = type.kind == Kind::Tuple;
  Ref items(snapshot(value));
  if (!items) return nullptr;
  if (is_tuple && static_cast<size_t>(PyList_GET_SIZE(items.get())) != type.elements.size()) {
    return frame.refuse("type", value, type);
  }
  for (Py_ssize_t i = 0, count = PyList_GET_SIZE(items.get()); i < count; ++i) {
    Ref item = Ref::borrow(PyList_GetItem(items.get(), i));
    if (!item) return nullptr;
    PyObject* checked = walk(frame, type.elements[is_tuple ? i : 0], item.get(), leaf);
    if (!checked) return frame.refused_at(i);
    if (PyList_SetItem(items.get(), i, checked) < 0) return nullptr;
  }
  return is_tuple ? PyList_AsTuple(items.get()) : items.release();
}

// `int[2] pad` takes one number for all of its items.
template <typename Leaf>
PyObject* walk_repeated(Frame& frame, const Type& type, PyObject* value, Leaf& leaf) {
  const Kind kind = type.elements[0].kind;
  const bool repeats = kind == Kind::Int || kind == Kind::Float || kind == Kind::Bool;
  if (type.size <= 0 || !repeats) return frame.refuse("type", value, type);
  Ref item(leaf(type.elements[0], value));
  if (!item) return PyErr_Occurred() ? nullptr : frame.refuse("type", value, type);
  Ref one(Py_BuildValue("[O]", item.get()));
  return one ? PySequence_Repeat(one.get(), type.size) : nullptr;
}

template <typename Leaf>
PyObject* walk_dict(Frame& frame, const Type& type, PyObject* value, Leaf& leaf) {
  Ref list(PyDict_Items(value));
  Ref pairs(list ? PyList_AsTuple(list.get()) : nullptr);
  Ref result(pairs ? PyDict_New() : nullptr);
  if (!result) return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs.get()); ++i) {
    PyObject* pair = PyTuple_GET_ITEM(pairs.get(), i);
    Ref key(walk(frame, type.elements[0], PyTuple_GET_ITEM(pair, 0), leaf));
    if (!key)
      return PyErr_Occurred() ? nullptr : frame.refuse("key", PyTuple_GET_ITEM(pair, 0), type);
    Ref item(walk(frame, type.elements[1], PyTuple_GET_ITEM(pair, 1), leaf));
    if (!item) return frame.refused_at(key.get());
    if (PyDict_SetItem(result.get(), key.get(), item.get()) < 0) return nullptr;
  }
  return result.release();
}

template <typename Leaf>
PyObject* walk_container(Frame& frame, const Type& type, PyObject* value, Leaf& leaf) {
  if (type.kind == Kind::Optional) return walk(frame, type.elements[0], value, leaf);
  if (type.kind == Kind::Dict) {
    if (PyDict_Check(value)) return walk_dict(frame, type, value, leaf);
  } else if (is_sequence(value)) {
    return walk_sequence(frame, type, value, leaf);
  } else if (type.kind == Kind::List) {
    return walk_repeated(frame, type, value, leaf);
  }
  return frame.refuse("type", value, type);
}

}  // namespace opreg
