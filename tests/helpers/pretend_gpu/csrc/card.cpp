#include "card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

namespace card {
namespace {

using Graph = std::vector<Work>;
using Blocks = std::map<const char*, size_t>;

struct Capture {
  unsigned long long id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUstream origin;
  CUgraph graph;
  bool is_invalidated = false;
};

struct State {
  std::recursive_mutex mutex;
  pid_t process = 0;
  Blocks device_blocks;
  Blocks pinned_blocks;
  size_t used_bytes = 0;
  std::map<void*, Graph> graphs;
  std::map<CUstream, std::shared_ptr<Capture>> captures;
  std::map<CUevent, std::weak_ptr<Capture>> captured_events;
};

// This is never destroyed, since torch frees memory late in a process's exit.
State& state = *new State;

using Lock = std::lock_guard<std::recursive_mutex>;

bool contains(const Blocks& blocks, const void* address, size_t bytes) {
  const Lock lock(state.mutex);
  const char* const start = static_cast<const char*>(address);
  auto block = blocks.upper_bound(start);
  if (block == blocks.begin()) return false;
  --block;
  return start + bytes <= block->first + block->second;
}

std::shared_ptr<Capture> capture_of(CUstream stream) {
  const Lock lock(state.mutex);
  const auto found = state.captures.find(stream);
  return found == state.captures.end() ? nullptr : found->second;
}

CUresult invalidate(Capture& capture, const std::string& call) {
  capture.is_invalidated = true;
  return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call + " during a capture");
}

}  // namespace

void log(const std::string& line) {
  const char* const path = std::getenv("PRETEND_GPU_LOG");
  if (!path) return;
  const int file = open(path, O_WRONLY | O_APPEND | O_CREAT, 0644);
  const std::string text = line + "\n";
  if (write(file, text.data(), text.size()) < 0) std::abort();
  close(file);
}

CUresult refuse(CUresult status, const std::string& cause) {
  log("refused " + cause);
  std::fprintf(stderr, "The pretend GPU refused %s.\n", cause.c_str());
  return status;
}

int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kCapability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return kCapability % 10;
    default: return 0;
  }
}

void* new_handle() {
  static std::atomic<uintptr_t> last = 0x1000;
  return reinterpret_cast<void*>(last += 64);
}

CUresult initialize() {
  if (!state.process) state.process = getpid();
  if (state.process == getpid()) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_NOT_INITIALIZED, "a process that was forked after its parent had started CUDA");
}

bool& has_context() {
  thread_local bool is_bound = false;
  return is_bound;
}

