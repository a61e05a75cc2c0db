// Turns a C++ function into an OpregKernel. Include <opreg/opreg.hpp> instead of this file.
#pragma once

#include <limits>
#include <new>
#include <optional>
#include <string_view>
#include <tuple>

#include "values.hpp"

namespace opreg::detail {

// How a parameter of type T is read, and its name in an entry's signature. The host holds that
// signature against the schema before any call, so `read` need not look at tags.
template <typename T, typename = void>
struct Parameter {
  static_assert(never<T>, "a kernel cannot take this type: see the table in docs/abi.md");
};

#define OPREG_PARAMETER(Type, text, expression)                                   \
  template <>                                                                     \
  struct Parameter<Type> {                                                        \
    static std::string name() { return text; }                                    \
    static Type read([[maybe_unused]] OpregCall* call, const OpregValue& value) { \
      return expression;                                                          \
    }                                                                             \
  }
OPREG_PARAMETER(Tensor, "Tensor", Tensor(call, value.as.tensor));
OPREG_PARAMETER(bool, "bool", value.as.integer != 0);
OPREG_PARAMETER(double, "float", value.as.real);
OPREG_PARAMETER(float, "float", static_cast<float>(value.as.real));
OPREG_PARAMETER(Scalar, "Scalar", Scalar(value));
OPREG_PARAMETER(DType, "ScalarType", value.as.dtype);
OPREG_PARAMETER(Device, "Device", value.as.device);
OPREG_PARAMETER(Generator, "Generator", Generator(value.as.generator));
OPREG_PARAMETER(const char*, "str", value.as.string);
OPREG_PARAMETER(std::string, "str", std::string(value.as.string, value.length));
OPREG_PARAMETER(std::string_view, "str", std::string_view(value.as.string, value.length));
#undef OPREG_PARAMETER

template <typename T>
struct Parameter<T, std::enable_if_t<std::is_integral_v<T>>> {
  static std::string name() { return "int"; }
  static T read(OpregCall*, const OpregValue& value) {
    const int64_t wide = value.as.integer;
    if (static_cast<int64_t>(static_cast<T>(wide)) != wide || (wide < 0 && std::is_unsigned_v<T>)) {
      throw std::invalid_argument(std::to_string(wide) + " does not fit the kernel's " +
                                  dtype_of<T>().name() + " parameter");
    }
    return static_cast<T>(wide);
  }
};

template <typename T>
struct Parameter<T, std::enable_if_t<is_complex<T>>> {
  static std::string name() { return "complex"; }
  static T read(OpregCall*, const OpregValue& value) { return Scalar(value).to<T>(); }
};

template <typename T>
struct Parameter<std::optional<T>> {
  static std::string name() { return Parameter<T>::name() + "?"; }
  static std::optional<T> read(OpregCall* call, const OpregValue& value) {
    if (value.tag == OPREG_NONE) return std::nullopt;
    return Parameter<T>::read(call, value);
  }
};

template <typename T>
struct Parameter<std::vector<T>> {
  static std::string name() { return Parameter<T>::name() + "[]"; }
  static std::vector<T> read(OpregCall* call, const OpregValue& value) {
    std::vector<T> items;
    items.reserve(value.length);
    for (uint32_t i = 0; i < value.length; ++i) {
      items.push_back(Parameter<T>::read(call, value.as.items[i]));
    }
    return items;
  }
};

template <typename... Ts>
struct Parameter<std::tuple<Ts...>> {
  static std::string name() {
    std::string names;
    ((names += (names.empty() ? "" : ", ") + Parameter<Ts>::name()), ...);
    return "(" + names + ")";
  }
  static std::tuple<Ts...> read(OpregCall* call, const OpregValue& value) {
    return read_items(call, value.as.items, std::index_sequence_for<Ts...>());
  }
  template <size_t... I>
  static std::tuple<Ts...> read_items(OpregCall* call, const OpregValue* items,
                                      std::index_sequence<I...>) {
    return std::tuple<Ts...>(Parameter<Ts>::read(call, items[I])...);
  }
};

// A number that the kernel returns, or sets through a reference.
template <typename T>
class Result {
  static_assert(std::is_arithmetic_v<T>,
                "a kernel returns void or a number: a fresh Tensor is a further parameter");

 public:
  static std::string name() { return Parameter<T>::name() + "&"; }
  explicit Result(const OpregValue& value) : slot_(value.as.result) {}
  Result(const Result&) = delete;
  ~Result() {
    if constexpr (std::is_floating_point_v<T>) {
      slot_->as.real = number_;
    } else {
      slot_->as.integer = static_cast<int64_t>(number_);
    }
  }
  operator T&() { return number_; }

