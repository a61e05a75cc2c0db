// The eager call on torch tensors. It takes the common calls, and leaves the rest, untouched, to
// opreg/torch/_entry.py: all that a mode, a tracer or a subclass must see goes through PyTorch's
// dispatcher there.

#include "arguments.h"
#include "array_classes.h"
#include "native.h"
#include "torch.h"
#include "walk.h"

#include <algorithm>

namespace opreg {
namespace {

// The fields of `opreg.torch._routes.Route`.
enum Field {
  kKernels,
  kNative,
  kOptions,
  kKey,
  kOnArrays,
  kDispatches,
  kCasts,
  kStopsAutocast,
  kEffectful,
  kCurrentDevice,
  kAgreed,
  kForwards,
  kTape,
  kTorchOpTape,
};

struct TorchFrame : Frame {
  using Frame::Frame;
  bool has_objects = false;  // Such as a torch.dtype, which only a kernel in torch takes as it is.
};

struct TorchLeaf {
  TorchFrame& frame;
  Py_ssize_t index;

  PyObject* operator()(const Type& type, PyObject* value) {
    if (type.kind == Kind::Tensor && is_torch_tensor(value)) {
      return frame.remember(value, nullptr, index) ? Py_NewRef(value) : nullptr;
    }
    if (is_plain(type.kind, value)) return Py_NewRef(value);
    const bool is_number = PyLong_CheckExact(value) || PyFloat_CheckExact(value);
    if (is_number && (type.kind == Kind::Float || type.kind == Kind::Scalar)) {
      return check_scalar(frame, type, value);
    }
    frame.has_objects = true;
    if (type.kind == Kind::ScalarType && PyArray_DescrCheck(value)) {  // As a default is.
      PyObject* dtype = ask_torch("torch_dtype", value);
      if (dtype) return dtype;
      PyErr_Clear();
    }
    PyTypeObject* wanted = type.kind == Kind::ScalarType  ? torch.dtype
                           : type.kind == Kind::Device    ? torch.device
                           : type.kind == Kind::Generator ? torch.generator
                                                          : nullptr;
    return Py_TYPE(value) == wanted ? Py_NewRef(value) : frame.refuse("type", value, type);
  }
};

PyObject* check_torch(Frame& frame, const Argument& argument, Py_ssize_t index, PyObject* value) {
  TorchLeaf leaf{static_cast<TorchFrame&>(frame), index};
  return walk(frame, argument.type, value, leaf);
}

// Changes when another library may have registered a kernel of its own on a torch op.
uint64_t count_registrations() {
  uint64_t count = 0;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(torch.registrations); ++i) {
    PyObject* table = PyTuple_GET_ITEM(torch.registrations, i);
    count = count << 20 ^ (PyDict_Check(table) ? PyDict_GET_SIZE(table) : PySet_GET_SIZE(table));
  }
  return count;
}

// False if an exception is set afterwards. One that was set before is the one that stays.
bool call_keeping_error(PyObject* function) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Ref done(PyObject_CallNoArgs(function));
  if (type) PyErr_Restore(type, value, traceback);
  return done && !type;
}

// The methods that give an int give 1 to go on, 0 to leave the call to Python, and -1 after an
// exception. Up to `bump_versions`, nothing has been done.
class TorchCall {
 public:
  TorchCall(TorchFrame& frame, Entry entry) : frame_(frame), entry_(entry) {}

  PyObject* run() {
    int status = read_tensors();
    if (status == 1) status = find_route();
    if (status == 1) status = check_route();
    if (status == 1 && !is_kernel()) {
      status = needs_gradient();
      if (status == 1) return on_tape();
      status = status == 0 ? 1 : -1;
    }
    if (status == 1) status = check_written();
    return status == 1 ? run_kernel() : leave(status);
  }

 private:
  bool is_kernel() const { return entry_ >= Entry::Kernel; }
  bool is_for_torch_op() const {
    return entry_ == Entry::TorchOp || entry_ == Entry::TorchOpKernel;
  }
  // Compiled code takes each result to be its own, and to be as the fake has it.
  bool conforms() const { return is_for_torch_op() && PySet_GET_SIZE(field(kAgreed)); }
  PyObject* field(Field index) const { return PyTuple_GET_ITEM(route_.get(), index); }
  bool has(Field index) const { return field(index) != Py_None && field(index) != Py_False; }
  bool is_written(Py_ssize_t i) const {
    return frame_.plan.arguments[frame_.buffers[i].argument].written;
  }
  static PyObject* leave(int status) { return status < 0 ? nullptr : Py_NewRef(Py_NotImplemented); }

