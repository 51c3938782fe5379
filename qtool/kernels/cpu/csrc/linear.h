// Linears on packed weights, which are widened only in registers. This file prepares the input, and chooses the tiles
// for the number of tokens. products.h knows each type of weight, tile_schedule.h shares the tiles among threads and
// stores their sums, and tiles.h has their arithmetic. To follow a call, start from `linear` at the end.
#pragma once

#include "loops.h"
#include "products.h"
#include "scratch.h"
#include "tile_schedule.h"

namespace qtool {
namespace {

// Fills in the inputs of a tile, which has room for `tile_tokens` and gets `tokens`. write(token, inputs, stride) must
// write one token's. Interleaved inputs are filled up with copies of the last token.
template <class Product, class Write>
INLINE void fill_tile(typename Product::Input* inputs, int64_t inputs_per_token, int64_t tile_tokens, int64_t tokens,
                      const Write& write) {
  if constexpr (Product::kInterleavesTokens) {
    for (int64_t token = 0; token < tile_tokens; ++token) {
      write(minimum(token, tokens - 1), inputs + token, tile_tokens);
    }
  } else {
    for (int64_t token = 0; token < tokens; ++token) write(token, inputs + token * inputs_per_token, 1);
  }
}

// Returns all the tokens of op.x, prepared for tiles of `tile_tokens`. They lie in `buffer`, or are op.x itself.
template <class Product>
const typename Product::Input* prepare_tiles(const Linear& op, int64_t tile_tokens, Buffer buffer) {
  using Input = typename Product::Input;
  if constexpr (!Product::kInterleavesTokens) {
    if (!op.norm_weight && op.rounding == Rounding::none) return op.x;
  }
  const int64_t inputs_per_token = Product::inputs_per_token(op.weight);
  const int64_t tiles = ceil_div(op.tokens, tile_tokens);
  auto* inputs = static_cast<Input*>(scratch(buffer, tiles * tile_tokens * inputs_per_token * sizeof(Input)));
  parallel_for_items(tiles, tile_tokens * op.weight.columns, [&](int64_t tile) {
    const int64_t first = tile * tile_tokens;
    const auto write = [&](int64_t token, Input* to, int64_t stride) {
      Product::prepare(op, first + token, to, stride);
    };
    const int64_t tokens = minimum(tile_tokens, op.tokens - first);
    fill_tile<Product>(inputs + first * inputs_per_token, inputs_per_token, tile_tokens, tokens, write);
  });
  return inputs;
}

template <class Product, int Tokens, int Panels>
void linear_in_tiles(const Linear& op) {
  const auto* inputs = prepare_tiles<Product>(op, Tokens, Buffer::shared);
  const Schedule schedule = make_schedule<Product, Tokens, Panels>(op, kTasksPerThread * thread_count());
  parallel_for(schedule.tasks(), [&](int64_t task) { run_task<Product, Tokens, Panels>(op, inputs, schedule, task); });
}

void linear(const Linear& op) {
  with_product(op.weight, [&]<class Product>(Product) {
    // A float tile of one panel would wait for each multiply-add in turn, so only an integer weight gets one.
    if constexpr (Product::kInterleavesTokens) {
      const bool wide_tiles_leave_threads_idle = op.weight.rows < kPanel * kPrefetchStreams * thread_count();
      if (op.tokens == 1 && wide_tiles_leave_threads_idle) return linear_in_tiles<Product, 1, /*Panels=*/1>(op);
    }
    with_tile_shape<Product>(op.tokens, [&](auto tokens, auto panels) {
      linear_in_tiles<Product, tokens.value, panels.value>(op);
    });
  });
}

}  // namespace
}  // namespace qtool
