// A hook in Python would be called for each of the many frames that opreg runs for one op. This one
// asks Python about each code object and each C function once, and remembers the answer.

#include "profile.h"

#include "array_classes.h"
#include "config.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <map>
#include <vector>

namespace opreg {
namespace {

// What `on_code` answers. `Interest` in opreg/_pystate/watch.py says what each means.
constexpr long kNone = 0, kCalls = 1, kFrames = 2, kMuted = 3, kIdle = 4;

bool is_opreg(PyObject* globals) {
  static PyObject* const key = PyUnicode_InternFromString("__name__");
  PyObject* name = PyDict_GetItem(globals, key);
  if (!name || !PyUnicode_Check(name) || !PyUnicode_IS_ASCII(name)) return false;
  return std::strncmp(static_cast<const char*>(PyUnicode_DATA(name)), "opreg.", 6) == 0;
}

struct Profiler {
  PyObject *on_code, *on_frame, *on_call, *on_question;
  // The hook that was there before, which goes on getting every event.
  Py_tracefunc outer;
  Ref outer_object;
  std::map<std::pair<void*, void*>, long> codes{};  // By code and globals.
  std::map<PyMethodDef*, bool> functions{};         // Whether `on_call` wants each of its calls.
  std::vector<Ref> alive{};                         // So that no address above is used again.
  PyFrameObject* muted = nullptr;
  bool collecting = false;  // Finalizers and weak references' callbacks are running.

