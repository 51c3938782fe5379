#include "container.h"

#include <torch/csrc/inductor/aoti_runtime/interface.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "device.h"
#include "facts.h"

// Not every version of torch writes this function into an artifact.
extern "C" __attribute__((weak)) AOTIRuntimeError AOTInductorGetLastError(const char** message);

namespace qtool {
namespace {

// The CPU kernels' loading.cpp follows one copy's loading at a time, and any copy's unloading would disturb it.
std::mutex loading_mutex;

// AOTInductor catches each exception, prints it, and returns only that there was one.
void check_inductor(AOTIRuntimeError status, const std::string& summary) {
  if (status == AOTI_RUNTIME_SUCCESS) return;
  const char* cause = "The cause is on stderr.";
  if (AOTInductorGetLastError) AOTInductorGetLastError(&cause);
  if (cause == std::string(std::bad_alloc().what())) throw std::bad_alloc();
  throw Failure(QTOOL_FAILED, summary + " " + cause);
}

template <class Element>
Element* data_of(const OwnedTensor& tensor) {
  void* data;
  check_torch(aoti_torch_get_data_ptr(tensor.get(), &data), "read a tensor");
  return static_cast<Element*>(data);
}

OwnedTensor new_integers(std::initializer_list<int64_t> sizes, std::initializer_list<int64_t> strides) {
  AtenTensorHandle handle;
  check_torch(aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides.begin(), aoti_torch_dtype_int64(),
                                       aoti_torch_device_type_cpu(), /*device_index=*/0, &handle),
              "allocate a tensor");
  return own(handle);
}

void copy_logits(const OwnedTensor& tensor, int64_t count, float* logits) {
  int64_t numel = 0;
  int32_t dtype = -1;
  bool is_contiguous = false;
  aoti_torch_get_numel(tensor.get(), &numel);
  aoti_torch_get_dtype(tensor.get(), &dtype);
  aoti_torch_is_contiguous(tensor.get(), &is_contiguous);
  if (numel != count || dtype != aoti_torch_dtype_float32() || !is_contiguous) {
    throw Failure(QTOOL_FAILED, "The model's result is not a row of logits for each row of tokens.");
  }
  std::copy_n(data_of<float>(tensor), count, logits);
}

}  // namespace

Container::Container(int threads, int32_t gpu)
    : workers_(std::make_unique<Workers>(threads)), workers_process_(getpid()), gpu_(gpu) {
  const Workers::Scope scope(*workers_);
  const auto current_device = device::make_current(gpu_);
  const std::lock_guard lock(loading_mutex);
  const auto status = AOTInductorModelContainerCreateWithDevice(&handle_, /*num_models=*/1, device::name(gpu_).c_str(),
                                                                /*cubin_dir=*/nullptr);
  check_inductor(status, "The weights could not be loaded.");
}

Container::~Container() {
  const Workers::Scope scope(*workers_);
  if (workers_process_ != getpid()) abandon_workers();
  std::shared_ptr<void> current_device;
  try {
    current_device = device::make_current(gpu_);
  } catch (const std::exception&) {
    // The GPU has failed, but the host's memory can still be freed.
  }
  const std::lock_guard lock(loading_mutex);
  AOTInductorModelContainerDelete(handle_);
}

void Container::forward(std::span<const int32_t> tokens, int64_t first_position, int64_t rows, float* logits) {
  if (workers_process_ != getpid()) {
    auto own_workers = std::make_unique<Workers>(threads());
    abandon_workers();
    workers_ = std::move(own_workers);
    workers_process_ = getpid();
  }
  const Workers::Scope scope(*workers_);
  const auto current_device = device::make_current(gpu_);
  const auto stream = static_cast<AOTInductorStreamHandle>(device::current_stream(gpu_));

  const int64_t count = tokens.size();
  OwnedTensor ids = new_integers({rows, count / rows}, {count / rows, 1});
  std::copy(tokens.begin(), tokens.end(), data_of<int64_t>(ids));
  ids = device::from_host(std::move(ids), gpu_);
  OwnedTensor positions = new_integers({count}, {1});
  std::iota(data_of<int64_t>(positions), data_of<int64_t>(positions) + count, first_position);
  positions = device::from_host(std::move(positions), gpu_);

  AtenTensorHandle inputs[] = {ids.release(), positions.release()};  // The container takes these over.
  AtenTensorHandle output = nullptr;
  const auto status = AOTInductorModelContainerRun(handle_, inputs, std::size(inputs), &output, /*num_outputs=*/1,
                                                   stream, /*proxy_executor_handle=*/nullptr);
  check_inductor(status, "The model failed.");
  const OwnedTensor result = device::to_host(own(output));
  if (logits) copy_logits(result, rows * kFacts.vocab_size, logits);
}

}  // namespace qtool
