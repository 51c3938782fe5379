// Gives ctypes the parts of the C interface that need no model.
#include "thread_count.h"
#include "zip_formats.h"

extern "C" {

uint32_t crc_of(uint32_t crc, const uint8_t* bytes, int size) { return qtool::crc32(crc, {bytes, size_t(size)}); }

int decompress(const uint8_t* input, int input_size, uint8_t* output, int output_size) {
  return qtool::inflate({input, size_t(input_size)}, {output, size_t(output_size)});
}

int default_threads(const char* root) { return qtool::default_thread_count(root); }
}
