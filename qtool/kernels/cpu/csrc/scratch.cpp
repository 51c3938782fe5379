#include "scratch.h"

#include <cstdlib>
#include <memory>
#include <new>

namespace qtool {
namespace {

constexpr size_t kCacheLine = 64;

struct Allocation {
  std::unique_ptr<void, void (*)(void*)> memory{nullptr, free};
  size_t size = 0;
};

}  // namespace

void* scratch(Buffer buffer, size_t bytes) {
  thread_local Allocation allocations[static_cast<int>(Buffer::count)];
  Allocation& allocation = allocations[static_cast<int>(buffer)];
#if defined(__SANITIZE_ADDRESS__)
  // Room to spare would hide an overrun from the sanitizer, so each request gets exactly its own bytes.
  const size_t new_size = bytes;
  allocation.size = 0;
#else
  // Some buffers grow with every token, so a new one has room to spare.
  const size_t new_size = bytes + bytes / 4;
#endif
  if (allocation.size < bytes) {
    void* memory;
    if (posix_memalign(&memory, kCacheLine, new_size) != 0) throw std::bad_alloc();
    allocation.memory.reset(memory);
    allocation.size = new_size;
  }
  return allocation.memory.get();
}

}  // namespace qtool
