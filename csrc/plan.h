// A call plan: a schema in the form that the call path reads. An op builds it once, on first use.
#pragma once

#include "common.h"

#include <memory>
#include <vector>

namespace opreg {

enum class Kind : unsigned char {
  Tensor,
  Int,
  Float,
  Bool,
  Complex,
  Scalar,
  Str,
  ScalarType,
  Device,
  Generator,
  Opaque,  // Anything but None.
  Any,
  Optional,
  List,
  Tuple,
  Dict,
};

struct Type {
  Kind kind = Kind::Any;
  Py_ssize_t size = 0;  // Of `int[2]`: how often a single number is repeated.
  std::vector<Type> elements;
  Ref source;  // The Python type, for messages.
};

struct Argument {
  Type type;
  bool written = false;
  Ref name;
  Ref default_value;
};

enum class Role : unsigned char { Fresh, View, Written };

struct Return {
  Type type;
  Role role = Role::Fresh;
  std::vector<Py_ssize_t> sources;  // The arguments that a written result may be.
};

struct Plan {
  std::vector<Argument> arguments;
  std::vector<Return> returns;
  Py_ssize_t count = 0;       // Of all arguments,
  Py_ssize_t positional = 0;  // and of those before the `*`.
  Ref keyword_names;          // A tuple of the others, or null.
  bool vararg = false;
  bool varret = false;
  Argument extra;  // What a `...` takes.
};

// Null on error.
std::unique_ptr<Plan> make_plan(PyObject* op);

}  // namespace opreg
