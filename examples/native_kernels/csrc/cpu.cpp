// The definitions of rms_norm and cache_write, and their CPU kernels.

#include <cmath>
#include <cstring>

#include "checks.hpp"
#include "vectorise.h"

using opreg::Tensor;

namespace {

// A compiler may not reorder a sum of floats, so the loop keeps one for each lane.
constexpr int64_t kLanes = 32;

template <typename T>
VECTORISED void normalise_rows(const T* x, const T* weight, T* __restrict out, int64_t rows,
                               int64_t width, Wide<T> eps) {
  for (int64_t row = 0; row < rows; ++row, x += width, out += width) {
    Wide<T> sums[kLanes] = {};
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const Wide<T> value = x[i + lane];
        sums[lane] += value * value;
      }
    }
    Wide<T> sum = 0;
    for (; i < width; ++i) sum += Wide<T>(x[i]) * Wide<T>(x[i]);
    for (Wide<T> part : sums) sum += part;
    const Wide<T> scale = 1 / std::sqrt(sum / width + eps);
    for (i = 0; i < width; ++i) out[i] = Wide<T>(x[i]) * scale * Wide<T>(weight[i]);
  }
}

void rms_norm(Tensor x, Tensor weight, double eps, Tensor out) {
  check_rms_norm(x, weight);
  const int64_t width = x.size(-1), rows = width ? x.numel() / width : 0;
  opreg::dispatch<float, double, opreg::BFloat16, opreg::Float16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    normalise_rows<T>(x.data<T>(), weight.data<T>(), out.data<T>(), rows, width, eps);
  });
}

// Copies one row: all that lies from `axis` on. The C library's memmove is vectorised already.
struct RowCopier {
  RowCopier(const Tensor& cache, const Tensor& rows)
      : to(cache.raw()), from(rows.raw()), itemsize(cache.dtype().itemsize()), run_axis(to.ndim) {
    int64_t run = 1;
    while (run_axis > 1 && to.strides[run_axis - 1] == run && from.strides[run_axis - 1] == run) {
      run *= to.shape[--run_axis];
    }
    run_bytes = run * itemsize;
  }

  void copy(char* target, const char* source, int32_t axis = 1) const {
    if (axis == run_axis) {
      std::memmove(target, source, run_bytes);
      return;
    }
    for (int64_t i = 0; i < to.shape[axis]; ++i) {
      copy(target + i * to.strides[axis] * itemsize, source + i * from.strides[axis] * itemsize,
           axis + 1);
    }
  }

  const OpregTensor &to, &from;
  int64_t itemsize;
  int32_t run_axis;  // From here on both are one run of bytes.
  int64_t run_bytes;
};

// It follows strides, so that a cache which is a slice of a larger pool is never copied.
void cache_write(Tensor cache, Tensor rows, Tensor slots) {
  check_cache_write(cache, rows, slots);
  const int64_t* slot = slots.data<int64_t>();
  const int64_t count = slots.size(0), step = slots.stride(0);
  const auto checked_slot = [&](int64_t i) {
    const int64_t at = slot[i * step];
    if (at < 0 || at >= cache.size(0)) {
      throw std::out_of_range("slot " + std::to_string(at) + " is outside a cache of " +
                              std::to_string(cache.size(0)));
    }
    return at;
  };
  for (int64_t i = 0; i < count; ++i) checked_slot(i);  // So a bad slot means no write at all.
  const RowCopier copier(cache, rows);
  for (int64_t i = 0; i < count; ++i) {
    copier.copy(
        static_cast<char*>(cache.bytes()) + checked_slot(i) * cache.stride(0) * copier.itemsize,
        static_cast<char*>(rows.bytes()) + i * rows.stride(0) * copier.itemsize);
  }
}

}  // namespace

OPREG_PLUGIN(m) {
  m.def("native_kernels::rms_norm(Tensor x, Tensor weight, float eps=1e-6) -> Tensor");
  m.impl_abstract("native_kernels::rms_norm", "empty_like(x)");
  m.impl("native_kernels::rms_norm", "CPU", rms_norm);

  m.def("native_kernels::cache_write(Tensor(a!) cache, Tensor rows, Tensor slots) -> ()");
  m.impl("native_kernels::cache_write", "CPU", cache_write, OPREG_STRIDED);
}
