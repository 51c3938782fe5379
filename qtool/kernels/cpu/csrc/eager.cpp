// Registers the ops with torch's dispatcher, so that Python runs the code that an artifact holds.
// Artifacts leave this file out.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "kernels.h"
#include "ops.h"

namespace {

using torch::stable::Tensor;

struct Optional {
  Optional(const std::optional<Tensor>& tensor) : handle(tensor ? tensor->get() : nullptr) {}
  operator AtenTensorHandle*() { return handle ? &handle : nullptr; }
  AtenTensorHandle handle;
};

AtenTensorHandle pass(const Tensor& tensor) { return tensor.get(); }
Optional pass(const std::optional<Tensor>& tensor) { return tensor; }
int64_t pass(int64_t value) { return value; }
double pass(double value) { return value; }

template <auto Op, class... Args>
Tensor call(Args... args) {
  AtenTensorHandle result;
  Op(pass(args)..., &result);
  return Tensor(result);
}

using T = Tensor;
using O = std::optional<Tensor>;
using I = int64_t;
constexpr auto branches = &call<aoti_torch_cpu_branches, T, T, T, T, T, T, double, I>;
constexpr auto linear = &call<aoti_torch_cpu_packed_linear, T, T, O, O, O, O, O, I, I, I>;
constexpr auto rows = &call<aoti_torch_cpu_packed_rows, T, T, O, O, I, I, I>;
constexpr auto attention = &call<aoti_torch_cpu_cached_attention, T, T, T, T, O, O, I, I, I, double, O, double>;
constexpr auto normalize = &call<aoti_torch_cpu_normalize, T, T, double>;
constexpr auto swiglu = &call<aoti_torch_cpu_swiglu, T, I>;
constexpr auto rescale = &call<aoti_torch_cpu_rescale, T, double, double>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qtool, CPU, library) {
  library.impl("branches", TORCH_BOX(+branches));
  library.impl("packed_linear", TORCH_BOX(+linear));
  library.impl("packed_rows", TORCH_BOX(+rows));
  library.impl("cached_attention", TORCH_BOX(+attention));
  library.impl("normalize", TORCH_BOX(+normalize));
  library.impl("swiglu", TORCH_BOX(+swiglu));
  library.impl("rescale", TORCH_BOX(+rescale));
}

extern "C" __attribute__((visibility("default"))) bool qtool_runs_here(const char* path) {
  return qtool::runs_here(path);
}
