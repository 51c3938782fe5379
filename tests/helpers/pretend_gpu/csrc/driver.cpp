// The pretend libcuda.so.1. It is compiled against the real cuda.h, so its names and signatures are the real ones.
// It checks each launch against the kernel's own cubin.
#include <dlfcn.h>

#include <cstdio>

#include "card.h"
#include "cubin.h"

struct CUmod_st {
  Cubin cubin;
  bool is_loaded = true;
};

struct CUfunc_st {
  std::string name;
  CUmodule module;
  KernelFacts facts;
  size_t most_dynamic_shared_bytes;
};

namespace {

const CUcontext kContext = reinterpret_cast<CUcontext>(0x100);
thread_local std::vector<bool> pushed_contexts;

CUresult require_context(const char* call) {
  RETURN_IF_FAILED(card::initialize());
  if (card::has_context()) return CUDA_SUCCESS;
  return card::refuse(CUDA_ERROR_INVALID_CONTEXT, std::string(call) + " in a thread that has no context");
}

template <class Value, class Given>
CUresult give(Value* result, Given value) {
  *result = (Value)value;
  return CUDA_SUCCESS;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult require_device_memory(const char* call, CUdeviceptr address) {
  RETURN_IF_FAILED(require_context(call));
  if (card::is_on_device(pointer(address))) return CUDA_SUCCESS;
  return card::refuse(CUDA_ERROR_INVALID_VALUE, std::string(call) + " of memory that is not on the device");
}

bool is_dependent(const CUlaunchConfig& config) {
  for (unsigned index = 0; index < config.numAttrs; ++index) {
    const CUlaunchAttribute& attribute = config.attrs[index];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      return attribute.value.programmaticStreamSerializationAllowed;
    }
  }
  return false;
}

const char* fault_of(const CUlaunchConfig& config, const CUfunc_st& function) {
  const KernelFacts& facts = function.facts;
  const unsigned threads = config.blockDimX * config.blockDimY * config.blockDimZ;
  if (!config.gridDimX || !config.gridDimY || !config.gridDimZ) return "its grid is empty";
  if (config.gridDimY > 65535 || config.gridDimZ > 65535) return "its grid is too large";
  if (!threads || threads > facts.most_threads) return "it cannot have so many threads";
  if (facts.required_threads && threads != facts.required_threads) return "it needs another number of threads";
  if (config.sharedMemBytes > function.most_dynamic_shared_bytes) return "it has not asked for so much shared memory";
  // A real driver would start such a kernel before its inputs are ready.
  if (is_dependent(config) && !facts.waits_for_earlier_grid) return "it is dependent, but never waits";
  return nullptr;
}

// A cubin does not say which parameters are pointers. These are those of 8 bytes in the range of Linux's mappings.
std::vector<void*> addresses_among(void** arguments, const KernelFacts& facts) {
  std::vector<void*> addresses;
  for (const auto [place, bytes] : facts.parameter_bytes) {
    const uint64_t value = bytes == sizeof(void*) ? *static_cast<uint64_t*>(arguments[place]) : 0;
    if (value >> 40 && !(value >> 47)) addresses.push_back(pointer(value));
  }
  return addresses;
}

}  // namespace

CUresult cuInit(unsigned) { return card::initialize(); }
CUresult cuDriverGetVersion(int* version) { return give(version, card::kCudaVersion); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused by the pretend GPU"); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR_PRETEND"); }
// NVIDIA's own libraries ask for the driver's private functions. NVRTC does without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// The library has only the variants that cuda.h declares, so the latest one is right. The exceptions are the few
// names that gained a second variant in CUDA 13, and kept their first.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, name);
  if (!*function || version >= card::kCudaVersion) {
    for (const char* suffix : {"_v2", "_v3", "_v4"}) {
      if (void* const later = dlsym(library, (std::string(name) + suffix).c_str())) *function = later;
    }
  }
  if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return index ? CUDA_ERROR_INVALID_DEVICE : give(device, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, card::attribute(which));
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, kContext); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, 1);
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, card::has_context() ? kContext : nullptr); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&card::has_context(), context != nullptr); }
CUresult cuCtxPushCurrent(CUcontext context) {
  pushed_contexts.push_back(card::has_context());
  return cuCtxSetCurrent(context);
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (pushed_contexts.empty()) return card::refuse(CUDA_ERROR_INVALID_CONTEXT, "popping a context that was not pushed");
  if (context) cuCtxGetCurrent(context);
  card::has_context() = pushed_contexts.back();
  pushed_contexts.pop_back();
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return card::has_context() ? give(device, 0) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxSynchronize() { return card::outside_capture(__func__); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  RETURN_IF_FAILED(require_context(__func__));
  if (!bytes) return card::refuse(CUDA_ERROR_INVALID_VALUE, "cuMemAlloc of no bytes");
  return card::allocate(reinterpret_cast<void**>(address), bytes, /*on_host=*/false);
}
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  RETURN_IF_FAILED(require_context(__func__));
  return card::allocate(address, bytes, /*on_host=*/true);
}
CUresult cuMemAllocHost(void** address, size_t bytes) { return cuMemHostAlloc(address, bytes, 0); }
CUresult cuMemFree(CUdeviceptr address) { return card::release(pointer(address)); }
CUresult cuMemFreeHost(void* address) { return card::release(address); }