  int read_tensors() {
    if (!tensors_.reserve(frame_.buffers.size())) return -1;
    for (Py_ssize_t i = 0; i < frame_.buffers.size(); ++i) {
      PyObject* value = frame_.buffers[i].value;
      if (keys_of(value) & torch.lazy_keys) return 0;  // Its memory does not show its values.
      tensors_.push_reserved({});
      TorchTensor& tensor = tensors_[i];
      if (!tensor.read(value) || (is_written(i) && tensor.is_expanded())) return 0;
      if (is_for_torch_op()) layouts_ = mix(layouts_, tensor.layout_hash());
      const OpregDevice device = tensor.view.device, first = tensors_[placed_].view.device;
      is_mixed_ |= device.type != first.type || device.index != first.index;
      if (first.type == OPREG_DEVICE_CPU && device.type != OPREG_DEVICE_CPU) placed_ = i;
    }
    return tensors_.size() > 0;
  }

  int find_route() {
    auto* op = reinterpret_cast<OpObject*>(frame_.op);
    const OpregDevice device = tensors_[placed_].view.device;
    const uint64_t key = mix(count_registrations(), uint64_t(device.index) << 8 | device.type);
    if (OPREG_LIKELY(op->torch_route && op->torch_route_key == key)) {
      route_ = Ref::borrow(op->torch_route);
      return 1;
    }
    const uint64_t epoch = impls_epoch;
    route_ = Ref(ask_torch("route_of", frame_.op, frame_.buffers[placed_].value));
    if (route_ && epoch == impls_epoch) {
      op->torch_route_key = key;
      Py_XSETREF(op->torch_route, Py_NewRef(route_.get()));
    }
    return route_ ? 1 : -1;
  }

  int check_route() {
    if (has(kStopsAutocast) || (has(kCasts) && !is_kernel())) {
      const int on = truth(PyObject_CallNoArgs(torch.autocasting));
      if (on < 0 || (on && has(kCasts) && !is_kernel())) return on < 0 ? -1 : 0;
      stops_autocast_ = on;
    }
    if (is_kernel()) return 1;
    if (has(kDispatches) || (is_for_torch_op() && PyDict_GET_SIZE(field(kForwards)))) return 0;
    // A checkpoint may be running its forward again.
    Ref task(has(kEffectful) ? PyObject_CallNoArgs(torch.in_backward) : nullptr);
    return !has(kEffectful) ? 1 : task ? PyLong_AsLong(task.get()) < 0 : -1;
  }

  // Unlike the others, 1 means that it does.
  int needs_gradient() {
    if (!torch.grad_enabled()) return 0;
    for (Buffer& buffer : frame_.buffers) {
      const int wanted = truth(read_property(torch.requires_grad, buffer.value));
      if (wanted) return wanted;
    }
    return 0;
  }

  PyObject* values() const {
    Ref items(tuple_of(frame_.values(), frame_.plan.count));
    return items ? PySequence_List(items.get()) : nullptr;
  }

  PyObject* on_tape() {
    PyObject* tape = field(entry_ == Entry::TorchOp ? kTorchOpTape : kTape);
    return PyObject_Vectorcall(tape, frame_.values(), frame_.plan.count, nullptr);
  }

  // A tensor that was made in inference mode has no version, and may be written only there.
  int check_written() {
    for (Py_ssize_t i = 0; i < tensors_.size(); ++i) {
      if (!is_written(i) || version_of(frame_.buffers[i].value)) continue;
      if (const int on = truth(PyObject_CallNoArgs(torch.inference_mode)); on != 1) return on;
    }
    return 1;
  }

  // Before the kernel, as one that fails may have written.
  void bump_versions() {
    for (Py_ssize_t i = 0; i < frame_.buffers.size(); ++i) {
      if (!is_written(i)) continue;
      if (std::atomic<uint32_t>* version = version_of(frame_.buffers[i].value)) ++*version;
    }
  }

