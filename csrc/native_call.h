// The state of one call of a native kernel. native_arguments.cpp fills in the arguments,
// native_results.cpp the results, and native_kernel.cpp runs it.
#pragma once

#include "config.h"
#include "native.h"
#include "native_dlpack.h"

#include <cstddef>
#include <unordered_map>

namespace opreg {

// What the Abstract impl said about earlier calls, by a hash of their shapes, dtypes and scalars.
struct ShapeCache {
  struct Entry {
    std::vector<int64_t> key;
    Ref specs;
  };
  uint64_t epoch = 0;
  std::unordered_map<uint64_t, Entry> entries;
};

struct KernelObject {
  PyObject ob_base;
  OpregKernel function;
  void* context;
  unsigned int flags;
  bool quick;  // The last small call was quick. See "Letting go of the GIL".
  ShapeCache* shapes;
};

// Memory that stays in place until the call ends. Null means that MemoryError is set.
class Arena {
 public:
  Arena() {}
  ~Arena() {
    while (OPREG_UNLIKELY(block_)) PyMem_Free(std::exchange(block_, *static_cast<void**>(block_)));
  }

  template <typename T>
  OPREG_INLINE T* make(size_t count = 1) {
    static_assert(alignof(T) <= 8 && sizeof(T) % 8 == 0);
    const size_t size = count * sizeof(T);
    return OPREG_LIKELY(has_room(size)) || grow(size) ? static_cast<T*>(take(size)) : nullptr;
  }

  bool has_room(size_t size) const { return size <= static_cast<size_t>(end_ - next_); }
  void* take(size_t size) { return std::exchange(next_, next_ + size); }

 private:
  OPREG_COLD bool grow(size_t size) {
    size += sizeof stack_;
    auto* block = static_cast<char*>(PyMem_Malloc(8 + size));
    if (!block) return PyErr_NoMemory();
    *reinterpret_cast<void**>(block) = std::exchange(block_, block);
    next_ = block + 8;
    end_ = next_ + size;
    return true;
  }

  alignas(8) char stack_[2048];
  char* next_ = stack_;
  char* end_ = stack_ + sizeof stack_;
  void* block_ = nullptr;  // The newest on the heap. Each begins with a pointer to the one before.
};

struct FreshTensor {
  OpregTensor tensor;
  PyObject* dtype;   // Borrowed from the specs.
  PyObject* object;  // Borrowed from `kept_`. Null until it is allocated.
};

// A method that gives false has set an exception.
class NativeCall : public OpregCall {
 public:
  explicit NativeCall(const NativeRequest& request);
  ~NativeCall();
  PyObject* run();

 private:
  // Arguments.
  bool take_arguments();
  bool take_plain(const Argument& argument, PyObject* object, OpregValue& value);
  bool take(const Type& type, PyObject* object, OpregValue& value);
  bool take_list(const Type& type, PyObject* object, OpregValue& value);
  bool take_other(Kind kind, PyObject* object, OpregValue& value);
  bool take_generator(PyObject* object, OpregValue& value);
  bool take_tensor(PyObject* object, OpregValue& value);
  bool read_buffer(PyObject* object, OpregTensor& tensor, bool written);
  bool read_array(PyObject* object, OpregTensor& tensor, bool written);
  void read_layout(PyArrayObject* array, OpregTensor& tensor, int64_t* sizes);
  bool read_foreign(PyObject* object, OpregTensor& tensor, bool written);
  bool read_dlpack(PyObject* object, OpregTensor& tensor, uint64_t& flags);
  bool read_dtype(PyArray_Descr* descr, OpregDType& dtype);
  bool find_stream();
  bool mark_unfit(PyObject* object);
  bool lock_generators();

  // Results.
  bool take_results();
  bool find_specs();
  bool plan_result(const Type& type, PyObject* spec, OpregValue& value);
  bool allocate_result(FreshTensor& result);
  bool allocate_late(const OpregTensor* tensor, const int64_t* shape, int32_t ndim);
  PyObject* new_buffer(const FreshTensor& result);
  PyObject* gather_results();
  PyObject* gather(const Type& type, const OpregValue& value);

  // Running.
  int enter_kernel();
  static int on_fail(OpregCall* call, int32_t kind, const char* message);
  static int on_allocate(OpregCall* call, const OpregTensor* tensor, const int64_t* shape,
                         int32_t ndim);

  KernelObject& kernel() const { return *reinterpret_cast<KernelObject*>(request_.kernel); }
  bool takes_strides() const { return (kernel().flags & OPREG_STRIDED) && !request_.contiguous; }
  PyObject* option(Py_ssize_t index) const;  // Null where it is not set.
  PyObject* argument_tuple() const { return tuple_of(request_.values, request_.plan.count); }
  bool keep(PyObject* stolen);  // Until the call ends.

  // Calls a method of the kernel. `format` is that of Py_BuildValue, in brackets.
  template <typename... Args>
  PyObject* ask(const char* method, const char* format, Args... args) const {
    return PyObject_CallMethod(request_.kernel, method, format, args...);
  }

  // Raises the error that `_native.errors` has under this name.
  OPREG_COLD bool refuse(const char* reason, PyObject* detail = Py_None) const {
    Py_XDECREF(ask("_refuse", "(OsnO)", request_.op, reason, argument_, detail));
    return false;
  }

  static constexpr Py_ssize_t kStream = 0, kEmpty = 1;  // Places in the options.

  const NativeRequest& request_;
  OpregValue* values_ = nullptr;
  int32_t count_ = 0;
  Py_ssize_t argument_ = -1;  // The one being read.
  uint64_t elements_ = 0;     // Of all tensors.
  bool has_tensor_ = false;
  bool has_stream_ = false;
  const dlpack::Exchange* exchange_ = nullptr;  // That of the first tensor.
  Ref place_;                                   // The Device, where Python was asked for it.
  Ref unfit_;                                   // A list of the tensors that must be copied.
  Ref specs_;
  Ref locks_;              // A list of the generators' locks,
  Py_ssize_t locked_ = 0;  // and how many of them are held.
  PyThreadState* released_ = nullptr;
  bool host_failed_ = false;  // An exception is set, from `allocate`.
  int32_t failure_kind_ = 0;
  char* failure_ = nullptr;
  SmallVector<PyObject*, 8> kept_;
  SmallVector<FreshTensor*, 4> fresh_;
  Arena arena_;
};

// The strides of C order. Gives the number of elements.
OPREG_INLINE int64_t fill_c_strides(const int64_t* shape, int64_t* strides, int32_t ndim) {
  uint64_t step = 1;
  for (int32_t axis = ndim; axis-- > 0; step *= shape[axis]) strides[axis] = step;
  return step;
}

inline PyObject* shape_tuple(const int64_t* shape, int32_t ndim) {
  Ref tuple(PyTuple_New(ndim));
  for (int32_t axis = 0; tuple && axis < ndim; ++axis) {
    PyObject* size = PyLong_FromLongLong(shape[axis]);
    if (!size) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), axis, size);
  }
  return tuple.release();
}

// `_C.tvm_ffi_kernel`, from native_tvm.cpp.
PyObject* make_tvm_kernel(PyObject* module, PyObject* args);

}  // namespace opreg
