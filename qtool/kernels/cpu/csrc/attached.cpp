#include "attached.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

namespace qtool {
namespace {

struct Mapping {
  void* memory = nullptr;
  size_t size = 0;
};

struct Registry {
  std::map<const void*, Mapping> mappings;
  std::recursive_mutex mutex;  // With a static libstdc++, erasing an entry calls the wrapped `free`.
};

// It is never destroyed, since a model may be dropped after this library's destructors have run.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

}  // namespace

void attach(const void* owner, void* mapping, size_t size) {
  const std::lock_guard lock(registry().mutex);
  unmap_attached(owner, 1);
  registry().mappings[owner] = {mapping, size};
}

void* attached(const void* owner, size_t size) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().mappings.find(owner);
  return found != registry().mappings.end() && found->second.size == size ? found->second.memory : nullptr;
}

void unmap_attached(const void* block, size_t size) {
  const std::lock_guard lock(registry().mutex);
  auto& mappings = registry().mappings;
  const auto end = mappings.lower_bound(static_cast<const char*>(block) + size);
  for (auto entry = mappings.lower_bound(block); entry != end;) {
    munmap(entry->second.memory, entry->second.size);
    entry = mappings.erase(entry);
  }
}

}  // namespace qtool
