#include "zip_formats.h"

#include <algorithm>
#include <array>

namespace qtool {
namespace {

constexpr uint32_t kCrcPolynomial = 0xEDB88320;
constexpr int kCrcBytesAtOnce = 16;

// Table k has the CRC of each byte that k zeros follow. So a block's bytes are looked up independently ("slicing").
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, kCrcBytesAtOnce> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? kCrcPolynomial : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

struct BadStream {};

void expect(bool condition) {
  if (!condition) throw BadStream();
}

class BitReader {
 public:
  explicit BitReader(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  int bit() {
    expect(position_ / 8 < bytes_.size());
    const int value = (bytes_[position_ / 8] >> (position_ % 8)) & 1;
    ++position_;
    return value;
  }

  // A number's lowest bit comes first.
  int number(int bits) {
    int value = 0;
    for (int index = 0; index < bits; ++index) value |= bit() << index;
    return value;
  }

  void skip_to_next_byte() { position_ = (position_ + 7) / 8 * 8; }

 private:
  const std::span<const uint8_t> bytes_;
  size_t position_ = 0;
};

constexpr int kLongestCode = 15;
constexpr int kEndOfBlock = 256;
constexpr int kLiteralSymbols = 288;
constexpr int kDistanceSymbols = 32;

// A canonical Huffman code: the codes of each length are consecutive numbers, in the order of their symbols.
class HuffmanCode {
 public:
  // A symbol that has no code has the length 0.
  explicit HuffmanCode(std::span<const uint8_t> lengths) {
    int sorted = 0;
    for (int length = 1; length <= kLongestCode; ++length) {
      for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
        if (lengths[symbol] != length) continue;
        symbols_[sorted++] = symbol;
        ++counts_[length];
      }
    }
  }

  int read(BitReader& reader) const {
    int rank = 0;  // This is the place of the bits so far among the codes of their length.
    int shorter_codes = 0;
    for (int length = 1; length <= kLongestCode; ++length) {
      rank = 2 * rank + reader.bit();
      if (rank < counts_[length]) return symbols_[shorter_codes + rank];
      rank -= counts_[length];
      shorter_codes += counts_[length];
    }
    throw BadStream();
  }