  PyObject* run_kernel() {
    PyObject* kernels = field(kKernels);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(kernels); ++i) {
      PyObject* const* kernel = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(kernels, i));
      const int takes = kernel[1] == Py_None ? 1 : truth(invoke(frame_, kernel[1]));
      if (takes) return takes < 0 ? nullptr : run_in_torch(kernel[0], kernel[2]);
    }
    if (frame_.has_objects || is_mixed_) return leave(0);
    return has(kNative) ? run_native() : has(kOnArrays) ? run_on_arrays() : leave(0);
  }

  PyObject* run_in_torch(PyObject* fn, PyObject* impl) {
    bump_versions();
    // What the kernel closes over must give its results no history, as in compiled code.
    const bool had_grad = torch.grad_enabled();
    Ref resume(stops_autocast_ ? ask_torch("pause_autocast", frame_.op) : nullptr);
    if (stops_autocast_ && !resume) return nullptr;
    Ref result;
    torch.set_grad_enabled(false);
    {
      const InKernel inside;
      result = Ref(invoke(frame_, fn));
    }
    torch.set_grad_enabled(had_grad);
    if (resume && !call_keeping_error(resume.get())) result = Ref();
    if (!result) return nullptr;
    if (!are_plainly_right(result.get())) {
      Ref given(values());
      if (!given) return nullptr;
      result = Ref(ask_torch("checked_results", frame_.op, impl, given.get(), result.get()));
    }
    return result && conforms() ? conform(std::move(result), false) : result.release();
  }

  PyObject* run_native() {
    if (has(kCurrentDevice)) {
      Ref index(PyObject_CallNoArgs(field(kCurrentDevice)));
      if (!index) return nullptr;
      if (PyLong_AsLong(index.get()) != tensors_[placed_].view.device.index) return leave(0);
    }
    bump_versions();
    const InKernel inside;
    PyObject* options = field(kOptions);
    PyObject* key =
        tensors_[placed_].view.device.type == OPREG_DEVICE_CPU ? config.cpu_key : field(kKey);
    const bool contiguous = PyTuple_GET_ITEM(options, 2) == Py_True;
    Ref result(call_native({field(kNative), frame_.op, frame_.plan, key, frame_.values(),
                            contiguous, options, tensors_.begin(), tensors_.size()}));
    return result && conforms() ? conform(std::move(result), true) : result.release();
  }

  PyObject* run_on_arrays() {
    Frame arrays(frame_.op, frame_.plan);  // Each buffer is an array, with its tensor as original.
    const auto lend = [&](const Type& type, PyObject* value) -> PyObject* {
      if (type.kind != Kind::Tensor) return Py_NewRef(value);
      for (Buffer& buffer : arrays.buffers) {
        if (buffer.original == value) return Py_NewRef(buffer.value);
      }
      const TorchTensor* read = tensors_.begin();
      while (read->object != value) ++read;
      Ref array(array_over(value, read->view));
      return array && arrays.remember(array.get(), value, 0) ? array.release() : nullptr;
    };
    for (Py_ssize_t i = 0; i < frame_.plan.count; ++i) {
      Ref value(walk(frame_, frame_.plan.arguments[i].type, frame_.values()[i], lend));
      if (!value || !arrays.slots.push(value.get())) return nullptr;
      value.release();
    }
    bump_versions();
    Ref result(run_bound(frame_.op, config.cpu_key, arrays.values(), arrays.positional(),
                         frame_.plan.keyword_names.get()));
    if (result) result = Ref(as_tensors(result.get(), arrays));
    return result && conforms() ? conform(std::move(result), true) : result.release();
  }

  PyObject* as_tensors(PyObject* result, Frame& arrays) {
    if (PyArray_Check(result)) {
      for (Buffer& buffer : arrays.buffers) {
        if (buffer.value == result) return Py_NewRef(buffer.original);
      }
      return tensor_from(result, conforms());
    }
    if (!is_sequence(result)) return Py_NewRef(result);
    Ref items(PyList_New(PySequence_Fast_GET_SIZE(result)));
    for (Py_ssize_t i = 0; items && i < PyList_GET_SIZE(items.get()); ++i) {
      PyObject* item = as_tensors(PySequence_Fast_GET_ITEM(result, i), arrays);
      if (!item) return nullptr;
      PyList_SET_ITEM(items.get(), i, item);
    }
    return items && PyTuple_Check(result) ? PyList_AsTuple(items.get()) : items.release();
  }

  // True when a glance shows that these are the results that the schema declares.
  bool are_plainly_right(PyObject* result) {
    const std::vector<Return>& returns = frame_.plan.returns;
    if (returns.empty()) return result == Py_None;
    if (returns.size() == 1) return is_plainly_right(returns[0], result);
    if (!PyTuple_CheckExact(result) || size_t(PyTuple_GET_SIZE(result)) != returns.size()) {
      return false;
    }
    for (size_t i = 0; i < returns.size(); ++i) {
      if (!is_plainly_right(returns[i], PyTuple_GET_ITEM(result, i))) return false;
    }
    return true;
  }

  bool is_plainly_right(const Return& declared, PyObject* value) {
    if (declared.role == Role::Written) {
      return declared.type.kind == Kind::Tensor && value == frame_.values()[declared.sources[0]];
    }
    if (declared.type.kind != Kind::List) return is_plainly_fresh(declared.type, value);
    if (!PyList_CheckExact(value)) return false;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value); ++i) {
      if (!is_plainly_fresh(declared.type.elements[0], PyList_GET_ITEM(value, i))) return false;
    }
    return true;
  }

  bool is_plainly_fresh(const Type& type, PyObject* value) {
    if (type.kind != Kind::Tensor) return is_plain(type.kind, value);
    TorchTensor result;
    if (Py_TYPE(value) != torch.tensor || !result.read(value) || !result.end) return false;
    const auto overlaps = [&](const TorchTensor& other) {
      return other.begin < result.end && result.begin < other.end;
    };
    if (std::any_of(tensors_.begin(), tensors_.end(), overlaps)) return false;
    if (tensors_.push(result)) return true;
    PyErr_Clear();
    return false;
  }

  // Adds the results' layouts to the hash. False if one is not aligned as Inductor assumes.
  bool hash_results(PyObject* result) {
    if (is_sequence(result)) {
      PyObject** items = PySequence_Fast_ITEMS(result);
      const auto each = [this](PyObject* item) { return hash_results(item); };
      return std::all_of(items, items + PySequence_Fast_GET_SIZE(result), each);
    }
    TorchTensor tensor;
    if (!PyObject_TypeCheck(result, torch.tensor)) return true;
    if (!is_torch_tensor(result) || !tensor.read(result)) return false;
    layouts_ = mix(layouts_, tensor.layout_hash());
    return tensor.begin % 16 == 0;
  }

  // The fake runs once for each kind of call: its dtypes, layouts and flags, but not its sizes.
  PyObject* conform(Ref result, bool is_unshared) {
    if (frame_.plan.returns.empty()) return result.release();
    for (Py_ssize_t i = 0; i < frame_.plan.count; ++i) {
      PyObject* value = frame_.values()[i];
      const bool is_flag = PyBool_Check(value) || PyUnicode_CheckExact(value) || value == Py_None ||
                           Py_TYPE(value) == torch.dtype;
      if (is_flag) layouts_ = mix(layouts_ + i, PyObject_Hash(value));
    }
    const int exclusive = is_unshared ? 1 : is_exclusive(result.get());
    if (exclusive < 0) return nullptr;
    Ref kind(hash_results(result.get()) ? PyLong_FromUnsignedLongLong(layouts_)
                                        : Py_NewRef(Py_None));
    const int agreed = kind ? PySet_Contains(field(kAgreed), kind.get()) : -1;
    if (agreed < 0) return nullptr;
    if (agreed && exclusive) return result.release();
    // In a list of its own, so that Python can let go of it and see who else holds its memory.
    Ref given(values()), box(Py_BuildValue("[N]", result.release()));
    if (!given || !box) return nullptr;
    return ask_torch("conform_results", frame_.op, given.get(), box.get(),
                     exclusive ? Py_True : Py_False, field(kAgreed), kind.get());
  }

  TorchFrame& frame_;
  const Entry entry_;
  SmallVector<TorchTensor, 8> tensors_;  // One for each buffer of the frame, then the results.
  Py_ssize_t placed_ = 0;                // The tensor whose device is that of the call.
  bool is_mixed_ = false;
  bool stops_autocast_ = false;
  uint64_t layouts_ = 0;
  Ref route_;
};

