// An OpregKernel that calls a tvm-ffi function. Python hands over the addresses of tvm-ffi's C
// functions, so building opreg needs none of its headers.

#include "native_call.h"

#include <new>
#include <string>

namespace opreg {
namespace {

// A TVMFFIAny is laid out as an OpregValue whose `length` is 0. These are its further tags.
constexpr int32_t kFirstObject = 64, kTensorObject = 70;

struct Bytes {
  const char* data;
  size_t size;
  std::string text() const { return {data, size}; }
};

struct ErrorObject {
  char header[24];
  Bytes kind, message;
};

struct Adapter {
  void* function;
  void* make_array;  // The function "ffi.Array".
  int (*call)(void* function, OpregValue* args, int32_t count, OpregValue* result);
  int (*tensor_from_dlpack)(dlpack::Legacy* from, int32_t alignment, int32_t contiguous,
                            void** out);
  int (*release)(void* object);
  void (*take_error)(ErrorObject** out);
  int (*set_stream)(int32_t device_type, int32_t device_index, void* stream, void** previous);
};

void* object_in(const OpregValue& value) { return value.as.result; }

// Values in tvm-ffi's form, which own their objects. A method that gives nonzero has failed.
class Arguments {
 public:
  Arguments(const Adapter& adapter, OpregCall* call) : adapter_(adapter), call_(call) {}
  ~Arguments() {
    for (const OpregValue& value : values_) {
      if (value.tag >= kFirstObject) adapter_.release(object_in(value));
    }
  }

  // Leaves the function's result as the last value.
  int apply(void* function, const OpregValue* given, int32_t count) {
    values_.resize(count + 1);
    for (int32_t i = 0; i < count; ++i) {
      if (convert(given[i], values_[i])) return 1;
    }
    return adapter_.call(function, values_.data(), count, &result()) ? pass_on_error() : 0;
  }

  OpregValue& result() { return values_.back(); }

  int pass_on_error() {
    ErrorObject* error = nullptr;
    adapter_.take_error(&error);
    if (!error) return call_->fail(call_, OPREG_RUNTIME_ERROR, "tvm-ffi gave no reason");
    const std::string name = error->kind.text(), message = error->message.text();
    adapter_.release(error);
    const int32_t kind = name == "ValueError"    ? OPREG_VALUE_ERROR
                         : name == "TypeError"   ? OPREG_TYPE_ERROR
                         : name == "IndexError"  ? OPREG_INDEX_ERROR
                         : name == "MemoryError" ? OPREG_MEMORY_ERROR
                                                 : OPREG_RUNTIME_ERROR;
    return call_->fail(call_, kind, message.c_str());
  }

 private:
  int convert(const OpregValue& from, OpregValue& to) {
    if (from.tag == OPREG_TENSOR) return convert_tensor(*from.as.tensor, to);
    if (from.tag == OPREG_LIST) {
      Arguments items(adapter_, call_);
      if (items.apply(adapter_.make_array, from.as.items, from.length)) return 1;
      to = std::exchange(items.result(), {});
      return 0;
    }
    if (from.tag > OPREG_LIST) {
      return call_->fail(call_, OPREG_TYPE_ERROR,
                         "tvm-ffi takes no complex number or Generator, and returns one number at "
                         "most, as the last result");
    }
    to = {from.tag, 0, from.as};
    return 0;
  }

  // An object and not a pointer, as a parameter of type ffi::Tensor takes nothing less.
  int convert_tensor(const OpregTensor& tensor, OpregValue& to) {
    for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
      if (tensor.shape[axis] >= 0) continue;
      return call_->fail(call_, OPREG_TYPE_ERROR,
                         "a tvm-ffi function cannot ask for a result whose size the data decides");
    }
    auto* managed = new dlpack::Legacy{tensor, nullptr, [](dlpack::Legacy* self) { delete self; }};
    void* object;
    if (adapter_.tensor_from_dlpack(managed, 0, 0, &object)) {
      delete managed;
      return pass_on_error();
    }
    to.tag = kTensorObject;
    to.as.result = static_cast<OpregValue*>(object);
    return 0;
  }

  const Adapter& adapter_;
  OpregCall* call_;
  std::vector<OpregValue> values_;
};

int call_function(const Adapter& adapter, OpregCall* call, const OpregValue* values,
                  int32_t count) {
  OpregValue* wanted =
      count && values[count - 1].tag == OPREG_RESULT ? values[--count].as.result : nullptr;
  Arguments arguments(adapter, call);
  const OpregDevice device = call->device;
  const bool has_streams = device.type != OPREG_DEVICE_CPU;
  void* previous = nullptr;
  if (has_streams && adapter.set_stream(device.type, device.index, call->stream, &previous)) {
    return arguments.pass_on_error();
  }
  const int status = arguments.apply(adapter.function, values, count);
  if (has_streams) adapter.set_stream(device.type, device.index, previous, nullptr);
  if (status) return status;

  const OpregValue& result = arguments.result();
  if (wanted && wanted->tag == result.tag) {
    wanted->as = result.as;
  } else if (wanted || result.tag >= kFirstObject) {
    return call->fail(call, OPREG_TYPE_ERROR,
                      "what the tvm-ffi function returned does not fit the schema. It must fill "
                      "in fresh tensors, which follow its arguments, and may return one number");
  }
  return 0;
}

int tvm_kernel(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
  try {
    return call_function(*static_cast<const Adapter*>(context), call, values, count);
  } catch (const std::bad_alloc&) {
    return call->fail(call, OPREG_MEMORY_ERROR, "out of memory");
  }
}

}  // namespace

// Takes the members of Adapter as integers. Gives the kernel's address, its context, and the
// object that owns the context.
PyObject* make_tvm_kernel(PyObject*, PyObject* args) {
  unsigned long long words[7];
  static_assert(sizeof words == sizeof(Adapter));
  if (!PyArg_ParseTuple(args, "KKKKKKK", words, words + 1, words + 2, words + 3, words + 4,
                        words + 5, words + 6)) {
    return nullptr;
  }
  PyObject* owner = PyByteArray_FromStringAndSize(reinterpret_cast<char*>(words), sizeof words);
  if (!owner) return nullptr;
  return Py_BuildValue("KKN", reinterpret_cast<unsigned long long>(&tvm_kernel),
                       reinterpret_cast<unsigned long long>(PyByteArray_AS_STRING(owner)), owner);
}

}  // namespace opreg
