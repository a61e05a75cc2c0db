#include "checking.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <mutex>

namespace opreg {
namespace {

// A NumPy allocator that fills new memory with one byte, so that what a kernel leaves unwritten
// shows. A block is a header, a guard zone, the data, and another guard zone.

constexpr unsigned char kGuard = 0xA5;
constexpr size_t kFront = 2048, kMostBehind = 1 << 20;

struct Block {
  Block *previous, *next;  // The blocks of the running kernel, or null.
  size_t size;

  unsigned char* data() { return reinterpret_cast<unsigned char*>(this) + kFront; }
};

// A kernel that overruns at all often does so by a row, or by the whole array.
size_t behind(size_t size) { return std::clamp(2 * size, kFront, kMostBehind); }

Block* block_of(void* data) { return reinterpret_cast<Block*>(static_cast<char*>(data) - kFront); }

// NumPy may allocate without the GIL, and a block may be freed by any thread.
std::mutex lock;

struct Watch {
  Block ring{&ring, &ring, 0};
  long overruns = 0;

  ~Watch() { count(); }

  // Looks at each block of this thread that is still in use, and forgets it.
  long count();
};
thread_local Watch watch;

bool is_intact(Block* block) {
  const auto untouched = [](const unsigned char* zone, size_t size) {
    return zone[0] == kGuard && std::memcmp(zone, zone + 1, size - 1) == 0;
  };
  return untouched(reinterpret_cast<unsigned char*>(block + 1), kFront - sizeof(Block)) &&
         untouched(block->data() + block->size, behind(block->size));
}

// Takes a block out of its ring, and tells whether a write has gone beyond its data.
bool release(Block* block) {
  if (!block->next) return false;
  block->previous->next = block->next;
  block->next->previous = block->previous;
  block->previous = block->next = nullptr;
  return !is_intact(block);
}

long Watch::count() {
  const std::lock_guard<std::mutex> held(lock);
  while (ring.next != &ring) overruns += release(ring.next);
  return std::exchange(overruns, 0);
}

void* allocate(size_t size, int fill) {
  if (size > SIZE_MAX / 4) return nullptr;
  auto* block = static_cast<Block*>(std::malloc(kFront + size + behind(size)));
  if (!block) return nullptr;
  std::memset(static_cast<void*>(block), kGuard, kFront);
  std::memset(block->data(), fill, size);
  std::memset(block->data() + size, kGuard, behind(size));
  const std::lock_guard<std::mutex> held(lock);
  *block = {&watch.ring, watch.ring.next, size};
  block->previous->next = block->next->previous = block;
  return block->data();
}

void* guarded_malloc(void* fill, size_t size) {
  return allocate(size, static_cast<int>(reinterpret_cast<intptr_t>(fill)));
}

void* guarded_calloc(void*, size_t count, size_t size) {
  return size && count > SIZE_MAX / size ? nullptr : allocate(count * size, 0);
}

void guarded_free(void*, void* data, size_t) {
  if (!data) return;
  Block* block = block_of(data);
  const std::lock_guard<std::mutex> held(lock);
  if (release(block)) ++watch.overruns;
  std::free(block);
}

void* guarded_realloc(void* fill, void* data, size_t size) {
  void* moved = guarded_malloc(fill, size);
  if (moved && data) {
    std::memcpy(moved, data, std::min(size, block_of(data)->size));
    guarded_free(fill, data, 0);
  }
  return moved;
}

// Takes a byte to fill with, or what an earlier call returned. It holds in this context.
PyObject* set_allocator(PyObject*, PyObject* choice) {
  if (PyCapsule_IsValid(choice, "mem_handler")) return PyDataMem_SetHandler(choice);
  const long fill = PyLong_AsLong(choice);
  if (fill < 0 || fill > 255) {
    return PyErr_Occurred() ? nullptr : PyErr_Format(PyExc_ValueError, "%ld is no byte", fill);
  }
  // Arrays keep their handler, so each lives as long as the process.
  static std::array<PyDataMem_Handler*, 256> handlers{};
  if (!handlers[fill]) {
    void* context = reinterpret_cast<void*>(static_cast<intptr_t>(fill));
    handlers[fill] = new PyDataMem_Handler{
        "opreg_guarded",
        1,
        {context, guarded_malloc, guarded_calloc, guarded_realloc, guarded_free}};
  }
  Ref capsule(PyCapsule_New(handlers[fill], "mem_handler", nullptr));
  return capsule ? PyDataMem_SetHandler(capsule.get()) : nullptr;
}

PyObject* count_overruns(PyObject*, PyObject*) { return PyLong_FromLong(watch.count()); }

thread_local struct {
  PyObject* op = nullptr;  // Only compared.
  Py_ssize_t argument = -1;
} last_alias;

PyObject* take_alias(PyObject*, PyObject* op) {
  return PyLong_FromSsize_t(std::exchange(last_alias.op, nullptr) == op ? last_alias.argument : -1);
}

PyObject* set_alias(PyObject*, PyObject* args) {
  PyObject* op;
  Py_ssize_t argument;
  if (!PyArg_ParseTuple(args, "On", &op, &argument)) return nullptr;
  note_alias(op, argument);
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"note_alias", set_alias, METH_VARARGS, nullptr},
    {"set_allocator", set_allocator, METH_O, nullptr},
    {"count_overruns", count_overruns, METH_NOARGS, nullptr},
    {"take_alias", take_alias, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

void note_alias(PyObject* op, Py_ssize_t argument) {
  last_alias.op = op;
  last_alias.argument = argument;
}

bool add_checking_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
