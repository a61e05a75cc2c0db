// The fast path of calls on Tensors, and what the tape saves of them: eager training's inner loop.

#include "common.h"
#include "config.h"
#include "op.h"
#include "results.h"
#include "tensor.h"

#include <structmember.h>

namespace opreg {
namespace {

// A value that can hold neither a Tensor nor a symbolic number.
bool is_plain(PyObject* value, bool nested = false) {
  if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value)) return true;
  if (value == Py_None || PyUnicode_CheckExact(value) || PyArray_DescrCheck(value)) return true;
  if (nested || !PyList_CheckExact(value)) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value); ++i) {
    if (!is_plain(PyList_GET_ITEM(value, i), true)) return false;
  }
  return true;
}

bool returns_one_fresh(const Plan& plan, Py_ssize_t count) {
  return plan.count == count && plan.positional == count && !plan.varret &&
         plan.returns.size() == 1 && plan.returns[0].type.kind == Kind::Tensor &&
         plan.returns[0].role == Role::Fresh;
}

PyObject* run_unwrapped(PyObject* op, PyObject* const* values, Py_ssize_t count) {
  Ref arrays(PyTuple_New(count));  // Keeps them alive, whatever the kernel does to the Tensors.
  if (!arrays) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) {
    TensorObject* tensor = as_tensor(values[i]);
    PyObject* value = tensor && tensor->buffer ? tensor->buffer : values[i];
    PyTuple_SET_ITEM(arrays.get(), i, Py_NewRef(value));
  }
  Ref result(run_op(op, config.cpu_key, PySequence_Fast_ITEMS(arrays.get()), count, nullptr));
  if (!result || result.get() == Py_NotImplemented) return result.release();
  return wrap_array(result.get());
}

// 1 if the tape is on, 0 if not, -1 after an exception.
int is_taping() {
  PyObject* enabled = nullptr;
  if (PyContextVar_Get(config.grad_var, Py_True, &enabled) < 0) return -1;
  Ref owner(enabled);
  return enabled == Py_True;
}

bool is_call(PyObject* const* args, Py_ssize_t count) {
  if (count == 2 && PyObject_TypeCheck(args[0], &OpType) && PyTuple_Check(args[1])) return true;
  PyErr_SetString(PyExc_TypeError, "expected an op and a tuple of its arguments");
  return false;
}

PyObject* py_call_plain(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!is_call(args, count)) return nullptr;
  return call_plain(args[0], PySequence_Fast_ITEMS(args[1]), PyTuple_GET_SIZE(args[1]));
}

PyObject* py_run_plain(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!is_call(args, count)) return nullptr;
  return run_unwrapped(args[0], PySequence_Fast_ITEMS(args[1]), PyTuple_GET_SIZE(args[1]));
}

struct SavedTensor {
  PyObject ob_base;
  PyObject *shape, *dtype, *tensor, *watch;
};

PyTypeObject* saved_type;

SavedTensor* as_saved(PyObject* object) { return reinterpret_cast<SavedTensor*>(object); }

// SavedTensor(like, saved=None, watch=None)
PyObject* make_saved(PyObject*, PyObject* const* args, size_t nargsf, PyObject* kwnames) {
  const Py_ssize_t count = PyVectorcall_NARGS(nargsf);
  TensorObject* like = count == 1 || count == 3 ? as_tensor(args[0]) : nullptr;
  if (!like || kwnames) return PyErr_Format(PyExc_TypeError, "SavedTensor(like[, saved, watch])");
  Ref self(saved_type->tp_alloc(saved_type, 0));
  if (!self) return nullptr;
  SavedTensor* kept = as_saved(self.get());
  kept->tensor = Py_NewRef(count == 3 ? args[1] : Py_None);
  kept->watch = Py_NewRef(count == 3 ? args[2] : Py_None);
  if (count == 1) PyObject_GC_UnTrack(kept);  // With no Tensor it is in no cycle.
  kept->dtype = dtype_of(like);
  kept->shape = shape_of(like);
  return kept->shape ? self.release() : nullptr;
}

// The Watch of a Tensor's root, made by `make` if there is none. Borrowed; null after an error.
PyObject* watch_of(TensorObject* tensor, PyObject* make) {
  TensorObject* base = tensor->base ? as_tensor(tensor->base) : nullptr;
  TensorObject* root = base ? base : tensor;
  if (root->watch && root->watch != Py_None) return root->watch;
  Ref keep_alive = Ref::borrow(&root->ob_base);
  PyObject* watch = PyObject_CallNoArgs(make);
  if (!watch) return nullptr;
  if (PyObject_GC_IsTracked(watch)) PyObject_GC_UnTrack(watch);  // It only ever holds a str.
  if (root->watch && root->watch != Py_None) {
    Py_DECREF(watch);  // Another thread came first.
  } else {
    Py_XSETREF(root->watch, watch);
  }
  return root->watch;
}

