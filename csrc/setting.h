// A `with` block for a context variable that Ctrl-C cannot leave half done.
#pragma once

#include "common.h"

namespace opreg {

// Adds the type `setting` to the module. False with an error set if that fails.
bool add_setting_type(PyObject* module);

}  // namespace opreg
