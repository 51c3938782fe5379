// Chooses among the builds of path.cpp when the program runs, so that one file serves every CPU of its
// architecture.
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace qtool {

extern const Kernels avx512_vnni, avx512, avx_vnni, avx2, neon_dot, portable;

namespace {

// The best path that runs here and, unless `name` is empty, has that name.
const Kernels* find(const char* name) {
  auto named = [&](const Kernels& path) { return path.name && (!*name || !strcmp(name, path.name)); };
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  __builtin_cpu_init();
  const bool has_avx2 = HAS("avx2") && HAS("fma");  // no CPU has these without F16C
  const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
  if (has_avx512 && HAS("avx512vnni") && named(avx512_vnni)) return &avx512_vnni;
  if (has_avx512 && named(avx512)) return &avx512;
  static const bool has_vnni = [] {  // not every compiler knows this one, and a hypervisor makes CPUID slow
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  }();
  if (has_avx2 && has_vnni && named(avx_vnni)) return &avx_vnni;
  if (has_avx2 && named(avx2)) return &avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && named(neon_dot)) return &neon_dot;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (named(neon_dot)) return &neon_dot;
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
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, free};
    size_t size = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Slot::count)];
  Buffer& buffer = buffers[static_cast<int>(slot)];
#if defined(__SANITIZE_ADDRESS__)
  const size_t size = bytes;  // room to spare would hide an overrun
  buffer.size = 0;
#else
  const size_t size = bytes + bytes / 4;
#endif
  if (buffer.size < bytes) {
    void* memory;
    if (posix_memalign(&memory, 64, size)) throw std::bad_alloc();
    buffer.memory.reset(memory), buffer.size = size;
  }
  return buffer.memory.get();
}

}  // namespace qtool
