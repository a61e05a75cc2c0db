// Python's arguments as the values of the C ABI.

#include "native_call.h"
#include "torch.h"

#include <algorithm>

namespace opreg {
namespace {

constexpr int32_t kMaxAxes = NPY_MAXDIMS;

// Those of NumPy's own dtypes that have a C meaning, by type number. The others have no bits.
constexpr OpregDType builtin_dtype(int number) {
  switch (number) {
    case NPY_BOOL:
      return {OPREG_DTYPE_BOOL, 8, 1};
    case NPY_BYTE:
      return {OPREG_DTYPE_INT, 8, 1};
    case NPY_SHORT:
      return {OPREG_DTYPE_INT, 16, 1};
    case NPY_INT:
      return {OPREG_DTYPE_INT, 32, 1};
    case NPY_LONG:
      return {OPREG_DTYPE_INT, NPY_BITSOF_LONG, 1};
    case NPY_LONGLONG:
      return {OPREG_DTYPE_INT, 64, 1};
    case NPY_UBYTE:
      return {OPREG_DTYPE_UINT, 8, 1};
    case NPY_USHORT:
      return {OPREG_DTYPE_UINT, 16, 1};
    case NPY_UINT:
      return {OPREG_DTYPE_UINT, 32, 1};
    case NPY_ULONG:
      return {OPREG_DTYPE_UINT, NPY_BITSOF_LONG, 1};
    case NPY_ULONGLONG:
      return {OPREG_DTYPE_UINT, 64, 1};
    case NPY_HALF:
      return {OPREG_DTYPE_FLOAT, 16, 1};
    case NPY_FLOAT:
      return {OPREG_DTYPE_FLOAT, 32, 1};
    case NPY_DOUBLE:
      return {OPREG_DTYPE_FLOAT, 64, 1};
    case NPY_CFLOAT:
      return {OPREG_DTYPE_COMPLEX, 64, 1};
    case NPY_CDOUBLE:
      return {OPREG_DTYPE_COMPLEX, 128, 1};
    default:
      return {};
  }
}

// By type number. NumPy numbers the dtypes of ml_dtypes as they are registered, so Python is asked
// about each of those once.
struct DTypeTable {
  static constexpr unsigned kSize = NPY_USERDEF + 64;
  OpregDType known[kSize] = {};
  constexpr DTypeTable() {
    for (int number = 0; number < NPY_NTYPES_LEGACY; ++number)
      known[number] = builtin_dtype(number);
  }
} dtypes;

void delete_managed(PyObject* capsule) {
  auto* managed = static_cast<dlpack::Managed*>(PyCapsule_GetPointer(capsule, nullptr));
  if (managed->deleter) managed->deleter(managed);
}

bool is_c_ordered(const OpregTensor& tensor, const int64_t* c_strides) {
  for (int32_t axis = 0; tensor.strides && axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != c_strides[axis]) return false;
  }
  return true;
}

Kind kind_of_number(PyObject* number) {
  if (PyBool_Check(number) || PyArray_IsScalar(number, Bool)) return Kind::Bool;
  if (PyComplex_Check(number) || PyArray_IsScalar(number, ComplexFloating)) return Kind::Complex;
  return PyIndex_Check(number) ? Kind::Int : Kind::Float;
}

}  // namespace

bool NativeCall::read_dtype(PyArray_Descr* descr, OpregDType& dtype) {
  const auto number = static_cast<unsigned>(descr->type_num);
  if (OPREG_LIKELY(number < dtypes.kSize && dtypes.known[number].bits)) {
    dtype = dtypes.known[number];
    return true;
  }
  Ref code(ask("_dtype_code", "(O)", descr));
  if (!code) return false;
  if (code.get() == Py_None) return refuse("dtype", reinterpret_cast<PyObject*>(descr));
  if (!PyArg_ParseTuple(code.get(), "bbH", &dtype.code, &dtype.bits, &dtype.lanes)) return false;
  if (number < dtypes.kSize) dtypes.known[number] = dtype;
  return true;
}

bool NativeCall::mark_unfit(PyObject* object) {
  if (!unfit_) unfit_ = Ref(PyList_New(0));
  return unfit_ && PyList_Append(unfit_.get(), object) == 0;
}

// All but the dtype, as if the array were in C order. The shape is copied, as another thread may
// reshape the array while the kernel runs.
OPREG_INLINE void NativeCall::read_layout(PyArrayObject* array, OpregTensor& tensor,
                                          int64_t* sizes) {
  const int32_t ndim = PyArray_NDIM(array);
  const npy_intp* shape = PyArray_DIMS(array);
  int64_t step = 1;
  for (int32_t axis = ndim; axis-- > 0;) {
    sizes[ndim + axis] = step;
    step *= sizes[axis] = shape[axis];
  }
  elements_ += step;
  tensor.data = PyArray_DATA(array);
  tensor.device = {OPREG_DEVICE_CPU, 0};
  tensor.ndim = ndim;
  tensor.shape = sizes;
  tensor.strides = sizes + ndim;
  tensor.byte_offset = 0;
}

