// The CPU kernel of write_cache. It follows strides, so the cache is never copied.

#include <algorithm>
#include <opreg/opreg.hpp>

namespace {

using opreg::Tensor;

constexpr int64_t kPadding = -1;

void check_shapes(Tensor key_cache, Tensor value_cache, Tensor key, Tensor value, Tensor slots) {
  OPREG_CHECK(key_cache.ndim() == 4 && value_cache.shape() == key_cache.shape(),
              "both caches must have shape [pages, page_size, heads, head_size].");
  OPREG_CHECK(slots.ndim() == 1, "slots must have shape [tokens].");
  const std::vector<int64_t> rows{slots.size(0), key_cache.size(2), key_cache.size(3)};
  OPREG_CHECK(key.shape() == rows && value.shape() == rows,
              "key and value must have shape [tokens, heads, head_size].");
}

void check_dtype(const std::string& name, Tensor tensor, opreg::DType wanted) {
  if (tensor.dtype() == wanted) return;
  throw opreg::TypeError(name + " is " + tensor.dtype().name() + ". Cast it to " + wanted.name() +
                         ".");
}

// The address of the first byte, and that after the last.
std::pair<intptr_t, intptr_t> span(Tensor tensor) {
  if (tensor.numel() == 0) return {0, 0};
  const int64_t itemsize = tensor.dtype().itemsize();
  intptr_t start = reinterpret_cast<intptr_t>(tensor.bytes()), end = start + itemsize;
  for (int64_t axis = 0; axis < tensor.ndim(); ++axis) {
    const int64_t reach = (tensor.size(axis) - 1) * tensor.stride(axis) * itemsize;
    (reach < 0 ? start : end) += reach;
  }
  return {start, end};
}

void check_apart(const std::string& name, Tensor tensor, Tensor cache) {
  const auto [start, end] = span(tensor);
  const auto [low, high] = span(cache);
  OPREG_CHECK(std::max(start, low) >= std::min(end, high),
              name + " lies in memory that the op writes. Pass a copy of it.");
}

std::vector<int64_t> checked_slots(Tensor slots, int64_t capacity) {
  std::vector<int64_t> all(slots.size(0));
  for (int64_t token = 0; token < slots.size(0); ++token) {
    all[token] = slots.data<int64_t>()[token * slots.stride(0)];
    if (all[token] < kPadding || all[token] >= capacity) {
      throw std::runtime_error("a slot is outside the cache. Add pages, or mark padding with -1.");
    }
  }
  std::vector<int64_t> ordered = all;
  std::sort(ordered.begin(), ordered.end());
  const auto real = std::upper_bound(ordered.begin(), ordered.end(), kPadding);
  if (std::adjacent_find(real, ordered.end()) != ordered.end()) {
    throw std::runtime_error(
        "two tokens have the same slot. Give each its own, or mark padding with -1.");
  }
  return all;
}

template <typename T>
void write_rows(Tensor cache, Tensor rows, const std::vector<int64_t>& slots) {
  const int64_t page_size = cache.size(1), head_size = cache.size(3);
  const int64_t to_step = cache.stride(3), from_step = rows.stride(2);
  for (int64_t token = 0; token < rows.size(0); ++token) {
    if (slots[token] == kPadding) continue;
    const int64_t page = slots[token] / page_size, offset = slots[token] % page_size;
    T* slot = cache.data<T>() + page * cache.stride(0) + offset * cache.stride(1);
    for (int64_t head = 0; head < rows.size(1); ++head) {
      T* to = slot + head * cache.stride(2);
      const T* from = rows.data<T>() + token * rows.stride(0) + head * rows.stride(1);
      for (int64_t i = 0; i < head_size; ++i) to[i * to_step] = from[i * from_step];
    }
  }
}

// All checks come first, so a bad call writes nothing.
void write_cache(Tensor key_cache, Tensor value_cache, Tensor key, Tensor value, Tensor slots) {
  check_dtype("value_cache", value_cache, key_cache.dtype());
  check_dtype("key", key, key_cache.dtype());
  check_dtype("value", value, key_cache.dtype());
  check_dtype("slots", slots, opreg::dtype_of<int64_t>());
  check_shapes(key_cache, value_cache, key, value, slots);
  for (Tensor cache : {key_cache, value_cache}) {
    check_apart("key", key, cache);
    check_apart("value", value, cache);
    check_apart("slots", slots, cache);
  }
  const auto checked = checked_slots(slots, key_cache.size(0) * key_cache.size(1));
  opreg::dispatch<opreg::Float16, opreg::BFloat16, float, double>(key.dtype(), [&](auto zero) {
    write_rows<decltype(zero)>(key_cache, key, checked);
    write_rows<decltype(zero)>(value_cache, value, checked);
  });
}

}  // namespace

OPREG_PLUGIN(m) { m.impl("llm_kernels::write_cache", "CPU", write_cache, OPREG_STRIDED); }
