// The state of one call. It lives on the stack and owns all that it points to, so that neither a
// kernel nor another thread can pull a value from under the checks.
#pragma once

#include "config.h"
#include "op.h"

namespace opreg {

// An array or a device's buffer, found among the arguments or the results.
struct Buffer {
  PyObject* value;      // What the kernel sees.
  PyObject* original;   // What the caller passed, if that was a subclass; else null.
  Py_ssize_t argument;  // Its place in the schema; -1 for a result.
};

// Why a value was refused. Checks return null with no exception set and leave this behind, because
// only their caller knows whether it was an argument or a result.
struct Fault {
  const char* reason;
  Ref value;
  Ref wanted;
  Ref path;  // A list of the indices that lead to the value, innermost first.
};

struct Frame {
  Frame(PyObject* op, const Plan& plan) : op(op), plan(plan) {
    slots.push_reserved(nullptr);  // Lets a callee use PY_VECTORCALL_ARGUMENTS_OFFSET.
  }
  OPREG_INLINE ~Frame() {
    for (Py_ssize_t i = 1; i < slots.size(); ++i) Py_DECREF(slots[i]);
    for (Buffer& buffer : buffers) {
      Py_DECREF(buffer.value);
      Py_XDECREF(buffer.original);
    }
  }

  // The checked arguments, as a vectorcall takes them.
  PyObject** values() { return slots.begin() + 1; }
  Py_ssize_t positional() const { return slots.size() - 1 - (plan.count - plan.positional); }
  PyObject* args() { return tuple_of(values(), positional()); }
  PyObject* kwargs() { return dict_of(plan.keyword_names.get(), values() + positional()); }

  bool remember(PyObject* value, PyObject* original, Py_ssize_t argument) {
    if (!buffers.push({value, original, argument})) return false;
    Py_INCREF(value);
    Py_XINCREF(original);
    return true;
  }

  OPREG_COLD std::nullptr_t refuse(const char* reason, PyObject* value, const Type& wanted) {
    fault.reason = reason;
    fault.value = Ref::borrow(value);
    fault.wanted = Ref::borrow(wanted.source ? wanted.source.get() : Py_None);
    fault.path = Ref(PyList_New(0));
    return nullptr;
  }

  // Adds a step to the path of the fault, unless the failure was an exception.
  OPREG_COLD std::nullptr_t refused_at(PyObject* step) {
    if (!PyErr_Occurred()) PyList_Append(fault.path.get(), step);
    return nullptr;
  }
  OPREG_COLD std::nullptr_t refused_at(Py_ssize_t index) {
    if (PyErr_Occurred()) return nullptr;
    Ref step(PyLong_FromSsize_t(index));
    return refused_at(step.get());
  }

  // Raises the fault, unless the failure was an exception. `function` builds the error.
  OPREG_COLD std::nullptr_t raise_fault(const char* function, PyObject* key, Py_ssize_t position) {
    if (PyErr_Occurred()) return nullptr;
    return raise(function, "(OOnOOOs)", op, key, position, fault.path.get(), fault.value.get(),
                 fault.wanted.get(), fault.reason);
  }

  PyObject* const op;
  const Plan& plan;
  bool transformed = false;  // A Tensor or a symbolic scalar is among the arguments.
  bool on_cpu = false;       // A NumPy array is.
  bool mixed = false;        // Buffers of two other devices are.
  Ref device;                // That of the first other buffer.
  Ref named_device;          // The first Device argument.
  Fault fault;
  SmallVector<PyObject*, 24> slots;
  SmallVector<Buffer, 20> buffers;
};

OPREG_INLINE PyObject* invoke(Frame& frame, PyObject* fn) {
  const size_t nargsf = frame.positional() | PY_VECTORCALL_ARGUMENTS_OFFSET;
  PyObject* kwnames = frame.plan.keyword_names.get();
  if (OPREG_LIKELY(PyFunction_Check(fn))) {
    return reinterpret_cast<PyFunctionObject*>(fn)->vectorcall(fn, frame.values(), nargsf, kwnames);
  }
  // Only Python frames count their own depth, and an op can be its own kernel.
  if (Py_EnterRecursiveCall(" while calling an op")) return nullptr;
  PyObject* result = PyObject_Vectorcall(fn, frame.values(), nargsf, kwnames);
  Py_LeaveRecursiveCall();
  return result;
}

}  // namespace opreg
