// The extension module. pybind11 is slow to compile, so this is the only file that includes it.

#include <pybind11/pybind11.h>

#define OPREG_IMPORTS_NUMPY
#include "array_classes.h"
#include "checking.h"
#include "config.h"
#include "guard_cache.h"
#include "loop.h"
#include "native.h"
#include "nests.h"
#include "op.h"
#include "profile.h"
#include "setting.h"
#include "state_guards.h"
#include "tensor.h"
#include "torch.h"

namespace py = pybind11;

namespace opreg {
namespace {

PyObject* keep(const py::handle& object) { return object.inc_ref().ptr(); }

PyTypeObject* keep_type(const py::type& type) {
  return reinterpret_cast<PyTypeObject*>(keep(type));
}

void connect(const py::module_& support, const py::type& device_type, const py::object& cpu) {
  config.device_type = keep_type(device_type);
  config.cpu = keep(cpu);
  config.support = keep(support);
}

void configure(const py::type& tensor_type, const py::type& sym_int, const py::type& sym_bool,
               const py::type& sym_float, const py::object& context_var,
               const py::function& dispatch, const py::function& scalar_of) {
  if (!PyContextVar_CheckExact(context_var.ptr())) {
    throw py::type_error("context_var must be a ContextVar");
  }
  config.tensor_type = keep_type(tensor_type);
  config.sym_int = keep_type(sym_int);
  config.sym_bool = keep_type(sym_bool);
  config.sym_float = keep_type(sym_float);
  config.context_var = keep(context_var);
  config.dispatch = keep(dispatch);
  config.scalar_of = keep(scalar_of);
}

void configure_tape(const py::object& grad_var, const py::function& record_plain) {
  if (!PyContextVar_CheckExact(grad_var.ptr()))
    throw py::type_error("grad_var must be a ContextVar");
  config.grad_var = keep(grad_var);
  config.record_plain = keep(record_plain);
}

void set_foreign_handler(const py::type& type, const py::object& handler) {
  auto handlers = py::reinterpret_borrow<py::dict>(config.foreign_handlers);
  if (handler.is_none()) {
    handlers.attr("pop")(type, handler);
  } else {
    handlers[type] = handler;
  }
}

}  // namespace
}  // namespace opreg

PYBIND11_MODULE(_C, module) {
  using namespace opreg;
  using py::arg;
  if (PyArray_ImportNumPyAPI() < 0 || !ready_op_type()) throw py::error_already_set();
  if (!add_native_kernels(module.ptr())) throw py::error_already_set();
  if (!add_array_classes(module.ptr())) throw py::error_already_set();
  if (!add_loop_type(module.ptr())) throw py::error_already_set();
  if (!add_tensor_type(module.ptr()) || !add_plain_calls(module.ptr()))
    throw py::error_already_set();
  if (!add_nest_functions(module.ptr())) throw py::error_already_set();
  if (!add_repeat_functions(module.ptr())) throw py::error_already_set();
  if (!add_profile_functions(module.ptr())) throw py::error_already_set();
  if (!add_state_guard_functions(module.ptr())) throw py::error_already_set();
  if (!add_setting_type(module.ptr())) throw py::error_already_set();
  if (!add_checking_functions(module.ptr())) throw py::error_already_set();
  if (!add_torch_functions(module.ptr())) throw py::error_already_set();
  config.cpu_key = PyUnicode_InternFromString("CPU");
  config.foreign_handlers = PyDict_New();
  if (!config.cpu_key || !config.foreign_handlers) throw py::error_already_set();

  module.attr("OpBase") = py::handle(reinterpret_cast<PyObject*>(&OpType));
  module.def("connect", &connect, arg("support"), arg("device_type"), arg("cpu"));
  module.def("configure", &configure, arg("tensor_type"), arg("sym_int"), arg("sym_bool"),
             arg("sym_float"), arg("context_var"), arg("dispatch"), arg("scalar_of"));
  module.def("configure_tape", &configure_tape, arg("grad_var"), arg("record_plain"));
  module.def("set_foreign_handler", &set_foreign_handler, arg("type"), arg("handler"));
}
