#include "loop.h"

#include <cstdlib>
#include <new>
#include <vector>

namespace opreg {
namespace {

PyObject* out_keyword;  // ("out",): np.maximum and np.minimum warn of a third positional argument.

struct Operand {
  Py_ssize_t slot;
  bool last_use;  // The slot is emptied once the step has run.
  bool reusable;  // A ufunc may put its result here, if nothing else refers to the array.
};

struct Step {
  PyObject* function;  // Borrowed from Loop::steps.
  size_t first;        // Its operands in Code::operands.
  size_t count;
  Py_ssize_t result;  // -1 if nothing reads it.
};

struct Code {
  std::vector<Step> steps;
  std::vector<Operand> operands;
  Py_ssize_t result = 0;
};

struct Loop {
  PyObject ob_base;
  PyObject* slots;  // A tuple: what each slot holds before the first step.
  PyObject* steps;
  PyObject* translate;
  Code* code;
};

bool read_slot(PyObject* number, Py_ssize_t limit, Py_ssize_t& slot) {
  slot = PyLong_AsSsize_t(number);
  if (slot >= 0 && slot < limit) return true;
  if (!PyErr_Occurred()) PyErr_SetString(PyExc_IndexError, "a step names a slot that is not there");
  return false;
}

bool read_steps(PyObject* steps, Py_ssize_t slots, Code& code) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); ++i) {
    PyObject *function, *arguments, *result, *item = PyTuple_GET_ITEM(steps, i);
    unsigned long reuse;
    if (!PyTuple_Check(item)) {
      PyErr_SetString(PyExc_TypeError, "a step must be a tuple");
      return false;
    }
    if (!PyArg_ParseTuple(item, "OO!Ok", &function, &PyTuple_Type, &arguments, &result, &reuse)) {
      return false;
    }
    Step step{function, code.operands.size(), static_cast<size_t>(PyTuple_GET_SIZE(arguments)), 0};
    if (!read_slot(result, slots, step.result)) return false;
    for (size_t k = 0; k < step.count; ++k, reuse >>= 1) {
      Operand operand{0, false, (reuse & 1) != 0};
      if (!read_slot(PyTuple_GET_ITEM(arguments, k), slots, operand.slot)) return false;
      code.operands.push_back(operand);
    }
    code.steps.push_back(step);
  }
  return true;
}

// Marks the last use of each step's result, so that a run holds no array longer than it must.
void find_last_uses(Py_ssize_t slots, Code& code) {
  std::vector<bool> computed(slots), needed(slots);
  for (const Step& step : code.steps) computed[step.result] = true;
  needed[code.result] = true;
  for (auto step = code.steps.rbegin(); step != code.steps.rend(); ++step) {
    if (!needed[step->result]) step->result = -1;
    for (size_t k = 0; k < step->count; ++k) {
      Operand& operand = code.operands[step->first + k];
      operand.last_use = computed[operand.slot] && !needed[operand.slot];
      operand.reusable = operand.reusable && operand.last_use;
      needed[operand.slot] = true;
    }
  }
}

// The slots of one run. Each holds a reference, or null while it has what the loop began with.
class Frame {
 public:
  explicit Frame(PyObject* initial) : initial_(initial), size_(PyTuple_GET_SIZE(initial)) {
    items_ = static_cast<PyObject**>(PyMem_Calloc(size_, sizeof(PyObject*)));
  }
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() {
    for (Py_ssize_t i = 0; items_ && i < size_; ++i) Py_XDECREF(items_[i]);
    PyMem_Free(items_);
  }

  explicit operator bool() const { return items_ != nullptr; }
  PyObject* get(Py_ssize_t i) const {
    return items_[i] ? items_[i] : PyTuple_GET_ITEM(initial_, i);
  }
  void put(Py_ssize_t i, PyObject* stolen) { Py_XSETREF(items_[i], stolen); }

 private:
  PyObject* initial_;
  Py_ssize_t size_;
  PyObject** items_;
};

// Whether `other`, which broadcasts to `array`, has its axes in the same order in memory.
bool follows_order(PyArrayObject* array, PyArrayObject* other) {
  int rank = PyArray_NDIM(other), extra = PyArray_NDIM(array) - rank;
  if (extra < 0) return false;
  auto step = [](PyArrayObject* a, int axis) {
    return PyArray_DIM(a, axis) > 1 ? std::abs(PyArray_STRIDE(a, axis)) : 0;
  };
  for (int i = 0; i < rank; ++i) {
    for (int j = i + 1; j < rank && step(other, i); ++j) {
      bool turned = step(array, extra + i) < step(array, extra + j);
      if (step(other, j) && turned != (step(other, i) < step(other, j))) return false;
    }
  }
  return true;
}