bool NativeCall::read_array(PyObject* object, OpregTensor& tensor, bool written) {
  PyArrayObject* array = as_array(object);
  const int32_t ndim = PyArray_NDIM(array);
  int64_t* shape = arena_.make<int64_t>(2 * ndim);
  if (!shape) return false;
  read_layout(array, tensor, shape);
  bool fits = PyArray_ISALIGNED(array) && PyArray_ISNOTSWAPPED(array);
  if (!PyArray_IS_C_CONTIGUOUS(array)) {
    fits = fits && takes_strides();
    const npy_intp itemsize = std::max<npy_intp>(PyArray_ITEMSIZE(array), 1);
    for (int32_t axis = 0; axis < ndim; ++axis) {
      shape[ndim + axis] = PyArray_STRIDE(array, axis) / itemsize;
      fits = fits && (shape[axis] == 1 || PyArray_STRIDE(array, axis) % itemsize == 0);
    }
  }
  if (written && !PyArray_ISWRITEABLE(array)) return refuse("read-only");
  return read_dtype(PyArray_DESCR(array), tensor.dtype) && (fits || mark_unfit(object));
}

// The usual argument, with no call and few branches. False, with no exception, for any other.
OPREG_INLINE bool NativeCall::take_plain(const Argument& argument, PyObject* object,
                                         OpregValue& value) {
  value.length = 0;
  if (argument.type.kind == Kind::Float && PyFloat_CheckExact(object)) {
    value.tag = OPREG_FLOAT;
    value.as.real = PyFloat_AS_DOUBLE(object);
    return true;
  }
  if (argument.type.kind != Kind::Tensor || !PyArray_CheckExact(object)) return false;
  PyArrayObject* array = as_array(object);
  const auto number = static_cast<unsigned>(PyArray_TYPE(array));
  const size_t size = sizeof(OpregTensor) + 2 * sizeof(int64_t) * PyArray_NDIM(array);
  if (!PyArray_CHKFLAGS(array, argument.written ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO) ||
      !PyArray_ISNOTSWAPPED(array) || number >= dtypes.kSize || !dtypes.known[number].bits ||
      device.type != OPREG_DEVICE_CPU || !arena_.has_room(size)) {
    return false;
  }
  auto* tensor = static_cast<OpregTensor*>(arena_.take(size));
  read_layout(array, *tensor, reinterpret_cast<int64_t*>(tensor + 1));
  tensor->dtype = dtypes.known[number];
  value.tag = OPREG_TENSOR;
  value.as.tensor = tensor;
  return has_tensor_ = true;
}

// Asks Python for the call's device, and for the stream that its backend has current.
bool NativeCall::find_stream() {
  has_stream_ = true;
  if (request_.key == config.cpu_key) return true;
  Ref values(argument_tuple());
  PyObject* given = option(kStream);
  Ref found(values ? ask("_place", "(OOOO)", request_.op, request_.key, values.get(),
                         given ? given : Py_None)
                   : nullptr);
  PyObject* place;
  OpregDevice named;
  unsigned long long handle;
  if (!found ||
      !PyArg_ParseTuple(found.get(), "O(ii)K", &place, &named.type, &named.index, &handle)) {
    return false;
  }
  place_ = Ref::borrow(place);
  if (!has_tensor_) device = named;
  stream = reinterpret_cast<void*>(handle);
  return true;
}

// The capsule is not consumed, so its own destructor frees the export when the call ends.
bool NativeCall::read_dlpack(PyObject* object, OpregTensor& tensor, uint64_t& flags) {
  if (!has_stream_ && !find_stream()) return false;
  PyObject* capsule = ask("_export", "(OOOK)", request_.op, request_.key, object,
                          reinterpret_cast<unsigned long long>(stream));
  if (!keep(capsule)) return false;
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    tensor = static_cast<dlpack::Legacy*>(PyCapsule_GetPointer(capsule, "dltensor"))->tensor;
    return true;
  }
  if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) return refuse("export", object);
  auto* managed =
      static_cast<dlpack::Managed*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed->major != 1) return refuse("export", object);
  tensor = managed->tensor;
  flags = managed->flags;
  return true;
}

