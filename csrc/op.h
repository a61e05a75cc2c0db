// The C half of an op, and its three entry points.
#pragma once

#include "plan.h"

namespace opreg {

struct OpObject {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Plan* plan;  // Null until the first call; then fixed until the op dies.
  // {key: ((fn, when or None, contiguous), ...)} in the order to try them. A private copy, which
  // registration replaces whole, so a call that holds a row is not disturbed.
  PyObject* kernels;
  PyObject* cpu_kernel;  // The shortcut, where the CPU row is one kernel with no options.
  // Null, or a function of the op that is true while even a bare call must go to the dispatcher.
  PyObject* diverts;
  // Null, or how the last call on torch tensors was run, and for what that holds.
  PyObject* torch_route;
  uint64_t torch_route_key;
  bool is_in_torch;  // Its impls are, so a call with no array in it gives torch tensors.
  bool retired;      // Its name now means another op, or none.
  PyObject* dict;
  PyObject* weakrefs;
};

extern PyTypeObject OpType;
bool ready_op_type();

// The plan of an op, made on first use. Null with an error set if that fails.
const Plan* plan_for(PyObject* op);

// `op(...)`: binds, checks, and runs a kernel or hands over to the dispatcher.
PyObject* call_op(PyObject* op, PyObject* const* args, size_t nargsf, PyObject* kwnames);

// `op._bind(...)`: only binds and checks. Gives (args, kwargs).
PyObject* bind_op(PyObject* op, PyObject* const* args, Py_ssize_t nargs, PyObject* kwnames);

// `op._run(key, args, kwargs)`: runs a device kernel on values that were checked before. Gives
// NotImplemented where no kernel takes them. `kwargs` is a dict or null.
PyObject* run_op(PyObject* op, PyObject* key, PyObject* const* args, Py_ssize_t nargs,
                 PyObject* kwargs);

// The same, on arguments as a vectorcall has them.
PyObject* run_bound(PyObject* op, PyObject* key, PyObject* const* args, Py_ssize_t nargs,
                    PyObject* kwnames);

}  // namespace opreg