// Whether a ufunc that writes into `array` gives what it would give in a new one. Views and
// kernels that kept the array hold references, so a count of one means that it is ours alone.
bool can_reuse(PyObject* array, PyObject* const* operands, size_t count) {
  if (Py_REFCNT(array) != 1 || !PyArray_CheckExact(array)) return false;
  if (!PyArray_CHKFLAGS(as_array(array), NPY_ARRAY_OWNDATA | NPY_ARRAY_BEHAVED)) return false;
  // NumPy lays a new result out like its operands, in C order where they disagree, and later
  // kernels may depend on that.
  bool in_c_order = PyArray_IS_C_CONTIGUOUS(as_array(array));
  for (size_t k = 0; k < count; ++k) {
    if (!PyArray_CheckExact(operands[k])) return false;
    if (!in_c_order && !follows_order(as_array(array), as_array(operands[k]))) return false;
  }
  return true;
}

PyObject* run_step(const Step& step, const Operand* operands, Frame& frame) {
  SmallVector<PyObject*, 16> arguments;
  if (!arguments.reserve(step.count + 1)) return nullptr;
  for (size_t k = 0; k < step.count; ++k) arguments.push_reserved(frame.get(operands[k].slot));
  for (size_t k = 0; k < step.count; ++k) {
    if (operands[k].reusable && can_reuse(arguments[k], arguments.begin(), step.count)) {
      arguments.push_reserved(arguments[k]);
      return PyObject_Vectorcall(step.function, arguments.begin(), step.count, out_keyword);
    }
  }
  return PyObject_Vectorcall(step.function, arguments.begin(), step.count, nullptr);
}

OPREG_COLD PyObject* fail(Loop* loop, size_t index) {
  return replace_error([&](PyObject* error) {
    return PyObject_CallFunction(loop->translate, "nO", static_cast<Py_ssize_t>(index), error);
  });
}

PyObject* run(PyObject* self, PyObject* const* inputs, Py_ssize_t count) {
  Loop* loop = reinterpret_cast<Loop*>(self);
  if (count > PyTuple_GET_SIZE(loop->slots)) {
    PyErr_SetString(PyExc_TypeError, "more inputs than slots");
    return nullptr;
  }
  Frame frame(loop->slots);
  if (!frame) return PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < count; ++i) frame.put(i, Py_NewRef(inputs[i]));
  const Code& code = *loop->code;
  for (size_t i = 0; i < code.steps.size(); ++i) {
    const Step& step = code.steps[i];
    const Operand* operands = code.operands.data() + step.first;
    Ref result(run_step(step, operands, frame));
    if (OPREG_UNLIKELY(!result)) return fail(loop, i);
    for (size_t k = 0; k < step.count; ++k) {
      if (operands[k].last_use) frame.put(operands[k].slot, nullptr);
    }
    if (step.result >= 0) frame.put(step.result, result.release());
    if (OPREG_UNLIKELY(PyErr_CheckSignals() < 0)) return nullptr;
  }
  return Py_NewRef(frame.get(code.result));
}

PyObject* make(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *slots, *steps, *result, *translate;
  if (!PyArg_ParseTuple(args, "OOOO", &slots, &steps, &result, &translate)) return nullptr;
  Ref self(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  Loop* loop = reinterpret_cast<Loop*>(self.get());
  loop->translate = Py_NewRef(translate);
  if (!(loop->slots = PySequence_Tuple(slots))) return nullptr;
  if (!(loop->steps = PySequence_Tuple(steps))) return nullptr;
  try {
    loop->code = new Code;
    Py_ssize_t size = PyTuple_GET_SIZE(loop->slots);
    if (!read_slot(result, size, loop->code->result)) return nullptr;
    if (!read_steps(loop->steps, size, *loop->code)) return nullptr;
    find_last_uses(size, *loop->code);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  return self.release();
}

// No tp_clear: like a tuple it never changes, so a cycle through it has a link that can be cut.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Loop* loop = reinterpret_cast<Loop*>(self);
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(loop->slots);
  Py_VISIT(loop->steps);
  Py_VISIT(loop->translate);
  return 0;
}

void destroy(PyObject* self) {
  Loop* loop = reinterpret_cast<Loop*>(self);
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  delete loop->code;
  Py_XDECREF(loop->slots);
  Py_XDECREF(loop->steps);
  Py_XDECREF(loop->translate);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* check_result(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "check_result takes 5 arguments");
  if (PyArray_CheckExact(args[3]) && has_form(as_array(args[3]), args[0], args[1])) Py_RETURN_NONE;
  return PyObject_Vectorcall(args[2], args + 3, 2, nullptr);
}

PyMethodDef functions[] = {
    {"check_result", as_method(check_result), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyMethodDef methods[] = {
    {"run", as_method(run), METH_FASTCALL,
     "Fills the first slots with the inputs, runs every step, and gives the result's slot."},
    {nullptr, nullptr, 0, nullptr},
};

PyType_Slot type_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(make)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_methods, methods},
    {0, nullptr},
};

PyType_Spec spec = {"opreg._C.Loop", sizeof(Loop), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, type_slots};

}  // namespace

bool add_loop_type(PyObject* module) {
  out_keyword = Py_BuildValue("(N)", PyUnicode_InternFromString("out"));
  Ref type(out_keyword ? PyType_FromSpec(&spec) : nullptr);
  return type && PyModule_AddObjectRef(module, "Loop", type.get()) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
