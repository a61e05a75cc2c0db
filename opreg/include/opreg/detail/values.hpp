// The types of a kernel's parameters. Include <opreg/opreg.hpp> instead of this file.
#pragma once

#include <vector>

#include "dtypes.hpp"

namespace opreg {

using Device = OpregDevice;

namespace detail {

// Unwinds a kernel after an error that the host knows already.
struct HostError {};

[[noreturn]] inline void refuse_access(DType actual, DType wanted, bool allocated) {
  if (!allocated) throw std::logic_error("a result was used before the kernel called allocate()");
  throw TypeError("the kernel reads a tensor as " + wanted.name() + ", but it is " + actual.name());
}

[[noreturn]] inline void refuse_axis(int64_t axis, int64_t ndim) {
  throw std::invalid_argument("the kernel uses axis " + std::to_string(axis) +
                              " of a tensor that has " + std::to_string(ndim));
}

}  // namespace detail

// A view of an argument or a result, valid until the kernel returns. It keeps copies of what a
// loop reads, so that the compiler can lift `data<T>()` and `numel()` out of one.
class Tensor {
 public:
  Tensor(OpregCall* call, const OpregTensor* raw) : call_(call), raw_(raw), dtype_(raw->dtype) {
    refresh();
  }

  int64_t ndim() const { return raw_->ndim; }
  int64_t numel() const { return numel_; }
  int64_t size(int64_t axis) const { return raw_->shape[position(axis)]; }
  int64_t stride(int64_t axis) const { return raw_->strides[position(axis)]; }  // In elements.
  std::vector<int64_t> shape() const { return {raw_->shape, raw_->shape + raw_->ndim}; }
  DType dtype() const { return dtype_; }
  Device device() const { return raw_->device; }
  const OpregTensor& raw() const { return *raw_; }  // For a device whose `data` is a handle.

  bool is_contiguous() const {
    int64_t step = 1;
    for (int32_t axis = raw_->ndim; axis-- > 0; step *= raw_->shape[axis]) {
      if (raw_->shape[axis] != 1 && raw_->strides[axis] != step) return numel_ == 0;
    }
    return true;
  }

  // The first element. Throws a TypeError unless the dtype is T's.
  template <typename T>
  T* data() const {
    constexpr DType wanted = dtype_of<std::remove_cv_t<T>>();
    if (dtype_ != wanted || numel_ < 0) detail::refuse_access(dtype_, wanted, numel_ >= 0);
    return static_cast<T*>(data_);
  }

  // The first element, whatever its dtype.
  void* bytes() const {
    if (numel_ < 0) detail::refuse_access(dtype_, dtype_, false);
    return data_;
  }

  // Gives a result whose size the data decides its shape and its memory, once.
  void allocate(const std::vector<int64_t>& sizes) {
    if (call_->allocate(call_, raw_, sizes.data(), static_cast<int32_t>(sizes.size()))) {
      throw detail::HostError();
    }
    refresh();
  }

 private:
  void refresh() {
    data_ = static_cast<char*>(raw_->data) + raw_->byte_offset;
    numel_ = 1;
    for (int32_t axis = 0; axis < raw_->ndim && numel_ >= 0; ++axis) {
      numel_ = raw_->shape[axis] < 0 ? -1 : numel_ * raw_->shape[axis];
    }
  }

  int64_t position(int64_t axis) const {
    if (axis < -ndim() || axis >= ndim()) detail::refuse_axis(axis, ndim());
    return axis < 0 ? axis + ndim() : axis;
  }

  OpregCall* call_;
  const OpregTensor* raw_;
  DType dtype_;
  void* data_;
  int64_t numel_;  // -1 until the result is allocated.
};

// A parameter that stands for no argument: the caller's current stream, as in `<<<g, b, 0, s>>>`.
struct Stream {
  void* handle;
  Device device;

  template <typename T>
  operator T*() const {
    return static_cast<T*>(handle);
  }
};

// A schema's `Scalar`: a bool, an int, a float or a complex number.
class Scalar {
 public:
  explicit Scalar(const OpregValue& value) : value_(value) {}

  bool is_bool() const { return value_.tag == OPREG_BOOL; }
  bool is_int() const { return value_.tag == OPREG_INT; }
  bool is_float() const { return value_.tag == OPREG_FLOAT; }
  bool is_complex() const { return value_.tag == OPREG_COMPLEX; }

  // Converts as a static_cast does, but throws a TypeError rather than drop an imaginary part.
  template <typename T>
  T to() const {
    if constexpr (detail::is_complex<T>) {
      using Part = typename T::value_type;
      if (!is_complex()) return T(to<Part>(), 0);
      return T(static_cast<Part>(value_.as.parts[0]), static_cast<Part>(value_.as.parts[1]));
    } else {
      if (is_complex()) throw TypeError("the kernel needs a real number, but got a complex one");
      return is_float() ? static_cast<T>(value_.as.real) : static_cast<T>(value_.as.integer);
    }
  }

 private:
  OpregValue value_;
};

// The bits of a np.random.Generator. It also serves the distributions of <random>.
class Generator {
 public:
  using result_type = uint64_t;
  explicit Generator(const OpregGenerator* raw) : raw_(raw) {}

  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return ~result_type{0}; }
  result_type operator()() const { return raw_->next_uint64(raw_->state); }
  double random() const { return raw_->next_double(raw_->state); }  // As `Generator.random()`.

 private:
  const OpregGenerator* raw_;
};

}  // namespace opreg
