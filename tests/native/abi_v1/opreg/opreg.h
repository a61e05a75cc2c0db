/* opreg's C ABI, version 1. A plug-in includes this file, exports one symbol and links nothing.
 *
 * Within a major version nothing here changes its meaning or its place. A struct that begins with
 * `size` may grow at its end: test for a newer member with `size >= offset + sizeof member`.
 */
#ifndef OPREG_OPREG_H_
#define OPREG_OPREG_H_

#include <stddef.h>
#include <stdint.h>

#define OPREG_ABI_MAJOR 1
#define OPREG_ABI_MINOR 0

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Tensors. These three structs are laid out and numbered as DLPack's. ---- */

enum {
  OPREG_DEVICE_CPU = 1,
  OPREG_DEVICE_CUDA = 2,
  OPREG_DEVICE_OPENCL = 4,
  OPREG_DEVICE_ROCM = 10,
  OPREG_DEVICE_OTHER = 12 /* A vendor's device that DLPack has no number for. */
};

typedef struct OpregDevice {
  int32_t type;
  int32_t index;
} OpregDevice;

enum {
  OPREG_DTYPE_INT = 0,
  OPREG_DTYPE_UINT = 1,
  OPREG_DTYPE_FLOAT = 2,
  OPREG_DTYPE_BFLOAT = 4,
  OPREG_DTYPE_COMPLEX = 5,
  OPREG_DTYPE_BOOL = 6,
  OPREG_DTYPE_FLOAT8_E3M4 = 7,
  OPREG_DTYPE_FLOAT8_E4M3 = 8,
  OPREG_DTYPE_FLOAT8_E4M3B11FNUZ = 9,
  OPREG_DTYPE_FLOAT8_E4M3FN = 10,
  OPREG_DTYPE_FLOAT8_E4M3FNUZ = 11,
  OPREG_DTYPE_FLOAT8_E5M2 = 12,
  OPREG_DTYPE_FLOAT8_E5M2FNUZ = 13,
  OPREG_DTYPE_FLOAT8_E8M0FNU = 14
};

typedef struct OpregDType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* 1 for every dtype that NumPy has. */
} OpregDType;

/* Borrowed until the kernel returns. The elements are aligned and in the machine's byte order. */
typedef struct OpregTensor {
  void* data;
  OpregDevice device;
  int32_t ndim;
  OpregDType dtype;
  const int64_t* shape;   /* -1 for a result's size that the data decides: see `allocate`. */
  const int64_t* strides; /* In elements, and never null. C order unless OPREG_STRIDED is set. */
  uint64_t byte_offset;   /* 0 where `data` is an address, as on CPU, CUDA and ROCm. */
} OpregTensor;

/* ---- Values ---- */

/* A np.random.Generator's source of bits, laid out as NumPy's bitgen_t. The host holds its lock. */
typedef struct OpregGenerator {
  void* state;
  uint64_t (*next_uint64)(void* state);
  uint32_t (*next_uint32)(void* state);
  double (*next_double)(void* state); /* Uniform in [0, 1). */
} OpregGenerator;

/* Each tag, with the member of OpregValue.as that it selects. Those below 32 are tvm-ffi's too. */
enum {
  OPREG_NONE = 0,       /* An absent optional. */
  OPREG_INT = 1,        /* integer */
  OPREG_BOOL = 2,       /* integer, 0 or 1 */
  OPREG_FLOAT = 3,      /* real */
  OPREG_DTYPE = 5,      /* dtype */
  OPREG_DEVICE = 6,     /* device */
  OPREG_TENSOR = 7,     /* tensor */
  OPREG_STRING = 8,     /* string: `length` bytes of UTF-8, then a zero */
  OPREG_LIST = 32,      /* items: `length` of them. A tuple is a list too. */
  OPREG_COMPLEX = 33,   /* parts: the real one, then the imaginary one */
  OPREG_GENERATOR = 34, /* generator */
  OPREG_RESULT = 35     /* result: an int, float or bool for the kernel to fill in */
};

typedef struct OpregValue {
  int32_t tag;
  uint32_t length;
  union {
    int64_t integer;
    double real;
    OpregDType dtype;
    OpregDevice device;
    const OpregTensor* tensor;
    const char* string;
    const struct OpregValue* items;
    const double* parts;
    const OpregGenerator* generator;
    struct OpregValue* result;
  } as;
} OpregValue;

