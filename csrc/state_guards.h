// Checks guards on Python state, as far as comparing addresses and bytes can.
#pragma once

#include "common.h"

namespace opreg {

bool add_state_guard_functions(PyObject* module);

}  // namespace opreg
