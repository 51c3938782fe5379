// The pretend H100, which runtime.cpp and driver.cpp both call. Its memory is the host's, and it runs no kernel.
// It keeps the rules that CUDA's documentation gives, and writes a line to its log for each call that breaks one.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace card {

constexpr int kCudaVersion = 13000;
constexpr int kCapability = 90;
constexpr size_t kMemoryBytes = size_t{4} << 30;
constexpr char kName[] = "Pretend H100";

// Appends a line to the file that PRETEND_GPU_LOG names.
void log(const std::string& line);
CUresult refuse(CUresult status, const std::string& cause);
int attribute(int which);
void* new_handle();

// Starts CUDA in this process. A process that was forked after that cannot use it.
CUresult initialize();
// The context is current only in a thread that has bound it, as most of the runtime's functions do.
bool& has_context();

CUresult allocate(void** address, size_t bytes, bool on_host);
CUresult release(void* address);
size_t used_bytes();
bool is_on_device(const void* address, size_t bytes = 1);
bool is_pinned(const void* address);

// A piece of work on a stream. `run` is called at once, or else at each launch of the graph that captured it.
struct Work {
  std::string name;
  std::function<CUresult()> run;
};

CUresult enqueue(CUstream stream, Work work);
CUresult copy(void* target, const void* source, size_t bytes, CUstream stream);
CUresult fill(void* target, const void* pattern, size_t pattern_bytes, size_t count, CUstream stream);

// Refuses a call that waits for the whole device or changes its memory, if a capture forbids that.
CUresult outside_capture(const char* call);
CUresult wait_for(CUstream stream, const char* call);
CUstreamCaptureMode& thread_capture_mode();

CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode);
CUresult end_capture(CUstream stream, CUgraph* graph);
// Returns 0 for a stream that is not being captured.
unsigned long long capture_id(CUstream stream);
CUgraph captured_graph(CUstream stream);
CUresult record_event(CUevent event, CUstream stream);
CUresult wait_for_event(CUstream stream, CUevent event);
CUresult wait_for_event_on_host(CUevent event);
size_t node_count(CUgraph graph);
CUresult instantiate(CUgraphExec* executable, CUgraph graph);
CUresult launch_graph(CUgraphExec executable, CUstream stream);
CUresult destroy_graph(void* graph_or_executable);

}  // namespace card

#define RETURN_IF_FAILED(call)                  \
  do {                                          \
    if (const auto status = call) return status; \
  } while (false)
