// Runs a CUDA kernel's threads as coroutines, one block at a time. Warps run as far apart as the barriers allow.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

#include "cuda_threads.h"

namespace {

enum Wait { kNone, kWarp, kBlock, kEarlierLaunch, kDone };

// `swapcontext` makes a system call, so it only starts a fiber, and jumps do the rest.
struct Fiber {
  Thread thread;
  Wait wait;
  bool is_started;
  jmp_buf resume;
  char stack[1 << 15];
};

Fiber fibers[kHostThreads];
Warp warps[kHostThreads / 32];
jmp_buf scheduler;
void** arguments;

void pause(Wait why) {
  Fiber& fiber = fibers[self->thread.x];
  fiber.wait = why;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void run_forever() {
  for (;;) {
    run_thread(arguments);
    pause(kDone);
  }
}

void resume(Fiber& fiber) {
  self = &fiber.thread;
  if (_setjmp(scheduler)) return;
  if (fiber.is_started) _longjmp(fiber.resume, 1);
  fiber.is_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, run_forever, 0);
  setcontext(&context);
}

// Runs a warp up to the block's next barrier.
Wait run_warp(int warp) {
  for (Fiber* lanes = fibers + 32 * warp;;) {
    for (int lane = 0; lane < 32; ++lane) {
      resume(lanes[lane]);
      if (lanes[lane].wait != lanes[0].wait) abort();
    }
    if (lanes[0].wait != kWarp) return lanes[0].wait;
  }
}

void run_block(Index block, Index grid, char* shared, bool backward, void (*on_wait)()) {
  for (unsigned index = 0; index < kHostThreads; ++index) {
    Thread& thread = fibers[index].thread;
    memset(&thread, 0, __builtin_offsetof(Thread, copies));
    thread.thread = {index, 0};
    thread.block = block;
    thread.grid = grid;
    thread.shared = shared;
    thread.warp = &warps[index / 32];
  }
  constexpr int kLastWarp = kHostThreads / 32 - 1;
  for (Wait wait = kNone; wait != kDone;) {
    wait = run_warp(backward ? kLastWarp : 0);
    for (int warp = 1; warp <= kLastWarp; ++warp) {
      if (run_warp(backward ? kLastWarp - warp : warp) != wait) abort();
    }
    if (wait == kEarlierLaunch && on_wait) on_wait();
  }
}

}  // namespace

void warp_barrier() { pause(kWarp); }
void block_barrier() { pause(kBlock); }
void earlier_launch_ends() { pause(kEarlierLaunch); }

// `on_wait` may be null. It is called whenever a whole block has come to wait for the earlier launch.
extern "C" void launch(unsigned width, unsigned height, int shared_bytes, void** places, bool backward,
                       void (*on_wait)()) {
  arguments = places;
  char* shared = static_cast<char*>(aligned_alloc(1024, shared_bytes + 1024));
  for (unsigned count = 0; count < width * height; ++count) {
    const unsigned index = backward ? width * height - 1 - count : count;
    memset(shared, 0xff, shared_bytes);
    run_block({index % width, index / width}, {width, height}, shared, backward, on_wait);
  }
  free(shared);
}
