// AOTInductor's loader maps an artifact's weights, allocates as much again, copies them over, and keeps both.
// It has no option for any of that, so an artifact is linked with --wrap, and its own calls come here.
// Nothing else in the process is affected. Python's library leaves this file out.
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <mutex>

namespace {

constexpr size_t kHugePage = 2 << 20;

// The file that was mapped last. The loader never writes to it.
struct Range {
  uintptr_t begin = 0, end = 0;
} mapped;
std::mutex mutex;

void remember(Range range) {
  const std::lock_guard<std::mutex> lock(mutex);
  mapped = range;
}

Range recall() {
  const std::lock_guard<std::mutex> lock(mutex);
  return mapped;
}

}  // namespace

extern "C" {

int __real_munmap(void* place, size_t size);
void* __real_malloc(size_t size);
void* __real_memcpy(void* to, const void* from, size_t size);
void* __real_mmap(void* place, size_t size, int protection, int flags, int file, off_t offset);

void* __wrap_mmap(void* place, size_t size, int protection, int flags, int file, off_t offset) {
  void* memory = __real_mmap(place, size, protection, flags, file, offset);
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  if (memory != MAP_FAILED && file >= 0) remember({begin, begin + size});
  return memory;
}

// Those addresses may next hold memory that has no file behind it.
int __wrap_munmap(void* place, size_t size) {
  remember({});
  return __real_munmap(place, size);
}

void* __wrap_mmap64(void*, size_t, int, int, int, off_t) __attribute__((alias("__wrap_mmap")));

// Aligned, so that no load spans two cache lines. On huge pages, since decoding reads every weight once a
// token, and would otherwise miss the TLB every 4 KB.
void* __wrap_malloc(size_t size) {
  if (size < kHugePage) return __real_malloc(size);
  void* memory;
  if (posix_memalign(&memory, kHugePage, size)) return nullptr;
  madvise(memory, size / kHugePage * kHugePage, MADV_HUGEPAGE);
  return memory;
}

// Lets go of the file's pages behind the copy. They would be read again if they were ever needed.
void* __wrap_memcpy(void* to, const void* from, size_t size) {
  const auto source = reinterpret_cast<uintptr_t>(from);
  const Range file = size < kHugePage / 32 ? Range{} : recall();
  if (source < file.begin || source + size > file.end) return __real_memcpy(to, from, size);
  for (size_t done = 0; done < size; done += kHugePage) {
    const size_t count = std::min(kHugePage, size - done);
    __real_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, count);
    const uintptr_t first = std::max(file.begin, (source + done) / kHugePage * kHugePage);
    madvise(reinterpret_cast<void*>(first), source + done + count - first, MADV_DONTNEED);
  }
  return to;
}
}
