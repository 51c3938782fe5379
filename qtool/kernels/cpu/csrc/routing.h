// Chooses each token's experts, and groups those choices by expert. This is little work, so all the paths share it.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace qtool {

// `ExtendedOps.route` in kernels/interface.py says how these settings choose.
struct Routing {
  int64_t experts;
  int64_t top_k;
  bool sigmoid;
  bool normalize;
  int64_t groups;
  int64_t top_groups;
  float scale;
  const float* choice_bias;  // [experts], or null
};

// One of the experts that a token goes to, and the weight of its output.
struct Choice {
  int32_t expert;
  float gate;
};

// Throws unless the settings leave every token `top_k` experts to choose.
void check_routing(const Routing& routing);

// Returns [tokens][top_k] choices, each token's from the best to the worst, for logits [tokens][experts]. A token's
// experts exist and differ, whatever its logits are. If one of those is NaN, then so are all its gates.
std::vector<Choice> route(const Routing& routing, const float* logits, int64_t tokens);

float sigmoid(float x);

// Some tokens' choices, sorted by expert and then by token. A token's outputs are summed in this order, which does not
// depend on the other tokens.
struct GroupedChoices {
  GroupedChoices(std::span<const Choice> choices, int64_t top_k);

  std::vector<ExpertBatch> batches;  // Only an expert that was chosen has a batch.
  std::vector<int32_t> places;       // Each choice had this index before they were sorted.
  std::vector<int32_t> tokens;
  std::vector<float> gates;
};

}  // namespace qtool
