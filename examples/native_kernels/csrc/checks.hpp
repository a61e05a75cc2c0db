// What the CPU and CUDA kernels both require of their arguments. A schema says nothing of shapes.
#pragma once

#include <opreg/opreg.hpp>

// Sums of 16-bit floats are kept in float.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

inline void check_rms_norm(const opreg::Tensor& x, const opreg::Tensor& weight) {
  OPREG_CHECK(x.ndim() >= 1 && weight.ndim() == 1 && weight.size(0) == x.size(-1),
              "weight must be a vector as long as the last axis of x");
}

inline void check_cache_write(const opreg::Tensor& cache, const opreg::Tensor& rows,
                              const opreg::Tensor& slots) {
  OPREG_CHECK(cache.ndim() >= 1 && rows.ndim() == cache.ndim(),
              "cache and rows must have as many axes, and at least one");
  OPREG_CHECK(slots.ndim() == 1 && slots.size(0) == rows.size(0), "each row needs one slot");
  for (int64_t axis = 1; axis < cache.ndim(); ++axis) {
    OPREG_CHECK(rows.size(axis) == cache.size(axis), "a row must have the shape of a slot");
  }
  if (rows.dtype() != cache.dtype()) {
    throw opreg::TypeError("cache is " + cache.dtype().name() + ", but rows is " +
                           rows.dtype().name());
  }
}
