// Corrects how AOTInductor loads an artifact. Its loader maps the weights, allocates as much again, copies them over,
// and keeps both. It never unmaps the file, and it tells no op when a model is dropped.
//
// It has no option for any of that. So an artifact is linked with --wrap=NAME for a few functions of the C library. The
// artifact's own calls of NAME then come to __wrap_NAME, and __real_NAME is the original. Nothing else in the process
// is affected, and the library that Python loads leaves this file out.
#include <elf.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "attached_memory.h"

namespace {

constexpr size_t kHugePage = 2 << 20;

// A smaller copy is not worth a lock and a system call.
constexpr size_t kSmallestWatchedCopy = 64 << 10;

struct MappedFile {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool is_attached = false;  // The mapping is attached to the block that its weights are copied into.
};

// This is the file that was mapped last. The loader never writes to it.
MappedFile last_file;
std::mutex last_file_mutex;

void set_last_file(MappedFile file) {
  const std::lock_guard lock(last_file_mutex);
  last_file = file;
}

MappedFile get_last_file() {
  const std::lock_guard lock(last_file_mutex);
  return last_file;
}

// Returns true to only the first caller that names the last file, who must then attach it.
bool claim_last_file(MappedFile file) {
  const std::lock_guard lock(last_file_mutex);
  if (last_file.begin != file.begin || last_file.is_attached) return false;
  last_file.is_attached = true;
  return true;
}

// The weights follow the ELF section table. `strip` writes a library that ends with that table.
bool is_stripped(int file, off_t file_size) {
  Elf64_Ehdr header;
  if (pread(file, &header, sizeof header, 0) != sizeof header) return false;
  const uint64_t end_of_section_table = header.e_shoff + header.e_shnum * header.e_shentsize;
  return end_of_section_table == static_cast<uint64_t>(file_size);
}

}  // namespace

extern "C" {

void __real_free(void* memory);
off_t __real_lseek(int file, off_t offset, int whence);
int __real_munmap(void* address, size_t size);
void* __real_malloc(size_t size);
void* __real_memcpy(void* to, const void* from, size_t size);
void* __real_mmap(void* address, size_t size, int protection, int flags, int file, off_t offset);

void* __wrap_mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  void* memory = __real_mmap(address, size, protection, flags, file, offset);
  if (memory != MAP_FAILED && file >= 0) {
    const auto begin = reinterpret_cast<uintptr_t>(memory);
    set_last_file({.begin = begin, .end = begin + size});
  }
  return memory;
}

void* __wrap_mmap64(void*, size_t, int, int, int, off_t) __attribute__((alias("__wrap_mmap")));

// The file is forgotten, because its addresses may next hold memory that no file could restore.
int __wrap_munmap(void* address, size_t size) {
  set_last_file({});
  return __real_munmap(address, size);
}

// The loader seeks to the end of its own file to find the weights, and raises an error if that fails.
off_t __wrap_lseek(int file, off_t offset, int whence) {
  const off_t position = __real_lseek(file, offset, whence);
  if (whence != SEEK_END || !is_stripped(file, position)) return position;
  fputs("qtool: this model's weights were removed by strip. Copy or export it again, and do not strip it.\n", stderr);
  return -1;
}

off_t __wrap_lseek64(int, off_t, int) __attribute__((alias("__wrap_lseek")));

// A model that is dropped frees the buffer of its tensors. Its cache and its file's mapping go with that buffer.
void __wrap_free(void* memory) {
  if (memory) qtool::release_attached(memory, malloc_usable_size(memory));
  __real_free(memory);
}

// The weights' block is aligned, so that no load spans two cache lines. It lies on huge pages, because decoding reads
// every weight for each token, and would otherwise miss the TLB every 4 KB.
void* __wrap_malloc(size_t size) {
  if (size < kHugePage) return __real_malloc(size);
  void* memory;
  if (posix_memalign(&memory, kHugePage, size) != 0) return nullptr;
  madvise(memory, size / kHugePage * kHugePage, MADV_HUGEPAGE);
  return memory;
}

// A copy out of the mapped file drops the file's pages as it goes, so that the weights are never in memory twice.
// Those pages would be read from the file again if they were ever needed.
void* __wrap_memcpy(void* to, const void* from, size_t size) {
  const auto source = reinterpret_cast<uintptr_t>(from);
  const MappedFile file = size < kSmallestWatchedCopy ? MappedFile{} : get_last_file();
  if (source < file.begin || source + size > file.end) return __real_memcpy(to, from, size);
  if (claim_last_file(file)) qtool::attach(to, reinterpret_cast<void*>(file.begin), file.end - file.begin);
  for (size_t copied = 0; copied < size; copied += kHugePage) {
    const size_t count = std::min(kHugePage, size - copied);
    __real_memcpy(static_cast<char*>(to) + copied, static_cast<const char*>(from) + copied, count);
    const uintptr_t first_page = std::max(file.begin, (source + copied) / kHugePage * kHugePage);
    madvise(reinterpret_cast<void*>(first_page), source + copied + count - first_page, MADV_DONTNEED);
  }
  return to;
}

}  // extern "C"
