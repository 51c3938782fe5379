// Checked views of torch's tensors. They use only torch's stable C interface, so an artifact runs on later versions.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <new>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace qtool {

// Python sees this exception as a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(std::string("qtool: ") + message);
}

// Contiguous memory, which is a tensor's or a part of one. An array with no data is an argument that was left out.
struct Array {
  static constexpr int kNotFloat = -1;

  uint8_t* data = nullptr;
  int64_t size_in_bytes = 0;
  int type = kNotFloat;  // This is otherwise the number of a Float.

  explicit operator bool() const { return data != nullptr; }

  Float float_type() const {
    require(type >= 0 && type < static_cast<int>(Float::e4m3), "expected a float tensor");
    return static_cast<Float>(type);
  }

  // Each of these three returns the data, if it has exactly the size that is expected.
  uint8_t* bytes(int64_t count) const {
    require(data && size_in_bytes == count, "a tensor has the wrong size");
    return data;
  }

  const float* floats(int64_t count) const {
    require(float_type() == Float::f32, "activations must be float32");
    return reinterpret_cast<const float*>(bytes(count * size_of(Float::f32)));
  }

  const float* optional_floats(int64_t count) const { return data ? floats(count) : nullptr; }
};

class Tensor {
 public:
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {
    int32_t device = -1;
    aoti_torch_get_device_type(handle, &device);
    require(device == aoti_torch_device_type_cpu(), "tensors must be on the CPU");
    aoti_torch_get_dim(handle, &dims_);
    aoti_torch_get_numel(handle, &numel_);
    aoti_torch_get_sizes(handle, &sizes_);
    aoti_torch_get_strides(handle, &strides_);
    aoti_torch_get_dtype(handle, &dtype_);
    aoti_torch_get_data_ptr(handle, &data_);
  }

  int64_t dims() const { return dims_; }
  int64_t numel() const { return numel_; }
  int64_t size(int64_t dim) const { return sizes_[dim]; }

  Array array() const {
    bool is_contiguous = false;
    aoti_torch_is_contiguous(handle_, &is_contiguous);
    require(is_contiguous && numel_ > 0, "expected a contiguous tensor that is not empty");
    Array array{.data = static_cast<uint8_t*>(data_)};
    array.size_in_bytes = numel_ * static_cast<int64_t>(aoti_torch_dtype_element_size(dtype_));
    if (dtype_ == aoti_torch_dtype_float32()) array.type = static_cast<int>(Float::f32);
    if (dtype_ == aoti_torch_dtype_float16()) array.type = static_cast<int>(Float::f16);
    if (dtype_ == aoti_torch_dtype_bfloat16()) array.type = static_cast<int>(Float::bf16);
    return array;
  }

  // A list has the shape [n], or [1, n] and so on.
  bool is_int64_list() const { return is_int64() && dims_ > 0 && sizes_[dims_ - 1] == numel_; }
  bool is_int64_matrix() const { return is_int64() && dims_ == 2; }

  // Reads an int64 list or matrix, at any strides, as if it were flattened.
  int64_t int64_at(int64_t index) const {
    const auto* values = static_cast<const int64_t*>(data_);
    const int64_t columns = sizes_[dims_ - 1];
    const int64_t column_stride = strides_[dims_ - 1];
    if (index < columns) return values[index * column_stride];
    return values[index / columns * strides_[0] + index % columns * column_stride];
  }

 private:
  bool is_int64() const { return dtype_ == aoti_torch_dtype_int64(); }

  AtenTensorHandle handle_;
  int64_t dims_;
  int64_t numel_;
  int64_t* sizes_;
  int64_t* strides_;
  int32_t dtype_;
  void* data_;
};

inline Array array_of(AtenTensorHandle handle) { return Tensor(handle).array(); }

// torch passes an optional tensor as a pointer to its handle, or as null.
inline Array array_of(AtenTensorHandle* optional) { return optional ? array_of(*optional) : Array{}; }

// A contiguous float32 matrix [tokens][width].
struct Activations {
  const float* data;
  int64_t tokens;
  int64_t width;
};

inline Activations activations_of(AtenTensorHandle handle) {
  const Tensor tensor(handle);
  require(tensor.dims() == 2 && tensor.numel() > 0, "expected a matrix that is not empty");
  return {.data = tensor.array().floats(tensor.numel()), .tokens = tensor.size(0), .width = tensor.size(1)};
}

// Makes a float32 matrix [tokens][width], which `*result` owns, and returns its data.
inline float* new_result(int64_t tokens, int64_t width, AtenTensorHandle* result) {
  const int64_t sizes[] = {tokens, width};
  const int64_t strides[] = {width, 1};
  const AOTITorchError error = aoti_torch_empty_strided(/*ndim=*/2, sizes, strides, aoti_torch_dtype_float32(),
                                                        aoti_torch_device_type_cpu(), /*device_index=*/0, result);
  if (error != AOTI_TORCH_SUCCESS) throw std::bad_alloc();
  void* data;
  aoti_torch_get_data_ptr(*result, &data);
  return static_cast<float*>(data);
}

}  // namespace qtool
