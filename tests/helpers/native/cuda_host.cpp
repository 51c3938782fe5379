// The CUDA int4 kernel on a CPU. A block's threads are coroutines, and the fragments follow the tables for
// mma.m16n8k16 in the PTX manual. Warps run as far apart, and copies land as late, as the barriers allow.
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define DEVICE inline
#define KERNEL(threads, blocks) static
#define UNROLL
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;

enum Wait { kNone, kWarp, kBlock, kDone };
struct Copy {
  void* to;
  const void* from;
};
static struct Thread {
  ucontext_t context;
  Wait wait;
  unsigned a[4], b[2];
  float* c;
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
  char stack[1 << 15];
} threads[128];
static ucontext_t scheduler;
static std::function<void()> body;

static void pause(Wait why) {
  threads[threadIdx.x].wait = why;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

static float to_float(unsigned short half) {
  const unsigned bits = half << 16;
  float wide;
  _Float16 narrow;
  memcpy(&wide, &bits, 4), memcpy(&narrow, &half, 2);
  return BF16 ? wide : static_cast<float>(narrow);
}

static unsigned short to_half(float value) {
  const auto rounded = static_cast<_Float16>(value);
  unsigned bits;
  unsigned short half;
  memcpy(&bits, &value, 4), memcpy(&half, &rounded, 2);
  return !BF16 ? half : value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static unsigned mask_or(unsigned a, unsigned mask, unsigned bits) { return (a & mask) | bits; }

static unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int place = 0; place < 4; ++place) {
    const unsigned selector = selectors >> 4 * place;
    const uint8_t byte = bytes >> 8 * (selector & 7);
    const unsigned sign = byte & 0x80 ? 0xff : 0;
    result |= (selector & 8 ? sign : byte) << 8 * place;
  }
  return result;
}

static unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  const auto one = [&](int shift) -> unsigned { return to_half(to_float(a >> shift) * to_float(b >> shift) + to_float(c >> shift)); };
  return one(0) | one(16) << 16;
}

static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  Thread& self = threads[threadIdx.x];
  memcpy(self.a, a, sizeof a), self.b[0] = b0, self.b[1] = b1, self.c = c;
  pause(kWarp);
}

static void multiply_fragments(Thread* warp) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, place = lane % 4;
    for (int i = 0; i < 8; ++i) {
      a[i < 2 || (4 <= i && i < 6) ? group : group + 8][place * 2 + (i & 1) + (i < 4 ? 0 : 8)] = to_float(warp[lane].a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i) b[place * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = to_float(warp[lane].b[i / 2] >> i % 2 * 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 16; ++k) warp[lane].c[i] += a[(lane >> 2) + (i < 2 ? 0 : 8)][k] * b[k][lane % 4 * 2 + (i & 1)];
    }
  }
}

static void copy_async(void* to, const void* from, bool in_bounds = true) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16) abort();
  memset(to, 0xff, 16);  // whoever still reads it, or reads it too soon, gets NaN
  threads[threadIdx.x].open.push_back({to, in_bounds ? from : nullptr});
}

static void commit_copies() {
  Thread& self = threads[threadIdx.x];
  self.committed.push_back(self.open), self.open.clear();
}

template <int Pending>
static void wait_for_copies() {
  for (auto& groups = threads[threadIdx.x].committed; groups.size() > Pending; groups.pop_front()) {
    for (const Copy& copy : groups.front()) copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
  }
}

static void __syncthreads() { pause(kBlock); }
static void __threadfence() {}
static float __ldcg(const float* place) { return *place; }
static unsigned atomicInc(unsigned* place, unsigned most) {
  const unsigned old = *place;
  *place = old >= most ? 0 : old + 1;
  return old;
}

#include "int4.cu"

// Runs a warp up to the block's next barrier.
static Wait run_warp(int warp) {
  for (Thread* lanes = threads + 32 * warp;; multiply_fragments(lanes)) {
    for (int lane = 0; lane < 32; ++lane) {
      threadIdx.x = 32 * warp + lane;
      swapcontext(&scheduler, &lanes[lane].context);
      if (lanes[lane].wait != lanes[0].wait) abort();
    }
    if (lanes[0].wait != kWarp) return lanes[0].wait;
  }
}

static void run_block(bool backward) {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack}, thread.committed.clear();
    makecontext(&thread.context, [] { body(), pause(kDone); }, 0);
  }
  for (Wait wait = kNone; wait != kDone;) {
    wait = run_warp(backward ? 3 : 0);
    for (int i = 1; i < 4; ++i) if (run_warp(backward ? 3 - i : i) != wait) abort();
  }
}

template <class... Arguments>
static void bind(void (*kernel)(Arguments...), void** places) {
  body = [=] {
    void** next = places;
    std::apply(kernel, std::tuple<Arguments...>{*static_cast<Arguments*>(*next++)...});
  };
}

extern "C" void launch(const char* name, unsigned width, unsigned height, void** places, bool backward) {
  strcmp(name, "int4_rows") ? bind(int4_matmul, places) : bind(int4_rows, places);
  gridDim = {width, height};
  for (unsigned i = 0; i < width * height; ++i) {
    blockIdx = {backward ? width - 1 - i % width : i % width, i / width};
    run_block(backward);
  }
}
