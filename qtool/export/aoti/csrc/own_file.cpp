#include "own_file.h"

#include <dlfcn.h>
#include <elf.h>
#include <limits.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <vector>

#include "facts.h"
#include "failure.h"
#include "zip_formats.h"

// The linker defines this at the start of the library.
extern "C" __attribute__((visibility("hidden"))) const Elf64_Ehdr __ehdr_start;

extern "C" int __real_dladdr(const void* address, Dl_info* info);

namespace qtool {
namespace {

constexpr size_t kReadBytes = 256 << 10;

// This is null unless the library was loaded by a relative path, which would not outlast a change of folder.
char* absolute_path = nullptr;

__attribute__((constructor)) void remember_absolute_path() {
  Dl_info library;
  char folder[PATH_MAX];
  if (!__real_dladdr(&__ehdr_start, &library) || library.dli_fname[0] == '/' || !getcwd(folder, sizeof folder)) return;
  if (asprintf(&absolute_path, "%s/%s", folder, library.dli_fname) < 0) absolute_path = nullptr;
}

// Returns where the checksum lies in the file.
size_t checksum_offset() {
  const auto* const start = reinterpret_cast<const char*>(&__ehdr_start);
  const size_t address = reinterpret_cast<uintptr_t>(&artifact_checksum) - reinterpret_cast<uintptr_t>(start);
  const auto* const segments = reinterpret_cast<const Elf64_Phdr*>(start + __ehdr_start.e_phoff);
  for (const Elf64_Phdr& segment : std::span(segments, __ehdr_start.e_phnum)) {
    const bool holds_it = segment.p_vaddr <= address && address < segment.p_vaddr + segment.p_filesz;
    if (segment.p_type == PT_LOAD && holds_it) return segment.p_offset + address - segment.p_vaddr;
  }
  throw Failure(QTOOL_DAMAGED, "The library has no checksum. Copy or export it again.");
}

// Adds the next `count` bytes to a CRC, or all that are left if those are fewer.
uint32_t add_to_crc(uint32_t crc, FILE* file, size_t count) {
  std::vector<uint8_t> buffer(kReadBytes);
  while (const size_t received = fread(buffer.data(), 1, std::min(count, kReadBytes), file)) {
    crc = crc32(crc, std::span(buffer).first(received));
    count -= received;
  }
  return crc;
}

}  // namespace

void check_own_file() {
  Dl_info library;
  if (!dladdr(&__ehdr_start, &library)) throw Failure(QTOOL_FAILED, "The library cannot find its own file.");
  const std::string path = library.dli_fname;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(path.c_str(), "rbe"), fclose);
  if (!file) {
    const std::string cause = strerror(errno);
    throw Failure(QTOOL_FAILED, "Cannot open " + path + ": " + cause + ". It holds the weights, so leave it in place.");
  }
  uint32_t crc = add_to_crc(0, file.get(), checksum_offset());
  fseek(file.get(), sizeof artifact_checksum, SEEK_CUR);
  crc = add_to_crc(crc, file.get(), SIZE_MAX);
  if (crc != artifact_checksum) {
    throw Failure(QTOOL_DAMAGED, path + " is cut short, damaged or stripped. Copy or export it again, and do not " +
                                     "strip it. If it was replaced after it was loaded, restart the program.");
  }
}

}  // namespace qtool

// The linker's --wrap sends the artifact's calls here. AOTInductor finds the weights by the name that this gives.
extern "C" int __wrap_dladdr(const void* address, Dl_info* info) {
  const int found = __real_dladdr(address, info);
  if (found && info->dli_fbase == &__ehdr_start && qtool::absolute_path) info->dli_fname = qtool::absolute_path;
  return found;
}
