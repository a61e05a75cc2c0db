// Walks over nests of arguments, and over the call stack. Every layer does both on each call.
#pragma once

#include "common.h"

namespace opreg {

// Adds the functions to the module. False with an error set if not.
bool add_nest_functions(PyObject* module);

}  // namespace opreg
