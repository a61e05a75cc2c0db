// The call path: bind, check, choose a kernel, run it, check what it returned.

#include "arguments.h"
#include "array_classes.h"
#include "native.h"
#include "results.h"
#include "tensor.h"
#include "torch.h"
#include "walk.h"

namespace opreg {
namespace {

OpObject* as_op(PyObject* op) { return reinterpret_cast<OpObject*>(op); }

OPREG_COLD const Plan* first_plan(PyObject* op) {
  std::unique_ptr<Plan> plan = make_plan(op);
  if (!plan) return nullptr;
  // Building ran Python, so another thread may have been here since, and be using its plan.
  if (!as_op(op)->plan) as_op(op)->plan = plan.release();
  return as_op(op)->plan;
}

OPREG_INLINE const Plan* plan_of(PyObject* op) {
  return OPREG_LIKELY(as_op(op)->plan) ? as_op(op)->plan : first_plan(op);
}

// A native kernel makes its own copies, as it also needs them for alignment and byte order.
OPREG_INLINE PyObject* invoke_native(Frame& frame, PyObject* key, PyObject* fn, bool contiguous) {
  return call_native({fn, frame.op, frame.plan, key, frame.values(), contiguous, nullptr});
}

bool is_all_contiguous(Frame& frame) {
  for (Buffer& buffer : frame.buffers) {
    if (!PyArray_Check(buffer.value) || !PyArray_ISCARRAY_RO(as_array(buffer.value))) return false;
  }
  return true;
}

PyObject* invoke_on_copies(Frame& frame, PyObject* key, PyObject* fn) {
  Ref args(frame.args());
  Ref kwargs(args ? frame.kwargs() : nullptr);
  if (!kwargs) return nullptr;
  return support("run_contiguous", "(OOOOO)", frame.op, key, fn, args.get(), kwargs.get());
}

// Runs the first kernel of the row that takes the call. Sets `taken` if there was one; otherwise
// null means an exception only if one is set.
PyObject* run_row(Frame& frame, PyObject* key, bool& taken) {
  const InKernel inside;
  PyObject* kernels = as_op(frame.op)->kernels;
  Ref row = Ref::borrow(kernels ? PyDict_GetItemWithError(kernels, key) : nullptr);
  for (Py_ssize_t i = 0; row && i < PyTuple_GET_SIZE(row.get()); ++i) {
    PyObject* entry = PyTuple_GET_ITEM(row.get(), i);
    if (PyObject* when = PyTuple_GET_ITEM(entry, 1); when != Py_None) {
      Ref verdict(invoke(frame, when));
      const int holds = verdict ? PyObject_IsTrue(verdict.get()) : -1;
      if (holds < 0) return nullptr;
      if (!holds) continue;
    }
    taken = true;
    PyObject* fn = PyTuple_GET_ITEM(entry, 0);
    const bool contiguous = PyTuple_GET_ITEM(entry, 2) == Py_True;
    if (is_native(fn)) return invoke_native(frame, key, fn, contiguous);
    const bool copies = contiguous && !is_all_contiguous(frame);
    return copies ? invoke_on_copies(frame, key, fn) : invoke(frame, fn);
  }
  return nullptr;
}

OPREG_COLD bool torch_may_be_the_cause() {
  return PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_AttributeError) ||
         (PyErr_ExceptionMatches(PyExc_RuntimeError) &&
          !PyErr_ExceptionMatches(PyExc_RecursionError));
}

// Gives the checked result, or what `otherwise` gives where no kernel takes the call.
template <typename Otherwise>
OPREG_INLINE PyObject* run_kernel(Frame& frame, PyObject* key, Otherwise otherwise) {
  PyObject* result;
  if (PyObject* fn = as_op(frame.op)->cpu_kernel; OPREG_LIKELY(fn && key == config.cpu_key)) {
    Py_INCREF(fn);  // It may replace itself.
    const InKernel inside;
    result = is_native(fn) ? invoke_native(frame, key, fn, false) : invoke(frame, fn);
    Py_DECREF(fn);
  } else {
    bool taken = false;
    result = run_row(frame, key, taken);
    if (!taken && !PyErr_Occurred()) return otherwise();
  }
  if (OPREG_LIKELY(result)) return check_results(frame, key, result);
  if (!torch_may_be_the_cause()) return nullptr;
  return replace_error(
      [&](PyObject* error) { return support("name_arrays_in", "(OO)", frame.op, error); });
}

PyObject* dispatch(Frame& frame, PyObject* key) {
  if (as_op(frame.op)->retired || !config.dispatch) {
    return raise("missing_kernel_error", "(OO)", frame.op, key);
  }
  Ref args(frame.args());
  Ref kwargs(args ? frame.kwargs() : nullptr);
  if (!kwargs) return nullptr;
  PyObject* call[] = {frame.op, args.get(), kwargs.get()};
  return PyObject_Vectorcall(config.dispatch, call, 3, nullptr);
}

// The key of a call that has a buffer or a Device argument which may not be the CPU's.
PyObject* key_of(Frame& frame) {
  if (frame.mixed || (frame.device && frame.on_cpu)) {
    Ref args(frame.args());
    Ref kwargs(args ? frame.kwargs() : nullptr);
    return kwargs ? raise("mix_error", "(OOO)", frame.op, args.get(), kwargs.get()) : nullptr;
  }
  PyObject* device = frame.device ? frame.device.get() : frame.named_device.get();
  return attribute(device, "_key");
}

// 1 if the op asks for the dispatcher, 0 if not, -1 after an exception.
int is_diverted(PyObject* op) {
  Ref diverts = Ref::borrow(as_op(op)->diverts);
  Ref verdict(PyObject_CallOneArg(diverts.get(), op));
  return verdict ? PyObject_IsTrue(verdict.get()) : -1;
}

PyObject* find_foreign_handler(PyObject* const* args, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (PyObject* handler = foreign_handler_of(args[i])) return handler;
    for (Py_ssize_t j = 0; is_sequence(args[i]) && j < PySequence_Fast_GET_SIZE(args[i]); ++j) {
      PyObject* item = PySequence_Fast_GET_ITEM(args[i], j);
      if (PyObject* handler = foreign_handler_of(item)) return handler;
    }
  }
  return nullptr;
}