// `[SavedTensor(result)]`. Its saved data is a read-only snapshot with no edge, as `keep_output`
// has it. None of this can be part of a cycle, and a long tape should not slow the collector down.
PyObject* keep_result(TensorObject* result, bool saved, PyObject* make_watch) {
  Ref watch = Ref::borrow(saved ? watch_of(result, make_watch) : Py_None);
  Ref snapshot(!watch ? nullptr : saved ? wrap_array(result->buffer) : Py_NewRef(Py_None));
  if (!snapshot) return nullptr;
  if (TensorObject* tensor = as_tensor(snapshot.get())) {
    Py_SETREF(tensor->readonly, Py_NewRef(Py_True));
    Py_SETREF(tensor->watch, Py_NewRef(watch.get()));
    PyObject_GC_UnTrack(tensor);
  }
  PyObject* fields[] = {&result->ob_base, snapshot.get(), watch.get()};
  Ref kept(make_saved(nullptr, fields, 3, nullptr));
  PyObject* outputs = kept ? PyList_New(1) : nullptr;
  if (!outputs) return nullptr;
  PyObject_GC_UnTrack(kept.get());
  PyObject_GC_UnTrack(outputs);
  PyList_SET_ITEM(outputs, 0, kept.release());
  return outputs;
}

// keep_plain(values, saved, Watch, edge_of, result) gives the values with a SavedTensor for each
// Tensor, their edges, and the outputs. `saved` says for each value, then for the result, whether
// its data is saved.
PyObject* keep_plain(PyObject*, PyObject* const* args, Py_ssize_t count) {
  TensorObject* result = count == 5 ? as_tensor(args[4]) : nullptr;
  if (!result || !is_real(result) || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1]) ||
      PyTuple_GET_SIZE(args[0]) + 1 != PyTuple_GET_SIZE(args[1])) {
    return PyErr_Format(PyExc_TypeError, "keep_plain(values, saved, Watch, edge_of, result)");
  }
  bool holds_tensor = false;
  Ref values(PySequence_List(args[0])), edges(PyList_New(0));
  for (Py_ssize_t i = 0; values && edges && i < PyTuple_GET_SIZE(args[0]); ++i) {
    PyObject* value = PyTuple_GET_ITEM(args[0], i);
    TensorObject* tensor = as_tensor(value);
    if (!tensor) continue;
    const bool is_root = tensor->base == Py_None && tensor->edge;
    Ref edge(is_root ? Py_NewRef(tensor->edge) : PyObject_CallOneArg(args[3], value));
    if (!edge || PyList_Append(edges.get(), edge.get()) < 0) return nullptr;
    const bool saved = PyTuple_GET_ITEM(args[1], i) == Py_True;
    holds_tensor = holds_tensor || saved;
    Ref watch = Ref::borrow(saved ? watch_of(tensor, args[2]) : Py_None);
    PyObject* fields[] = {value, value, watch.get()};
    PyObject* kept = watch ? make_saved(nullptr, fields, saved ? 3 : 1, nullptr) : nullptr;
    if (!kept || PyList_SetItem(values.get(), i, kept) < 0) return nullptr;
  }
  if (!values || !edges) return nullptr;
  if (!holds_tensor) PyObject_GC_UnTrack(values.get());
  const bool saved = PyTuple_GET_ITEM(args[1], PyTuple_GET_SIZE(args[0])) == Py_True;
  Ref outputs(keep_result(result, saved, args[2]));
  return outputs ? PyTuple_Pack(3, values.get(), edges.get(), outputs.get()) : nullptr;
}

int traverse_saved(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(as_saved(self)->tensor);
  Py_VISIT(as_saved(self)->watch);
  return 0;
}

void destroy_saved(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  SavedTensor* kept = as_saved(self);
  for (PyObject* field : {kept->shape, kept->dtype, kept->tensor, kept->watch}) Py_XDECREF(field);
  type->tp_free(self);
  Py_DECREF(type);
}

bool is_like(PyObject* gradient, SavedTensor* kept) {
  TensorObject* tensor = as_tensor(gradient);
  return tensor && is_real(tensor) && has_form(as_array(tensor->buffer), kept->shape, kept->dtype);
}

