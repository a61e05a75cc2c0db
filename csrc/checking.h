// What `opcheck` and `checked` need to see and Python cannot: allocations, and a copied result.
#pragma once

#include "common.h"

namespace opreg {

// Notes that a fresh result of `op` was copied because it shared memory with this argument.
void note_alias(PyObject* op, Py_ssize_t argument);

// Adds `set_allocator`, `count_overruns` and `take_alias`. False with an error set if not.
bool add_checking_functions(PyObject* module);

}  // namespace opreg
