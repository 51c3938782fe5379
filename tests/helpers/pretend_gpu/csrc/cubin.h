// Reads what a cubin says of its kernels. NVIDIA does not document the format, which `cuobjdump -elf` prints.
#pragma once

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>

struct KernelFacts {
  std::map<int, int> parameter_bytes;  // The key is the parameter's place.
  unsigned required_threads = 0;
  unsigned most_threads = 1024;
  size_t static_shared_bytes = 0;
  bool waits_for_earlier_grid = false;
};

class Cubin {
 public:
  static bool is_one(const void* image) { return std::memcmp(image, ELFMAG, SELFMAG) == 0; }

  explicit Cubin(const void* image) {
    const auto& header = *static_cast<const Elf64_Ehdr*>(image);
    const size_t sections_end = header.e_shoff + header.e_shnum * header.e_shentsize;
    const size_t segments_end = header.e_phoff + header.e_phnum * header.e_phentsize;
    bytes_.assign(static_cast<const char*>(image), std::max(sections_end, segments_end));
  }

  int capability() const {
    const bool has_new_flags = header().e_ident[EI_ABIVERSION] >= 8;
    return (has_new_flags ? header().e_flags >> 8 : header().e_flags) & 0xff;
  }

  std::optional<KernelFacts> kernel(const std::string& name) const {
    const Elf64_Shdr* const code = section(".text." + name);
    if (!code) return std::nullopt;
    KernelFacts facts;
    read_attributes(contents(*section(".nv.info." + name)), facts);
    if (const Elf64_Shdr* const shared = section(".nv.shared." + name)) {
      // From sm_90 on, the section begins with the part that the driver keeps for itself.
      facts.static_shared_bytes = std::max(shared->sh_size, kDriverSharedBytes) - kDriverSharedBytes;
    }
    const std::string_view instructions = contents(*code);
    for (size_t place = 0; place < instructions.size(); place += kInstructionBytes) {
      facts.waits_for_earlier_grid |= (read<uint16_t>(instructions, place) & kOpcodeMask) == kGridWaitOpcode;
    }
    return facts;
  }

 private:
  static constexpr size_t kDriverSharedBytes = 1024;
  static constexpr size_t kInstructionBytes = 16;
  static constexpr uint16_t kOpcodeMask = 0xfff;
  static constexpr uint16_t kGridWaitOpcode = 0x82e;  // This is ACQBULK, which griddepcontrol.wait becomes.
  static constexpr char kSizedFormat = 4;
  static constexpr char kMaxThreads = 0x05;
  static constexpr char kRequiredThreads = 0x10;
  static constexpr char kParameter = 0x17;

  template <class Number>
  static Number read(std::string_view bytes, size_t place) {
    Number number;
    std::memcpy(&number, bytes.data() + place, sizeof number);
    return number;
  }

  // An attribute has a byte for its format, a byte for its kind, and 16 bits of its value or its value's size.
  static void read_attributes(std::string_view bytes, KernelFacts& facts) {
    while (!bytes.empty()) {
      const size_t size = bytes[0] == kSizedFormat ? read<uint16_t>(bytes, 2) : 0;
      const char kind = size ? bytes[1] : 0;
      const std::string_view value = bytes.substr(4, size);
      if (kind == kParameter) facts.parameter_bytes[read<uint16_t>(value, 4)] = read<uint32_t>(value, 8) >> 18;
      if (kind == kRequiredThreads) facts.required_threads = read<uint32_t>(value, 0);
      if (kind == kMaxThreads) facts.most_threads = read<uint32_t>(value, 0);
      bytes.remove_prefix(4 + size);
    }
  }

  const Elf64_Ehdr& header() const { return *reinterpret_cast<const Elf64_Ehdr*>(bytes_.data()); }

  std::string_view contents(const Elf64_Shdr& section) const {
    return std::string_view(bytes_).substr(section.sh_offset, section.sh_size);
  }

  const Elf64_Shdr* section(const std::string& name) const {
    const auto* const sections = reinterpret_cast<const Elf64_Shdr*>(bytes_.data() + header().e_shoff);
    const char* const names = contents(sections[header().e_shstrndx]).data();
    for (int index = 0; index < header().e_shnum; ++index) {
      if (name == names + sections[index].sh_name) return &sections[index];
    }
    return nullptr;
  }

  std::string bytes_;
};
