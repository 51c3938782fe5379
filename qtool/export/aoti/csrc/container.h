// One loaded copy of the artifact's model. It is the same AOTInductor container that torch's loaders make, so both
// interfaces run the same code.
#pragma once

#include <cstdint>
#include <span>

#include "workers.h"

struct AOTInductorModelContainerOpaque;

namespace qtool {

class Container {
 public:
  Container(int threads, int32_t gpu);
  ~Container();

  int threads() const { return workers_.count(); }

  // Calls the artifact's forward, with the tokens cut into `rows` equal rows. `logits` may be null.
  void forward(std::span<const int32_t> tokens, int64_t first_position, int64_t rows, float* logits);

 private:
  Workers workers_;
  const int32_t gpu_;
  AOTInductorModelContainerOpaque* handle_ = nullptr;
};

}  // namespace qtool
