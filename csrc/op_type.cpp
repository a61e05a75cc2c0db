// The Python type `opreg._C.OpBase`. It is written against the raw C API because a pybind11
// `__call__` alone costs several times the whole call.

#include "config.h"
#include "native.h"
#include "op.h"
#include "torch.h"

#include <cstddef>

namespace opreg {
namespace {

OpObject* as_op(PyObject* op) { return reinterpret_cast<OpObject*>(op); }

PyObject* op_new(PyTypeObject* type, PyObject*, PyObject*) {
  if (!config.support) {
    PyErr_SetString(PyExc_RuntimeError, "opreg._C is not connected: import opreg");
    return nullptr;
  }
  // Before Python 3.12 a subclass does not inherit the flag.
  if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  PyObject* op = type->tp_alloc(type, 0);
  if (op) as_op(op)->vectorcall = call_op;
  return op;
}

// The plan is left out: it holds only names, types and defaults, which lead back to no op.
int op_traverse(PyObject* op, visitproc visit, void* arg) {
  Py_VISIT(as_op(op)->kernels);
  Py_VISIT(as_op(op)->cpu_kernel);
  Py_VISIT(as_op(op)->diverts);
  Py_VISIT(as_op(op)->torch_route);
  Py_VISIT(as_op(op)->dict);
  return 0;
}

int op_clear(PyObject* op) {
  Py_CLEAR(as_op(op)->cpu_kernel);
  Py_CLEAR(as_op(op)->kernels);
  Py_CLEAR(as_op(op)->diverts);
  Py_CLEAR(as_op(op)->torch_route);
  Py_CLEAR(as_op(op)->dict);
  return 0;
}

void op_dealloc(PyObject* op) {
  PyObject_GC_UnTrack(op);
  if (as_op(op)->weakrefs) PyObject_ClearWeakRefs(op);
  op_clear(op);
  delete as_op(op)->plan;
  Py_TYPE(op)->tp_free(op);
}

bool is_row(PyObject* row) {
  if (!PyTuple_Check(row)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(row); ++i) {
    PyObject* entry = PyTuple_GET_ITEM(row, i);
    if (!PyTuple_Check(entry) || PyTuple_GET_SIZE(entry) != 3) return false;
  }
  return true;
}

// The kernel of a row that has one kernel and no options, borrowed; else null.
PyObject* only_kernel(PyObject* row) {
  if (!row || PyTuple_GET_SIZE(row) != 1) return nullptr;
  PyObject* entry = PyTuple_GET_ITEM(row, 0);
  const bool plain = PyTuple_GET_ITEM(entry, 1) == Py_None && PyTuple_GET_ITEM(entry, 2) != Py_True;
  return plain ? PyTuple_GET_ITEM(entry, 0) : nullptr;
}

PyObject* op_set_kernels(PyObject* op, PyObject* args) {
  PyObject *given, *key, *row, *diverts = Py_None;
  int retired, is_in_torch = false;
  if (!PyArg_ParseTuple(args, "O!p|Op", &PyDict_Type, &given, &retired, &diverts, &is_in_torch)) {
    return nullptr;
  }
  Ref table(PyDict_Copy(given));
  if (!table) return nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(table.get(), &at, &key, &row);) {
    if (!PyUnicode_CheckExact(key) || !is_row(row)) {
      PyErr_SetString(PyExc_TypeError, "expected {key: ((fn, when, contiguous), ...)}");
      return nullptr;
    }
  }
  // The old kernels are released last, as that can run any code.
  PyObject* shortcut = only_kernel(PyDict_GetItem(table.get(), config.cpu_key));
  Ref old_shortcut(std::exchange(as_op(op)->cpu_kernel, Py_XNewRef(shortcut)));
  Ref old_table(std::exchange(as_op(op)->kernels, table.release()));
  diverts = diverts == Py_None ? nullptr : Py_NewRef(diverts);
  Ref old_diverts(std::exchange(as_op(op)->diverts, diverts));
  Ref old_route(std::exchange(as_op(op)->torch_route, nullptr));
  as_op(op)->retired = retired;
  as_op(op)->is_in_torch = is_in_torch;
  ++impls_epoch;
  Py_RETURN_NONE;
}

PyObject* op_run(PyObject* op, PyObject* const* args, Py_ssize_t nargs) {
  if (nargs != 3 || !PyUnicode_CheckExact(args[0]) || !PyTuple_Check(args[1]) ||
      !PyDict_Check(args[2])) {
    PyErr_SetString(PyExc_TypeError, "expected _run(key: str, args: tuple, kwargs: dict)");
    return nullptr;
  }
  return run_op(op, args[0], PySequence_Fast_ITEMS(args[1]), PyTuple_GET_SIZE(args[1]), args[2]);
}

// `op._call_torch(otherwise, ...)`, where `otherwise` takes the calls that are left to Python.
PyObject* op_call_torch(PyObject* op, PyObject* const* args, Py_ssize_t nargs, PyObject* kwnames) {
  if (nargs < 1) return PyErr_Format(PyExc_TypeError, "expected _call_torch(otherwise, ...)");
  Ref result(call_torch(op, Entry::TorchOp, args + 1, nargs - 1, kwnames));
  if (result.get() != Py_NotImplemented) return result.release();
  return PyObject_Vectorcall(args[0], args + 1, nargs - 1, kwnames);
}

// `op._run_torch(values, for_torch_op)`
PyObject* op_run_torch(PyObject* op, PyObject* const* args, Py_ssize_t nargs) {
  const Plan* plan = plan_for(op);
  Ref values(plan && nargs == 2 ? PySequence_Tuple(args[0]) : nullptr);
  if (PyErr_Occurred()) return nullptr;
  if (!values) return PyErr_Format(PyExc_TypeError, "expected _run_torch(values, for_torch_op)");
  if (PyTuple_GET_SIZE(values.get()) != plan->count) Py_RETURN_NOTIMPLEMENTED;
  return call_torch(op, args[1] == Py_True ? Entry::TorchOpKernel : Entry::Kernel,
                    PySequence_Fast_ITEMS(values.get()), plan->positional,
                    plan->keyword_names.get());
}

PyMethodDef op_methods[] = {
    {"_call_torch", as_method(op_call_torch), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"_run_torch", as_method(op_run_torch), METH_FASTCALL, nullptr},
    {"_run", as_method(op_run), METH_FASTCALL, nullptr},
    {"_bind", as_method(bind_op), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"_set_kernels", op_set_kernels, METH_VARARGS, nullptr},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, nullptr},
    {},
};

PyGetSetDef op_getset[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
    {},
};

}  // namespace

PyTypeObject OpType = {};

bool ready_op_type() {
  Py_SET_REFCNT(&OpType, 1);
  OpType.tp_name = "opreg._C.OpBase";
  OpType.tp_doc = "The call path of an op.";
  OpType.tp_basicsize = sizeof(OpObject);
  OpType.tp_flags =
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
  OpType.tp_new = op_new;
  OpType.tp_dealloc = op_dealloc;
  OpType.tp_traverse = op_traverse;
  OpType.tp_clear = op_clear;
  OpType.tp_call = PyVectorcall_Call;
  OpType.tp_vectorcall_offset = offsetof(OpObject, vectorcall);
  OpType.tp_dictoffset = offsetof(OpObject, dict);
  OpType.tp_weaklistoffset = offsetof(OpObject, weakrefs);
  OpType.tp_methods = op_methods;
  OpType.tp_getset = op_getset;
  return PyType_Ready(&OpType) == 0;
}

}  // namespace opreg
