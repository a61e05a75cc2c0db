// The results of a native call: their shapes from the Abstract impl, and their memory.

#include "native_call.h"

#include <algorithm>
#include <new>

namespace opreg {
namespace {

constexpr size_t kMaxCachedCalls = 1024;  // For each kernel.
constexpr Py_ssize_t kMaxCachedWords = 1024;

using Words = SmallVector<int64_t, 64>;

template <typename T>
int64_t word_of(const T& plain) {
  int64_t word = 0;
  std::memcpy(&word, &plain, sizeof plain);
  return word;
}

bool add_bytes(Words& words, const void* bytes, size_t size) {
  for (size_t at = 0; at < size; at += 8) {
    int64_t word = 0;
    std::memcpy(&word, static_cast<const char*>(bytes) + at, std::min<size_t>(8, size - at));
    if (!words.push(word)) return false;
  }
  return true;
}

// All that an Abstract impl can see of the values. Floats go by their bits.
bool add_values(Words& words, const OpregValue* values, size_t count) {
  for (const OpregValue* value = values; value != values + count; ++value) {
    bool added = words.push(int64_t{value->length} << 8 | value->tag);
    if (value->tag == OPREG_TENSOR) {
      const OpregTensor& tensor = *value->as.tensor;
      added = added && words.push(word_of(tensor.dtype) << 8 | tensor.ndim);
      for (int32_t i = 0; i < tensor.ndim; ++i) added = added && words.push(tensor.shape[i]);
    } else if (value->tag == OPREG_LIST) {
      added = added && add_values(words, value->as.items, value->length);
    } else if (value->tag == OPREG_STRING) {
      added = added && add_bytes(words, value->as.string, value->length);
    } else if (value->tag == OPREG_COMPLEX) {
      added = added && add_bytes(words, value->as.parts, 2 * sizeof(double));
    } else if (value->tag != OPREG_GENERATOR) {
      added = added && words.push(word_of(value->as));
    }
    if (!added) return false;
  }
  return true;
}

uint64_t hash_of(Words& words) {
  uint64_t hash = 0;
  for (int64_t word : words) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return hash;
}

// Appends (shape, dtype code) for each tensor: a foreign array need not have NumPy's attributes.
bool describe_tensors(PyObject* list, const OpregValue* values, size_t count) {
  for (const OpregValue* value = values; value != values + count; ++value) {
    if (value->tag == OPREG_LIST && !describe_tensors(list, value->as.items, value->length)) {
      return false;
    }
    if (value->tag != OPREG_TENSOR) continue;
    const OpregTensor& t = *value->as.tensor;
    Ref item(Py_BuildValue("N(iii)", shape_tuple(t.shape, t.ndim), t.dtype.code, t.dtype.bits,
                           t.dtype.lanes));
    if (!item || PyList_Append(list, item.get()) < 0) return false;
  }
  return true;
}

// Failing to remember is no error.
void remember(KernelObject& kernel, uint64_t hash, Words& words, PyObject* specs) {
  try {
    if (!kernel.shapes) kernel.shapes = new ShapeCache;
    ShapeCache& cache = *kernel.shapes;
    if (cache.epoch != impls_epoch || cache.entries.size() >= kMaxCachedCalls)
      cache.entries.clear();
    cache.epoch = impls_epoch;
    cache.entries[hash] = {{words.begin(), words.end()}, Ref::borrow(specs)};
  } catch (const std::bad_alloc&) {
  }
}

int32_t tag_of_number(Kind kind) {
  if (kind == Kind::Int) return OPREG_INT;
  return kind == Kind::Float ? OPREG_FLOAT : kind == Kind::Bool ? OPREG_BOOL : OPREG_NONE;
}

PyObject* allocate_by_exchange(const dlpack::Exchange& api, OpregTensor prototype) {
  dlpack::Managed* managed = nullptr;
  const auto set_error = [](void*, const char* kind, const char* message) {
    const bool memory = std::strcmp(kind, "MemoryError") == 0;
    PyErr_SetString(memory ? PyExc_MemoryError : PyExc_RuntimeError, message);
  };
  void* object = nullptr;
  if (api.allocate(&prototype, &managed, nullptr, set_error) ||
      api.import_managed(managed, &object)) {
    return nullptr;
  }
  return static_cast<PyObject*>(object);
}

}  // namespace

// The specs are a tuple with an item for each return that holds fresh tensors: (dtype, shape) for
// a tensor, None for an absent one, and a tuple of such items for a list.
bool NativeCall::find_specs() {
  Words words;
  words.push_reserved(word_of(request_.op));  // A new op at this address starts a new epoch.
  words.push_reserved(word_of(device));
  if (!add_values(words, values_, request_.plan.count)) return false;
  const uint64_t hash = hash_of(words), epoch = impls_epoch;
  if (ShapeCache* cache = kernel().shapes; cache && cache->epoch == epoch) {
    const auto found = cache->entries.find(hash);
    if (found != cache->entries.end() &&
        std::equal(words.begin(), words.end(), found->second.key.begin(),
                   found->second.key.end())) {
      specs_ = Ref::borrow(found->second.specs.get());
      return true;
    }
  }
  Ref tensors(PyList_New(0));
  if (!tensors || !describe_tensors(tensors.get(), values_, request_.plan.count)) return false;
  specs_ = Ref(ask("_infer", "(OOiNO)", request_.op, request_.key, device.index, argument_tuple(),
                   tensors.get()));
  if (specs_ && epoch == impls_epoch && words.size() <= kMaxCachedWords) {
    remember(kernel(), hash, words, specs_.get());
  }
  return static_cast<bool>(specs_);
}

// For all but a call on NumPy arrays alone.
PyObject* NativeCall::new_buffer(const FreshTensor& result) {
  PyObject* empty = option(kEmpty);
  if (exchange_ && !empty) return allocate_by_exchange(*exchange_, result.tensor);
  Ref shape(shape_tuple(result.tensor.shape, result.tensor.ndim));
  if (!shape) return nullptr;
  if (empty) return PyObject_CallFunctionObjArgs(empty, shape.get(), result.dtype, nullptr);
  return ask("_empty", "(OOO)", place_.get(), shape.get(), result.dtype);
}

bool NativeCall::allocate_result(FreshTensor& result) {
  OpregTensor& tensor = result.tensor;
  if (request_.key == config.cpu_key && !exchange_ && !option(kEmpty)) {
    static_assert(sizeof(npy_intp) == sizeof(int64_t));
    PyObject* array = PyArray_NewFromDescr(
        &PyArray_Type, reinterpret_cast<PyArray_Descr*>(Py_NewRef(result.dtype)), tensor.ndim,
        reinterpret_cast<const npy_intp*>(tensor.shape), nullptr, nullptr, 0, nullptr);
    if (!keep(array)) return false;
    elements_ += fill_c_strides(tensor.shape, const_cast<int64_t*>(tensor.strides), tensor.ndim);
    tensor.data = PyArray_DATA(as_array(array));
    result.object = array;
    return true;
  }
  PyObject* buffer = new_buffer(result);
  OpregTensor made;
  if (!keep(buffer) || !read_buffer(buffer, made, true)) return false;
  fill_c_strides(tensor.shape, const_cast<int64_t*>(tensor.strides), tensor.ndim);
  if (unfit_ || made.ndim != tensor.ndim || word_of(made.dtype) != word_of(tensor.dtype) ||
      !std::equal(made.shape, made.shape + made.ndim, tensor.shape) ||
      !std::equal(made.strides, made.strides + made.ndim, tensor.strides) ||
      (has_tensor_ && word_of(made.device) != word_of(device))) {
    return refuse("buffer", buffer);
  }
  tensor = made;
  result.object = buffer;
  return true;
}

bool NativeCall::plan_result(const Type& type, PyObject* spec, OpregValue& value) {
  value = {};
  if (spec == Py_None) return true;
  if (type.kind == Kind::Optional) return plan_result(type.elements[0], spec, value);
  if (type.kind != Kind::Tensor) {
    auto* items = arena_.make<OpregValue>(PyTuple_GET_SIZE(spec));
    if (!items) return false;
    value.tag = OPREG_LIST;
    value.length = PyTuple_GET_SIZE(spec);
    value.as.items = items;
    for (uint32_t i = 0; i < value.length; ++i) {
      const Type& element = type.elements[type.kind == Kind::Tuple ? i : 0];
      if (!plan_result(element, PyTuple_GET_ITEM(spec, i), items[i])) return false;
    }
    return true;
  }
  PyObject* sizes = PyTuple_GET_ITEM(spec, 1);
  const int32_t ndim = PyTuple_GET_SIZE(sizes);
  auto* result = arena_.make<FreshTensor>();
  int64_t* shape = result ? arena_.make<int64_t>(2 * ndim) : nullptr;
  if (!shape || !fresh_.push(result)) return false;
  bool known = true;
  for (int32_t axis = 0; axis < ndim; ++axis) {
    shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes, axis));
    shape[ndim + axis] = 0;
    known = known && shape[axis] >= 0;
  }
  *result = {
      {nullptr, device, ndim, {}, shape, shape + ndim, 0}, PyTuple_GET_ITEM(spec, 0), nullptr};
  value.tag = OPREG_TENSOR;
  value.as.tensor = &result->tensor;
  return read_dtype(reinterpret_cast<PyArray_Descr*>(result->dtype), result->tensor.dtype) &&
         (!known || allocate_result(*result));
}

