// Chooses among the builds of path.cpp when the program runs, so that one file serves every CPU of its
// architecture.
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace qtool {

extern const Kernels avx512_vnni, avx512, avx2, portable;

namespace {

// The best path that runs here and, unless `name` is empty, has that name.
const Kernels* find(const char* name) {
  auto named = [&](const Kernels& path) { return !*name || !strcmp(name, path.name); };
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  __builtin_cpu_init();
  const bool has_avx2 = HAS("avx2") && HAS("fma");  // no CPU has these without F16C
  const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
  if (has_avx512 && HAS("avx512vnni") && named(avx512_vnni)) return &avx512_vnni;
  if (has_avx512 && named(avx512)) return &avx512;
  if (has_avx2 && named(avx2)) return &avx2;
#endif
  return named(portable) ? &portable : nullptr;
}

}  // namespace

bool runs_here(const char* name) { return find(name) != nullptr; }

const Kernels& kernels() {
  const char* forced = getenv("QTOOL_CPU_PATH");
  if (const Kernels* path = find(forced ? forced : "")) return *path;
  throw std::runtime_error("QTOOL_CPU_PATH is '" + std::string(forced) + "', which this CPU cannot run. Unset it.");
}

void* scratch(Slot slot, size_t bytes) {
  struct Buffer {
    std::unique_ptr<char[]> memory;
    size_t size = 0;
  };
  thread_local Buffer buffers[3];
  Buffer& buffer = buffers[static_cast<int>(slot)];
  if (buffer.size < bytes) {
    buffer.memory.reset(new char[bytes + bytes / 4 + 64]);
    buffer.size = bytes + bytes / 4;
  }
  return reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(buffer.memory.get()), 64));
}

}  // namespace qtool