 private:
  std::array<int, kLongestCode + 1> counts_{};
  std::array<uint16_t, kLiteralSymbols> symbols_{};
};

struct BlockCodes {
  HuffmanCode literals;  // Its symbols after kEndOfBlock are the lengths of matches.
  HuffmanCode distances;
};

BlockCodes fixed_codes() {
  std::array<uint8_t, kLiteralSymbols> literals;
  literals.fill(8);
  std::fill(literals.begin() + 144, literals.begin() + 256, 9);
  std::fill(literals.begin() + 256, literals.begin() + 280, 7);
  std::array<uint8_t, kDistanceSymbols> distances;
  distances.fill(5);
  return {HuffmanCode(literals), HuffmanCode(distances)};
}

// The lengths of a block's codes are run-length encoded, and then given in a Huffman code of their own.
BlockCodes read_dynamic_codes(BitReader& reader) {
  const int literal_count = 257 + reader.number(5);
  const int distance_count = 1 + reader.number(5);
  const int run_symbol_count = 4 + reader.number(4);
  constexpr int kRunSymbolOrder[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
  std::array<uint8_t, std::size(kRunSymbolOrder)> run_code_lengths{};
  for (int index = 0; index < run_symbol_count; ++index) run_code_lengths[kRunSymbolOrder[index]] = reader.number(3);
  const HuffmanCode run_code(run_code_lengths);

  std::array<uint8_t, kLiteralSymbols + kDistanceSymbols> lengths{};
  const int total = literal_count + distance_count;
  for (int filled = 0; filled < total;) {
    const int symbol = run_code.read(reader);
    int length = 0;
    int repeats = 1;
    if (symbol <= kLongestCode) {
      length = symbol;
    } else if (symbol == 16) {
      expect(filled > 0);
      length = lengths[filled - 1];
      repeats = 3 + reader.number(2);
    } else if (symbol == 17) {
      repeats = 3 + reader.number(3);
    } else {
      repeats = 11 + reader.number(7);
    }
    expect(filled + repeats <= total);
    std::fill_n(lengths.begin() + filled, repeats, length);
    filled += repeats;
  }
  const std::span all(lengths);
  return {HuffmanCode(all.first(literal_count)), HuffmanCode(all.subspan(literal_count, distance_count))};
}

// Lengths and distances are coded alike. The first symbols stand for themselves. After those, each `group` of symbols
// is followed by one more extra bit than the group before.
size_t read_magnitude(BitReader& reader, int symbol, int group) {
  if (symbol < group) return symbol;
  const int extra_bits = symbol / group - 1;
  return ((group + symbol % group) << extra_bits) + reader.number(extra_bits);
}

class Inflater {
 public:
  Inflater(std::span<const uint8_t> input, std::span<uint8_t> output) : reader_(input), output_(output) {}

  void run() {
    enum BlockType { stored, fixed, dynamic };
    bool is_last_block = false;
    while (!is_last_block) {
      is_last_block = reader_.bit();
      const int type = reader_.number(2);
      expect(type <= dynamic);
      if (type == stored) {
        copy_block();
      } else {
        decode_block(type == fixed ? fixed_codes() : read_dynamic_codes(reader_));
      }
    }
    expect(written_ == output_.size());
  }

 private:
  void write(uint8_t byte) {
    expect(written_ < output_.size());
    output_[written_++] = byte;
  }

  void copy_block() {
    reader_.skip_to_next_byte();
    const int size = reader_.number(16);
    const int complement = reader_.number(16);
    expect((size ^ complement) == 0xFFFF);
    for (int index = 0; index < size; ++index) write(reader_.number(8));
  }

  void decode_block(const BlockCodes& codes) {
    constexpr int kLongestMatchSymbol = 285;
    constexpr size_t kShortestMatch = 3;
    constexpr size_t kLongestMatch = 258;
    while (true) {
      const int symbol = codes.literals.read(reader_);
      if (symbol == kEndOfBlock) return;
      if (symbol < kEndOfBlock) {
        write(symbol);
        continue;
      }
      size_t length = kLongestMatch;
      if (symbol != kLongestMatchSymbol) {
        length = kShortestMatch + read_magnitude(reader_, symbol - kEndOfBlock - 1, /*group=*/4);
      }
      const size_t distance = 1 + read_magnitude(reader_, codes.distances.read(reader_), /*group=*/2);
      expect(distance <= written_);
      for (size_t index = 0; index < length; ++index) write(output_[written_ - distance]);
    }
  }

  BitReader reader_;
  const std::span<uint8_t> output_;
  size_t written_ = 0;
};

}  // namespace

uint32_t crc32(uint32_t crc, std::span<const uint8_t> bytes) {
  crc = ~crc;
  for (; bytes.size() >= kCrcBytesAtOnce; bytes = bytes.subspan(kCrcBytesAtOnce)) {
    uint32_t next = 0;
    // The CRC so far enters only the first four bytes, so those come last, and the others need not wait for it.
#pragma GCC unroll 16
    for (int index = kCrcBytesAtOnce - 1; index >= 0; --index) {
      const uint8_t carried = index < 4 ? crc >> (8 * index) : 0;
      next ^= kCrcTables[kCrcBytesAtOnce - 1 - index][bytes[index] ^ carried];
    }
    crc = next;
  }
  for (const uint8_t byte : bytes) crc = (crc >> 8) ^ kCrcTables[0][(crc ^ byte) & 0xFF];
  return ~crc;
}

bool inflate(std::span<const uint8_t> input, std::span<uint8_t> output) {
  try {
    Inflater(input, output).run();
    return true;
  } catch (const BadStream&) {
    return false;
  }
}

}  // namespace qtool
