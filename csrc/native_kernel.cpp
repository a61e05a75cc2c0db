// Runs a native kernel, and the Python type `opreg._C.KernelBase` that holds one.
//
// Letting go of the GIL
// ---------------------
// Letting go costs as much as a short call, and far more where another thread is waiting to take
// it. So a call keeps the GIL only if its tensors are small and the kernel's last such call was
// quick. That is timed exactly while the GIL is released; while it is kept, a tick of the coarse
// clock, which costs next to nothing to read, sends the next call the other way.

#include "native_call.h"
#include "op.h"

// After Python.h, which they depend on.
#include <structmember.h>
#include <time.h>
#include <unistd.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

namespace opreg {
namespace {

constexpr uint64_t kManyElements = 1 << 16;
constexpr int64_t kLongNanoseconds = 20'000;

int64_t nanoseconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack. That
// would drop references without the GIL, so such a thread waits for the process to end instead.
void retake_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) pause();
  }
}

}  // namespace

OPREG_INLINE NativeCall::NativeCall(const NativeRequest& request)
    : OpregCall{sizeof(OpregCall), OPREG_ABI_MINOR, {OPREG_DEVICE_CPU, 0},
                nullptr,           on_fail,         on_allocate},
      request_(request) {}

OPREG_INLINE NativeCall::~NativeCall() {
  if (OPREG_UNLIKELY(locked_)) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    while (locked_) {
      Py_XDECREF(PyObject_CallMethod(PyList_GET_ITEM(locks_.get(), --locked_), "release", nullptr));
    }
    PyErr_Restore(type, error, traceback);
  }
  for (PyObject* object : kept_) Py_DECREF(object);
  if (OPREG_UNLIKELY(failure_)) std::free(failure_);
}

PyObject* NativeCall::option(Py_ssize_t index) const {
  PyObject* value = request_.options ? PyTuple_GET_ITEM(request_.options, index) : nullptr;
  return value == Py_None ? nullptr : value;
}

bool NativeCall::keep(PyObject* stolen) {
  if (stolen && kept_.push(stolen)) return true;
  Py_XDECREF(stolen);
  return false;
}

int NativeCall::on_fail(OpregCall* call, int32_t kind, const char* message) {
  auto& self = *static_cast<NativeCall*>(call);
  if (!self.failure_) {  // The first is the cause.
    self.failure_kind_ = kind;
    self.failure_ = strdup(message ? message : "");
  }
  return 1;
}

int NativeCall::on_allocate(OpregCall* call, const OpregTensor* tensor, const int64_t* shape,
                            int32_t ndim) {
  auto& self = *static_cast<NativeCall*>(call);
  if (self.host_failed_) return 1;
  if (self.released_) retake_gil(self.released_);
  self.host_failed_ = !self.allocate_late(tensor, shape, ndim);
  if (self.released_) PyEval_SaveThread();
  return self.host_failed_;
}

OPREG_INLINE int NativeCall::enter_kernel() {
  KernelObject& target = kernel();
  const bool small = elements_ < kManyElements && !(target.flags & OPREG_RELEASE_GIL);
  if (OPREG_LIKELY(small && target.quick)) {
    const int64_t start = nanoseconds(CLOCK_MONOTONIC_COARSE);
    const int status = target.function(target.context, this, values_, count_);
    target.quick = nanoseconds(CLOCK_MONOTONIC_COARSE) - start < kLongNanoseconds;
    return status;
  }
  released_ = PyEval_SaveThread();
  const int64_t start = nanoseconds(CLOCK_MONOTONIC);
  const int status = target.function(target.context, this, values_, count_);
  const bool quick = nanoseconds(CLOCK_MONOTONIC) - start < kLongNanoseconds;
  retake_gil(std::exchange(released_, nullptr));
  if (small) target.quick = quick;
  return status;
}

OPREG_INLINE PyObject* NativeCall::run() {
  if (!take_arguments()) return nullptr;
  if (OPREG_UNLIKELY(unfit_)) {
    return ask("_run_on_copies", "(OONOO)", request_.op, request_.key, argument_tuple(),
               unfit_.get(), request_.options ? request_.options : Py_None);
  }
  const bool returns = !request_.plan.returns.empty();
  if ((returns && !take_results()) || (locks_ && !lock_generators())) return nullptr;
  const int status = enter_kernel();
  if (OPREG_UNLIKELY(host_failed_)) return nullptr;
  if (OPREG_UNLIKELY(status || failure_)) {
    return ask("_fail", "(OOiiy)", request_.op, request_.key, status, failure_kind_, failure_);
  }
  return returns ? gather_results() : Py_NewRef(Py_None);
}