bool NativeCall::read_foreign(PyObject* object, OpregTensor& tensor, bool written) {
  uint64_t flags = 0;
  const bool is_torch = is_torch_tensor(object);  // None of those is read-only.
  const dlpack::Exchange* api = is_torch ? torch.api : dlpack::exchange_of(Py_TYPE(object));
  const TorchTensor *known = request_.read, *end = known + request_.read_count;
  while (known != end && known->object != object) ++known;
  if (known != end) {
    tensor = known->view;
  } else if (!api) {
    if (!read_dlpack(object, tensor, flags)) return false;
  } else if (api->borrow && (is_torch || !written)) {  // Only a managed tensor says if it is.
    if (api->borrow(object, &tensor)) return false;
  } else {
    dlpack::Managed* managed;
    if (api->export_managed(object, &managed)) return false;
    if (!keep(PyCapsule_New(managed, nullptr, delete_managed))) return false;
    tensor = managed->tensor;
    flags = managed->flags;
  }
  if (written && (flags & (dlpack::kReadOnly | dlpack::kCopied))) return refuse("read-only");
  if (tensor.ndim < 0 || tensor.ndim > kMaxAxes) return refuse("export", object);

  if (api && !has_tensor_ && !has_stream_) {
    exchange_ = api;
    has_stream_ = true;
    if (PyObject* given = option(kStream)) {
      stream = PyLong_AsVoidPtr(given);
      if (PyErr_Occurred()) return false;
    } else if (request_.key != config.cpu_key &&
               api->current_stream(tensor.device.type, tensor.device.index, &stream)) {
      return false;
    }
  }
  tensor.device.type = dlpack::plain_device_type(tensor.device.type);
  if (tensor.device.type == OPREG_DEVICE_CPU) tensor.device.index = 0;
  if (dlpack::has_addresses(tensor.device.type)) {
    tensor.data = static_cast<char*>(tensor.data) + std::exchange(tensor.byte_offset, 0);
  }

  int64_t* shape = arena_.make<int64_t>(2 * tensor.ndim);
  if (!shape) return false;
  int64_t* strides = std::copy_n(tensor.shape, tensor.ndim, shape);
  const int64_t count = fill_c_strides(shape, strides, tensor.ndim);
  elements_ += count;
  const bool ordered = count == 0 || is_c_ordered(tensor, strides);
  if (!ordered) std::copy_n(tensor.strides, tensor.ndim, strides);
  tensor.shape = shape;
  tensor.strides = strides;
  const int alignment = tensor.dtype.bits / (tensor.dtype.code == OPREG_DTYPE_COMPLEX ? 16 : 8);
  const bool aligned = count == 0 || alignment <= 1 || !dlpack::has_addresses(tensor.device.type) ||
                       reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
  return (aligned && (ordered || takes_strides())) || mark_unfit(object);
}

bool NativeCall::read_buffer(PyObject* object, OpregTensor& tensor, bool written) {
  return PyArray_Check(object) ? read_array(object, tensor, written)
                               : read_foreign(object, tensor, written);
}

bool NativeCall::take_tensor(PyObject* object, OpregValue& value) {
  auto* tensor = arena_.make<OpregTensor>();
  const bool written = request_.plan.arguments[argument_].written;
  if (!tensor || !read_buffer(object, *tensor, written)) return false;
  value.tag = OPREG_TENSOR;
  value.as.tensor = tensor;
  if (!has_tensor_) device = tensor->device;
  has_tensor_ = true;
  const bool together = tensor->device.type == device.type && tensor->device.index == device.index;
  return together || refuse("device", object);
}

bool NativeCall::take_list(const Type& type, PyObject* object, OpregValue& value) {
  PyObject* items = PySequence_Tuple(object);
  if (!keep(items)) return false;
  const auto length = static_cast<size_t>(PyTuple_GET_SIZE(items));
  const bool is_tuple = type.kind == Kind::Tuple;
  if (length > UINT32_MAX || (is_tuple && length != type.elements.size())) {
    return refuse("type", object);
  }
  auto* values = arena_.make<OpregValue>(length);
  if (!values) return false;
  for (size_t i = 0; i < length; ++i) {
    if (!take(type.elements[is_tuple ? i : 0], PyTuple_GET_ITEM(items, i), values[i])) return false;
  }
  value.tag = OPREG_LIST;
  value.length = length;
  value.as.items = values;
  return true;
}

