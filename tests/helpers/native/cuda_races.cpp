// Runs one launch of a CUDA kernel with all its blocks at once, on real threads, for a sanitizer to watch.
//
// The standard input holds int64: the grid's width and height, the bytes of shared memory and the number of
// arguments. Each argument is a size and that many bytes of a tensor, or else -1 and a value. Every tensor gets
// an allocation of exactly its size. Their bytes after the launch go to the standard output.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "cuda_threads.h"

namespace {

struct Block {
  pthread_barrier_t barrier;
  pthread_barrier_t warp_barriers[kHostThreads / 32];
  Warp warps[kHostThreads / 32];
  Thread threads[kHostThreads];
};

thread_local Block* own_block;

long read_number() {
  long number;
  if (fread(&number, sizeof number, 1, stdin) != 1) abort();
  return number;
}

char* allocate(long size) {
  void* bytes;
  if (posix_memalign(&bytes, 1024, size)) abort();
  return static_cast<char*>(bytes);
}

}  // namespace

void warp_barrier() { pthread_barrier_wait(&own_block->warp_barriers[self->thread.x / 32]); }
void block_barrier() { pthread_barrier_wait(&own_block->barrier); }
void earlier_launch_ends() {}

int main() {
  const Index grid{static_cast<unsigned>(read_number()), static_cast<unsigned>(read_number())};
  const long shared_bytes = read_number();
  const long count = read_number();
  std::vector<long> sizes(count);
  std::vector<long> values(count);
  std::vector<void*> places(count);
  for (long index = 0; index < count; ++index) {
    sizes[index] = read_number();
    places[index] = &values[index];
    if (sizes[index] < 0) {
      values[index] = read_number();
      continue;
    }
    char* bytes = allocate(sizes[index]);
    if (fread(bytes, sizes[index], 1, stdin) != 1) abort();
    values[index] = reinterpret_cast<long>(bytes);
  }

  std::vector<Block> blocks(grid.x * grid.y);
  std::vector<std::thread> running;
  for (unsigned index = 0; index < blocks.size(); ++index) {
    Block* block = &blocks[index];
    pthread_barrier_init(&block->barrier, nullptr, kHostThreads);
    for (pthread_barrier_t& barrier : block->warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
    char* shared = allocate(shared_bytes);
    for (unsigned thread = 0; thread < kHostThreads; ++thread) {
      block->threads[thread] = {{thread, 0}, {index % grid.x, index / grid.x}, grid, shared, &block->warps[thread / 32]};
      running.emplace_back([=, &places] {
        own_block = block;
        self = &block->threads[thread];
        run_thread(places.data());
      });
    }
  }
  for (std::thread& thread : running) thread.join();
  for (long index = 0; index < count; ++index) {
    if (sizes[index] >= 0) fwrite(reinterpret_cast<char*>(values[index]), sizes[index], 1, stdout);
  }
}
