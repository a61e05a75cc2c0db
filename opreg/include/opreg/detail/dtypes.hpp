// Errors, dtypes and their C++ types. Include <opreg/opreg.hpp> instead of this file.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "../opreg.h"

#ifdef __CUDACC__
#define OPREG_HOST_DEVICE __host__ __device__
#else
#define OPREG_HOST_DEVICE
#endif

struct __half;  // CUDA's.
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace opreg {

// Python sees a TypeError. std::invalid_argument gives a ValueError, std::out_of_range an
// IndexError, std::bad_alloc a MemoryError, and anything else a RuntimeError.
struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct DType : OpregDType {
  constexpr DType(OpregDType raw) : OpregDType(raw) {}
  constexpr DType(uint8_t code_, uint8_t bits_) : OpregDType{code_, bits_, 1} {}

  constexpr int64_t itemsize() const { return (bits * lanes + 7) / 8; }
  friend constexpr bool operator==(DType a, DType b) {
    return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
  }
  friend constexpr bool operator!=(DType a, DType b) { return !(a == b); }

  // As NumPy and ml_dtypes spell it.
  std::string name() const {
    const char* const wide[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
    const char* const narrow[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                  "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
    const std::string vector = lanes == 1 ? "" : "x" + std::to_string(lanes);
    if (code < OPREG_DTYPE_BOOL) return wide[code] + std::to_string(bits) + vector;
    if (code == OPREG_DTYPE_BOOL) return "bool" + vector;
    if (code > OPREG_DTYPE_FLOAT8_E8M0FNU) return "DLPack type " + std::to_string(code);
    return std::string("float8_") + narrow[code - OPREG_DTYPE_FLOAT8_E3M4] + vector;
  }
};

namespace detail {

template <typename To, typename From>
OPREG_HOST_DEVICE inline To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Found by its members, which spares every plug-in the time to compile <complex>.
template <typename T, typename = void>
constexpr bool is_complex = false;
template <typename T>
constexpr bool is_complex<T, std::void_t<typename T::value_type, decltype(T().imag())>> = true;

template <typename T>
constexpr bool never = false;

}  // namespace detail

// The 16-bit floats convert to and from float, and round to nearest even. Compute in float.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  OPREG_HOST_DEVICE BFloat16(float value) {
    const auto wide = detail::bit_cast<uint32_t>(value);
    const bool nan = (wide & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>((nan ? wide | 0x400000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16);
  }
  OPREG_HOST_DEVICE operator float() const { return detail::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  OPREG_HOST_DEVICE Float16(float value) {
    const auto wide = detail::bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffff;
    // A float in [0.5, 1) has the spacing of a subnormal float16, so the addition rounds it.
    const auto small = detail::bit_cast<uint32_t>(detail::bit_cast<float>(size) + 0.5f) & 0x7ff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t large = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t narrow = size < 113u << 23 ? small : size < 143u << 23 ? normal : large;
    bits = static_cast<uint16_t>((wide >> 16 & 0x8000) | narrow);
  }
  OPREG_HOST_DEVICE operator float() const {
    const uint32_t size = bits & 0x7fffu;
    const auto small = detail::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    const uint32_t other = (size << 13) + ((size < 0x7c00 ? 112u : 224u) << 23);
    return detail::bit_cast<float>((bits & 0x8000u) << 16 | (size < 0x400 ? small : other));
  }
};

// The dtype whose elements are a T. Specialise it for a type of your own.
template <typename T>
constexpr DType dtype_of() {
  constexpr auto bits = static_cast<uint8_t>(8 * sizeof(T));
  if constexpr (std::is_same_v<T, bool>) {
    return {OPREG_DTYPE_BOOL, bits};
  } else if constexpr (std::is_integral_v<T>) {
    return {std::is_signed_v<T> ? OPREG_DTYPE_INT : OPREG_DTYPE_UINT, bits};
  } else if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, Float16> ||
                       std::is_same_v<T, __half>) {
    return {OPREG_DTYPE_FLOAT, bits};
  } else if constexpr (std::is_same_v<T, BFloat16> || std::is_same_v<T, __nv_bfloat16>) {
    return {OPREG_DTYPE_BFLOAT, bits};
  } else if constexpr (std::is_same_v<T, __nv_fp8_e4m3>) {
    return {OPREG_DTYPE_FLOAT8_E4M3FN, bits};
  } else if constexpr (std::is_same_v<T, __nv_fp8_e5m2>) {
    return {OPREG_DTYPE_FLOAT8_E5M2, bits};
  } else {
    static_assert(detail::is_complex<T>, "this type has no dtype: specialise opreg::dtype_of");
    return {OPREG_DTYPE_COMPLEX, bits};
  }
}

// Calls `body(T{})` for the T that has this dtype, or throws a TypeError that lists them all.
template <typename... Ts, typename Body>
void dispatch(DType dtype, Body&& body) {
  if (((dtype == dtype_of<Ts>() && (body(Ts{}), true)) || ...)) return;
  std::string names;
  ((names += (names.empty() ? "" : ", ") + dtype_of<Ts>().name()), ...);
  throw TypeError("the kernel takes " + names + ", but got " + dtype.name());
}

}  // namespace opreg
