// A CUDA artifact's one op. It replays the launches of export/aoti/launch_plan.py, each program as one CUDA graph.
// It needs only NVIDIA's driver, which it opens itself.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

asm(R"(.pushsection .rodata
.balign 64
qtool_plan: .incbin "plan.bin"
.popsection)");
extern "C" __attribute__((visibility("hidden"))) const int64_t qtool_plan[];

namespace {

using Handle = void*;
using Address = uint64_t;  // on the device

void require(bool holds, const std::string& message) {
  if (!holds) throw std::runtime_error("qtool: " + message);
}

// Each of the driver's functions takes integers and pointers, and returns a status.
template <class... Arguments>
int attempt(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  require(function, std::string("NVIDIA's driver is absent, or too old to have ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  constexpr int kNoBinaryForGpu = 209;
  const int status = attempt(name, arguments...);
  if (status == 0) return;
  require(status != kNoBinaryForGpu, "this artifact was built for another GPU. Export it again on this one.");
  const char* cause = nullptr;
  attempt("cuGetErrorString", status, &cause);
  require(false, std::string(name) + " failed: " + (cause ? cause : std::to_string(status)));
}

Handle current_stream(int32_t device) {
  Handle stream = nullptr;
#ifdef USE_CUDA  // which only a test's build lacks
  require(aoti_torch_get_current_cuda_stream(device, &stream) == 0, "torch has no stream for the device");
#endif
  return stream;
}

using Tensor = std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>;

Tensor new_tensor(int64_t count, int32_t dtype, int32_t device_type, int32_t device) {
  const int64_t sizes[] = {1, count}, strides[] = {count, 1};
  AtenTensorHandle handle;
  require(aoti_torch_empty_strided(2, sizes, strides, dtype, device_type, device, &handle) == 0, "out of memory");
  return {handle, aoti_torch_delete_tensor_object};
}

void* data_of(AtenTensorHandle tensor) {
  void* data;
  aoti_torch_get_data_ptr(tensor, &data);
  return data;
}

// An int64 tensor that is one row, from any device and at any stride.
std::vector<int64_t> read_row(AtenTensorHandle tensor) {
  int64_t count, dims, *sizes;
  int32_t dtype;
  aoti_torch_get_numel(tensor, &count);
  aoti_torch_get_dim(tensor, &dims);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_dtype(tensor, &dtype);
  require(dtype == aoti_torch_dtype_int64() && count > 0 && dims > 0 && sizes[dims - 1] == count,
          "tokens must be int64 [1, S] and input_pos int64 [S], with S at least 1");
  const Tensor host = new_tensor(count, dtype, aoti_torch_device_type_cpu(), 0);
  require(aoti_torch_copy_(host.get(), tensor, 0) == 0, "the tokens cannot be read from their device");
  const auto* values = static_cast<const int64_t*>(data_of(host.get()));
  return {values, values + count};
}

class Model {
 public:
  // What is set up here is freed by the destructor, also after a failure.
  void load(Address weights) {
    const auto* blob = reinterpret_cast<const char*>(qtool_plan + qtool_plan[0]);
    capacity_ = next(), vocabulary_ = next();
    const size_t state_bytes = next();
    kernels_.resize(next());
    for (Kernel& kernel : kernels_) {
      call("cuModuleLoadData", &kernel.module, blob + next());
      call("cuModuleGetFunction", &kernel.function, kernel.module, blob + next());
      kernel.threads = next(), kernel.shared = next();
      constexpr int kMaxDynamicShared = 8;
      if (kernel.shared > 48 << 10) call("cuFuncSetAttribute", kernel.function, kMaxDynamicShared, kernel.shared);
    }
    call("cuMemAlloc_v2", &state_, state_bytes);
    constexpr unsigned kNonBlocking = 1;
    call("cuStreamCreate", &capture_, kNonBlocking);
    programs_.resize(next());
    for (Program& program : programs_) capture(program, weights);
  }

  ~Model() {
    for (Program& program : programs_) if (program.graph) attempt("cuGraphExecDestroy", program.graph);
    for (Kernel& kernel : kernels_) if (kernel.module) attempt("cuModuleUnload", kernel.module);
    if (capture_) attempt("cuStreamDestroy_v2", capture_);
    if (state_) attempt("cuMemFree_v2", state_);
  }

  void check(const std::vector<int64_t>& ids, const std::vector<int64_t>& positions) const {
    const int64_t count = ids.size(), start = positions[0];
    require(positions.size() == ids.size(), "input_pos must have one position for each token");
    for (const int64_t id : ids) require(id >= 0 && id < vocabulary_, "a token id has no row in the embedding");
    require(start >= 0 && start <= capacity_ - count, "a position is outside the cache");
    for (int64_t i = 0; i < count; ++i) require(positions[i] == start + i, "positions must be consecutive");
    require(start <= filled_, "positions must go on from those already run, or go back");
  }

  void run(const std::vector<int64_t>& ids, int64_t start, Address logits, Handle stream) {
    const Program* program = nullptr;
    filled_ = start;
    for (int64_t done = 0, left = ids.size(), count; left; done += count, left -= count) {
      program = &*std::find_if(programs_.begin(), programs_.end() - 1, [&](auto& each) { return each.tokens >= left; });
      count = std::min(left, program->tokens);
      std::vector<int64_t> control(2 * program->tokens + 1, count - 1);
      for (int64_t i = 0; i < program->tokens; ++i) {  // padding lies outside the cache
        control[i] = i < count ? ids[done + i] : 0;
        control[program->tokens + i] = i < count ? start + done + i : capacity_;
      }
      // From memory that is not pinned, the driver has its own copy by the time that it returns.
      call("cuMemcpyHtoDAsync_v2", program->control, control.data(), control.size() * sizeof(int64_t), stream);
      call("cuGraphLaunch", program->graph, stream);
    }
    call("cuMemcpyDtoDAsync_v2", logits, program->logits, vocabulary_ * sizeof(float), stream);
    filled_ = start + ids.size();
  }

 private:
  struct Kernel {
    Handle module, function;
    int threads, shared;
  };
  struct Program {
    int64_t tokens;
    Address control, logits;
    Handle graph;
  };

  int64_t next() { return *cursor_++; }

  void launch(Address weights) {
    const Address bases[] = {0, weights, state_};
    const Kernel& kernel = kernels_[next()];
    const int x = next(), y = next(), z = next();
    std::vector<Address> values(next());  // the driver takes as many low bytes of each as the kernel wants
    std::vector<void*> places;
    for (Address& value : values) {
      value = bases[next()];
      value += next();
      places.push_back(&value);
    }
    call("cuLaunchKernel", kernel.function, x, y, z, kernel.threads, 1, 1, kernel.shared, capture_, places.data(), Handle{});
  }

  void capture(Program& program, Address weights) {
    program.tokens = next(), program.control = state_ + next(), program.logits = state_ + next();
    constexpr int kThreadLocal = 1;
    call("cuStreamBeginCapture_v2", capture_, kThreadLocal);
    Handle graph = nullptr;
    try {
      for (int64_t count = next(); count > 0; --count) launch(weights);
    } catch (...) {
      attempt("cuStreamEndCapture", capture_, &graph);  // or this thread could not even free memory
      throw;
    }
    call("cuStreamEndCapture", capture_, &graph);
    call("cuGraphInstantiateWithFlags", &program.graph, graph, uint64_t{0});
    call("cuGraphDestroy", graph);
  }

  const int64_t* cursor_ = qtool_plan + 1;
  int64_t capacity_ = 0, vocabulary_ = 0, filled_ = 0;
  Address state_ = 0;
  Handle capture_ = nullptr;
  std::vector<Kernel> kernels_;
  std::vector<Program> programs_;
};

// Each loaded copy of an artifact has weights of its own, and so a cache of its own. The map is never
// destroyed, since a copy may be dropped late in the process's exit.
std::mutex mutex;
auto& models = *new std::map<Address, std::unique_ptr<Model>>;

Model& model_of(Address weights) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (!models[weights]) {
    auto model = std::make_unique<Model>();
    model->load(weights);
    models[weights] = std::move(model);
  }
  return *models[weights];
}

std::unique_ptr<Model> take_model(void* weights) {
  const std::lock_guard<std::mutex> lock(mutex);
  auto entry = models.extract(reinterpret_cast<Address>(weights));
  return entry ? std::move(entry.mapped()) : nullptr;
}

}  // namespace

// Inductor frees the weights when a copy is dropped, and the linker's --wrap sends that call here. The cache
// goes with them, or it would stay on the GPU and pass to the next copy that gets the same address.
#ifdef USE_CUDA
extern "C" int __real_cudaFree(void*);
extern "C" __attribute__((visibility("hidden"))) int __wrap_cudaFree(void* memory) {
  const auto model = take_model(memory);
  return __real_cudaFree(memory);  // This waits for the device, so the model is idle when it is destroyed.
}
#else
extern "C" void __real_free(void*);
extern "C" __attribute__((visibility("hidden"))) void __wrap_free(void* memory) {
  const auto model = take_model(memory);
  __real_free(memory);
}
#endif

extern "C" AOTITorchError REPLAY(AtenTensorHandle tokens, AtenTensorHandle input_pos, AtenTensorHandle weights,
                                 int64_t vocabulary, AtenTensorHandle* result) {
  int32_t device_type, device;
  aoti_torch_get_device_type(weights, &device_type);
  aoti_torch_get_device_index(weights, &device);
  const std::vector<int64_t> ids = read_row(tokens), positions = read_row(input_pos);
  Model& model = model_of(reinterpret_cast<Address>(data_of(weights)));
  model.check(ids, positions);
  Tensor logits = new_tensor(vocabulary, aoti_torch_dtype_float32(), device_type, device);
  model.run(ids, positions[0], reinterpret_cast<Address>(data_of(logits.get())), current_stream(device));
  *result = logits.release();
  return AOTI_TORCH_SUCCESS;
}
