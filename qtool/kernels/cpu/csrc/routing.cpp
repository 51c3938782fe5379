#include "routing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "scratch.h"
#include "thread_pool.h"

namespace qtool {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// This is added to the sum by which the gates are divided.
constexpr float kSmallestSum = 1e-20f;

// Fewer logits than these take less time than waking another thread.
constexpr int64_t kLogitsPerTask = 1024;

// Writes the indices of the `wanted` largest values to `best`, largest first. Of two equal values, the earlier wins.
void find_best(const float* values, int64_t count, int64_t wanted, int32_t* best) {
  for (int64_t index = 0; index < count; ++index) {
    int64_t place = std::min(index, wanted);
    for (; place > 0 && values[index] > values[best[place - 1]]; --place) {
      if (place < wanted) best[place] = best[place - 1];
    }
    if (place < wanted) best[place] = index;
  }
}

void softmax(const float* logits, int64_t count, float* scores) {
  const float largest = *std::max_element(logits, logits + count);
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = std::exp(logits[i] - largest);
    sum += scores[i];
  }
  for (int64_t i = 0; i < count; ++i) scores[i] /= sum;
}

// Routes one token at a time, in the calling thread's memory.
class TokenRouter {
 public:
  explicit TokenRouter(const Routing& routing)
      : routing_(routing),
        scores_(scratch_floats(Buffer::task, 4 * routing.experts)),
        ranks_(scores_ + routing.experts),
        group_ranks_(ranks_ + routing.experts),
        best_(reinterpret_cast<int32_t*>(group_ranks_ + routing.experts)) {}

  void route(const float* logits, Choice* choices) const {
    const int64_t experts = routing_.experts;
    if (routing_.sigmoid) {
      std::transform(logits, logits + experts, scores_, sigmoid);
    } else {
      softmax(logits, experts, scores_);
    }
    float zero_unless_nan = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      ranks_[expert] = scores_[expert] + (routing_.choice_bias ? routing_.choice_bias[expert] : 0);
      zero_unless_nan += scores_[expert] * 0;
    }
    if (routing_.top_groups < routing_.groups) rule_out_other_groups();
    find_best(ranks_, experts, routing_.top_k, best_);

    float sum = 0;
    for (int64_t i = 0; i < routing_.top_k; ++i) sum += scores_[best_[i]];
    const float divisor = (routing_.normalize ? sum + kSmallestSum : 1) + zero_unless_nan;
    for (int64_t i = 0; i < routing_.top_k; ++i) {
      choices[i] = {.expert = best_[i], .gate = scores_[best_[i]] / divisor * routing_.scale};
    }
  }

 private:
  // A group is ranked by the sum of its two best experts.
  void rule_out_other_groups() const {
    const int64_t group_size = routing_.experts / routing_.groups;
    for (int64_t group = 0; group < routing_.groups; ++group) {
      const float* ranks = ranks_ + group * group_size;
      find_best(ranks, group_size, /*wanted=*/2, best_);
      group_ranks_[group] = ranks[best_[0]] + ranks[best_[1]];
    }
    find_best(group_ranks_, routing_.groups, routing_.groups, best_);
    for (int64_t place = routing_.top_groups; place < routing_.groups; ++place) {
      std::fill_n(ranks_ + best_[place] * group_size, group_size, kMinusInfinity);
    }
  }

  const Routing& routing_;
  // Each of these has room for a number for each expert.
  float* const scores_;
  float* const ranks_;
  float* const group_ranks_;
  int32_t* const best_;
};

}  // namespace

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void check_routing(const Routing& routing) {
  const bool has_groups = routing.top_groups < routing.groups;
  const bool groups_fit = routing.top_groups > 0 &&
                          (!has_groups || (routing.experts % routing.groups == 0 && routing.experts > routing.groups));
  if (!groups_fit || routing.top_k <= 0 || routing.top_k > routing.experts) {
    throw std::invalid_argument("qtool: a router's settings do not fit its experts");
  }
}

std::vector<Choice> route(const Routing& routing, const float* logits, int64_t tokens) {
  std::vector<Choice> choices(tokens * routing.top_k);
  const int64_t tokens_per_task = ceil_div(kLogitsPerTask, routing.experts);
  parallel_for(ceil_div(tokens, tokens_per_task), [&](int64_t task) {
    const TokenRouter router(routing);
    const int64_t end = std::min(tokens, (task + 1) * tokens_per_task);
    for (int64_t token = task * tokens_per_task; token < end; ++token) {
      router.route(logits + token * routing.experts, &choices[token * routing.top_k]);
    }
  });
  return choices;
}

// This is a counting sort.
GroupedChoices::GroupedChoices(std::span<const Choice> choices, int64_t top_k)
    : places(choices.size()), tokens(choices.size()), gates(choices.size()) {
  const int64_t experts = std::ranges::max(choices, {}, &Choice::expert).expert + 1;
  std::vector<int32_t> counts(experts);
  for (const Choice& choice : choices) ++counts[choice.expert];

  std::vector<int32_t> next_place(experts);
  batches.reserve(std::min<size_t>(experts, choices.size()));
  int32_t total = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (counts[expert] > 0) batches.push_back({.expert = expert, .choices = counts[expert]});
    next_place[expert] = total;
    total += counts[expert];
  }

  for (size_t index = 0; index < choices.size(); ++index) {
    const int32_t place = next_place[choices[index].expert]++;
    places[place] = index;
    tokens[place] = index / top_k;
    gates[place] = choices[index].gate;
  }
}

}  // namespace qtool