/* ---- Calls ---- */

/* Each becomes an opreg.KernelError that is also the Python exception of that name. */
enum {
  OPREG_RUNTIME_ERROR = 1,
  OPREG_VALUE_ERROR = 2,
  OPREG_TYPE_ERROR = 3,
  OPREG_INDEX_ERROR = 4,
  OPREG_MEMORY_ERROR = 5
};

/* The host's side of one call. Only the thread that entered the kernel may use its functions. */
typedef struct OpregCall {
  uint32_t size;
  uint32_t host_minor;
  OpregDevice device;
  void* stream; /* The caller's current one. Null on the CPU, and for a device's default stream. */

  /* Copies the message and gives a nonzero number, so: `return call->fail(call, kind, "...")`. */
  int (*fail)(struct OpregCall* call, int32_t kind, const char* message);

  /* Gives a result that has a size of -1 its whole shape and its memory, and updates `*result`.
   * After a nonzero answer the host knows the error, and the kernel must return nonzero. */
  int (*allocate)(struct OpregCall* call, const OpregTensor* result, const int64_t* shape,
                  int32_t ndim);
} OpregCall;

/* `values` holds the schema's arguments in order, then one value for each return that is not a
 * written argument. Gives 0 on success. It may run on many threads at once, must not throw, and
 * must not call Python. */
typedef int (*OpregKernel)(void* context, OpregCall* call, const OpregValue* values, int32_t count);

/* ---- Plug-ins ---- */

enum {
  OPREG_ENTRY_DEFINE = 1,  /* text: a schema */
  OPREG_ENTRY_KERNEL = 2,  /* op; text: a device's key; kernel; context; signature */
  OPREG_ENTRY_ABSTRACT = 3 /* op; text: an expression for the results, as in "empty_like(x)" */
};

enum {
  OPREG_OVERRIDE = 1,   /* Replace what is registered already. */
  OPREG_EFFECTFUL = 2,  /* For a definition: its calls are never dropped, merged or reordered. */
  OPREG_STRIDED = 4,    /* For a kernel: it follows strides, so it needs no C-ordered copies. */
  OPREG_RELEASE_GIL = 8 /* For a kernel: it may block, however small its arguments are. */
};

typedef struct OpregEntry {
  uint32_t kind;
  uint32_t flags;
  const char* op; /* A full name: "mylib::foo" or "mylib::foo.out". */
  const char* text;
  OpregKernel kernel;
  void* context;
  const char* signature; /* Null, or the values' types, checked at load: "Tensor; int[]; int&". */
  const char* location;  /* Null, or "file:line", for messages. */
} OpregEntry;

/* It and all that it points to must last as long as the process. A plug-in is never unloaded. */
typedef struct OpregPlugin {
  uint32_t size;
  uint32_t min_host_minor; /* The oldest host that has all that the plug-in uses. */
  uint32_t entry_size;
  uint32_t entry_count;
  const OpregEntry* entries;
  const char* error; /* Null, or why the plug-in cannot work here. Then nothing is registered. */
} OpregPlugin;

#ifdef _WIN32
#define OPREG_EXPORT __declspec(dllexport)
#else
#define OPREG_EXPORT __attribute__((visibility("default")))
#endif

/* The one symbol. The major version is in its name. */
OPREG_EXPORT const OpregPlugin* opreg_plugin_v1(void);

/* Defines that symbol for a static array of entries. */
#define OPREG_EXPORT_ENTRIES(array)                                        \
  const OpregPlugin* opreg_plugin_v1(void) {                               \
    static const OpregPlugin plugin = {sizeof(OpregPlugin),                \
                                       OPREG_ABI_MINOR,                    \
                                       sizeof(OpregEntry),                 \
                                       sizeof(array) / sizeof(OpregEntry), \
                                       array,                              \
                                       NULL};                              \
    return &plugin;                                                        \
  }

static inline int64_t opreg_numel(const OpregTensor* tensor) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) count *= tensor->shape[axis];
  return count;
}

static inline int opreg_has_dtype(const OpregTensor* tensor, int code, int bits) {
  return tensor->dtype.code == code && tensor->dtype.bits == bits && tensor->dtype.lanes == 1;
}

#ifdef __cplusplus
}
#endif

#endif /* OPREG_OPREG_H_ */
