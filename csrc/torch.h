// What opreg.torch tells the call path about PyTorch. Nothing of PyTorch is linked: tensors are
// read through DLPack's exchange table, and all else is asked of functions that Python finds.
#pragma once

#include "frame.h"
#include "native_dlpack.h"

#include <atomic>

namespace opreg {

// What `opreg.torch._routes.install` passes. As in `Config`, none
// is ever released.
struct Torch {
  PyTypeObject *tensor, *parameter, *dtype, *device, *generator;
  const dlpack::Exchange* api;
  PyObject* support;  // opreg.torch._routes
  PyObject* handler;
  PyObject *watchers, *autocasting, *in_backward, *forward_ad, *registrations;
  PyObject *inference_mode, *requires_grad;
  // PyTorch's stable C interface. Its handle of a tensor is the address of a TensorImpl's address.
  bool (*grad_enabled)();
  void (*set_grad_enabled)(bool);
  int32_t (*get_data_ptr)(void*, void**);
  int32_t (*get_dim)(void*, int64_t*);
  int32_t (*get_sizes)(void*, const int64_t**);
  int32_t (*get_strides)(void*, const int64_t**);
  int32_t (*get_dtype)(void*, int32_t*);
  int32_t (*get_device_index)(void*, int32_t*);
  uint64_t impl_offset, keys_offset, counter_offset, version_offset, lazy_keys;
  PyObject *storage, *storage_address, *storage_users, *empty, *cpu;
};

inline Torch torch{};

// Not a subclass, which may compute in its own way.
OPREG_INLINE bool is_torch_tensor(PyObject* value) {
  return Py_TYPE(value) == torch.tensor || Py_TYPE(value) == torch.parameter;
}

OPREG_INLINE char* handle_of(PyObject* tensor) {
  return reinterpret_cast<char*>(tensor) + torch.impl_offset;
}

// A call into PyTorch for each of these would cost as much as all the rest of opreg's.
template <typename T>
OPREG_INLINE T field_of(PyObject* tensor, uint64_t offset) {
  return *reinterpret_cast<T*>(*reinterpret_cast<char**>(handle_of(tensor)) + offset);
}

OPREG_INLINE uint64_t keys_of(PyObject* tensor) {
  return field_of<uint64_t>(tensor, torch.keys_offset);
}

// Null for a tensor that was made in inference mode.
OPREG_INLINE std::atomic<uint32_t>* version_of(PyObject* tensor) {
  char* counter = field_of<char*>(tensor, torch.counter_offset);
  if (!counter) return nullptr;
  return reinterpret_cast<std::atomic<uint32_t>*>(counter + torch.version_offset);
}

// The truth of an answer, which it steals. -1 after an exception.
OPREG_INLINE int truth(PyObject* answer) {
  const Ref held(answer);
  return answer == Py_False ? 0 : answer ? PyObject_IsTrue(answer) : -1;
}

OPREG_INLINE PyObject* read_property(PyObject* property, PyObject* tensor) {
  return Py_TYPE(property)->tp_descr_get(property, tensor, nullptr);
}

// Calls a function of `torch.support`.
template <typename... Args>
PyObject* ask_torch(const char* function, Args... args) {
  Ref callee(attribute(torch.support, function));
  PyObject* stack[] = {args...};
  return callee ? PyObject_Vectorcall(callee.get(), stack, sizeof...(args), nullptr) : nullptr;
}

// A tensor's place in memory. The sizes and strides of `view` are the tensor's own, so they hold
// only until Python code runs.
struct TorchTensor {
  PyObject* object;
  OpregTensor view;
  uintptr_t begin, end;

  // False, with no exception, for a tensor that has no plain memory, such as a sparse one.
  bool read(PyObject* tensor);
  bool is_expanded() const;
  // Of the dtype and the order of the axes in memory, but not of the sizes.
  uint64_t layout_hash() const;
};

inline uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

// A NumPy array over the memory of a CPU tensor that has just been read. It keeps the tensor.
PyObject* array_over(PyObject* tensor, const OpregTensor& view);

// A NumPy kernel's result as a tensor. With `unshared`, never over memory that others hold.
PyObject* tensor_from(PyObject* array, bool unshared);

// Whether nothing but the one reference to a result, or to its container, leads to its memory.
// It may err towards 0. -1 after an exception.
int is_exclusive(PyObject* result);

// 1 if a mode, a tracer, a transform or Dynamo is on in this thread. -1 after an exception.
int is_watched();

// Who calls.
enum class Entry : unsigned char {
  Op,             // The user, by the op.
  TorchOp,        // The user or compiled code, by the torch op.
  Kernel,         // opreg.torch, below autograd and all modes.
  TorchOpKernel,  // The same, for the torch op.
};

// A call on torch tensors. NotImplemented, with nothing done, for one that is left to Python.
PyObject* call_torch(PyObject* op, Entry entry, PyObject* const* args, Py_ssize_t nargs,
                     PyObject* kwnames);

bool add_torch_functions(PyObject* module);
bool add_tape_functions(PyObject* module);

}  // namespace opreg
