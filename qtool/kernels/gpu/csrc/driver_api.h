// Calls NVIDIA's driver from an artifact. The library is opened by name, so neither its header nor a copy to
// link against is needed to build one.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

void require(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error("qtool: " + message);
}

namespace driver {

using Handle = void*;
using DeviceAddress = uint64_t;

// These values are those of cuda.h.
constexpr int kSuccess = 0;
constexpr int kErrorNoBinaryForGpu = 209;
constexpr int kAttributeMaxDynamicSharedBytes = 8;
constexpr unsigned kStreamNonBlocking = 1;
constexpr int kCaptureModeThreadLocal = 1;
constexpr int kAttributeProgrammaticStreamSerialization = 6;

// This is CUlaunchAttribute. Its value is a union of 64 bytes, of which an int is the only member used here.
struct LaunchAttribute {
  int id;
  alignas(8) int value;
  char rest_of_value[60];
};
static_assert(offsetof(LaunchAttribute, value) == 8 && sizeof(LaunchAttribute) == 72);

// This is CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
static_assert(offsetof(LaunchConfig, stream) == 32 && sizeof(LaunchConfig) == 56);

// Returns the function's status. The arguments must have exactly the types that cuda.h declares.
template <class... Arguments>
int try_call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  require(function, std::string("NVIDIA's driver is absent, or too old to have ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  const int status = try_call(name, arguments...);
  if (status == kSuccess) return;
  require(status != kErrorNoBinaryForGpu, "this artifact was built for another GPU. Export it again on this one.");
  const char* cause = nullptr;
  try_call("cuGetErrorString", status, &cause);
  require(false, std::string(name) + " failed: " + (cause ? cause : std::to_string(status)));
}

struct Release {
  const char* function;

  void operator()(Handle handle) const { try_call(function, handle); }
};

// This owns one of the driver's objects, and gives it back by the function that its `Release` names.
using Owned = std::unique_ptr<void, Release>;

// Calls `constructor`, whose first parameter receives the new object.
template <class... Arguments>
Owned create(const char* constructor, const char* destructor, Arguments... arguments) {
  Handle handle = nullptr;
  call(constructor, &handle, arguments...);
  return Owned(handle, Release{destructor});
}

// A dependent kernel may start before the one ahead of it ends, and so must wait for that by itself.
void launch_kernel(Handle function, LaunchConfig config, void** arguments, bool is_dependent) {
  void** const no_extra_options = nullptr;
  if (!is_dependent) {
    call("cuLaunchKernel", function, config.grid[0], config.grid[1], config.grid[2], config.block[0], config.block[1],
         config.block[2], config.shared_bytes, config.stream, arguments, no_extra_options);
    return;
  }
  LaunchAttribute attribute{.id = kAttributeProgrammaticStreamSerialization, .value = 1, .rest_of_value = {}};
  config.attributes = &attribute;
  config.attribute_count = 1;
  call("cuLaunchKernelEx", &config, function, arguments, no_extra_options);
}

// Returns a graph, ready to launch, of the work that `enqueue` puts on `stream`. None of that work runs.
template <class Enqueue>
Owned capture_graph(Handle stream, Enqueue enqueue) {
  call("cuStreamBeginCapture_v2", stream, kCaptureModeThreadLocal);
  Handle graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    try_call("cuStreamEndCapture", stream, &graph);  // While it captures, a thread cannot even free memory.
    const Owned unfinished(graph, Release{"cuGraphDestroy"});
    throw;
  }
  call("cuStreamEndCapture", stream, &graph);
  const Owned captured(graph, Release{"cuGraphDestroy"});
  const uint64_t no_flags = 0;
  return create("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, no_flags);
}

}  // namespace driver
}  // namespace
