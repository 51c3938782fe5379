// One sequence of tokens on a copy of the model. Each call is checked whole before any of it runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "container.h"
#include "qtool.h"

namespace qtool {

// qtool.h says what each method does. They throw a Failure.
class Context {
 public:
  Context(int threads, const qtool_options& options);

  int threads() const { return container_.threads(); }
  int32_t length() const { return tokens_.size(); }

  void step(std::span<const int32_t> tokens, int32_t rows, std::span<float> logits);
  void truncate(int32_t length);
  void draft(int32_t next_token, std::span<int32_t> guesses);

 private:
  void check_room(int64_t count) const;
  void append(std::span<const int32_t> tokens, int32_t rows, float* logits);
  void forward(std::span<const int32_t> tokens, int64_t first_position, int32_t rows, float* logits);

  Container container_;
  const bool uses_mtp_;
  std::vector<int32_t> tokens_;
  int32_t followed_ = 0;  // The MTP head's cache is true to the sequence at this many positions.
  bool has_failed_ = false;
};

}  // namespace qtool
