// One plug-in for most tests of native calls, so that it is compiled once.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <complex>
#include <opreg/opreg.hpp>
#include <thread>

using opreg::Tensor;
using std::optional, std::vector;

// As in the manual.
void axpy(opreg::Tensor y, opreg::Tensor x, double a) {
  for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] += a * x.data<float>()[i];
}

// The C library has this name too.
int64_t index(Tensor x) noexcept { return x.ndim(); }

namespace {

// An error's message is the one way for text to come back.
[[noreturn]] void say(const std::string& text) { throw std::runtime_error("<" + text + ">"); }

std::string join(const vector<int64_t>& numbers) {
  std::string text;
  for (int64_t number : numbers) text += (text.empty() ? "" : " ") + std::to_string(number);
  return "[" + text + "]";
}

void look(opreg::Stream stream, const Tensor& x) {
  const OpregTensor& raw = x.raw();
  say(x.dtype().name() + " " + join(x.shape()) + " " + join({raw.strides, raw.strides + raw.ndim}) +
      (x.is_contiguous() ? " C" : " strided") + " on " + join({x.device().type, x.device().index}) +
      " stream " + std::to_string(reinterpret_cast<uintptr_t>(stream.handle)));
}

int64_t address(Tensor x) { return reinterpret_cast<intptr_t>(x.bytes()); }

void duplicate(Tensor x, Tensor out) {
  if (x.numel()) std::memcpy(out.bytes(), x.bytes(), x.numel() * x.dtype().itemsize());
}

void convert(Tensor x, opreg::DType dtype, Tensor out) {
  opreg::dispatch<float, opreg::Float16, opreg::BFloat16>(x.dtype(), [&](auto from) {
    opreg::dispatch<float, opreg::Float16, opreg::BFloat16>(dtype, [&](auto to) {
      const auto* in = x.data<decltype(from)>();
      for (int64_t i = 0; i < x.numel(); ++i) out.data<decltype(to)>()[i] = float(in[i]);
    });
  });
}

void values(int64_t a, double b, bool c, std::string_view d, opreg::DType e, opreg::Device f,
            std::complex<double> g, optional<int64_t> h, const vector<vector<int64_t>>& i,
            std::tuple<int, std::string> j, const char* k) {
  std::string nested;
  for (const auto& row : i) nested += join(row);
  say(join({a, int64_t(b * 10), c, int64_t(d.size()), f.type, f.index, int64_t(g.real()),
            int64_t(g.imag()), h.value_or(-1), std::get<0>(j)}) +
      " " + e.name() + " " + nested + " " + std::get<1>(j) + " " + k);
}

void scalar(opreg::Scalar x, int64_t& kind, double& real) {
  kind = x.is_bool() + 2 * x.is_int() + 3 * x.is_float() + 4 * x.is_complex();
  real = x.is_complex() ? x.to<std::complex<double>>().imag() : x.to<double>();
}

void bump_all(vector<optional<Tensor>> xs, optional<Tensor> by) {
  for (const optional<Tensor>& x : xs) {
    for (int64_t i = 0; x && i < x->numel(); ++i)
      x->data<double>()[i] += by ? *by->data<double>() : 1;
  }
}

void mixed(Tensor counter, Tensor x, bool extra, vector<Tensor> rows, optional<Tensor> negated,
           double& sum) {
  ++*counter.data<int64_t>();
  const double* in = x.data<double>();
  for (size_t r = 0; r < rows.size(); ++r) {
    std::copy_n(in + r * rows[r].numel(), rows[r].numel(), rows[r].data<double>());
  }
  for (int64_t i = 0; i < x.numel(); ++i) {
    sum += in[i];
    if (extra) negated->data<double>()[i] = -in[i];
  }
}

void positives(Tensor counter, Tensor x, Tensor out) {
  ++*counter.data<int64_t>();
  const double *first = x.data<double>(), *last = first + x.numel();
  const auto positive = [](double value) { return value > 0; };
  out.allocate({std::count_if(first, last, positive)});
  std::copy_if(first, last, out.data<double>(), positive);
}

void misallocate(Tensor x, std::string how, vector<int64_t> shape, Tensor& out) {
  if (how == "early") out.data<double>();
  if (how == "argument") x.allocate(shape);
  if (how != "never") out.allocate(shape);
  if (how == "twice") out.allocate(shape);
}

void fail(Tensor x, std::string how) {
  ++*x.data<int64_t>();
  OPREG_CHECK(how != "check", "the check " + how);
  if (how == "type") throw opreg::TypeError("a type");
  if (how == "range") throw std::out_of_range("a range");
  if (how == "memory") throw std::bad_alloc();
  if (how == "bytes") throw std::runtime_error("caf\xc3\xa9 \xff");
  if (how == "axis") x.size(5);
  if (how == "int") throw 3;
}

// Whether another thread sets flags[1] within the time, once it has seen flags[0].
bool meet(Tensor flags, double seconds) {
  auto* flag = reinterpret_cast<std::atomic<int32_t>*>(flags.data<int32_t>());
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  flag[0] = 1;
  while (!flag[1] && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  flag[0] = 0;
  return flag[1].exchange(0);
}

void draw(opreg::Generator a, opreg::Generator b, double& first, double& second) {
  first = a.random();
  second = b.random();
}

}  // namespace

OPREG_PLUGIN(m) {
  const auto add = [&](const std::string& schema, auto kernel, const char* results = nullptr,
                       uint32_t flags = 0) {
    const std::string name = "probe::" + schema.substr(0, schema.find('('));
    m.def("probe::" + schema);
    for (const char* key : {"CPU", "CUDA", "probed"}) m.impl(name, key, kernel, flags);
    if (results) m.impl_abstract(name, results);
  };
  add("axpy(Tensor(a!) y, Tensor x, float a) -> ()", axpy);
  add("axpy.returning(Tensor(a!) y, Tensor x, *, float a=1) -> Tensor(a!)", axpy);
  m.def("probe::rank(Tensor x) -> int");
  m.impl("probe::rank", "CPU", index);
  add("look(Tensor x) -> ()", look);
  add("look_strided(Tensor x) -> ()", look, nullptr, OPREG_STRIDED);
  add("address(Tensor x) -> int", address);
  add("address_strided(Tensor x) -> int", address, nullptr, OPREG_STRIDED);
  add("clone(Tensor x) -> Tensor", duplicate, "empty_like(x)");
  add("unshaped(Tensor x) -> Tensor", duplicate);
  add("keyed(Tensor x, Scalar a, str b, int[] c, Tensor? d) -> Tensor",
      [](Tensor, opreg::Scalar, std::string, vector<int>, optional<Tensor>, Tensor) {});
  add("convert(Tensor x, ScalarType dtype) -> Tensor", convert, "empty_like(x, dtype)");
  add("values(int a, float b, bool c, str d, ScalarType e, Device f, complex g, int? h, int[][] i, "
      "(int, str) j, *, MemoryFormat k=contiguous_format) -> ()",
      values);
  add("scalar(Scalar x) -> (int, float)", scalar);
  add("narrow(int x) -> int", [](uint8_t x) { return x; });
  add("bump_all(Tensor(a!)?[] xs, Tensor? by=None) -> ()", bump_all);
  add("mixed(Tensor(a!) counter, Tensor x, bool extra) -> (Tensor[], Tensor(a!), Tensor?, float)",
      mixed,
      "[empty(x.shape[1:], x.dtype) for i in range(len(x))], counter, "
      "empty_like(x) if extra else None, 0.0");
  add("positives(Tensor(a!) counter, Tensor x) -> Tensor", positives,
      "empty(dynamic_size(max=x.size), float64)");
  add("misallocate(Tensor x, str how, int[] shape) -> Tensor", misallocate,
      "empty((dynamic_size(), 2), x.dtype)");
  add(
      "iota(SymInt n, Device? device=None) -> Tensor",
      [step = 2](int64_t n, optional<opreg::Device>, Tensor out) {
        for (int64_t i = 0; i < n; ++i) out.data<int64_t>()[i] = step * i;
      },
      "empty(n, int64)");
  add("fail(Tensor(a!) x, str how) -> ()", fail);
  add("meet(Tensor(a!) flags, float seconds) -> bool", meet);
  add("meet_flagged(Tensor(a!) flags, float seconds) -> bool", meet, nullptr, OPREG_RELEASE_GIL);
  add("draw(Generator a, Generator b) -> (float, float)", draw);
}
