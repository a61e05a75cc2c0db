// What opreg.torch tells the call path about PyTorch. Nothing of PyTorch is linked: tensors are
// read through DLPack's exchange table, and all else is asked of PyTorch's own Python functions.
#pragma once

#include "frame.h"
#include "native_dlpack.h"

namespace opreg {

// The members of `opreg.torch._routes.Probes`, which says what each is for. As in `Config`, none
// is ever released.
struct Torch {
  PyTypeObject *tensor, *parameter, *dtype, *device, *generator;
  const dlpack::Exchange* api;
  PyObject* support;  // opreg.torch._routes
  PyObject* handler;
  PyObject *watchers, *autocasting, *in_backward, *forward_ad, *registrations;
  PyObject *grad_enabled, *set_grad_enabled, *inference_mode, *bump_versions;
  PyObject *requires_grad, *version, *is_neg, *is_conj;
  PyObject *storage, *storage_address, *storage_users, *empty, *cpu;
};

inline Torch torch{};

// Not a subclass, which may compute in its own way.
OPREG_INLINE bool is_torch_tensor(PyObject* value) {
  return Py_TYPE(value) == torch.tensor || Py_TYPE(value) == torch.parameter;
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

}  // namespace opreg
