// A stand-in for libcuda.so.1, whose device memory is the host's. The signatures are checked by NVIDIA's header.
// A module's image is a line of text, which a launch hands to the test.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

struct CUfunc_st {
  std::string image;  // begins with the count of its arguments
  int most_shared = 48 << 10;
};
struct Launch {
  CUfunction function;
  std::vector<unsigned> grid;
  std::vector<long long> values;
  void (*on_host)() = nullptr;  // If this is set, it stands in the place of a kernel.
};
struct CUgraphExec_st : std::vector<Launch> {};

extern "C" {
void (*on_launch)(const char* image, const unsigned* grid, const long long* values);
int load_status, graph_launches, allocations, live_graphs, dependent_status, dependent_launches;
}

static CUgraphExec capturing;

static void run(const Launch& launch) {
  if (launch.on_host) return launch.on_host();
  on_launch(launch.function->image.c_str(), launch.grid.data(), launch.values.data());
}

// Adds a function to the graph that is being captured, if there is one, as NCCL adds a collective.
extern "C" bool capture_function(void (*function)()) {
  if (capturing) capturing->push_back({.on_host = function});
  return capturing;
}

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "as the test wished", CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!load_status) *module = reinterpret_cast<CUmodule>(new CUfunc_st{static_cast<const char*>(image)});
  return static_cast<CUresult>(load_status);
}
CUresult cuModuleUnload(CUmodule module) { return delete reinterpret_cast<CUfunction>(module), CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  return (*function)->image.ends_with(std::string(" ") + name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->most_shared = value;
  return CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr* place, size_t size) {
  *place = reinterpret_cast<CUdeviceptr>(memset(aligned_alloc(256, size), 0xff, size));
  ++allocations;
  return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr place) {
  free(reinterpret_cast<void*>(place));
  --allocations;
  return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream) {
  return memcpy(reinterpret_cast<void*>(to), from, size), CUDA_SUCCESS;
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyHtoDAsync(to, reinterpret_cast<void*>(from), size, stream);
}
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = reinterpret_cast<CUstream>(64);
  return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  capturing = new CUgraphExec_st;
  return stream && mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamEndCapture(CUstream, CUgraph* graph) {
  return *graph = reinterpret_cast<CUgraph>(capturing), capturing = nullptr, CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  ++live_graphs;
  return *made = new CUgraphExec_st(*reinterpret_cast<CUgraphExec>(graph)), CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec graph) { return --live_graphs, delete graph, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return delete reinterpret_cast<CUgraphExec>(graph), CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  for (const Launch& launch : *graph) run(launch);
  return ++graph_launches, CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned height,
                        unsigned depth, unsigned shared, CUstream stream, void** places, void** extra) {
  const bool fits = x && y && z && y < 65536 && z < 65536 && threads % 32 == 0 && height * depth == 1;
  if (!fits || extra || static_cast<int>(shared) > function->most_shared) return CUDA_ERROR_INVALID_VALUE;
  Launch launch{function, {x, y, z}, {}};
  for (int i = 0; i < std::stoi(function->image); ++i) launch.values.push_back(*static_cast<long long*>(places[i]));
  if (capturing && !stream) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  capturing ? capturing->push_back(launch) : run(launch);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** places, void** extra) {
  const bool is_dependent = config->numAttrs == 1 &&
                            config->attrs[0].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                            config->attrs[0].value.programmaticStreamSerializationAllowed == 1;
  const bool follows_no_kernel = capturing && (capturing->empty() || capturing->back().on_host);
  if (!is_dependent || follows_no_kernel) return CUDA_ERROR_INVALID_VALUE;
  if (capturing && dependent_status) return static_cast<CUresult>(dependent_status);
  ++dependent_launches;
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, places, extra);
}

// cuda.bindings finds each function through this one.
CUresult cuGetProcAddress(const char* name, void** address, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  static const std::map<std::string, void*> functions = {
      {"cuGetErrorString", reinterpret_cast<void*>(cuGetErrorString)},
      {"cuModuleLoadData", reinterpret_cast<void*>(cuModuleLoadData)},
      {"cuModuleGetFunction", reinterpret_cast<void*>(cuModuleGetFunction)},
      {"cuLaunchKernel", reinterpret_cast<void*>(cuLaunchKernel)},
      {"cuLaunchKernelEx", reinterpret_cast<void*>(cuLaunchKernelEx)},
      {"cuFuncSetAttribute", reinterpret_cast<void*>(cuFuncSetAttribute)},
      {"cuStreamBeginCapture", reinterpret_cast<void*>(cuStreamBeginCapture)},
      {"cuStreamEndCapture", reinterpret_cast<void*>(cuStreamEndCapture)},
      {"cuGraphInstantiateWithFlags", reinterpret_cast<void*>(cuGraphInstantiateWithFlags)},
      {"cuGraphDestroy", reinterpret_cast<void*>(cuGraphDestroy)},
      {"cuGraphExecDestroy", reinterpret_cast<void*>(cuGraphExecDestroy)},
      {"cuGraphLaunch", reinterpret_cast<void*>(cuGraphLaunch)},
  };
  *address = functions.contains(name) ? functions.at(name) : nullptr;
  return CUDA_SUCCESS;
}
