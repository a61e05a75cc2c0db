// The parts of DLPack 1.x that the host reads. An OpregTensor is laid out as a DLTensor.
#pragma once

#include "common.h"

#include <opreg/opreg.h>

namespace opreg::dlpack {

constexpr uint64_t kReadOnly = 1, kCopied = 2;

struct Legacy {
  OpregTensor tensor;
  void* owner;
  void (*deleter)(Legacy*);
};

struct Managed {
  uint32_t major, minor;
  void* owner;
  void (*deleter)(Managed*);
  uint64_t flags;
  OpregTensor tensor;
};

// What a type's `__dlpack_c_exchange_api__` points to. Each function gives 0 on success.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  int (*allocate)(OpregTensor* prototype, Managed** out, void* error_context,
                  void (*set_error)(void* error_context, const char* kind, const char* message));
  int (*export_managed)(void* object, Managed** out);
  int (*import_managed)(Managed* tensor, void** object);
  int (*borrow)(void* object, OpregTensor* out);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

// The type's table for DLPack 1.x, or null.
inline const Exchange* exchange_of(PyTypeObject* type) {
  static PyObject* const name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  PyObject* capsule = name ? _PyType_Lookup(type, name) : nullptr;
  if (!capsule || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return nullptr;
  auto* api = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (api && api->major != 1) api = api->older;
  return api;
}

// Pinned memory (3, 11) is the CPU's, and managed memory (13) CUDA's.
inline int32_t plain_device_type(int32_t type) {
  return type == 3 || type == 11 ? OPREG_DEVICE_CPU : type == 13 ? OPREG_DEVICE_CUDA : type;
}

// Whether `data` is an address, to which an offset can be added, and not a handle.
inline bool has_addresses(int32_t type) {
  return type == OPREG_DEVICE_CPU || type == OPREG_DEVICE_CUDA || type == OPREG_DEVICE_ROCM;
}

}  // namespace opreg::dlpack
