// The C++17 layer over opreg's C ABI. It is all in headers, so a plug-in links nothing.
//
//   void twice(opreg::Tensor x, opreg::Tensor out) {  // Fresh results follow the arguments.
//     for (int64_t i = 0; i < x.numel(); ++i) out.data<float>()[i] = 2 * x.data<float>()[i];
//   }
//   OPREG_PLUGIN(m) {
//     m.def("mylib::twice(Tensor x) -> Tensor");
//     m.impl_abstract("mylib::twice", "empty_like(x)");
//     m.impl("mylib::twice", "CPU", twice);
//   }
#pragma once

#include <forward_list>

#include "detail/binding.hpp"

// Throws std::invalid_argument, a ValueError in Python. The message is built only on failure.
#define OPREG_CHECK(condition, message)                     \
  do {                                                      \
    if (!(condition)) throw std::invalid_argument(message); \
  } while (false)

namespace opreg {

// Collects a plug-in's entries. `flags` are the OPREG_OVERRIDE family of opreg.h, joined by `|`.
class Module {
 public:
  // The place of the call whose default argument this is.
  struct Here {
    Here(const char* file_ = __builtin_FILE(), int line_ = __builtin_LINE())
        : file(file_), line(line_) {}
    const char* file;
    int line;
  };

  // An exception from `fill` makes the plug-in fail to load, with its message.
  explicit Module(void (*fill)(Module&)) {
    try {
      fill(*this);
    } catch (const std::exception& error) {
      plugin_.error = keep(error.what());
    } catch (...) {
      plugin_.error = "it threw something that is no std::exception";
    }
    plugin_.entry_count = static_cast<uint32_t>(entries_.size());
    plugin_.entries = entries_.data();
  }
  Module(const Module&) = delete;

  void def(std::string_view schema, uint32_t flags = 0, Here here = {}) {
    add(OPREG_ENTRY_DEFINE, flags, "", schema, here);
  }

  // `results` is an expression in the op's arguments, such as "empty_like(x)".
  void impl_abstract(std::string_view op, std::string_view results, uint32_t flags = 0,
                     Here here = {}) {
    add(OPREG_ENTRY_ABSTRACT, flags, op, results, here);
  }

  // `function` is a function or a lambda. It takes the op's arguments, then its fresh results.
  template <typename F, typename Scope = detail::DefaultScope>
  void impl(std::string_view op, std::string_view key, F function, uint32_t flags = 0,
            Here here = {}) {
    add_kernel<Scope>(op, key, std::move(function), flags, here);
  }

  // Picks the kernel where the C library has a function of the same name: `round`, `select`, `erf`.
  template <typename R, typename... Ps, typename Scope = detail::DefaultScope>
  void impl(std::string_view op, std::string_view key, R (*function)(Tensor, Ps...),
            uint32_t flags = 0, Here here = {}) {
    add_kernel<Scope>(op, key, function, flags, here);
  }

  const OpregPlugin* plugin() const { return &plugin_; }

 private:
  const char* keep(std::string_view text) { return texts_.emplace_front(text).c_str(); }

  OpregEntry& add(uint32_t kind, uint32_t flags, std::string_view op, std::string_view text,
                  Here here) {
    const char* location = keep(here.file + (":" + std::to_string(here.line)));
    return entries_.emplace_back(
        OpregEntry{kind, flags, keep(op), keep(text), nullptr, nullptr, nullptr, location});
  }

  template <typename Scope, typename F>
  void add_kernel(std::string_view op, std::string_view key, F function, uint32_t flags,
                  Here here) {
    using Signature = decltype(detail::signature_of(function));
    OpregEntry& entry = add(OPREG_ENTRY_KERNEL, flags, op, key, here);
    entry.kernel = Signature::template kernel<F, Scope>;
    entry.context = new F(std::move(function));
    entry.signature = keep(Signature::text());
  }

  std::forward_list<std::string> texts_;
  std::vector<OpregEntry> entries_;
  OpregPlugin plugin_{
      sizeof(OpregPlugin), OPREG_ABI_MINOR, sizeof(OpregEntry), 0, nullptr, nullptr};
};

}  // namespace opreg

// Opens the body of a function that fills in the opreg::Module `m`. Once in a plug-in. The module
// is never destroyed, as a kernel may still be running when the process exits.
#define OPREG_PLUGIN(m)                                                       \
  static void opreg_fill_module(::opreg::Module&);                            \
  extern "C" const OpregPlugin* opreg_plugin_v1(void) {                       \
    static const auto* opreg_module = new ::opreg::Module(opreg_fill_module); \
    return opreg_module->plugin();                                            \
  }                                                                           \
  static void opreg_fill_module([[maybe_unused]] ::opreg::Module& m)
