// The key of the guard cache, by which a graph recognises a call that has passed its guards.
#pragma once

#include "common.h"

namespace opreg {

// Adds `fingerprint` to the module. False with an error set if that fails.
bool add_repeat_functions(PyObject* module);

}  // namespace opreg