PyObject* configure_torch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected (support, probes)");
  Torch made{};
  const auto get = [&](const char* name) {
    return PyErr_Occurred() ? nullptr : attribute(args[1], name);
  };
  const auto type = [&](const char* name) { return reinterpret_cast<PyTypeObject*>(get(name)); };
  const auto number = [&](const char* name) -> uint64_t {
    const Ref value(get(name));
    return value ? PyLong_AsUnsignedLongLong(value.get()) : 0;
  };
  const auto find = [&](auto& function, const char* name) {
    const Ref at(PyErr_Occurred() ? nullptr : PyObject_CallMethod(args[1], "address", "s", name));
    function = reinterpret_cast<std::decay_t<decltype(function)>>(at ? PyLong_AsVoidPtr(at.get())
                                                                     : nullptr);
  };
  made.tensor = type("tensor"), made.parameter = type("parameter"), made.dtype = type("dtype");
  made.device = type("device"), made.generator = type("generator");
  made.handler = get("handler");
  made.watchers = get("watchers"), made.autocasting = get("autocasting");
  made.in_backward = get("in_backward"), made.forward_ad = get("forward_ad");
  made.registrations = get("registrations"), made.inference_mode = get("inference_mode");
  made.requires_grad = get("requires_grad");
  find(made.grad_enabled, "grad_mode_is_enabled");
  find(made.set_grad_enabled, "grad_mode_set_enabled");
  find(made.get_data_ptr, "get_data_ptr"), find(made.get_dim, "get_dim");
  find(made.get_sizes, "get_sizes"), find(made.get_strides, "get_strides");
  find(made.get_dtype, "get_dtype"), find(made.get_device_index, "get_device_index");
  made.impl_offset = number("impl_offset"), made.keys_offset = number("keys_offset");
  made.lazy_keys = number("lazy_keys");
  made.counter_offset = number("counter_offset"), made.version_offset = number("version_offset");
  made.storage = get("storage"), made.storage_address = get("storage_address");
  made.storage_users = get("storage_users"), made.empty = get("empty"), made.cpu = get("cpu");
  if (PyErr_Occurred()) return nullptr;
  made.api = dlpack::exchange_of(made.tensor);
  if (!made.api || !made.api->borrow) {
    return PyErr_Format(PyExc_ImportError, "torch.Tensor has no DLPack exchange table");
  }
  made.support = Py_NewRef(args[0]);
  torch = made;
  Py_RETURN_NONE;
}

