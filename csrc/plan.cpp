#include "plan.h"

#include "config.h"

#include <new>

namespace opreg {
namespace {

constexpr int kMaxDepth = 80;  // Above anything that the parser lets through.

struct KindName {
  const char* name;
  Kind kind;
};

constexpr KindName kKinds[] = {
    {"Tensor", Kind::Tensor},       {"int", Kind::Int},
    {"SymInt", Kind::Int},          {"DeviceIndex", Kind::Int},
    {"float", Kind::Float},         {"bool", Kind::Bool},
    {"SymBool", Kind::Bool},        {"complex", Kind::Complex},
    {"Scalar", Kind::Scalar},       {"str", Kind::Str},
    {"Device", Kind::Device},       {"ScalarType", Kind::ScalarType},
    {"Generator", Kind::Generator}, {"Any", Kind::Any},
    {"Optional", Kind::Optional},   {"List", Kind::List},
    {"Tuple", Kind::Tuple},         {"Dict", Kind::Dict},
};

Kind kind_named(const char* name) {
  for (const KindName& entry : kKinds) {
    if (std::strcmp(entry.name, name) == 0) return entry.kind;
  }
  return Kind::Opaque;
}

bool is_well_formed(const Type& type) {
  if (type.kind == Kind::Optional || type.kind == Kind::List) return type.elements.size() == 1;
  return type.kind != Kind::Dict || type.elements.size() == 2;
}

bool unpack(PyObject* row) {
  if (!PyTuple_Check(row)) PyErr_SetString(PyExc_TypeError, "a layout is made of tuples");
  return PyTuple_Check(row);
}

bool read_type(PyObject* row, Type& type, int depth) {
  const char* kind;
  PyObject *elements, *source;
  if (!unpack(row) ||
      !PyArg_ParseTuple(row, "snO!O", &kind, &type.size, &PyTuple_Type, &elements, &source)) {
    return false;
  }
  type.kind = kind_named(kind);
  type.source = Ref::borrow(source);
  type.elements.resize(PyTuple_GET_SIZE(elements));
  if (depth > kMaxDepth || !is_well_formed(type)) {
    PyErr_SetString(PyExc_ValueError, "malformed type in a schema");
    return false;
  }
  for (size_t i = 0; i < type.elements.size(); ++i) {
    if (!read_type(PyTuple_GET_ITEM(elements, i), type.elements[i], depth + 1)) return false;
  }
  return true;
}

bool read_argument(PyObject* row, Argument& argument) {
  PyObject *name, *type, *default_value = nullptr;
  int written;
  if (!unpack(row) || !PyArg_ParseTuple(row, "UOp|O", &name, &type, &written, &default_value)) {
    return false;
  }
  argument.name = Ref::borrow(name);
  argument.written = written;
  argument.default_value = Ref::borrow(default_value);
  return read_type(type, argument.type, 0);
}

bool read_return(PyObject* row, Return& result) {
  PyObject *type, *sources;
  int written;
  if (!unpack(row) || !PyArg_ParseTuple(row, "OpO!", &type, &written, &PyTuple_Type, &sources)) {
    return false;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(sources); ++i) {
    result.sources.push_back(PyLong_AsSsize_t(PyTuple_GET_ITEM(sources, i)));
    if (PyErr_Occurred()) return false;
  }
  result.role = result.sources.empty() ? Role::Fresh : written ? Role::Written : Role::View;
  return read_type(type, result.type, 0);
}

std::unique_ptr<Plan> read_plan(PyObject* layout) {
  PyObject *arguments, *keyword_names, *returns;
  int vararg, varret;
  if (!unpack(layout) ||
      !PyArg_ParseTuple(layout, "O!O!O!pp", &PyTuple_Type, &arguments, &PyTuple_Type,
                        &keyword_names, &PyTuple_Type, &returns, &vararg, &varret)) {
    return nullptr;
  }
  auto plan = std::make_unique<Plan>();
  plan->count = PyTuple_GET_SIZE(arguments);
  plan->positional = plan->count - PyTuple_GET_SIZE(keyword_names);
  if (plan->positional != plan->count) plan->keyword_names = Ref::borrow(keyword_names);
  plan->vararg = vararg;
  plan->varret = varret;
  plan->arguments.resize(plan->count);
  for (Py_ssize_t i = 0; i < plan->count; ++i) {
    if (!read_argument(PyTuple_GET_ITEM(arguments, i), plan->arguments[i])) return nullptr;
  }
  plan->returns.resize(PyTuple_GET_SIZE(returns));
  for (size_t i = 0; i < plan->returns.size(); ++i) {
    if (!read_return(PyTuple_GET_ITEM(returns, i), plan->returns[i])) return nullptr;
  }
  return plan;
}

}  // namespace

std::unique_ptr<Plan> make_plan(PyObject* op) {
  Ref layout(support("layout", "(O)", op));
  if (!layout) return nullptr;
  try {
    return read_plan(layout.get());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
    return nullptr;
  }
}

}  // namespace opreg