// Gives a bridge the call as it was made. That of torch answers NotImplemented for a NumPy call.
PyObject* hand_over(PyObject* found, PyObject* op, PyObject* const* args, Py_ssize_t nargs,
                    PyObject* kwnames) {
  Ref handler = Ref::borrow(found);
  if (found == torch.handler) {
    Ref result(call_torch(op, Entry::Op, args, nargs, kwnames));
    if (result.get() != Py_NotImplemented) return result.release();
  }
  Ref positional(tuple_of(args, nargs));
  Ref keywords(positional ? dict_of(kwnames, args + nargs) : nullptr);
  if (!keywords) return nullptr;
  PyObject* call[] = {op, positional.get(), keywords.get()};
  return PyObject_Vectorcall(handler.get(), call, 3, nullptr);
}

// An argument did not fit. A bridge gets the call, if a value of its type is in it.
PyObject* hand_over_or_refuse(Frame& frame, Py_ssize_t position, PyObject* const* args,
                              Py_ssize_t nargs, PyObject* kwnames) {
  if (PyErr_Occurred()) return nullptr;
  PyObject* found = foreign_handler_of(frame.fault.value.get());
  if (!found) found = find_foreign_handler(args, nargs + (kwnames ? PyTuple_GET_SIZE(kwnames) : 0));
  if (!found && as_op(frame.op)->is_in_torch) found = torch.handler;
  if (found) {
    Ref result(hand_over(found, frame.op, args, nargs, kwnames));
    if (result.get() != Py_NotImplemented) return result.release();
  }
  return frame.raise_fault("argument_error", Py_None, position);
}

}  // namespace

const Plan* plan_for(PyObject* op) { return plan_of(op); }

