// Torch tensors as memory: reading one, and crossing to NumPy's arrays and back.

#include "native_call.h"
#include "torch.h"
#include "walk.h"

#include <iterator>

namespace opreg {
namespace {

// PyTorch cannot resize memory that it did not allocate. Up to this size a copy is about as quick
// as a wrapper, and gives a tensor like any other.
constexpr npy_intp kSmallResult = 1 << 16;

// Borrowed, or null after an exception.
PyObject* numpy_dtype(PyObject* tensor, OpregDType dtype) {
  static PyObject* known[32][17] = {};
  const bool is_listed = dtype.code < 32 && dtype.bits <= 128 && dtype.lanes == 1;
  PyObject*& found = known[is_listed ? dtype.code : 0][is_listed ? dtype.bits / 8 : 0];
  if (!found) found = ask_torch("numpy_dtype_of", tensor);
  return found;
}

// DLPack's table takes a reference to the tensor, which costs more than all the rest. So it is
// asked only what a dtype and a set of dispatch keys come to, and whether those have plain memory.
bool read_view(PyObject* tensor, OpregTensor& view) {
  static struct {
    uint64_t keys;
    int32_t scalar_type;
    OpregDType dtype;
    int32_t device_type;
  } kinds[64] = {};
  void* handle = handle_of(tensor);
  const uint64_t keys = keys_of(tensor);
  int32_t scalar_type = -1;
  torch.get_dtype(handle, &scalar_type);
  auto& kind = kinds[mix(keys, scalar_type) % std::size(kinds)];
  if (kind.keys != keys || kind.scalar_type != scalar_type) {
    if (torch.api->borrow(tensor, &view)) {
      PyErr_Clear();
      return false;
    }
    if (dlpack::has_addresses(view.device.type)) {
      kind = {keys, scalar_type, view.dtype, view.device.type};
    }
    return true;
  }
  int64_t ndim = 0;
  view = {};
  view.dtype = kind.dtype, view.device.type = kind.device_type;
  const bool failed =
      torch.get_data_ptr(handle, &view.data) || torch.get_dim(handle, &ndim) ||
      torch.get_sizes(handle, &view.shape) || torch.get_strides(handle, &view.strides) ||
      (kind.device_type != OPREG_DEVICE_CPU && torch.get_device_index(handle, &view.device.index));
  view.ndim = static_cast<int32_t>(ndim);
  return !failed;
}

bool is_exclusive_array(PyObject* array) {
  for (; PyArray_Check(array) && Py_REFCNT(array) == 1; array = PyArray_BASE(as_array(array))) {
    if (PyArray_CHKFLAGS(as_array(array), NPY_ARRAY_OWNDATA)) return true;
    if (!PyArray_BASE(as_array(array))) break;
  }
  return false;
}

int is_exclusive_tensor(PyObject* tensor) {
  if (Py_REFCNT(tensor) != 1) return 0;
  Ref storage(PyObject_CallOneArg(torch.storage, tensor));
  Ref address(storage ? PyObject_CallOneArg(torch.storage_address, tensor) : nullptr);
  Ref users(address ? PyObject_CallOneArg(torch.storage_users, address.get()) : nullptr);
  if (!users) return -1;
  if (PyLong_AsLong(users.get()) != 2) return 0;  // The tensor, and `storage`.
  // One that cannot be resized is another library's memory.
  static PyObject* const resizable = PyUnicode_InternFromString("resizable");
  return truth(PyObject_CallMethodNoArgs(storage.get(), resizable));
}

PyObject* copy_of(PyArrayObject* array) {
  static PyObject* const keywords = Py_BuildValue("(ss)", "dtype", "device");
  static_assert(sizeof(npy_intp) == sizeof(int64_t));
  const auto* sizes = reinterpret_cast<const int64_t*>(PyArray_DIMS(array));
  Ref shape(shape_tuple(sizes, PyArray_NDIM(array)));
  auto* descr = reinterpret_cast<PyObject*>(PyArray_DESCR(array));
  Ref dtype(shape ? ask_torch("torch_dtype", descr) : nullptr);
  PyObject* args[] = {shape.get(), dtype.get(), torch.cpu};
  Ref tensor(dtype ? PyObject_Vectorcall(torch.empty, args, 1, keywords) : nullptr);
  OpregTensor view;
  if (!tensor || torch.api->borrow(tensor.get(), &view)) return nullptr;
  if (const npy_intp size = PyArray_NBYTES(array)) {
    std::memcpy(view.data, PyArray_DATA(array), size);
  }
  return tensor.release();
}

}  // namespace

bool TorchTensor::read(PyObject* tensor) {
  object = tensor;
  if (!read_view(tensor, view)) return false;
  const int64_t itemsize = (view.dtype.bits * view.dtype.lanes + 7) / 8;
  begin = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  end = begin + itemsize;
  for (int32_t axis = 0; axis < view.ndim; ++axis) {
    if (view.shape[axis] == 0) {
      begin = end = 0;
      return true;
    }
    end += (view.shape[axis] - 1) * view.strides[axis] * itemsize;
  }
  return view.data != nullptr;
}

bool TorchTensor::is_expanded() const {
  for (int32_t axis = 0; axis < view.ndim; ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1) return true;
  }
  return false;
}

