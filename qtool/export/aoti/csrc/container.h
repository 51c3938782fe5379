// One loaded copy of the artifact's model. It is the same AOTInductor container that torch's loaders make, so both
// interfaces run the same code.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <span>

#include "workers.h"

struct AOTInductorModelContainerOpaque;

namespace qtool {

class Container {
 public:
  Container(int threads, int32_t gpu);
  ~Container();

  int threads() const { return workers_->count(); }

  // Calls the artifact's forward, with the tokens cut into `rows` equal rows. `logits` may be null.
  void forward(std::span<const int32_t> tokens, int64_t first_position, int64_t rows, float* logits);

 private:
  // A forked process has none of the workers' threads, and would wait for ever if it ended them.
  void abandon_workers() { static_cast<void>(workers_.release()); }

  std::unique_ptr<Workers> workers_;
  pid_t workers_process_;
  const int32_t gpu_;
  AOTInductorModelContainerOpaque* handle_ = nullptr;
};

}  // namespace qtool
