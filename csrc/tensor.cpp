#include "tensor.h"

#include "config.h"
#include "profile.h"

#include <structmember.h>

namespace opreg {
namespace {

PyObject *empty, *zero;

TensorObject* cast(PyObject* object) { return reinterpret_cast<TensorObject*>(object); }

void set(PyObject*& field, PyObject* value) { Py_XSETREF(field, Py_NewRef(value)); }

TensorObject* allocate() {
  PyTypeObject* type = config.tensor_type;
  if (!type) {
    PyErr_SetString(PyExc_RuntimeError, "no Tensor can be made before `configure`");
    return nullptr;
  }
  TensorObject* tensor = cast(type->tp_alloc(type, 0));
  if (!tensor) return nullptr;
#define OPREG_FILL(name, initial) tensor->name = Py_NewRef(initial);
  OPREG_TENSOR_FIELDS(OPREG_FILL)
  return tensor;
}

// A NumPy array knows its own shape and dtype, so wrapping one stores neither.
bool holds_array(TensorObject* tensor) { return tensor->buffer && PyArray_Check(tensor->buffer); }

PyObject* get_shape(PyObject* self, void*) { return shape_of(cast(self)); }
PyObject* get_dtype(PyObject* self, void*) { return dtype_of(cast(self)); }

int refuse_setting(PyObject* self, PyObject*, void* name) {
  Py_XDECREF(PyObject_CallMethod(self, "_refuse_setting", "s", static_cast<char*>(name)));
  return -1;
}

PyObject* wrap(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 1 || count > 2) return PyErr_Format(PyExc_TypeError, "wrap(buffer, device=CPU)");
  Ref result(wrap_array(args[0]));
  if (!result) return nullptr;
  TensorObject* tensor = cast(result.get());
  if (count == 2) set(tensor->device, args[1]);
  if (holds_array(tensor)) return result.release();
  Ref sizes(attribute(args[0], "shape"));
  Ref shape(sizes ? PySequence_Tuple(sizes.get()) : nullptr);
  Ref dtype(shape ? attribute(args[0], "dtype") : nullptr);
  PyArray_Descr* descr = nullptr;
  if (!dtype || !PyArray_DescrConverter(dtype.get(), &descr)) return nullptr;
  Py_SETREF(tensor->dtype, reinterpret_cast<PyObject*>(descr));
  set(tensor->shape, shape.get());
  return result.release();
}

PyObject* abstract_tensor(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 2 || count > 3)
    return PyErr_Format(PyExc_TypeError, "abstract_tensor(shape, dtype, device=CPU)");
  Ref shape(PySequence_Tuple(args[0]));
  TensorObject* tensor = shape ? allocate() : nullptr;
  if (!tensor) return nullptr;
  set(tensor->shape, shape.get());
  set(tensor->dtype, args[1]);
  if (count == 3) set(tensor->device, args[2]);
  return &tensor->ob_base;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
#define OPREG_VISIT(name, initial) Py_VISIT(cast(self)->name);
  OPREG_TENSOR_FIELDS(OPREG_VISIT)
  return 0;
}

int clear(PyObject* self) {
#define OPREG_CLEAR(name, initial) Py_CLEAR(cast(self)->name);
  OPREG_TENSOR_FIELDS(OPREG_CLEAR)
  return 0;
}

// Only the Python subclass has instances. Its deallocator keeps long chains off the C stack.
void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  if (cast(self)->weakrefs) PyObject_ClearWeakRefs(self);
  clear(self);
  type->tp_free(self);
  Py_DECREF(type);
}

#define OPREG_MEMBER(name, initial) \
  {"_" #name, T_OBJECT_EX, offsetof(TensorObject, name), 0, nullptr},
PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(TensorObject, weakrefs), READONLY, nullptr},
    OPREG_TENSOR_FIELDS(OPREG_MEMBER){nullptr, 0, 0, 0, nullptr},
};

PyObject* get_device(PyObject* self, void*) {
  TensorObject* tensor = cast(self);
  if (!tensor->device) return PyErr_Format(PyExc_AttributeError, "device");
  const bool is_traced = tensor->owner != Py_None && tensor->device == config.cpu;
  if (is_traced && !runs_opreg()) return support("apparent_device", "(O)", self);
  return Py_NewRef(tensor->device);
}

PyGetSetDef properties[] = {
    {"device", get_device, nullptr, "Where its data lives.", nullptr},
    {"shape", get_shape, refuse_setting, "Its sizes: ints, or symbolic ones if it has no data.",
     const_cast<char*>("shape")},
    {"dtype", get_dtype, refuse_setting, "The type of its elements.", const_cast<char*>("dtype")},
    {nullptr, nullptr, nullptr, nullptr, nullptr},
};

PyType_Slot type_slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_clear, reinterpret_cast<void*>(clear)},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {0, nullptr},
};

PyType_Spec spec = {"opreg._C.TensorBase", sizeof(TensorObject), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    type_slots};

PyMethodDef functions[] = {
    {"wrap", as_method(wrap), METH_FASTCALL, "A new root Tensor over a buffer of a device."},
    {"abstract_tensor", as_method(abstract_tensor), METH_FASTCALL, "A new abstract Tensor."},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

TensorObject* as_tensor(PyObject* object) {
  return Py_TYPE(object) == config.tensor_type ? cast(object) : nullptr;
}

PyObject* shape_of(TensorObject* tensor) {
  if (!holds_array(tensor)) return Py_NewRef(tensor->shape ? tensor->shape : empty);
  PyArrayObject* array = as_array(tensor->buffer);
  return PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array));
}

PyObject* dtype_of(TensorObject* tensor) {
  if (!holds_array(tensor)) return Py_NewRef(tensor->dtype ? tensor->dtype : Py_None);
  return Py_NewRef(PyArray_DESCR(as_array(tensor->buffer)));
}

PyObject* wrap_array(PyObject* array) {
  TensorObject* tensor = allocate();
  if (!tensor) return nullptr;
  set(tensor->buffer, array);
  return &tensor->ob_base;
}

bool add_tensor_type(PyObject* module) {
  empty = PyTuple_New(0);
  zero = PyLong_FromLong(0);
  Ref type(empty && zero ? PyType_FromSpec(&spec) : nullptr);
  return type && PyModule_AddObjectRef(module, "TensorBase", type.get()) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
