// Lets a CPU's artifact run without libtorch.
//
// AOTInductor's code and qtool's ops reach torch only through a few C functions, which make tensors, describe them, and
// run threads. This file defines those inside the artifact, so that it need not link to libtorch. When torch has called
// the artifact, each passes its call on to the real one. When the C interface has, they use the plain tensor below.
//
// An artifact that calls any other function of torch's, such as a product, does link to libtorch. That function takes
// only real tensors, so all of the artifact's are then real.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "workers.h"

// A weak reference is null unless the artifact, or the program itself, is linked to libtorch.
#pragma weak aoti_torch_abi_version

namespace {

using qtool::Workers;

bool uses_plain_tensors() { return Workers::current() && !aoti_torch_abi_version; }

// Python loads libtorch without making its symbols global, so they are first looked for in that library.
void* find_in_torch(const char* name) {
  void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* const function = dlsym(library ? library : RTLD_DEFAULT, name);
  if (!function) throw std::runtime_error(std::string("qtool: the process has no libtorch that defines ") + name);
  return function;
}

#define RETURN_FROM_TORCH(function, ...)                                                       \
  static const auto in_torch = reinterpret_cast<decltype(&function)>(find_in_torch(#function)); \
  return in_torch(__VA_ARGS__)

#define FORWARD_UNLESS_PLAIN(function, ...)   \
  if (!uses_plain_tensors()) {                \
    RETURN_FROM_TORCH(function, __VA_ARGS__); \
  }

// The wrapper asks for these numbers while it is being loaded, before its caller is known. They are those of torch's
// enums, which cannot change, because its saved files hold them.
constexpr int32_t kCpu = 0;
constexpr int32_t kCuda = 1;
constexpr int32_t kStrided = 0;

// Each row has a dtype's name, its number and its bytes.
#define DTYPES(ROW)         \
  ROW(uint8, 0, 1)          \
  ROW(int8, 1, 1)           \
  ROW(int16, 2, 2)          \
  ROW(int32, 3, 4)          \
  ROW(int64, 4, 8)          \
  ROW(float16, 5, 2)        \
  ROW(float32, 6, 4)        \
  ROW(float64, 7, 8)        \
  ROW(bool, 11, 1)          \
  ROW(bfloat16, 15, 2)      \
  ROW(float8_e4m3fn, 24, 1)

constexpr size_t kAlignment = 64;

struct PlainTensor {
  std::shared_ptr<void> owner;  // This is empty if the memory is another's.
  char* storage;
  int64_t offset;  // This counts elements, as the strides do.
  int32_t dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  int64_t element_size() const { return aoti_torch_dtype_element_size(dtype); }

  int64_t numel() const {
    int64_t product = 1;
    for (const int64_t size : sizes) product *= size;
    return product;
  }

  // Returns the bytes from the start of the storage to the end of the last element.
  int64_t storage_size() const {
    if (numel() == 0) return 0;
    int64_t last = offset;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    return (last + 1) * element_size();
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (size_t dim = sizes.size(); dim-- > 0;) {
      if (sizes[dim] != 1 && strides[dim] != expected) return false;
      expected *= sizes[dim];
    }
    return true;
  }
};

PlainTensor& plain(AtenTensorHandle handle) { return *reinterpret_cast<PlainTensor*>(handle); }

AtenTensorHandle new_handle(PlainTensor tensor) {
  return reinterpret_cast<AtenTensorHandle>(new PlainTensor(std::move(tensor)));
}

std::vector<int64_t> list(const int64_t* values, int64_t count) { return {values, values + count}; }

template <class Result, class Value>
AOTITorchError give(Result* result, Value value) {
  *result = value;
  return AOTI_TORCH_SUCCESS;
}

}  // namespace

extern "C" {

int32_t aoti_torch_device_type_cpu() { return kCpu; }
int32_t aoti_torch_device_type_cuda() { return kCuda; }
int32_t aoti_torch_layout_strided() { return kStrided; }

#define DEFINE_DTYPE(name, number, bytes) \
  int32_t aoti_torch_dtype_##name() { return number; }
DTYPES(DEFINE_DTYPE)

size_t aoti_torch_dtype_element_size(int32_t dtype) {
#define RETURN_ITS_SIZE(name, number, bytes) \
  if (dtype == number) return bytes;
  DTYPES(RETURN_ITS_SIZE)
  RETURN_FROM_TORCH(aoti_torch_dtype_element_size, dtype);
}

AOTITorchError aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                        int32_t device_type, int32_t device_index, AtenTensorHandle* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch_empty_strided, dims, sizes, strides, dtype, device_type, device_index, result);
  PlainTensor tensor{.dtype = dtype, .sizes = list(sizes, dims), .strides = list(strides, dims)};
  void* memory;
  if (posix_memalign(&memory, kAlignment, tensor.storage_size()) != 0) throw std::bad_alloc();
  tensor.owner.reset(memory, free);
  tensor.storage = static_cast<char*>(memory);
  return give(result, new_handle(std::move(tensor)));
}

AOTITorchError aoti_torch_create_tensor_from_blob(void* data, int64_t dims, const int64_t* sizes,
                                                  const int64_t* strides, int64_t offset, int32_t dtype,
                                                  int32_t device_type, int32_t device_index, AtenTensorHandle* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch_create_tensor_from_blob, data, dims, sizes, strides, offset, dtype, device_type,
                       device_index, result);
  PlainTensor tensor{
      .storage = static_cast<char*>(data),
      .offset = offset,
      .dtype = dtype,
      .sizes = list(sizes, dims),
      .strides = list(strides, dims),
  };
  return give(result, new_handle(std::move(tensor)));
}