// all_fit(gradients, values): one for each SavedTensor, and each None or a real Tensor just like
// it.
PyObject* all_fit(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyTuple_Check(args[0]) || !PyList_Check(args[1])) Py_RETURN_FALSE;
  Py_ssize_t next = 0;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(args[1]); ++i) {
    PyObject* value = PyList_GET_ITEM(args[1], i);
    if (Py_TYPE(value) != saved_type) continue;
    if (next == PyTuple_GET_SIZE(args[0])) Py_RETURN_FALSE;
    PyObject* gradient = PyTuple_GET_ITEM(args[0], next++);
    if (gradient != Py_None && !is_like(gradient, as_saved(value))) Py_RETURN_FALSE;
  }
  return PyBool_FromLong(next == PyTuple_GET_SIZE(args[0]));
}

// neighbours(array, tensors): the positions of the Tensors whose bounds meet the array's.
PyObject* neighbours(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyArray_Check(args[0]) || !PyList_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "neighbours(array, tensors)");
  }
  Ref found(PyList_New(0));
  for (Py_ssize_t i = 0; found && i < PyList_GET_SIZE(args[1]); ++i) {
    TensorObject* other = as_tensor(PyList_GET_ITEM(args[1], i));
    if (!other || !other->buffer || !PyArray_Check(other->buffer)) continue;
    if (!bounds_overlap(as_array(args[0]), as_array(other->buffer))) continue;
    Ref position(PyLong_FromSsize_t(i));
    if (!position || PyList_Append(found.get(), position.get()) < 0) return nullptr;
  }
  return found.release();
}

PyMemberDef saved_members[] = {
    {"shape", T_OBJECT_EX, offsetof(SavedTensor, shape), READONLY, nullptr},
    {"dtype", T_OBJECT_EX, offsetof(SavedTensor, dtype), READONLY, nullptr},
    {"tensor", T_OBJECT_EX, offsetof(SavedTensor, tensor), READONLY, nullptr},
    {"watch", T_OBJECT_EX, offsetof(SavedTensor, watch), READONLY, nullptr},
    {nullptr, 0, 0, 0, nullptr},
};

PyType_Slot saved_slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy_saved)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse_saved)},
    {Py_tp_members, saved_members},
    {0, nullptr},
};

PyType_Spec saved_spec = {"opreg._C.SavedTensor", sizeof(SavedTensor), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE |
                              Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          saved_slots};

PyMethodDef functions[] = {
    {"call_plain", as_method(py_call_plain), METH_FASTCALL, nullptr},
    {"run_plain", as_method(py_run_plain), METH_FASTCALL, nullptr},
    {"keep_plain", as_method(keep_plain), METH_FASTCALL, nullptr},
    {"neighbours", as_method(neighbours), METH_FASTCALL, nullptr},
    {"all_fit", as_method(all_fit), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

PyObject* call_plain(PyObject* op, PyObject* const* values, Py_ssize_t count) {
  if (!config.record_plain || !reinterpret_cast<OpObject*>(op)->cpu_kernel)
    Py_RETURN_NOTIMPLEMENTED;
  const Plan* plan = plan_for(op);
  if (!plan) return nullptr;
  if (!returns_one_fresh(*plan, count)) Py_RETURN_NOTIMPLEMENTED;
  bool has_tensor = false, has_edge = false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const Argument& argument = plan->arguments[i];
    TensorObject* tensor = argument.type.kind == Kind::Tensor ? as_tensor(values[i]) : nullptr;
    if (argument.written || !(tensor ? is_real(tensor) : is_plain(values[i]))) {
      Py_RETURN_NOTIMPLEMENTED;
    }
    has_tensor = has_tensor || tensor;
    has_edge = has_edge || (tensor && may_need_grad(tensor));
  }
  if (!has_tensor) Py_RETURN_NOTIMPLEMENTED;
  const int taping = has_edge ? is_taping() : 0;
  if (taping <= 0) return taping ? nullptr : run_unwrapped(op, values, count);
  Ref arguments(tuple_of(values, count));
  if (!arguments) return nullptr;
  PyObject* call[] = {op, arguments.get()};
  return PyObject_Vectorcall(config.record_plain, call, 2, nullptr);
}

bool add_plain_calls(PyObject* module) {
  saved_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&saved_spec));
  if (!saved_type) return false;
  saved_type->tp_vectorcall = make_saved;
  return PyModule_AddType(module, saved_type) == 0 && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
