// The profile hook behind opreg/_pystate: it tells which Python code a function runs.
#pragma once

#include "common.h"

namespace opreg {

// Whether the Python code that is running is opreg's own.
bool runs_opreg();

bool add_profile_functions(PyObject* module);

}  // namespace opreg
