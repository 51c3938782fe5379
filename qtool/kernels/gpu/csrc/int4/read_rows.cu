// Dequantizes the rows that `ids` name, for an embedding that shares the head's packing. Each thread takes one
// weight. An id that is out of range reads the nearest row. layout.h lists this file's macros.
#include "dequantize.h"
#include "layout.h"

constexpr int kThreads = 256;

DEVICE int read_level(const Matrix& w, int row, int column) {
  const int strip = row / kStripRows;
  const int lane = row % kStripRows / kLaneRows * 4 + column / 2 % 4;
  const int fragment = row / 2 % 2;
  const int upper = row % 2;
  const int chunk = column / kChunkColumns % kChunks;
  const int half = column / 16 % 2;
  const int pair = column / 8 % 2;
  const int element = column % 2;
  const Vector& codes = w.piece(strip, column / kSlabColumns)[chunk * kWarpSize + lane];
  const int nibble = kHasTable ? 4 * pair + 2 * upper + element : 4 * element + 2 * pair + upper;
  const int code = (codes.words[kFragments * half + fragment] >> (4 * nibble)) & 0xf;
  if (kHasTable) {
    const Table table = code < 8 ? LOWER_TABLE : UPPER_TABLE;
    const int magnitude = (table >> (code % 8 * 8)) & 0xff;
    return code < 8 ? -magnitude : magnitude;
  }
  if (!HAS_ZEROS) return code - kSymmetricZero;
  return code - ((w.zeros_of(strip, column)[row % kStripRows / 2] >> (4 * upper)) & 0xf);
}

DEVICE float read_scale(const Matrix& w, int row, int column) {
  const int strip = row / kStripRows;
  const int in_strip = row % kStripRows;
  const char* record = w.scales_of(strip, column);
  if (SCALE_TYPE == kFloatScales) return to_float(reinterpret_cast<const Half*>(record)[in_strip]);
  const char* super_scales = w.super_scales ? w.super_scales_of(strip, column) : nullptr;
  if (SCALE_TYPE == kE4m3Scales) {
    return to_float(e4m3_scales(record[in_strip])) * reinterpret_cast<const float*>(super_scales)[in_strip];
  }
  return float_scale(record, super_scales, column / kChunkColumns % kChunks, in_strip / kLaneRows, row % kLaneRows);
}

KERNEL(kThreads, 1)
void read_rows(const long long* ids, const Vector* codes, const char* scales, const char* zeros,
               const char* super_scales, Half* y, int rows, int columns) {
  if (DEPENDENT) wait_for_earlier_launch();
  const Offset token = blockIdx.x;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= columns) return;
  const long long id = ids[token];
  const int row = id < 0 ? 0 : minimum<long long>(id, rows - 1);
  const Matrix w{codes, scales, zeros, super_scales, rows, columns};
  y[token * columns + column] = to_half(read_level(w, row, column) * read_scale(w, row, column));
}
