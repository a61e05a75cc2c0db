// The loop that runs a graph: a flat list of calls on numbered slots.
#pragma once

#include "common.h"

namespace opreg {

// Adds the type `Loop` to the module. False with an error set if that fails.
bool add_loop_type(PyObject* module);

}  // namespace opreg
