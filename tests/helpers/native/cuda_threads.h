// What the CUDA kernel's host build needs of whatever runs its threads: cuda_fibers.cpp or cuda_races.cpp.
#pragma once

constexpr int kHostThreads = 256;
constexpr int kMostCopies = 256;
constexpr int kMostProducts = 16;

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

// This is a lane's share of a warpgroup's product that is still running.
struct Product {
  float (*c)[4];
  float sums[8][4];
  unsigned long descriptor;
  unsigned checksum, group;
};

struct Thread {
  Index thread, block, grid;
  char* shared;
  Warp* warp;
  unsigned offers_made, copies_started, copies_landed, groups_committed;
  unsigned products_started, products_ended, product_groups;
  bool has_waited, has_unpublished_copies, may_start_products;
  Copy copies[kMostCopies];
  Product products[kMostProducts];
};

inline thread_local Thread* self;

void warp_barrier();
void block_barrier();
void earlier_launch_ends();

// Runs the kernel in the thread `self`. Each of `places` points to an argument.
void run_thread(void** places);
