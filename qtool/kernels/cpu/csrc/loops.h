// Two kinds of loop that several kernels use.
#pragma once

#include "simd.h"
#include "thread_pool.h"

namespace qtool {
namespace {

// Runs body(item) for each item, such as a token or a head. Small items share a task, so that a little work stays on
// one thread.
template <class Body>
void parallel_for_items(int64_t items, int64_t elements_per_item, const Body& body) {
  constexpr int64_t kElementsPerTask = 8192;  // Fewer than these take less time than waking another thread.
  const int64_t items_per_task = ceil_div(kElementsPerTask, elements_per_item);
  parallel_for(ceil_div(items, items_per_task), [&](int64_t task) {
    for (int64_t item = task * items_per_task; item < minimum(items, (task + 1) * items_per_task); ++item) body(item);
  });
}

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls body(Constant<min(count, Most)>{}), for a count of 1 or more. A tile's sums can stay in registers only if the
// compiler knows how many there are.
template <int Most, class Body>
INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) {
      with_constant<Most - 1>(count, body);
      return;
    }
  }
  body(Constant<Most>{});
}

}  // namespace
}  // namespace qtool
