#include "results.h"

#include "checking.h"
#include "scalars.h"
#include "walk.h"

#include <algorithm>
#include <cstdint>

namespace opreg {
namespace {

struct Extent {
  uintptr_t begin, end;
};

Extent extent_of(PyArrayObject* array) {
  const auto data = reinterpret_cast<uintptr_t>(PyArray_DATA(array));
  Extent extent{data, data + PyArray_ITEMSIZE(array)};
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    const npy_intp size = PyArray_DIM(array, axis), stride = PyArray_STRIDE(array, axis);
    if (size == 0) return {0, 0};
    (stride < 0 ? extent.begin : extent.end) += static_cast<uintptr_t>(stride) * (size - 1);
  }
  return extent;
}

// By their bounds: a false alarm only costs a copy.
bool may_overlap(PyArrayObject* a, PyArrayObject* b) {
  if (PyArray_FLAGS(a) & PyArray_FLAGS(b) & NPY_ARRAY_OWNDATA) return a == b;
  const Extent first = extent_of(a), second = extent_of(b);
  return first.begin < second.end && second.begin < first.end;
}

// Whether `b` shows the same elements as `a` in the same way, as `a[...]` does.
bool is_same_view(PyObject* first, PyObject* second) {
  if (first == second) return true;
  if (!PyArray_Check(first) || !PyArray_Check(second)) return false;
  PyArrayObject *a = as_array(first), *b = as_array(second);
  return PyArray_DATA(a) == PyArray_DATA(b) && PyArray_SAMESHAPE(a, b) &&
         PyArray_CompareLists(PyArray_STRIDES(a), PyArray_STRIDES(b), PyArray_NDIM(a)) &&
         PyArray_EquivTypes(PyArray_DESCR(a), PyArray_DESCR(b));
}

struct ResultLeaf {
  Frame& frame;
  PyObject* key;
  const Return& declared;

  PyObject* operator()(const Type& type, PyObject* value) {
    if (is_plain(type.kind, value)) return Py_NewRef(value);
    if (type.kind != Kind::Tensor) return check_scalar(frame, type, value);
    if (declared.role == Role::Written) return written_argument(type, value);
    if (!frame.device && PyArray_IsScalar(value, Generic))
      return PyArray_FromScalar(value, nullptr);
    Ref buffer(key == config.cpu_key ? cpu_array(type, value) : device_buffer(type, value));
    if (!buffer || declared.role == Role::View) return buffer.release();
    Ref fresh(unshared(buffer.get()));
    return fresh && frame.remember(fresh.get(), nullptr, -1) ? fresh.release() : nullptr;
  }

  PyObject* written_argument(const Type& type, PyObject* value) {
    const std::vector<Py_ssize_t>& sources = declared.sources;
    const Buffer* match = nullptr;
    for (Buffer& buffer : frame.buffers) {
      if (std::find(sources.begin(), sources.end(), buffer.argument) == sources.end()) continue;
      if (buffer.value == value || (!match && is_same_view(buffer.value, value))) match = &buffer;
      if (buffer.value == value) break;
    }
    if (!match) return frame.refuse("not-written", value, type);
    return Py_NewRef(match->original ? match->original : match->value);
  }

  PyObject* cpu_array(const Type& type, PyObject* value) {
    if (PyArray_CheckExact(value)) return Py_NewRef(value);
    if (!PyArray_Check(value)) return frame.refuse("type", value, type);
    Ref device(support("accepted_device", "(O)", value));
    if (!device) return nullptr;
    if (device.get() != config.cpu) return frame.refuse("type", value, type);
    return PyArray_View(as_array(value), nullptr, &PyArray_Type);
  }

  PyObject* device_buffer(const Type& type, PyObject* value) {
    // A device may keep its data in NumPy arrays, but not one whose arguments say otherwise.
    const bool strayed =
        frame.device && (PyArray_CheckExact(value) || PyArray_IsScalar(value, Generic));
    if (strayed || is_a(value, config.tensor_type)) return frame.refuse("type", value, type);
    Ref fits(support("is_buffer_for", "(OO)", key, value));
    if (!fits) return nullptr;
    return fits.get() == Py_True ? Py_NewRef(value) : frame.refuse("type", value, type);
  }

  // The buffer itself, or a copy if it shares memory with an argument or an earlier result.
  PyObject* unshared(PyObject* value) {
    if (!PyArray_Check(value)) return unshared_on_device(value);
    PyArrayObject* array = as_array(value);
    for (Buffer& buffer : frame.buffers) {
      if (buffer.value == value ||
          (PyArray_Check(buffer.value) && may_overlap(as_array(buffer.value), array))) {
        if (buffer.argument >= 0) note_alias(frame.op, buffer.argument);
        return PyArray_NewCopy(array, NPY_KEEPORDER);
      }
    }
    return Py_NewRef(value);
  }

  PyObject* unshared_on_device(PyObject* value) {
    Ref others(PyTuple_New(frame.buffers.size()));
    if (!others) return nullptr;
    for (Py_ssize_t i = 0; i < frame.buffers.size(); ++i) {
      PyTuple_SET_ITEM(others.get(), i, Py_NewRef(frame.buffers[i].value));
    }
    return support("unshared", "(OOOO)", frame.op, key, value, others.get());
  }
};

PyObject* check_result(Frame& frame, PyObject* key, size_t position, PyObject* value) {
  const Return& declared = frame.plan.returns[position];
  ResultLeaf leaf{frame, key, declared};
  PyObject* checked = walk(frame, declared.type, value, leaf);
  return checked ? checked : frame.raise_fault("result_error", key, position);
}

}  // namespace

PyObject* check_results_fully(Frame& frame, PyObject* key, PyObject* stolen) {
  Ref result(stolen);
  const Plan& plan = frame.plan;
  const auto declared = static_cast<Py_ssize_t>(plan.returns.size());
  if (plan.varret && declared == 0) return result.release();
  if (!plan.varret && declared == 1) return check_result(frame, key, 0, result.get());

  Ref list(is_sequence(stolen) ? snapshot(stolen) : nullptr);
  Ref items(list ? PyList_AsTuple(list.get()) : nullptr);
  if (PyErr_Occurred()) return nullptr;
  const Py_ssize_t count = items ? PyTuple_GET_SIZE(items.get()) : -1;
  if (plan.varret ? count < declared : count != declared) {
    return raise("count_error", "(OOO)", frame.op, key, stolen);
  }
  if (count == 0) Py_RETURN_NONE;
  for (Py_ssize_t i = 0; i < declared; ++i) {
    PyObject* checked = check_result(frame, key, i, PyTuple_GET_ITEM(items.get(), i));
    if (!checked || PyList_SetItem(list.get(), i, checked) < 0) return nullptr;
  }
  return PyList_AsTuple(list.get());
}

bool bounds_overlap(PyArrayObject* a, PyArrayObject* b) { return may_overlap(a, b); }

}  // namespace opreg