CUresult allocate(void** address, size_t bytes, bool on_host) {
  RETURN_IF_FAILED(outside_capture("an allocation"));
  const Lock lock(state.mutex);
  *address = nullptr;
  if (!bytes) return CUDA_SUCCESS;
  if (!on_host && state.used_bytes + bytes > kMemoryBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  void* const block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  (on_host ? state.pinned_blocks : state.device_blocks)[static_cast<char*>(block)] = bytes;
  if (!on_host) state.used_bytes += bytes;
  *address = block;
  return CUDA_SUCCESS;
}

CUresult release(void* address) {
  if (!address) return CUDA_SUCCESS;
  RETURN_IF_FAILED(outside_capture("freeing memory"));
  const Lock lock(state.mutex);
  auto block = state.device_blocks.extract(static_cast<char*>(address));
  if (block) {
    state.used_bytes -= block.mapped();
  } else {
    block = state.pinned_blocks.extract(static_cast<char*>(address));
  }
  if (!block) return refuse(CUDA_ERROR_INVALID_VALUE, "freeing memory that is not allocated");
  munmap(address, block.mapped());
  return CUDA_SUCCESS;
}

size_t used_bytes() { return state.used_bytes; }

bool is_on_device(const void* address, size_t bytes) { return contains(state.device_blocks, address, bytes); }

bool is_pinned(const void* address) { return contains(state.pinned_blocks, address, 1); }

CUresult enqueue(CUstream stream, Work work) {
  const Lock lock(state.mutex);
  if (const auto capture = capture_of(stream)) {
    if (capture->is_invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    state.graphs[capture->graph].push_back(std::move(work));
    return CUDA_SUCCESS;
  }
  // A real driver would run this work once, and silently leave it out of the graph.
  for (const auto& [_, capture] : state.captures) {
    if (capture->thread == std::this_thread::get_id()) return invalidate(*capture, work.name + " on another stream");
  }
  return work.run();
}

CUresult copy(void* target, const void* source, size_t bytes, CUstream stream) {
  if (!bytes) return CUDA_SUCCESS;
  const bool is_captured = capture_id(stream);
  const auto run = [=] {
    for (const void* address : {static_cast<const void*>(target), source}) {
      const bool is_on_host = !is_on_device(address);
      if (!is_on_host && !is_on_device(address, bytes)) {
        return refuse(CUDA_ERROR_INVALID_VALUE, "a copy past the end of an allocation");
      }
      if (is_on_host && is_captured && !is_pinned(address)) {
        return refuse(CUDA_ERROR_INVALID_VALUE, "a graph's copy of memory that is freed or not pinned");
      }
    }
    std::memmove(target, source, bytes);
    return CUDA_SUCCESS;
  };
  return enqueue(stream, {"copy", run});
}

CUresult fill(void* target, const void* pattern, size_t pattern_bytes, size_t count, CUstream stream) {
  if (!count) return CUDA_SUCCESS;
  const std::string bytes(static_cast<const char*>(pattern), pattern_bytes);
  const auto run = [=] {
    if (!is_on_device(target, count * bytes.size())) {
      return refuse(CUDA_ERROR_INVALID_VALUE, "filling memory that is not allocated");
    }
    for (size_t index = 0; index < count; ++index) {
      bytes.copy(static_cast<char*>(target) + index * bytes.size(), bytes.size());
    }
    return CUDA_SUCCESS;
  };
  return enqueue(stream, {"fill", run});
}

CUstreamCaptureMode& thread_capture_mode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

CUresult outside_capture(const char* call) {
  const Lock lock(state.mutex);
  const CUstreamCaptureMode own_mode = thread_capture_mode();
  if (own_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (const auto& [_, capture] : state.captures) {
    const bool is_own = capture->thread == std::this_thread::get_id();
    const bool binds_its_thread = capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool binds_others = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && own_mode == capture->mode;
    if (is_own ? binds_its_thread : binds_others) return invalidate(*capture, call);
  }
  return CUDA_SUCCESS;
}

CUresult wait_for(CUstream stream, const char* call) {
  const auto capture = capture_of(stream);
  return capture ? invalidate(*capture, call) : outside_capture(call);
}

CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode) {
  if (!stream || stream == CU_STREAM_LEGACY) {
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capture of the default stream");
  }
  const Lock lock(state.mutex);
  if (capture_of(stream)) return refuse(CUDA_ERROR_ILLEGAL_STATE, "a capture within a capture");
  const auto graph = static_cast<CUgraph>(new_handle());
  state.graphs[graph] = {};
  const Capture capture{reinterpret_cast<uintptr_t>(graph), mode, std::this_thread::get_id(), stream, graph};
  state.captures[stream] = std::make_shared<Capture>(capture);
  return CUDA_SUCCESS;
}

CUresult end_capture(CUstream stream, CUgraph* graph) {
  const Lock lock(state.mutex);
  const auto capture = capture_of(stream);
  if (!capture || capture->origin != stream) {
    return refuse(CUDA_ERROR_ILLEGAL_STATE, "the end of a capture that this stream did not begin");
  }
  std::erase_if(state.captures, [&](const auto& entry) { return entry.second == capture; });
  *graph = capture->is_invalidated ? nullptr : capture->graph;
  return capture->is_invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

unsigned long long capture_id(CUstream stream) {
  const auto capture = capture_of(stream);
  return capture ? capture->id : 0;
}

CUgraph captured_graph(CUstream stream) {
  const auto capture = capture_of(stream);
  return capture ? capture->graph : nullptr;
}

CUresult record_event(CUevent event, CUstream stream) {
  const Lock lock(state.mutex);
  state.captured_events[event] = capture_of(stream);
  return CUDA_SUCCESS;
}

CUresult wait_for_event(CUstream stream, CUevent event) {
  const Lock lock(state.mutex);
  if (const auto capture = state.captured_events[event].lock()) {
    state.captures[stream] = capture;  // The stream joins the capture.
  } else if (const auto own = capture_of(stream)) {
    return invalidate(*own, "a wait for an event from outside");
  }
  return CUDA_SUCCESS;
}

CUresult wait_for_event_on_host(CUevent event) {
  const Lock lock(state.mutex);
  const auto capture = state.captured_events[event].lock();
  return capture ? invalidate(*capture, "a wait for an event") : outside_capture("a wait for an event");
}

size_t node_count(CUgraph graph) {
  const Lock lock(state.mutex);
  return state.graphs.at(graph).size();
}

CUresult instantiate(CUgraphExec* executable, CUgraph graph) {
  const Lock lock(state.mutex);
  if (!state.graphs.contains(graph)) return refuse(CUDA_ERROR_INVALID_VALUE, "a graph that does not exist");
  *executable = static_cast<CUgraphExec>(new_handle());
  state.graphs[*executable] = state.graphs[graph];
  return CUDA_SUCCESS;
}

CUresult launch_graph(CUgraphExec executable, CUstream stream) {
  if (const auto capture = capture_of(stream)) return invalidate(*capture, "the launch of a graph");
  const auto run = [executable] {
    const auto found = state.graphs.find(executable);
    if (found == state.graphs.end()) return refuse(CUDA_ERROR_INVALID_VALUE, "a graph that has been destroyed");
    std::string line = "graph";
    for (const Work& work : found->second) {
      RETURN_IF_FAILED(work.run());
      line += " " + work.name;
    }
    log(line);
    return CUDA_SUCCESS;
  };
  return enqueue(stream, {"graph", run});
}

CUresult destroy_graph(void* graph_or_executable) {
  const Lock lock(state.mutex);
  if (state.graphs.erase(graph_or_executable)) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_VALUE, "destroying a graph that does not exist");
}

}  // namespace card

// Each function that neither runtime.cpp nor driver.cpp defines calls this.
extern "C" int pretend_gpu_lacks(const char* name) {
  return card::refuse(CUDA_ERROR_NOT_SUPPORTED, std::string(name) + ", which it does not imitate");
}