bool NativeCall::take_results() {
  Py_ssize_t planned = 0;
  for (const Return& declared : request_.plan.returns) {
    if (declared.role != Role::Fresh) continue;
    OpregValue& value = values_[count_++];
    if (const int32_t tag = tag_of_number(declared.type.kind)) {
      value = {OPREG_RESULT, 0, {}};
      if (!(value.as.result = arena_.make<OpregValue>())) return false;
      *value.as.result = {tag, 0, {}};
    } else if ((!specs_ && !find_specs()) ||
               !plan_result(declared.type, PyTuple_GET_ITEM(specs_.get(), planned++), value)) {
      return false;
    }
  }
  return true;
}

bool NativeCall::allocate_late(const OpregTensor* tensor, const int64_t* shape, int32_t ndim) {
  const auto found = std::find_if(fresh_.begin(), fresh_.end(),
                                  [&](FreshTensor* result) { return &result->tensor == tensor; });
  if (found == fresh_.end() || (*found)->object) return refuse("allocated");
  bool fits = ndim == tensor->ndim;
  for (int32_t axis = 0; fits && axis < ndim; ++axis) {
    fits = shape[axis] >= 0 && (tensor->shape[axis] < 0 || tensor->shape[axis] == shape[axis]);
  }
  if (!fits) {
    Ref shapes(Py_BuildValue("NN", shape_tuple(shape, std::clamp(ndim, 0, NPY_MAXDIMS)),
                             shape_tuple(tensor->shape, tensor->ndim)));
    return shapes && refuse("shape", shapes.get());
  }
  std::copy_n(shape, ndim, const_cast<int64_t*>(tensor->shape));
  return allocate_result(**found);
}

