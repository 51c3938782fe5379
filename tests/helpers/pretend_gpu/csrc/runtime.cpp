// The pretend CUDA runtime, which is preloaded, and so hides the real one from torch. The real one would need
// parts of the driver that NVIDIA does not document. The runtime and the driver give an error the same number.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "card.h"

namespace {

constexpr float kElapsedMilliseconds = 1;  // This is the time between any two events.

// As the real runtime does, this binds the context to the calling thread.
cudaError_t in_context(const std::function<CUresult()>& call) {
  CUresult status = card::initialize();
  if (status == CUDA_SUCCESS) {
    card::has_context() = true;
    status = call();
  }
  return static_cast<cudaError_t>(status);
}

template <class Value, class Given>
cudaError_t give(Value* result, Given value) {
  *result = (Value)value;
  return static_cast<cudaError_t>(card::initialize());
}

// torch's own kernels and cuBLAS's are not checked, but they take their place in a graph.
cudaError_t launch_unchecked(cudaStream_t stream) {
  return in_context([=] { return card::enqueue(stream, {"torch", [] { return CUDA_SUCCESS; }}); });
}

struct CallConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local CallConfiguration pushed_call;

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) {
  *version = card::kCudaVersion;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaSetDevice(int device) {
  return in_context([=] { return device ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS; });
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, card::attribute(which)); }
cudaError_t cudaDeviceSynchronize() {
  return in_context([] { return card::outside_capture("cudaDeviceSynchronize"); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp found{};
  std::strcpy(found.name, card::kName);
  found.totalGlobalMem = card::kMemoryBytes;
  found.major = card::attribute(cudaDevAttrComputeCapabilityMajor);
  found.minor = card::attribute(cudaDevAttrComputeCapabilityMinor);
  found.warpSize = card::attribute(cudaDevAttrWarpSize);
  found.l2CacheSize = card::attribute(cudaDevAttrL2CacheSize);
  found.multiProcessorCount = card::attribute(cudaDevAttrMultiProcessorCount);
  found.maxThreadsPerBlock = card::attribute(cudaDevAttrMaxThreadsPerBlock);
  found.maxThreadsPerMultiProcessor = card::attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  found.maxBlocksPerMultiProcessor = card::attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  found.regsPerBlock = card::attribute(cudaDevAttrMaxRegistersPerBlock);
  found.regsPerMultiprocessor = card::attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  found.sharedMemPerBlock = card::attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  found.sharedMemPerBlockOptin = card::attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  found.sharedMemPerMultiprocessor = card::attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  found.memoryBusWidth = card::attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; ++axis) {
    found.maxGridSize[axis] = card::attribute(cudaDevAttrMaxGridDimX + axis);
    found.maxThreadsDim[axis] = card::attribute(cudaDevAttrMaxBlockDimX + axis);
  }
  return give(properties, found);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto find = reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(driver, "cuGetProcAddress_v2"));
  find(name, function, version, 0, reinterpret_cast<CUdriverProcAddressQueryResult*>(result));
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return in_context([=] { return card::allocate(address, bytes, /*on_host=*/false); });
}
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return in_context([=] { return card::allocate(address, bytes, /*on_host=*/true); });
}
cudaError_t cudaFree(void* address) {
  return in_context([=] { return card::release(address); });
}
cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = card::kMemoryBytes;
  return give(free, card::kMemoryBytes - card::used_bytes());
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  cudaPointerAttributes found{};
  if (card::is_on_device(address)) found.type = cudaMemoryTypeDevice;
  if (card::is_pinned(address)) found.type = cudaMemoryTypeHost;
  return give(attributes, found);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return in_context([=] { return card::copy(target, source, bytes, stream); });
}
cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}
cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source, size_t source_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  for (size_t row = 0; row < height; ++row) {
    char* const target_row = static_cast<char*>(target) + row * target_pitch;
    const char* const source_row = static_cast<const char*>(source) + row * source_pitch;
    RETURN_IF_FAILED(cudaMemcpyAsync(target_row, source_row, width, kind, stream));
  }
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  const char byte = value;
  return in_context([&] { return card::fill(target, &byte, 1, bytes, stream); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = static_cast<cudaStream_t>(card::new_handle());
  return cudaSetDevice(0);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context([=] { return card::wait_for(stream, "cudaStreamSynchronize"); });
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return in_context([=] { return card::wait_for(stream, "cudaStreamQuery"); });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return in_context([=] { return card::wait_for_event(stream, event); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return give(event, card::new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context([=] { return card::record_event(event, stream); });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return in_context([=] { return card::wait_for_event_on_host(event); });
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }
cudaError_t cudaEventElapsedTime(float* time, cudaEvent_t, cudaEvent_t) { return give(time, kElapsedMilliseconds); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return give(mode, std::exchange(card::thread_capture_mode(), static_cast<CUstreamCaptureMode>(*mode)));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return in_context([=] { return card::begin_capture(stream, static_cast<CUstreamCaptureMode>(mode)); });
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return in_context([=] { return card::end_capture(stream, graph); });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, card::capture_id(stream) != 0);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependency_count) {
  if (id) *id = card::capture_id(stream);
  if (graph) *graph = card::captured_graph(stream);
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, card::node_count(graph));
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return in_context([=] { return card::instantiate(executable, graph); });
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return in_context([=] { return card::launch_graph(executable, stream); });
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return static_cast<cudaError_t>(card::destroy_graph(graph)); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return static_cast<cudaError_t>(card::destroy_graph(executable));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  cudaFuncAttributes found{};
  found.maxThreadsPerBlock = card::attribute(cudaDevAttrMaxThreadsPerBlock);
  found.ptxVersion = card::kCapability;
  found.binaryVersion = card::kCapability;
  return give(attributes, found);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return give(blocks, 2);
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_unchecked(stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch_unchecked(config->stream);
}

extern "C" {

// nvcc turns kernel<<<...>>>(...) into calls of these four.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_call = {grid, block, shared_bytes, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_call.grid;
  *block = pushed_call.block;
  *shared_bytes = pushed_call.shared_bytes;
  return give(stream, pushed_call.stream);
}
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void*) { return give(kernel, card::new_handle()); }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_unchecked(stream);
}

// The rest of cuBLAS does nothing, but torch needs it to find an algorithm.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return give(found, 1);
}

}  // extern "C"
