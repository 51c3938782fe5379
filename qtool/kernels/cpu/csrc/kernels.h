// The CPU kernels' interface, free of torch types. Activations are float32, row-major.
#pragma once

#include <cstddef>
#include <cstdint>

#include "team.h"

namespace qtool {

// cpu.py numbers these two in the same order.
enum class Float { f32, f16, bf16, e4m3 };
enum class Rounding { none, int8, int8_asym, fp8, fp8_static };  // of a linear's input

// Rows are stored in panels of 16, side by side, so that one vector holds the same column of many
// rows and no product needs a horizontal sum. The layout is the same for every instruction set.
constexpr int kPanel = 16;

// A packed weight. Per panel:
//   float  data [columns][16]
//   fp8    data [columns][16] bytes, and scales [16]
//   int4   data [steps][16][4] bytes; a step is 8 columns, the low nibbles first, then the high ones
//   int8   data [steps][4][16][2] signed bytes, two columns of a row together
//   both   scales [groups][16], and zeros [groups][16] as signed offsets from the grid's middle
// Each group is padded to whole steps, and the last panel to 16 rows.
struct Matrix {
  const uint8_t* data;
  const uint8_t* scales;
  const int8_t* zeros;  // null when symmetric
  Float type;           // of the scales, or of the data when there are none
  int bits;             // 4, 8, or 0 for float and fp8
  int64_t rows, columns, group;
};

// y = norm(x) W' + bias + residual, of which only the product is required.
struct Linear {
  Matrix w;
  const float* bias;
  Rounding rounding;
  const float* input_scale;  // [1], for fp8_static
  const float *x, *residual;
  float* y;
  int64_t tokens, y_stride;  // the stride is the residual's too
  const float* norm;         // the gains of an RMS norm
  float eps;
  bool gated;  // y is silu(the first half of the rows) * the second half; each half is whole panels
};

// Normalises (optionally) and rotates q and k, appends k and v to the cache at `start`, and attends.
struct Attention {
  const float* qkv;              // [tokens][(heads + 2 kv_heads) dim]
  const float* rope;             // [capacity][dim]: cosines, then sines
  const float *q_norm, *k_norm;  // [dim], or null
  float* y;                      // [tokens][heads dim]
  uint8_t* cache;                // keys [kv_heads][positions / 16][dim][16], then
  Float type;                    // values [kv_heads][dim / 16][positions][16]; not bf16
  const float* scales;           // of an e4m3 cache's keys and values
  int64_t tokens, start, capacity, heads, kv_heads, dim, window;  // window 0: none
  float eps;
  float cap;  // a score s becomes cap * tanh(s / cap); 0: none
};

// One instruction set's build of the kernels.
struct Kernels {
  const char* name;
  void (*linear)(const Linear&);
  void (*attention)(const Attention&);
  void (*read_row)(const Matrix&, int64_t row, float* y);
  void (*rms_norm)(const float* x, const float* weight, float eps, int64_t tokens, int64_t width, float* y);
  void (*swiglu)(const float* x, int64_t tokens, int64_t width, bool gelu, float* y);  // x: [tokens][2 width]
  void (*rescale)(const float* x, int64_t count, float gain, float cap, float* y);
};

// The best build that this CPU runs, or the one that QTOOL_CPU_PATH names.
const Kernels& kernels();
bool runs_here(const char* name);

// 64-byte aligned memory of the calling thread, valid until it asks for the same slot again.
enum class Slot { stream, inner, mixed, ordered, shared, task, count };
void* scratch(Slot slot, size_t bytes);

// Static, so that a copy compiled for a newer CPU can never be linked into an older one's path.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int64_t size_of(Float type) { return type == Float::f32 ? 4 : type == Float::e4m3 ? 1 : 2; }

}  // namespace qtool
