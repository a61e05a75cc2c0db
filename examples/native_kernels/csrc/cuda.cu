// The CUDA kernels of rms_norm and cache_write. They enqueue on the caller's stream and return.

#include <algorithm>
#include <cassert>

#include "checks.hpp"

using opreg::Tensor;

namespace {

constexpr int kThreads = 256, kWarp = 32, kMaxAxes = 8;
constexpr int64_t kMaxBlocks = 65535;

// Every thread of the block gets the sum.
template <typename T>
__device__ T block_sum(T value) {
  __shared__ T parts[kThreads / kWarp];
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(0xffffffff, value, offset);
  }
  __syncthreads();  // The parts of the last row may still be being read.
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
  __syncthreads();
  T sum = 0;
  for (T part : parts) sum += part;
  return sum;
}

template <typename T>
__global__ void normalise_rows(const T* x, const T* weight, T* out, int64_t rows, int64_t width,
                               Wide<T> eps) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const T* in = x + row * width;
    Wide<T> sum = 0;
    for (int64_t i = threadIdx.x; i < width; i += kThreads) sum += Wide<T>(in[i]) * Wide<T>(in[i]);
    const Wide<T> scale = rsqrt(block_sum(sum) / width + eps);
    for (int64_t i = threadIdx.x; i < width; i += kThreads) {
      out[row * width + i] = Wide<T>(in[i]) * scale * Wide<T>(weight[i]);
    }
  }
}

void rms_norm(opreg::Stream stream, Tensor x, Tensor weight, double eps, Tensor out) {
  check_rms_norm(x, weight);
  const int64_t width = x.size(-1), rows = width ? x.numel() / width : 0;
  opreg::dispatch<float, double, opreg::BFloat16, opreg::Float16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const T *in = x.data<T>(), *scales = weight.data<T>();
    if (rows == 0) return;
    normalise_rows<T><<<std::min(rows, kMaxBlocks), kThreads, 0, stream>>>(
        in, scales, out.data<T>(), rows, width, eps);
  });
}

struct Layout {
  int ndim;
  int64_t shape[kMaxAxes];  // Of the rows.
  int64_t cache_strides[kMaxAxes], row_strides[kMaxAxes];
  int64_t slot_stride, capacity, elements;
};

// One thread for each element, so where a slot is repeated any of its rows may win. The host
// cannot see the slots without waiting, so a bad one is an assertion, as it is in PyTorch.
template <typename Word>
__global__ void write_rows(Word* cache, const Word* rows, const int64_t* slots, Layout layout) {
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int64_t i = first; i < layout.elements; i += int64_t{gridDim.x} * kThreads) {
    int64_t rest = i, to = 0, from = 0;
    for (int axis = layout.ndim - 1; axis > 0; --axis) {
      const int64_t at = rest % layout.shape[axis];
      rest /= layout.shape[axis];
      to += at * layout.cache_strides[axis];
      from += at * layout.row_strides[axis];
    }
    const int64_t slot = slots[rest * layout.slot_stride];
    assert(slot >= 0 && slot < layout.capacity);
    cache[slot * layout.cache_strides[0] + to] = rows[rest * layout.row_strides[0] + from];
  }
}

// An element of any dtype of this size. A complex number is only as aligned as its parts.
template <typename Part, int N>
struct Bits {
  Part parts[N];
};

void cache_write(opreg::Stream stream, Tensor cache, Tensor rows, Tensor slots) {
  check_cache_write(cache, rows, slots);
  OPREG_CHECK(cache.ndim() <= kMaxAxes, "the cache has more than 8 axes");
  const int64_t* slot = slots.data<int64_t>();
  if (rows.numel() == 0) return;
  Layout layout{int(cache.ndim()), {}, {}, {}, slots.stride(0), cache.size(0), rows.numel()};
  for (int axis = 0; axis < layout.ndim; ++axis) {
    layout.shape[axis] = rows.size(axis);
    layout.cache_strides[axis] = cache.stride(axis);
    layout.row_strides[axis] = rows.stride(axis);
  }
  const int64_t blocks = std::min((layout.elements + kThreads - 1) / kThreads, kMaxBlocks);
  const auto launch = [&](auto word) {
    using Word = decltype(word);
    write_rows<Word><<<blocks, kThreads, 0, stream>>>(
        static_cast<Word*>(cache.bytes()), static_cast<const Word*>(rows.bytes()), slot, layout);
  };
  switch (cache.dtype().itemsize()) {
    case 1:
      return launch(uint8_t{});
    case 2:
      return launch(uint16_t{});
    case 4:
      return launch(uint32_t{});
    case 8:
      return launch(Bits<uint32_t, 2>{});
    case 16:
      return launch(Bits<uint64_t, 2>{});
    default:
      throw opreg::TypeError("the cache cannot be " + cache.dtype().name());
  }
}

}  // namespace

// These register by name, so it does not matter which plug-in loads first.
OPREG_PLUGIN(m) {
  m.impl("native_kernels::rms_norm", "CUDA", rms_norm);
  m.impl("native_kernels::cache_write", "CUDA", cache_write, OPREG_STRIDED);
}
