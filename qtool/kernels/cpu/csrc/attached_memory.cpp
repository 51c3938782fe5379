#include "attached_memory.h"

#include <sys/mman.h>

#include <map>
#include <mutex>
#include <new>

namespace qtool {
namespace {

struct Mapping {
  void* memory = nullptr;
  size_t bytes = 0;
};

struct Attachments {
  std::map<const void*, Mapping> by_owner;
  // With a static libstdc++, erasing an entry calls the wrapped `free`, which locks this again.
  std::recursive_mutex mutex;
};

// The object is never destroyed, because a model may be dropped after this library's destructors have run.
Attachments& attachments() {
  static Attachments* const instance = new Attachments;
  return *instance;
}

void* find_attached(const void* owner, size_t bytes) {
  const std::lock_guard lock(attachments().mutex);
  const auto found = attachments().by_owner.find(owner);
  if (found == attachments().by_owner.end() || found->second.bytes != bytes) return nullptr;
  return found->second.memory;
}

}  // namespace

uint8_t* memory_of_stub(uint8_t* stub, size_t bytes) {
  // A stub is marked on first use. One that has no mark is a new copy's, whatever its address was used for before.
  uint8_t& is_in_use = *stub;
  void* memory = is_in_use ? find_attached(stub, bytes) : nullptr;
  if (!memory) {
    // A page takes memory only once a position reaches it, so the whole may be larger than the machine's memory.
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    attach(stub, memory, bytes);
    is_in_use = 1;
  }
  return static_cast<uint8_t*>(memory);
}

void attach(const void* owner, void* mapping, size_t bytes) {
  const std::lock_guard lock(attachments().mutex);
  release_attached(owner, 1);
  attachments().by_owner[owner] = {mapping, bytes};
}

void release_attached(const void* block, size_t bytes) {
  const std::lock_guard lock(attachments().mutex);
  auto& by_owner = attachments().by_owner;
  const auto end = by_owner.lower_bound(static_cast<const char*>(block) + bytes);
  auto entry = by_owner.lower_bound(block);
  while (entry != end) {
    munmap(entry->second.memory, entry->second.bytes);
    entry = by_owner.erase(entry);
  }
}

}  // namespace qtool