 private:
  OpregValue* slot_;
  T number_{};
};

template <typename P>
constexpr bool is_stream = std::is_same_v<std::decay_t<P>, Stream>;

template <typename P>
constexpr bool is_result =
    std::is_same_v<P, std::decay_t<P>&> && std::is_arithmetic_v<std::decay_t<P>>;

// Lets a temporary bind to `Tensor&` as well as to `Tensor` and `const Tensor&`.
template <typename P>
struct Held {
  std::decay_t<P> value;
  P&& get() { return static_cast<P&&>(value); }
};

template <typename P>
struct HeldResult {
  Result<std::decay_t<P>> value;
  P get() { return value; }
};

template <typename P>
auto hold([[maybe_unused]] OpregCall* call, [[maybe_unused]] const OpregValue* value) {
  using T = std::decay_t<P>;
  if constexpr (is_stream<P>) {
    return Held<P>{{call->stream, call->device}};
  } else if constexpr (is_result<P>) {
    return HeldResult<P>{Result<T>(*value)};
  } else {
    return Held<P>{Parameter<T>::read(call, *value)};
  }
}

template <typename P>
void add_name([[maybe_unused]] std::string& names) {
  if constexpr (!is_stream<P>) {
    using T = std::decay_t<P>;
    names += names.empty() ? "" : "; ";
    names += std::conditional_t<is_result<P>, Result<T>, Parameter<T>>::name();
  }
}

template <typename R, typename... Ps>
struct Signature {
  static std::string text() {
    std::string names;
    (add_name<Ps>(names), ...);
    if constexpr (!std::is_void_v<R>) names += (names.empty() ? "" : "; ") + Result<R>::name();
    return names;
  }

  // The place of a parameter's value: a Stream has none.
  static constexpr size_t place(size_t parameter) {
    constexpr bool skipped[] = {is_stream<Ps>..., false};
    size_t count = 0;
    for (size_t i = 0; i != parameter; ++i) count += !skipped[i];
    return count;
  }

  template <typename F, size_t... I>
  static void apply(F& function, [[maybe_unused]] OpregCall* call,
                    [[maybe_unused]] const OpregValue* values, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<R>) {
      function(hold<Ps>(call, values + place(I)).get()...);
    } else {
      Result<R> result(values[place(sizeof...(Ps))]);
      static_cast<R&>(result) = function(hold<Ps>(call, values + place(I)).get()...);
    }
  }

  template <typename F, typename Scope>
  static int kernel(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
    try {
      if (static_cast<size_t>(count) != place(sizeof...(Ps)) + !std::is_void_v<R>) {
        throw TypeError("the kernel takes (" + text() + "), but got another number of values");
      }
      Scope scope(call->device);
      apply(*static_cast<F*>(context), call, values, std::index_sequence_for<Ps...>());
      scope.check();
      return 0;
    } catch (const HostError&) {
      return 1;
    } catch (const TypeError& error) {
      return call->fail(call, OPREG_TYPE_ERROR, error.what());
    } catch (const std::invalid_argument& error) {
      return call->fail(call, OPREG_VALUE_ERROR, error.what());
    } catch (const std::domain_error& error) {
      return call->fail(call, OPREG_VALUE_ERROR, error.what());
    } catch (const std::out_of_range& error) {
      return call->fail(call, OPREG_INDEX_ERROR, error.what());
    } catch (const std::bad_alloc& error) {
      return call->fail(call, OPREG_MEMORY_ERROR, error.what());
    } catch (const std::exception& error) {
      return call->fail(call, OPREG_RUNTIME_ERROR, error.what());
    } catch (...) {
      return call->fail(call, OPREG_RUNTIME_ERROR, "it threw something that is no std::exception");
    }
  }
};

template <typename R, typename... Ps>
Signature<R, Ps...> signature_of(R (*)(Ps...));
template <typename R, typename C, typename... Ps>
Signature<R, Ps...> signature_of(R (C::*)(Ps...) const);
template <typename R, typename C, typename... Ps>
Signature<R, Ps...> signature_of(R (C::*)(Ps...));
template <typename F>
auto signature_of(const F&) -> decltype(signature_of(&F::operator()));

// What surrounds each call of a kernel. A file that nvcc compiles gets the second kind.
struct PlainScope {
  explicit PlainScope(Device) {}
  void check() {}
};

#ifdef __CUDACC__
// Makes the tensors' GPU current, and turns a launch that failed into an error.
class CudaScope {
 public:
  explicit CudaScope(Device device) : wanted_(device.type == OPREG_DEVICE_CPU ? -1 : device.index) {
    if (wanted_ < 0) return;
    require(cudaGetDevice(&previous_));
    if (previous_ != wanted_) require(cudaSetDevice(wanted_));
    cudaGetLastError();  // Left by an earlier call that threw.
  }
  ~CudaScope() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }
  void check() {
    if (wanted_ >= 0) require(cudaGetLastError());
  }

 private:
  static void require(cudaError_t status) {
    if (status == cudaSuccess) return;
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }

  int wanted_;
  int previous_ = -1;
};
using DefaultScope = CudaScope;
#else
using DefaultScope = PlainScope;
#endif

}  // namespace opreg::detail
