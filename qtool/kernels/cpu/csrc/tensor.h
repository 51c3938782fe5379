// A checked view of a tensor, on torch's stable C interface alone.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace qtool {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(std::string("qtool: ") + message);
}

// Contiguous memory: a tensor's, part of one, or none.
struct Array {
  uint8_t* data = nullptr;
  int64_t size = 0;  // in bytes
  int type = -1;     // a Float, or -1 for integers

  explicit operator bool() const { return data; }

  Float float_type() const {
    require(type >= 0 && type < static_cast<int>(Float::e4m3), "expected a float tensor");
    return static_cast<Float>(type);
  }

  uint8_t* bytes(int64_t expected) const {
    require(data && size == expected, "a tensor has the wrong size");
    return data;
  }

  const float* floats(int64_t count) const {
    require(float_type() == Float::f32, "activations must be float32");
    return reinterpret_cast<const float*>(bytes(4 * count));
  }

  const float* optional_floats(int64_t count) const { return data ? floats(count) : nullptr; }
};

class Tensor {
 public:
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {
    int32_t device = -1;
    aoti_torch_get_device_type(handle, &device);
    require(device == aoti_torch_device_type_cpu(), "tensors must be on the CPU");
    aoti_torch_get_dim(handle, &dims);
    aoti_torch_get_numel(handle, &count);
    aoti_torch_get_sizes(handle, &sizes);
    aoti_torch_get_strides(handle, &strides);
    aoti_torch_get_dtype(handle, &dtype);
    aoti_torch_get_data_ptr(handle, &data_);
  }

  // A new float32 matrix, which `*result` owns.
  static float* create(int64_t rows, int64_t columns, AtenTensorHandle* result) {
    const int64_t sizes[] = {rows, columns}, strides[] = {columns, 1};
    if (aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
      throw std::bad_alloc();
    void* data;
    aoti_torch_get_data_ptr(*result, &data);
    return static_cast<float*>(data);
  }

  operator Array() const {
    bool contiguous = false;
    aoti_torch_is_contiguous(handle_, &contiguous);
    require(contiguous && count > 0, "expected a contiguous tensor that is not empty");
    const int32_t floats[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16()};
    const int type = dtype == floats[0] ? 0 : dtype == floats[1] ? 1 : dtype == floats[2] ? 2 : -1;
    return {static_cast<uint8_t*>(data_), count * static_cast<int64_t>(aoti_torch_dtype_element_size(dtype)), type};
  }

  const float* matrix() const {
    require(dims == 2 && count > 0, "expected a matrix that is not empty");
    return Array(*this).floats(count);
  }

  // Element i of an int64 tensor that is one row, at any stride.
  int64_t index(int64_t i) const { return static_cast<const int64_t*>(data_)[i * strides[dims - 1]]; }
  bool is_index_row() const { return dtype == aoti_torch_dtype_int64() && dims > 0 && sizes[dims - 1] == count; }

  int64_t dims, count, *sizes, *strides;
  int32_t dtype;

 private:
  AtenTensorHandle handle_;
  void* data_;
};

inline Array array_of(AtenTensorHandle handle) { return Tensor(handle); }
inline Array array_of(AtenTensorHandle* optional) { return optional ? array_of(*optional) : Array{}; }

}  // namespace qtool
