// Copies a CUDA artifact's recurrent states and rings on the GPU, as the `memory` of sequence_history.h.
#pragma once

#include <cstddef>
#include <map>

#include "driver_api.h"

namespace {

// Each buffer is allocated when it is first needed, so a model with only whole KV caches has none.
using SnapshotBuffers = std::map<int, driver::Owned>;

struct Snapshots {
  SnapshotBuffers& buffers;
  driver::DeviceAddress states;
  size_t bytes;
  driver::Handle stream;

  void save(int copy) {
    if (!buffers[copy]) buffers[copy] = driver::create("cuMemAlloc_v2", "cuMemFree_v2", bytes);
    driver::call("cuMemcpyDtoDAsync_v2", address_of(copy), states, bytes, stream);
  }

  void restore(int copy) { driver::call("cuMemcpyDtoDAsync_v2", states, address_of(copy), bytes, stream); }

  // The sequence starts again at position 0, where the kernels read nothing of the old states.
  void clear() {}

  driver::DeviceAddress address_of(int copy) const {
    return reinterpret_cast<driver::DeviceAddress>(buffers.at(copy).get());
  }
};

}  // namespace
