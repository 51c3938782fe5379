// What the CUDA kernel's host build needs of whatever runs its threads: cuda_fibers.cpp or cuda_races.cpp.
#pragma once

constexpr int kHostThreads = 256;
constexpr int kMostCopies = 256;

struct Index {
  unsigned x, y;
};

// This is what a lane shows the rest of its warp in an instruction that they execute together.
struct Offer {
  float a[8], b[4];
  const void* pointer;
};

struct Warp {
  Offer offers[2][32];  // A lane may make its next offer while others still read the last ones.
};

struct Copy {
  void* target;
  char bytes[16];
  unsigned group;
};

struct Thread {
  Index thread, block, grid;
  char* shared;
  Warp* warp;
  unsigned offers_made, copies_started, copies_landed, groups_committed;
  bool has_waited;
  Copy copies[kMostCopies];
};

inline thread_local Thread* self;

void warp_barrier();
void block_barrier();
void earlier_launch_ends();

// Runs the kernel in the thread `self`. Each of `places` points to an argument.
void run_thread(void** places);