  // -1 for an error.
  long interest_in(PyFrameObject* frame, bool anew = false) {
    Ref globals(PyFrame_GetGlobals(frame));
    if (is_opreg(globals.get())) return kNone;
    Ref code(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const std::pair<void*, void*> key(code.get(), globals.get());
    if (auto found = codes.find(key); found != codes.end() && !anew) return found->second;
    Ref answer(PyObject_CallOneArg(on_code, reinterpret_cast<PyObject*>(frame)));
    if (!answer) return -1;
    if (!anew) {
      alive.push_back(std::move(code));
      alive.push_back(std::move(globals));
    }
    return codes[key] = PyLong_AsLong(answer.get());
  }

  bool report(PyFrameObject* frame, PyObject* result) {
    return Ref(PyObject_CallFunctionObjArgs(on_frame, frame, result ? result : Py_None, nullptr))
        .get();
  }

  // Asks again about idle code that watched code has called.
  long wake(PyFrameObject* frame) {
    Ref back(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    const long callers = back ? interest_in(reinterpret_cast<PyFrameObject*>(back.get())) : kNone;
    if (callers != kCalls && callers != kFrames) return callers < 0 ? callers : kIdle;
    return interest_in(frame, true);
  }

  bool call(PyFrameObject* frame, PyObject* function) {
    if (!PyCFunction_Check(function)) return true;
    PyMethodDef* definition = reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
    const auto found = functions.find(definition);
    if (found != functions.end() && !found->second) return true;
    Ref answer(PyObject_CallFunctionObjArgs(on_call, frame, function, nullptr));
    if (answer) functions[definition] = answer.get() == Py_True;
    return answer.get();
  }

  bool event(PyFrameObject* frame, int what, PyObject* argument) {
    if (collecting) return true;
    if (muted) {
      if (what != PyTrace_RETURN || frame != muted) return true;
      muted = nullptr;
      return report(frame, argument);
    }
    if (what != PyTrace_CALL && what != PyTrace_RETURN && what != PyTrace_C_CALL) return true;
    long interest = interest_in(frame);
    if (interest == kIdle && what == PyTrace_CALL) interest = wake(frame);
    if (interest <= kNone || interest == kIdle) return interest >= kNone;
    if (what == PyTrace_C_CALL) return call(frame, argument);
    if (interest == kMuted && what == PyTrace_CALL) muted = frame;
    return interest != kFrames || report(frame, argument);
  }
};

thread_local Profiler* current = nullptr;

int hook(PyObject*, PyFrameObject* frame, int what, PyObject* argument) {
  Profiler* self = current;
  if (!self) return 0;
  if (self->outer && self->outer(self->outer_object.get(), frame, what, argument) < 0) return -1;
  return self->event(frame, what, argument) ? 0 : -1;
}

// `type`, `isinstance` and `id` go by the object itself, so they can tell a stand-in from the real
// value, and no hook gets their arguments. While a hook of ours is set in any thread, their calls
// pass through `ask`. Python takes its shortcuts for them only where no hook is set.
struct Question {
  Py_ssize_t count;  // Of its arguments.
  vectorcallfunc* slot;
  vectorcallfunc own;
};

std::array<Question, 3> questions;
constexpr size_t kId = 2;  // It tells the copy of a container too.
int hooks_set = 0;

bool may_stand_in(PyObject* value) {
  PyTypeObject* type = Py_TYPE(value);
  return type == config.tensor_type || type == config.sym_int || type == config.sym_bool ||
         type == config.sym_float || has_array_class(value);
}

bool is_watched() {
  if (!current || current->muted || current->collecting) return false;
  return !runs_opreg() && !PyThreadState_Get()->tracing;
}

template <size_t at>
PyObject* ask(PyObject* function, PyObject* const* args, size_t nargsf, PyObject* names) {
  const Question& question = questions[at];
  const bool fits = PyVectorcall_NARGS(nargsf) == question.count;
  if (fits && (at == kId || may_stand_in(args[0])) && is_watched()) {
    PyThreadState* thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    Ref answer(PyObject_CallFunctionObjArgs(current->on_question, PyEval_GetFrame(), function,
                                            args[0], question.count > 1 ? args[1] : nullptr,
                                            nullptr));
    PyThreadState_LeaveTracing(thread);
    if (answer.get() != Py_None) return answer.release();
  }
  return question.own(function, args, nargsf, names);
}

void intercept_questions(bool intercepts) {
  constexpr vectorcallfunc ours[] = {ask<0>, ask<1>, ask<2>};
  for (size_t i = 0; i < questions.size(); ++i) {
    *questions[i].slot = intercepts ? ours[i] : questions[i].own;
  }
}

bool find_questions() {
  Ref builtins(PyImport_ImportModule("builtins"));
  const std::pair<const char*, Py_ssize_t> names[] = {{"type", 1}, {"isinstance", 2}, {"id", 1}};
  for (size_t i = 0; i < questions.size(); ++i) {
    PyObject* function = builtins ? attribute(builtins.get(), names[i].first) : nullptr;
    if (!function) return false;
    if (!PyType_HasFeature(Py_TYPE(function), Py_TPFLAGS_HAVE_VECTORCALL)) {
      return PyErr_Format(PyExc_ImportError, "builtins.%s has been replaced", names[i].first);
    }
    auto* slot = reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(function) +
                                                   Py_TYPE(function)->tp_vectorcall_offset);
    questions[i] = {names[i].second, slot, *slot};
  }
  return true;
}

// In C++, so that no Ctrl-C can come between setting the hook and taking it off.
PyObject* profiled(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 6 || !PyTuple_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "profiled takes a function, a tuple and four callbacks");
  }
  PyThreadState* thread = PyThreadState_Get();
  const Py_tracefunc before = thread->c_profilefunc;
  Ref before_object = Ref::borrow(thread->c_profileobj);
  Profiler* const enclosing = current;
  const bool is_nested = before == hook && enclosing;
  Profiler profiler{args[2],
                    args[3],
                    args[4],
                    args[5],
                    is_nested ? enclosing->outer : before,
                    Ref::borrow(before_object.get())};
  if (before == hook && !enclosing) profiler.outer = nullptr;
  current = &profiler;
  if (before != hook) PyEval_SetProfile(hook, before_object.get());
  // Python calls no hook under `unwatched`, nor at a debugger's prompt.
  const int pauses = thread->tracing;
  for (int i = 0; i < pauses; ++i) PyThreadState_LeaveTracing(thread);
  if (hooks_set++ == 0) intercept_questions(true);
  Ref result(PyObject_Call(args[0], args[1], nullptr));
  if (--hooks_set == 0) intercept_questions(false);
  for (int i = 0; i < pauses; ++i) PyThreadState_EnterTracing(thread);
  current = enclosing;
  const bool saw_all = thread->c_profilefunc == hook;
  if (saw_all && before != hook) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyEval_SetProfile(before, before_object.get());
    PyErr_Restore(type, value, traceback);
  }
  return result ? PyTuple_Pack(2, result.get(), saw_all ? Py_True : Py_False) : nullptr;
}

PyObject* note_collection(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (current && count && PyUnicode_Check(args[0])) {
    current->collecting = PyUnicode_CompareWithASCIIString(args[0], "start") == 0;
  }
  Py_RETURN_NONE;
}

