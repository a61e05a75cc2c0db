// The profile hook behind opreg/_pystate: it tells which Python code a function runs.
#pragma once

#include "common.h"

namespace opreg {

bool add_profile_functions(PyObject* module);

}  // namespace opreg