uint64_t TorchTensor::layout_hash() const {
  uint64_t hash = mix(view.dtype.code << 8 | view.dtype.bits, view.ndim), bits = view.dtype.bits;
  for (int32_t axis = 0; axis < view.ndim; ++axis) {
    uint64_t rank = 0;
    for (int32_t other = 0; view.shape[axis] > 1 && other < view.ndim; ++other) {
      rank += view.shape[other] > 1 && view.strides[other] <= view.strides[axis];
    }
    hash = mix(hash, rank);
    bits *= view.shape[axis];
  }
  return mix(hash, 8 * (end - begin) == bits);  // Whether it has no gaps.
}

PyObject* array_over(PyObject* tensor, const OpregTensor& view) {
  npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  const int32_t ndim = view.ndim;
  if (ndim > NPY_MAXDIMS) return PyErr_Format(PyExc_ValueError, "NumPy has no %d axes", ndim);
  for (int32_t axis = 0; axis < ndim; ++axis) {
    shape[axis] = view.shape[axis];
    strides[axis] = view.strides[axis] * (view.dtype.bits / 8);
  }
  auto* descr = reinterpret_cast<PyArray_Descr*>(Py_XNewRef(numpy_dtype(tensor, view.dtype)));
  if (!descr) return nullptr;
  // NumPy allocates for an empty tensor, which has no address.
  Ref array(PyArray_NewFromDescr(&PyArray_Type, descr, ndim, shape, view.data ? strides : nullptr,
                                 view.data, view.data ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (array && view.data && PyArray_SetBaseObject(as_array(array.get()), Py_NewRef(tensor)) < 0) {
    return nullptr;
  }
  return array.release();
}

PyObject* tensor_from(PyObject* array, bool unshared) {
  const bool exclusive = is_exclusive_array(array);
  const bool copies = exclusive ? PyArray_NBYTES(as_array(array)) <= kSmallResult : unshared;
  if (copies && PyArray_ISCARRAY_RO(as_array(array)) && PyArray_ISNOTSWAPPED(as_array(array))) {
    return copy_of(as_array(array));
  }
  return ask_torch(copies ? "copy_of_array" : "from_array", array);
}

int is_exclusive(PyObject* result) {
  if (PyArray_Check(result)) return is_exclusive_array(result);
  if (is_torch_tensor(result)) return is_exclusive_tensor(result);
  if (PyObject_TypeCheck(result, torch.tensor)) return 0;
  if (!is_sequence(result)) {  // CuPy's arrays have a base, as NumPy's do. Numbers have none.
    Ref base(attribute(result, "base"));
    PyErr_Clear();
    return !base || (base.get() == Py_None && Py_REFCNT(result) == 1);
  }
  if (Py_REFCNT(result) != 1) return PySequence_Fast_GET_SIZE(result) == 0;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(result); ++i) {
    if (const int verdict = is_exclusive(PySequence_Fast_GET_ITEM(result, i)); verdict != 1) {
      return verdict;
    }
  }
  return 1;
}

}  // namespace opreg