// Whether opreg can take this operand apart with no call of the user's code.
bool is_inert(PyObject* value, int depth) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == config.tensor_type || type == config.sym_int || type == config.sym_float) return true;
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    PyObject** items = PySequence_Fast_ITEMS(value);
    return depth && std::all_of(items, items + PySequence_Fast_GET_SIZE(value),
                                [=](PyObject* item) { return is_inert(item, depth - 1); });
  }
  if (PyDict_CheckExact(value)) {
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) {
      if (!depth || !is_inert(item, depth - 1)) return false;
    }
    return true;
  }
  if (PySlice_Check(value)) {
    auto* slice = reinterpret_cast<PySliceObject*>(value);
    return depth && is_inert(slice->start, 0) && is_inert(slice->stop, 0) &&
           is_inert(slice->step, 0);
  }
  if (PyArray_CheckExact(value)) return !PyDataType_REFCHK(PyArray_DESCR(as_array(value)));
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) ||
         PyUnicode_CheckExact(value) || value == Py_None || value == Py_Ellipsis ||
         PyArray_CheckAnyScalarExact(value) || PyArray_DescrCheck(value) ||
         std::strcmp(type->tp_name, "numpy.ufunc") == 0;
}

bool has_modes() {
  static PyObject* const name = PyUnicode_InternFromString("has_modes");
  PyObject* context = nullptr;
  if (PyContextVar_Get(config.context_var, nullptr, &context) < 0) return PyErr_Clear(), true;
  Ref held(context);
  PyObject* top = PyTuple_GET_ITEM(context, 0);
  if (top == Py_None) return false;
  Ref answer(PyObject_GetAttr(top, name));
  return answer ? answer.get() == Py_True : (PyErr_Clear(), true);
}

// Under any hook Python runs at half its speed, so the hook pauses for the ops that it can.
PyObject* call_unwatched(PyObject* const* operands, Py_ssize_t count, PyObject* fn,
                         PyObject* const* args, size_t nargsf, PyObject* names) {
  PyThreadState* thread = PyThreadState_Get();
  const bool pauses =
      thread->c_profilefunc == hook && !thread->tracing && !thread->c_tracefunc && current &&
      !current->outer && !has_modes() &&
      std::all_of(operands, operands + count, [](PyObject* each) { return is_inert(each, 4); });
  if (!pauses) return PyObject_Vectorcall(fn, args, nargsf, names);
  PyThreadState_EnterTracing(thread);
  PyObject* result = PyObject_Vectorcall(fn, args, nargsf, names);
  PyThreadState_LeaveTracing(thread);
  return result;
}

PyObject* unwatched(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "unwatched(operands, fn, *args)");
  return call_unwatched(args, 1, args[1], args + 2, count - 2, nullptr);
}

// The same around a method, so that not even its own frame is reported. It lives as its class does.
struct Method {
  PyObject ob_base;
  vectorcallfunc call;
  PyObject* fn;
};

PyObject* call_method(PyObject* self, PyObject* const* args, size_t nargsf, PyObject* names) {
  const Py_ssize_t count = PyVectorcall_NARGS(nargsf) + (names ? PyTuple_GET_SIZE(names) : 0);
  return call_unwatched(args, count, reinterpret_cast<Method*>(self)->fn, args, nargsf, names);
}

PyObject* make_method(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* fn;
  if (!PyArg_ParseTuple(args, "O", &fn)) return nullptr;
  auto* self = reinterpret_cast<Method*>(type->tp_alloc(type, 0));
  if (self) self->call = call_method, self->fn = Py_NewRef(fn);
  return reinterpret_cast<PyObject*>(self);
}

PyObject* bind_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyMemberDef method_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, call), READONLY, nullptr},
    {"__wrapped__", T_OBJECT, offsetof(Method, fn), READONLY, nullptr},
    {nullptr, 0, 0, 0, nullptr},
};

PyType_Slot method_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(make_method)},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(bind_method)},
    {Py_tp_members, method_members},
    {0, nullptr},
};

PyType_Spec method_spec = {"opreg._C.unwatched_method", sizeof(Method), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                               Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE,
                           method_slots};

// opreg's own code names `np.ndarray` all the time, and must not pay for a property in Python.
PyObject* for_others(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "for_others(own, read, holder)");
  return runs_opreg() ? Py_NewRef(args[0]) : PyObject_CallOneArg(args[1], args[2]);
}

PyMethodDef functions[] = {
    {"note_collection", as_method(note_collection), METH_FASTCALL, nullptr},
    {"for_others", as_method(for_others), METH_FASTCALL, nullptr},
    {"unwatched", as_method(unwatched), METH_FASTCALL, nullptr},
    {"profiled", as_method(profiled), METH_FASTCALL, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

bool runs_opreg() {
  PyObject* globals = PyEval_GetGlobals();
  return !globals || is_opreg(globals);
}

bool add_profile_functions(PyObject* module) {
  Ref type(PyType_FromSpec(&method_spec));
  return type && find_questions() &&
         PyModule_AddObjectRef(module, "unwatched_method", type.get()) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace opreg