PyObject* call_native(const NativeRequest& request) { return NativeCall(request).run(); }

namespace {

KernelObject* as_kernel(PyObject* kernel) { return reinterpret_cast<KernelObject*>(kernel); }

PyObject* kernel_new(PyTypeObject* type, PyObject* args, PyObject*) {
  unsigned long long function, context;
  unsigned int flags;
  if (!PyArg_ParseTuple(args, "KKI", &function, &context, &flags)) return nullptr;
  PyObject* kernel = type->tp_alloc(type, 0);
  if (!kernel) return nullptr;
  as_kernel(kernel)->function = reinterpret_cast<OpregKernel>(function);
  as_kernel(kernel)->context = reinterpret_cast<void*>(context);
  as_kernel(kernel)->flags = flags;
  return kernel;
}

void kernel_dealloc(PyObject* kernel) {
  delete as_kernel(kernel)->shapes;
  Py_TYPE(kernel)->tp_free(kernel);
}

// `kernel._call(op, key, values, options)`, for callers other than the call path.
PyObject* kernel_call(PyObject* kernel, PyObject* const* args, Py_ssize_t nargs) {
  if (nargs != 4 || !PyObject_TypeCheck(args[0], &OpType) || !PyUnicode_Check(args[1]) ||
      !PyTuple_Check(args[2]) || !PyTuple_Check(args[3]) || PyTuple_GET_SIZE(args[3]) < 3) {
    PyErr_SetString(PyExc_TypeError, "expected _call(op, key: str, values: tuple, options)");
    return nullptr;
  }
  auto* op = reinterpret_cast<OpObject*>(args[0]);
  if (!op->plan) {
    std::unique_ptr<Plan> plan = make_plan(args[0]);
    if (!plan) return nullptr;
    if (!op->plan) op->plan = plan.release();
  }
  if (PyTuple_GET_SIZE(args[2]) != op->plan->count) {
    PyErr_SetString(PyExc_TypeError, "expected one value for each argument of the schema");
    return nullptr;
  }
  PyObject* key = PyUnicode_Compare(args[1], config.cpu_key) == 0 ? config.cpu_key : args[1];
  const bool contiguous = PyTuple_GET_ITEM(args[3], 2) == Py_True;
  return call_native(
      {kernel, args[0], *op->plan, key, PySequence_Fast_ITEMS(args[2]), contiguous, args[3]});
}

PyMethodDef kernel_methods[] = {
    {"_call", as_method(kernel_call), METH_FASTCALL, nullptr},
    {},
};

PyMemberDef kernel_members[] = {
    {"address", T_ULONGLONG, offsetof(KernelObject, function), READONLY, nullptr},
    {"context", T_ULONGLONG, offsetof(KernelObject, context), READONLY, nullptr},
    {"flags", T_UINT, offsetof(KernelObject, flags), READONLY, nullptr},
    {},
};

PyObject* kernel_is_strided(PyObject* kernel, void*) {
  return PyBool_FromLong(as_kernel(kernel)->flags & OPREG_STRIDED);
}

PyGetSetDef kernel_getset[] = {{"strided", kernel_is_strided, nullptr, nullptr, nullptr}, {}};

PyMethodDef functions[] = {{"tvm_ffi_kernel", make_tvm_kernel, METH_VARARGS, nullptr}, {}};

}  // namespace

PyTypeObject KernelType = {};

bool add_native_kernels(PyObject* module) {
  Py_SET_REFCNT(&KernelType, 1);
  KernelType.tp_name = "opreg._C.KernelBase";
  KernelType.tp_doc = "The call path of a native kernel.";
  KernelType.tp_basicsize = sizeof(KernelObject);
  KernelType.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE;
  KernelType.tp_new = kernel_new;
  KernelType.tp_dealloc = kernel_dealloc;
  KernelType.tp_methods = kernel_methods;
  KernelType.tp_getset = kernel_getset;
  KernelType.tp_members = kernel_members;
  return PyModule_AddType(module, &KernelType) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
