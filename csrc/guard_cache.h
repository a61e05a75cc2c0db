// What lets a graph recognise a call that its guards have passed before.
#pragma once

#include "common.h"

namespace opreg {

// Adds `fingerprint` to the module. False with an error set if that fails.
bool add_repeat_functions(PyObject* module);

}  // namespace opreg