PyObject* NativeCall::gather(const Type& type, const OpregValue& value) {
  if (value.tag == OPREG_NONE) Py_RETURN_NONE;
  if (type.kind == Kind::Optional) return gather(type.elements[0], value);
  if (value.tag == OPREG_TENSOR) {
    PyObject* object = reinterpret_cast<const FreshTensor*>(value.as.tensor)->object;
    if (!object) refuse("unallocated");
    return Py_XNewRef(object);
  }
  if (value.tag == OPREG_RESULT) {
    const auto& number = value.as.result->as;
    if (type.kind == Kind::Float) return PyFloat_FromDouble(number.real);
    if (type.kind == Kind::Bool) return PyBool_FromLong(number.integer != 0);
    return PyLong_FromLongLong(number.integer);
  }
  const bool is_tuple = type.kind == Kind::Tuple;
  Ref list(PyList_New(0));
  for (uint32_t i = 0; list && i < value.length; ++i) {
    Ref item(gather(type.elements[is_tuple ? i : 0], value.as.items[i]));
    if (!item || PyList_Append(list.get(), item.get()) < 0) return nullptr;
  }
  return list && is_tuple ? PyList_AsTuple(list.get()) : list.release();
}

PyObject* NativeCall::gather_results() {
  const std::vector<Return>& returns = request_.plan.returns;
  const OpregValue* next = values_ + request_.plan.count;
  const auto one = [&](const Return& declared) {
    if (declared.role == Role::Fresh) return gather(declared.type, *next++);
    return Py_NewRef(request_.values[declared.sources[0]]);
  };
  if (returns.size() == 1) return one(returns[0]);
  Ref tuple(PyTuple_New(returns.size()));
  for (size_t i = 0; tuple && i < returns.size(); ++i) {
    PyObject* item = one(returns[i]);
    if (!item) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), i, item);
  }
  return tuple.release();
}

}  // namespace opreg