PyObject* holds_alone(PyObject*, PyObject* box) {
  if (!PyList_CheckExact(box) || PyList_GET_SIZE(box) != 1) {
    return PyErr_Format(PyExc_TypeError, "expected a list of one result");
  }
  const int verdict = is_exclusive(PyList_GET_ITEM(box, 0));
  return verdict < 0 ? nullptr : PyBool_FromLong(verdict);
}

PyMethodDef functions[] = {
    {"configure_torch", as_method(configure_torch), METH_FASTCALL, nullptr},
    {"holds_alone", holds_alone, METH_O, nullptr},
    {},
};

}  // namespace

int is_watched() {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(torch.watchers); ++i) {
    if (const int on = truth(PyObject_CallNoArgs(PyTuple_GET_ITEM(torch.watchers, i)))) return on;
  }
  static PyObject* const name = PyUnicode_InternFromString("_current_level");
  PyObject* level = PyDict_GetItemWithError(torch.forward_ad, name);
  return level ? PyLong_AsLong(level) >= 0 : 1;
}

PyObject* call_torch(PyObject* op, Entry entry, PyObject* const* args, Py_ssize_t nargs,
                     PyObject* kwnames) {
  const Plan* plan = plan_for(op);
  if (!plan) return nullptr;
  int leaves = plan->vararg || plan->varret ? 1 : is_interpreted();
  if (!leaves && entry < Entry::Kernel) leaves = is_watched();
  if (leaves) return leaves < 0 ? nullptr : Py_NewRef(Py_NotImplemented);
  TorchFrame frame(op, *plan);
  if (enter<check_torch>(frame, args, nargs, kwnames) >= 0 || frame.on_cpu) {
    if (PyErr_ExceptionMatches(PyExc_TypeError)) PyErr_Clear();  // Python words it again.
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_NotImplemented);
  }
  return TorchCall(frame, entry).run();
}

bool add_torch_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0 && add_tape_functions(module);
}

}  // namespace opreg
