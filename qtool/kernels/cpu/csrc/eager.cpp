// Registers the ops with torch's dispatcher, so that Python runs the same code that an artifact holds.
// Artifacts leave this file out.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>

#include "attached_memory.h"
#include "kernels.h"
#include "ops.h"

namespace {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// This holds an optional tensor's handle for the length of a call, because ops.h takes a pointer to it.
class OptionalHandle {
 public:
  explicit OptionalHandle(const OptionalTensor& tensor) : handle_(tensor ? tensor->get() : nullptr) {}
  operator AtenTensorHandle*() { return handle_ ? &handle_ : nullptr; }

 private:
  AtenTensorHandle handle_;
};

AtenTensorHandle to_c_argument(const Tensor& tensor) { return tensor.get(); }
OptionalHandle to_c_argument(const OptionalTensor& tensor) { return OptionalHandle(tensor); }
int64_t to_c_argument(int64_t value) { return value; }
double to_c_argument(double value) { return value; }

// Calls an op of ops.h with the dispatcher's types.
template <auto Op, class... Arguments>
Tensor call_op(Arguments... arguments) {
  AtenTensorHandle result;
  Op(to_c_argument(arguments)..., &result);
  return Tensor(result);
}

// Each list of types follows the op's schema in native.py.
constexpr auto branches = &call_op<aoti_torch_cpu_branches, Tensor, Tensor, OptionalTensor, OptionalTensor,
                                   OptionalTensor, OptionalTensor, Tensor, Tensor, Tensor, Tensor, double>;
constexpr auto packed_linear = &call_op<aoti_torch_cpu_packed_linear, Tensor, Tensor, OptionalTensor, OptionalTensor,
                                        OptionalTensor, OptionalTensor, OptionalTensor, int64_t, int64_t, int64_t>;
constexpr auto packed_rows =
    &call_op<aoti_torch_cpu_packed_rows, Tensor, Tensor, OptionalTensor, OptionalTensor, int64_t, int64_t, int64_t>;
constexpr auto cached_attention =
    &call_op<aoti_torch_cpu_cached_attention, Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, int64_t,
             int64_t, int64_t, double, OptionalTensor, double>;
constexpr auto rms_norm = &call_op<aoti_torch_cpu_rms_norm, Tensor, Tensor, double>;
constexpr auto gated_activation = &call_op<aoti_torch_cpu_gated_activation, Tensor, int64_t>;
constexpr auto rescale = &call_op<aoti_torch_cpu_rescale, Tensor, double, double>;
constexpr auto artifact_branches =
    &call_op<aoti_torch_cpu_artifact_branches, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, double, int64_t>;
constexpr auto artifact_advance = &call_op<aoti_torch_cpu_artifact_advance, Tensor, Tensor, Tensor, int64_t>;

}  // namespace

// TORCH_BOX needs a plain pointer to a function, and the unary plus drops the const.
STABLE_TORCH_LIBRARY_IMPL(qtool, CPU, library) {
  library.impl("branches", TORCH_BOX(+branches));
  library.impl("packed_linear", TORCH_BOX(+packed_linear));
  library.impl("packed_rows", TORCH_BOX(+packed_rows));
  library.impl("cached_attention", TORCH_BOX(+cached_attention));
  library.impl("rms_norm", TORCH_BOX(+rms_norm));
  library.impl("gated_activation", TORCH_BOX(+gated_activation));
  library.impl("rescale", TORCH_BOX(+rescale));
  library.impl("artifact_branches", TORCH_BOX(+artifact_branches));
  library.impl("artifact_advance", TORCH_BOX(+artifact_advance));
}

// Outside an artifact, nothing would ever free the memory of a stub.
uint8_t* qtool::memory_of_stub(uint8_t*, size_t) {
  throw std::invalid_argument("qtool: a stub stands for a cache only inside an artifact");
}

// native.py calls this through ctypes.
extern "C" __attribute__((visibility("default"))) bool qtool_cpu_runs_path(const char* name) {
  return qtool::cpu_runs_path(name);
}