// Triton asks this of each tensor, and gives its own error for one that the device cannot reach.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return card::refuse(CUDA_ERROR_NOT_SUPPORTED, __func__);
  if (!card::is_on_device(pointer(address)) && !card::is_pinned(pointer(address))) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<CUdeviceptr*>(result), address);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  RETURN_IF_FAILED(require_device_memory(__func__, target));
  return card::copy(pointer(target), source, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  RETURN_IF_FAILED(require_device_memory(__func__, source));
  return card::copy(target, pointer(source), bytes, stream);
}
// An artifact copies its kernels' results with this. They are zeros here, whatever their memory last held.
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  RETURN_IF_FAILED(require_device_memory(__func__, source));
  RETURN_IF_FAILED(cuMemcpyHtoDAsync(target, pointer(source), bytes, stream));
  return cuMemsetD8Async(target, 0, bytes, stream);
}
CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return cuMemcpyHtoDAsync(target, source, bytes, nullptr);
}
CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoHAsync(target, source, bytes, nullptr);
}
CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  return card::fill(pointer(target), &value, sizeof value, count, stream);
}
CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
  return card::fill(pointer(target), &value, sizeof value, count, stream);
}
CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t count) {
  return cuMemsetD8Async(target, value, count, nullptr);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  RETURN_IF_FAILED(require_context(__func__));
  if (!Cubin::is_one(image)) return card::refuse(CUDA_ERROR_INVALID_IMAGE, "a module that is no cubin");
  const Cubin cubin(image);
  if (cubin.capability() != card::kCapability) return card::refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "another GPU's cubin");
  return give(module, new CUmod_st{cubin});
}
CUresult cuModuleUnload(CUmodule module) { return give(&module->is_loaded, false); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto facts = module->cubin.kernel(name);
  if (!facts) return card::refuse(CUDA_ERROR_NOT_FOUND, std::string(name) + ", which its cubin lacks");
  const size_t shared_bytes = card::attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  return give(function, new CUfunc_st{name, module, *facts, shared_bytes - facts->static_shared_bytes});
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(value, function->facts.most_threads);
  if (which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return give(value, function->facts.static_shared_bytes);
  return give(value, 0);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  // Triton first tries an attribute of later drivers, and counts on this answer from the others.
  if (which > CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE) return CUDA_ERROR_INVALID_VALUE;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  const size_t most = card::attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (value + function->facts.static_shared_bytes > most) {
    return card::refuse(CUDA_ERROR_INVALID_VALUE, function->name + ": it asks for too much shared memory");
  }
  return give(&function->most_dynamic_shared_bytes, value);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) { return give(blocks, 2); }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  RETURN_IF_FAILED(require_context(__func__));
  if (const char* const fault = fault_of(*config, *function)) {
    return card::refuse(CUDA_ERROR_INVALID_VALUE, function->name + ": " + fault);
  }
  // A graph keeps these addresses, so they are checked again at each of its launches.
  const auto run = [function, addresses = addresses_among(arguments, function->facts)] {
    if (!function->module->is_loaded) return card::refuse(CUDA_ERROR_INVALID_HANDLE, function->name + ": it is unloaded");
    for (const void* address : addresses) {
      if (card::is_on_device(address) || card::is_pinned(address)) continue;
      return card::refuse(CUDA_ERROR_ILLEGAL_ADDRESS, function->name + ": a pointer is freed, or is the host's");
    }
    return CUDA_SUCCESS;
  };
  const std::string name = function->name + (is_dependent(*config) ? ":dependent" : "");
  card::log("launch " + name);
  return card::enqueue(config->hStream, {name, run});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  const CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, arguments, extra);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  RETURN_IF_FAILED(require_context(__func__));
  return give(stream, card::new_handle());
}
CUresult cuStreamSynchronize(CUstream stream) { return card::wait_for(stream, __func__); }
CUresult cuStreamQuery(CUstream stream) { return card::wait_for(stream, __func__); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) { return card::wait_for_event(stream, event); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { return card::begin_capture(stream, mode); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) { return card::end_capture(stream, graph); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, card::capture_id(stream) != 0);
}

CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, card::new_handle()); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return card::record_event(event, stream); }
CUresult cuEventSynchronize(CUevent event) { return card::wait_for_event_on_host(event); }
CUresult cuEventQuery(CUevent event) { return card::wait_for_event_on_host(event); }

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return card::instantiate(executable, graph);
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  RETURN_IF_FAILED(require_context(__func__));
  return card::launch_graph(executable, stream);
}
CUresult cuGraphDestroy(CUgraph graph) { return card::destroy_graph(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return card::destroy_graph(executable); }