PyObject* call_op(PyObject* op, PyObject* const* args, size_t nargsf, PyObject* kwnames) {
  const Plan* plan = plan_of(op);
  if (!plan) return nullptr;
  const Py_ssize_t nargs = PyVectorcall_NARGS(nargsf);
  if (OPREG_UNLIKELY(nargs && is_torch_tensor(args[0])))
    return hand_over(torch.handler, op, args, nargs, kwnames);
  Frame frame(op, *plan);
  const Py_ssize_t failed = enter<check_argument>(frame, args, nargs, kwnames);
  if (OPREG_UNLIKELY(failed >= 0)) return hand_over_or_refuse(frame, failed, args, nargs, kwnames);
  if (OPREG_UNLIKELY(as_op(op)->is_in_torch) && !frame.buffers.size() && !frame.transformed) {
    Ref result(hand_over(torch.handler, op, args, nargs, kwnames));
    if (result.get() != Py_NotImplemented) return result.release();
  }

  if (const int interpreted = is_interpreted()) {
    return interpreted < 0 ? nullptr : dispatch(frame, Py_None);
  }
  if (const int diverted = OPREG_UNLIKELY(as_op(op)->diverts) ? is_diverted(op) : 0) {
    return diverted < 0 ? nullptr : dispatch(frame, Py_None);
  }
  if (OPREG_UNLIKELY(frame.transformed)) {
    Ref result(call_plain(op, frame.values(), frame.positional()));
    if (OPREG_UNLIKELY(!result)) {
      return replace_error(
          [op](PyObject* error) { return support("as_opreg_error", "(OO)", op, error); });
    }
    return result.get() == Py_NotImplemented ? dispatch(frame, Py_None) : result.release();
  }
  PyObject* key = config.cpu_key;
  Ref other_key;
  if (OPREG_UNLIKELY(frame.device || (frame.named_device && !frame.on_cpu))) {
    other_key = Ref(key_of(frame));
    if (!(key = other_key.get())) return nullptr;
  }
  return run_kernel(frame, key, [&] { return dispatch(frame, key); });
}

PyObject* bind_op(PyObject* op, PyObject* const* args, Py_ssize_t nargs, PyObject* kwnames) {
  const Plan* plan = plan_of(op);
  if (!plan) return nullptr;
  Frame frame(op, *plan);
  if (const Py_ssize_t failed = enter<check_argument>(frame, args, nargs, kwnames); failed >= 0) {
    return frame.raise_fault("argument_error", Py_None, failed);
  }
  Ref positional(frame.args());
  Ref keywords(positional ? frame.kwargs() : nullptr);
  return keywords ? PyTuple_Pack(2, positional.get(), keywords.get()) : nullptr;
}

PyObject* run_bound(PyObject* op, PyObject* key, PyObject* const* args, Py_ssize_t nargs,
                    PyObject* kwnames) {
  const Plan* plan = plan_of(op);
  if (!plan) return nullptr;
  Frame frame(op, *plan);
  if (const Py_ssize_t failed = enter<adopt_argument>(frame, args, nargs, kwnames); failed >= 0) {
    return frame.raise_fault("argument_error", Py_None, failed);
  }
  return run_kernel(frame, key, [&]() -> PyObject* {
    if (as_op(op)->retired) return raise("missing_kernel_error", "(OO)", op, key);
    Py_RETURN_NOTIMPLEMENTED;
  });
}

PyObject* run_op(PyObject* op, PyObject* key, PyObject* const* args, Py_ssize_t nargs,
                 PyObject* kwargs) {
  // The CPU's key is compared by address from here on.
  if (key != config.cpu_key && PyUnicode_Compare(key, config.cpu_key) == 0) key = config.cpu_key;
  if (!kwargs || PyDict_GET_SIZE(kwargs) == 0) return run_bound(op, key, args, nargs, nullptr);

  Ref own(PyDict_Copy(kwargs));  // Keeps the values alive, whatever happens to the caller's dict.
  Ref kwnames(own ? PySequence_Tuple(own.get()) : nullptr);
  Bound stack;
  if (!kwnames || !stack.reserve(nargs + PyDict_GET_SIZE(own.get()))) return nullptr;
  for (Py_ssize_t i = 0; i < nargs; ++i) stack.push_reserved(args[i]);
  PyObject* value;
  for (Py_ssize_t at = 0; PyDict_Next(own.get(), &at, nullptr, &value);) stack.push_reserved(value);
  return run_bound(op, key, stack.begin(), nargs, kwnames.get());
}

}  // namespace opreg