bool NativeCall::take_generator(PyObject* object, OpregValue& value) {
  PyObject* bits = PyObject_GetAttrString(object, "bit_generator");
  if (!keep(bits)) return false;
  Ref capsule(PyObject_GetAttrString(bits, "capsule"));
  void* source = capsule ? PyCapsule_GetPointer(capsule.get(), "BitGenerator") : nullptr;
  Ref lock(source ? PyObject_GetAttrString(bits, "lock") : nullptr);
  if (lock && !locks_) locks_ = Ref(PyList_New(0));
  if (!lock || !locks_) return false;
  value.tag = OPREG_GENERATOR;
  value.as.generator = static_cast<const OpregGenerator*>(source);
  // Each lock once, in the order of their addresses, so that two calls cannot wait for each other.
  PyObject** first = PySequence_Fast_ITEMS(locks_.get());
  PyObject** last = first + PyList_GET_SIZE(locks_.get());
  PyObject** place = std::lower_bound(first, last, lock.get(), std::less<>());
  if (place != last && *place == lock.get()) return true;
  return PyList_Insert(locks_.get(), place - first, lock.get()) == 0;
}

bool NativeCall::lock_generators() {
  for (; locked_ < PyList_GET_SIZE(locks_.get()); ++locked_) {
    if (!Ref(PyObject_CallMethod(PyList_GET_ITEM(locks_.get(), locked_), "acquire", nullptr))) {
      return false;
    }
  }
  return true;
}

bool NativeCall::take_other(Kind kind, PyObject* object, OpregValue& value) {
  switch (kind == Kind::Scalar ? kind_of_number(object) : kind) {
    case Kind::Int: {
      int overflow;
      value.tag = OPREG_INT;
      value.as.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
      return overflow ? refuse("range", object) : value.as.integer != -1 || !PyErr_Occurred();
    }
    case Kind::Float:
      value.tag = OPREG_FLOAT;
      value.as.real = PyFloat_AsDouble(object);
      return value.as.real != -1 || !PyErr_Occurred();
    case Kind::Bool:
      value.tag = OPREG_BOOL;
      value.as.integer = PyObject_IsTrue(object);
      return value.as.integer >= 0;
    case Kind::Complex: {
      const Py_complex number = PyComplex_AsCComplex(object);
      double* parts = PyErr_Occurred() ? nullptr : arena_.make<double>(2);
      if (!parts) return false;
      parts[0] = number.real;
      parts[1] = number.imag;
      value.tag = OPREG_COMPLEX;
      value.as.parts = parts;
      return true;
    }
    case Kind::ScalarType:
      if (!PyArray_DescrCheck(object)) return refuse("type", object);
      value.tag = OPREG_DTYPE;
      return read_dtype(reinterpret_cast<PyArray_Descr*>(object), value.as.dtype);
    case Kind::Device: {
      OpregDevice& named = value.as.device = {OPREG_DEVICE_CPU, 0};
      value.tag = OPREG_DEVICE;
      if (object == config.cpu) return true;
      Ref code(ask("_device_code", "(O)", object));
      return code && PyArg_ParseTuple(code.get(), "ii", &named.type, &named.index);
    }
    case Kind::Generator:
      return take_generator(object, value);
    default: {  // A str, or a Layout or the like, which goes by its name.
      if (!PyUnicode_Check(object)) return refuse("type", object);
      Py_ssize_t length;
      value.tag = OPREG_STRING;
      value.as.string = PyUnicode_AsUTF8AndSize(object, &length);
      if (!value.as.string) PyErr_Clear();
      if (!value.as.string || length > UINT32_MAX) return refuse("text", object);
      value.length = length;
      return true;
    }
  }
}

bool NativeCall::take(const Type& type, PyObject* object, OpregValue& value) {
  value = {};
  switch (type.kind) {
    case Kind::Tensor:
      return take_tensor(object, value);
    case Kind::Optional:
      return object == Py_None || take(type.elements[0], object, value);
    case Kind::List:
    case Kind::Tuple:
      return take_list(type, object, value);
    default:
      return take_other(type.kind, object, value);
  }
}

bool NativeCall::take_arguments() {
  const Plan& plan = request_.plan;
  values_ = arena_.make<OpregValue>(plan.count + plan.returns.size());
  if (!values_) return false;
  const Argument* argument = plan.arguments.data();
  PyObject* const* object = request_.values;
  for (OpregValue *value = values_, *end = value + plan.count; value != end;
       ++value, ++argument, ++object) {
    if (OPREG_LIKELY(take_plain(*argument, *object, *value))) continue;
    argument_ = value - values_;
    if (!take(argument->type, *object, *value)) return false;
  }
  argument_ = -1;
  count_ = plan.count;
  if (OPREG_LIKELY(request_.key == config.cpu_key)) {
    return device.type == OPREG_DEVICE_CPU || refuse("key", request_.key);
  }
  if (!has_stream_ && !find_stream()) return false;
  const bool cuda = PyUnicode_CompareWithASCIIString(request_.key, "CUDA") == 0;
  return !cuda || device.type == OPREG_DEVICE_CUDA || refuse("key", request_.key);
}

}  // namespace opreg
