// How the tiles ask for weights before they need them.
#pragma once

#include "simd.h"

namespace qtool {
namespace {

// Decoding is bound by memory. One core reads it fastest from several distant places at once, because each place gets
// a stream of its own in the hardware's prefetcher. So one token's tile is this many panels, which lie far apart.
constexpr int kPrefetchStreams = kLanes == 4 ? 2 : 4;

// One token's tile also asks for the weights and the scales that lie this far ahead in each stream.
constexpr int kPrefetchBytes = 2048;
constexpr int kScalePrefetchBytes = 1024;

constexpr int kCacheLineBytes = 64;

// The line is brought only as far as L2, because L1 has few buffers for lines that are on their way.
INLINE void prefetch_to_l2(const uint8_t* address) { __builtin_prefetch(address, /*write=*/0, /*locality=*/2); }

// Zen 5 reads two streams faster than four, if it asks for their lines from farther ahead and brings them into L1.
// Only this path has tiles of that kind, since it is the one that Zen 5 takes.
#if defined(__AVX512VNNI__)
constexpr bool kHasTwoStreamTiles = true;
#else
constexpr bool kHasTwoStreamTiles = false;
#endif
constexpr int kTwoStreamPrefetchBytes = 3072;

// One token's tile calls this with each line of weights that it reads.
template <int Panels>
INLINE void prefetch_ahead_of(const uint8_t* line) {
  if constexpr (kHasTwoStreamTiles && Panels == 2) {
    __builtin_prefetch(line + kTwoStreamPrefetchBytes);
  } else {
    prefetch_to_l2(line + kPrefetchBytes);
  }
}

}  // namespace
}  // namespace qtool
