// The checksum and the compression of a zip. They are written out so that an artifact needs no zlib where it runs.
#pragma once

#include <cstdint>
#include <span>

namespace qtool {

// Returns the CRC-32 of some bytes that follow others, whose CRC-32 is `crc`. That of no bytes is 0.
uint32_t crc32(uint32_t crc, std::span<const uint8_t> bytes);

// Decodes a DEFLATE stream (RFC 1951). Returns false unless it is valid, and fills `output` exactly.
bool inflate(std::span<const uint8_t> input, std::span<uint8_t> output);

}  // namespace qtool
