// What differs between one artifact's C interface and another's. aoti/payload.py writes the definitions.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace qtool {

// A member of the artifact's zip, which is compressed by DEFLATE.
struct CarriedFile {
  const char* name;
  size_t offset;
  size_t compressed_size;
  size_t size;
  uint32_t crc;
};

struct Facts {
  int32_t vocab_size;
  int32_t capacity;
  bool has_mtp;
  const int32_t* stop_tokens;
  int32_t stop_token_count;
  const CarriedFile* files;
  int32_t file_count;
};

extern const Facts kFacts;

// These are the ELF sections `.qtool` and `.qtool_crc`, which formats/artifact.py describes.
extern "C" __attribute__((visibility("hidden"))) const uint8_t artifact_zip[];
extern "C" __attribute__((visibility("hidden"))) const uint32_t artifact_checksum;

}  // namespace qtool