AOTITorchError aoti_torch_create_tensor_from_blob_v2(void* data, int64_t dims, const int64_t* sizes,
                                                     const int64_t* strides, int64_t offset, int32_t dtype,
                                                     int32_t device_type, int32_t device_index,
                                                     AtenTensorHandle* result, int32_t layout, const uint8_t* metadata,
                                                     int64_t metadata_size) {
  FORWARD_UNLESS_PLAIN(aoti_torch_create_tensor_from_blob_v2, data, dims, sizes, strides, offset, dtype, device_type,
                       device_index, result, layout, metadata, metadata_size);
  if (layout != kStrided) return AOTI_TORCH_FAILURE;
  return aoti_torch_create_tensor_from_blob(data, dims, sizes, strides, offset, dtype, device_type, device_index,
                                            result);
}

// `offset` is added to the tensor's own.
AOTITorchError aoti_torch__reinterpret_tensor(AtenTensorHandle tensor, int64_t dims, const int64_t* sizes,
                                              const int64_t* strides, int64_t offset, AtenTensorHandle* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch__reinterpret_tensor, tensor, dims, sizes, strides, offset, result);
  PlainTensor view = plain(tensor);
  view.offset += offset;
  view.sizes = list(sizes, dims);
  view.strides = list(strides, dims);
  return give(result, new_handle(std::move(view)));
}

AOTITorchError aoti_torch_new_tensor_handle(AtenTensorHandle tensor, AtenTensorHandle* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch_new_tensor_handle, tensor, result);
  return give(result, new_handle(plain(tensor)));
}

// AOTInductor clones only weights that a caller replaces, and the C interface has no way to do that.
AOTITorchError aoti_torch_clone(AtenTensorHandle tensor, AtenTensorHandle* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch_clone, tensor, result);
  return AOTI_TORCH_FAILURE;
}

AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle tensor) {
  FORWARD_UNLESS_PLAIN(aoti_torch_delete_tensor_object, tensor);
  delete reinterpret_cast<PlainTensor*>(tensor);
  return AOTI_TORCH_SUCCESS;
}

#define DEFINE_PROPERTY(function, Type, value)                       \
  AOTITorchError function(AtenTensorHandle handle, Type* result) {   \
    FORWARD_UNLESS_PLAIN(function, handle, result);                  \
    [[maybe_unused]] PlainTensor& tensor = plain(handle);            \
    return give(result, value);                                      \
  }

DEFINE_PROPERTY(aoti_torch_get_data_ptr, void*, tensor.storage + tensor.offset * tensor.element_size())
DEFINE_PROPERTY(aoti_torch_get_device_type, int32_t, kCpu)
DEFINE_PROPERTY(aoti_torch_get_dim, int64_t, tensor.sizes.size())
DEFINE_PROPERTY(aoti_torch_get_dtype, int32_t, tensor.dtype)
DEFINE_PROPERTY(aoti_torch_get_numel, int64_t, tensor.numel())
DEFINE_PROPERTY(aoti_torch_get_sizes, int64_t*, tensor.sizes.data())
DEFINE_PROPERTY(aoti_torch_get_storage_offset, int64_t, tensor.offset)
DEFINE_PROPERTY(aoti_torch_get_storage_size, int64_t, tensor.storage_size())
DEFINE_PROPERTY(aoti_torch_get_strides, int64_t*, tensor.strides.data())
DEFINE_PROPERTY(aoti_torch_is_contiguous, bool, tensor.is_contiguous())
DEFINE_PROPERTY(aoti_torch_is_defined, bool, true)

AOTITorchError aoti_torch_get_size(AtenTensorHandle tensor, int64_t dim, int64_t* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch_get_size, tensor, dim, result);
  return give(result, plain(tensor).sizes.at(dim));
}

AOTITorchError aoti_torch_get_stride(AtenTensorHandle tensor, int64_t dim, int64_t* result) {
  FORWARD_UNLESS_PLAIN(aoti_torch_get_stride, tensor, dim, result);
  return give(result, plain(tensor).strides.at(dim));
}

bool aoti_torch_grad_mode_is_enabled() {
  FORWARD_UNLESS_PLAIN(aoti_torch_grad_mode_is_enabled);
  return false;
}

void aoti_torch_grad_mode_set_enabled(bool enabled) { FORWARD_UNLESS_PLAIN(aoti_torch_grad_mode_set_enabled, enabled); }

void aoti_torch_check(bool condition, const char* function, const char* file, uint32_t line, const char* message) {
  FORWARD_UNLESS_PLAIN(aoti_torch_check, condition, function, file, line, message);
  if (!condition) throw std::runtime_error(message);
}

// A model of the C interface has its own threads, whichever tensors it has.
AOTITorchError torch_get_num_threads(uint32_t* result) {
  if (const Workers* workers = Workers::current()) return give(result, workers->count());
  RETURN_FROM_TORCH(torch_get_num_threads, result);
}

AOTITorchError torch_parallel_for(int64_t first, int64_t end, int64_t grain_size, ParallelFunc body, void* context) {
  if (Workers* const workers = Workers::current()) {
    workers->run(first, end, body, context);
    return AOTI_TORCH_SUCCESS;
  }
  RETURN_FROM_TORCH(torch_parallel_for, first, end, grain_size, body, context);
}

}  // extern "C"
