// AOTInductor's loader maps an artifact's weights, allocates as much again, copies them over, and keeps both.
// It never unmaps them, and tells no op when a model is dropped.
// It has no option for any of that, so an artifact is linked with --wrap, and its own calls come here.
// Nothing else in the process is affected. Python's library leaves this file out.
#include <elf.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "attached.h"

namespace {

constexpr size_t kHugePage = 2 << 20;

// The file that was mapped last. The loader never writes to it.
struct Range {
  uintptr_t begin = 0, end = 0;
  bool attached = false;  // to the block that it is copied into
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

// True for the first caller that names the mapped file, who is then to attach it.
bool claim(Range file) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (mapped.begin != file.begin || mapped.attached) return false;
  mapped.attached = true;
  return true;
}

// The weights follow the section table, and `strip` writes a library that ends with it.
bool is_stripped(int file, off_t size) {
  Elf64_Ehdr header;
  if (pread(file, &header, sizeof header, 0) != sizeof header) return false;
  return header.e_shoff + header.e_shnum * header.e_shentsize == static_cast<uint64_t>(size);
}

}  // namespace

extern "C" {

void __real_free(void* memory);
off_t __real_lseek(int file, off_t offset, int whence);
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

// The loader seeks to the end of its own file for the weights. It raises an error if that fails.
off_t __wrap_lseek(int file, off_t offset, int whence) {
  const off_t result = __real_lseek(file, offset, whence);
  if (whence != SEEK_END || !is_stripped(file, result)) return result;
  fputs("qtool: this model's weights were removed by strip. Copy or export it again, and do not strip it.\n", stderr);
  return -1;
}

off_t __wrap_lseek64(int, off_t, int) __attribute__((alias("__wrap_lseek")));

// A model that is dropped frees the block of its tensors. Its cache and the mapping of its file go with that.
void __wrap_free(void* memory) {
  if (memory) qtool::unmap_attached(memory, malloc_usable_size(memory));
  __real_free(memory);
}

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
  if (claim(file)) qtool::attach(to, reinterpret_cast<void*>(file.begin), file.end - file.begin);
  for (size_t done = 0; done < size; done += kHugePage) {
    const size_t count = std::min(kHugePage, size - done);
    __real_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, count);
    const uintptr_t first = std::max(file.begin, (source + done) / kHugePage * kHugePage);
    madvise(reinterpret_cast<void*>(first), source + done + count - first, MADV_DONTNEED);
  }
  return to;
}
}
